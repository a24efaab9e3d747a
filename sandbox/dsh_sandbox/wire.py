"""What host, template and child say to each other.

A frame is a length and a payload. The child's payloads are JSON arrays, which the host can parse safely:

    ["ready", layers, pid, cpu_ns]   ["unavailable", why]   ["print", text]   ["call", id, name, arguments]
    ["cancel", id]        ["unfinished", text]   ["done", unsent] or ["done", unsent, result]   ["fail", kind, text]
    ["shown", text]       ["notes", notes]   ["waiting", replies_taken]   ["image", base64]   ["cut", bytes]
    ["list", folder]      ["read", path, offset]    ["access"]   ["part", path, number]

The host sends ``()`` as notice that a program may be coming, then ``(source,)`` or ``(step,)``, then
``(id, True, value)`` or ``(id, False, (code, message))`` for each call. During a recorded program, ``()`` asks the
child to say whenever it waits. The last four frames above are requests about files, and their answers have the id 0.
The text of a part comes ahead of its answer, in pieces of ``(0, text)``.
The host's frames are in MessagePack, which is quickest, or else marshalled or JSON, which lose nothing.
"""

import hashlib
import json
import marshal
import struct
from typing import Any, TypedDict

import msgspec

from .lossless import thaw

LENGTH = struct.Struct("!I")

# Host to template: an operation, a child's number, and for a copy that of its original.
# Back: the first two, and a pid or an exit code.
REQUEST = struct.Struct("!cII")
REPLY = struct.Struct("!cIi")
FORK = b"F"
FORK_SPARE = b"S"
COPY = b"C"  # The answer is 1 if the original may now clone itself, and `COPIED` will then follow.
COPIED = b"D"
REAP = b"R"
HELLO = b"H"  # Followed by as many bytes of error text as its last field says.
INDEX = b"I"  # Comes before a good HELLO, and is followed likewise by the index of installed files.
VERSIONS = b"V"  # The same, with the versions of the loaded packages.

# For a child that can no longer send a frame.
EXIT_TIMEOUT = 124
EXIT_MEMORY = 125
EXIT_STUCK = 126  # The template reports this of a child that it ended, as all its threads were waiting.

MAX_THREADS = 32  # In a child whose packages have compiled code, with its first.
MAX_FAILURE_CHARS = 16_000
METER_INTERVAL_MS = 20  # How often a child with a budget for each program looks at its CPU time.


class Settings(TypedDict):
    cpu_ms: float
    memory_mb: int
    max_output_bytes: int
    max_frame_bytes: int
    max_pending_sub_calls: int
    max_sub_calls: int
    confinement: str
    preload: list[str]
    preload_paths: list[str]
    language_layer: bool
    seed: int | None


# The kinds of note on a tape. With each a number, except that a seed is text and a turn is a list of numbers.
CLOCK, CPU, WALL, DRIFT, READINGS, SEED, STREAM = "clock", "cpu", "wall", "drift", "readings", "seed", "stream"
NUMBER_NOTES = (CLOCK, CPU, WALL, DRIFT, READINGS)
WAIT, POLL = "wait", "poll"
ACT, END = "act", "end"  # The host adds these, when it gives notes back.


class Past(TypedDict):
    """What earlier processes noted for a program."""

    old_notes: list[Any]  # In the format of version 0.1.0. They come first.
    notes: list[Any]
    replies: int  # How many follow the step.
    file_calls: list[tuple[int, str]]  # The number and the digest of each call of a file tool.


class Step(TypedDict, total=False):
    """A program to run, or between a session's programs a change to make."""

    is_metered: bool  # The first step of a child that is no spare: each program has a CPU budget.
    is_of_session: bool  # With that: the child may be copied.
    copy: bool
    source: str
    recorded: bool
    past: Past
    replay_cpu_ms: float
    place: int  # The program's number in its session. Without one, the child runs no other.
    values: dict[str, Any]
    seed: str
    is_for_numpy_too: bool  # With a seed. Version 0.1.0 did not seed numpy's own generators again.
    get: str  # A variable's name.
    may_run_code: bool  # Whether the program's own code may run, to convert that variable.


_MARSHALLED = b"\xc1"  # No MessagePack starts with this byte.
_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder().decode
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode


def encoded(value: object) -> bytes:
    """Lossless JSON as compact text. msgspec is several times as fast, but refuses a lone surrogate."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return utf8(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def digest_of_call(name: str, arguments: dict[str, Any]) -> str:
    """What a replay's call must have in common with the recorded one.

    The bytes of a binary file do not count, as compiled code puts random ids and times in them that no tape can pin.
    Such a write is never made again, and one that has yet to run is compared in full.
    """
    if name == "write_file" and arguments.get("encoding") == "base64":
        arguments = {key: value for key, value in arguments.items() if key not in ("content", "expect")}
    return hashlib.sha256(encoded(arguments)).hexdigest()[:32]


def decoded(payload: bytes | bytearray) -> Any:
    """Raises `ValueError` or `RecursionError`."""
    try:
        return _decode(payload)
    except (msgspec.DecodeError, ValueError):  # Lone surrogates again, and the very longest integers.
        return json.loads(payload.decode("utf-8", "surrogatepass"))


def host_frame(*message: object, json_text: bytes | None = None) -> bytes:
    """``json_text`` is the JSON of the last part, if that is large and its text is at hand."""
    try:
        payload = _pack(message)
    except (OverflowError, UnicodeEncodeError):  # An integer past 64 bits, or a lone surrogate.
        if json_text is None:
            payload = _MARSHALLED + marshal.dumps(thaw(list(message)))
        else:
            payload = b"%b,%b]" % (encoded(message[:-1])[:-1], json_text)
    return LENGTH.pack(len(payload)) + payload


def host_message(payload: memoryview) -> Any:
    if payload[0] == ord("["):  # In MessagePack that is a number, which no message is.
        return decoded(bytes(payload))
    return marshal.loads(payload[1:]) if payload[:1] == _MARSHALLED else _unpack(payload)


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
