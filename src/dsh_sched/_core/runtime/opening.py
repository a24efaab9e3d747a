"""`open_runtime`."""

import contextlib
import functools
import os
from collections.abc import AsyncIterator, Callable
from typing import ParamSpec, TypeAlias

from ..backends import on_trio
from ..backends.choice import current_backend
from ..backends.interface import Backend, protected_from_ctrl_c
from ..durable.runs import Runs, StoreTarget
from ..pipeline.hooks import Hooks
from ..pipeline.scope_state import ScopeState
from ..pipeline.stamps import Stamps
from ..ptc.config import SandboxConfig
from ..ptc.pool import Sandbox
from ..ptc.program import Host
from ..ptc.session import Sessions
from ..ptc.transports import run_code_tool, search_tool
from ..scheduler.coordination import Coordinator
from ..scheduler.gate import Gate
from ..scheduler.lifetime import Drivers
from ..scheduler.rules import Rules
from ..tools.registry import Layer, Registry, ToolPresentationMode, checked_mode
from .scopes import Scope
from .services import LogTarget, Services

_P = ParamSpec("_P")
_Opening: TypeAlias = contextlib.AbstractAsyncContextManager[Scope]


@contextlib.asynccontextmanager
@protected_from_ctrl_c
async def open_runtime(
    *,
    mode: ToolPresentationMode = "native",
    max_parallel: int = 10,
    max_parallel_sub_calls: int = 10,
    ordered_sub_calls: bool = False,
    abort_grace_ms: float = 5_000,
    log: LogTarget | None = None,
    sandbox: SandboxConfig | None = None,
    max_prompt_chars: int = 40_000,
    store: StoreTarget | None = None,
    coordinate: bool = True,
) -> AsyncIterator[Scope]:
    """Yield the root scope. On exit no task, process or descriptor is left.

    ``log`` is a path, which the runtime opens and closes, or the caller's own sink. No process starts until
    some scope presents ``run_code``. Past ``max_prompt_chars`` of declarations, `Scope.sdk_prompt` lists
    groups of tools and the model gets a search tool. An exception raised in the block comes out as itself.

    ``store`` keeps durable runs: the path of a SQLite file, a ``postgresql://`` URL, or the caller's own `RunStore`.
    Claims and limits then hold across all runtimes of that store, unless ``coordinate`` is false.
    """
    checked_mode(mode)
    _check_counts(
        max_parallel=max_parallel, max_parallel_sub_calls=max_parallel_sub_calls, max_prompt_chars=max_prompt_chars
    )
    if type(abort_grace_ms) not in (int, float) or not abort_grace_ms >= 0:
        raise ValueError(f"abort_grace_ms must be a number of at least 0, not {abort_grace_ms!r}")
    if sandbox is not None and not isinstance(sandbox, SandboxConfig):
        raise TypeError(f"sandbox must be a SandboxConfig, not {type(sandbox).__name__}")
    if not isinstance(coordinate, bool):
        raise TypeError(f"coordinate must be True or False, not {coordinate!r}")

    backend = current_backend()
    coordinator = Coordinator(Gate()) if store is not None and coordinate else None
    rules = functools.partial(Rules, grace_seconds=abort_grace_ms / 1000, gate=coordinator or Gate())
    program_rules = rules(cap=max_parallel_sub_calls, ordered=ordered_sub_calls, drop_unstarted=True)
    drivers = Drivers(backend)
    async with backend.running(drivers.cancel_all) as tasks:
        pool = Sandbox(sandbox or SandboxConfig(), backend, tasks)
        runs = Runs(backend, tasks, drivers)
        sessions = Sessions(Host(pool, drivers, program_rules), runs, tasks)
        services = Services(
            drivers, runs, pool, Stamps(backend.now), rules(cap=max_parallel), max_prompt_chars, sessions
        )
        try:
            scope_state = _root_state(backend, services, mode)
            if isinstance(log, (str, os.PathLike)):  # Opening a log reads all of it.
                scope_state.journals = (await backend.run_thread(lambda: services.hold_journal(log), shield=True),)
            elif log is not None:
                scope_state.journals = (services.hold_journal(log),)
            await runs.open_store(store)
            if coordinator is not None and runs.store is not None:
                coordinator.connect(backend, runs.store)
            if mode != "native":
                pool.warm_up()
            yield Scope(services, scope_state)
        finally:
            try:
                cancellation = await drivers.shut_down()
                cancellation = await runs.shut_down() or cancellation
                cancellation = await sessions.shut_down() or cancellation
            finally:
                pool.close()
                services.close_journals()
                try:
                    if coordinator is not None:
                        await coordinator.close()
                finally:
                    await runs.close_store()
        if cancellation is not None:
            raise cancellation


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if type(count) is not int or count < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}")


def _root_state(backend: Backend, services: Services, mode: ToolPresentationMode) -> ScopeState:
    hooks = Hooks(None)

    def announce_change() -> None:
        """On the loop, for as long as there is one."""
        if backend.is_current() or not backend.call_soon(hooks.emit_change):
            hooks.emit_change()

    registry = Registry(announce_change, lambda layer: services.catalogue(layer).is_abridged)
    for transport in (
        run_code_tool(services.sessions.host, registry),
        search_tool(services.catalogue),
    ):
        registry.transports[transport.name] = transport
    return ScopeState(backend=backend, stamps=services.stamps, layer=Layer(registry, None, mode), hooks=hooks)


def _only(opener: Callable[_P, _Opening], *, under_trio: bool, otherwise: str) -> Callable[_P, _Opening]:
    """Each loop has an import of its own, so that a script says which one its tools are written for."""

    @functools.wraps(opener)
    @contextlib.asynccontextmanager
    @protected_from_ctrl_c
    async def open_for_one_loop(*args: _P.args, **options: _P.kwargs) -> AsyncIterator[Scope]:
        if on_trio.is_running() != under_trio:
            raise RuntimeError(otherwise)
        async with opener(*args, **options) as root:
            yield root

    return open_for_one_loop


open_trio_runtime = _only(
    open_runtime,
    under_trio=True,
    otherwise="this open_runtime needs Trio; under asyncio, write `from dsh_sched.aio import open_runtime`",
)
open_asyncio_runtime = _only(
    open_runtime,
    under_trio=False,
    otherwise="this open_runtime needs asyncio; under Trio, write `from dsh_sched import open_runtime`",
)
