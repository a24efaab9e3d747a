"""OpenAI's Responses API. A turn's ``assistant`` is the list of output items."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Unpack

from .. import ContentBlock, Scope, TextBlock, ToolCall, UserMessage
from ._arguments import ArgumentText, canonical, is_object, text_of
from ._content import data_url, openai_filter, openai_text
from ._reply import CUT_OFF, FILTERED, Answered, Reply, history_text
from ._strict import for_openai
from ._tools import sent_tools
from ._turn import BatchOptions, Events, Turn, read_calls, run_streamed, run_whole
from ._wire import Json, as_input, expect, objects

__all__ = ["calls", "run", "run_stream", "tools"]

_COMPLETE = (None, "completed")
_BAD_ENDS = ("incomplete", "failed", "cancelled")
# A response may have null in these, and a request may not.
_NEVER_NULL = ("id", "status", "async", "namespace", "content", "logprobs", "action", "actions", "error", "svg_usage")


def tools(scope: Scope, *, strict: bool = False) -> list[Any]:
    """The request's ``tools``. With ``strict``, each tool that can be made strict is."""
    return [
        {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.parameters,
            "strict": tool.is_strict,  # Left out, it would mean true.
        }
        for tool in sent_tools(scope, for_openai if strict else None)
    ]


def calls(scope: Scope, message: object) -> list[ToolCall]:
    """The calls that `run` would make. Raises `ValueError` for a message of another shape, or a failed one."""
    return read_calls(_ResponsesReply(scope), message)


async def run(scope: Scope, message: object, **options: Unpack[BatchOptions]) -> Turn[list[Any]]:
    """Answer the function calls of a response, or of its list of output items."""
    return await run_whole(_ResponsesReply(scope), scope, message, options)


async def run_stream(
    scope: Scope, events: Events, *, eager: bool | None = None, **options: Unpack[BatchOptions]
) -> Turn[list[Any]]:
    """A ``read_only`` call starts once its item is done, and others once the response has ended.

    With ``eager=True`` all start early, and with ``eager=False`` none. A broken stream aborts, drains and raises.
    """
    return await run_streamed(_ResponsesReply(scope), scope, events, eager, options)


class _ResponsesReply(Reply[list[Any]]):
    id_key = "call_id"

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self._is_streamed = False
        self._is_cut_short = False
        self._items: list[Json] = []  # For the history.
        self._taken = 0  # How many of the output's items have been dealt with.
        self._held: dict[int, Json] = {}  # Those that are done and not yet taken, by their place in the output.
        self._done: dict[int, tuple[object, ...]] = {}  # What came at each place, to tell a repeat.
        self._streamed: dict[object, ArgumentText] = defaultdict(ArgumentText)
        self._call_ids: dict[object, object] = {}  # Whose those arguments are. The final output may be numbered anew.
        self._unsure: Json | None = None  # A call that must wait for the end.

    @property
    def is_withdrawn(self) -> bool:
        return self.stop_reason == "content_filter"

    def read(self, message: Any) -> None:
        response: Json = {"output": message} if isinstance(message, list) else expect(message, dict, "a response")
        status = response.get("status")
        if status in ("queued", "in_progress"):
            raise ValueError(f"the response is still {status}; wait for it to end")
        self._finish(response, status)
        expect(response.get("output"), list, "a response's output")
        if any(item.get("type") in ("function", "tool_use") or "tool_calls" in item for item in self._held.values()):
            raise ValueError("these are not output items; pass the message to openai_chat, or to anthropic")
        self.release_rest()

    def feed(self, event: Json) -> None:
        self._is_streamed = True
        match event.get("type"):
            case "response.output_item.added":
                self._call_ids[event.get("output_index")] = event["item"].get("call_id")
            case "response.function_call_arguments.delta":
                self._streamed[event.get("output_index")].add(text_of(event.get("delta")))
            case "response.function_call_arguments.done" if event.get("arguments"):
                self._streamed[event.get("output_index")] = ArgumentText(text_of(event["arguments"]))
            case "response.output_item.done" if not self.finished:
                self._hold(event["output_index"], event["item"])
            case "response.completed" | "response.incomplete" | "response.failed" as kind if not self.finished:
                response = event["response"]
                status = response.get("status")  # Gateways send "response.completed" whatever the status.
                self._finish(response, status if status in _BAD_ENDS else kind.removeprefix("response."))
            case "error":
                raise ValueError(f"the server reported {event.get('message') or event}")

    def _hold(self, index: int, item: Json) -> None:
        stated = ArgumentText(text_of(item.get("arguments")))
        identity = (item.get("type"), item.get("call_id"), item.get("name"), canonical(stated.text()))
        if index not in self._done:
            self._done[index] = identity
            self._held[index] = item
            self._call_ids[index] = item.get("call_id")
            if not stated.is_empty:
                self._streamed[index] = stated
        elif self._done[index] != identity:
            raise ValueError(f"output item {index} came twice, and the two differ")

    def _finish(self, response: Json, status: str | None) -> None:
        if status in ("failed", "cancelled") or response.get("error"):
            raise ValueError(f"the server reported {response.get('error') or f'that the response was {status}'}")
        output = objects(response.get("output"), "the output items")
        # The final output has the last word on what has not been taken. Some servers leave items out of it.
        if len(output) >= len(self._done):
            self._held = dict(list(enumerate(output))[self._taken :])
        self.stop_reason = (response.get("incomplete_details") or {}).get("reason") or status
        self._is_cut_short = status not in _COMPLETE
        self.finished = True

    def release_early(self, with_effects: bool) -> None:
        if self.finished and with_effects:
            self.release_rest()
        while self._taken in self._held:
            item = self._held[self._taken]
            may_start = with_effects or not _is_ours(item) or self.is_read_only(item.get("name"))
            if not (may_start and self._is_certain(self._taken)):
                return
            self._take(self._taken)

    def _is_certain(self, index: int) -> bool:
        item = self._held[index]
        if item is self._unsure or not _is_ours(item):
            return item is not self._unsure
        text = self._text(index)
        may_be_placeholder = canonical(text) == "{}" and self.takes_arguments(str(item.get("name")))
        if may_be_placeholder or not is_object(text):
            self._unsure = item
        return item is not self._unsure

    def release_rest(self) -> None:
        for index in sorted(self._held):
            if not self.finished and _is_ours(self._held[index]) and not is_object(self._text(index)):
                return
            self._take(index)

    def _text(self, index: int) -> str:
        """Some servers send the arguments only in deltas, or leave them out of the final output."""
        item = self._held[index]
        stated = ArgumentText(text_of(item.get("arguments")))
        is_same_call = self._call_ids.get(index) in (None, item.get("call_id"))
        if stated.is_empty and is_same_call and not self._streamed[index].is_empty:
            return self._streamed[index].text()
        return stated.text()

    def _take(self, index: int) -> None:
        text = self._text(index)
        item = as_input(self._held.pop(index), output_only=["created_by"], never_null=_NEVER_NULL)
        self._taken += 1
        if expect(item.get("type"), str, "an output item's type") == "message" and isinstance(
            item.get("content"), list
        ):
            item["content"] = [as_input(part, never_null=_NEVER_NULL) for part in objects(item["content"], "content")]
        if item["type"] == "function_call":
            if self._is_streamed and self.is_repeat(
                item.get("call_id"), (item.get("namespace"), item.get("name")), text
            ):
                return
            if _is_ours(item):
                self.release(item, item, text, self._problem(item, text))
                item["arguments"] = history_text(text)
        self._items.append(item)

    def _problem(self, item: Json, text: str) -> str | None:
        if self.is_withdrawn:
            return FILTERED
        if item.get("status") not in _COMPLETE:
            return CUT_OFF
        is_doubtful = not is_object(text) or (canonical(text) == "{}" and item.get("status") is None)
        return CUT_OFF if self._is_cut_short and not self._held and is_doubtful else None

    def assistant(self) -> list[Json]:
        items = list(self._items)
        while items and items[-1]["type"] == "reasoning":
            items.pop()  # It is valid only with the item that it led to.
        return items

    def answers(self, answered: Answered, contexts: Sequence[UserMessage]) -> list[Json]:
        showable = openai_filter().showable
        items: list[Json] = []
        for call, result in answered:
            content = showable(result.content)
            texts = [block.text for block in content if isinstance(block, TextBlock)]
            output = openai_text("\n".join(texts)) if len(texts) == len(content) else _parts(content)
            echoed = {key: call[key] for key in ("call_id", "caller", "namespace") if call.get(key)}
            items.append({"type": "function_call_output", **echoed, "output": output})
        extras = [_parts(showable(context.content)) for context in contexts]
        return items + [{"type": "message", "role": "user", "content": extra} for extra in extras if extra]


def _is_ours(item: Json) -> bool:
    """Our tools are in no namespace. One that is loaded by tool search may have its own name as that."""
    return item.get("type") == "function_call" and item.get("namespace") in (None, "", item.get("name"))


def _parts(content: Sequence[ContentBlock]) -> list[Json]:
    return [
        {"type": "input_text", "text": openai_text(block.text)}
        if isinstance(block, TextBlock)
        else {"type": "input_image", "image_url": data_url(block), "detail": "auto"}
        for block in content
    ]
