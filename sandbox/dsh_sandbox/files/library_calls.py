"""Learning whether the program's call of a library returns or raises.

A library that fails tidies up before it raises: it closes the half of a file that it has written, or removes its
target. Seen from the file layer, that is just what it does when it succeeds. The difference shows only in the frame
that made the call, whose next step is either an instruction or an exception. So that frame is traced, as a debugger
would trace it, for that one step. Nothing is traced at any other time.
"""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_NO_FAILURES = (StopIteration, StopAsyncIteration, GeneratorExit, SystemExit)


class LibraryCalls:
    is_own: Callable[[str], bool]  # Whether the code of that file is the program's.

    def __init__(self, on_end: Callable[[list[Any], bool], None]) -> None:
        """``on_end`` is given what was held, and whether the call failed. What it raises, the call raises."""
        self._on_end = on_end
        self._held: dict[FrameType, list[Any]] = {}
        self.trace_main_thread: Callable[[Any], object] = getattr(threading, "settrace_all_threads", sys.settrace)

    def hold(self, item: object) -> bool:
        """Keep it until the call that is under way has ended. False if there is none, as when the program is over."""
        caller = self._caller_of(sys._getframe())
        is_worker = caller is None and threading.get_ident() != _main_thread()
        if is_worker:  # It works for the call in which the main thread waits.
            caller = self._caller_of(sys._current_frames().get(_main_thread()))
        if caller is None:
            return False
        held = self._held.setdefault(caller, [])
        if item not in held:
            held.append(item)
        if caller.f_trace is None:
            caller.f_trace, caller.f_trace_opcodes = self._step, True
            (self.trace_main_thread if is_worker else sys.settrace)(_ignore)
        return True

    def forget(self, item: object) -> None:
        """The rest of a call for which nothing is held need not be slowed by tracing."""
        for caller, held in list(self._held.items()):
            if held == [item]:
                self._stop_tracing(caller)

    def is_in_library(self) -> bool:
        """Whether the file layer has been called by another than the program."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_globals.get("__package__") == __package__:
            frame = frame.f_back
        return frame is not None and not self._is_caller(frame)

    def is_handling_error(self) -> bool:
        """Whether an exception is being handled that has yet to reach the program."""
        error = sys.exception()
        return bool(error and error.__traceback__ and not self._is_caller(error.__traceback__.tb_frame))

    def _step(self, frame: FrameType, event: str, details: Any) -> None:
        self._on_end(self._stop_tracing(frame), event == "exception" and not issubclass(details[0], _NO_FAILURES))

    def _stop_tracing(self, caller: FrameType) -> list[Any]:
        caller.f_trace, caller.f_trace_opcodes = None, False
        held = self._held.pop(caller, [])
        if not self._held:
            sys.settrace(None)
        return held

    def _caller_of(self, frame: FrameType | None) -> FrameType | None:
        while frame is not None and not self._is_caller(frame):
            frame = frame.f_back
        return frame

    def _is_caller(self, frame: FrameType) -> bool:
        """A pool calls a library on the program's behalf, and keeps the exception from it."""
        return self.is_own(frame.f_code.co_filename) or frame.f_code.co_qualname == "ThreadPoolExecutor.submit"


def _ignore(frame: FrameType, event: str, details: Any) -> None:
    """A thread heeds a frame's own trace function only while it has one for new frames."""


def _main_thread() -> int:
    return threading.main_thread().ident or 0
