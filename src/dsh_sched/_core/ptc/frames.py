"""The host's side of a child's protocol: bytes in, checked frames out. No I/O.

Nothing from the child is trusted. Whatever a well-behaved child would not send raises `ProtocolError`, and no
input raises anything else.
"""

import binascii
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from dsh_sandbox.pictures import MAX_PICTURE_BYTES, MAX_PICTURES, media_type
from dsh_sandbox.wire import LENGTH, MAX_FAILURE_CHARS, NUMBER_NOTES, POLL, SEED, STREAM, WAIT, decoded, utf8

from ..values.content import ImageBlock
from ..values.json import TooMuchWork
from ..values.large import HostFreezer
from .config import SandboxConfig
from .long_frames import LONG_FRAME_BYTES, LongFrame, weight_of_memory, weight_of_text

_CHILD_FAILURES = ("exception", "timeout", "memory", "invalid-output", "output-limit")
_MAX_PATH_CHARS = 4096
_HOST_SHARE = "What it sends to tools counts too, until they have answered; send less at once."


class ProtocolError(Exception):
    pass


class Ready(NamedTuple):
    """Sent before any program runs, so it can be believed."""

    layers: list[str]
    pid: int = 0
    cpu_ns: int = 0


class Printed(NamedTuple):
    text: str


class Cut(NamedTuple):
    """The program printed too much, by this many bytes. The prints that follow are the end of it all."""

    left_out: int


class Called(NamedTuple):
    number: int
    name: str
    arguments: dict[str, Any]


class Cancelled(NamedTuple):
    number: int


class Unfinished(NamedTuple):
    text: str


class Noted(NamedTuple):
    """A stretch of the child's tape."""

    notes: list[list[Any]]
    size: int


class Waiting(NamedTuple):
    replies_taken: int


class Requested(NamedTuple):
    """A question about files, which the host answers itself: ``"list"``, ``"read"``, ``"access"`` or ``"part"``."""

    kind: str
    path: str = ""
    offset: int = 0  # Or the number of a part.


class Pictured(NamedTuple):
    image: ImageBlock


class Done(NamedTuple):
    unsent: int
    result: Any
    shown: str = ""  # The last expression.


class Failed(NamedTuple):
    kind: str
    detail: str


Frame: TypeAlias = (
    Ready
    | Printed
    | Cut
    | Called
    | Cancelled
    | Unfinished
    | Requested
    | Pictured
    | Noted
    | Waiting
    | Done
    | Failed
    | LongFrame
)


class FrameParser:
    """For one program. A session's later ones start with ``is_ready``."""

    def __init__(self, config: SandboxConfig, *, is_recorded: bool = False, is_ready: bool = False) -> None:
        self._config = config
        self._longest = max(config.max_frame_bytes, config.max_output_bytes + 64, 8 * MAX_FAILURE_CHARS)
        self._buffer = bytearray()
        self._is_recorded = is_recorded
        self.is_ready = is_ready
        self.has_spoken = False  # Whether there has been a frame from the program itself.
        self.print_budget = config.max_output_bytes
        self._is_cut = False
        self._told_of_unfinished = False
        self._shown = ""
        self._pictures = 0
        self._last_number = 0
        self._parts = 0
        self._pending: dict[int, tuple[int, int]] = {}  # The size and the weight of each unanswered call.
        self._pending_bytes = 0
        self._pending_weight = 0
        self._weight_limit = weight_of_memory(config.memory_mb)
        self._cancelled: set[int] = set()

    @property
    def calls_made(self) -> int:
        """With those that the host makes for the parts of large files."""
        return self._last_number + self._parts

    @property
    def is_between_frames(self) -> bool:
        return not self._buffer

    @property
    def _may_cut(self) -> bool:
        return self.print_budget < 0 and not self._is_cut

    def feed(self, data: bytes) -> Iterator[Frame]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= LENGTH.size:
            (size,) = LENGTH.unpack_from(buffer)
            if size > self._longest:
                raise ProtocolError(f"a frame of {size:,} bytes is past the limit of {self._longest:,}")
            if len(buffer) < LENGTH.size + size:
                return
            payload = buffer[LENGTH.size : LENGTH.size + size]
            del buffer[: LENGTH.size + size]
            freezer = HostFreezer(self._weight_limit)
            start = freezer.weight = self._pending_weight
            long_frame = LongFrame(payload, freezer, self._is_recorded) if size > LONG_FRAME_BYTES else None
            try:
                freezer.spend(weight_of_text(size))
                if long_frame is None:
                    frame = self._checked(decoded(payload), size, freezer.freeze)
                else:
                    yield long_frame
                    frame = self._checked(long_frame.take(), size, lambda frozen, depth: frozen)
                if isinstance(frame, Called):
                    self._admit(frame.number, size, freezer.weight - start)
            except TooMuchWork:
                frame = Failed("memory", _HOST_SHARE)
            except (ValueError, RecursionError):
                raise ProtocolError("a frame is not lossless JSON") from None
            if frame is not None:
                yield frame

    def end(self) -> None:
        """The stream has ended."""
        if self._buffer:
            raise ProtocolError("the last frame is cut short")

    def answered(self, number: int) -> None:
        size, weight = self._pending.pop(number)
        self._pending_bytes -= size
        self._pending_weight -= weight

    def _checked(self, frame: Any, size: int, freeze: Callable[[Any, int], Any]) -> Frame | None:
        if not self.is_ready:
            match frame:
                case ["ready", list(layers), *process] if _is_greeting(layers, process):
                    self.is_ready = True
                    return Ready(layers, *process)
                case ["unavailable", str(why)]:
                    advice = 'SandboxConfig(confinement="process") runs programs without it, and without its protection'
                    return Failed("sandbox-unavailable", f"The kernel layer cannot be had: {why}. {advice}.")
            raise ProtocolError("the first frame is not a greeting")
        self.has_spoken = True
        match frame:
            case ["call", number, str(name), dict(arguments)] if type(number) is int:
                return Called(number, name, freeze(arguments, 0))
            case ["notes", list(notes)] if self._is_recorded and all(map(_is_note, notes)):
                return Noted(notes, size)
            case ["done", unsent, *result] if type(unsent) is int and 0 <= unsent < 2**32 and len(result) <= 1:
                if size - len(f'["done",{unsent},]') > self._config.max_output_bytes:
                    return Failed("output-limit", "")
                return Done(unsent, freeze(result[0], 1) if result else None, self._shown)
            case ["print", str(text)] if text and self.print_budget >= 0:
                return Printed(self._within_budget(text))
            case ["cut", count] if type(count) is int and 0 < count < 2**63 and self._may_cut:
                self._is_cut, self.print_budget = True, self._config.max_output_bytes // 2
                return Cut(count)
            case ["cancel", number] if type(number) is int:
                if not 0 < number <= self._last_number or number in self._cancelled:
                    raise ProtocolError("a cancellation has a forged or repeated id")
                self._cancelled.add(number)
                return Cancelled(number)
            case ["unfinished", str(text)] if not self._told_of_unfinished:
                self._told_of_unfinished = True
                return Unfinished(text[:MAX_FAILURE_CHARS])
            case ["shown", str(text)] if text and not self._shown:
                self._shown = text[:MAX_FAILURE_CHARS]
                return None
            case ["list", str(folder)]:
                return Requested("list", folder)
            case ["read", str(path), offset] if type(offset) is int and 0 <= offset < 2**48:
                return Requested("read", path, offset)
            case ["part", str(path), part] if type(part) is int and 0 <= part < 2**20:
                self._parts += 1
                if len(path) > _MAX_PATH_CHARS or self.calls_made > self._config.max_sub_calls:
                    raise ProtocolError("the parts are past the limit on their number, or on a path's length")
                return Requested("part", path, part)
            case ["access"]:
                return Requested("access")
            case ["image", str(text)] if self._pictures < MAX_PICTURES:
                self._pictures += 1
                return Pictured(_image_of(text))
            case ["waiting", count] if self._is_recorded and type(count) is int:
                return Waiting(count)
            case ["fail", "diverged", ""] if self._is_recorded:
                return Failed("diverged", "")
            case ["fail", str(kind), str(detail)] if kind in _CHILD_FAILURES:
                return Failed(kind, detail[:MAX_FAILURE_CHARS])
        raise ProtocolError("a frame is of an unknown or unexpected form")

    def _admit(self, number: int, size: int, weight: int) -> None:
        config = self._config
        if number != self._last_number + 1:
            raise ProtocolError("a call has a forged or repeated id")
        self._last_number = number
        self._pending[number] = (size, weight)
        self._pending_weight += weight
        self._pending_bytes += size
        if (
            self.calls_made > config.max_sub_calls
            or len(self._pending) > config.max_pending_sub_calls
            or self._pending_bytes > config.max_frame_bytes
        ):
            raise ProtocolError("the calls are past the limit on their number or size")

    def _within_budget(self, text: str) -> str:
        data, room = utf8(text), self.print_budget
        self.print_budget -= len(data)
        return text if len(data) <= room else data[:room].decode("utf-8", "ignore")


def _image_of(text: str) -> ImageBlock:
    try:
        data = binascii.a2b_base64(text, strict_mode=True) if len(text) <= MAX_PICTURE_BYTES * 4 // 3 else b""
    except ValueError:
        data = b""
    kind = media_type(data)
    if kind is None:
        raise ProtocolError("a picture is too large, or of no known kind")
    return ImageBlock(kind, text)


def _is_greeting(layers: list[Any], process: list[Any]) -> bool:
    are_layers = all(layer in ("seccomp", "landlock", "gate") for layer in layers)
    return are_layers and len(process) <= 2 and all(type(figure) is int for figure in process)


def _is_note(note: object) -> bool:
    """Notes go into a store, and from there to another child, so their form is checked here."""
    match note:
        case [position, kind, str(seed)] if kind in (SEED, STREAM):
            return _is_number(position) and seed.isascii()
        case [position, kind, [_, _, *_] as turn] if kind in (WAIT, POLL):
            return all(map(_is_number, [position, *turn]))
        case [position, kind, value] if kind in NUMBER_NOTES:
            return _is_number(position) and _is_number(value)
    return False


def _is_number(value: object) -> bool:
    return type(value) is int and abs(value) < 2**63
