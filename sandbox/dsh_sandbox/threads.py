"""What Python code gets in place of threads: a pool that does each piece of work at once, where it is submitted.

Threads would take their turns differently in every run, so a program that had them could not be replayed. Nor would
they gain it anything, as it waits for nothing but tools. Compiled code may still start its own, through the gate.
"""

import concurrent.futures
import itertools
import threading
from collections.abc import Callable
from typing import Any, NoReturn

_serials = itertools.count()


class _Future(concurrent.futures.Future[Any]):
    """``as_completed`` and ``wait`` keep futures in sets, whose order must not depend on addresses."""

    def __init__(self) -> None:
        super().__init__()
        self._serial = next(_serials)

    def __hash__(self) -> int:
        return self._serial


class ThreadPoolExecutor(concurrent.futures.Executor):
    """It has one worker, which is the caller."""

    def __init__(
        self,
        max_workers: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
    ) -> None:
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        self._max_workers = max_workers or 1
        self._initializer, self._initargs = initializer, initargs
        self._shutdown = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> _Future:
        if self._shutdown:
            raise RuntimeError("cannot schedule new futures after shutdown")
        initializer, self._initializer = self._initializer, None
        if initializer is not None:
            initializer(*self._initargs)
        future = _Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except MemoryError:
            raise
        except BaseException as error:
            future.set_exception(error)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._shutdown = True


def install() -> None:
    """For the template, before it loads any package, as those keep the class that they find."""
    vars(concurrent.futures).update(ThreadPoolExecutor=ThreadPoolExecutor, ProcessPoolExecutor=_ProcessPoolExecutor)


def forbid() -> None:
    """For the template, once the packages are loaded."""

    def start(thread: object) -> NoReturn:
        raise RuntimeError("a program cannot start a thread; use ThreadPoolExecutor or a loop, or gather tool calls")

    threading.Thread.start = start  # type: ignore[method-assign, assignment]


class _ProcessPoolExecutor(concurrent.futures.Executor):
    """Work that was written for other processes may count on changing nothing in this one."""

    def __init__(self, *args: object, **options: object) -> None:
        raise RuntimeError("a program cannot start a process; use ThreadPoolExecutor or a loop")
