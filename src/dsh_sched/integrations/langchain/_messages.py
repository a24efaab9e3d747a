"""LangChain's shapes for tools, calls and results."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langgraph.types import Command

from ... import ContentBlock, TextBlock, ToolExecutionResult
from ...providers._content import without_images
from .._frameworks import AnyScope, checked_scope, inner
from .._sending import offered_tools
from ._graph_turn import GraphTurn
from ._returned import from_context

CONCLUDES_TURN = "concludes_turn"
# Chat Completions, which most other providers speak too, takes only text in a tool's message.
_TAKE_IMAGES_IN_RESULTS = (None, "anthropic")


def tools(scope: AnyScope) -> list[dict[str, Any]]:
    """What a chat model's ``bind_tools`` takes. The prompt for programs is part of ``run_code``'s description."""
    return function_tools(offered_tools(inner(checked_scope(scope)), with_prompt=True))


def function_tools(offered: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": function} for function in offered]


def concluded(state: Any, messages_key: str = "messages") -> bool:
    """Whether a tool has concluded the last turn. For the edge that leaves a `ToolNode`."""
    _, later = last_turn(messages_of(state, messages_key))
    return any(isinstance(message, ToolMessage) and CONCLUDES_TURN in message.response_metadata for message in later)


def messages_of(state: Any, key: str) -> Sequence[Any]:
    if isinstance(state, list):
        return state
    messages = state.get(key) if isinstance(state, Mapping) else getattr(state, key, None)
    if not messages:
        raise ValueError(f"the state has no messages under {key!r}; if they have another key, pass messages_key=")
    return list(messages)


def last_turn(messages: Sequence[Any]) -> tuple[AIMessage | None, Sequence[Any]]:
    """The model's last message, and those after it."""
    for index in reversed(range(len(messages))):
        if isinstance(messages[index], AIMessage):
            return messages[index], messages[index + 1 :]
    return None, ()


def unanswered(calls: Iterable[Mapping[str, Any]], later: Sequence[Any]) -> list[Mapping[str, Any]]:
    answered = {message.tool_call_id for message in later if isinstance(message, ToolMessage)}
    return [call for call in calls if call["id"] not in answered]


def distinct_ids(calls: Sequence[Mapping[str, Any]]) -> list[str]:
    """A batch would replace blank and repeated ids at random, and a resumed one could not be matched with them."""
    ids: dict[str, None] = {}
    for place, call in enumerate(calls):
        call_id = call.get("id") or ""
        while call_id in ids or not call_id.strip():
            call_id = f"{call_id.strip() or 'call'}_{place}"
        ids[call_id] = None
    return list(ids)


@attrs.frozen
class Answer:
    """One call's part of a node's update. ``is_in_commands`` if one of them already holds the message."""

    message: ToolMessage
    commands: list[Command[Any]]
    contexts: list[BaseMessage]
    is_in_commands: bool


def answer(turn: GraphTurn, written: Mapping[str, Any], call_id: str, result: ToolExecutionResult) -> Answer:
    """``written`` is the call as the model made it, and ``call_id`` its id in the batch."""
    shown = turn.showing.text_or_blocks(result.content)
    contexts: list[BaseMessage] = []
    if not isinstance(shown, str) and turn.provider not in _TAKE_IMAGES_IN_RESULTS:
        shown, images = without_images(shown, written.get("id") or "")
        contexts.append(HumanMessage(_content(images)))
    message = ToolMessage(
        _content(shown),
        tool_call_id=written.get("id") or "",
        name=written.get("name"),
        status="error" if result.is_error else "success",
    )
    if result.concludes_turn:
        message.response_metadata[CONCLUDES_TURN] = True
    commands: list[Command[Any]] = []
    is_in_commands = False
    for context in result.additional_contexts:
        returned = from_context(turn, context)
        if returned is None:
            if any(not isinstance(block, TextBlock) or block.text.strip() for block in context.content):
                contexts.append(HumanMessage(_content(turn.showing.text_or_blocks(context.content))))
            continue
        is_own = returned.call_id == call_id
        if is_own:
            message.artifact = returned.artifact
        for command in returned.commands:
            has_answer = any(answers(item, returned.call_id) for item in updated_messages(command, turn.messages_key))
            if has_answer:  # The model is to see the result as policy left it, and nothing of a sub-call.
                command = _with_answer(command, turn.messages_key, returned.call_id, [message] if is_own else [])
            is_in_commands = is_in_commands or (has_answer and is_own)
            commands.append(command)
    return Answer(message, commands, contexts, is_in_commands)


def updated_messages(command: Command[Any], key: str) -> list[Any]:
    messages = command.update.get(key, []) if isinstance(command.update, dict) else command.update
    return list(messages) if isinstance(messages, (list, tuple)) else [messages]


def answers(message: object, call_id: str) -> bool:
    if isinstance(message, dict):
        return bool(message.get("tool_call_id") == call_id)
    return isinstance(message, ToolMessage) and message.tool_call_id == call_id


def _with_answer(command: Command[Any], key: str, call_id: str, replacement: list[ToolMessage]) -> Command[Any]:
    messages = updated_messages(command, key)
    place = max(index for index, message in enumerate(messages) if answers(message, call_id))
    messages[place : place + 1] = replacement
    update = {**command.update, key: messages} if isinstance(command.update, dict) else messages
    return dataclasses.replace(command, update=update)


def _content(shown: str | list[ContentBlock]) -> str | list[str | dict[Any, Any]]:
    if isinstance(shown, str):
        return shown
    return [
        {"type": "text", "text": block.text}
        if isinstance(block, TextBlock)
        else {"type": "image", "base64": block.data, "mime_type": block.media_type}
        for block in shown
    ]
