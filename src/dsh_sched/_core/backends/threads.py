"""Work of the library's own that would hold up the loop."""

from collections.abc import Callable
from typing import TypeVar

from .interface import Backend, ThreadUnavailable

_T = TypeVar("_T")


async def off_loop(backend: Backend, function: Callable[[], _T], *, shield: bool = False) -> _T:
    """Call the function in a thread, or here if none can be had, as a stall is better than a failed call."""
    try:
        return await backend.run_thread(function, "dsh-sched large value", shield=shield)
    except ThreadUnavailable:
        return function()


async def finish_off_loop(backend: Backend, function: Callable[[], _T]) -> _T:
    """Do as `off_loop` does, but drop a cancellation. Only a driver's job may, as the driver hears of it too."""
    values: list[_T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            values.append(function())
        except BaseException as error:
            errors.append(error)

    try:
        await off_loop(backend, run, shield=True)
    except backend.Cancelled:
        if not values and not errors:
            raise
    if errors:
        raise errors.pop()
    return values.pop()
