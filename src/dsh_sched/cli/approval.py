"""Asks the person at the terminal whether a call may run, whether to run it again, or for its value."""

import contextlib
import datetime
import json
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TextIO, TypeAlias, TypeVar

import trio

from dsh_sched import Answers, ApprovalOutcome, ApprovalRequest, Pending, Resolve

from .escaping import escape, one_line

_T = TypeVar("_T")
_Reader: TypeAlias = Callable[[str], _T | None]  # Gives the answer that a line stands for, if it stands for one.

_END = "\x04"  # Stands for Ctrl-D among the answers.
_YES_OR_NO: dict[str, Literal["allowed-once", "rejected"]] = {
    "y": "allowed-once",
    "yes": "allowed-once",
    "": "rejected",
    "n": "rejected",
    "no": "rejected",
}
_RETRY_OR_FAIL: dict[str, Literal["retry", "fail"]] = {"r": "retry", "retry": "retry", "f": "fail", "fail": "fail"}
_LATER: dict[str, Literal["deferred"]] = {"l": "deferred", "later": "deferred", _END: "deferred"}
_PROBLEMS = {
    "approval": "needs approval",
    "unknown": "started, and may have had effects",
    "input": "waits for input",
    "blocked": "cannot go on",
}
_DURABLE_PROMPT = "Allow {}? [y/N/later] "


class TerminalApprover:
    """Uses the controlling terminal, so the standard streams may be pipes. Without one, nothing is approved.

    ``quiet`` is entered round each question, to keep other output off it. With ``can_defer``, a question that gets
    no answer waits for one.
    """

    def __init__(
        self, quiet: Callable[[], contextlib.AbstractContextManager[object]], *, can_defer: bool = False
    ) -> None:
        self._quiet = quiet
        self._can_defer = can_defer
        self._turn = trio.Lock()

    async def __call__(self, request: ApprovalRequest) -> ApprovalOutcome:
        execution = request.execution
        reason = _reason_of(request)
        text = _describe(execution.name, "needs approval", reason, execution.masked_arguments)
        answers: Mapping[str, ApprovalOutcome]
        if self._can_defer:
            answers = {**_YES_OR_NO, **_LATER}
            return (
                await self._ask(text, _DURABLE_PROMPT.format(one_line(execution.name)), _one_of(answers)) or "deferred"
            )
        answers = {**_YES_OR_NO, _END: "cancelled"}
        return await self._ask(text, f"Allow {one_line(execution.name)}? [y/N] ", _one_of(answers)) or "unavailable"

    async def answer(self, pending: Sequence[Pending]) -> Answers:
        """What is put off is left out, and so is a blocked call, which the resumption tries again by itself."""
        answers: dict[str, Any] = {}
        for item in pending:
            read: _Reader[Any]
            if item.kind == "approval":
                prompt, read = _DURABLE_PROMPT.format(one_line(item.name)), _one_of({**_YES_OR_NO, **_LATER})
            elif item.kind == "unknown":
                prompt = "Run it again, or fail it? [retry/fail/Later] "
                read = _one_of({**_RETRY_OR_FAIL, **_LATER, "": "deferred"})
            elif item.kind == "input":
                prompt, read = 'Its value, as JSON such as "text" or 3? [JSON/reject/Later] ', _read_value
            else:
                continue
            answer = await self._ask(describe_pending(item), prompt, read)
            if answer is not None and answer != "deferred":
                answers[item.id] = answer
        return answers

    async def _ask(self, text: str, prompt: str, read: _Reader[_T]) -> _T | None:
        """Gives ``None`` if there is no terminal to ask on."""
        async with self._turn:
            try:
                with open("/dev/tty", "w", errors="backslashreplace") as terminal:
                    # A background job that read the terminal would be stopped, with nobody told why.
                    if os.tcgetpgrp(terminal.fileno()) != os.getpgrp():
                        return None
                    with self._quiet():
                        return await _ask_on(terminal, text, prompt, read)
            except OSError:
                return None


def describe_pending(item: Pending) -> str:
    reason = None if item.kind == "unknown" else _reason_of(item)
    lines = [_describe(item.name, _PROBLEMS[item.kind], reason, item.arguments or {})]
    if item.arguments is None:
        lines.append("  its arguments are too long to list until the run is resumed")
    if item.data is not None:
        lines.append(f"  data: {escape(json.dumps(item.to_json()['data'], ensure_ascii=False))}")
    if item.expires_at is not None:
        lines.append(f"  expires at {datetime.datetime.fromtimestamp(item.expires_at):%Y-%m-%d %H:%M:%S}")
    return "\n".join(lines)


def _reason_of(question: ApprovalRequest | Pending) -> str | None:
    reason = question.display_reason or question.reason
    return reason if reason is None or isinstance(reason, str) else reason["en"]


def _one_of(words: Mapping[str, _T]) -> _Reader[_T]:
    return lambda typed: words.get(typed.lower())


def _read_value(typed: str) -> Resolve | str | None:
    try:
        return Resolve(json.loads(typed))
    except (ValueError, RecursionError):
        return _one_of({**_LATER, "": "deferred", "reject": "rejected"})(typed)


async def _ask_on(terminal: TextIO, text: str, prompt: str, read: _Reader[_T]) -> _T:
    import termios

    keyboard = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
    try:
        termios.tcflush(keyboard, termios.TCIFLUSH)  # What was typed before the question is no answer to it.
        print(text, file=terminal)
        while True:
            print(prompt, end="", file=terminal, flush=True)
            line = b""
            try:
                line = await _read_line(keyboard)
            finally:
                if not line.endswith(b"\n"):
                    print(file=terminal, flush=True)
            typed = line.decode(errors="replace").strip() if line.endswith(b"\n") else _END
            if (answer := read(typed)) is not None:
                return answer
    finally:
        os.close(keyboard)


async def _read_line(keyboard: int) -> bytes:
    # Polled, because kqueue cannot wait on /dev/tty and a thread's read cannot be cancelled.
    while True:
        try:
            return os.read(keyboard, 4096)
        except BlockingIOError:
            await trio.sleep(0.02)


def _describe(tool: str, problem: str, reason: str | None, arguments: Any) -> str:
    """Every argument but a secret in full, behind a margin, so that none can pass for the question."""
    named = arguments if isinstance(arguments, dict) else {"arguments": arguments}
    lines = [
        f"{name}:\n{textwrap.indent(escape(value), '  ')}"
        if isinstance(value, str) and "\n" in value
        else f"{name}: {json.dumps(value, ensure_ascii=False)}"
        for name, value in named.items()
    ]
    heading = f"? {one_line(tool)} {problem}" + (f": {one_line(reason, 4_000)}" if reason else "")
    return "\n".join([heading, *(f"  │ {line}" for entry in lines for line in escape(entry).split("\n"))])
