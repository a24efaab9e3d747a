"""Giving each tool that calls ``interrupt()`` its own replies.

LangGraph keeps one list of resume values for a node. It matches them to ``interrupt()`` calls by counting, and tells
a node's subgraphs apart by counting too. That holds only if the whole node runs again on resuming. A durable run
skips the calls that have ended, so the second tool to ask would get the first one's reply, or its subgraph.

So each call counts alone, and each of its questions has an interrupt id of its own. A reply goes to the question whose
id it names, or, if it is bare, to the one question that was shown. When a call asks, a *mark* goes into the node's
list, with the call's id, its replies so far and the ids of its questions. LangGraph stores that list with the pause.
"""

import contextvars
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from .._conversation import digest
from ._pregel import Task

_MARK = "dsh-sched/asker"

current_pauses: contextvars.ContextVar["ToolPauses | None"] = contextvars.ContextVar("dsh_sched_pauses", default=None)


def interrupt_id(*parts: object) -> str:
    """LangGraph takes a resume value for one by ids only if its keys have this form."""
    return digest(parts)[:32]


def has_marks(task: Task) -> bool:
    return any(map(_is_mark, task.resume_values))


def _is_mark(value: object) -> bool:
    return isinstance(value, dict) and bool(value.get(_MARK))


class ToolPauses:
    """For one attempt at one task. ``namespace`` is the task's."""

    def __init__(self, task: Task, namespace: str) -> None:
        self._task = task
        self._namespace = namespace
        self._raised: dict[str, GraphInterrupt] = {}
        marks = [value for value in task.resume_values if _is_mark(value)]
        self._replies = {mark[_MARK]: list(mark["replies"]) for mark in marks}
        shown = [interrupt.id for interrupt in task.shown(of_step=False)]
        self._given = dict(task.replies_by_id)
        if task.bare_reply is not None:
            self._given |= dict.fromkeys(shown, task.bare_reply)
        # A mark of version 0.1 has no ids. The last one's call had then asked the one question that was shown.
        self._asked = {mark[_MARK]: mark.get("ids", shown if mark is marks[-1] else []) for mark in marks}
        self._count_asked = {call_id: len(replies) for call_id, replies in self._replies.items()}

    def config_for(self, call_id: str, config: RunnableConfig) -> RunnableConfig:
        replies = self._replies.setdefault(call_id, [])
        asked = self._asked.get(call_id, [])
        new = [self._given[id] for id in asked if id in self._given]
        if len(asked) != 1 or len(replies) != self._count_asked[call_id]:  # Several are a subgraph's, and go by id.
            new = []

        def new_reply(consume: bool = False) -> Any:
            return (new.pop() if consume else new[0]) if new else None

        by_id = self._given if len(asked) != 1 else {}
        return self._task.counting_alone(config, call_id, replies, new_reply, by_id)

    def note(self, call_id: str, error: GraphInterrupt) -> None:
        self._raised[call_id] = error

    def take_questions(self) -> list[Interrupt]:
        """What the calls have asked since this was last called. It leaves their marks."""
        questions: list[Interrupt] = []
        raised, self._raised = self._raised, {}
        for call_id, error in raised.items():
            own = list(error.args[0])
            if len(own) == 1:  # The id that LangGraph has given it is the same for the first question of each call.
                own_id = interrupt_id(self._namespace, call_id, len(self._replies[call_id]), own[0].id)
                own = [Interrupt(own[0].value, own_id, response_schema=own[0].response_schema)]
            mark = {_MARK: call_id, "replies": self._replies[call_id], "ids": [question.id for question in own]}
            self._task.resume_values.append(mark)
            questions += own
        if questions:
            self._task.store_resume_values()
        return questions
