"""Scopes and batches for asyncio. Each stands for one of the core's, which lives on the Trio thread.

They subclass the core's, so that code typed for one takes the other, but they share none of its state.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import trio

from .. import (
    AbortSignal,
    Agent,
    Approver,
    Batch,
    CallHandle,
    Scope,
    ToolCall,
    ToolDefinition,
    ToolExecutionMode,
    ToolExecutionResult,
    ToolGuard,
    ToolPresentationMode,
    ToolSchema,
)
from .. import open_runtime as open_trio_runtime
from ._bridge import Bridge
from ._callbacks import Callbacks
from ._promise import Promise

_P = ParamSpec("_P")
_R = TypeVar("_R")


def with_runtime_arguments(
    like: Callable[_P, object],
) -> Callable[[Callable[..., _R]], Callable[_P, _R]]:
    """Give a function of ``**options`` the parameters of ``like``, for type checkers and for `help`."""

    def decorate(function: Any) -> Any:
        function.__wrapped__ = like
        return function

    return decorate


@with_runtime_arguments(open_trio_runtime)
@contextlib.asynccontextmanager
async def open_runtime(*, log: object = None, **options: Any) -> AsyncIterator[Scope]:
    """Yield a root scope for this event loop. The arguments are those of `dsh_sched.open_runtime`.

    On exit, also by cancellation, all calls are drained and the runtime's thread has ended.
    """
    if trio.lowlevel.in_trio_task():
        raise RuntimeError("this open_runtime needs asyncio; under Trio, write `from dsh_sched import open_runtime`")
    bridge = Bridge()
    callbacks = Callbacks(bridge)
    manager = open_trio_runtime(log=callbacks.log(log), **options)
    async with bridge.running(), bridge.enter(manager) as root:
        yield bridge.ask_trio(AioScope, root, bridge, callbacks)


class AioScope(Scope):
    """Await it on the loop that opened its runtime. Its plain methods work from any thread."""

    def __init__(self, core: Scope, bridge: Bridge, callbacks: Callbacks) -> None:
        self._core = core
        self._bridge = bridge
        self._callbacks = callbacks
        core.represent_by(self)

    @property
    def mode(self) -> ToolPresentationMode:
        return self._bridge.ask_trio(lambda: self._core.mode)

    def register(self, definition: ToolDefinition) -> Callable[[], None]:
        return self._disposable(lambda: self._core.register(self._callbacks.tool(definition)))

    def guard(self, guard: ToolGuard) -> Callable[[], None]:
        return self._disposable(lambda: self._core.guard(self._callbacks.plain(guard)))

    def on(self, event: Any, listener: Any, *, prepend: bool = False) -> Callable[[], None]:
        return self._disposable(
            lambda: self._core.on(event, self._callbacks.listener(event, listener), prepend=prepend)
        )

    def get(self, name: str) -> ToolDefinition | None:
        return self._bridge.ask_trio(lambda: self._callbacks.original(self._core.get(name)))

    def schemas(self) -> list[ToolSchema]:
        return self._bridge.ask_trio(self._core.schemas)

    def model_tools(self) -> list[ToolSchema]:
        return self._bridge.ask_trio(self._core.model_tools)

    def sdk_prompt(self) -> str:
        return self._bridge.ask_trio(self._core.sdk_prompt)

    def execution_mode(self, call: ToolCall) -> ToolExecutionMode:
        return self._bridge.ask_trio(self._core.execution_mode, call)

    async def execute(self, call: ToolCall, **options: Any) -> ToolExecutionResult:
        return await self._bridge.run(functools.partial(self._core.execute, snapshot(call), **options))

    async def run_batch(self, calls: Iterable[ToolCall], **options: Any) -> Batch:
        snapshots = [snapshot(call) for call in calls]
        return await self._bridge.run(functools.partial(self._core.run_batch, snapshots, **options))

    @contextlib.asynccontextmanager
    async def open_batch(self, **options: Any) -> AsyncIterator[Batch]:
        async with self._bridge.enter(self._core.open_batch(**options)) as batch:
            yield AioBatch(batch, self._bridge)

    def agent(self, name: str, *, approver: Approver | None = None, log: Any = None) -> Agent:
        def make() -> Agent:
            core = self._core.agent(name, approver=self._callbacks.approver(approver), log=self._callbacks.log(log))
            return AioAgent(core, self._bridge, self._callbacks)

        return self._bridge.ask_trio(make)

    def _disposable(self, add: Callable[[], Callable[[], None]]) -> Callable[[], None]:
        return functools.partial(self._bridge.ask_trio, self._bridge.ask_trio(add))


class AioAgent(AioScope, Agent):
    _core: Agent

    def __init__(self, core: Agent, bridge: Bridge, callbacks: Callbacks) -> None:
        self.name = core.name
        super().__init__(core, bridge, callbacks)

    def restrict(self, allow: Iterable[str] | None = None, deny: Iterable[str] | None = None) -> Callable[[], None]:
        return self._disposable(lambda: self._core.restrict(allow, deny))

    def present_as(self, mode: ToolPresentationMode) -> Callable[[], None]:
        return self._disposable(lambda: self._core.present_as(mode))

    def close(self) -> None:
        self._bridge.ask_trio(self._core.close)


class AioBatch(Batch):
    def __init__(self, core: Batch, bridge: Bridge) -> None:
        self._core = core
        self._bridge = bridge
        self.calls, self.results, self.contexts = core.calls, core.results, core.contexts

    @property
    def aborted(self) -> bool:
        return self._bridge.ask_trio(lambda: self._core.aborted)  # Behind any abort that is on its way.

    @property
    def concluded(self) -> bool:  # type: ignore[override]
        return self._core.concluded

    def submit(self, call: ToolCall, *, signal: AbortSignal | None = None) -> CallHandle:
        def submit() -> CallHandle:
            handle, promise = self._core.submit(call, signal=signal), Promise()
            self._bridge.spawn(handle.result, trio.CancelScope(), promise.settle)
            return AioHandle(handle.call, promise)

        return self._bridge.ask_trio(submit)


class AioHandle(CallHandle):
    def __init__(self, call: ToolCall, promise: Promise) -> None:
        self.call = call
        self._promise = promise

    async def result(self) -> ToolExecutionResult:
        await self._promise.settled.wait()
        result: ToolExecutionResult = self._promise.result()
        return result


def snapshot(call: ToolCall) -> ToolCall:
    """Taken here, because other tasks run before the call reaches Trio."""
    return call.snapshot() if isinstance(call, ToolCall) else call
