"""The host trusts no frame: whatever a child sends, the run ends as `protocol` and the host goes on."""

import contextlib
import json
import random

import pytest

from dsh_sched import SandboxConfig
from dsh_sched._core.ptc.config import WithoutLanguageLayer
from dsh_sched._core.ptc.frames import Called, Cancelled, Done, FrameParser, Printed, ProtocolError, Ready
from dsh_sched._core.ptc.installed import InstalledFiles
from programs.bench import frame, kind_of, shared

pytestmark = pytest.mark.loops

LIMITS = {"max_frame_bytes": 300_000, "max_output_bytes": 1000, "max_pending_sub_calls": 5}
READY = frame("ready", [])
CALL = frame("call", 1, "hold", {"key": "never"})
SOUND = READY + frame("print", "é\n") + CALL + frame("cancel", 1) + frame("done", 0, {"a": [1.5, None]})


def raw(payload):
    return len(payload).to_bytes(4, "big") + payload


BROKEN = {
    "junk": raw(b"\x00\xff junk"),
    "empty": raw(b""),
    "not UTF-8": raw(b'["print","\xff"]'),
    "truncated": frame("print", "text")[:-2],
    "half a length": b"\x00\x00",
    "huge length": b"\xff\xff\xff\xff",
    "deep nesting": raw(b"[" * 100_000 + b"]" * 100_000),
    "arguments too deep": raw(b'["call",1,"echo",{"value":' + b"[" * 200 + b"]" * 200 + b"}]"),
    "result too deep": raw(b'["done",0,' + b"[" * 128 + b"]" * 128 + b"]"),
    "NaN": raw(b'["done",0,NaN]'),
    "infinite": raw(b'["call",1,"echo",{"value":1e999}]'),
    "endless digits": raw(b'["call",1,"echo",{"value":' + b"9" * 5000 + b"}]"),
    "not an array": raw(b'{"call":1}'),
    "unknown": frame("exec", "x"),
    "second greeting": READY,
    "late unavailable": frame("unavailable", "x"),
    "forged id": frame("call", 7, "echo", {}),
    "boolean id": frame("call", True, "echo", {}),
    "float id": frame("call", 1.0, "echo", {}),
    "repeated id": CALL + CALL,
    "arguments not an object": frame("call", 1, "echo", []),
    "forged cancel": frame("cancel", 1),
    "repeated cancel": CALL + frame("cancel", 1) * 2,
    "too many pending": b"".join(frame("call", n, "hold", {"key": "never"}) for n in range(1, 7)),
    "too many bytes pending": b"".join(frame("call", n, "hold", {"key": "k" * 200_000}) for n in (1, 2)),
    "prints past the cap": frame("print", "x" * 600) * 3,
    "a cut with nothing to cut": frame("cut", 1),
    "a second cut": (frame("print", "x" * 1200) + frame("cut", 1)) * 2,
    "prints past the cap after a cut": frame("print", "x" * 1200) + frame("cut", 1) + frame("print", "x" * 600) * 2,
    "empty print": frame("print", ""),
    "the host's own failure kind": frame("fail", "sandbox-unavailable", ""),
    "repeated remark": frame("unfinished", "x") * 2,
    "negative offset": frame("read", "/", -1),
    "huge offset": frame("read", "/", 2**63),
    "path not text": frame("list", ["/"]),
    "picture not base64": frame("image", "R0lG ODlh"),
    "picture of no known kind": frame("image", "PHN2Zy8+"),
    "too many pictures": frame("image", "R0lGODlh") * 21,
    "negative count": frame("done", -1),
}


def parsed(*chunks):
    parser = FrameParser(SandboxConfig(**LIMITS))
    frames = [item for chunk in chunks for item in parser.feed(chunk)]
    parser.end()
    return frames


def test_frames_are_the_same_wherever_the_stream_is_cut():
    expected = [
        Ready([]),
        Printed("é\n"),
        Called(1, "hold", {"key": "never"}),
        Cancelled(1),
        Done(0, {"a": [1.5, None]}),
    ]
    for cut in range(len(SOUND)):
        assert parsed(SOUND[:cut], SOUND[cut:]) == expected


@pytest.mark.parametrize("stream", [CALL, frame("ready", ["made up"]), frame("ready", [[]])])
def test_nothing_is_taken_before_a_sound_greeting(stream):
    with pytest.raises(ProtocolError):
        parsed(stream)


def mutated_bytes(rng):
    data = bytearray(SOUND)
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(data))
        data[start : start + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
    return bytes(data)


def odd_frames(rng):
    verbs = [
        "ready",
        "unavailable",
        "print",
        "cut",
        "call",
        "cancel",
        "unfinished",
        "done",
        "fail",
        "list",
        "read",
        "access",
        "part",
        "image",
    ]
    parts = [None, True, -1, 0, 1, 2, 2**70, 1.0, float("nan"), "", "memory", "\ud800", [], [{}], {}, {"": [[]]}]
    frames = [frame(rng.choice(verbs), *rng.choices(parts, k=rng.randint(0, 4))) for _ in range(rng.randint(1, 2))]
    return READY + b"".join(frames)


@pytest.mark.parametrize("make", [mutated_bytes, odd_frames])
def test_a_fuzzed_stream_raises_nothing_but_a_protocol_error(make):
    rng, refused, runs = random.Random(0), 0, 10_000
    for _ in range(runs):
        try:
            parsed(make(rng))
        except ProtocolError:
            refused += 1
    assert runs / 2 < refused < runs


@pytest.mark.parametrize("stream", [frame("part", "a", 0) * 2 + CALL, CALL + frame("part", "a", 0) * 2])
def test_parts_and_calls_count_against_one_limit(stream):
    assert len(list(FrameParser(SandboxConfig(max_sub_calls=3)).feed(READY + stream))) == 4
    with pytest.raises(ProtocolError):
        list(FrameParser(SandboxConfig(max_sub_calls=2)).feed(READY + stream))


def test_a_long_path_of_a_part_is_refused_whatever_a_frame_may_hold():
    with pytest.raises(ProtocolError):
        list(FrameParser(SandboxConfig()).feed(READY + frame("part", "x" * 4097, 0)))


def test_a_fuzzed_request_for_a_part_has_a_path_and_a_number_in_range():
    rng, taken = random.Random(0), set()
    values = [None, True, -1, 0, 5, 2**20, 2**70, 1.0, "", "a", "\ud800", "\0", [], {}]
    for _ in range(3_000):
        with contextlib.suppress(ProtocolError):
            frames = FrameParser(SandboxConfig()).feed(READY + frame("part", *rng.choices(values, k=rng.randint(0, 3))))
            taken.update((each.path, each.offset) for each in list(frames)[1:])
    assert taken == {(path, number) for path in ("", "a", "\ud800", "\0") for number in (0, 5)}


def test_whatever_is_asked_of_the_index_only_its_members_are_served(tmp_path):
    for name in ("member", "other"):
        (tmp_path / name).write_text(f"text of {name}")
    installed = InstalledFiles(json.dumps({str(tmp_path): ["member", "gone"]}).encode())
    rng, answers = random.Random(0), set()
    pieces = [str(tmp_path), "/", "/", "member", "other", "gone", "..", ".", "\0", "\ud800", "x" * 5000]
    for _ in range(10_000):
        path = rng.choice(["", f"{tmp_path}/"]) + "".join(rng.choices(pieces, k=rng.randint(0, 4)))
        _, asked = parsed(READY, frame("read", path, rng.choice([0, 2**48 - 1])))
        answer = installed.read(asked.path, asked.offset) + installed.listing(path)
        assert b"other" not in answer
        answers.add(answer)
    assert len(answers) == 4  # Nothing; the member; nothing past its end; the folder.


@pytest.fixture(scope="module")
def sandbox_config():
    return WithoutLanguageLayer(**LIMITS)


@pytest.mark.parametrize("name", BROKEN)
@shared
async def test_a_child_that_sends_a_broken_frame_fails_as_protocol(bench, name):
    code = f"""
        import os, sys
        print("so far")
        data, descriptor = bytes.fromhex({BROKEN[name].hex()!r}), sys.stdout._link._descriptor
        while data:
            data = data[os.write(descriptor, data):]
        os._exit(0)
    """
    result = await bench.run(code)
    assert kind_of(result) == "protocol", result.text
    assert "so far" in result.text
    assert len(bench.logged("tool/ptc-dispatch-start")) == len(bench.logged("tool/ptc-dispatch"))
    assert await bench.value("return 'next'") == "next"


@shared
async def test_a_child_that_asks_for_files_and_never_listens_is_not_answered_ahead(bench):
    """The host stops reading, so the child's writes soon block, long before 400 MB of answers are made."""
    code = """
        import json, os, select, sys, typing
        request = json.dumps(["read", typing.__file__, 0]).encode()
        descriptor = sys.stdout._link._descriptor
        sent = 0
        while sent < 4000 and select.select([], [descriptor], [], 0.3)[1]:
            os.write(descriptor, len(request).to_bytes(4, "big") + request)
            sent += 1
        os._exit(7 if sent < 4000 else 8)
    """
    assert "exit code was 7" in (await bench.run(code)).text


@shared
async def test_a_forged_call_that_follows_a_reply_at_once_fails_as_protocol(bench):
    code = f"""
        import os, sys
        for _ in range(20):
            await tools.echo()
        os.write(sys.stdout._link._descriptor, bytes.fromhex({frame("call", 99, "echo", {}).hex()!r}))
        await asyncio.sleep(600)
    """
    result = await bench.run(code)
    assert (kind_of(result), "forged or repeated id" in result.text) == ("protocol", True)
