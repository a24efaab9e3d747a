"""The blocking form: an asyncio runtime on a loop in the background."""

import concurrent.futures
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

import outcome
from anyio.from_thread import BlockingPortal, start_blocking_portal

from .. import Batch, Scope, ToolCall, ToolExecutionResult
from ._scopes import open_runtime, snapshot, with_runtime_arguments

_P = ParamSpec("_P")
_T = TypeVar("_T")


@with_runtime_arguments(open_runtime)
@contextlib.contextmanager
def open_blocking_runtime(**options: Any) -> Iterator["BlockingScope"]:
    """Yield a root scope for code that does not await. The arguments are those of `dsh_sched.open_runtime`."""
    with start_blocking_portal() as portal:
        stack = contextlib.ExitStack()
        try:
            yield BlockingScope(stack.enter_context(portal.wrap_async_context_manager(open_runtime(**options))), portal)
        finally:
            stack.close()  # Told of a KeyboardInterrupt, the portal would raise it inside its loop.


class BlockingScope:
    """A scope whose calls block, from any thread. ``scope`` is the asyncio scope, which lends its plain methods.

    Ctrl-C aborts and drains the calls that are waited for, and then raises `KeyboardInterrupt`.
    """

    def __init__(self, scope: Scope, portal: BlockingPortal) -> None:
        self.scope = scope
        self._portal = portal

    def __getattr__(self, name: str) -> Any:
        if name == "open_batch":
            raise AttributeError("a blocking scope has no open_batch; use it in an async function given to call()")
        return getattr(self.scope, name)

    def execute(self, call: ToolCall, **options: Any) -> ToolExecutionResult:
        return self.call(lambda scope: scope.execute(call, **options))

    def run_batch(self, calls: Iterable[ToolCall], **options: Any) -> Batch:
        snapshots = [snapshot(call) for call in calls]
        return self.call(lambda scope: scope.run_batch(snapshots, **options))

    def agent(self, name: str, **options: Any) -> "BlockingScope":
        return BlockingScope(self.scope.agent(name, **options), self._portal)

    def call(
        self, function: Callable[Concatenate[Scope, _P], Awaitable[_T]], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        """Wait for ``function(scope, ...)``, such as a provider's ``run``."""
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
        return self._portal.wrap_async_context_manager(function(self.scope, *args, **kwargs))
