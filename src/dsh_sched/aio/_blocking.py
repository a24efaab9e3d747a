"""The blocking form: an asyncio runtime on a loop in the background."""

import concurrent.futures
import contextlib
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import outcome
from anyio.from_thread import BlockingPortal, start_blocking_portal

from .. import Agent, Answers, Batch, Pending, RunInfo, Scope, ToolCall, ToolExecutionResult
from .._core.runtime.opening import open_asyncio_runtime as open_runtime
from .._core.runtime.session import Session

_P = ParamSpec("_P")
_T = TypeVar("_T")

# Kept from the collector, whose clean-up would wait for a thread that is not there.
_left_by_fork: list[contextlib.ExitStack] = []


def _with_parameters_of(like: Callable[_P, object]) -> Callable[[Callable[..., _T]], Callable[_P, _T]]:
    """Give a function of ``**options`` the parameters of ``like``, for type checkers and for `help`."""

    def decorate(function: Any) -> Any:
        function.__wrapped__ = like
        return function

    return decorate


@_with_parameters_of(open_runtime)
@contextlib.contextmanager
def open_blocking_runtime(**options: Any) -> Iterator["BlockingScope"]:
    """Yield a root scope for code that does not await. The arguments are those of `dsh_sched.open_runtime`."""
    owner = os.getpid()
    stack = contextlib.ExitStack()
    try:
        portal = stack.enter_context(start_blocking_portal())
        root = stack.enter_context(portal.wrap_async_context_manager(open_runtime(**options)))
        yield BlockingScope(root, portal, owner)
    finally:
        if os.getpid() == owner:  # A forked child has no loop to stop.
            stack.close()  # Told of a KeyboardInterrupt, the portal would raise it inside its loop.
        else:
            _left_by_fork.append(stack)


class BlockingScope:
    """A scope whose calls block, from any thread. ``scope`` is the asyncio scope, which lends its plain methods.

    Ctrl-C aborts and drains the calls that are waited for, and then raises `KeyboardInterrupt`.
    """

    def __init__(self, scope: Scope, portal: BlockingPortal, owner: int | None = None) -> None:
        self.scope = scope
        self._portal = portal
        self._owner = os.getpid() if owner is None else owner

    def __enter__(self) -> Self:
        if not isinstance(self.scope, Agent):
            raise TypeError("only an agent can be used in a `with` block, which closes it")
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name == "open_batch":
            raise AttributeError("a blocking scope has no open_batch; use it in an async function given to call()")
        return getattr(self.scope, name)

    def execute(self, call: ToolCall, **options: Any) -> ToolExecutionResult:
        return self.call(lambda scope: scope.execute(call, **options))

    def run_batch(self, calls: Iterable[ToolCall], **options: Any) -> Batch:
        snapshots = [call.snapshot() if isinstance(call, ToolCall) else call for call in calls]
        return self.call(lambda scope: scope.run_batch(snapshots, **options))

    def resume(self, run_id: str, answers: Answers | None = None, **options: Any) -> Batch:
        return self.call(lambda scope: scope.resume(run_id, answers, **options))

    def runs(self, **options: Any) -> list[RunInfo]:
        return self.call(lambda scope: scope.runs(**options))

    def inbox(self, **options: Any) -> list[Pending]:
        return self.call(lambda scope: scope.inbox(**options))

    def answer(self, pending_id: str, answer: Any, *, by: str | None = None) -> None:
        self.call(lambda scope: scope.answer(pending_id, answer, by=by))

    def purge(self, *, before: float | None = None) -> int:
        return self.call(lambda scope: scope.purge(before=before))

    def abort_run(self, run_id: str) -> Batch:
        return self.call(lambda scope: scope.abort_run(run_id))

    def discard_run(self, run_id: str) -> None:
        self.call(lambda scope: scope.discard_run(run_id))

    def agent(self, name: str, **options: Any) -> "BlockingScope":
        return BlockingScope(self.scope.agent(name, **options), self._portal, self._owner)

    @property
    def session(self) -> "_BlockingSession | None":
        """An agent's session, with methods that block."""
        session = getattr(self.scope, "session", None)
        return session and _BlockingSession(
            self, session, lambda agent: BlockingScope(agent, self._portal, self._owner)
        )

    def call(
        self, function: Callable[Concatenate[Scope, _P], Awaitable[_T]], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        """Wait for ``function(scope, ...)``, such as a provider's ``run``."""
        self._check_process()
        ended: concurrent.futures.Future[outcome.Outcome[_T]] = concurrent.futures.Future()

        async def run() -> None:
            ended.set_result(await outcome.acapture(function, self.scope, *args, **kwargs))

        try:
            task = self._portal.start_task_soon(run)
        except RuntimeError:
            raise RuntimeError("the runtime is closed, or this is its own loop, where you await ctx.scope") from None
        try:
            result = ended.result()
        except BaseException:
            task.cancel()
            ended.result()
            raise
        return result.unwrap()

    def enter(
        self,
        function: Callable[Concatenate[Scope, _P], contextlib.AbstractAsyncContextManager[_T]],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> contextlib.AbstractContextManager[_T]:
        """The async context manager ``function(scope, ...)``, for a plain ``with``."""
        self._check_process()
        return self._portal.wrap_async_context_manager(function(self.scope, *args, **kwargs))

    def _check_process(self) -> None:
        if os.getpid() != self._owner:
            raise RuntimeError("this runtime was opened before a fork, and its loop stayed behind; open one after it")


class _BlockingSession:
    def __init__(self, scope: BlockingScope, session: Session[Agent], wrap: Callable[[Agent], BlockingScope]) -> None:
        self._scope = scope
        self._session = session
        self._wrap = wrap

    def set(self, /, **values: object) -> None:
        self._scope.call(lambda _: self._session.set(**values))

    def get(self, name: str) -> Any:
        return self._scope.call(lambda _: self._session.get(name))

    def reset(self) -> None:
        self._scope.call(lambda _: self._session.reset())

    def fork(self, name: str) -> BlockingScope:
        return self._wrap(self._scope.call(lambda _: self._session.fork(name)))
