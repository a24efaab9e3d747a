"""OpenAI's Chat Completions API, and the servers that imitate it."""

from collections.abc import Sequence
from typing import Any, Unpack

from .. import ContentBlock, ImageBlock, Scope, TextBlock, ToolCall, UserMessage
from ._names import declared
from ._turn import Answered, BatchOptions, Events, Reply, Turn, read_calls, run_streamed, run_whole
from ._wire import NO_OUTPUT, Json, argument_text, data_url, expect, objects, showable, whole_object

__all__ = ["calls", "run", "run_stream", "tools"]

_NATURAL_ENDS = (None, "stop", "tool_calls")
_LABELS = ("id", "name", "role", "type")  # Some servers repeat these in every chunk.


def tools(scope: Scope) -> list[Any]:
    """The request's ``tools``."""
    return [
        {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
        for t in declared(scope)
    ]


def calls(scope: Scope, message: object) -> list[ToolCall]:
    """The calls that `run` would make. Raises `ValueError` for a message of another shape."""
    return read_calls(_ChatReply(), scope, message)


async def run(scope: Scope, message: object, **options: Unpack[BatchOptions]) -> Turn[Any]:
    """Answer the function calls of a completion, of one of its choices, or of an assistant message."""
    return await run_whole(_ChatReply(), scope, message, **options)


async def run_stream(scope: Scope, events: Events, **options: Unpack[BatchOptions]) -> Turn[Any]:
    """Start each call once its arguments are complete. A broken stream aborts, drains and raises."""
    return await run_streamed(_ChatReply(), scope, events, **options)


class _ChatReply(Reply[Any]):
    id_key = "id"

    def __init__(self) -> None:
        super().__init__()
        self._message: Json = {}
        self._calls: list[Json] = []
        self._by_index: dict[object, Json] = {}
        self._released = 0  # How many of the calls are complete.

    def read(self, message: Any) -> None:
        choice = expect(message, dict, "a Chat Completions message")
        if "choices" in choice:
            choices = objects(choice["choices"], "choices")
            if len(choices) != 1:
                raise ValueError(f"the completion has {len(choices)} choices; pass one choice")
            (choice,) = choices
        self._message = expect(choice.get("message", choice), dict, "the choice's message")
        if self._message.get("role") != "assistant":
            raise ValueError('expected a Chat Completions message with the role "assistant"')
        content = self._message.get("content")
        if isinstance(content, list) and any(part.get("type") == "tool_use" for part in objects(content, "content")):
            raise ValueError("this message has tool_use blocks; pass it to dsh_sched.providers.anthropic")
        self._calls = objects(self._message.pop("tool_calls", None), "tool_calls")
        self._finish(choice.get("finish_reason"))

    def feed(self, event: Json) -> None:
        chunk = event.get("chunk", event)  # The SDK's stream helper wraps each chunk.
        if chunk.get("error"):
            raise ValueError(f"the server reported {chunk['error']}")
        for choice in objects(chunk.get("choices"), "choices"):
            if choice.get("index"):
                raise ValueError("it has several choices; ask for one")
            delta = choice.get("delta") or {}
            for fragment in objects(delta.pop("tool_calls", None), "tool_calls"):
                self._add_fragment(fragment)
            _merge(self._message, delta)
            if choice.get("finish_reason"):
                self._finish(choice["finish_reason"])

    def _add_fragment(self, fragment: Json) -> None:
        index, function = fragment.pop("index", None), fragment.get("function") or {}
        call = self._by_index.get(index)
        # Some servers give every call the same index, or none.
        if call is None or (function.get("name") and _is_another_call(call, fragment)):
            call = self._by_index[index] = {}
            self._calls.append(call)
            self.finished = False
        text = argument_text(function)
        if any(call is released for released in self._calls[: self._released]) and text:
            if text.strip():
                raise ValueError("a tool call's arguments went on after they were complete")
            function["arguments"] = ""
        _merge(call, fragment)
        while self._released < len(self._calls) and _is_complete(self._calls[self._released]):
            self._release(cut_short=False)

    def _finish(self, reason: object) -> None:
        if self._message.get("function_call"):
            raise ValueError("function_call is not supported; send tools, not functions, in the request")
        while self._released < len(self._calls):
            self._release(cut_short=reason not in _NATURAL_ENDS)
        self.finished = True

    def _release(self, *, cut_short: bool) -> None:
        call = self._calls[self._released]
        call["type"] = call.get("type") or "function"
        if call["type"] == "function":
            function = expect(call.get("function"), dict, "a tool call's function")
            text = argument_text(function)
            self.request(call, function.get("name"), text, cut_off=cut_short and whole_object(text) is None)
        self._released += 1

    def assistant(self) -> Json:
        message = {key: value for key, value in self._message.items() if value not in (None, [])}
        message["role"] = "assistant"
        if "audio" in message:  # A request refers to audio by its id alone.
            message["audio"] = {"id": message["audio"].get("id")}
        if released := self._calls[: self._released]:
            message["tool_calls"] = [{key: value for key, value in call.items() if key != "index"} for call in released]
        message.setdefault("content", None if released else "")
        return message

    def answers(self, answered: Answered, contexts: Sequence[UserMessage]) -> list[Json]:
        messages: list[Json] = []
        images: list[ContentBlock] = []  # A tool message takes only text.
        for call, result in answered:
            content = showable(result.content)
            lines = [block.text if isinstance(block, TextBlock) else "[image, shown below]" for block in content]
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": "\n".join(lines) or NO_OUTPUT})
            if shown := [block for block in content if isinstance(block, ImageBlock)]:
                images += [TextBlock(f"Images from tool call {call['id']}:"), *shown]
        extras = [images, *(showable(context.content) for context in contexts)]
        return messages + [{"role": "user", "content": [_part(block) for block in extra]} for extra in extras if extra]


def _is_complete(call: Json) -> bool:
    function = call.get("function", {})
    return bool(function.get("name")) and whole_object(function.get("arguments", "")) is not None


def _is_another_call(call: Json, fragment: Json) -> bool:
    if fragment.get("id") and call.get("id") and fragment["id"] != call["id"]:
        return True
    return _is_complete(call) and argument_text(fragment["function"]).lstrip().startswith("{")


def _merge(whole: Json, delta: Json) -> None:
    """Add a delta, including the fields of other vendors, such as their reasoning."""
    for key, value in delta.items():
        known = whole.get(key)
        if value is None or (key in _LABELS and value == known):
            continue
        if isinstance(known, dict) and isinstance(value, dict):
            _merge(known, value)
        elif isinstance(known, (str, list)) and type(known) is type(value) and key != "id":
            whole[key] += value
        elif key != "id" or not known:
            whole[key] = value


def _part(block: ContentBlock) -> Json:
    if isinstance(block, TextBlock):
        return {"type": "text", "text": block.text}
    return {"type": "image_url", "image_url": {"url": data_url(block)}}
