"""What a turn must know of LangGraph's step, which LangGraph tells no node. Only this module reads its private parts.

- A checkpoint is saved in the background while the next step runs. A call may start only once it is on the disk, or
  after a crash the model would be asked again, and its new calls would repeat the effects.
- ``create_agent`` gives each call a task, and a middleware sees only those that reach it. The runner knows of all.
- A bare resume value is stored, and given out again when the graph is next invoked with ``None``. The graph's input
  says whether it was given now.
"""

import asyncio
import concurrent.futures
import dataclasses
import functools
import itertools
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Command, Interrupt

_T = TypeVar("_T")
_CALL, _SCRATCHPAD, _SEND, _RESUME_MAP = "__pregel_call", "__pregel_scratchpad", "__pregel_send", "__pregel_resume_map"
_INTERRUPT, _RESUME = "__interrupt__", "__resume__"
_CONTROL_WRITES = (_INTERRUPT, _RESUME, "__error__", "__error_source_node__")


@dataclasses.dataclass(frozen=True)
class Sibling:
    """A task of the step. ``future`` is ``None`` if it has ended, is the only one, or has not been started yet."""

    input: Any
    future: "asyncio.Future[Any] | concurrent.futures.Future[Any] | None"
    has_output: bool
    is_this: bool


def _loop_of(config: Mapping[str, Any]) -> Any:
    call = config.get("configurable", {}).get(_CALL)
    return None if call is None else call.keywords["schedule_task"].__self__


class Task:
    """The task of a graph that runs with ``config``."""

    def __init__(self, config: RunnableConfig) -> None:
        self._settings = config["configurable"]
        self._loops = [_loop_of(config)]  # Those of the graph and of the graphs above it.
        while (above := _loop_of(self._loops[-1].config)) is not None and self._loops[-1].is_nested:
            self._loops.append(above)
        self._task = self._settings[_CALL].args[0]()
        self._futures = self._settings[_CALL].keywords["futures"]()

    @classmethod
    def of(cls, config: RunnableConfig) -> "Task | None":
        """``None`` outside a graph."""
        return cls(config) if _SCRATCHPAD in config.get("configurable", {}) else None

    # Checkpoints.

    @property
    def can_resume(self) -> bool:
        return any(loop.checkpointer is not None for loop in self._loops)

    @property
    def saves_each_step(self) -> bool:
        return all(loop.checkpointer is not None and loop.durability != "exit" for loop in self._saving_loops())

    @property
    def outermost_checkpoint_id(self) -> str:
        return str(self._saving_loops()[-1].checkpoint["id"])

    @property
    def serializer(self) -> SerializerProtocol:
        serializer: SerializerProtocol = self._saving_loops()[-1].checkpointer.serde
        return serializer

    async def wait_for_checkpoints(self) -> None:
        """Raises what the checkpointer has raised. This may be awaited on any loop."""
        for loop in self._loops:
            saving = getattr(loop, "_put_checkpoint_fut", None)  # A graph that was resumed has none to save yet.
            if saving is not None:
                await _outcome_of(saving)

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
        return [
            interrupt
            for task_id, channel, value in list(self._loops[0].checkpoint_pending_writes)
            if channel == _INTERRUPT and (of_step or task_id == self._task.id)
            for interrupt in (value if isinstance(value, Sequence) else [value])
        ]

    @property
    def replies_by_id(self) -> Mapping[str, Any]:
        return self._settings.get(_RESUME_MAP) or {}

    @property
    def bare_reply(self) -> Any:
        """What this invocation was resumed with, unless that is by interrupt ids."""
        given = self._loops[-1].input
        return given.resume if isinstance(given, Command) and _RESUME_MAP not in self._settings else None

    @property
    def resume_values(self) -> list[Any]:
        """The list that LangGraph stores with the task's pause."""
        values: list[Any] = self._settings[_SCRATCHPAD].resume
        return values

    def store_resume_values(self) -> None:
        self._settings[_SEND]([(_RESUME, self.resume_values)])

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
