"""Code as a user writes it, for mypy alone. Each ``type: ignore`` marks a mistake that mypy must find."""

from dataclasses import dataclass
from typing import assert_type

from dsh_sched import (
    Activity,
    Agent,
    Claims,
    Scope,
    ToolCall,
    ToolDefinition,
    ToolExecution,
    ToolExecutionResult,
    ToolRunContext,
    aio,
    policies,
    tool,
)


@dataclass
class Deps:
    user: str


@tool
def add(a: int, b: int = 1) -> int:
    return a + b


@tool(claims=lambda args: Claims(writes=[args["key"]]), cancellable=False)
async def lookup(key: str, ctx: ToolRunContext[Deps]) -> str:
    assert_type(ctx.deps, Deps)
    assert_type(ctx.scope, Scope)
    assert_type(ctx.agent, Agent | None)
    assert_type(await ctx.scope.execute(ToolCall("", "add"), parent=ctx.token), ToolExecutionResult)
    ctx.progress("half", done=1, total=2)
    return ctx.deps.name  # type: ignore[attr-defined, no-any-return]


@tool
async def untyped_deps(ctx: ToolRunContext) -> None:
    assert_type(ctx.scope, Scope)


def guard(execution: ToolExecution) -> str | None:
    assert_type(execution.scope, Scope)
    return None


def show(activity: Activity) -> None:
    assert_type(activity.uid, str)


async def main(ctx: ToolRunContext[Deps]) -> None:
    assert_type(add(1, b=2), int)
    assert_type(await lookup("k", ctx), str)
    add("1")  # type: ignore[arg-type]
    guard(ctx)
    definitions: list[ToolDefinition] = [add, lookup, untyped_deps]
    async with aio.open_runtime(max_parallel=2) as runtime:
        assert_type(runtime, Scope)
        for definition in definitions:
            runtime.register(definition)
        runtime.guard(guard)
        runtime.on("tools/activity", show)
        runtime.on("tools/activity", guard)  # type: ignore[call-overload]
        policies.limit(runtime, ["lookup"], concurrent=1)
        with runtime.agent("a", deps=Deps("ada")) as agent:
            assert_type(agent, Agent)
    aio.open_runtime(max_parallel="2")  # type: ignore[arg-type]
