"""Making a call's claims and limits hold across all runtimes of a store.

A call asks the store first, and then the runtime's own `Gate`, where it can only have to wait for calls whose claims
stay within the runtime. All calls take the two in that order, so none waits for one that waits for it. A nested call
beneath a holder always asks the store, so that a circle of nested calls is wholly in one place, and is found there.
"""

import contextlib
import contextvars
from collections.abc import AsyncIterator

from ..backends.interface import Backend
from ..pipeline.call import Call
from ..pipeline.failures import unless_it_waited
from ..pipeline.hooks import LIMIT
from ..pipeline.outcomes import Outcome, Parked, Settled
from ..stores.interface import RunStore, StoreError, has_method
from ..values.errors import ToolError
from ..values.results import failure, failure_from, is_abort
from .gate import Gate, deadlock
from .store_gate import DeadlockError, StoreGate, StoreRequest
from .tickets import Places, Starts

# These are the holders that wait for the running code. It also finds those of a call made without its parent's token.
_holders_above: contextvars.ContextVar[tuple[StoreRequest, ...]] = contextvars.ContextVar("dsh_sched.held", default=())


class StoreUnavailableError(ToolError):
    code = "STORE_UNAVAILABLE"

    def __init__(self, cause: Exception) -> None:
        super().__init__(f"the call did not run, as it needs a claim or a limit that the store could not give: {cause}")


class Coordinator:
    """It stands in front of the `Gate` of a runtime that has a store. It is of no use until it is connected."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._store_gate: StoreGate | None = None
        self._store_name = ""
        self._holders: dict[Call, StoreRequest] = {}

    def connect(self, backend: Backend, store: RunStore) -> None:
        self._store_name = type(store).__name__
        if has_method(store, "locker"):
            self._store_gate = StoreGate(backend, store)

    async def close(self) -> None:
        if self._store_gate is not None:
            await self._store_gate.close()

    def check_locks(self) -> StoreGate:
        """Raises `StoreError` if the store has no locks."""
        if self._store_gate is None:
            raise StoreError(
                f"the store {self._store_name} cannot share claims and limits between runtimes; add the method "
                "RunStore.locker to it, or keep them within this runtime with open_runtime(coordinate=False)"
            )
        return self._store_gate

    async def dispatch(self, call: Call) -> Outcome:
        """Dispatch the call once it holds all that it needs. Raises nothing."""
        claims, enclosing = call.binding.shared_claims, [each for each in _holders_above.get() if not each.has_left]
        ancestors = [self._holders[above] for above in _calls_above(call) if above in self._holders]
        if claims and not ((claims.reads or claims.writes) and (claims.shared is True or ancestors or enclosing)):
            claims = None
        budgets = [budget for budget in call.scope_state.hooks.of(LIMIT) if budget.covers(call.name)]
        places = [Places(budget.name, budget.concurrent) for budget in budgets if budget.concurrent is not None]
        if claims is None and not places:
            return await self._gate.dispatch(call)
        try:
            store_gate = self.check_locks()
        except StoreError as error:
            return _unavailable(call, error)
        is_at_work = True

        def cancel_body() -> None:
            if is_at_work:
                call.stop.abort("the call has lost its claims or its place under a limit")

        enclosing = list(dict.fromkeys([*ancestors, *enclosing]))
        request = store_gate.enter(claims, places, ancestors=ancestors, enclosing=enclosing, on_lost=cancel_body)
        token = _holders_above.set((*enclosing, request))
        try:
            await store_gate.wait(request)
            self._holders[call] = request
            outcome = await self._gate.dispatch(call)
        except StoreError as error:
            return _unavailable(call, error)
        except DeadlockError:
            return Settled(deadlock(lacks_parent=len(enclosing) > len(ancestors)))
        except call.scope_state.backend.Cancelled:
            outcome = Settled(call.attempts.aborted_result())
        finally:
            is_at_work = False
            _holders_above.reset(token)
            self._holders.pop(call, None)
            store_gate.leave(request)
        return _after_loss(call, outcome) if request.is_lost and isinstance(outcome, Settled) else outcome


class SharedRate:
    """The rate of one limit, which all runtimes of a store count together."""

    def __init__(self, store_gate: StoreGate, name: str, per_second: float) -> None:
        self.per_second = per_second
        self._store_gate = store_gate
        self._starts = Starts(name, per_second)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._store_gate.turn([self._starts]))
            except StoreError as error:
                raise StoreUnavailableError(error) from None
            yield


def _calls_above(call: Call) -> list[Call]:
    parent = call.batch_state.parent
    return [] if parent is None else [parent, *_calls_above(parent)]


def _unavailable(call: Call, error: StoreError) -> Outcome:
    failed = unless_it_waited(call, failure_from(StoreUnavailableError(error)), "taking its claims and limits")
    return failed if isinstance(failed, Parked) else Settled(failed)


def _after_loss(call: Call, settled: Settled) -> Settled:
    """Another call may have been given the same, so not even a success can be vouched for."""
    attempts, run = call.attempts, call.batch_state.run
    if is_abort(settled.result) and run is not None and run.is_interrupted:  # The next holder asks about its outcome.
        return settled
    if not attempts.count:
        fate = "it did not run"
    elif attempts.result is not None and not attempts.result.is_error:
        fate = "the tool had succeeded and its effects stand, but another call may have overlapped with it"
    else:
        fate = "it was stopped, and may have had effects"
    message = f"the call lost its claims or its place under a limit, as the store could not vouch for them; {fate}"
    return Settled(failure(message, "ClaimError", "CLAIM_LOST"))
