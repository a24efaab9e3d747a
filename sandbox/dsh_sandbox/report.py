"""A program's failure in words: a traceback of its own lines, and what to write instead."""

import asyncio
import gc
import io
import linecache
import re
import traceback
import weakref
from collections.abc import Iterator
from types import CoroutineType, FrameType
from typing import Any

from . import identity
from .bindings import ToolCallError, spelled
from .graft import is_program
from .own_code import is_own
from .policy import Refused
from .wire import MAX_FAILURE_CHARS

FORGOTTEN_AWAIT = "A tool call gives its value only when awaited: write `await tools.name(...)`."
_HINTS = {
    r"the JSON object must be str.*not (dict|list)": "A tool's value is already parsed: drop json.loads.",
    r"await tools\b.*\)[\[.].*\n.*\n.*'coroutine'": "Await first, then look inside: `(await tools.name(...))[key]`.",
    r"await (\w+)\(.*\n.*\nNameError: name '\1'": "A tool is called as `await tools.name(...)`.",
    r"'coroutine'|type coroutine|not coroutine": FORGOTTEN_AWAIT,
    r"'dict' object has no attribute": 'To read an entry of a dict, write value["key"], not value.key.',
    r"ModuleNotFoundError: No module named|Missing optional dependency": (
        "A program cannot install packages: do this step without the missing one."
    ),
    r"Operation not permitted": "A program cannot reach the network or processes itself: use tools.",
}
_NOTHING_KEPT = "Nothing is kept from one program to the next: each must define and import all that it uses."

# The loose ends that have been told of, so that a session's next program is not blamed for them.
_told: weakref.WeakSet[Any] = weakref.WeakSet()


def remember_source(source: str, filename: str) -> None:
    lines = io.StringIO(source + "\n", newline=None).readlines()
    linecache.cache[filename] = (len(source), None, lines, filename)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_out_of_memory, error.exceptions))
    return isinstance(error, MemoryError)


def describe(error: BaseException, *, in_session: bool) -> str:
    if isinstance(error, Refused):
        return _cut(f"The program was refused, and none of it ran.\n{error}")
    if isinstance(error, SyntaxError) and is_program(error.filename) and not error.text:
        error.text = linecache.getline(str(error.filename), error.lineno or 0)
    summary = traceback.TracebackException.from_exception(error, lookup_lines=False)
    for part in _parts(summary):
        part.stack[:] = [frame for frame in part.stack if is_own(frame.filename)]
    text = "".join(summary.format()).rstrip()
    if origins := dict.fromkeys(_origins(error)):
        return _cut("\n".join([text, *origins]))
    text = _cut(text)
    hints = [hint for pattern, hint in _HINTS.items() if re.search(pattern, text)]
    if type(error) is NameError and not in_session:
        hints.append(_NOTHING_KEPT)
    return _cut("\n".join([text, *hints[:1]]))


def describe_value(value: object, limit: int) -> str:
    """A last expression as a notebook shows it. What is yet to be awaited is reported elsewhere."""
    if value is None or asyncio.iscoroutine(value) or asyncio.isfuture(value):
        return ""
    try:
        return _cut(repr(value), min(limit, MAX_FAILURE_CHARS))
    except BaseException as error:
        return f"<a {type(value).__name__}, whose repr raised {type(error).__name__}>"


def describe_position(frame: FrameType | None) -> str:
    frames = [(f, line) for f, line in traceback.walk_stack(frame) if is_own(f.f_code.co_filename)]
    stack = "".join(traceback.StackSummary.extract(reversed(frames)).format())
    return _cut(stack and f"Traceback (most recent call last):\n{stack}".rstrip())


def describe_unawaited(filename: str, line: int, name: str) -> str:
    source = linecache.getline(filename, line).strip()
    return _cut(
        f'  File "{filename}", line {line}\n    {source}\n'
        f"This call was never awaited, so the tool did not run: write `await {spelled(name)}(...)`. "
        "The rest of the program did run, and its other calls took effect."
    )


def describe_loose_ends() -> str:
    """What the program's own coroutines and tasks left undone. CPython would warn of most of it as it exits."""
    notes: dict[str, None] = {}
    kinds = (CoroutineType, asyncio.Task, identity.Task)
    found: list[Any] = [each for each in gc.get_objects() if type(each) in kinds]
    tasks = [each for each in found if type(each) is not CoroutineType]
    # A task that was cancelled is not missed, and the current one is ending the program.
    current = asyncio._get_running_loop() and asyncio.current_task()
    excused = {each for task in tasks if task.cancelling() or task is current for each in _await_chain(task)}
    for each in found:
        if each in _told:
            continue
        if type(each) is not CoroutineType:
            if each._log_traceback and each.done():
                notes[f"a task failed, and nothing asked for its result: {each.exception()!r:.200}"] = None
                _told.add(each)
        elif each.cr_frame and is_program(each.cr_code.co_filename) and not each.cr_running and each not in excused:
            state = f"was still waiting at line {each.cr_frame.f_lineno}" if each.cr_suspended else "never ran"
            notes[f"{each.__name__}() {state}"] = None
            _told.add(each)
    return _cut("; ".join(sorted(notes)[:10]))


def _await_chain(task: "asyncio.Task[Any]") -> Iterator[object]:
    coroutine: object = task.get_coro()
    while isinstance(coroutine, CoroutineType):
        yield coroutine
        coroutine = coroutine.cr_await


def _origins(error: BaseException) -> Iterator[str]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _origins(member)
    elif isinstance(error, ToolCallError) and isinstance(error.tool_name, str):
        yield f"(from {spelled(error.tool_name)}{f', code {error.code}' if error.code else ''})"


def _parts(summary: traceback.TracebackException) -> Iterator[traceback.TracebackException]:
    pending = [summary]
    while pending:
        part = pending.pop()
        yield part
        pending += [other for other in (part.__cause__, part.__context__, *(part.exceptions or ())) if other]


def _cut(text: str, limit: int = MAX_FAILURE_CHARS) -> str:
    half = max(limit // 2 - 10, 1)
    return text if len(text) <= limit else f"{text[:half]}\n[...]\n{text[-half:]}"
