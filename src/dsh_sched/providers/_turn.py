"""Running the calls of one reply, whole or streamed.

A streamed call can no longer change when its arguments are whole and the model has gone on to the next call or block,
or in Responses, when its item is done. ``{}`` may be a placeholder, so unless the tool takes no arguments, it waits for
the end, and in Chat Completions counts as cut off at the token limit. Some servers send a call again, or all its
arguments so far in each delta, so in a stream, one id with the same name and arguments is one call.
"""

import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from typing import Any, Generic, TypeAlias, TypedDict, TypeVar

import anyio
import attrs

from .. import AbortSignal, Answers, Batch, Scope, ToolCall, ToolExecutionToken
from ._reply import Reply
from ._wire import expect, is_large, plain, sendable

_A = TypeVar("_A")
_T = TypeVar("_T")
Events: TypeAlias = AsyncIterable[object] | Iterable[object]


class BatchOptions(TypedDict, total=False):
    """As for `Scope.run_batch`. Every provider's ``run`` and ``run_stream`` take these, and pass them on."""

    signal: AbortSignal | None
    parent: ToolExecutionToken | None
    stop_on_error: bool
    run_id: str | None
    answers: Answers | None


@attrs.frozen
class Turn(Generic[_A]):
    """Add ``assistant`` to the history, and then ``messages``, which is empty if no tool was called.

    It is also empty if ``batch.suspended``. Keep the reply, and run it again under its ``run_id`` with the answers.

    ``stop_reason`` is the API's own word for why the reply ended, if it gave one.
    """

    assistant: _A
    messages: list[Any]
    batch: Batch
    stop_reason: str | None = None


class BrokenStreamError(Exception):
    """The stream failed or ended early. ``turn`` has what arrived whole, with every call in it answered."""

    def __init__(self, message: str, turn: Turn[Any]) -> None:
        super().__init__(message)
        self.turn = turn


def read_calls(reply: Reply[Any], message: object) -> list[ToolCall]:
    reply.read(plain(message))
    return [call for _, call in reply.requests]


async def run_whole(reply: Reply[_A], scope: Scope, message: object, options: BatchOptions) -> Turn[_A]:
    _check_options(options)
    if not is_large(message):
        return _turn(reply, await scope.run_batch(read_calls(reply, message), **options))
    batch = await scope.run_batch(await _off_loop(lambda: read_calls(reply, message)), **options)
    return await _off_loop(lambda: _turn(reply, batch))


async def _off_loop(function: Callable[[], _T]) -> _T:
    """With no thread to be had it is called here, as a stall is better than a lost turn."""
    has_started = False

    def start() -> _T:
        nonlocal has_started
        has_started = True
        return function()

    try:
        # A limiter of its own, or it would queue behind the host's blocking work.
        return await anyio.to_thread.run_sync(start, limiter=anyio.CapacityLimiter(1))
    except RuntimeError:
        if has_started:
            raise
    return function()


async def run_streamed(
    reply: Reply[_A], scope: Scope, events: Events, eager: bool | None, options: BatchOptions
) -> Turn[_A]:
    """With ``eager=None``, calls start early up to the first that may have effects, as none overtakes another."""
    _check_options(options)
    if not isinstance(events, (AsyncIterable, Iterable)) or isinstance(events, dict) or hasattr(events, "model_dump"):
        raise TypeError(f"run_stream takes a stream of events, not {type(events).__name__}; run takes a whole reply")
    signal = options.get("signal") or AbortSignal()
    unwanted = AbortSignal()  # Stops the calls of a reply that broke off or was withdrawn.
    fault: BaseException | None = None
    mismatch: ValueError | None = None  # The durable run has other calls, and must be left as it is.

    def submit(release: Callable[[], None], signal: AbortSignal | None) -> None:
        nonlocal mismatch
        try:
            release()
        finally:
            try:
                for _, call in reply.requests[len(batch.calls) :]:
                    batch.submit(call, signal=signal)
            except ValueError as error:
                mismatch = error
                raise

    def on_event(event: object) -> None:
        reply.feed(expect(plain(event), dict, "an event"))
        if reply.is_withdrawn:
            unwanted.abort()
        elif eager is not False:
            submit(lambda: reply.release_early(bool(eager)), unwanted)

    try:
        async with scope.open_batch(**options) as batch:
            fault = await _consume(events, on_event, signal)
            if mismatch is not None:
                raise mismatch
            if fault is not None and not isinstance(fault, Exception):
                raise fault
            if not reply.finished:
                unwanted.abort()
            try:
                submit(reply.release_rest, None if reply.finished else unwanted)
            except ValueError as error:  # A call of the wrong shape.
                if error is mismatch:
                    raise
                reply.finished = False
                unwanted.abort()
                fault = fault or error
            if not reply.finished and not signal.aborted:
                fault = fault or EOFError("it ended before the reply was complete")
                if options.get("run_id") is None:
                    raise fault  # Through the batch, which aborts and drains. A durable one would only be suspended.
        if fault is not None and not reply.finished and not signal.aborted:
            raise fault
    except Exception as error:
        if error is not fault or error is mismatch:
            raise
        raise BrokenStreamError(f"the stream broke: {error!r}", _turn(reply, batch)) from error
    return _turn(reply, batch)


def _check_options(options: BatchOptions) -> None:
    """A batch takes more, such as ``ordered``, under which a turn could not be put together once its tools had run."""
    known = BatchOptions.__annotations__
    for name in options:
        if name not in known:
            raise TypeError(f"unexpected keyword argument {name!r}; the batch's options here are {', '.join(known)}")


async def _consume(events: Events, on_event: Callable[[object], None], signal: AbortSignal) -> BaseException | None:
    """Read until the end or an abort. A failure is returned, since the task group would wrap it."""

    async def stop_on_abort() -> None:
        await signal.wait()
        group.cancel_scope.cancel()

    fault = None
    async with anyio.create_task_group() as group, contextlib.AsyncExitStack() as stack:
        group.start_soon(stop_on_abort)
        stack.callback(group.cancel_scope.cancel)
        iterator = aiter(events) if isinstance(events, AsyncIterable) else _from_iterable(events)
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


async def _from_iterable(events: Iterable[object]) -> AsyncIterator[object]:
    """A blocking read cannot be interrupted, so an abort leaves it to end when the caller closes the stream."""
    iterator, end = iter(events), object()
    while True:
        if isinstance(events, Sequence):  # It cannot block.
            await anyio.lowlevel.checkpoint()
            event = next(iterator, end)
        else:
            event = await anyio.to_thread.run_sync(next, iterator, end, abandon_on_cancel=True)
        if event is end:
            return
        yield event


def _turn(reply: Reply[_A], batch: Batch) -> Turn[_A]:
    parts = [part for part, _ in reply.requests]
    for part, call in zip(parts, batch.calls, strict=True):
        part[reply.id_key] = call.call_id
    answered = [] if batch.suspended else list(zip(parts, batch.results, strict=True))
    messages = reply.answers(answered, batch.contexts) if answered else []
    return Turn(sendable(reply.assistant()), sendable(messages), batch, reply.stop_reason)
