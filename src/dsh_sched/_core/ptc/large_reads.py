"""Reads of files that are too large for a record.

A child asks for each part of such a file by a request, and the host makes the call of ``read_file`` for it, with all
of policy. A record holds only the digest of the answer. A replay therefore makes these calls again, which is safe as
the tool is read-only, and stops if an answer is not the recorded one.
"""

import contextlib
import contextvars
import hashlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeAlias

from dsh_sandbox.wire import encoded, host_frame, utf8

from ..pipeline.execution import ToolCall
from ..values.results import ToolExecutionResult

Execute: TypeAlias = Callable[[ToolCall], Awaitable[ToolExecutionResult]]
Answer: TypeAlias = tuple[bool, Any]  # Whether it succeeded, and the value or the code and message.

_PIECE_CHARS = 2**15

_reader: contextvars.ContextVar[tuple[Any, str, Execute] | None] = contextvars.ContextVar(
    "dsh_sched.large_reads", default=None
)


@contextlib.contextmanager
def reading_through(scope: Any, call_id: str, execute: Execute) -> Iterator[None]:
    """Say how the programs that run or replay within the block make their calls, and whose id those extend."""
    token = _reader.set((scope, call_id, execute))
    try:
        yield
    finally:
        _reader.reset(token)


class PartReader:
    """For one program. While a child that reads in order works on one part, the host reads the next."""

    def __init__(self) -> None:
        self._last: tuple[str, int, int] | None = None  # Its path, its number, and which of the program's calls it was.
        self._is_in_order = False
        self._ahead: Answer | None = None

    async def read(self, path: str, part: int, call_number: int) -> Answer:
        """What was read ahead serves only the very next call, as any other might change the file."""
        self._is_in_order = self._last == (path, part - 1, call_number - 1)
        self._last, ahead, self._ahead = (path, part, call_number), self._ahead, None
        return ahead if ahead is not None and self._is_in_order else await _read_part(path, part, str(call_number))

    async def read_ahead(self, answer: Answer) -> None:
        """Call it once the answer to the last read has gone."""
        succeeded, value = answer
        if self._last is not None and self._is_in_order and succeeded and value.get("next_part"):
            path, part, call_number = self._last
            self._ahead = await _read_part(path, part + 1, f"{call_number}-next")


async def _read_part(path: str, part: int, label: str) -> Answer:
    reader = _reader.get()
    tool = reader and reader[0].get("read_file")
    if not (reader and tool and tool.read_only):  # No other may be run again, unrecorded.
        return False, ("UNKNOWN_TOOL", "this agent has no read_file that is read-only")
    _, call_id, execute = reader
    # It is a peek, since the file counted as seen when it was opened, and a replay sees nothing new.
    arguments = {"path": path, "encoding": "base64", "part": part, "peek": True, "is_open": True}
    result = await execute(ToolCall(f"{call_id}:part:{label}", "read_file", arguments))
    if result.error is None:
        return True, result.value
    return False, (result.error.info and result.error.info.code, result.error.message)


def frames_of_answer(answer: Answer) -> Iterator[bytes]:
    """The text goes ahead in pieces. Each is copied several times on its way, which is quick while it is in a cache."""
    succeeded, outcome = answer
    if succeeded and isinstance(outcome, dict) and isinstance(text := outcome.get("text"), str):
        for start in range(0, len(text), _PIECE_CHARS):
            yield host_frame(0, text[start : start + _PIECE_CHARS])
        outcome = {**outcome, "text": ""}
    yield host_frame(0, succeeded, outcome)


def digest_of_answer(answer: Answer) -> str:
    """It covers the file's size and time as well as the part's content."""
    succeeded, outcome = answer
    if not (succeeded and isinstance(outcome, dict) and isinstance(outcome.get("text"), str)):
        return "failed"
    digest = hashlib.sha256(encoded({**outcome, "text": ""}))
    digest.update(utf8(outcome["text"]))
    return digest.hexdigest()[:32]
