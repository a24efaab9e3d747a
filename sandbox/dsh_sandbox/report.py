"""A program's failure in words: a traceback of its own lines, and what to write instead."""

import io
import linecache
import re
import traceback
from collections.abc import Iterator
from types import FrameType

from .bindings import ToolCallError, spelled
from .graft import FILENAME
from .policy import Refused
from .wire import MAX_FAILURE_CHARS

FORGOTTEN_AWAIT = "A tool call gives its value only when awaited: write `await tools.name(...)`."
_HINTS = {
    r"the JSON object must be str": "A tool's value is already parsed: drop json.loads and use it as it is.",
    r"await tools\b.*\)[\[.].*\n.*\n.*'coroutine'": "Await first, then look inside: `(await tools.name(...))[key]`.",
    r"await (\w+)\(.*\n.*\nNameError: name '\1'": "A tool is called as `await tools.name(...)`.",
    r"'coroutine'|type coroutine|not coroutine": FORGOTTEN_AWAIT,
    r"'dict' object has no attribute": 'A tool\'s value is plain data: write value["key"], not value.key.',
    r"Operation not permitted": "A program cannot reach files, the network or processes itself: use tools.",
}


def remember_source(source: str) -> None:
    lines = io.StringIO(source + "\n", newline=None).readlines()
    linecache.cache[FILENAME] = (len(source), None, lines, FILENAME)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_out_of_memory, error.exceptions))
    return isinstance(error, MemoryError)


def describe(error: BaseException) -> str:
    if isinstance(error, Refused):
        return _cut(f"The program was refused, and none of it ran.\n{error}")
    if isinstance(error, SyntaxError) and error.filename == FILENAME and not error.text:
        error.text = linecache.getline(FILENAME, error.lineno or 0)
    summary = traceback.TracebackException.from_exception(error, lookup_lines=False)
    for part in _parts(summary):
        part.stack[:] = [frame for frame in part.stack if frame.filename == FILENAME]
    text = "".join(summary.format()).rstrip()
    if isinstance(error, ToolCallError) and error.tool_name is not None:
        return _cut(f"{text}\n(from {spelled(error.tool_name)}{f', code {error.code}' if error.code else ''})")
    text = _cut(text)
    return next((_cut(f"{text}\n{hint}") for pattern, hint in _HINTS.items() if re.search(pattern, text)), text)


def describe_position(frame: FrameType | None) -> str:
    frames = [(f, line) for f, line in traceback.walk_stack(frame) if f.f_code.co_filename == FILENAME]
    stack = "".join(traceback.StackSummary.extract(reversed(frames)).format())
    return _cut(stack and f"Traceback (most recent call last):\n{stack}".rstrip())


def describe_unawaited(line: int, name: str) -> str:
    source = linecache.getline(FILENAME, line).strip()
    return _cut(
        f'  File "{FILENAME}", line {line}\n    {source}\n'
        f"This call was never awaited, so the tool did not run: write `await {spelled(name)}(...)`."
    )


def _parts(summary: traceback.TracebackException) -> Iterator[traceback.TracebackException]:
    pending = [summary]
    while pending:
        part = pending.pop()
        yield part
        pending += [other for other in (part.__cause__, part.__context__, *(part.exceptions or ())) if other]


def _cut(text: str) -> str:
    half = MAX_FAILURE_CHARS // 2 - 10
    return text if len(text) <= MAX_FAILURE_CHARS else f"{text[:half]}\n[...]\n{text[-half:]}"
