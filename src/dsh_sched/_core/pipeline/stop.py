"""What can abort a call, and what an abort must cancel."""

import contextlib
from collections.abc import Iterator

import attrs

from ..backends.interface import Attempt, Backend, CancelScope, Undo
from .hooks import logger
from .signal import AbortSignal

SLOW_DRAIN_SECONDS = 2.0


@attrs.define(eq=False)
class Stop:
    """``signal`` is the call's own. ``callers_signals`` lead to it, though another thread's may take a few steps."""

    _backend: Backend
    _name: str
    _call_id: str
    signal: AbortSignal
    callers_signals: tuple[AbortSignal, ...]
    is_uncancellable: bool = False  # True once the body of a tool with ``cancellable=False`` has started.
    scope: CancelScope | None = None  # It is round admission and dispatch.
    attempt: Attempt | None = None  # It is round the body, inside any wrapper's shield.
    _is_told_to_stop: bool = False
    _cancel_drain_timer: Undo | None = None

    def follow(self, signal: AbortSignal) -> None:
        self.callers_signals += (signal,)

    def enter_scope(self, scope: CancelScope) -> None:
        self.scope = scope

    def leave_scope(self) -> None:
        self.scope = None
        if self._cancel_drain_timer is not None:
            self._stop_drain_timer()

    @contextlib.contextmanager
    def attempting(self, attempt: Attempt, *, is_wrapped: bool) -> Iterator[None]:
        """With no wrapper, only the body is left to cancel, and it must not be cancelled twice."""
        scope, self.attempt = self.scope, attempt
        if not is_wrapped:
            self.scope = None
        try:
            yield
        finally:
            self.scope, self.attempt = scope, None
            self._stop_drain_timer()

    def make_uncancellable(self) -> None:
        self.is_uncancellable = True

    def abort(self, reason: object) -> None:
        if self._is_told_to_stop:  # Under asyncio, a second cancellation would cut the body's clean-up short.
            return
        self._is_told_to_stop = True
        self.signal.abort(reason)
        if self.attempt is not None and not self.is_uncancellable:
            self.attempt.cancel()
        if self.scope is not None:
            self.scope.cancel()
        if self.scope is not None or self.attempt is not None:
            self.watch_drain()

    def cancel_wrappers(self) -> None:
        """Under asyncio the body has used up the one cancellation that an abort brings, so this asks for another."""
        if self.signal.aborted and self.scope is not None:
            self.scope.cancel()

    def watch_drain(self) -> None:
        """Warn if the call, which has been told to stop, is still at work a while from now."""
        if self._cancel_drain_timer is None and not self.is_uncancellable:
            self._cancel_drain_timer = self._backend.call_at(self._backend.now() + SLOW_DRAIN_SECONDS, self._warn)

    def _stop_drain_timer(self) -> None:
        if self._cancel_drain_timer is not None:
            self._cancel_drain_timer()
            self._cancel_drain_timer = None

    def _warn(self) -> None:
        message = "tool %r (call %r) is still running %g s after it was cancelled; waiting for it to end"
        logger.warning(message, self._name, self._call_id, SLOW_DRAIN_SECONDS)
