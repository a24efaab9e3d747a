"""Following a step's calls through pydantic-ai.

pydantic-ai validates a turn's calls in order, and then gives each a task. The validation says which calls are coming. A
wrapper or a hook may keep one from arriving, and tells a toolset nothing of that, so the step's `ToolManager` is made
to say when it has done with each, and to let each queue before those see it. A call that must wait raises
``ApprovalRequired`` or ``CallDeferred``. On resuming, the approved calls come again, and the denied ones do not.
"""

import dataclasses
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from pydantic_ai import DeferredToolRequests, RunContext, ToolReturn
from pydantic_ai.exceptions import (
    ApprovalRequired,
    CallDeferred,
    ModelRetry,
    RunCancelled,
    ToolFailed,
    ToolFailedError,
    ToolRetryError,
    UserError,
)
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolReturnPart
from pydantic_ai.tool_manager import ToolManager, ValidatedToolCall
from pydantic_core import to_jsonable_python

from ... import (
    Reject,
    Scope,
    TextBlock,
    ToolCall,
    ToolExecution,
    ToolExecutionFailure,
    ToolExecutionResult,
    ToolExecutionSuccess,
    ToolFailure,
    Wait,
)
from .._conversation import end_abandoned_turns
from .._frameworks import RUN_CODE, AnyScope, add_once, inner, loop_of, on_loop
from .._gathering import State, Waiting
from .._requests import Request
from .._sending import read_call
from .._turn import turn_in
from ._agent_turn import AgentTurn, batch_id, request_of
from ._gates import Gates, current_gates
from ._outside import answer_in
from ._returns import tool_return

_PROPAGATED = "a propagated CallDeferred has aborted the calls beside it; the toolset defers a call without propagate"


@dataclasses.dataclass(eq=False)
class _Run:
    """What outlasts a step of an agent's run. ``resumed`` is the turn that it took up, until another follows that."""

    usage: object
    resumed: AgentTurn | None = None
    has_begun: bool = False
    has_had_turn: bool = False
    request: Request | None = None


class Step:
    """The tools of one step. A handler of deferred calls makes several attempts at the step's turn."""

    def __init__(self, scope: AnyScope, ctx: RunContext[Any]) -> None:
        self.scope = scope
        self._ctx = ctx
        self._run = _runs.setdefault((inner(scope).path, id(ctx.usage), ctx.run_id), _Run(ctx.usage))
        self._turn: AgentTurn | None = None
        self._outside: dict[str, Any] = {}  # The results that were given from outside, by call id.
        self._approved: set[str] = set()  # The calls whose approval is kept from the agent's gates.
        self._managers: list[weakref.ref[ToolManager[Any]]] = []
        self._coming: dict[str, ToolCall] = {}
        add_once(inner(scope), _add_listeners)

    @property
    def is_resuming(self) -> bool:
        """Whether the last response has calls that are yet to be answered."""
        responses = [message for message in self._ctx.messages if isinstance(message, ModelResponse)]
        is_earlier = bool(responses and responses[-1].tool_calls) and responses[-1].run_id != self._ctx.run_id
        return is_earlier and not _outcomes_of_last_turn(self._ctx.messages, self._ctx.run_id)

    def turn_for(self, ctx: RunContext[Any]) -> AgentTurn:
        if self._turn is None:
            run = self._run
            follows = None if run.resumed is None or run.resumed.note is None else run.resumed.note.entry.turn_id
            turn = self._turn = AgentTurn(self.scope, ctx, was_paused=ctx.tool_call_approved, follows=follows)
            is_new = turn.response.run_id == ctx.run_id
            if is_new and not run.has_had_turn and turn.note is not None:
                run.request = request_of(ctx)
            run.resumed, run.has_had_turn = None if is_new else turn, True
            self._hold_deferred_kinds(turn, ctx)
        return self._turn

    async def expect(self, ctx: RunContext[Any], name: str, arguments: dict[str, Any]) -> None:
        turn, manager = self.turn_for(ctx), ctx.tool_manager
        if manager is None:
            return
        self._follow(manager)
        call = read_call(turn.scope, batch_id(ctx.tool_call_id), name, arguments)
        definition = manager.get_tool_def(ctx.tool_name or "")
        if definition is not None and definition.defer and not ctx.tool_call_approved:
            await turn.leave(call.call_id, State.HELD)
        else:
            self._coming[call.call_id] = call
            turn.mark(call.call_id, State.COMING, call)

    async def call(self, name: str, arguments: dict[str, Any], ctx: RunContext[Any]) -> ToolReturn[Any]:
        turn, request = self.turn_for(ctx), self._run.request
        call = read_call(turn.scope, batch_id(ctx.tool_call_id), name, arguments)
        if request is not None and (refusal := await request.refusal(turn, call)):
            raise ToolFailed(refusal)
        is_approved = call.call_id in self._approved
        turn.contexts[call.call_id] = dataclasses.replace(ctx, tool_call_approved=True) if is_approved else ctx
        gates = None
        if call.name == RUN_CODE:
            gates = Gates(turn)
            await gates.read(ctx.tool_manager)
        token = current_gates.set(gates)
        try:
            result = await turn.run(call)
        except CallDeferred as error:
            if any(error is other for other in turn.deferrals.values()):
                raise UserError(_PROPAGATED) from error
            turn.deferrals[call.call_id] = error
            raise
        finally:
            current_gates.reset(token)
            await turn.flush_progress()
            if not self._follows(ctx.tool_manager):
                turn.mark(call.call_id, State.GONE)
        if isinstance(result, Waiting):
            raise _pause(call, result)
        if call.call_id in turn.deferrals and result.is_error:  # With no store it cannot wait, but pydantic-ai can.
            raise turn.deferrals.pop(call.call_id)
        return await tool_return(result, ctx, turn.showing)

    def take_outside_results(self, manager: ToolManager[Any], results: Mapping[str, Any]) -> list[str]:
        """Keep those that are for this step's calls, and give their ids. An external tool's were never ours."""
        response = next(each for each in reversed(self._ctx.messages) if isinstance(each, ModelResponse))
        taken = []
        for part in response.tool_calls:
            tool, result = (manager.tools or {}).get(part.tool_name), results.get(part.tool_call_id)
            if tool is None or tool.tool_def.kind == "external":
                continue
            if getattr(tool.args_validator_func, "step", None) is self and answer_in(result) is not None:
                self._outside[batch_id(part.tool_call_id)] = result
                self._follow(manager)
                taken.append(part.tool_call_id)
        return taken

    async def end_last_turn(self) -> None:
        """If an earlier run's calls were all denied or answered from outside, none of them has come back."""
        outcomes = _outcomes_of_last_turn(self._ctx.messages, self._ctx.run_id)
        if self.scope.store is not None and outcomes and self._run.resumed is None:
            turn = AgentTurn(self.scope, self._ctx, was_paused=True, follows=None)
            await turn.conclude()
            is_recorded = turn.note is not None and bool(turn.note.entry.runs)
            if "denied" in outcomes or (is_recorded and self._ctx.prompt is None):  # Else the user has moved on.
                self._run.resumed = turn

    async def end_abandoned_turns(self) -> None:
        """This is for the first step of a run that has a new prompt, and resumes nothing."""
        ctx, scope = self._ctx, inner(self.scope)
        is_first, self._run.has_begun = not self._run.has_begun, True
        if is_first and scope.store is not None and ctx.prompt is not None and not self.is_resuming:
            names = f"pydantic-ai/{ctx.conversation_id}", None if ctx.agent is None else ctx.agent.name, ctx.run_id
            await on_loop(loop_of(self.scope), lambda: end_abandoned_turns(scope, *names))

    def _hold_deferred_kinds(self, turn: AgentTurn, ctx: RunContext[Any]) -> None:
        """A tool that is declared to need approval is validated only when all other calls have ended."""
        tools = (ctx.tool_manager and ctx.tool_manager.tools) or {}
        for part in () if ctx.tool_call_approved else turn.response.tool_calls:
            tool = tools.get(part.tool_name)
            if tool is not None and tool.tool_def.defer and isinstance(expect := tool.args_validator_func, Expect):
                call = read_call(turn.scope, batch_id(part.tool_call_id), expect.name, part.args or {})
                turn.mark(call.call_id, State.HELD if expect.step is self else State.GONE, call)

    def _follows(self, manager: ToolManager[Any] | None) -> bool:
        return any(followed() is manager is not None for followed in self._managers)

    def _follow(self, manager: ToolManager[Any]) -> None:
        if self._follows(manager):
            return
        execute, resolve = manager.execute_tool_call, manager.resolve_deferred_tool_calls

        async def execute_tool_call(validated: ValidatedToolCall[Any], **options: Any) -> Any:
            call_id, state = batch_id(validated.call.tool_call_id), State.GONE
            if call_id not in self._coming and call_id not in self._outside:
                return await execute(validated, **options)
            turn = self.turn_for(validated.ctx)
            try:
                if call_id in self._outside:
                    return await self._call_with_outside_result(turn, validated)
                await turn.queue(self._coming[call_id])
                return await execute(await self._for_the_gates(turn, manager, validated), **options)
            except BaseException as error:
                state = state if isinstance(error, (ToolRetryError, ToolFailedError, RunCancelled)) else State.HELD
                if isinstance(error, ApprovalRequired) and "pending" not in (error.metadata or {}):
                    await turn.note_gate(call_id)
                raise
            finally:
                await turn.leave(call_id, state)

        async def resolve_deferred_tool_calls(requests: DeferredToolRequests, **options: Any) -> Any:
            results = await resolve(requests, **options)
            if results is None or self._turn is None:
                return results
            taken = self.take_outside_results(manager, results.to_tool_call_results())
            calls = {id: result for id, result in results.calls.items() if id not in taken}
            results = dataclasses.replace(
                results, calls=calls, approvals=results.approvals | dict.fromkeys(taken, True)
            )
            for part in (*requests.approvals, *requests.calls):
                call_id = batch_id(part.tool_call_id)
                approval = results.approvals.get(part.tool_call_id)
                is_refused = approval is False or getattr(approval, "kind", None) == "tool-denied"
                if is_refused or part.tool_call_id in results.calls:
                    await self._turn.leave(call_id, State.GONE)
                elif call_id in self._coming:
                    self._turn.mark(call_id, State.HELD, self._coming[call_id])
            return results

        self._managers.append(weakref.ref(manager))
        vars(manager).update(
            execute_tool_call=execute_tool_call, resolve_deferred_tool_calls=resolve_deferred_tool_calls
        )

    async def _for_the_gates(
        self, turn: AgentTurn, manager: ToolManager[Any], validated: ValidatedToolCall[Any]
    ) -> ValidatedToolCall[Any]:
        """The call without its approval, unless the agent's gates are to have that. Validators may be gates too."""
        ctx, call_id = validated.ctx, batch_id(validated.call.tool_call_id)
        is_declared = validated.tool is not None and validated.tool.tool_def.defer
        if not ctx.tool_call_approved or is_declared or await turn.approves_gates(call_id, ctx):
            return validated
        self._approved.add(call_id)
        again = await manager.validate_tool_call(validated.call, metadata=ctx.tool_call_metadata)
        return dataclasses.replace(again, ctx=dataclasses.replace(ctx, tool_call_approved=False))

    async def _call_with_outside_result(self, turn: AgentTurn, validated: ValidatedToolCall[Any]) -> ToolReturn[Any]:
        """No hook sees the call again, as none would have."""
        part, expect = validated.call, validated.tool and validated.tool.args_validator_func
        call_id = batch_id(part.tool_call_id)
        given = self._outside.pop(call_id)
        answer = answer_in(given)
        assert answer is not None and isinstance(expect, Expect)
        turn.outside[call_id] = answer
        turn.deferrals.pop(call_id, None)
        try:
            returned = await self.call(expect.name, validated.validated_args or part.args_as_dict(), validated.ctx)
        except ToolFailed as error:
            raise ToolFailedError(
                ToolReturnPart(part.tool_name, error.message, part.tool_call_id, outcome="failed")
            ) from None
        if not isinstance(given, ToolReturn):
            return returned
        own = [given.content] if isinstance(given.content, str) else given.content or ()
        return dataclasses.replace(given, return_value=returned.return_value, content=[*(returned.content or ()), *own])


@dataclasses.dataclass
class Expect:
    """The validator of one of our tools. Wrappers rename a tool, but keep this."""

    step: Step
    name: str

    async def __call__(self, ctx: RunContext[Any], /, **arguments: Any) -> None:
        await self.step.expect(ctx, self.name, arguments)


# Each value keeps alive the object whose identity is in its key.
_runs: weakref.WeakValueDictionary[tuple[object, ...], _Run] = weakref.WeakValueDictionary()


def _add_listeners(scope: Scope) -> None:
    def on_error(execution: ToolExecution, error: BaseException) -> str | Wait | None:
        turn = turn_in(scope)
        if isinstance(error, CallDeferred) and isinstance(turn, AgentTurn):
            if execution.parent is None and turn.note is None:
                turn.deferrals[turn.given_id(execution.call_id)] = error
            data = to_jsonable_python(error.metadata, serialize_unknown=True)
            return Wait("its result comes from outside the run", data=data)
        return error.message if isinstance(error, (ModelRetry, ToolFailed)) else None

    async def stand_in_for_body(
        execution: ToolExecution, run: Callable[[], Awaitable[ToolExecutionResult]]
    ) -> ToolExecutionResult:
        turn = turn_in(scope)
        answer = turn.outside.get(turn.given_id(execution.call_id)) if isinstance(turn, AgentTurn) else None
        if answer is None or execution.parent is not None:
            return await run()
        if isinstance(answer, Reject):
            return ToolExecutionFailure(ToolFailure(answer.message), [TextBlock(f"Error: {answer.message}")])
        return ToolExecutionSuccess(answer.value, [])

    scope.on("tools/error", on_error)
    scope.on("tools/execute", stand_in_for_body)


def _pause(call: ToolCall, waiting: Waiting) -> Exception:
    """A call that waits for its own value is deferred. Any other must be approved, so that it comes again."""
    metadata = {"pending": [item.to_json() for item in waiting.pending]}
    match metadata["pending"]:
        case [{"kind": "input", "call_id": call.call_id, "name": call.name, "data": data}]:
            return CallDeferred({**data, **metadata} if isinstance(data, dict) else metadata)
    return ApprovalRequired(metadata)


def _outcomes_of_last_turn(messages: Sequence[ModelMessage], run_id: str | None) -> list[str]:
    """Empty unless the last response is another run's, and each of its calls has been answered."""
    outcomes: dict[str, str] = {}
    for message in reversed(messages):
        if isinstance(message, ModelResponse):
            is_answered = all(call.tool_call_id in outcomes for call in message.tool_calls)
            return list(outcomes.values()) if is_answered and message.run_id != run_id else []
        outcomes.update({part.tool_call_id: part.outcome for part in message.parts if isinstance(part, ToolReturnPart)})
    return []
