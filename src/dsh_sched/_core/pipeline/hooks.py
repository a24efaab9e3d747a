"""Listeners and guards by scope, and the running of a waterfall."""

import inspect
import logging
import threading
import types
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs

from ..backends.interface import open_to_ctrl_c, protected_from_ctrl_c
from ..tools.definition import is_async
from ..tools.registry import Disposer, once

logger = logging.getLogger("dsh_sched")

PRE_EXECUTE = "tools/pre-execute"
EXECUTE = "tools/execute"
POST_EXECUTE = "tools/post-execute"
DISPATCH_LOG = "tools/ptc-dispatch-log"
RESULT = "tools/result"
CHANGE = "tools/change"
ACTIVITY = "tools/activity"
ERROR = "tools/error"
EVENTS = (PRE_EXECUTE, EXECUTE, POST_EXECUTE, DISPATCH_LOG, RESULT, CHANGE, ACTIVITY, ERROR)

# What else a scope hands down to those below it.
GUARD = "guard"
LIMIT = "limit"  # A `Budget`.
PROPAGATE = "propagate"  # A tuple of exception types.
SHOW = "show"  # The exception types whose messages a scope shows. An empty tuple masks what scopes above show.
REDACT = "redact"  # A `Redactor`.
WATCH = "watch"  # A `Watcher` of every call's life.

_KINDS = (*EVENTS, GUARD, LIMIT, PROPAGATE, REDACT, SHOW, WATCH)
_PLAIN = (GUARD, RESULT, CHANGE, ACTIVITY, ERROR)

Listener: TypeAlias = Callable[..., Any]
_T = TypeVar("_T")


def checked_listener(event: str, listener: Listener) -> Listener:
    if not callable(listener):
        raise TypeError(f"a {event} listener must be a function, not {listener!r}")
    if event in _PLAIN and is_async(listener):
        raise TypeError(f"{event} takes a plain function; {listener!r} is async")
    return listener


@attrs.define(eq=False)
class _Shared:
    hearing_changes: dict["Hooks", None] = attrs.Factory(dict)
    lock: threading.RLock = attrs.Factory(threading.RLock)


class Hooks:
    """One scope's listeners. Those of outer scopes come first, so an agent cannot skip its parent's policy.

    Any thread may add or remove one. Each change is handed down at once, so that reading, which every call does
    many times, is one look-up and takes no lock.
    """

    def __init__(self, parent: "Hooks | None") -> None:
        self._parent = parent
        self._depth: int = parent._depth + 1 if parent else 0
        self._shared: _Shared = parent._shared if parent else _Shared()
        # Keyed by registration, so that a function added twice is removed once for each disposer.
        self._own: dict[str, dict[object, Any]] = {}
        self._children: weakref.WeakSet[Hooks] = weakref.WeakSet()
        with self._shared.lock:
            self._merged: dict[str, tuple[Any, ...]] = parent._merged.copy() if parent else dict.fromkeys(_KINDS, ())
            if parent:
                parent._children.add(self)
        # Gives a snapshot, which later changes to the listeners leave alone.
        self.of: Callable[[str], tuple[Any, ...]] = self._merged.__getitem__

    def add(self, kind: str, item: object, prepend: bool = False) -> Disposer:
        key, shared = object(), self._shared
        with shared.lock:
            others = self._own.get(kind, {})
            self._own[kind] = {key: item, **others} if prepend else {**others, key: item}
            self._hand_down(kind)
            if kind == CHANGE:
                shared.hearing_changes[self] = None

        def remove() -> None:
            with shared.lock:
                self._own[kind] = {other: kept for other, kept in self._own[kind].items() if other is not key}
                self._hand_down(kind)
                if not self._own.get(CHANGE):
                    self.detach()

        return once(remove)

    def copy_to(self, sibling: "Hooks") -> None:
        """Give a new scope this one's own listeners, but for those of changes, who would hear each twice."""
        with self._shared.lock:
            sibling._own = {kind: items for kind, items in self._own.items() if kind != CHANGE}
            for kind in sibling._own:
                sibling._hand_down(kind)

    def detach(self) -> None:
        """Stop hearing of changes. The other listeners stay, for the calls that have started."""
        self._shared.hearing_changes.pop(self, None)

    def emit_change(self) -> None:
        """Tell every scope's listeners, whichever scope changed."""
        scopes = sorted(self._shared.hearing_changes.copy(), key=lambda hooks: hooks._depth)
        for listener in [listener for hooks in scopes for listener in hooks._own[CHANGE].values()]:
            try:
                listener()
            except Exception:
                logger.exception("a %s listener failed", CHANGE)

    def _hand_down(self, kind: str) -> None:
        self._merged[kind] = (*(self._parent.of(kind) if self._parent else ()), *self._own.get(kind, {}).values())
        for child in list(self._children):
            child._hand_down(kind)


@open_to_ctrl_c
async def call_user_code(function: Callable[..., Awaitable[Any]], *args: object) -> Any:
    """The scheduler's own code is protected from Ctrl-C; what is called through here can be interrupted."""
    pending = function(*args)
    if type(pending) is not types.CoroutineType and not inspect.isawaitable(pending):
        raise TypeError(f"{getattr(function, '__qualname__', function)} must be an async function")
    return await pending


@open_to_ctrl_c
def call_plain_user_code(function: Callable[..., _T], *args: object) -> _T:
    return function(*args)


@protected_from_ctrl_c
async def waterfall(
    listeners: Sequence[Listener], args: tuple[object, ...], last: Callable[[], Awaitable[_T]], index: int = 0
) -> Any:
    """Call each listener with ``args`` and a ``next`` that runs the rest. The caller checks the answer."""
    if index == len(listeners):
        return await last()
    may_go_on = True

    @protected_from_ctrl_c
    async def go_on() -> Any:
        nonlocal may_go_on
        if not may_go_on:
            raise RuntimeError("next() may be called again only after it has returned, and inside the listener")
        may_go_on = False
        try:
            return await waterfall(listeners, args, last, index + 1)
        finally:
            may_go_on = not has_returned

    has_returned = False
    try:
        return await call_user_code(listeners[index], *args, go_on)
    finally:
        has_returned, may_go_on = True, False
