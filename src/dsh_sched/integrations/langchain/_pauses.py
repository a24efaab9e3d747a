"""Giving each tool that calls ``interrupt()`` its own replies.

LangGraph keeps one list of resume values for a node. It matches them to ``interrupt()`` calls by counting, and tells
a node's subgraphs apart by counting too. That holds only if the whole node runs again on resuming. A durable run
skips the calls that have ended, so the second tool to ask would get the first one's reply, or its subgraph.

So each call counts alone, and each of its questions has an interrupt id of its own. A reply goes to the question whose
id it names, or, if it is bare, to the one question that was shown. A subgraph's questions have such ids already, and it
keeps its own replies. When a call asks, a *mark* goes into the node's list, which LangGraph stores with the
pause.
"""

import contextvars
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from .._conversation import digest
from ._pregel import Task, counted_id

_MARK = "dsh-sched/asker"

current_pauses: contextvars.ContextVar["ToolPauses | None"] = contextvars.ContextVar("dsh_sched_pauses", default=None)


def interrupt_id(*parts: object) -> str:
    """LangGraph takes a resume value for one by ids only if its keys have this form."""
    return digest(parts)[:32]


class Replies:
    """What the calls of a turn have asked and been told, by call id. It is read before any task of the step ends."""

    def __init__(self, task: Task, *, of_step: bool) -> None:
        shown = [interrupt.id for interrupt in task.shown(of_step=of_step)]
        marks = [each for each in task.stored_values(of_step=of_step) if isinstance(each, dict) and each.get(_MARK)]
        # A mark of version 0.1 has no ids. The last one's call had then asked the one question that was shown.
        old = [mark for mark in marks if "ids" not in mark]
        marks = [{**mark, "ids": shown if mark is old[-1] else []} for mark in old] + [m for m in marks if "ids" in m]
        self.earlier = {mark[_MARK]: list(mark["replies"]) for mark in marks}
        self.asked = {mark[_MARK]: mark["ids"] for mark in marks}
        self.given = dict(task.replies_by_id) if task.bare_reply is None else dict.fromkeys(shown, task.bare_reply)


class ToolPauses:
    """For one attempt at one task. ``namespace`` is the task's."""

    def __init__(self, task: Task, namespace: str, replies: Replies) -> None:
        self._task = task
        self._namespace = namespace
        self._before = replies
        self._replies: dict[str, list[Any]] = {}
        self._raised: dict[str, GraphInterrupt] = {}

    def config_for(self, call_id: str, config: RunnableConfig) -> RunnableConfig:
        given, asked = self._before.given, self._before.asked.get(call_id, [])
        replies = self._replies[call_id] = list(self._before.earlier.get(call_id, ()))
        new = [given[id] for id in asked if id in given]

        def new_reply(consume: bool = False) -> Any:
            return (new.pop() if consume else new[0]) if new else None

        return self._task.counting_alone(config, call_id, replies, new_reply, given)

    def note(self, call_id: str, error: GraphInterrupt) -> None:
        self._raised[call_id] = error

    def take_questions(self) -> list[Interrupt]:
        """What the calls have asked since this was last called. It leaves their marks."""
        questions: list[Interrupt] = []
        raised, self._raised = self._raised, {}
        for call_id, error in raised.items():
            own, ids, count = list(error.args[0]), [], len(self._replies[call_id])
            if [question.id for question in own] == [counted_id(self._namespace, count)]:  # Else a subgraph has asked.
                ids = [interrupt_id(self._namespace, call_id, count)]
                own = [Interrupt(own[0].value, ids[0], response_schema=own[0].response_schema)]
            self._task.store_values([{_MARK: call_id, "replies": self._replies[call_id], "ids": ids}])
            questions += own
        return questions
