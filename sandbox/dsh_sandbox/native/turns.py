"""How the threads of packages share the one link to the host, and keep to their order in a replay.

One thread at a time uses the link. Which of several comes first differs from run to run, and a replay must make the
recorded calls in the recorded order. So a thread whose file call is not the next one lets the others go first. If
none of them makes that call soon, it goes on, and the host finds that the replay has gone another way.

That is enough while a thread's calls do not depend on the order, which `StoredFiles.apart` sees to. Threads that make
the same call and then differ can still take each other's places, and such a replay stops.
"""

import asyncio
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from ..files.place import WORKSPACE
from ..files.stored import Overtaken
from ..files.tree import TREE
from ..link import Link
from ..wire import Step, digest_of_call
from .traps import LOCK

_PATIENCE_SECONDS = 10  # For the call that is next, since the last one was made.
_called = threading.Condition(LOCK)
_recorded: dict[int, str] = {}  # The digests of the file calls that the replay has yet to make, by number.


def install() -> None:
    changes = {
        "exchange": _unless_tasks_are_ready,
        "take_turn": _unless_tasks_are_ready,
        "take_step": _noting_the_past,
        "call_blocking": _in_recorded_order,
    }
    for name, method in list(vars(Link).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(Link, name, _one_at_a_time(changes[name](method) if name in changes else method))


def _one_at_a_time(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def locked(*args: Any, **options: Any) -> Any:
        with LOCK:
            return method(*args, **options)

    return locked


def _unless_tasks_are_ready(exchange: Callable[..., Any]) -> Callable[..., Any]:
    """Since the loop chose to wait, another thread may have taken the reply that it waits for, with its own.

    The first argument of ``exchange`` says how long to wait, or whether to, so 0 makes it a poll.
    """

    def exchange_or_poll(link: Link, waits: object, *more: Any) -> Any:
        return exchange(link, 0 if getattr(asyncio._get_running_loop(), "_ready", None) else waits, *more)

    return exchange_or_poll


def _noting_the_past(take_step: Callable[..., Any]) -> Callable[..., Any]:
    def take(*args: Any) -> Step:
        step: Step = take_step(*args)
        _recorded.clear()
        _recorded.update(step["past"]["file_calls"] if "past" in step else ())
        return step

    return take


def _in_recorded_order(call: Callable[..., Any]) -> Callable[..., Any]:
    def call_in_turn(link: Link, name: str, arguments: dict[str, Any]) -> Any:
        if _recorded and link.tape is not None and link.tape.old is None:
            digest = digest_of_call(name, arguments)
            while _is_for_later(digest, link._last_id + 1) and _called.wait(_PATIENCE_SECONDS):
                if arguments.get("pattern") == "." and TREE.workspace.is_shared(f"{WORKSPACE}/{arguments['path']}"):
                    raise Overtaken
        try:
            return call(link, name, arguments)
        finally:
            _recorded.pop(link._last_id, None)
            _called.notify_all()

    return call_in_turn


def _is_for_later(digest: str, number: int) -> bool:
    return _recorded.get(number, digest) != digest and digest in _recorded.values()
