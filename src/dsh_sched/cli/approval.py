"""Asks the person at the terminal whether a call may run."""

import contextlib
import json
import os
import textwrap
from collections.abc import Callable
from typing import TextIO

import trio

from dsh_sched import ApprovalOutcome, ApprovalRequest

from .escaping import escape, one_line

_ANSWERS: dict[bytes, ApprovalOutcome] = {
    b"y": "allowed-once",
    b"yes": "allowed-once",
    b"": "rejected",
    b"n": "rejected",
    b"no": "rejected",
}


class TerminalApprover:
    """Uses the controlling terminal, so the standard streams may be pipes. Without one, nothing is approved.

    ``quiet`` is entered round each question, to keep other output off it.
    """

    def __init__(self, quiet: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._quiet = quiet
        self._turn = trio.Lock()

    async def __call__(self, request: ApprovalRequest) -> ApprovalOutcome:
        async with self._turn:
            try:
                with open("/dev/tty", "w", errors="backslashreplace") as terminal:
                    # A background job that read the terminal would be stopped, with nobody told why.
                    if os.tcgetpgrp(terminal.fileno()) != os.getpgrp():
                        return "unavailable"
                    with self._quiet():
                        return await _ask(terminal, request)
            except OSError:
                return "unavailable"


async def _ask(terminal: TextIO, request: ApprovalRequest) -> ApprovalOutcome:
    import termios

    keyboard = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
    try:
        termios.tcflush(keyboard, termios.TCIFLUSH)  # What was typed before the question is no answer to it.
        print(_describe(request), file=terminal)
        while True:
            print(f"Allow {one_line(request.execution.name)}? [y/N] ", end="", file=terminal, flush=True)
            line = b""
            try:
                line = await _read_line(keyboard)
            finally:
                if not line.endswith(b"\n"):
                    print(file=terminal, flush=True)
            if not line.endswith(b"\n"):
                return "cancelled"
            if outcome := _ANSWERS.get(line.strip().lower()):
                return outcome
    finally:
        os.close(keyboard)


async def _read_line(keyboard: int) -> bytes:
    # Polled, because kqueue cannot wait on /dev/tty and a thread's read cannot be cancelled.
    while True:
        try:
            return os.read(keyboard, 4096)
        except BlockingIOError:
            await trio.sleep(0.02)


def _describe(request: ApprovalRequest) -> str:
    """Every argument in full, behind a margin, so that none can pass for the question."""
    execution = request.execution
    reason = request.display_reason or request.reason
    if reason is not None and not isinstance(reason, str):
        reason = reason["en"]
    arguments = execution.arguments if isinstance(execution.arguments, dict) else {"arguments": execution.arguments}
    lines = [
        f"{name}:\n{textwrap.indent(escape(value), '  ')}"
        if isinstance(value, str) and "\n" in value
        else f"{name}: {json.dumps(value, ensure_ascii=False)}"
        for name, value in arguments.items()
    ]
    heading = f"? {one_line(execution.name)} needs approval" + (f": {one_line(reason, 400)}" if reason else "")
    return "\n".join([heading, *(f"  │ {line}" for entry in lines for line in escape(entry).split("\n"))])
