"""The gate, which lets no call through until a replay has made every recorded one, and the frames that feed it."""

import random

import pytest

from dsh_sandbox.wire import host_frame
from dsh_sched import SandboxConfig
from dsh_sched._core.ptc.frames import Called, Cancelled, Done, FrameParser, Noted, Printed, ProtocolError
from dsh_sched._core.ptc.recording import DIVERGED, Recording, is_entry
from programs.bench import frame

FIRST, SECOND, THIRD, FOURTH = (Called(n, "write", {"n": n}) for n in range(1, 5))
ACTS = [FIRST, SECOND, THIRD, Cancelled(3)]


def recorded():
    """The first call has its reply, the second is open, and the third was cancelled."""
    entries = []
    recording = Recording((), lambda entry: entries.append(entry))
    assert list(recording.screen([Noted([[1, "clock", 5]], 9), *ACTS], None)) == ACTS
    recording.replied(1, True, "done")
    return entries


def replayed(frames, **options):
    added, answered = [], []
    recording = Recording(recorded(), lambda entry: added.append(entry), **options)
    assert recording.tape["notes"][:5] == [[1, "clock", 5], *[(0, "act", 0)] * 4]
    assert recording.take_reply_frames(100) == host_frame(1, True, "done")
    return list(recording.screen(frames, answered.append)), answered, [entry[:2] for entry in added]


def test_open_calls_are_held_until_the_last_recorded_act_and_answered_ones_never_pass():
    assert replayed([*ACTS[:3], Printed("x")]) == ([Printed("x")], [1], [])
    assert replayed([*ACTS, FOURTH]) == ([*ACTS[1:], FOURTH], [1], [("call", 4)])


@pytest.mark.parametrize("made", range(len(ACTS)))
@pytest.mark.parametrize(
    "astray",
    [Called(2, "write", {"n": 2.0}), Called(2, "read", {"n": 2}), Cancelled(1), Noted([], 9), Done(0, None)],
)
def test_anything_else_before_then_is_a_divergence(made, astray):
    passed, _, added = replayed([*ACTS[:made], astray])
    assert (passed, added) == ([DIVERGED], [])


@pytest.mark.parametrize("more", [FOURTH, Noted([], 9)])
def test_the_replay_of_a_whole_program_lets_nothing_through(more):
    assert replayed([*ACTS, more], is_complete=True)[0] == [DIVERGED]


def test_notes_that_no_act_of_their_attempt_follows_are_left_out():
    first, lost, second, last = ([n, "clock", n] for n in range(4))
    past = [("notes", 7, [first]), ("cancel", 1), ("notes", 9, [lost]), ("attempt", {}), ("tape", [lost])]
    past += [("attempt", {}), ("tape", [second]), ("cancel", 2), ("tape", [last])]
    expected = {"old_notes": [first, (7, "act", 0)], "notes": [second, (0, "act", 0)], "replies": 0, "file_calls": []}
    assert Recording(past, None).tape == expected
    assert Recording(past, None, is_complete=True).tape["notes"] == [*expected["notes"], last, (0, "end", 0)]


def parsed(stream, is_recorded=True):
    return list(FrameParser(SandboxConfig(), is_recorded=is_recorded, is_ready=True).feed(stream))


@pytest.mark.parametrize("parts", [("notes", []), ("waiting", 0), ("fail", "diverged", "")])
def test_only_a_recorded_program_may_send_the_frames_of_a_tape(parts):
    assert len(parsed(frame(*parts))) == 1
    with pytest.raises(ProtocolError):
        parsed(frame(*parts), is_recorded=False)


def test_fuzzed_notes_are_refused_or_fit_to_be_stored_and_sent_back():
    chance, accepted = random.Random(0), 0
    odd = [None, True, -1, 2**70, 1.0, "", "\ud800", [], {}]

    def pick(*usual):
        return chance.choice(usual if chance.random() < 0.9 else odd)

    for _ in range(5000):
        notes = [
            [pick(0, 1, 2), pick("clock", "wait", "seed"), pick(1, "a", [1, pick(2)])]
            for _ in range(chance.randint(0, 2))
        ]
        try:
            (noted,) = parsed(frame("notes", pick([pick(note) for note in notes])))
        except ProtocolError:
            continue
        accepted += 1
        assert is_entry(["tape", noted.notes])
        assert host_frame(noted.notes)[4:5] != b"\xc1"  # Plain enough for MessagePack.
    assert 1000 < accepted < 4000


def test_the_digests_of_parts_count_against_the_limit_of_the_notes():
    recording = Recording((), lambda entry: None)
    with pytest.raises(ProtocolError):
        for _ in range(20_000):
            recording.takes_part("x" * 4096, 0, "failed")
