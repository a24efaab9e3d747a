"""What holds across all batches of a runtime: shared claims, and places under limits.

A call asks for all of its claims and places at once, and holds nothing while it waits. So only nesting can
deadlock: a holder waits for a call beneath it, which in turn waits for something.

- An *outer* request, made beneath no holder, waits in line: first behind earlier conflicting claims, then behind
  earlier requests for its limits. Lines cost the same however long they are. At their head it joins the *front*.
- An *inner* request goes straight to the front, since those in line may be waiting for its own ancestor. It may
  use what its ancestors hold, and may borrow a place of theirs that no other call has borrowed.
- The front is served in order. A request there gives way to an earlier one that wants the same thing, so that none
  starves, unless the earlier one could never be served before it.
- An inner request that could never be served at all fails. `_never_served` finds both kinds, by playing the
  future through: a holder with nobody waiting beneath it will end, and whoever then can be served will end too.
"""

import collections
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator

from ..backends.interface import Event
from ..pipeline.budget import Budget
from ..pipeline.call import Call
from ..pipeline.dispatch import dispatch
from ..pipeline.hooks import LIMIT
from ..pipeline.outcomes import Outcome, Settled
from ..tools.registry import RUN_CODE
from ..values.results import ToolExecutionFailure, failure
from .claims import ClaimTable, Key, clashes_with, keys_of

_DEADLOCK = "the call would wait for ever for a shared claim or a limit, as its holder is waiting for this call"
_NO_PARENT = "; a call that a tool makes needs parent=ctx.token to use what that tool holds"


def deadlock(*, lacks_parent: bool) -> ToolExecutionFailure:
    return failure(_DEADLOCK + _NO_PARENT * lacks_parent, "ClaimError", "CLAIM_DEADLOCK")


class _Pool:
    """The places of one limit. A place is the list of those who hold it: a call, and any that borrow it in turn."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.places: dict[int, list[_Request]] = {}
        self.line: collections.OrderedDict[_Request, None] = collections.OrderedDict()


class _Request:
    __slots__ = ("ancestors", "call", "enclosing", "is_held", "keys", "on_served", "places", "pools")

    def __init__(self, call: Call, keys: tuple[Key, ...], pools: list[_Pool]) -> None:
        self.call = call
        self.keys = keys
        self.pools = pools
        self.ancestors: list[_Request] = []  # The holders whose claims and places it may use, nearest first.
        self.enclosing: list[_Request] = []  # The holders that wait for it.
        self.places: dict[_Pool, list[_Request]] = {}
        self.is_held = False
        self.on_served: Event | None = None

    def place_to_borrow(self, pool: _Pool) -> "list[_Request] | None":
        for ancestor in self.ancestors:
            place = ancestor.places.get(pool)
            if place is not None and place[-1] is ancestor:
                return place
        return None


class _Wanted:
    """What the requests that have been passed over are waiting for."""

    def __init__(self) -> None:
        self._keys: set[Key] = set()
        self._pools: set[_Pool] = set()

    def add(self, request: _Request) -> None:
        self._keys.update(request.keys)
        self._pools.update(request.pools)

    def goes_before(self, request: _Request) -> bool:
        if self._keys and not self._keys.isdisjoint(clashes_with(request.keys)):
            return True
        return any(pool in self._pools and request.place_to_borrow(pool) is None for pool in request.pools)


# Also finds the holder of a call that was made without its parent's token.
_holder_above: contextvars.ContextVar[_Request | None] = contextvars.ContextVar("dsh_sched.holder", default=None)


def holders_above_program() -> int:
    """How many calls that hold something here wait for the program that is about to start, programs aside."""
    holder = _holder_above.get()
    holders = () if holder is None else (holder, *holder.enclosing)
    return sum(request.call.name != RUN_CODE for request in holders)


class Gate:
    def __init__(self) -> None:
        self._front: dict[_Request, None] = {}
        self._holders: dict[Call, _Request] = {}
        self._held: dict[Key, dict[_Request, None]] = {}
        self._pools: weakref.WeakKeyDictionary[Budget, _Pool] = weakref.WeakKeyDictionary()

    @functools.cached_property
    def _line(self) -> ClaimTable[_Request]:
        return ClaimTable()

    async def dispatch(self, call: Call) -> Outcome:
        """Dispatch the call once it holds all that it needs. Raises nothing."""
        request = self._request_for(call)
        if not request.keys and not request.pools:
            return await dispatch(call)
        backend = call.scope_state.backend
        token = _holder_above.set(request)
        try:
            self._enter(request)
            if not request.is_held and request.enclosing and request in self._never_served(with_order=False):
                return Settled(deadlock(lacks_parent=len(request.enclosing) > len(request.ancestors)))
            if not request.is_held:
                request.on_served = backend.event()
                await request.on_served.wait()
            return await dispatch(call)
        except backend.Cancelled:
            return Settled(call.attempts.aborted_result())
        finally:
            _holder_above.reset(token)
            self._leave(request)

    def _request_for(self, call: Call) -> _Request:
        keys = () if call.binding.shared_claims is None else keys_of(call.binding.shared_claims)
        pools = []
        for budget in call.scope_state.hooks.of(LIMIT):
            if budget.concurrent is not None and budget.covers(call.name):
                if budget not in self._pools:
                    self._pools[budget] = _Pool(budget.concurrent)
                pools.append(self._pools[budget])
        request = _Request(call, keys, pools)
        above = call.batch_state.parent
        while above is not None:
            if above in self._holders:
                request.ancestors.append(self._holders[above])
            above = above.batch_state.parent
        holder = _holder_above.get()
        others = [] if holder is None else [holder, *holder.enclosing]
        unnamed = [other for other in others if other.call in self._holders and other not in request.ancestors]
        request.enclosing = request.ancestors + unnamed
        return request

    def _enter(self, request: _Request) -> None:
        if request.enclosing:
            self._front[request] = None
        elif request.keys and self._line.enter_with_keys(request, request.keys):
            return
        else:
            self._line_up_for_places(request)
        self._serve()

    def _leave(self, request: _Request) -> None:
        if request.is_held:
            self._give_back(request)
        else:
            self._step_out(request)
        for freed in self._line.leave(request):
            if freed.on_served is not None:  # Else it has left already.
                self._line_up_for_places(freed)
        request.on_served = None
        if self._front:
            self._serve()

    def _line_up_for_places(self, request: _Request) -> None:
        for pool in request.pools:
            pool.line[request] = None
        self._promote(request)

    def _promote(self, request: _Request) -> None:
        if all(next(iter(pool.line)) is request for pool in request.pools):
            self._front[request] = None

    def _step_out(self, request: _Request) -> None:
        self._front.pop(request, None)
        for pool in request.pools:
            pool.line.pop(request, None)
        for pool in request.pools:
            if pool.line:
                self._promote(next(iter(pool.line)))

    def _serve(self) -> None:
        while self._front:
            has_served, giving_way, wanted = False, [], _Wanted()
            for request in list(self._front):
                if not self._is_free_for(request):
                    wanted.add(request)
                elif wanted.goes_before(request):
                    wanted.add(request)
                    giving_way.append(request)
                else:
                    self._grant(request)
                    has_served = True
            if not has_served and not self._let_one_overtake(giving_way):
                return

    def _let_one_overtake(self, giving_way: list[_Request]) -> bool:
        inner = [request for request in giving_way if request.enclosing]
        stuck = self._never_served(with_order=True) if inner else set()
        for request in inner:
            if request in stuck:
                self._grant(request)
                return True
        return False

    def _is_free_for(self, request: _Request) -> bool:
        for pool in request.pools:
            if len(pool.places) >= pool.size and request.place_to_borrow(pool) is None:
                return False
        return next(self._rivals(request), None) is None

    def _rivals(self, request: _Request) -> Iterator[_Request]:
        """The holders of claims that conflict with the request's."""
        for key in clashes_with(request.keys) if self._held else ():
            for holder in self._held.get(key, ()):
                if holder not in request.ancestors:
                    yield holder

    def _grant(self, request: _Request) -> None:
        self._step_out(request)
        request.is_held = True
        self._holders[request.call] = request
        for key in request.keys:
            self._held.setdefault(key, {})[request] = None
        for pool in request.pools:
            place = request.place_to_borrow(pool) or []
            place.append(request)
            pool.places[id(place)] = request.places[pool] = place
        if request.on_served is not None:
            request.on_served.set()

    def _give_back(self, request: _Request) -> None:
        del self._holders[request.call]
        for key in request.keys:
            holders = self._held[key]
            del holders[request]
            if not holders:
                del self._held[key]
        for pool, place in request.places.items():
            place.remove(request)
            if not place:
                del pool.places[id(place)]
        request.places.clear()

    def _never_served(self, *, with_order: bool) -> set[_Request]:
        """The requests at the front that would wait for ever, if each gives way to earlier ones or if none does."""
        waiting = list(self._front)
        waits_for = collections.Counter(holder for request in waiting for holder in request.enclosing)
        while True:
            left, wanted = [], _Wanted()
            for request in waiting:
                if self._will_be_free_for(request, waits_for.__getitem__) and not wanted.goes_before(request):
                    waits_for.subtract(request.enclosing)
                    continue
                left.append(request)
                if with_order:
                    wanted.add(request)
            if len(left) == len(waiting):
                return set(left)
            waiting = left

    def _will_be_free_for(self, request: _Request, stays: Callable[[_Request], object]) -> bool:
        def will_be_free(place: list[_Request]) -> bool:
            return not any(stays(holder) for holder in place if holder not in request.ancestors)

        for pool in request.pools:
            if len(pool.places) >= pool.size and not any(map(will_be_free, pool.places.values())):
                return False
        return not any(map(stays, self._rivals(request)))
