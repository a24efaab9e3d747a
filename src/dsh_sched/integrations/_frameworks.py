"""What the agent frameworks' adapters share: choosing a scope, reaching its loop, and reading answers."""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

import anyio
import outcome

from .. import Scope
from .._core.durable.answers import WrongAnswerError, answer_from_json
from ..aio import BlockingScope

_T = TypeVar("_T")
AnyScope: TypeAlias = Scope | BlockingScope

RUN_CODE = "run_code"
_listeners_added: weakref.WeakKeyDictionary[Scope, set[object]] = weakref.WeakKeyDictionary()
_listeners_lock = threading.Lock()


def scope_chooser(scope: AnyScope | None, scope_for: Callable[[_T], AnyScope] | None) -> Callable[[_T], AnyScope]:
    if scope_for is None:
        only = checked_scope(scope)
        return lambda context: only
    if not callable(scope_for):
        raise TypeError(f"scope_for must be a function, not {scope_for!r}")
    return lambda context: checked_scope(scope_for(context), "scope_for must be a plain function that returns")


def checked_scope(scope: object, demand: str = "the first argument must be") -> AnyScope:
    if not isinstance(scope, (Scope, BlockingScope)):
        raise TypeError(f"{demand} a Scope or a BlockingScope, not {type(scope).__name__}")
    return scope


def inner(scope: AnyScope) -> Scope:
    return scope.scope if isinstance(scope, BlockingScope) else scope


def add_once(scope: Scope, add: Callable[[Scope], None]) -> None:
    with _listeners_lock:
        added = _listeners_added.setdefault(scope, set())
        if add not in added:
            add(scope)
            added.add(add)


def read_answers(answers: object) -> dict[str, Any]:
    """A framework may store answers as JSON, so `Reject` and `Resolve` also have a spelling in that."""
    if not isinstance(answers, dict):
        raise ValueError(f'answers must be a dict by pending id, as {{"p-...": "allowed-once"}}, not {answers!r:.100}')
    return {pending_id: _read_answer(answer) for pending_id, answer in answers.items()}


def _read_answer(answer: object) -> object:
    try:
        return answer_from_json(answer)
    except WrongAnswerError:  # It may be a `Reject` or a `Resolve` already. If not, the run refuses it by its id.
        return answer


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def loop_of(scope: AnyScope) -> asyncio.AbstractEventLoop:
    async def tell(scope: Scope) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    if isinstance(scope, BlockingScope):
        try:
            return scope.call(tell)
        except RuntimeError:
            if running_loop() is None:  # Otherwise this is its loop, or it is closed, as the scope will then say.
                raise
    return asyncio.get_running_loop()


async def on_loop(there: asyncio.AbstractEventLoop, function: Callable[[], Awaitable[_T]]) -> _T:
    """Await ``function`` on that loop. A cancellation reaches it there, and waits for it."""
    here = asyncio.get_running_loop()
    if here is there:
        return await function()
    ended: asyncio.Future[None] = here.create_future()
    tasks: list[asyncio.Task[outcome.Outcome[_T]]] = []

    def start() -> None:
        tasks.append(there.create_task(outcome.acapture(function)))
        tasks[0].add_done_callback(lambda task: here.call_soon_threadsafe(ended.set_result, None))

    there.call_soon_threadsafe(start)
    try:
        await asyncio.wait([ended])
    except asyncio.CancelledError:
        there.call_soon_threadsafe(lambda: tasks[0].cancel())
        await wait_despite_cancellation(ended)
        raise
    return tasks[0].result().unwrap()


async def in_thread(function: Callable[[], _T]) -> _T:
    """For a store's methods. The limiter is its own, or it would queue behind the host's blocking work."""
    return await anyio.to_thread.run_sync(function, limiter=anyio.CapacityLimiter(1))


async def wait_despite_cancellation(future: "asyncio.Future[Any]") -> None:
    with anyio.CancelScope(shield=True):  # Under anyio's scopes, the cancellation would come again without pause.
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([future])
