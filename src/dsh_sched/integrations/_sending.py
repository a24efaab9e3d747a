"""The tools, calls and content that cross between a scope and a framework's model, in the providers' forms.

A framework may have any API behind it. Unless that is known to be OpenAI's, what is sent keeps to Anthropic's rules for
keys and images, which are the stricter.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from .. import ContentBlock, Scope, TextBlock, ToolCall
from ..providers import anthropic, openai_responses
from ..providers._content import NO_OUTPUT, anthropic_filter, openai_filter, openai_text
from ..providers._wire import sendable
from ._frameworks import RUN_CODE


def offered_tools(scope: Scope, *, with_prompt: bool, strict_for_openai: bool = False) -> list[dict[str, Any]]:
    """Each has ``name``, ``description`` and ``parameters``, and ``strict`` if that was asked for.

    ``with_prompt`` is for where the system prompt is out of reach.
    """
    if strict_for_openai:
        keys = ("name", "description", "parameters", "strict")
        tools = [{key: sent[key] for key in keys} for sent in openai_responses.tools(scope, strict=True)]
    else:
        tools = [
            {"name": sent["name"], "description": sent["description"], "parameters": sent["input_schema"]}
            for sent in anthropic.tools(scope)
        ]
    for tool in tools:
        if with_prompt and tool["name"] == RUN_CODE:
            tool["description"] += f"\n\n{prompt_of(scope)}"
    return tools


def prompt_of(scope: Scope) -> str | None:
    return None if scope.mode == "native" else sendable(scope.sdk_prompt())


def read_call(scope: Scope, call_id: str, name: str, arguments: object) -> ToolCall:
    """``arguments`` is text or a value. Aliases and slips are undone as the providers do."""
    definition = scope.get(name)
    if definition is not None and _has_no_slip(arguments, definition.parameters):
        return ToolCall(call_id, name, arguments)
    text = _text_of(arguments)
    item = {"type": "function_call", "call_id": call_id, "name": name, "arguments": text}
    (call,) = openai_responses.calls(scope, [item])
    return call if text is not None else ToolCall.malformed(call_id, call.name, "they are not JSON")


def _has_no_slip(arguments: object, parameters: Mapping[str, Any]) -> bool:
    """Most calls are flat and plainly right. Passing those through text would double the cost of a batch."""
    if not isinstance(arguments, dict):
        return False
    properties = parameters.get("properties", {})
    for key, value in arguments.items():
        schema = properties.get(key)
        if not isinstance(schema, dict):
            return False
        if not isinstance(value, (int, float)) and not (isinstance(value, str) and schema.get("type") == "string"):
            return False
    return True


def _text_of(arguments: object) -> str | None:
    try:
        return arguments if isinstance(arguments, str) else json.dumps(arguments)
    except (TypeError, ValueError, RecursionError):
        return None


class Showing:
    """Puts the content of one turn in a form that the API takes, since what it refuses fails every later request."""

    def __init__(self, *, is_openai: bool) -> None:
        self._filter = openai_filter() if is_openai else anthropic_filter()

    def blocks(self, content: Iterable[ContentBlock]) -> list[ContentBlock]:
        return [
            TextBlock(_text(block.text)) if isinstance(block, TextBlock) else block
            for block in self._filter.showable(list(content))
        ]

    def text_or_blocks(self, content: Iterable[ContentBlock]) -> str | list[ContentBlock]:
        """One text, unless there is an image."""
        blocks = self.blocks(content)
        texts = [block.text for block in blocks if isinstance(block, TextBlock)]
        return blocks if len(texts) < len(blocks) else "\n".join(texts) or NO_OUTPUT


def _text(text: str) -> str:
    return openai_text(text if text.isascii() else sendable(text))
