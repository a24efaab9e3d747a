"""Putting a program's calls through the gates that the agent has round our tools.

Wrappers and hooks such as ``filtered`` and ``approval_required`` see only the calls that pydantic-ai makes. So each
call of a program is first *tried* there: it is validated and executed as a call of the model would be, until it reaches
our toolset, which defers it. If it gets that far unchanged, it may run. If a gate wants approval, policy asks for it.
"""

import contextvars
import dataclasses
import json
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.tool_manager import ToolManager

from ... import (
    Activity,
    Allow,
    Ask,
    Deny,
    PreToolDecision,
    Scope,
    ToolError,
    ToolExecution,
    ToolExecutionResult,
)
from .._frameworks import add_once, on_loop
from .._turn import turn_in
from ._agent_turn import AgentTurn

_ASK = Ask("the agent requires approval for this tool")

# While this is set, the toolsets of its scope list every tool, also in a mode that offers the model only programs.
listing_for: contextvars.ContextVar["Gates | None"] = contextvars.ContextVar("dsh_sched_listing", default=None)
current_gates: contextvars.ContextVar["Gates | None"] = contextvars.ContextVar("dsh_sched_gates", default=None)


class Reached(CallDeferred):
    """Raised by our toolset for a call that is only tried."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__()
        self.arguments = arguments


@dataclasses.dataclass
class Label:
    """The validator of a tool that is listed for trying. Wrappers rename a tool, but keep this."""

    real_name: str

    def __call__(self, ctx: RunContext[Any], /, **arguments: Any) -> None:
        pass


class Gates:
    """The gates that one program runs under. A tool that the wrappers do not list again is taken as filtered out."""

    def __init__(self, turn: AgentTurn) -> None:
        self.turn = turn
        self.passed: set[str] = set()  # These two are by uid.
        self.asked: set[str] = set()
        self._listed: set[str] = set()  # The tools that were put to the gates.
        self._manager: ToolManager[Any] | None = None
        self._names: dict[str, list[str]] = {}  # What the agent calls each tool that its filters let through.
        add_once(turn.scope, _add_listeners)

    async def read(self, manager: ToolManager[Any] | None) -> None:
        if manager is None or manager.ctx is None:  # The toolset is used by itself, with nothing round it.
            return
        self._listed = {schema.name for schema in self.turn.scope.schemas()}
        token = listing_for.set(self)
        try:
            tools = await manager.toolset.get_tools(manager.ctx)
        finally:
            listing_for.reset(token)
        self._manager = dataclasses.replace(manager, tools=tools, failed_tools=set(), succeeded_tools=set())
        for name, tool in tools.items():
            if isinstance(tool.args_validator_func, Label):
                self._names.setdefault(tool.args_validator_func.real_name, []).append(name)

    async def decide(self, execution: ToolExecution, *, is_approved: bool) -> PreToolDecision:
        """A tool that the agent has under several names may be called if any of them lets the call through."""
        decision: PreToolDecision = Deny(f"tool {execution.name!r} is not available to this agent")
        if execution.name not in self._listed or not isinstance(execution.arguments, dict):
            return Allow()
        for name in self._names.get(execution.name, ()):
            call = ToolCallPart(name, json.loads(json.dumps(execution.arguments)), execution.call_id)
            verdict = await on_loop(self.turn.agent_loop, lambda: self._try(call, is_approved))  # noqa: B023
            if isinstance(verdict, Allow):
                return verdict
            decision = decision if decision is _ASK else verdict
        return decision

    async def _try(self, call: ToolCallPart, is_approved: bool) -> PreToolDecision:
        manager = self._manager
        assert manager is not None
        kept_back = Deny(f"the agent does not pass this call to {call.tool_name!r} on as it is; call it directly")
        try:
            validated = await manager.validate_tool_call(call, approved=is_approved, wrap_validation_errors=False)
            kind = None if validated.tool is None else validated.tool.tool_def.kind
            if kind == "unapproved" and not is_approved:
                return _ASK
            if kind != "external":
                await manager.execute_tool_call(validated, wrap_validation_errors=False)
        except Reached as reached:
            return Allow() if reached.arguments == call.args else kept_back
        except ApprovalRequired:
            return kept_back if is_approved else _ASK
        except CallDeferred:
            pass
        except (ModelRetry, ToolFailed) as refusal:
            return Deny(refusal.message)
        return kept_back


def _add_listeners(scope: Scope) -> None:
    def gates_of(execution: ToolExecution | None) -> Gates | None:
        gates = current_gates.get()
        is_of_program = execution is None or execution.schema is not None
        return gates if gates is not None and is_of_program and gates.turn is turn_in(scope) else None

    async def ask(execution: ToolExecution, run: Callable[[], Awaitable[PreToolDecision]]) -> PreToolDecision:
        decision, gates = await run(), gates_of(execution)
        if gates is not None and isinstance(decision, Allow):
            decision = await gates.decide(execution, is_approved=False)
            gates.passed.update([execution.uid] if isinstance(decision, Allow) else ())
        return decision

    def note_approval(activity: Activity) -> None:
        if activity.kind == "approval" and (gates := gates_of(None)) is not None:
            gates.asked.add(activity.uid)

    async def hold(execution: ToolExecution, run: Callable[[], Awaitable[ToolExecutionResult]]) -> ToolExecutionResult:
        """A call gets here only if what was asked about it was granted, whichever listener had the last word."""
        gates = gates_of(execution)
        if gates is not None and execution.uid not in gates.passed:
            decision = await gates.decide(execution, is_approved=execution.uid in gates.asked)
            if not isinstance(decision, Allow):
                raise ToolError(getattr(decision, "reason", None) or "", code="NOT_APPROVED")
        return await run()

    scope.on("tools/pre-execute", ask)
    scope.on("tools/activity", note_approval)
    scope.on("tools/execute", hold)
