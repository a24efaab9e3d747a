"""Real asyncio on a loop that needs no descriptor of its own, and that scripts can run from inside."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from .threads import ThreadPoolExecutor

_tasks: Any = asyncio.tasks
_CLEAN_UP_ITERATIONS = 1_000


class ProgramLoop(asyncio.BaseEventLoop):
    """Where another loop asks a selector, this one exchanges frames with the host."""

    exchange: ClassVar[Callable[[float | None], None]]
    is_kept = False  # A session's later programs need it, even if one closes it.
    _ready: Any
    _scheduled: list[asyncio.TimerHandle]
    _run_once: Callable[[], None]

    def __init__(self) -> None:
        super().__init__()
        self._selector = self

    def select(self, timeout: float | None) -> None:
        ProgramLoop.exchange(timeout)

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
