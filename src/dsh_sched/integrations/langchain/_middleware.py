"""A scope's tools in ``create_agent``.

That graph sends each call to a task of its own, through all middleware. A call of ours gets a stand-in for its tool,
so that every other middleware sees it, on the way in and out, whatever their order. The stand-ins run in one turn.
"""

import functools
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse, hook_config
from langchain.agents.structured_output import AutoStrategy, ProviderStrategy, ToolStrategy
from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import ensure_config
from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.runtime import Runtime, get_runtime
from langgraph.types import Command

from ... import Scope, ToolCall, ToolExecution, ToolExecutionResult
from ...providers._names import real_name, wire_name
from .._conversation import end_abandoned_turns
from .._frameworks import AnyScope, add_once, inner, loop_of, on_loop, scope_chooser
from .._gathering import State, Waiting
from .._sending import offered_tools, prompt_of, read_call
from .._turn import turn_in
from ._callbacks import reporting
from ._commands import Handoff
from ._gates import Gates, middleware_in
from ._graph_turn import GraphTurn, blocking
from ._messages import CONCLUDES_TURN, answer, distinct_ids, function_tools, last_turn
from ._pregel import Sibling, Task, when_done
from ._retries import mask_for_retries

_CONTEXTS = "contexts"
_Output: TypeAlias = ToolMessage | Command[Any]


class Middleware(AgentMiddleware[AgentState[Any], Any, Any]):
    """Offers the scope's tools to the model, and runs each turn's calls to them as one batch.

    ``scope_for`` takes LangGraph's ``Runtime``, and gives the scope for that turn. Other middleware never sees the
    calls that a program makes. If some of it could be a gate, programs are offered only with
    ``programs_skip_middleware``.
    """

    def __init__(
        self,
        scope: AnyScope | None = None,
        *,
        scope_for: Callable[[Runtime[Any]], AnyScope] | None = None,
        programs_skip_middleware: bool = False,
    ) -> None:
        self._scope_for = scope_chooser(scope, scope_for)
        self._programs_skip_middleware = programs_skip_middleware

    @property
    def name(self) -> str:
        return "dsh_sched"

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        scope = blocking(self._scope_for(request.runtime))
        if ending := _ending_of_abandoned_turns(request, scope):
            scope.call(lambda scope: ending())
        return handler(self._with_tools(request, scope))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        scope = self._scope_for(request.runtime)
        if ending := _ending_of_abandoned_turns(request, scope):
            await on_loop(loop_of(scope), ending)
        return await handler(self._with_tools(request, scope))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], _Output]) -> _Output:
        stand_in = self._stand_in(request, blocking)
        if stand_in is None:
            return self._passed_on(request, handler(request))
        output = stand_in.passed_on(handler(request.override(tool=stand_in)))
        if stand_in.is_alone:
            blocking(stand_in.turn.given_scope).call(lambda scope: stand_in.leave())
        return output

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_Output]]
    ) -> _Output:
        stand_in = self._stand_in(request, lambda scope: scope)
        if stand_in is None:
            return self._passed_on(request, await handler(request))
        output = stand_in.passed_on(await handler(request.override(tool=stand_in)))
        if stand_in.is_alone:
            await stand_in.leave()
        return output

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: AgentState[Any], runtime: Runtime[Any]) -> dict[str, Any] | None:
        """Only here have all the turn's calls been answered, which must come before its contexts."""
        _, later = last_turn(state["messages"])
        if not all(isinstance(message, ToolMessage) for message in later):
            return None
        update: dict[str, Any] = {}
        contexts = [content for message in later for content in message.response_metadata.get(_CONTEXTS, ())]
        if contexts:
            update["messages"] = [HumanMessage(content) for content in contexts]
        if any(CONCLUDES_TURN in message.response_metadata for message in later):
            update["jump_to"] = "end"
        return update or None

    @hook_config(can_jump_to=["end"])
    async def abefore_model(self, state: AgentState[Any], runtime: Runtime[Any]) -> dict[str, Any] | None:
        return self.before_model(state, runtime)

    def _reviewed_tools(self, scope: Scope) -> set[str]:
        """The names that programs may not call. Raises if programs could get round other middleware."""
        if scope.mode == "native":
            return set()
        gates = Gates(Task(ensure_config()), self)
        if gates.unknown and not self._programs_skip_middleware:
            raise ValueError(
                f"the calls that a program makes would not pass {', '.join(gates.unknown)}. If that hides or refuses "
                "tools, say the same in the scope's policy. Then pass programs_skip_middleware=True to Middleware, or "
                'use mode="native"'
            )
        return gates.reviewed

    def _stand_in(self, request: ToolCallRequest, check: Callable[[AnyScope], AnyScope]) -> "_StandIn | None":
        """``None`` for a call that is not the scope's."""
        if request.tool is not None:
            return None
        task, runtime = Task(ensure_config()), get_runtime()

        def begin() -> _SentTurn:
            turn = _SentTurn(check(self._scope_for(runtime)), runtime, task, request)
            turn.reviewed = self._reviewed_tools(turn.scope)
            return turn

        turn = task.shared(self, begin)
        place = turn.follow(task.siblings())
        name = request.tool_call["name"]
        return _StandIn(name=name, turn=turn, task=task, place=place) if turn.is_ours(name) else None

    def _passed_on(self, request: ToolCallRequest, output: _Output) -> _Output:
        """LangChain answers an unknown name with a list of the tools that it knows, which may be none."""
        if request.tool is not None or not isinstance(output, ToolMessage) or output.status != "error":
            return output
        names = [tool["name"] for tool in offered_tools(inner(self._scope_for(get_runtime())), with_prompt=False)]
        return output.model_copy(update={"content": f"{output.text} There are also: {', '.join(names)}."})

    def _with_tools(self, request: ModelRequest[Any], given: AnyScope) -> ModelRequest[Any]:
        scope = inner(given)
        self._reviewed_tools(scope)
        for tool in request.tools:
            if isinstance(tool, BaseTool) and scope.get(tool.name) is not None:
                raise ValueError(
                    f"both the agent and the scope have a tool {tool.name!r}; take it out of the agent's tools"
                )
        request, offered = _with_fitting_format(request, scope)
        request = request.override(tools=[*request.tools, *function_tools(offered)])
        prompt, system = prompt_of(scope), request.system_message
        if prompt is None:
            return request
        if system is None:
            return request.override(system_message=SystemMessage(prompt))
        content = system.content
        longer = f"{content}\n\n{prompt}" if isinstance(content, str) else [*content, {"type": "text", "text": prompt}]
        return request.override(system_message=system.model_copy(update={"content": longer}))


def _ending_of_abandoned_turns(request: ModelRequest[Any], scope: AnyScope) -> Callable[[], Awaitable[None]] | None:
    """What to await if the model is about to answer a new message of the user's."""
    info, is_new = request.runtime.execution_info, request.messages and isinstance(request.messages[-1], HumanMessage)
    task = Task.of(ensure_config()) if scope.store is not None and is_new else None
    if info is None or task is None or not task.can_resume:
        return None
    conversation = f"langgraph/{info.thread_id}"
    return functools.partial(end_abandoned_turns, inner(scope), conversation, None, task.outermost_checkpoint_id)


def _with_fitting_format(request: ModelRequest[Any], scope: Scope) -> tuple[ModelRequest[Any], list[dict[str, Any]]]:
    """With a format for its output, OpenAI's client takes only strict tools. A format by a tool needs none."""
    wanted, openai = request.response_format, sys.modules.get("langchain_openai.chat_models.base")
    is_chat = openai is not None and isinstance(request.model, openai.BaseChatOpenAI)
    if is_chat and not request.model.use_responses_api and isinstance(wanted, (AutoStrategy, ProviderStrategy)):  # type: ignore[attr-defined]
        offered = offered_tools(scope, with_prompt=False, strict_for_openai=True)
        loose = [tool["name"] for tool in offered if not tool["strict"]]
        if not loose:
            return request, offered
        if isinstance(wanted, ProviderStrategy):
            raise ValueError(
                f"with a ProviderStrategy OpenAI takes only strict tools, which {', '.join(loose)} cannot be; "
                "give response_format the schema itself, or a ToolStrategy"
            )
        request = request.override(response_format=ToolStrategy(wanted.schema))
    return request, offered_tools(scope, with_prompt=False)


class _SentTurn(GraphTurn):
    """``ids`` has the batch's id for the call of each of the step's tasks."""

    def __init__(self, scope: AnyScope, runtime: Runtime[Any], task: Task, request: ToolCallRequest) -> None:
        super().__init__(scope, runtime, task, last_turn(request.state["messages"])[0], None)
        self.given_scope = scope
        self.state = request.state
        self.reviewed: set[str] = set()
        self.handoff = Handoff()
        siblings, theirs = task.siblings(), {tool.name for tool in request.runtime.tools}
        self.ids = distinct_ids([sibling.input[0] for sibling in siblings])
        self._unfollowed: set[int] = set()
        self._lock = threading.Lock()
        for place, sibling in enumerate(siblings):
            name = sibling.input[0]["name"]
            if name in theirs or not self.is_ours(name) or (sibling.has_output and sibling.future is None):
                self.mark(self.ids[place], State.GONE)
            else:
                self._unfollowed.add(place)
                self.mark(self.ids[place], State.COMING, self.read(place, sibling.input[0]))
        add_once(self.scope, _add_guard)

    def is_ours(self, name: str) -> bool:
        """A paused turn's call stays ours though this worker lacks its tool, so that its answer is not used up."""
        was_paused = self.note is not None and self.note.identity.was_paused
        return was_paused or self.scope.get(real_name(self.scope, name)) is not None

    def read(self, place: int, written: Mapping[str, Any]) -> ToolCall:
        return read_call(self.scope, self.ids[place], written["name"], written["args"])

    def follow(self, siblings: list[Sibling]) -> int:
        """Hear of each task's end, as middleware before ours may keep a call from coming. Gives this task's place.

        The tasks before this one have all been started, so one of those that has no future has ended.
        """
        own = next(place for place, sibling in enumerate(siblings) if sibling.is_this)
        with self._lock:
            for place in sorted(self._unfollowed):
                sibling = siblings[place]
                if sibling.future is not None:
                    when_done(sibling.future, functools.partial(self._note_end, place, sibling.future))
                elif place < own:
                    self.mark(self.ids[place], State.GONE if sibling.has_output else State.HELD)
                else:
                    continue
                self._unfollowed.remove(place)
        return own

    def _note_end(self, place: int, future: Any) -> None:
        has_answer = not future.cancelled() and isinstance(future.exception(), (type(None), ParentCommand))
        self.mark(self.ids[place], State.GONE if has_answer else State.HELD)


class _StandIn(BaseTool):
    description: str = ""
    args_schema: Any = {"type": "object", "properties": {}}  # noqa: RUF012
    turn: _SentTurn
    task: Task
    place: int

    @property
    def is_alone(self) -> bool:
        """LangGraph runs the only task of a step without a future, by which its end could be heard of."""
        return self.task.siblings()[self.place].future is None

    async def leave(self) -> None:
        await self.turn.leave(self.turn.ids[self.place], State.GONE)

    def passed_on(self, output: Any) -> _Output:
        outputs = self.turn.handoff.add(self.place, output if isinstance(output, list) else [output])
        return cast(_Output, outputs if isinstance(output, list) else outputs[0])

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return blocking(self.turn.given_scope).call(lambda scope: self.ainvoke(input, config))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        call = self.turn.read(self.place, input)
        async with reporting(self.turn.scope, ensure_config(config), [input], [call]) as messages:
            given = answer(self.turn, input, call.call_id, await self._result(call))
            messages.append(given.message)
        if given.contexts:
            given.message.response_metadata[_CONTEXTS] = [context.content for context in given.contexts]
        outputs: Sequence[Any] = given.commands if given.is_in_commands else [given.message, *given.commands]
        return outputs[0] if len(outputs) == 1 else outputs

    async def _result(self, call: ToolCall) -> ToolExecutionResult:
        turn, cause = self.turn, None
        pauses = turn.enter(self.task)
        try:
            result = await turn.run(call)
            if not isinstance(result, Waiting):
                return result
        except GraphInterrupt as error:
            cause = error
            turn.mark(call.call_id, State.HELD)
        except Exception as error:
            mask_for_retries(error, middleware_in(self.task.nodes()))
            raise
        await turn.rest()  # So that one interrupt lists all that the turn waits for.
        turn.pause(pauses, cause)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("this tool runs only as part of its turn, through invoke or ainvoke")


def _add_guard(scope: Scope) -> None:
    def keep_from_programs(execution: ToolExecution) -> str | None:
        turn = turn_in(scope)
        if execution.schema is not None and isinstance(turn, _SentTurn) and wire_name(execution.name) in turn.reviewed:
            return f"tool {execution.name!r} has a reviewer, whom a program cannot ask; call it directly"
        return None

    scope.guard(keep_from_programs)
