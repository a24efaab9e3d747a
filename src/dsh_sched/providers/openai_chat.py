"""OpenAI's Chat Completions API, and the servers that imitate it."""

import warnings
from collections.abc import Sequence
from typing import Any, Unpack

from .. import ContentBlock, Scope, TextBlock, ToolCall, UserMessage
from ._arguments import ArgumentText, is_object, text_of
from ._chat_calls import ChatCall, ChatCalls
from ._content import data_url, openai_filter, openai_text, without_images
from ._deltas import merge, merged
from ._reply import CUT_OFF, FILTERED, Answered, Reply, history_text
from ._strict import for_openai
from ._tools import sent_tools
from ._turn import BatchOptions, Events, Turn, read_calls, run_streamed, run_whole
from ._wire import Json, as_input, expect, objects

__all__ = ["calls", "run", "run_stream", "tools"]

_MAX_TOOLS = 128
_NATURAL_ENDS = (None, "stop", "tool_calls")
_TOKEN_LIMITS = ("length", "max_tokens", "model_length")


def tools(scope: Scope, *, strict: bool = False) -> list[Any]:
    """The request's ``tools``. With ``strict``, each tool that can be made strict is."""
    functions = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        | ({"strict": True} if tool.is_strict else {})
        for tool in sent_tools(scope, for_openai if strict else None)
    ]
    if len(functions) > _MAX_TOOLS:
        warnings.warn(
            f"there are {len(functions)} tools, and OpenAI's Chat Completions API takes at most {_MAX_TOOLS}; "
            'hide some with agent.restrict(...), offer them through run_code with mode="ptc", or use openai_responses',
            stacklevel=2,
        )
    return [{"type": "function", "function": function} for function in functions]


def calls(scope: Scope, message: object) -> list[ToolCall]:
    """The calls that `run` would make. Raises `ValueError` for a message of another shape, or a failed one."""
    return read_calls(_ChatReply(scope), message)


async def run(scope: Scope, message: object, **options: Unpack[BatchOptions]) -> Turn[Any]:
    """Answer the function calls of a completion, of one of its choices, or of an assistant message."""
    return await run_whole(_ChatReply(scope), scope, message, options)


async def run_stream(
    scope: Scope, events: Events, *, eager: bool | None = None, **options: Unpack[BatchOptions]
) -> Turn[Any]:
    """A ``read_only`` call starts once the model has gone on to the next, and others once the reply has ended.

    With ``eager=True`` all start early, and with ``eager=False`` none. A broken stream aborts, drains and raises.
    """
    return await run_streamed(_ChatReply(scope), scope, events, eager, options)


class _ChatReply(Reply[Any]):
    id_key = "id"

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self._message: Json = {}
        self._stream = ChatCalls()
        self._next = 0  # The place in the stream's calls of the first that is not released.
        self._unsure: ChatCall | None = None  # One that must wait for the end.
        self._tool_calls: list[Json] = []

    @property
    def is_withdrawn(self) -> bool:
        return self.stop_reason == "content_filter" or bool(self._message.get("refusal"))

    def read(self, message: Any) -> None:
        choice = expect(message, dict, "a Chat Completions message")
        _raise_if_failed(choice)
        if "choices" in choice:
            choices = objects(choice["choices"], "choices")
            if len(choices) != 1:
                raise ValueError(f"the completion has {len(choices)} choices; pass one choice")
            (choice,) = choices
            _raise_if_failed(choice)
        self._message = expect(choice.get("message", choice), dict, "the choice's message")
        if self._message.get("role") != "assistant":
            raise ValueError('expected a Chat Completions message with the role "assistant"')
        content = self._message.get("content")
        if isinstance(content, list) and any(part.get("type") == "tool_use" for part in objects(content, "content")):
            raise ValueError("this message has tool_use blocks; pass it to dsh_sched.providers.anthropic")
        self._finish(choice.get("finish_reason"))
        parts = objects(self._message.pop("tool_calls", None), "tool_calls")
        for part in parts:
            function = part.get("function")
            text = text_of(function.get("arguments")) if isinstance(function, dict) else ""
            self._take(part, ArgumentText(text).text(), was_open=part is parts[-1])

    def feed(self, event: Json) -> None:
        chunk = event.get("chunk", event)  # The SDK's stream helper wraps each chunk.
        _raise_if_failed(chunk)
        for choice in objects(chunk.get("choices"), "choices"):
            _raise_if_failed(choice)
            if choice.get("index"):
                raise ValueError("it has several choices; ask for one")
            delta = choice.get("delta") or {}
            for fragment in objects(delta.pop("tool_calls", None), "tool_calls"):
                call = self._stream.add(fragment)
                # Some servers give a finish reason after each call, or send a call again after it.
                is_settled = call.is_released or call.has_whole_arguments
                self.finished = self.stop_reason is not None and is_settled
            merge(self._message, delta)
            if choice.get("finish_reason"):
                self._finish(choice["finish_reason"])

    def _finish(self, reason: str | None) -> None:
        if self._message.get("function_call"):
            raise ValueError("function_call is not supported; send tools, not functions, in the request")
        if self.stop_reason in _NATURAL_ENDS:  # A closing chunk that says "stop" does not undo a cut.
            self.stop_reason = reason
        self.finished = True

    def release_early(self, with_effects: bool) -> None:
        calls = self._stream.calls
        has_ended = self.finished and self.stop_reason in _NATURAL_ENDS
        while self._next < len(calls) - (0 if has_ended else 1):
            call = calls[self._next]
            if not ((with_effects or self.is_read_only(call.name)) and self._is_certain(call)):
                return
            self._take_next(was_open=False)

    def _is_certain(self, call: ChatCall) -> bool:
        if call is self._unsure or not isinstance(call.name, str) or not call.arguments.is_closed:
            return False
        if isinstance(call.index, int) and call.index > self._next:  # An earlier call may be still to come.
            return False
        if call.arguments.is_empty and self.takes_arguments(call.name):
            return False
        if not is_object(call.arguments.text()):
            self._unsure = call  # Or it would be parsed again at each event.
        return call is not self._unsure

    def release_rest(self) -> None:
        calls = self._stream.calls
        real = [call for call in calls if not self._stream.is_superseded(call)]
        while self._next < len(calls):
            call = calls[self._next]
            if not self.finished and not (call.name and call.has_whole_arguments):
                return
            may_be_placeholder = call.arguments.is_empty and self.takes_arguments(str(call.name))
            self._take_next(was_open=may_be_placeholder or (bool(real) and call is real[-1]))

    def _take_next(self, *, was_open: bool) -> None:
        call = self._stream.calls[self._next]
        self._next += 1
        call.is_released = True
        text = call.arguments.text()
        if not self._stream.is_superseded(call) and not self.is_repeat(call.part.get("id"), call.name, text):
            self._take(merged(call.part), text, was_open=was_open)

    def _take(self, part: Json, text: str, *, was_open: bool) -> None:
        part = as_input(part, output_only=["index"])
        part["type"] = part.get("type") or "function"
        if part["type"] == "function":
            function = as_input(expect(part.get("function"), dict, "a tool call's function"))
            part["function"] = function
            function["arguments"] = history_text(text)
            self.release(part, function, text, self._problem(text, was_open=was_open))
        self._tool_calls.append(part)

    def _problem(self, text: str, *, was_open: bool) -> str | None:
        """``was_open`` says that the model may still have been writing this call when the reply ended."""
        if self.is_withdrawn:
            return FILTERED
        if self.stop_reason in _NATURAL_ENDS:
            return None
        # Some servers close the braces of arguments that were cut off, so they may only look whole.
        may_be_cut = was_open and self.stop_reason in _TOKEN_LIMITS
        return CUT_OFF if may_be_cut or not is_object(text) else None

    def assistant(self) -> Json:
        fields = as_input(merged(self._message), output_only=["annotations", "index"])
        message = {key: value for key, value in fields.items() if value not in (None, [])}
        message["role"] = "assistant"
        if "audio" in message:  # A request refers to audio by its id alone.
            message["audio"] = {"id": message["audio"].get("id")}
        if self._tool_calls:
            message["tool_calls"] = self._tool_calls
        message.setdefault("content", None if self._tool_calls else "")
        return message

    def answers(self, answered: Answered, contexts: Sequence[UserMessage]) -> list[Json]:
        showable = openai_filter().showable
        messages: list[Json] = []
        images: list[ContentBlock] = []
        for call, result in answered:
            text, shown = without_images(showable(result.content), call["id"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})
            images += shown
        extras = [images, *(showable(context.content) for context in contexts)]
        return messages + [{"role": "user", "content": [_part(block) for block in extra]} for extra in extras if extra]


def _raise_if_failed(holder: Json) -> None:
    """Gateways report a failure of the model in a completion, or in its choice, under a status of 200."""
    if holder.get("error") or holder.get("finish_reason") == "error":
        raise ValueError(f"the server reported {holder.get('error') or 'an error'}")


def _part(block: ContentBlock) -> Json:
    if isinstance(block, TextBlock):
        return {"type": "text", "text": openai_text(block.text)}
    return {"type": "image_url", "image_url": {"url": data_url(block)}}
