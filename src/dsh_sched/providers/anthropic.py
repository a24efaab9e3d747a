"""Anthropic's Messages API."""

import json
from collections.abc import Sequence
from typing import Any, Unpack

from .. import ContentBlock, Scope, TextBlock, ToolCall, UserMessage
from ._names import declared
from ._turn import Answered, BatchOptions, Events, Reply, Turn, read_calls, run_streamed, run_whole
from ._wire import NO_OUTPUT, Json, expect, objects, showable, whole_object

__all__ = ["calls", "run", "run_stream", "tools"]

_NATURAL_ENDS = (None, "tool_use", "end_turn", "pause_turn")
_NEVER_LAST = ("thinking", "redacted_thinking", "server_tool_use", "mcp_tool_use")  # In a reply that broke off.


def tools(scope: Scope) -> list[Any]:
    """The request's ``tools``."""
    return [{"name": t.name, "description": t.description, "input_schema": t.parameters} for t in declared(scope)]


def calls(scope: Scope, message: object) -> list[ToolCall]:
    """The calls that `run` would make. Raises `ValueError` for a message of another shape."""
    return read_calls(_AnthropicReply(), scope, message)


async def run(scope: Scope, message: object, **options: Unpack[BatchOptions]) -> Turn[Any]:
    """Answer the ``tool_use`` blocks of a response, or of an assistant message."""
    return await run_whole(_AnthropicReply(), scope, message, **options)


async def run_stream(scope: Scope, events: Events, **options: Unpack[BatchOptions]) -> Turn[Any]:
    """Start each call once its arguments are complete. A broken stream aborts, drains and raises."""
    return await run_streamed(_AnthropicReply(), scope, events, **options)


class _AnthropicReply(Reply[Any]):
    id_key = "id"

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[Json] = []  # Those that are complete.
        self._open: dict[int, tuple[Json, list[str]]] = {}  # With the fragments of their input.
        # A block without whole input. Only what follows tells whether it has none or was cut off.
        self._doubtful: tuple[Json, str] | None = None

    def read(self, message: Any) -> None:
        message = expect(message, dict, "an Anthropic message")
        if message.get("role") != "assistant":
            raise ValueError('expected an Anthropic message with the role "assistant"')
        if message.get("tool_calls"):
            raise ValueError("this message has tool_calls; pass it to dsh_sched.providers.openai_chat")
        content = message.get("content")
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else objects(content, "content")
        # The API parses input that was cut off as far as it goes, so the last block may only look whole.
        cut_short = message.get("stop_reason") not in _NATURAL_ENDS and not message.get("incomplete_content")
        for block in blocks:
            self._add(block, "", cut_off=cut_short and block is blocks[-1])
        self.finished = True

    def feed(self, event: Json) -> None:
        match event.get("type"):
            case "message_start":
                self.read({**event["message"], "role": "assistant"})
                self.finished = event["message"].get("stop_reason") is not None
            case "content_block_start":
                self._settle_doubt(cut_off=False)
                self._open[event["index"]] = (event["content_block"], [])
            case "content_block_delta":
                _apply(event["delta"], *self._open[event["index"]])
            case "content_block_stop" if event.get("incomplete"):
                del self._open[event["index"]]
            case "content_block_stop":
                self._close(event["index"])
            case "message_delta" if reason := event["delta"].get("stop_reason"):
                for index in list(self._open):
                    self._close(index)
                self._settle_doubt(cut_off=reason not in _NATURAL_ENDS)
                self.finished = True
            case "error":
                raise ValueError(f"the server reported {event.get('error')}")

    def _close(self, index: int) -> None:
        self._settle_doubt(cut_off=False)
        block, fragments = self._open.pop(index)
        text = "".join(fragments)
        if "input" in block and whole_object(text) is None and (text or not block["input"]):
            self._doubtful = (block, text)
        else:
            self._add(block, text, cut_off=False)

    def _settle_doubt(self, *, cut_off: bool) -> None:
        if self._doubtful is not None:
            (block, text), self._doubtful = self._doubtful, None
            if block.get("type") == "tool_use" or not cut_off:
                self._add(block, text, cut_off=cut_off)

    def _add(self, block: Json, text: str, *, cut_off: bool) -> None:
        """``text`` is the input that was streamed, if any."""
        if text:
            block["input"] = whole_object(text) or {}
        if block.get("type") == "tool_use":
            self.request(block, block.get("name"), text or json.dumps(block.get("input")), cut_off=cut_off)
            if not isinstance(block.get("input"), dict):
                block["input"] = {}
        if block.get("type") != "text" or block.get("text"):  # A request may hold no empty text.
            self._blocks.append(block)

    def assistant(self) -> Json:
        blocks = list(self._blocks)
        while not self.finished and blocks and blocks[-1].get("type") in _NEVER_LAST:
            blocks.pop()
        return {"role": "assistant", "content": blocks}

    def answers(self, answered: Answered, contexts: Sequence[UserMessage]) -> list[Json]:
        results = [
            {
                "type": "tool_result",
                "tool_use_id": call["id"],
                "content": _blocks(result.content) or NO_OUTPUT,
                "is_error": result.is_error,
                **({"toolset_name": call["toolset_name"]} if call.get("toolset_name") else {}),
            }
            for call, result in answered
        ]
        return [{"role": "user", "content": results + [b for context in contexts for b in _blocks(context.content)]}]


def _apply(delta: Json, block: Json, fragments: list[str]) -> None:
    match delta.pop("type"):
        case "input_json_delta":
            fragments.append(delta["partial_json"])
        case "text_delta" | "thinking_delta":
            block.update({key: (block.get(key) or "") + delta[key] for key in ("text", "thinking") if key in delta})
        case "citations_delta":
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        case "signature_delta" | "compaction_delta":
            block.update(delta)


def _blocks(content: Sequence[ContentBlock]) -> list[Json]:
    return [
        {"type": "text", "text": block.text}
        if isinstance(block, TextBlock)
        else {"type": "image", "source": {"type": "base64", "media_type": block.media_type, "data": block.data}}
        for block in showable(content)
    ]
