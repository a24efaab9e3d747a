"""The SDK's tools for a scope.

The SDK starts a task for each call, in the model's order. There it asks the tool whether the call needs approval, runs
its guardrails, and invokes it. It can pause only at the first of these. So with a store a call is brought to its turn
at that point, and one that must wait says that it needs approval. If the tool has guardrails, a timeout or a wrapper
of the user's, only policy is asked there, and the body waits until the call is invoked.

A call queues before the user's approval and guardrails are asked, so that they see what the earlier calls have done.
For arguments that are blank or no JSON object, the SDK pauses without asking. The next call finds such a one in the
SDK's list of the run's calls.
"""

import asyncio
import contextvars
import dataclasses
import inspect
import itertools
import json
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from agents import (
    AgentBase,
    FunctionTool,
    FunctionToolResult,
    RunContextWrapper,
    Tool,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailData,
    ToolOutputImage,
    ToolOutputText,
    ToolsToFinalOutputResult,
    UserError,
)
from agents._tool_identity import get_function_tool_lookup_key_for_tool
from agents._tool_invocation import tool_invocation_approval_scope
from agents.tool_context import ToolContext

from ... import ContentBlock, Scope, TextBlock, ToolExecution, ToolExecutionResult
from ...providers._content import data_url
from ...providers._names import real_name
from .._frameworks import RUN_CODE, AnyScope, add_once, checked_scope, inner, on_loop, scope_chooser
from .._gathering import State, Waiting
from .._requests import Request
from .._sending import offered_tools, read_call
from .._turn import turn_in
from ._runner_turn import CANNOT_ASK, THE_CALL_ITSELF, Pause, RunnerTurn, Started, invocations_of, request_of

_CONCLUDES_TURN = "concludes_turn"
_BEHIND_A_PAUSE = "Error: the call did not run, as an earlier one waits for approval; call it again"

_current_call: contextvars.ContextVar[Started | None] = contextvars.ContextVar("dsh_sched_sdk_call", default=None)


def tools(scope: AnyScope, *, scope_for: Callable[[RunContextWrapper[Any]], AnyScope] | None = None) -> list[Tool]:
    """The scope's tools as they are now, for ``Agent(tools=...)``. Each turn's calls to them run as one batch.

    ``scope_for`` takes the run's context, and gives the scope for that turn, which may hide some of them. The prompt
    for programs is part of ``run_code``'s description.
    """
    checked_scope(scope)
    adapter = _Adapter(scope_chooser(scope, scope_for), can_pause=scope.store is not None)
    return [adapter.tool(inner(scope), sent) for sent in offered_tools(inner(scope), with_prompt=True)]


def stop_when_concluded(context: RunContextWrapper[Any], results: list[FunctionToolResult]) -> ToolsToFinalOutputResult:
    """For ``Agent(tool_use_behavior=...)``: a call that concludes the turn gives the run's final output."""
    for result in results:
        if (getattr(result.run_item, "custom_data", None) or {}).get(_CONCLUDES_TURN):
            return ToolsToFinalOutputResult(is_final_output=True, final_output=result.output)
    return ToolsToFinalOutputResult(is_final_output=False)


@dataclasses.dataclass(kw_only=True)
class _Tool(FunctionTool):
    """What the user sets as its approval, its switch or its guardrails is kept, and is applied together with ours."""

    adapter: "_Adapter"
    real_name: str
    own_invoke: object

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("needs_approval", "is_enabled"):
            source = getattr(value, "__self__", None)  # `dataclasses.replace` passes on what it has read from a tool.
            name, value = f"users_{name}", vars(source)[f"users_{name}"] if isinstance(source, _Tool) else value
        super().__setattr__(name, value)

    def __getattribute__(self, name: str) -> Any:
        if name == "is_enabled":
            return self._is_enabled
        if name == "needs_approval":  # If this is a function, the SDK pauses by itself for arguments that are blank.
            return self._needs_approval if self.adapter.can_pause or self.has_approval else False
        if name == "tool_input_guardrails":
            listed = vars(self)[name] = vars(self)[name] or []
            listed[:] = [self.adapter.guardrail, *(each for each in listed if each is not self.adapter.guardrail)]
        return super().__getattribute__(name)

    @property
    def has_approval(self) -> bool:
        return vars(self)["users_needs_approval"] is not False

    @property
    def is_guarded(self) -> bool:
        """Whether the SDK may refuse a call between its approval and its body."""
        return len(self.tool_input_guardrails or ()) > 1 or self.on_invoke_tool is not self.own_invoke

    @property
    def approval_name(self) -> str:
        is_deferred = self.defer_loading and self.qualified_name == self.name
        return _deferred(self.name) if is_deferred else self.qualified_name

    def is_called_in(self, invocation: Any) -> bool:
        key = get_function_tool_lookup_key_for_tool(self)
        own = tool_invocation_approval_scope({"type": "function_call"}, tool_lookup_key=key)
        return own == (invocation.invocation_type, invocation.approval_scope)

    async def user_wants_approval(self, context: RunContextWrapper[Any], arguments: Any, call_id: str) -> bool:
        return await self._ask_user("users_needs_approval", context, arguments, call_id)

    @property
    def has_gate(self) -> bool:
        has_switch = vars(self)["users_is_enabled"] is not True
        return self.has_approval or self.is_guarded or has_switch or bool(self.tool_output_guardrails)

    async def _is_enabled(self, context: RunContextWrapper[Any], agent: AgentBase[Any]) -> bool:
        return await self._ask_user("users_is_enabled", context, agent) and await self.adapter.offers(
            self, context, agent
        )

    async def _needs_approval(self, context: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str) -> bool:
        return await self.adapter.must_pause(self, context, arguments, call_id)

    async def _ask_user(self, name: str, *arguments: object) -> bool:
        """The user's function may call what it has replaced, which is ours. That then gives the SDK's default."""
        setting, asking = vars(self)[name], _asking.get()
        if (id(self), name) in asking:
            return name == "users_is_enabled"
        token = _asking.set(asking | {(id(self), name)})
        try:
            answer = setting(*arguments) if callable(setting) else setting
            return bool(await answer if inspect.isawaitable(answer) else answer)
        finally:
            _asking.reset(token)


_asking: contextvars.ContextVar[frozenset[object]] = contextvars.ContextVar("dsh_sched_asking", default=frozenset())

# By run and scope, until the run's context is collected. After a handoff, other tools go on with the same request.
_requests: dict[tuple[int, tuple[str, ...]], Request | None] = {}


class _Adapter:
    """What is known of a run is kept under the identity of its list of calls."""

    def __init__(self, scope_for: Callable[[RunContextWrapper[Any]], AnyScope], *, can_pause: bool) -> None:
        self.can_pause = can_pause
        self.guardrail: ToolInputGuardrail[Any] = ToolInputGuardrail(self._note_start, name="dsh-sched order")
        self._scope_for = scope_for
        self._names: set[str] = set()
        self._scopes: dict[int, AnyScope] = {}  # For one step of the loop, in which all tools are asked.
        self._agents: dict[int, AgentBase[Any]] = {}  # Until the run's context is collected.
        self._turns: dict[int, RunnerTurn] = {}  # While any of the turn's tasks lives.

    def tool(self, scope: Scope, sent: dict[str, Any]) -> FunctionTool:
        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            return await self._invoke(context, sent["name"], arguments)

        name = real_name(scope, sent["name"])
        self._names.add(name)
        return _Tool(
            name=sent["name"],
            description=sent["description"],
            params_json_schema=sent["parameters"],
            on_invoke_tool=invoke,
            strict_json_schema=False,
            custom_data_extractor=lambda data: self._custom_data(data.tool_context),
            adapter=self,
            real_name=name,
            own_invoke=invoke,
        )

    async def offers(self, tool: _Tool, context: RunContextWrapper[Any], agent: AgentBase[Any]) -> bool:
        """The SDK asks this of every tool before each request to the model, and again before it runs a turn's calls."""
        key = id(invocations_of(context))
        scope = self._scopes.get(key)
        if scope is None:
            scope = self._scopes[key] = self._scope_for(context)
            asyncio.get_running_loop().call_soon(self._scopes.pop, key)
            if key not in self._agents:
                weakref.finalize(context, self._agents.pop, key, None)
            self._agents[key] = agent
            # A call that waits behind one that the user's own approval holds must be able to pause too.
            self.can_pause |= any(isinstance(each, _Tool) and each.has_approval for each in agent.tools)
            await self._end_rejected_turn(scope, context, agent)
        if scope.mode == "ptc":
            return tool.real_name in [offered.name for offered in scope.model_tools()]
        return scope.get(tool.real_name) is not None

    async def must_pause(
        self, tool: _Tool, context: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str
    ) -> bool:
        if (id(tool), "users_needs_approval") in _asking.get():
            return False
        pause = Pause.read(context)
        if pause is not None and call_id in pause.calls:
            return True
        started = self._start(context, call_id)
        turn, call = started.turn, read_call(started.turn.scope, call_id, tool.real_name, arguments)
        turn.mark(call_id, State.COMING, call)
        try:
            request = None if turn.note is None else self._request_of(context, turn)
            started.refusal = None if request is None else await request.refusal(turn, call)
        except Exception:
            await turn.leave(call_id, State.HELD)
            raise
        if started.refusal is not None:
            return False
        if tool.has_approval:
            await turn.queue(call)
        if await tool.user_wants_approval(context, arguments, call_id):
            turn.pause.shown[call_id] = [THE_CALL_ITSELF]
            await turn.leave(call_id, State.HELD)
        else:
            has_hooks = getattr(self._agents.get(id(invocations_of(context))), "hooks", None) is not None
            if turn.note is None or has_hooks or tool.is_guarded or tool.timeout_seconds is not None:
                started.may_run = asyncio.Event()
            answer = await _bring_early(started, turn.run(call, started.task))
            if not isinstance(answer, Waiting):
                return False
            turn.pause.shown[call_id] = [item.id for item in answer.pending]
        turn.add_to_pause(call_id, tool.approval_name, [tool.real_name, arguments])
        turn.save_pause(context)
        return True

    async def _invoke(self, context: ToolContext[Any], name: str, arguments: str) -> Any:
        started = self._start(context, context.tool_call_id)
        if started.refusal is not None:
            return started.refusal
        if started.may_run is not None:
            started.may_run.set()
        running, started.running = started.running, None
        if running is None:
            names = (context.qualified_tool_name, _deferred(context.tool_name))
            started.is_approved = any(context.is_tool_approved(each, started.call_id) for each in names)
            answer = await started.turn.run(
                read_call(started.turn.scope, started.call_id, name, arguments), started.task
            )
        else:
            answer = await running
        if isinstance(answer, Waiting) and answer.pending:
            waits = ", ".join(f"{item.id!r} ({item.reason})" for item in answer.pending)
            raise UserError(
                f"call {started.call_id!r} waits for {waits}, and the SDK cannot pause a call that it has invoked. "
                "Resume the state that you saved again, once that is answered"
            )
        if isinstance(answer, Waiting):
            return _BEHIND_A_PAUSE
        started.result = answer
        # A tool cannot add a message here, so its contexts follow its content.
        contexts = [block for each in answer.additional_contexts for block in each.content]
        shown = started.turn.showing.text_or_blocks([*answer.content, *contexts])
        return shown if isinstance(shown, str) else [_part(block) for block in shown]

    async def _note_start(self, data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
        """This is each tool's first guardrail. The SDK can be set to run those before it pauses a call, too."""
        context, call_id = data.context, data.context.tool_call_id
        invocation = invocations_of(context).get(call_id)
        if invocation is None or invocation.executed:
            started = self._start(context, call_id)
            tool = next(
                (each for each in self._tools_of(context) if invocation and each.is_called_in(invocation)), None
            )
            if tool is not None and tool.has_gate and started.running is None and started.refusal is None:
                turn, call = started.turn, read_call(started.turn.scope, call_id, tool.name, context.tool_arguments)
                await turn.queue(call)
                only_waited = turn.pause.shown.get(call_id) == []  # So its approval was not for the user's own rule.
                if only_waited and await tool.user_wants_approval(context, json.loads(context.tool_arguments), call_id):
                    started.refusal = f"Error: this call needs approval, and {CANNOT_ASK}"
        return ToolGuardrailFunctionOutput.allow()

    def _start(self, context: RunContextWrapper[Any], call_id: str) -> Started:
        """The call is coming for as long as the task lasts in which it was first seen."""
        key, task = id(invocations_of(context)), asyncio.current_task()
        assert task is not None
        turn = self._turns.get(key) or self._turns.setdefault(key, self._new_turn(context, self._agents.get(key)))
        if call_id not in turn.calls:
            self._hold_unseen(turn, context, call_id)
            started = turn.calls[call_id] = Started(turn, call_id, task)
            turn.mark(call_id, State.COMING)
            task.add_done_callback(lambda task: self._end(key, started, context))
        return turn.calls[call_id]

    def _hold_unseen(self, turn: RunnerTurn, context: RunContextWrapper[Any], call_id: str) -> None:
        """Tasks start in order. So an earlier call of ours that is undecided, and has not come, has been paused."""
        invocations = invocations_of(context) if self.can_pause else {}
        for other in itertools.takewhile(lambda other: other != call_id, invocations):
            if invocations[other].executed or other in turn.calls or other in turn.pause.calls:
                continue
            for tool in self._tools_of(context):
                if (
                    tool.is_called_in(invocations[other])
                    and context.is_tool_approved(tool.approval_name, other) is None
                ):
                    turn.hold_unseen(other, tool.approval_name, tool.real_name)
                    turn.save_pause(context)

    def _tools_of(self, context: RunContextWrapper[Any]) -> list[_Tool]:
        agent = self._agents.get(id(invocations_of(context)))
        return [each for each in (agent.tools if agent else ()) if isinstance(each, _Tool) and each.adapter is self]

    def _request_of(self, context: RunContextWrapper[Any], turn: RunnerTurn) -> Request | None:
        key = id(invocations_of(context))
        if (key, turn.scope.path) not in _requests:
            agent = self._agents.get(key)
            _requests[key, turn.scope.path] = request_of(context, None if agent is None else agent.name)
            weakref.finalize(context, _requests.pop, (key, turn.scope.path), None)
        return _requests[key, turn.scope.path]

    def _new_turn(self, context: RunContextWrapper[Any], agent: AgentBase[Any] | None) -> RunnerTurn:
        pause = Pause.read(context)
        is_waiting = pause is not None and bool(pause.waiting(context))
        turn = RunnerTurn(
            self._scope_for(context), context, pause if is_waiting else None, agent.name if agent else None
        )
        ours = [each for each in (agent.tools if agent else ()) if isinstance(each, _Tool)]
        turn.gated = self._names - {each.real_name for each in ours if not each.has_gate} - {RUN_CODE}
        add_once(turn.scope, _add_listeners)
        return turn

    def _end(self, key: int, started: Started, context: RunContextWrapper[Any]) -> None:
        turn, task, running = started.turn, started.task, started.running
        has_answer = not started.is_paused and not task.cancelled() and task.exception() is None
        state = State.GONE if has_answer else State.HELD
        if running is not None and running.cancel():  # A guardrail has refused the call.
            running.add_done_callback(lambda running: turn.mark(started.call_id, state))
        else:
            turn.mark(started.call_id, state)
        if has_answer and turn.pause.calls:
            turn.pause.drop(started.call_id)
            turn.save_pause(context)
        if self._turns.get(key) is turn and all(each.task.done() for each in turn.calls.values()):
            del self._turns[key]

    def _custom_data(self, context: ToolContext[Any]) -> dict[str, Any] | None:
        result = self._start(context, context.tool_call_id).result
        return {_CONCLUDES_TURN: True} if result is not None and result.concludes_turn else None

    async def _end_rejected_turn(self, scope: AnyScope, context: RunContextWrapper[Any], agent: AgentBase[Any]) -> None:
        pause = Pause.read(context)
        if pause is not None and pause.calls and not pause.waiting(context):
            turn = RunnerTurn(scope, context, pause, agent.name)
            turn.save_pause(context)
            if turn.note is not None:
                await turn.conclude()


async def _bring_early(started: Started, run: Awaitable[ToolExecutionResult | Waiting]) -> object:
    """The call's answer, or ``None`` if it has passed policy and waits to be invoked."""

    async def bring() -> ToolExecutionResult | Waiting:
        _current_call.set(started)
        return await run

    started.may_pause = True
    running = started.running = asyncio.create_task(bring())
    admitted = asyncio.create_task(started.is_admitted.wait())
    try:
        await asyncio.wait([running, admitted], return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError:
        running.cancel()
        await asyncio.wait([running])
        raise
    finally:
        started.may_pause = False
        admitted.cancel()
    return running.result() if running.done() else None


def _deferred(name: str) -> str:
    """The name under which the SDK approves a tool whose loading is deferred."""
    return f"deferred_top_level:{name}"


def _add_listeners(scope: Scope) -> None:
    async def wait_for_sdk(
        execution: ToolExecution, run: Callable[[], Awaitable[ToolExecutionResult]]
    ) -> ToolExecutionResult:
        started = _current_call.get()
        if started is not None and started.turn is turn_in(scope) and (may_run := started.may_run) is not None:

            async def wait() -> None:
                started.is_admitted.set()
                await may_run.wait()

            await on_loop(started.turn.agent_loop, wait)
        return await run()

    def keep_from_programs(execution: ToolExecution) -> str | None:
        turn = turn_in(scope)
        if execution.schema is not None and isinstance(turn, RunnerTurn) and execution.name in turn.gated:
            return f"the agent lacks tool {execution.name!r}, or checks each call of it; call it directly"
        return None

    scope.on("tools/execute", wait_for_sdk)
    scope.guard(keep_from_programs)


def _part(block: ContentBlock) -> ToolOutputText | ToolOutputImage:
    if isinstance(block, TextBlock):
        return ToolOutputText(text=block.text)
    return ToolOutputImage(image_url=data_url(block))
