"""Claims and limits that hold across all runtimes of a store.

The store decides who is served, by the rule in `stores.locks`. This module asks it. One thread does that for all of a
runtime's requests, and takes everything that has gathered to the store in one exchange.

- A new request is asked for at once, which gives it its place in line. Since a pooler passes on no notifications, those
  that wait are then polled: often while their lines move, and less often while they stand still. Of the requests that
  wait for the same thing only the first few are asked for, so a long line costs no more than a short one.
- Leaving waits for nothing. It goes along with the next exchange.
- While a nested request waits, the thread reads all tickets from time to time. A request that gives way to one that
  could never be served before it then overtakes, and a request that closes a circle fails, as in `gate`.
- Safety fails closed. When an exchange fails, or none has succeeded for as long as the store has vouched for, every
  holder is told that it has lost what it held. That comes before the store would give it to another.

The loop owns the requests' outcomes, and the thread owns what it has learned from the store. ``_changed`` guards what
they share.
"""

import collections
import contextlib
import functools
import math
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable, Hashable, Sequence

from ..backends.interface import Backend, Undo
from ..stores.interface import RunStore, StoreError
from ..stores.locks import Exchange, Ticket, Way
from ..tools.modes import Claims
from .tickets import Lender, Places, Starts, closes_a_circle, needs_of, needs_of_rates, never_served, overtaking

_BEAT_SECONDS = 0.25  # The longest time between exchanges, which is well within the store's `QUIET_SECONDS`.
_SHORTEST_POLL, _LONGEST_POLL = 0.001, 0.05
_FIRST_FEW = 2


class DeadlockError(Exception):
    """The request would wait for ever, as a holder of what it wants is waiting for it."""


class StoreRequest:
    """What one call wants of the store, or holds there."""

    def __init__(
        self,
        backend: Backend,
        ticket: Ticket,
        lender: Lender,
        ancestors: Sequence["StoreRequest"],
        on_lost: Callable[[], object],
    ) -> None:
        self.ticket = ticket
        self.lender = lender
        self.ancestors = ancestors
        self.on_lost = on_lost
        self.decided = backend.event()
        self.error: Exception | None = None
        self.term: object = None  # The store's term under which the request was granted.
        self.is_lost = False
        self.has_left = False
        self.users = 1  # The request itself, and those beneath it. Its ticket stays until all of them have left.
        self.line: Hashable = None  # What the request was last refused for. The thread alone uses this.


class StoreGate:
    """Raises `StoreError` for a store that has no locks. It uses no thread and no I/O until it is asked to."""

    def __init__(self, backend: Backend, store: RunStore) -> None:
        self._backend = backend
        self._locker = store.locker()
        self._rank = 0
        self._held: collections.OrderedDict[StoreRequest, None] = collections.OrderedDict()
        self._cancel_timer: Undo | None = None
        self._has_been_used = False

        self._changed = threading.Condition(threading.Lock())
        self._thread: threading.Thread | None = None
        self._waiting: dict[StoreRequest, None] = {}
        self._entered: set[int] = set()  # The tickets that the store may have.
        self._leaving: set[int] = set()
        self._has_news = False
        self._is_closed = False

        self._vouched: tuple[object, float] = (None, 0.0)  # The store's term, and until when it is sure to last.
        self._failures = 0
        self._widths: dict[Hashable, int] = {}  # How many to ask for, of each line whose first few were all served.
        self._moved_at = self._next_study = 0.0

    def enter(
        self,
        claims: Claims | None,
        places: Sequence[Places],
        *,
        ancestors: Sequence[StoreRequest] = (),
        enclosing: Sequence[StoreRequest] = (),
        on_lost: Callable[[], object],
    ) -> StoreRequest:
        """Ask for all of these at once. The caller must `wait`, and must `leave` whatever happens.

        ``ancestors`` are the holders whose claims and places it may use, nearest first, and ``enclosing`` are all the
        holders that wait for it. ``on_lost`` is called once, on the loop, if it loses what it has been granted.
        """
        ancestors = [ancestor for ancestor in ancestors if ancestor.users]
        needs = needs_of(claims, places, [ancestor.lender for ancestor in ancestors])
        ticket = self._new_ticket(needs, [holder.ticket.id for holder in enclosing])
        return self._add(StoreRequest(self._backend, ticket, Lender(ticket.id, claims, places), ancestors, on_lost))

    async def wait(self, request: StoreRequest) -> None:
        """Return once the request is held. Raises `StoreError` or `DeadlockError`, and a cancellation ends the wait."""
        while True:
            await request.decided.wait()
            if request.error is not None:
                raise request.error
            if self._is_sure(request):
                break
            # This process was paused after the grant, and nothing has run yet, so it can simply ask again.
            request.decided = self._backend.event()
            self._ask(request)
        self._held[request] = None
        if self._cancel_timer is None:
            self._watch_time()

    def leave(self, request: StoreRequest) -> None:
        """Give back what it holds, or its place in line. Then ``is_lost`` says whether it held it to the end."""
        if request.has_left:
            return
        self._find_losses()
        request.has_left = True
        self._held.pop(request, None)
        if not self._held:
            self._stop_timer()
        with self._changed:
            self._waiting.pop(request, None)
            for one in (request, *request.ancestors):
                one.users -= 1
                if not one.users and one.ticket.id in self._entered:
                    self._leaving.add(one.ticket.id)
                    self._has_news = True
            self._changed.notify()

    @contextlib.asynccontextmanager
    async def turn(self, rates: Sequence[Starts]) -> AsyncIterator[None]:
        """Wait until all of these rates allow a start, which is counted as the block ends. Raises `StoreError`."""
        ticket = self._new_ticket(needs_of_rates(rates), ())
        request = self._add(StoreRequest(self._backend, ticket, Lender(ticket.id, None, ()), (), lambda: None))
        try:
            await self.wait(request)
            yield
        finally:
            self.leave(request)

    async def close(self) -> None:
        """Call this once every request has left, and before the store closes. The store's deadlines bound it."""
        self._stop_timer()
        with self._changed:
            self._is_closed, thread = True, self._thread
            self._changed.notify()

        def finish() -> None:
            if thread is not None:
                thread.join()
            self._locker.close()

        if self._has_been_used:
            await self._backend.wait_for_store(finish, shield=True)

    # On the loop.

    def _new_ticket(self, needs: Sequence[Sequence[Way]], enclosing: Sequence[int]) -> Ticket:
        """Ranks are times, so machines whose clocks differ are served out of order by that much, and no more."""
        self._rank = max(self._rank + 1, time.time_ns())
        return Ticket(secrets.randbits(63), self._rank, needs, enclosing)

    def _add(self, request: StoreRequest) -> StoreRequest:
        for ancestor in request.ancestors:
            ancestor.users += 1
        self._ask(request)
        return request

    def _ask(self, request: StoreRequest) -> None:
        if any(ancestor.is_lost for ancestor in request.ancestors):
            self._fail([request], StoreError, "the call above this one has lost its claims or its place under a limit")
            return
        try:
            with self._changed:
                self._start_thread()
                self._waiting[request] = None
                self._has_news = self._has_been_used = True
                self._changed.notify()
        except RuntimeError as error:
            self._fail([request], StoreError, f"the store cannot be asked for claims or limits: {error}")

    def _start_thread(self) -> None:
        if self._is_closed:
            raise RuntimeError("the runtime is closed")
        if self._thread is None:
            thread = threading.Thread(target=self._serve, name="dsh-sched locks", daemon=True)
            thread.start()
            self._thread = thread

    def _hear(self, granted: list[StoreRequest], term: object) -> None:
        self._find_losses()
        for request in granted:
            request.term = term
            request.decided.set()

    def _fail(self, requests: list[StoreRequest], kind: type[Exception], cause: str) -> None:
        self._find_losses()
        for request in requests:
            request.error = kind(cause)
            request.decided.set()

    def _watch_time(self) -> None:
        """The timer is on the loop, since the thread may be waiting for a store that does not answer."""
        self._cancel_timer = None
        self._find_losses()
        _, sure_until = self._vouched
        if self._held and sure_until < math.inf:
            left = max(sure_until - time.monotonic(), 0.0)
            self._cancel_timer = self._backend.call_at(self._backend.now() + left, self._watch_time)

    def _stop_timer(self) -> None:
        if self._cancel_timer is not None:
            self._cancel_timer()
            self._cancel_timer = None

    def _find_losses(self) -> None:
        """A lost ticket stays until it leaves, so that a store that still has it waits for its body to end."""
        while self._held and not self._is_sure(next(iter(self._held))):
            request, _ = self._held.popitem(last=False)
            request.is_lost = True
            request.on_lost()

    def _is_sure(self, request: StoreRequest) -> bool:
        term, sure_until = self._vouched
        return request.term == term and time.monotonic() < sure_until

    # In the thread.

    def _serve(self) -> None:
        pause = 0.0
        while (work := self._next_work(pause)) is not None:
            try:
                pause = self._exchange(*work)
            except Exception as error:
                with self._changed:
                    waiting, self._waiting = list(self._waiting), {}
                self._failures += 1
                self._vouched = (None, 0.0)
                cause = str(error) if isinstance(error, StoreError) else f"the store raised {type(error).__name__}"
                self._backend.call_soon(functools.partial(self._fail, waiting, StoreError, cause))
                pause = _BEAT_SECONDS

    def _next_work(self, pause: float) -> tuple[list[StoreRequest], list[int]] | None:
        """The requests to ask for and the tickets that leave, or `None` if the thread is to end."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_news or self._is_closed, pause)
            if self._leaving:  # A call often follows at once, and then one exchange serves both.
                self._changed.wait_for(lambda: self._waiting or self._is_closed, _SHORTEST_POLL)
            self._has_news = False
            if self._is_closed or not (self._waiting or self._entered):
                self._thread = None
                return None
            asked: collections.Counter[Hashable] = collections.Counter()
            asking = []
            for request in self._waiting:
                if request.line is None or asked[request.line] < self._widths.get(request.line, _FIRST_FEW):
                    asked[request.line] += 1
                    asking.append(request)
                    self._entered.add(request.ticket.id)
            return asking, list(self._leaving)

    def _exchange(self, asking: list[StoreRequest], leaving: list[int]) -> float:
        """Returns how long to pause before the next one."""
        began = time.monotonic()
        outcome = self._locker.exchange([request.ticket for request in asking], leaving)
        granted = [request for request in asking if request.ticket.id not in outcome.refused]
        with self._changed:
            self._leaving.difference_update(leaving)
            self._entered.difference_update(leaving)
            for request in granted:
                self._waiting.pop(request, None)
            has_waiters = bool(self._waiting)
        (old_term, _), term = self._vouched, (self._failures, outcome.term)
        self._vouched = (term, began + outcome.sure_for)
        if granted or term != old_term:
            self._backend.call_soon(functools.partial(self._hear, granted, term))
        self._note_lines(asking, outcome)
        now = time.monotonic()
        if granted or leaving:
            self._moved_at = now
        beat = min(_BEAT_SECONDS, outcome.sure_for / 3)
        if not has_waiters:
            return beat
        if self._widths or (now >= self._next_study and self._study()):
            return 0.0
        # Polling takes at most a third of the time of the store's connection, however much there is to ask for.
        poll = min(max((now - self._moved_at) / 8, _SHORTEST_POLL), _LONGEST_POLL)
        return min(max(poll, 2 * (now - began)), beat)

    def _note_lines(self, asking: list[StoreRequest], outcome: Exchange) -> None:
        passed: collections.Counter[Hashable] = collections.Counter()
        standing_still = set()
        for request in asking:
            need = outcome.refused.get(request.ticket.id)
            line = None if need is None else request.ticket.needs[need]
            if request.line is None and line is not None:
                self._moved_at = time.monotonic()
                if request.ticket.enclosing:
                    self._next_study = min(self._next_study, self._moved_at)
            elif request.line == line:
                standing_still.add(line)
            else:
                passed[request.line] += 1
            request.line = line
        self._widths = {line: 4 * count for line, count in passed.items() if line not in standing_still}

    def _study(self) -> bool:
        """Free the nested requests that are stuck. Returns whether one of them may now be served."""
        with self._changed:
            nested = {request.ticket.id: request for request in self._waiting if request.ticket.enclosing}
        if not nested:
            return False
        began = time.monotonic()
        standings = self._locker.standings()
        stuck = never_served(standings, with_order=True) & nested.keys()
        victim = closes_a_circle(standings) if stuck else None
        self._next_study = time.monotonic() + max(2 * _LONGEST_POLL, 10 * (time.monotonic() - began))
        if victim is not None and victim in nested:
            with self._changed:
                self._waiting.pop(nested[victim], None)
            self._backend.call_soon(functools.partial(self._fail, [nested[victim]], DeadlockError, "deadlock"))
        may_be_served = False
        for request in (nested[ticket_id] for ticket_id in stuck):
            ticket = overtaking(request.ticket)
            if ticket != request.ticket:
                request.ticket, request.line, may_be_served = ticket, None, True
        return may_be_served
