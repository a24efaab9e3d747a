"""Scenarios made from a seed, which mix all that the scheduler has to keep apart.

A call's arguments say what every listener and its body will do to it, so the tools and listeners are fixed, and
a scenario is plain data.
"""

import contextlib
import contextvars
import functools
import json
import random
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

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
    SandboxConfig,
    Scope,
    ToolCall,
    ToolDefinition,
    ToolError,
    ToolExecution,
    ToolExecutionResult,
    ToolOutputDefinition,
    ToolRunContext,
)
from .trial import invariant

_Plan = Mapping[str, Any]
_Next = Callable[[], Awaitable[Any]]

_UNIT = 1 / 512  # Seconds. Sums of it are exact, so events often fall due at the same instant.
_RESOURCES = ("a", "a/x", "a/y", "ab", "b", "b/x/1")
_LISTENERS = ("tools/pre-execute", "tools/execute", "tools/post-execute", "tools/ptc-dispatch-log")
_PROGRAMS = (
    "return await asyncio.gather(*calls(), return_exceptions=True) and None",
    "return await asyncio.gather(*calls())",
    "for call in calls():\n    try:\n        await call\n    except ToolCallError as error:\n        print(error.code)",
    "await asyncio.wait([asyncio.ensure_future(c) for c in calls()], return_when=asyncio.FIRST_COMPLETED)",
    "await asyncio.gather(*(asyncio.wait_for(c, 0.004) for c in calls()), return_exceptions=True)",
)

_owner: contextvars.ContextVar[str | None] = contextvars.ContextVar("owner", default=None)


@attrs.frozen
class Generated:
    """A scenario, and the ``options`` of its runtime."""

    options: Mapping[str, Any]
    listeners: list[str]
    batches: list[_Plan]
    at_once: bool
    has_programs: bool

    async def __call__(self, runtime: Scope) -> None:
        world = _World()
        invariant("every clean-up ran", lambda: not world.held)
        invariant("calls share no context variables", lambda: not world.strays)
        for definition in world.tools():
            runtime.register(definition)
        runtime.guard(lambda execution: "guarded" if _plan(execution).get("policy") == "guard" else None)
        agent: Any = runtime.agent("stress", approver=_approve)
        for event, listener in zip(_LISTENERS, (_before, _around, _after, _before_log), strict=True):
            if event in self.listeners:
                agent.on(event, listener)
        if self.at_once:
            async with trio.open_nursery() as nursery:
                for batch in self.batches:
                    nursery.start_soon(_run, agent, batch)
        else:
            for batch in self.batches:
                await _run(agent, batch)


def generate_scenario(seed: int) -> Generated:
    """A scenario to run with its ``options``. One seed in twenty has sandboxed programs, and one in ten has threads."""
    dice = _Dice(seed)
    dice.threads, has_programs = seed % 10 == 3, seed % 20 == 7
    batches = [dice.batch(f"b{number}.", 0) for number in range(dice.choice((1, 1, 1, 2)))]
    options = {"max_parallel": dice.choice((1, 2, 2, 3, 10)), "abort_grace_ms": dice.choice((0, 4, 5_000, 5_000))}
    if has_programs:
        batches[0]["calls"].insert(dice.randrange(2), dice.program())
        options |= dice.program_options()
    listeners = [event for event in _LISTENERS if dice.random() < 0.6]
    return Generated(options, listeners, batches, dice.random() < 0.5, has_programs)


class _Dice(random.Random):
    threads = False

    def batch(self, prefix: str, depth: int) -> _Plan:
        mix = self.choice(("parallel", "claimed", None, None))
        return {
            "calls": [self.call(f"{prefix}{n}", depth, mix) for n in range(self.randint(1, 3 if depth else 7))],
            "style": self.choice(("run", "run", "open", "unordered")),
            "stop_on_error": self.random() < 0.15,
            "raises": self.random() < 0.1,
        }

    def call(self, call_id: str, depth: int, mix: str | None) -> _Plan:
        names = ["parallel", "parallel", "claimed", "claimed", "exclusive", "timed"] + ["threaded"] * 2 * self.threads
        name = mix if mix and self.random() < 0.8 else self.choice(names)
        plan = {
            "work": [self.pause() for _ in range(self.randrange(3))],
            "clean_up": self.pause() if self.random() < 0.25 else None,
            "failures": self.rarely(0, 1, 1, 9),
            "policy": self.rarely(None, "deny", "cancel", "raise", "guard", "allowed-once", "allowed-once", "rejected"),
            "wrap": self.rarely(None, "retry", "retry", "shield", "shield", "deadline", "raise"),
            "review": self.rarely(None, "block", "raise", "touch"),
            "waits": [self.rarely(None, 0, 1, 3) for _ in range(3)],
            "reads": self.sample(_RESOURCES, self.randrange(2)),
            "writes": self.sample(_RESOURCES, self.choice((0, 1, 1, 2))),
        }
        if depth < 2 and name != "threaded" and self.random() < 0.12:
            plan["nested"] = self.batch(f"{call_id}.", depth + 1)
            plan["shield_nested"] = self.random() < 0.2
        if self.random() < 0.03:
            name = self.choice(("unknown", "invalid"))
        return {
            "id": call_id,
            "name": name,
            "plan": plan,
            "after": self.rarely(None, 0, 1, 2),
            "abort_after": self.rarely(None, 0, 1, 2, 4),
        }

    def program(self) -> _Plan:
        calls = [self.call(f"p{number}", 1, None) for number in range(self.randint(2, 5))]
        data = json.dumps([(call["name"], call["plan"]) for call in calls])
        code = f"import json\ncalls = lambda: (tools[name](plan) for name, plan in json.loads({data!r}))\n"
        plan = {"description": "A generated program", "code": code + self.choice(_PROGRAMS)}
        return {"id": "program", "name": "run_code", "plan": plan, "after": None, "abort_after": None}

    def program_options(self) -> dict[str, Any]:
        return {
            "mode": "both",
            "max_parallel_sub_calls": self.choice((1, 2, 10)),
            "ordered_sub_calls": self.random() < 0.3,
            "sandbox": SandboxConfig(confinement="kernel" if sys.platform == "linux" else "process"),
        }

    def pause(self) -> int:
        return self.choice((0, 1, 1, 2, 3, 5))

    def rarely(self, usual: Any, *others: Any) -> Any:
        return self.choice(others) if self.random() < 0.25 else usual


class _World:
    """The tools of one run, and what they have done."""

    def __init__(self) -> None:
        self.held: list[str] = []
        self.strays: list[str] = []
        self._attempts: dict[object, int] = {}

    def tools(self) -> list[ToolDefinition]:
        define = functools.partial(ToolDefinition, description="", output=ToolOutputDefinition({"type": "string"}))
        anything = {"type": "object"}
        lenient = functools.partial(define, parameters=anything, execute=self._body)
        return [
            lenient("exclusive"),
            lenient("parallel", is_concurrency_safe=True),
            lenient("timed", is_concurrency_safe=True, timeout_ms=3 * _UNIT * 1000),
            lenient("claimed", claims=lambda plan: Claims(plan["reads"], plan["writes"])),
            lenient("threaded", is_concurrency_safe=True, execute=self._threaded_body),
            lenient("invalid", parameters={**anything, "additionalProperties": False}),
        ]

    async def _body(self, plan: _Plan, context: ToolRunContext) -> str:
        self._enter(context)
        try:
            for units in plan["work"]:
                await _pause(units)
            if "nested" in plan:
                with trio.CancelScope(shield=plan["shield_nested"]):
                    await _run(context.scope, plan["nested"], parent=context.token)
            return self._outcome(plan, context)
        finally:
            with trio.CancelScope(shield=True):
                await _pause(plan["clean_up"])
            self.held.remove(context.call_id)

    def _threaded_body(self, plan: _Plan, context: ToolRunContext) -> str:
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

    def _outcome(self, plan: _Plan, context: ToolRunContext) -> str:
        attempt = self._attempts[context.token] = self._attempts.get(context.token, 0) + 1
        if attempt <= plan["failures"]:
            raise ToolError("planned failure")
        return context.call_id


async def _run(scope: Scope, batch: _Plan, **options: Any) -> None:
    options["stop_on_error"] = batch["stop_on_error"]
    calls = [ToolCall(call["id"], call["name"], call["plan"]) for call in batch["calls"]]
    if batch["style"] == "run":
        await scope.run_batch(calls, **options)
        return
    async with trio.open_nursery() as timers:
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
        await trio.sleep(units * _UNIT)


def _plan(execution: ToolExecution) -> _Plan:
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
            if not (result := await proceed()).is_error:
                return result
            await _pause(1)
        case "shield":
            with trio.CancelScope(shield=True):
                await _pause(1)
                result = await proceed()
                return await proceed() if result.is_error else result
        case "deadline":
            with trio.move_on_after(2 * _UNIT):
                return await proceed()
            raise ToolError("the wrapper's deadline passed")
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
