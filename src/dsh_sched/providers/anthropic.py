"""Anthropic's Messages API."""

import json
import re
from collections.abc import Sequence
from typing import Any, Unpack

from .. import ContentBlock, Scope, TextBlock, ToolCall, ToolExecutionResult, UserMessage
from ._arguments import ArgumentText, canonical, is_object
from ._content import NO_OUTPUT, anthropic_filter
from ._deltas import merge, merged
from ._reply import CUT_OFF, Answered, Reply, history_object
from ._strict import AnthropicRequest
from ._tools import sent_tools
from ._turn import BatchOptions, Events, Turn, read_calls, run_streamed, run_whole
from ._wire import Json, as_input, expect, objects

__all__ = ["calls", "run", "run_stream", "tools"]

_KEY = re.compile(r"[A-Za-z0-9_.-]{1,64}")
# After any other stop reason, no call runs. Compatible servers end a reply that has calls with "end_turn".
_ENDS_WITH_CALLS = (None, "tool_use", "end_turn", "max_tokens")
_PAUSES = ("pause_turn", "compaction")
_THINKING = ("thinking", "redacted_thinking")
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")


def tools(scope: Scope, *, strict: bool = False) -> list[Any]:
    """The request's ``tools``. With ``strict``, each tool that can be made strict is, while the request has room."""
    return [
        {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
        | ({"strict": True} if tool.is_strict else {})
        for tool in sent_tools(scope, AnthropicRequest().strict if strict else None, _KEY.fullmatch)
    ]


def calls(scope: Scope, message: object) -> list[ToolCall]:
    """The calls that `run` would make. Raises `ValueError` for a message of another shape."""
    return read_calls(_AnthropicReply(scope), message)


async def run(scope: Scope, message: object, **options: Unpack[BatchOptions]) -> Turn[Any]:
    """Answer the ``tool_use`` blocks of a response, or of an assistant message."""
    return await run_whole(_AnthropicReply(scope), scope, message, options)


async def run_stream(
    scope: Scope, events: Events, *, eager: bool | None = None, **options: Unpack[BatchOptions]
) -> Turn[Any]:
    """A ``read_only`` call starts once the model has gone on to the next block, and others once the reply has ended.

    With ``eager=True`` all start early, and with ``eager=False`` none. A broken stream aborts, drains and raises.
    """
    return await run_streamed(_AnthropicReply(scope), scope, events, eager, options)


class _Block:
    def __init__(self, fields: Json, *, is_closed: bool) -> None:
        self.fields = as_input(fields, never_null=["caller", "citations", "toolset_name"])
        self.kind = fields.get("type")
        self.input = ArgumentText()  # What was streamed of it.
        self.is_closed = is_closed
        self.is_released = False

    @property
    def is_ours(self) -> bool:
        """A member of one of Anthropic's toolsets may have the name of one of our tools."""
        return self.kind == "tool_use" and not self.fields.get("toolset_name")

    def text(self) -> str:
        return json.dumps(self.fields.get("input")) if self.input.is_blank else self.input.text()

    def apply(self, delta: Json) -> None:
        match delta.pop("type"):
            case "input_json_delta":
                if self.is_released and delta["partial_json"].strip():
                    raise ValueError("a tool call's arguments went on after they were complete")
                self.input.add(delta["partial_json"])
            case "text_delta" | "thinking_delta":
                merge(self.fields, {key: delta[key] for key in ("text", "thinking") if key in delta})
            case "citations_delta":
                self.fields.setdefault("citations", []).append(delta["citation"])
            case "signature_delta" | "compaction_delta":
                self.fields.update(delta)


class _AnthropicReply(Reply[Any]):
    """A ``fallback`` block says that the model declined, and that another took over. What the first asked is void."""

    id_key = "id"

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self._is_streamed = False
        self._blocks: list[_Block] = []
        self._by_index: dict[int, _Block] = {}
        self._next = 0  # The place of the first block that has not been dealt with.
        self._unsure: _Block | None = None  # A call that must wait for the end.
        self._fallback = -1  # The place of the last fallback block.
        self._shows_cut = False  # Whether the API has itself set apart the block that was cut off.

    @property
    def is_withdrawn(self) -> bool:
        return self.stop_reason not in _ENDS_WITH_CALLS

    def read(self, message: Any) -> None:
        message = expect(message, dict, "an Anthropic message")
        if message.get("role") != "assistant":
            raise ValueError('expected an Anthropic message with the role "assistant"')
        if message.get("tool_calls"):
            raise ValueError("this message has tool_calls; pass it to dsh_sched.providers.openai_chat")
        self._begin(message)
        self.finished = True
        self.release_rest()

    def _begin(self, message: Json) -> None:
        content = message.get("content")
        for fields in [{"type": "text", "text": content}] if isinstance(content, str) else objects(content, "content"):
            self._add(_Block(fields, is_closed=True))
        self._shows_cut = bool(message.get("incomplete_content"))
        self.stop_reason = message.get("stop_reason")
        self.finished = self.stop_reason is not None

    def _add(self, block: _Block) -> None:
        if block.kind == "fallback":
            self._fallback = len(self._blocks)
        self._blocks.append(block)

    def feed(self, event: Json) -> None:
        self._is_streamed = True
        match event.get("type"):
            case "message_start":
                self._begin(event["message"])
            case "content_block_start":
                self._start(event["index"], _Block(event["content_block"], is_closed=False))
            case "content_block_delta":
                self._by_index[event["index"]].apply(event["delta"])
            case "content_block_stop" if event.get("incomplete"):
                self._blocks.remove(self._by_index.pop(event["index"]))
                self._shows_cut = True
            case "content_block_stop":
                self._by_index[event["index"]].is_closed = True
            case "message_delta" if event["delta"].get("stop_reason"):
                if self.stop_reason in (None, "tool_use", "end_turn"):  # A closing event does not undo a refusal.
                    self.stop_reason = event["delta"]["stop_reason"]
                self.finished = True
            case "error":
                raise ValueError(f"the server reported {event.get('error')}")

    def _start(self, index: int, block: _Block) -> None:
        known = self._by_index.get(index)
        if known is not None and not known.is_closed:
            if known.fields == block.fields:  # The event came twice.
                return
            known.is_closed = True
        self._by_index[index] = block
        self._add(block)
        self._shows_cut = False
        self.finished = False

    def release_early(self, with_effects: bool) -> None:
        if self.finished and with_effects:
            self.release_rest()
        # A reply that is cut off closes its last block too, so only the next block shows that a call is whole.
        while self._fallback < 0 and self._next < len(self._blocks) - 1:
            block = self._blocks[self._next]
            may_start = with_effects or not block.is_ours or self.is_read_only(block.fields.get("name"))
            if not (may_start and self._is_certain(block)):
                return
            self._take_next()

    def _is_certain(self, block: _Block) -> bool:
        if not block.is_ours:
            return True
        if block is self._unsure or not block.is_closed:
            return False
        text = block.text()
        may_be_placeholder = canonical(text) == "{}" and self.takes_arguments(str(block.fields.get("name")))
        if may_be_placeholder or not is_object(text):
            self._unsure = block
        return block is not self._unsure

    def release_rest(self) -> None:
        while self._next < len(self._blocks) and not self.is_withdrawn:
            block = self._blocks[self._next]
            if block.is_ours and not self.finished and not (block.is_closed and block.input.is_closed):
                return
            self._take_next()

    def _take_next(self) -> None:
        place = self._next
        self._next += 1
        block = self._blocks[place]
        if not block.is_ours or place < self._fallback:
            return
        text, name = block.text(), block.fields.get("name")
        if self._is_streamed and self.is_repeat(block.fields.get("id"), name, text):
            return
        if any(self._ran_before_fallback(earlier, block) for earlier in self._blocks[: max(self._fallback, 0)]):
            return
        # The API parses input that was cut off as far as it goes, so the last block may only look whole.
        is_cut = self.stop_reason == "max_tokens" and block is self._blocks[-1] and not self._shows_cut
        self.release(block.fields, block.fields, text, CUT_OFF if is_cut else None)
        block.fields["input"] = history_object(text)
        block.is_released = True

    @staticmethod
    def _ran_before_fallback(earlier: _Block, block: _Block) -> bool:
        """The second model does not see the first one's calls, so it asks for them again."""
        is_same_tool = earlier.is_released and earlier.fields["name"] == block.fields.get("name")
        return is_same_tool and canonical(earlier.text()) == canonical(block.text())

    def assistant(self) -> Json:
        boundary = max(self._fallback, 0)
        declined = [block for block in self._blocks[:boundary] if not block.is_released]
        answered = {block.fields.get("tool_use_id") for block in self._blocks}
        kept = [block for block in declined if _outlives_fallback(block, answered)]
        # A call may not stand before a fallback. One that had started goes before the later calls.
        moved = [block for block in self._blocks[:boundary] if block.is_released]
        for block in self._blocks[boundary:]:
            if block.is_released:
                kept += moved
                moved = []
            if block.is_released or self._is_kept(block):
                kept.append(block)
        blocks = [_as_input(block) for block in (*kept, *moved)]
        blocks = [block for block in blocks if block.get("type") != "text" or block.get("text", "").strip()]
        return {"role": "assistant", "content": self._with_valid_end(blocks)}

    def _is_kept(self, block: _Block) -> bool:
        """Of a block that is not one of the calls that are answered here."""
        if block.is_ours or not (block.is_closed or self.finished):
            return False
        if block.kind == "tool_use" and self.is_withdrawn:
            return False
        if block.kind == "thinking" and not block.fields.get("signature"):  # Compatible servers sign nothing.
            return self.finished and self.stop_reason in (None, "tool_use", "end_turn")
        return block.input.is_blank or is_object(block.text())

    def _with_valid_end(self, blocks: list[Json]) -> list[Json]:
        goes_on = self.finished and self.stop_reason in (None, "tool_use", *_PAUSES)
        never_last = _THINKING if goes_on else (*_THINKING, *_SERVER_CALLS)
        while blocks and blocks[-1].get("type") in never_last:
            blocks.pop()
        if blocks and self.stop_reason in _PAUSES and blocks[-1].get("type") == "text":
            blocks[-1]["text"] = blocks[-1]["text"].rstrip()  # A request's last message may not end in white space.
        return blocks or [{"type": "text", "text": NO_OUTPUT}]  # Nor may any message be empty.

    def answers(self, answered: Answered, contexts: Sequence[UserMessage]) -> list[Json]:
        showable = anthropic_filter().showable
        notes = [block for context in contexts for block in context.content]
        contents = [list(result.content) for _, result in answered]
        # While a server tool or Anthropic's code waits, the message may hold nothing but results. The notes then go
        # in one that the model reads. In a result for code, they would spoil the data.
        direct = [place for place, (call, _) in enumerate(answered) if not _is_from_code(call)]
        if len(direct) < len(answered) or self._has_waiting_server_call():
            if direct:
                contents[direct[-1]] += notes
            notes = []
        results = [
            {
                "type": "tool_result",
                "tool_use_id": call["id"],
                "content": _blocks(showable(content, no_images=_why_no_images(call, result))) or NO_OUTPUT,
                "is_error": result.is_error,
            }
            for (call, result), content in zip(answered, contents, strict=True)
        ]
        return [{"role": "user", "content": results + _blocks(showable(notes))}]

    def _has_waiting_server_call(self) -> bool:
        blocks = self.assistant()["content"]
        answered = {block.get("tool_use_id") for block in blocks}
        return any(block.get("type") in _SERVER_CALLS and block.get("id") not in answered for block in blocks)


def _why_no_images(call: Json, result: ToolExecutionResult) -> str | None:
    if result.is_error:
        return "an error result takes only text"
    return "a result for code takes only text" if _is_from_code(call) else None


def _outlives_fallback(block: _Block, answered: set[object]) -> bool:
    if block.kind in _SERVER_CALLS:
        return block.fields.get("id") in answered
    return block.kind not in (*_THINKING, "tool_use", "connector_text")


def _as_input(block: _Block) -> Json:
    fields: Json = merged(block.fields)
    if not block.is_released and not block.input.is_blank:
        fields["input"] = history_object(block.text())
    if isinstance(fields.get("citations"), list):
        fields["citations"] = [as_input(citation, output_only=["file_id"]) for citation in fields["citations"]]
    return fields


def _is_from_code(call: Json) -> bool:
    return bool(call.get("caller", {}).get("type", "direct") != "direct")


def _blocks(content: Sequence[ContentBlock]) -> list[Json]:
    return [
        {"type": "text", "text": block.text}
        if isinstance(block, TextBlock)
        else {"type": "image", "source": {"type": "base64", "media_type": block.media_type, "data": block.data}}
        for block in content
    ]
