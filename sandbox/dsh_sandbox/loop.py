"""Real asyncio on a loop that needs no descriptor of its own, and that scripts can run from inside.

In a recorded program the tape decides which timers fire, so the loop takes its turns by code of its own. That code
and `asyncio.wait_for` are then the same on every version of Python, and a record made on one replays on another.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from .link import Link
from .threads import ThreadPoolExecutor
from .timers import Timer, Timers

_tasks: Any = asyncio.tasks
_CLEAN_UP_ITERATIONS = 1_000


class ProgramLoop(asyncio.BaseEventLoop):
    """Where another loop asks a selector, this one exchanges frames with the host."""

    link: ClassVar[Link]
    is_kept = False  # A session's later programs need it, even if one closes it.
    _ready: Any
    _scheduled: list[Timer]
    _stopping: bool

    def __init__(self) -> None:
        super().__init__()
        self._selector = self

    def select(self, timeout: float | None) -> None:
        self.link.exchange(timeout)

    def _run_once(self) -> None:
        if not self.link.takes_turns:
            super()._run_once()  # type: ignore[misc]
            return
        due = self.link.take_turn(not (self._ready or self._stopping), Timers(self._scheduled))
        self._ready.extend(due)
        for _ in range(len(self._ready)):
            handle = self._ready.popleft()
            if not handle.cancelled():
                handle._run()

    def _process_events(self, events: object) -> None:
        pass

    def _write_to_self(self) -> None:
        pass

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        """The function runs at once, and finds no running loop, as it would on a thread."""
        with _outside_any_loop():
            done = (executor or ThreadPoolExecutor()).submit(func, *args)
        return asyncio.wrap_future(done, loop=self)

    def run_until_complete(self, future: Any) -> Any:
        """Works while a loop is running too, as a script's top level is itself a task."""
        with _outside_any_loop():
            if not self.is_running():
                return super().run_until_complete(future)
            backlog = len(self._ready)
            future = asyncio.ensure_future(future, loop=self)
            asyncio._set_running_loop(self)
            try:
                while not future.done():
                    self._run_once()
            finally:
                # The iteration that this interrupted has counted its callbacks, and will pop that many.
                for _ in range(backlog):
                    self.call_soon(int)
            return future.result()

    def wind_down(self, tasks: dict[Any, None]) -> None:
        """Let cancelled tasks clean up, for as long as they need not wait. Then drop whatever is left to do."""
        cancelled = list(tasks)
        for _ in range(_CLEAN_UP_ITERATIONS):
            if not self._ready:
                break
            self._scheduled.clear()
            self.stop()
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.run_forever()
            if not self._ready:
                for task in list(tasks):  # Those that wait again, and those that the clean-up has made.
                    task.cancel()
        self._ready.clear()
        self._scheduled.clear()
        for task in (*cancelled, *tasks):  # Or asyncio would complain of them in some later program's output.
            task._log_traceback = task._log_destroy_pending = False
        tasks.clear()

    def close(self) -> None:
        if not (self.is_running() or self.is_kept):
            super().close()


@contextlib.contextmanager
def _outside_any_loop() -> Iterator[None]:
    loop = asyncio._get_running_loop()
    task = loop and asyncio.current_task()
    if task:
        _tasks._leave_task(loop, task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
        if task:
            _tasks._enter_task(loop, task)


def install() -> None:
    """Make every loop a `ProgramLoop`, and let ``asyncio.run`` be called from the top level."""
    real_run = asyncio.run

    def run(main: Any, **options: Any) -> Any:
        with _outside_any_loop():
            return real_run(main, **options)

    vars(asyncio).update(run=run, new_event_loop=ProgramLoop)
    vars(asyncio.events).update(new_event_loop=ProgramLoop)


def pin() -> None:
    """Number the timers, and make ``wait_for`` take the same steps on every version of Python."""
    real_wait_for = asyncio.wait_for

    async def wait_for(fut: Any, timeout: float | None) -> Any:
        if not ProgramLoop.link.takes_turns or (timeout is not None and timeout <= 0):
            return await real_wait_for(fut, timeout)
        async with asyncio.timeout(timeout):
            return await fut

    vars(asyncio).update(wait_for=wait_for)
    vars(asyncio.tasks).update(wait_for=wait_for)
    vars(asyncio.events).update(TimerHandle=Timer)
