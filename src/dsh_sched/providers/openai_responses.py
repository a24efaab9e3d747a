"""OpenAI's Responses API. A turn's ``assistant`` is the list of output items."""

from collections.abc import Sequence
from typing import Any, Unpack

from .. import ContentBlock, Scope, TextBlock, ToolCall, UserMessage
from ._names import declared
from ._turn import Answered, BatchOptions, Events, Reply, Turn, read_calls, run_streamed, run_whole
from ._wire import NO_OUTPUT, Json, argument_text, data_url, expect, objects, showable, whole_object

__all__ = ["calls", "run", "run_stream", "tools"]

_COMPLETE = (None, "completed")


def tools(scope: Scope) -> list[Any]:
    """The request's ``tools``. They are not strict, since that would make every parameter required."""
    return [
        {"type": "function", "name": t.name, "description": t.description, "parameters": t.parameters, "strict": False}
        for t in declared(scope)
    ]


def calls(scope: Scope, message: object) -> list[ToolCall]:
    """The calls that `run` would make. Raises `ValueError` for a message of another shape."""
    return read_calls(_ResponsesReply(), scope, message)


async def run(scope: Scope, message: object, **options: Unpack[BatchOptions]) -> Turn[list[Any]]:
    """Answer the function calls of a response, or of its list of output items."""
    return await run_whole(_ResponsesReply(), scope, message, **options)


async def run_stream(scope: Scope, events: Events, **options: Unpack[BatchOptions]) -> Turn[list[Any]]:
    """Start each call once its arguments are complete. A broken stream aborts, drains and raises."""
    return await run_streamed(_ResponsesReply(), scope, events, **options)


class _ResponsesReply(Reply[list[Any]]):
    id_key = "call_id"

    def __init__(self) -> None:
        super().__init__()
        self._items: dict[int, Json] = {}  # Those that are complete, by their place in the output.
        self._held: dict[int, Json] = {}

    def read(self, message: Any) -> None:
        response = {"output": message} if isinstance(message, list) else expect(message, dict, "a response")
        if response.get("status") in ("queued", "in_progress"):
            raise ValueError(f"the response is still {response['status']}; wait for it to end")
        self._finish(expect(response.get("output"), list, "a response's output"), response.get("status"))

    def feed(self, event: Json) -> None:
        match event.get("type"):
            case "response.output_item.done":
                if (index := event["output_index"]) in self._items or index in self._held:
                    raise ValueError(f"output item {index} came twice")
                self._held[index] = event["item"]
                self._release(ended=False, cut_short=False)
            case "response.completed" | "response.incomplete" as kind:
                self._finish(event["response"].get("output"), kind.removeprefix("response."))
            case "response.failed":
                raise ValueError(f"the server reported {event['response'].get('error')}")
            case "error":
                raise ValueError(f"the server reported {event.get('message') or event}")

    def _finish(self, output: object, status: object) -> None:
        items = objects(output, "the output items")
        if len(items) > len(self._items) + len(
            self._held
        ):  # Else a server that numbers them oddly would run one twice.
            self._held |= {index: item for index, item in enumerate(items) if index not in self._items}
        self._release(ended=True, cut_short=status not in _COMPLETE)
        self.finished = True

    def _release(self, *, ended: bool, cut_short: bool) -> None:
        """Take items in order. Only the end tells whether a last call's blank arguments were cut off."""
        while self._held:
            index = min(self._held)
            item = self._held[index]
            if not ended and index > len(self._items):
                return
            if expect(item.get("type"), str, "an output item's type") == "function_call":
                text = argument_text(item)
                doubtful = len(self._held) == 1 and whole_object(text) is None
                if doubtful and not ended:
                    return
                cut_off = item.get("status") not in _COMPLETE or (doubtful and cut_short)
                self.request(item, item.get("name"), text, cut_off=cut_off)
            self._items[index] = self._held.pop(index)

    def assistant(self) -> list[Json]:
        items = [item for _, item in sorted(self._items.items())]
        while not self.finished and items and items[-1]["type"] == "reasoning":
            items.pop()  # It is valid only with the item that it led to.
        return [{key: value for key, value in item.items() if (key, value) != ("status", None)} for item in items]

    def answers(self, answered: Answered, contexts: Sequence[UserMessage]) -> list[Json]:
        items: list[Json] = []
        for call, result in answered:
            content = showable(result.content)
            texts = [block.text for block in content if isinstance(block, TextBlock)]
            output = ("\n".join(texts) or NO_OUTPUT) if len(texts) == len(content) else _parts(content)
            echoed = {key: call[key] for key in ("call_id", "caller", "namespace") if call.get(key)}
            items.append({"type": "function_call_output", **echoed, "output": output})
        extras = [_parts(showable(context.content)) for context in contexts]
        return items + [{"type": "message", "role": "user", "content": extra} for extra in extras if extra]


def _parts(content: Sequence[ContentBlock]) -> list[Json]:
    return [
        {"type": "input_text", "text": block.text}
        if isinstance(block, TextBlock)
        else {"type": "input_image", "image_url": data_url(block), "detail": "auto"}
        for block in content
    ]
