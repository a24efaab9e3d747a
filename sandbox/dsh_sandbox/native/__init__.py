"""Files for compiled code, which asks the kernel for them and not Python.

The long filter answers each call that names a path, or one of the file layer's descriptors, with a signal in place of
carrying it out. `traps` handles that signal, and `calls` does what was asked with the same ``open`` and ``os`` that a
program uses. So C, C++ and Rust see the same three places, each access to the workspace is a sub-call, and what they
hold in memory is on the child's own heap, within its budget.

All this is convenience. The kernel has refused the call before the handler runs, whatever the handler then does.
"""

import asyncio
import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..files import handles
from ..link import Link
from . import calls, mappings, traps


def install(memory_mb: int) -> None:
    """For the template, once the packages are loaded. No call is trapped until a child is confined."""
    handles.RawFile.has_descriptor = True
    mappings.install()
    traps.install(calls.table(memory_mb))
    # A package's thread may come to read a file while the program prints, or calls a tool.
    for name in ("exchange", "take_turn"):
        setattr(Link, name, _unless_tasks_are_ready(getattr(Link, name)))
    for name, method in list(vars(Link).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(Link, name, _one_at_a_time(method))


def _unless_tasks_are_ready(exchange: Callable[..., Any]) -> Callable[..., Any]:
    """Since the loop chose to wait, another thread may have taken the reply that it waits for, with its own.

    The first argument of ``exchange`` says how long to wait, or whether to, so 0 makes it a poll.
    """

    def exchange_or_poll(link: Link, waits: object, *more: Any) -> Any:
        return exchange(link, 0 if getattr(asyncio._get_running_loop(), "_ready", None) else waits, *more)

    return exchange_or_poll


def _one_at_a_time(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def locked(*args: Any, **options: Any) -> Any:
        with traps.LOCK:
            return method(*args, **options)

    return locked
