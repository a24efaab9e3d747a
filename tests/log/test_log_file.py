"""Reading, repairing and continuing a file."""

import codecs
import json
import os
import stat
import tracemalloc
import weakref

import pytest
import trio
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from dsh_sched import AbortSignal, ToolCall
from dsh_sched.cli.trace import replay
from dsh_sched.log import FileLog, LogError, RepairReport, read_log, repair_log
from log.log_kit import (
    STARTS,
    VERSION_1,
    assert_balanced,
    call,
    crash_after,
    id_of,
    open_agent,
    outcomes,
    python,
    run,
)

NESTED = call("b", "compose", calls=[{"id": "n", "name": "echo"}])


@pytest.fixture
def sound(path):
    run(path, [call("a", "alone"), NESTED, call("c", "alone")])
    return path


def note(**data):
    return {"seq": 0, "time": 1.5, "type": "my/note", "data": data}


def test_repair_leaves_a_sound_log_untouched(sound):
    os.utime(sound, (1, 1))
    before = sound.read_bytes()
    assert repair_log(sound) == RepairReport()
    assert (sound.read_bytes(), sound.stat().st_mtime) == (before, 1)


def test_repair_answers_sub_calls_and_then_calls_in_order_and_only_once(sound):
    crash_after(sound, "tool/ptc-dispatch-start", "n")
    last = list(read_log(sound))[-1]
    report = repair_log(sound)
    assert report.torn_bytes == 25
    assert outcomes(report.answered) == [
        ("n", "TOOL_OUTCOME_UNKNOWN"),
        ("b", "TOOL_OUTCOME_UNKNOWN"),
        ("c", "TOOL_NOT_STARTED"),
    ]
    assert [event["type"] for event in report.answered] == ["tool/ptc-dispatch", "tool/result", "tool/result"]
    for event in report.answered:
        assert (event["time"], event["data"]["repaired"], event["data"]["agent"]) == (last["time"], True, "main")
    assert list(read_log(sound))[-3:] == list(report.answered)
    repaired = sound.read_bytes()
    assert repair_log(sound) == RepairReport() and sound.read_bytes() == repaired


@pytest.mark.slow
def test_a_log_cut_at_any_byte_repairs_to_one_true_result_per_call(sound):
    whole, original = sound.read_bytes(), list(read_log(sound))
    for size in range(len(whole) + 1):
        sound.write_bytes(whole[:size])
        kept = original[: max(whole[: size + 1].count(b"\n") - 1, 0)]  # A line that lacks only its newline is whole.
        assert list(read_log(sound)) == kept
        repair_log(sound)
        events = list(read_log(sound))
        assert events[: len(kept)] == kept
        assert_balanced(events)
        started = {id_of(event) for event in kept if event["type"] in STARTS}
        for call_id, code in outcomes(events[len(kept) :]):
            assert code == ("TOOL_OUTCOME_UNKNOWN" if call_id in started else "TOOL_NOT_STARTED")


def test_a_repair_that_is_itself_cut_short_can_be_finished(sound):
    crash_after(sound, "tool/ptc-dispatch-start", "n")
    start = sound.stat().st_size - 25
    repair_log(sound)
    whole = sound.read_bytes()
    for size in range(start, len(whole), 7):
        sound.write_bytes(whole[:size])
        repair_log(sound)
        assert sound.read_bytes() == whole


def test_zeros_that_a_power_cut_left_at_the_end_are_a_torn_line(sound):
    whole = sound.read_bytes()
    sound.write_bytes(whole + bytes(4096))
    assert repair_log(sound) == RepairReport(4096) and sound.read_bytes() == whole


DAMAGE = {
    "cut": lambda line: line[:30] + b"\n",
    "zeros": lambda line: bytes(40) + b"\n",
    "not UTF-8": lambda line: line.replace(b"main", b"m\xffin"),
    "not an object": lambda line: b"[1]\n",
    "no data": lambda line: line.replace(b'"data"', b'"date"'),
    "no uid": lambda line: line.replace(b'"uid"', b'"xid"'),
    "deep": lambda line: b"[" * 100_000 + b"\n",
    "lost": lambda line: b"",
}


@pytest.mark.parametrize("number", [2, 4])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_in_the_middle_is_reported_with_its_line_and_nothing_is_changed(sound, damage, number):
    lines = sound.read_bytes().splitlines(keepends=True)
    lines[number - 1] = DAMAGE[damage](lines[number - 1])
    sound.write_bytes(damaged := b"".join(lines)[:-9])
    for use in (lambda path: list(read_log(path)), repair_log, FileLog):
        with pytest.raises(LogError, match=rf"calls\.jsonl, line {number}: damaged") as caught:
            use(sound)
        assert caught.value.line == number
    assert sound.read_bytes() == damaged


def test_a_damaged_last_line_that_was_written_whole_is_not_taken_for_a_torn_one(sound):
    sound.write_bytes(sound.read_bytes()[:-9] + b"\n")
    with pytest.raises(LogError, match="damaged"):
        repair_log(sound)


RESAVED = {
    "BOM": lambda data: codecs.BOM_UTF8 + data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
    "no last newline": lambda data: data[:-1],
}


@pytest.mark.parametrize("how", RESAVED)
def test_a_log_as_an_editor_saves_it_reads_and_continues_the_same(sound, how):
    events = list(read_log(sound))
    sound.write_bytes(RESAVED[how](sound.read_bytes()))
    assert list(read_log(sound)) == events
    run(sound, [call("d")])
    continued = list(read_log(sound))
    assert continued[:-3] == events and outcomes(continued[-3:]) == [("d", "ok")]


@pytest.mark.parametrize("text", [b"my notes", b"my notes\n", b'{"a": 1}', '{"type": "log/header"}\n'.encode("utf-16")])
def test_a_file_that_is_not_a_log_is_refused_and_kept(path, text):
    path.write_bytes(text)
    for use in (repair_log, FileLog):
        with pytest.raises(LogError, match="not an event log"):
            use(path)
    assert path.read_bytes() == text


def test_a_newer_version_is_refused_by_name(path):
    path.write_text(text := '{"type": "log/header", "version": 2}\n{"torn')
    for use in (lambda path: list(read_log(path)), repair_log, lambda path: run(path, [call("a")])):
        with pytest.raises(LogError, match=r"version 2.*reads version 1"):
            use(path)
    assert path.read_text() == text


def test_repairing_a_missing_file_does_not_make_one(path):
    with pytest.raises(FileNotFoundError):
        repair_log(path)
    assert not path.exists()


def test_opening_a_crashed_log_repairs_it_and_goes_on(sound):
    crash_after(sound, "tool/call", "a")
    run(sound, [call("a")])
    events = list(read_log(sound))
    assert outcomes(events) == [
        ("a", "TOOL_OUTCOME_UNKNOWN"),
        ("b", "TOOL_NOT_STARTED"),
        ("c", "TOOL_NOT_STARTED"),
        ("a", "ok"),
    ]
    assert [event["seq"] for event in events] == list(range(1, 9))


async def test_a_second_writer_is_refused_and_a_reader_is_not(path):
    async with open_agent(path) as agent:
        await agent.execute(call("a"))
        for use in (FileLog, repair_log):
            with pytest.raises(LogError, match="another writer"):
                use(path)
        assert "another writer" in python("-c", f"import dsh_sched.log as m; m.FileLog({str(path)!r})").stderr
        assert outcomes(read_log(path)) == [("a", "ok")]
        await agent.execute(call("b"))
    assert repair_log(path) == RepairReport()
    assert outcomes(read_log(path)) == [("a", "ok"), ("b", "ok")]


def test_only_its_owner_can_read_a_new_log(sound):
    assert stat.S_IMODE(sound.stat().st_mode) == 0o600


@pytest.mark.parametrize("fsync", [True, False])
def test_with_fsync_each_line_and_the_files_name_reach_the_disk(path, monkeypatch, fsync):
    synced = []

    def spy(descriptor):
        is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        synced.append("folder" if is_folder else path.read_bytes().count(b"\n"))

    monkeypatch.setattr(os, "fsync", spy)
    with FileLog(path, fsync=fsync) as log:
        run(log, [call("a")])
    assert set(synced) == ({"folder", 1, 2, 3, 4} if fsync else set())


def test_events_of_unknown_types_are_yielded_and_kept(sound):
    with FileLog(sound) as log:
        log.append(note(uid=5, calls="not a list"))
    assert repair_log(sound) == RepairReport()
    assert list(read_log(sound))[-1] == {**note(uid=5, calls="not a list"), "seq": 10}


def test_an_event_that_cannot_be_encoded_leaves_the_log_sound(path):
    with FileLog(path) as log:
        log.append(note(n=1))
        with pytest.raises(TypeError):
            log.append(note(n=object()))
        log.append(note(n=2))
    assert [event["data"] for event in read_log(path)] == [{"n": 1}, {"n": 2}]


# JSON cannot tell a high surrogate and a low one, side by side, from the character that they encode.
@given(st.text(st.characters(exclude_categories=())).filter(lambda text: json.loads(json.dumps(text)) == text))
@example('\ud800 \udfff \x00\x1b[2J\x7f\x85\r\n\u2028\u2029\ufeff\U0001f600"\\u0041')
@example("".join(map(chr, range(128))))
@settings(derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=[HealthCheck.too_slow])
@pytest.mark.slow
def test_any_text_round_trips_on_one_ascii_line(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("text") / "log"
    run(path, [call(f"id{text}", text=text), call("b", f"name{text}", **{text: [text]})])
    _, first, *events = (event["data"] for event in read_log(path))
    assert (first["callId"], first["arguments"]) == (f"id{text}", {"text": text})
    assert events[0]["content"] == [{"type": "text", "text": text}]
    assert (events[1]["name"], events[1]["arguments"]) == (f"name{text}", {text: [text]})
    assert path.read_bytes().isascii() and len(path.read_text().splitlines()) == 6


def test_the_largest_and_deepest_values_round_trip(path):
    deep = []
    for _ in range(126):
        deep = [deep]
    arguments = {"big": 10**4299, "small": 5e-324, "huge": 1.7e308, "whole": 1.0, "deep": deep}
    run(path, [call("a", **arguments)])
    assert repr(list(read_log(path))[1]["data"]["arguments"]) == repr(arguments)


def test_a_log_that_the_first_release_wrote_is_read_whole(path):
    """Never regenerate this file: it stands for the logs that users have."""
    path.write_bytes(VERSION_1.read_bytes())
    events = list(read_log(path))
    assert events == [json.loads(line) for line in VERSION_1.read_text().splitlines()[1:]]
    assert {event["type"] for event in events} == {
        "tool/requested",
        "tool/call",
        "tool/result",
        "tool/ptc-dispatch-start",
        "tool/ptc-dispatch",
        "approval/asked",
        "approval/decided",
        "batch/aborted",
    }
    assert repair_log(path) == RepairReport()
    run(path, [call("later")])
    assert list(read_log(path))[:-3] == events


@pytest.mark.slow
def test_memory_for_reading_and_repair_does_not_grow_with_the_log(tmp_path):
    def peak(batches):
        path = tmp_path / str(batches)
        run(path, *[[call("a"), NESTED]] * batches)
        os.truncate(path, path.stat().st_size - 9)
        tracemalloc.start()
        try:
            assert sum(1 for _ in read_log(path)) == 7 * batches - 1
            assert len(repair_log(path).answered) == 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(500) < peak(10) + 20_000


def test_showing_a_log_keeps_no_call_that_it_has_shown(path):
    run(path, *[[call("a"), NESTED]] * 5)
    shown = weakref.WeakSet()
    assert [shown.add(logged) or len(shown) for logged in replay(path)] == [1] * 10


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("last", "answer", "code"),
    [
        ("approval/asked", "allowed-once", "TOOL_NOT_STARTED"),
        ("approval/decided", "rejected", "TOOL_NOT_STARTED"),
        ("approval/decided", "unavailable", "TOOL_NOT_STARTED"),
        ("approval/decided", "allowed-once", "TOOL_OUTCOME_UNKNOWN"),
    ],
)
def test_a_call_that_was_never_approved_is_known_not_to_have_started(path, nested, last, answer, code):
    inner = {"id": "g", "name": "gated", "arguments": {"answer": answer}}
    run(path, [call("p", "compose", calls=[inner]) if nested else call("g", "gated", answer=answer)])
    crash_after(path, last, "g")
    assert outcomes(repair_log(path).answered) == [("g", code), *[("p", "TOOL_OUTCOME_UNKNOWN")] * nested]


def test_a_call_with_broken_arguments_is_known_not_to_have_started(path):
    run(path, [ToolCall.from_json("a", "echo", "{text: 1")])
    crash_after(path, "tool/call", "a")
    assert outcomes(repair_log(path).answered) == [("a", "TOOL_NOT_STARTED")]


async def test_a_call_that_was_aborted_in_the_queue_is_known_not_to_have_started(path, autojump_clock):
    async with open_agent(path) as agent, agent.open_batch(signal=(signal := AbortSignal())) as batch:
        batch.submit(call("a", "alone", seconds=5))
        batch.submit(call("b", "alone"))
        await trio.sleep(1)
        signal.abort()
    crash_after(path, "tool/call", "b")
    assert outcomes(repair_log(path).answered)[-1] == ("b", "TOOL_NOT_STARTED")
