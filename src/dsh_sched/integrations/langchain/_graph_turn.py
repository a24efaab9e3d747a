"""A turn in a LangGraph node: its identity, its stream, and its pauses.

The turn's id comes from the checkpoint, so it is the same when a step is resumed or retried. ``update_state`` makes a
new checkpoint, and so does going on from one by its id. A turn that is open is then found by its model's message. Once
it has ended, a replay in any other checkpoint is a new turn.

A run is found only under the agent's name that it began with, and after a crash no interrupt says that it has begun. So
before its first call a turn marks the step with its agent, and under any other it is refused.
"""

import contextvars
import dataclasses
import hashlib
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NoReturn

from langchain_core.messages import AIMessage
from langchain_core.runnables.config import ensure_config, var_child_runnable_config
from langchain_core.tools import ToolException
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.runtime import Runtime
from langgraph.types import Interrupt

from ... import Activity, Pending, Reject, Scope, ToolExecution, ToolExecutionResult, ToolExecutionToken
from ..._core.stores.holding import holding
from ...aio import BlockingScope
from ...store import RunStore
from .._conversation import Identity, TurnNote, digest, lost_turn
from .._frameworks import AnyScope, add_once, in_thread, read_answers
from .._gathering import Arrival
from .._sending import Showing
from .._turn import Turn, turn_in
from ._pauses import Replies, ToolPauses, current_pauses, interrupt_id
from ._pregel import Task

_CANNOT_PAUSE = (
    "a tool called interrupt(), but this turn cannot pause: resuming it would run its other calls again. Open the "
    'runtime with a store, such as store="runs.db", and run the graph with a checkpointer and a thread_id'
)
_NO_CHECKPOINTER = "nobody could be asked, as a graph with no checkpointer cannot pause"
_NOT_SAVED = (
    'this graph does not save each step, as with durability="exit" or a subgraph with checkpointer=False. After a '
    "crash or a pause its model would be asked again and its calls repeated, so none was started. Let it save each "
    "step, or give it a runtime without a store"
)


def blocking(scope: AnyScope) -> BlockingScope:
    if not isinstance(scope, BlockingScope):
        raise TypeError(
            "this scope must be awaited, so run the graph with ainvoke or astream; for invoke and stream, "
            "pass a scope from dsh_sched.aio.open_blocking_runtime"
        )
    return scope


class GraphTurn(Turn):
    """``path`` tells apart the tasks of one step where each has a turn of its own, and is ``None`` if they share one.

    ``kept`` holds what LangChain's tools returned and JSON cannot hold.
    """

    commits_in_order_when_durable = True

    def __init__(
        self, scope: AnyScope, runtime: Runtime[Any], task: Task | None, message: AIMessage | None, path: object
    ) -> None:
        self.runtime = runtime
        may_run_again = task is not None and (task.can_resume or task.may_be_retried)
        self.task = task if may_run_again and scope.store is not None else None
        self.state: Any = None
        self.messages_key = "messages"
        self.kept: dict[str, Any] = {}
        self.provider = None if message is None else message.response_metadata.get("model_provider")
        self.showing = Showing(is_openai=self.provider == "openai")
        self._node_context = contextvars.copy_context()
        self._shown_ids: set[str] = set()  # Of the pending items that this attempt has put in an interrupt.
        self._reply: object = None
        self._is_reply_ours = False
        super().__init__(scope, None if self.task is None else self._identify(self.task, message, path))
        add_once(self.scope, _add_listeners)

    def _identify(self, task: Task, message: AIMessage | None, path: object) -> Identity:
        info = self.runtime.execution_info
        assert info is not None
        if task.can_resume and not task.saves_each_step:
            raise ValueError(_NOT_SAVED)
        node = info.checkpoint_ns.rpartition(":")[0]
        namespace = hashlib.sha256((node if path is None else info.checkpoint_ns).encode()).hexdigest()[:12]
        turn_id = f"langgraph/{info.thread_id}/{info.checkpoint_id}/{namespace}"
        keys = [turn_id]
        if message is not None and message.id is not None:
            keys.append(digest([info.thread_id, node, path, message.id]))

        self._interrupt_id = interrupt_id(turn_id)
        self._replies = Replies(task, of_step=path is None)
        shown = task.shown(of_step=path is None)
        ours = [interrupt.id for interrupt in shown if _lists_pending_items(interrupt.value)]
        named = [task.replies_by_id[id] for id in (self._interrupt_id, *ours) if id in task.replies_by_id]
        self._reply = named[0] if named else task.bare_reply if ours or not shown else None
        self._is_reply_ours = bool(named or ours)
        return Identity(
            turn_id=turn_id,
            conversation=f"langgraph/{info.thread_id}" if task.can_resume else None,
            keys=keys,
            sought=keys,
            epoch=task.outermost_checkpoint_id if task.can_resume else None,
            was_paused=bool(ours or self._replies.asked),
        )

    async def find(self, note: TurnNote) -> None:
        assert self.task is not None and self.scope.store is not None
        store, key = self.scope.store, note.identity.keys[-1]
        await self.task.wait_for_checkpoints()
        if self.task.can_resume and not note.identity.was_paused:
            await self._mark_step(self.task, note.identity.turn_id)
        await note.find()
        old = None if note.was_noted else await in_thread(lambda: _note_of_version_0_1(store, key))
        if old is not None and old["endedIn"] in (None, note.entry.turn_id):
            note.entry.turn_id, note.entry.runs = old["runId"], [self.run_id(old["runId"], 1)]
            if await self._has_run(note.entry.runs[0]):
                await note.save()
                await in_thread(lambda: _note_of_version_0_1(store, key, remove=True))
            note.was_noted = True

    async def _mark_step(self, task: Task, turn_id: str) -> None:
        agent, earlier = digest(self.scope.path), task.mark_of(turn_id)
        if earlier is None:
            await task.leave_mark(turn_id, agent)
        elif earlier != agent:
            raise lost_turn(turn_id)

    async def _has_run(self, run_id: str) -> bool:
        return any(run.run_id == run_id for run in await self.scope.runs())

    def on_progress(self, activity: Activity) -> None:
        self._node_context.copy().run(self.runtime.stream_writer, activity.to_json())

    def answers_by_id(self, pending: Sequence[Pending]) -> dict[str, Any]:
        if self._reply is not None and self._is_reply_ours:
            return read_answers(self._reply)
        # A fork has lost its interrupts, and the reply may as well be meant for an earlier step.
        given = read_answers(self._reply) if isinstance(self._reply, dict) else {}
        return {item.id: given[item.id] for item in pending if item.id in given}

    def answers_instead_of_waiting(self, arrival: Arrival, pending: Sequence[Pending]) -> dict[str, Any]:
        """A turn that is durable only for the sake of its node's retries cannot pause."""
        unanswerable = () if self.task is not None and self.task.can_resume else pending
        return {item.id: "fail" if item.kind == "unknown" else Reject(_NO_CHECKPOINTER) for item in unanswerable}

    def enter(self, task: Task | None) -> ToolPauses | None:
        """Call this in a task's own context, before it runs its calls."""
        pauses = None
        if self.note is not None and task is not None and task.can_resume:
            pauses = ToolPauses(task, ensure_config()["configurable"]["checkpoint_ns"], self._replies)
        current_pauses.set(pauses)
        return pauses

    def pause(self, pauses: ToolPauses | None, cause: GraphInterrupt | None) -> NoReturn:
        """Raise the questions of a task's tools, and one interrupt for the pending items that none has shown yet.

        A task that has no interrupt of its own adds nothing to the pause, and runs again on resuming.
        """
        questions = [] if pauses is None else pauses.take_questions()
        if cause is not None and pauses is None:
            raise RuntimeError(_CANNOT_PAUSE) from cause
        if cause is not None and not questions:
            raise RuntimeError("policy cannot call interrupt(); return Ask(...) from tools/pre-execute") from cause
        items = [item for item in self.pending if item.id not in self._shown_ids]
        self._shown_ids.update(item.id for item in items)
        if items:
            questions.append(Interrupt([item.to_json() for item in items], self._interrupt_id))
        raise GraphInterrupt(tuple(questions))


def _lists_pending_items(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, dict) and {"id", "kind", "call_id", "arguments"} <= item.keys() for item in value)


def _note_of_version_0_1(store: RunStore, key: str, *, remove: bool = False) -> Any:
    """That version kept a note for each paused turn, which is moved to its conversation's when the turn goes on."""
    with holding(store, json.dumps(["langgraph-pauses"]), key, create=False) as hold:
        if hold is None:
            return None
        return hold.delete() if remove else json.loads(hold.entries[-1]) if hold.entries else None


@dataclasses.dataclass(frozen=True)
class _Asker:
    """A call that the run records, and that so counts alone. ``prefix`` begins the names of those beneath it."""

    pauses: ToolPauses
    name: str
    token: ToolExecutionToken
    prefix: str
    is_resumable: bool


_asker: contextvars.ContextVar[_Asker | None] = contextvars.ContextVar("dsh_sched_asker", default=None)


def _add_listeners(scope: Scope) -> None:
    async def count_alone(
        execution: ToolExecution, run: Callable[[], Awaitable[ToolExecutionResult]]
    ) -> ToolExecutionResult:
        """The calls of a composite tool that is not resumable run again with it, and count with it."""
        pauses, above = current_pauses.get(), None if execution.parent is None else _asker.get()
        is_recorded = above is None or (above.token is execution.parent and (above.is_resumable or execution.schema))
        if pauses is not None and is_recorded and isinstance(turn_in(scope), GraphTurn):
            definition, prefix = execution.scope.get(execution.name), "" if above is None else above.prefix
            is_resumable, name = definition is not None and definition.resumable, prefix + execution.call_id
            _asker.set(_Asker(pauses, name, execution.token, f"{name}/" if is_resumable else prefix, is_resumable))
            var_child_runnable_config.set(pauses.config_for(name, ensure_config()))
        return await run()

    def on_error(execution: ToolExecution, error: BaseException) -> str | None:
        asker = _asker.get()
        if asker is not None and asker.token is execution.token and isinstance(error, GraphInterrupt):
            asker.pauses.note(asker.name, error)
        return str(error) if isinstance(error, ToolException) else None

    scope.propagate(GraphBubbleUp)
    scope.on("tools/error", on_error)
    if scope.store is not None:
        scope.on("tools/execute", count_alone)
