"""Carrying a LangChain tool's commands and artifact from its body to the node.

They ride as a context with no content. So they are recorded with the result, a program passes them on in order, and a
`Block` drops them. A durable turn stores them with the serializer of the graph's checkpointer, and says so under
``by``.
"""

import base64
import os
from collections.abc import Sequence
from typing import Any

import attrs
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command

from ... import UserMessage
from ._graph_turn import GraphTurn

_SOURCE = "dsh-sched/langchain"


@attrs.frozen
class Returned:
    call_id: str
    commands: Sequence[Command[Any]] = ()
    artifact: Any = None


def as_context(turn: GraphTurn, returned: Returned) -> UserMessage:
    key = os.urandom(8).hex()
    turn.kept[key] = returned
    source = {_SOURCE: key}
    if turn.task is not None:
        commands = [[command.graph, command.update, command.goto] for command in returned.commands]
        kind, data = turn.task.serializer.dumps_typed([returned.call_id, commands, returned.artifact])
        source.update(kind=kind, data=base64.b64encode(data).decode(), by="checkpointer")
    return UserMessage([], source)


def from_context(turn: GraphTurn, context: UserMessage) -> Returned | None:
    source = context.source
    if not isinstance(source, dict) or _SOURCE not in source:
        return None
    if source[_SOURCE] in turn.kept:
        kept: Returned = turn.kept[source[_SOURCE]]
        return kept
    serializer = turn.task.serializer if turn.task is not None and "by" in source else JsonPlusSerializer()
    call_id, commands, artifact = serializer.loads_typed((source["kind"], base64.b64decode(source["data"])))
    return Returned(
        call_id, [Command(graph=graph, update=update, goto=goto) for graph, update, goto in commands], artifact
    )
