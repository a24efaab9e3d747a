"""What a turn must know of LangGraph's step, which LangGraph tells no node. Only this module reads its private parts.

- A checkpoint is saved in the background while the next step runs. A call may start only once it is on the disk, or
  after a crash the model would be asked again, and its new calls would repeat the effects.
- A step's writes are stored by task, and those of a task that it does not have are ignored. So a turn can leave a mark
  there, which lasts as long as the checkpoint.
- ``create_agent`` gives each call a task, and a middleware sees only those that reach it. The runner knows of all.
- A bare resume value is stored, and given out again when the graph is next invoked with ``None``. The graph's input
  says whether it was given now.
"""

import asyncio
import concurrent.futures
import dataclasses
import functools
import inspect
import itertools
import threading
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command, Interrupt

from .._frameworks import in_thread, on_loop, wait_despite_cancellation

_T = TypeVar("_T")
_CALL, _SCRATCHPAD, _SEND, _RESUME_MAP = "__pregel_call", "__pregel_scratchpad", "__pregel_send", "__pregel_resume_map"
_INTERRUPT, _RESUME = "__interrupt__", "__resume__"
_MARK = "dsh_sched_turn"
_CONTROL_WRITES = (_INTERRUPT, _RESUME, "__error__", "__error_source_node__")


@dataclasses.dataclass(frozen=True)
class Sibling:
    """A task of the step. ``future`` is ``None`` if it has ended, is the only one, or has not been started yet."""

    input: Any
    future: "asyncio.Future[Any] | concurrent.futures.Future[Any] | None"
    has_output: bool
    is_this: bool


def _starter_of(config: Mapping[str, Any]) -> Any:
    """The runner's function for starting tasks, which holds all that this module needs. A node's timeout wraps it."""
    call = config.get("configurable", {}).get(_CALL)
    while inspect.isfunction(call):
        call = inspect.getclosurevars(call).nonlocals["call"]
    return call


class Task:
    """The task of a graph that runs with ``config``."""

    def __init__(self, config: RunnableConfig) -> None:
        self._settings = config["configurable"]
        starter = _starter_of(config)
        self._task, self._futures = starter.args[0](), starter.keywords["futures"]()
        self._loops: list[Any] = []  # Those of the graph and of the graphs above it.
        while starter is not None:
            self._loops.append(starter.keywords["schedule_task"].__self__)
            starter = _starter_of(self._loops[-1].config) if self._loops[-1].is_nested else None

    @classmethod
    def of(cls, config: RunnableConfig) -> "Task | None":
        """``None`` outside a graph."""
        return cls(config) if _SCRATCHPAD in config.get("configurable", {}) else None

    # Checkpoints.

    @property
    def can_resume(self) -> bool:
        return any(loop.checkpointer is not None for loop in self._loops)

    @property
    def may_be_retried(self) -> bool:
        return bool(self._task.retry_policy)

    @property
    def saves_each_step(self) -> bool:
        return all(loop.checkpointer is not None and loop.durability != "exit" for loop in self._saving_loops())

    @property
    def outermost_checkpoint_id(self) -> str:
        return str(self._saving_loops()[-1].checkpoint["id"])

    @property
    def serializer(self) -> SerializerProtocol:
        return self._saving_loops()[-1].checkpointer.serde if self.can_resume else JsonPlusSerializer()

    async def wait_for_checkpoints(self) -> None:
        """Raises what the checkpointer has raised. This may be awaited on any loop."""
        for loop in self._loops:
            saving = getattr(loop, "_put_checkpoint_fut", None)  # A graph that was resumed has none to save yet.
            if saving is not None:
                await _outcome_of(saving)

    def mark_of(self, name: str) -> Any:
        """What an earlier invocation has left in this step under that name, or ``None``."""
        writes = list(self._loops[0].checkpoint_pending_writes)
        return next((value for task_id, channel, value in writes if (task_id, channel) == (_id_of(name), _MARK)), None)

    async def leave_mark(self, name: str, value: str) -> None:
        """This goes round the graph's executor, whose places may all be taken. It may be awaited on any loop."""
        loop = self._loops[0]
        place = {
            "checkpoint_ns": loop.config["configurable"].get("checkpoint_ns", ""),
            "checkpoint_id": loop.checkpoint["id"],
        }
        config = {**loop.checkpoint_config, "configurable": loop.checkpoint_config["configurable"] | place}
        write = functools.partial(loop.checkpointer_put_writes, config, [(_MARK, value)], _id_of(name))
        graph_loop = getattr(loop.submit.__self__, "loop", None)
        writing = asyncio.create_task(in_thread(write) if graph_loop is None else on_loop(graph_loop, write))
        try:
            await asyncio.shield(writing)  # A checkpointer that is cancelled may leave its transaction open.
        finally:
            await wait_despite_cancellation(writing)

    def _saving_loops(self) -> list[Any]:
        """This graph's loop, and those above it as far as the last that has a checkpointer."""
        last = max(index for index, loop in enumerate(self._loops) if loop.checkpointer is not None)
        return self._loops[: last + 1]

    # The step's tasks.

    def shared(self, key: object, make: Callable[[], _T]) -> _T:
        """One value for all tasks of this attempt at the step, which goes when that does."""
        lock, values = vars(self._futures).setdefault("dsh_sched", (threading.Lock(), {}))
        with lock:
            if key not in values:
                values[key] = make()
            value: _T = values[key]
            return value

    def siblings(self) -> list[Sibling]:
        """The tasks of this node in the step, in the order in which they are started."""
        futures = {task.id: future for future, task in self._futures.copy().items() if task is not None}
        return [
            Sibling(
                task.input,
                futures.get(task.id),
                any(channel not in _CONTROL_WRITES for channel, _ in tuple(task.writes)),
                task is self._task,
            )
            for task in list(self._loops[0].tasks.values())
            if task.name == self._task.name
        ]

    def nodes(self) -> Iterator[Any]:
        return (node.bound for node in self._loops[0].nodes.values())

    # Interrupts.

    def shown(self, *, of_step: bool) -> list[Interrupt]:
        """The interrupts with which this task, or any of its step, paused when it was last tried."""
        return self._stored(_INTERRUPT, of_step)

    def stored_values(self, *, of_step: bool) -> list[Any]:
        """The resume values that were stored with those pauses."""
        return self._stored(_RESUME, of_step)

    def _stored(self, wanted: str, of_step: bool) -> list[Any]:
        loop = self._loops[0]
        return [
            item
            for task_id, channel, value in list(loop.checkpoint_pending_writes)
            if channel == wanted and (task_id == self._task.id or (of_step and task_id in loop.tasks))
            for item in (value if isinstance(value, (list, tuple)) else [value])
        ]

    @property
    def replies_by_id(self) -> Mapping[str, Any]:
        return self._settings.get(_RESUME_MAP) or {}

    @property
    def bare_reply(self) -> Any:
        """What this invocation was resumed with, unless that is by interrupt ids."""
        given = self._loops[-1].input
        return given.resume if isinstance(given, Command) and _RESUME_MAP not in self._settings else None

    def store_values(self, values: Sequence[Any]) -> None:
        """Add to the resume values that LangGraph stores with this task's pause."""
        stored = self._settings[_SCRATCHPAD].resume
        stored += values
        self._settings[_SEND]([(_RESUME, stored)])

    def counting_alone(
        self,
        config: RunnableConfig,
        name: str,
        replies: list[Any],
        new_reply: Callable[..., Any],
        by_id: dict[str, Any],
    ) -> RunnableConfig:
        """A config under which ``interrupt()`` and subgraphs count from the start, and see only these replies."""
        scratchpad = dataclasses.replace(
            self._settings[_SCRATCHPAD],
            resume=replies,
            get_null_resume=new_reply,
            interrupt_counter=itertools.count().__next__,
            subgraph_counter=itertools.count(zlib.crc32(name.encode(errors="replace")) * 1000).__next__,
        )
        send = functools.partial(_send_without_replies, self._settings[_SEND])
        return {
            **config,
            "configurable": {**config["configurable"], _SCRATCHPAD: scratchpad, _SEND: send, _RESUME_MAP: by_id},
        }


def _id_of(name: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, ascii(name)))


def counted_id(namespace: str, replies: int) -> str:
    """The id that ``interrupt()`` gives a task's question, after so many replies."""
    return Interrupt.from_ns(None, f"{namespace}|{replies}" if replies else namespace).id


def _send_without_replies(send: Callable[[Any], None], writes: Sequence[tuple[str, Any]]) -> None:
    send([write for write in writes if write[0] != _RESUME])


async def _outcome_of(future: "asyncio.Future[Any] | concurrent.futures.Future[Any]") -> None:
    """Wait for another loop's or thread's future, without cancelling it when the wait is cancelled."""
    if not future.done():
        here, ended = asyncio.get_running_loop(), asyncio.Event()
        when_done(future, lambda: here.call_soon_threadsafe(ended.set))
        await ended.wait()
    future.result()


def when_done(future: "asyncio.Future[Any] | concurrent.futures.Future[Any]", callback: Callable[[], object]) -> None:
    if isinstance(future, asyncio.Future):
        future.get_loop().call_soon_threadsafe(future.add_done_callback, lambda _: callback())
    else:
        future.add_done_callback(lambda _: callback())
