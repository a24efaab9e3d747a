"""The node that runs a turn's calls in a LangGraph graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import ensure_config, set_config_context, var_child_runnable_config
from langgraph.errors import GraphInterrupt
from langgraph.runtime import Runtime, get_runtime

from ... import ToolCall, ToolExecutionResult
from .._conversation import digest
from .._frameworks import AnyScope, on_loop, scope_chooser
from .._gathering import Waiting
from .._sending import read_call
from ._callbacks import reporting
from ._commands import Handoff
from ._graph_turn import GraphTurn, blocking
from ._messages import Answer, answer, distinct_ids, last_turn, messages_of, unanswered
from ._pauses import current_pauses
from ._pregel import Task
from ._retries import Attempts


class _NodeTurn(GraphTurn):
    written: Sequence[Mapping[str, Any]]
    retried_task: Task | None

    async def run_plain_batch(self, calls: Sequence[ToolCall]) -> Sequence[ToolExecutionResult]:
        info = self.runtime.execution_info
        if self.retried_task is None or info is None:
            return await super().run_plain_batch(calls)
        attempts = self.retried_task.shared((info.task_id, self.scope.path, digest(self.written)), Attempts)
        self.kept = attempts.kept
        return await attempts.run(self.scope, calls, info.node_attempt)

    def run_id(self, turn_id: str, number: int) -> str:
        return turn_id


class ToolNode(Runnable[Any, Any]):
    """Runs the calls of the model's last message as one batch, and answers each with a ``ToolMessage``.

    ``scope_for`` takes LangGraph's ``Runtime``, and gives the scope for that turn. If the graph is cancelled, the
    node ends once its calls have drained.
    """

    def __init__(
        self,
        scope: AnyScope | None = None,
        *,
        scope_for: Callable[[Runtime[Any]], AnyScope] | None = None,
        name: str = "tools",
        messages_key: str = "messages",
    ) -> None:
        self.name = name
        self._scope_for = scope_chooser(scope, scope_for)
        self._messages_key = messages_key

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        config = ensure_config(config)
        runtime = _runtime_of(config)
        scope = blocking(self._scope_for(runtime))
        turn = self._begin(scope, runtime, input, config)
        return scope.call(lambda scope: self._run(turn, config))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        config = ensure_config(config)
        runtime = _runtime_of(config)
        turn = self._begin(self._scope_for(runtime), runtime, input, config)
        return await on_loop(turn.loop, lambda: self._run(turn, config))

    def _begin(self, scope: AnyScope, runtime: Runtime[Any], given: Any, config: RunnableConfig) -> _NodeTurn:
        message, written = None, given
        if not _is_calls(given):
            message, later = last_turn(messages_of(given, self._messages_key))
            if message is None:
                raise ValueError("the state has no AIMessage, so there are no tool calls to run")
            # A call whose arguments LangChain could not parse is sent back to the model too, and so needs an answer.
            written = unanswered([*message.tool_calls, *message.invalid_tool_calls], later)
        path = config.get("metadata", {}).get("langgraph_path", ())
        task = Task.of(config)
        with set_config_context(config) as context:
            turn = context.run(_NodeTurn, scope, runtime, task, message, path)
        turn.retried_task = task if task is not None and task.may_be_retried else None
        turn.state, turn.messages_key, turn.written = None if message is None else given, self._messages_key, written
        return turn

    async def _run(self, turn: _NodeTurn, config: RunnableConfig) -> Any:
        written, ids = turn.written, distinct_ids(turn.written)
        calls = [
            read_call(turn.scope, id, call["name"] or "", call["args"]) for id, call in zip(ids, written, strict=True)
        ]
        async with reporting(turn.scope, config, written, calls) as messages:
            results = await _results(turn, calls, config)
            answers = [answer(turn, *each) for each in zip(written, ids, results, strict=True)]
            messages += [each.message for each in answers]
        return self._update(answers, as_list=isinstance(turn.state, list))

    def _update(self, answers: list[Answer], *, as_list: bool) -> Any:
        def adding(messages: list[Any]) -> Any:
            return messages if as_list else {self._messages_key: messages}

        contexts = [context for each in answers for context in each.contexts]
        if not any(each.commands for each in answers):
            return adding([*(each.message for each in answers), *contexts])
        handoff, updates = Handoff(), []
        for place, each in enumerate(answers):
            own = handoff.add(place, each.commands)
            updates += own if each.is_in_commands else [adding([each.message]), *own]
        return [*updates, adding(contexts)] if contexts else updates


async def _results(turn: _NodeTurn, calls: Sequence[ToolCall], config: RunnableConfig) -> list[ToolExecutionResult]:
    """Raises the turn's pause, or else the first exception that a call has left."""
    tokens = var_child_runnable_config.set(config), current_pauses.set(None)
    pauses = turn.enter(turn.task)
    try:
        answers = await turn.run_whole(calls)
    except GraphInterrupt as error:
        turn.pause(pauses, error)
    finally:
        var_child_runnable_config.reset(tokens[0])
        current_pauses.reset(tokens[1])
    results = [each for each in answers if not isinstance(each, (Waiting, BaseException))]
    if len(results) < len(answers):
        errors = [each for each in answers if isinstance(each, BaseException)]
        interrupts = [error for error in errors if isinstance(error, GraphInterrupt)]
        if len(interrupts) < len(errors):
            raise next(error for error in errors if error not in interrupts)
        turn.pause(pauses, next(iter(interrupts), None))
    return results


def _runtime_of(config: RunnableConfig) -> Runtime[Any]:
    with set_config_context(config) as context:
        return context.run(get_runtime) or Runtime()  # Outside a graph there is none.


def _is_calls(state: Any) -> bool:
    """What a ``Send`` to the node may carry."""
    return (
        isinstance(state, list) and bool(state) and isinstance(state[-1], dict) and state[-1].get("type") == "tool_call"
    )
