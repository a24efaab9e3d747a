"""Scenarios made from a seed, which mix all that the scheduler has to keep apart.

A call's arguments say what every listener and its body will do to it, so the tools and listeners are fixed, and
a scenario is plain data.

Scenarios mix parallel, exclusive, claimed and uncancellable tools with failures, timeouts, shielded clean-up,
wrappers, approvals, waiting listeners, nested batches, registry changes and per-call signals. On asyncio they use both
asyncio's timeouts and task groups and anyio's. One in three has several batches that contend for shared claims and
limits, one in ten has threads, and one in twenty has real sandboxed programs.
"""

import asyncio
import contextlib
import contextvars
import functools
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import anyio
import attrs
import trio

from .. import (
    AbortSignal,
    Allow,
    ApprovalRequest,
    Ask,
    Block,
    Cancel,
    Claims,
    Deny,
    PtcDispatchLog,
    Scope,
    ToolCall,
    ToolDefinition,
    ToolError,
    ToolExecution,
    ToolExecutionResult,
    ToolExecutionToken,
    ToolOutputDefinition,
    ToolRunContext,
    policies,
)
from .plans import Dice, Plan
from .trial import invariant

_Next = Callable[[], Awaitable[Any]]

_UNIT = 1 / 512  # Seconds. Sums of it are exact, so events often fall due at the same instant.
_LISTENERS = ("tools/pre-execute", "tools/execute", "tools/post-execute", "tools/ptc-dispatch-log")

_owner: contextvars.ContextVar[str | None] = contextvars.ContextVar("owner", default=None)


@attrs.frozen
class Generated:
    """A scenario, and the ``options`` of its runtime."""

    options: Mapping[str, Any]
    listeners: list[str]
    batches: list[Plan]
    at_once: bool
    has_programs: bool
    limits: Sequence[Plan] = ()

    def chosen_listeners(self) -> list[tuple[str, Callable[..., Any]]]:
        listeners: dict[str, Any] = dict(zip(_LISTENERS, (_before, _around, _after, _before_log), strict=True))
        return [(event, listeners[event]) for event in self.listeners]

    async def __call__(self, runtime: Scope) -> None:
        world = _World()
        invariant("every clean-up ran", lambda: not world.held)
        invariant("calls share no context variables", lambda: not world.strays)
        invariant("a body gets one CancelledError", lambda: not world.cancelled_twice)
        for definition in world.tools():
            runtime.register(definition)
        runtime.guard(lambda execution: "guarded" if _plan(execution).get("policy") == "guard" else None)
        agent: Any = runtime.agent("stress", approver=_approve)
        for scope, limit in zip((agent, runtime), self.limits, strict=False):
            policies.limit(scope, **limit)
        for event, listener in self.chosen_listeners():
            agent.on(event, listener)
        if self.at_once:
            await _run_together(agent, self.batches, None, native=len(self.listeners) % 2 == 1)
        else:
            for batch in self.batches:
                await _run(agent, batch, None)


def generate_scenario(seed: int) -> Generated:
    """A scenario to run with its ``options``, on either back end.

    One seed in three has shared claims and limits, one in ten has threads, and one in twenty has sandboxed programs.
    """
    dice = Dice(seed)
    dice.threads, has_programs = seed % 10 == 3, seed % 20 == 7
    dice.contention = seed % 3 == 1
    count = dice.choice((2, 3) if dice.contention else (1, 1, 1, 2))
    batches = [dice.batch(f"b{number}.", 0) for number in range(count)]
    options = {"max_parallel": dice.choice((1, 2, 2, 3, 10)), "abort_grace_ms": dice.choice((0, 4, 5_000, 5_000))}
    if has_programs:
        batches[0]["calls"].insert(dice.randrange(2), dice.program())
        options |= dice.program_options()
    listeners = [event for event in _LISTENERS if dice.random() < 0.6]
    # Beside a program, a second on the clock would take a real one.
    limits = [dice.limit(may_have_rate=not has_programs) for _ in range(dice.randrange(3) * dice.contention)]
    return Generated(options, listeners, batches, dice.contention or dice.random() < 0.5, has_programs, limits)


class _World:
    """The tools of one run, and what they have done."""

    def __init__(self) -> None:
        self.held: list[str] = []
        self.strays: list[str] = []
        self.cancelled_twice: list[str] = []
        self._attempts: dict[object, int] = {}

    def tools(self) -> list[ToolDefinition]:
        define = functools.partial(ToolDefinition, description="", output=ToolOutputDefinition({"type": "string"}))
        anything = {"type": "object"}
        lenient = functools.partial(define, parameters=anything, execute=self._body)
        return [
            lenient("exclusive"),
            lenient("parallel", is_concurrency_safe=True),
            lenient("timed", is_concurrency_safe=True, timeout_ms=3 * _UNIT * 1000),
            lenient("claimed", claims=lambda plan: Claims(plan["reads"], plan["writes"], shared=False)),
            lenient("uncancellable", is_concurrency_safe=True, cancellable=False),
            lenient("shared", claims=_shared_claims),
            lenient("shared_uncancellable", claims=_shared_claims, cancellable=False),
            lenient("threaded", is_concurrency_safe=True, execute=self._threaded_body),
            lenient("invalid", parameters={**anything, "additionalProperties": False}),
        ]

    async def _body(self, plan: Plan, context: ToolRunContext) -> str:
        self._enter(context)
        try:
            await _within(plan["patience"], lambda: _work(plan, context), native=plan["native"])
        except asyncio.CancelledError:
            self.cancelled_twice.append(context.call_id)
            await _pause(1)
            self.cancelled_twice.remove(context.call_id)
            if not plan["is_stubborn"]:
                raise
        finally:
            with anyio.CancelScope(shield=True):
                await _pause(plan["clean_up"])
            self.held.remove(context.call_id)
        return self._outcome(plan, context)

    def _threaded_body(self, plan: Plan, context: ToolRunContext) -> str:
        self._enter(context)
        for units in plan["work"]:
            if not context.signal.aborted:
                time.sleep(units / 10_000)
        self.held.remove(context.call_id)
        return self._outcome(plan, context)

    def _enter(self, context: ToolRunContext) -> None:
        """A body may inherit the mark of the calls that it is nested in, and of no other."""
        owner = _owner.get()
        if owner is not None and not context.call_id.startswith(owner) and ":ptc:" not in owner:
            self.strays.append(context.call_id)
        _owner.set(context.call_id)
        self.held.append(context.call_id)

    def _outcome(self, plan: Plan, context: ToolRunContext) -> str:
        attempt = self._attempts[context.token] = self._attempts.get(context.token, 0) + 1
        if attempt <= plan["failures"]:
            raise ToolError("planned failure")
        return context.call_id


async def _work(plan: Plan, context: ToolRunContext) -> None:
    for units in plan["work"]:
        await _pause(units)
    if "nested" in plan:
        with anyio.CancelScope(shield=plan["shield_nested"]):
            parent = context.token if plan["names_parent"] else None
            await _run_together(context.scope, plan["nested"], parent, native=plan["native"])


async def _within(units: int | None, function: _Next, *, native: bool) -> Any:
    """Gives ``None`` if the time runs out."""
    if units is None:
        return await function()
    if native and _is_on_asyncio():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(units * _UNIT):
                return await function()
    else:
        with anyio.move_on_after(units * _UNIT):
            return await function()
    return None


async def _in_another_task(function: _Next, *, native: bool) -> Any:
    if native and _is_on_asyncio():
        return await asyncio.ensure_future(function())
    values = []

    async def run() -> None:
        values.append(await function())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
    return values[0]


async def _run_together(scope: Scope, batches: list[Plan], parent: ToolExecutionToken | None, *, native: bool) -> None:
    if len(batches) == 1:
        await _run(scope, batches[0], parent)
    elif native and _is_on_asyncio():
        async with asyncio.TaskGroup() as group:
            for batch in batches:
                group.create_task(_run(scope, batch, parent))
    else:
        async with anyio.create_task_group() as tasks:
            for batch in batches:
                tasks.start_soon(_run, scope, batch, parent)


async def _run(scope: Scope, batch: Plan, parent: ToolExecutionToken | None) -> None:
    options: dict[str, Any] = {"parent": parent, "stop_on_error": batch["stop_on_error"]}
    calls = [ToolCall(call["id"], call["name"], call["plan"]) for call in batch["calls"]]
    if batch["style"] == "run":
        await scope.run_batch(calls, **options)
        return
    async with anyio.create_task_group() as timers:
        with contextlib.suppress(_GaveUp):
            async with scope.open_batch(ordered=batch["style"] == "open", **options) as opened:
                for call, plan in zip(calls, batch["calls"], strict=True):
                    await _pause(plan["after"])
                    signal = None if plan["abort_after"] is None else AbortSignal()
                    handle = opened.submit(call, signal=signal)
                    if signal is not None:
                        timers.start_soon(_abort_after, plan["abort_after"], signal)
                if batch["raises"]:
                    await _pause(2)
                    raise _GaveUp
                if len(calls) % 2:
                    await handle.result()


class _GaveUp(Exception):
    pass


async def _abort_after(units: int, signal: AbortSignal) -> None:
    await _pause(units)
    signal.abort()


async def _pause(units: int | None) -> None:
    if units is not None:
        await anyio.sleep(units * _UNIT)


def _is_on_asyncio() -> bool:
    return not trio.lowlevel.in_trio_run()


def _shared_claims(plan: Plan) -> Claims:
    return Claims(plan["reads"], plan["writes"])


def _plan(execution: ToolExecution) -> Plan:
    return {"waits": [None] * 3, **execution.arguments}


async def _before(execution: ToolExecution, proceed: _Next) -> Any:
    plan = _plan(execution)
    await _pause(plan["waits"][0])
    match plan.get("policy"):
        case "deny":
            return Deny("planned denial")
        case "cancel":
            return Cancel()
        case "raise":
            raise ToolError("planned fault of a policy")
        case "allowed-once" | "rejected":
            return Ask()
        case "guard":
            return Allow()
    return await proceed()


async def _approve(request: ApprovalRequest) -> Any:
    await _pause(2)
    return _plan(request.execution)["policy"]


async def _around(execution: ToolExecution, proceed: _Next) -> Any:
    plan = _plan(execution)
    await _pause(plan["waits"][1])
    match plan.get("wrap"):
        case "retry":
            result = await proceed()
            if not result.is_error:
                return result
            await _pause(1)
        case "shield":
            with anyio.CancelScope(shield=True):
                await _pause(1)
                result = await proceed()
                return await proceed() if result.is_error else result
        case "deadline":
            result = await _within(2, proceed, native=plan["native"])
            if result is None:
                raise ToolError("the wrapper's deadline passed")
            return result
        case "task":
            return await _in_another_task(proceed, native=plan["native"])
        case "raise":
            await proceed()
            raise ToolError("planned fault of a wrapper")
    return await proceed()


async def _after(execution: ToolExecution, result: ToolExecutionResult, proceed: _Next) -> Any:
    plan = _plan(execution)
    await _pause(plan["waits"][2])
    match plan.get("review"):
        case "block":
            return Block("planned block")
        case "raise":
            raise ToolError("planned fault of a reviewer")
        case "touch":  # Any change to the registry makes the scheduler classify waiting calls anew.
            execution.scope.register(_BYSTANDER)()
    return await proceed()


async def _before_log(dispatch: PtcDispatchLog, proceed: _Next) -> Any:
    await _pause((None, 0, 3)[sum(dispatch.sub_call_id.encode()) % 3])
    return await proceed()


_BYSTANDER = ToolDefinition("bystander", "", {"type": "object"}, ToolOutputDefinition({}), lambda plan, context: None)
