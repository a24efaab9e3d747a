"""Running the calls of one reply. Each provider supplies a `Reply`, which knows its shapes and does no I/O."""

import abc
import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from typing import Any, ClassVar, Generic, TypeAlias, TypedDict, TypeVar, Unpack

import anyio
import attrs

from .. import AbortSignal, Batch, Scope, ToolCall, ToolExecutionResult, ToolExecutionToken, UserMessage
from ._names import real_name
from ._stringified import decoded
from ._wire import Json, expect, plain, sendable

_A = TypeVar("_A")
Events: TypeAlias = AsyncIterable[object] | Iterable[object]
Answered: TypeAlias = Sequence[tuple[Json, ToolExecutionResult]]


class BatchOptions(TypedDict, total=False):
    """As for `Scope.run_batch`."""

    signal: AbortSignal | None
    parent: ToolExecutionToken | None
    stop_on_error: bool


@attrs.frozen
class Turn(Generic[_A]):
    """Add ``assistant`` to the history, and then ``messages``, which is empty if no tool was called."""

    assistant: _A
    messages: list[Any]
    batch: Batch


class BrokenStreamError(Exception):
    """The stream failed or ended early. ``turn`` has what arrived whole, with every call in it answered."""

    def __init__(self, message: str, turn: Turn[Any]) -> None:
        super().__init__(message)
        self.turn = turn


class Reply(abc.ABC, Generic[_A]):
    """One reply of the model, read whole or event by event."""

    id_key: ClassVar[str]

    def __init__(self) -> None:
        self.finished = False
        # The calls that may start, in order, each with the part of the assistant message that holds its id.
        self.requests: list[tuple[Json, ToolCall]] = []

    @abc.abstractmethod
    def read(self, message: Any) -> None: ...

    @abc.abstractmethod
    def feed(self, event: Json) -> None: ...

    @abc.abstractmethod
    def assistant(self) -> _A:
        """What has arrived, less any part that cannot be sent back unfinished."""

    @abc.abstractmethod
    def answers(self, answered: Answered, contexts: Sequence[UserMessage]) -> list[Json]: ...

    def request(self, part: Json, name: object, text: str, *, cut_off: bool) -> None:
        call_id = expect(part.get(self.id_key) or "", str, f"a tool call's {self.id_key}")
        name = expect(name, str, "a tool call's name")
        if cut_off:
            call = ToolCall.malformed(call_id, name, "the reply was cut off before they were complete")
        else:
            call = ToolCall.from_json(call_id, name, text)
        self.requests.append((part, call))


def read_calls(reply: Reply[Any], scope: Scope, message: object) -> list[ToolCall]:
    reply.read(plain(message))
    return [_resolved(scope, call) for _, call in reply.requests]


async def run_whole(reply: Reply[_A], scope: Scope, message: object, **options: Unpack[BatchOptions]) -> Turn[_A]:
    return _turn(reply, await scope.run_batch(read_calls(reply, scope, message), **options))


async def run_streamed(reply: Reply[_A], scope: Scope, events: Events, **options: Unpack[BatchOptions]) -> Turn[_A]:
    if not isinstance(events, (AsyncIterable, Iterable)) or isinstance(events, dict) or hasattr(events, "model_dump"):
        raise TypeError(f"run_stream takes a stream of events, not {type(events).__name__}; run takes a whole reply")
    signal, fault = options.get("signal") or AbortSignal(), None

    def on_event(event: object) -> None:
        try:
            reply.feed(expect(plain(event), dict, "an event"))
        finally:
            for _, call in reply.requests[len(batch.calls) :]:
                batch.submit(_resolved(scope, call))

    try:
        async with scope.open_batch(**options) as batch:
            fault = await _consume(events, on_event, signal)
            if fault is not None and not isinstance(fault, Exception):
                raise fault
            if not reply.finished and not signal.aborted:
                fault = fault or EOFError("it ended before the reply was complete")
                raise fault  # Through the batch, which aborts and drains.
    except Exception as error:
        if error is not fault:
            raise
        raise BrokenStreamError(f"the stream broke: {error!r}", _turn(reply, batch)) from error
    return _turn(reply, batch)


async def _consume(events: Events, on_event: Callable[[object], None], signal: AbortSignal) -> BaseException | None:
    """Read until the end or an abort. A failure is returned, since the task group would wrap it."""

    async def stop_on_abort() -> None:
        await signal.wait()
        group.cancel_scope.cancel()

    fault = None
    async with anyio.create_task_group() as group, contextlib.AsyncExitStack() as stack:
        group.start_soon(stop_on_abort)
        stack.callback(group.cancel_scope.cancel)
        iterator = aiter(events) if isinstance(events, AsyncIterable) else _from_thread(events)
        if hasattr(iterator, "aclose"):
            stack.push_async_callback(iterator.aclose)
        try:
            async for event in iterator:
                on_event(event)
                if signal.aborted:
                    break
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            fault = error
    return fault


async def _from_thread(events: Iterable[object]) -> AsyncIterator[object]:
    """A blocking read cannot be interrupted, so an abort leaves it to end when the caller closes the stream."""
    iterator, end = iter(events), object()
    while (event := await anyio.to_thread.run_sync(next, iterator, end, abandon_on_cancel=True)) is not end:
        yield event


def _resolved(scope: Scope, call: ToolCall) -> ToolCall:
    name = real_name(scope, call.name)
    definition = scope.get(name)
    arguments = call.arguments if definition is None else decoded(call.arguments, definition.parameters)
    return ToolCall(call.call_id, name, arguments)


def _turn(reply: Reply[_A], batch: Batch) -> Turn[_A]:
    parts = [part for part, _ in reply.requests]
    for part, call in zip(parts, batch.calls, strict=True):
        part[reply.id_key] = call.call_id
    messages = reply.answers(list(zip(parts, batch.results, strict=True)), batch.contexts) if parts else []
    return Turn(sendable(reply.assistant()), sendable(messages), batch)
