"""Running one batch for a person or a script: the live view, stop signals, the output and the exit code."""

import argparse
import contextlib
import json
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any, TextIO

import attrs
import trio

from dsh_sched import AbortSignal, Batch, Scope, ToolCall, ToolExecution, ToolExecutionResult

from .errors import InputError, complain
from .session import STOP_SIGNALS
from .stored import pending_lines

if TYPE_CHECKING:
    from .display import Display

SUSPENDED_EXIT = 3


@attrs.frozen
class Durable:
    run_id: str
    resume_command: str


def make_display(args: argparse.Namespace, output: TextIO, *, bare: bool) -> "Display":
    from .display import Display  # Rich is slow to load.

    return Display(None if args.json else output, bare=bare)


@contextlib.contextmanager
def refusals_as_input_errors() -> Iterator[None]:
    """The library raises these for an unknown run, other calls under its id, or a wrong or late answer."""
    try:
        yield
    except (LookupError, ValueError) as error:
        raise InputError(str(error)) from None


async def run_and_report(
    scope: Scope,
    start: Callable[[AbortSignal], Awaitable[Batch]],
    display: "Display",
    json_output: TextIO | None,
    durable: Durable | None = None,
) -> int:
    """Returns the exit code. A stop signal aborts an ordinary batch, and leaves a durable one to be resumed."""
    abort = AbortSignal()
    stopped_by: int | None = None
    batch: Batch | None = None
    results: list[dict[str, Any]] = []  # For when no batch is returned.

    def keep(execution: ToolExecution, result: ToolExecutionResult) -> None:
        if execution.parent is None:
            results.append(_json_form(execution, result))

    async def stop_on(signals: AsyncIterator[int]) -> None:
        nonlocal stopped_by
        async for number in signals:
            display.stopping = True
            stopped_by = stopped_by or number
            if durable:
                interruption.cancel()
            else:
                abort.abort(signal.Signals(number))

    scope.on("tools/result", keep)
    display.watch(scope)
    interruption = trio.CancelScope()
    try:
        with trio.open_signal_receiver(*STOP_SIGNALS) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(stop_on, signals)
                nursery.start_soon(display.animate)
                with interruption:
                    batch = await start(abort)
                nursery.cancel_scope.cancel()
    except* SystemExit:
        complain("a tool called sys.exit(), which stopped the batch")
    finally:
        if batch is not None and durable:
            results[:] = map(_json_form, batch.calls, batch.results)
            display.add_recorded(scope, batch)
        display.print_cards()
        is_suspended = durable is not None and (batch is None or batch.suspended)
        if json_output is not None and (results or batch or stopped_by or not durable):
            report: dict[str, Any] = {"results": results}
            if durable:
                pending = [item.to_json() for item in batch.pending] if batch else []
                report |= {"runId": durable.run_id, "suspended": is_suspended, "pending": pending}
            print(json.dumps(report), file=json_output, flush=True)
    if durable and is_suspended:
        for line in pending_lines(batch.pending if batch else []):
            print(line, file=sys.stderr)
        complain(f"the run is {'suspended' if batch else 'interrupted'}. To go on:")
        print(f"  {durable.resume_command}", file=sys.stderr)
    if stopped_by is not None:
        return 128 + stopped_by
    return SUSPENDED_EXIT if is_suspended else int(any(result["isError"] for result in results))


def _json_form(call: ToolCall | ToolExecution, result: ToolExecutionResult) -> dict[str, Any]:
    form = {
        "callId": call.call_id,
        "name": call.name,
        "isError": result.is_error,
        "content": [block.to_json() for block in result.content],
    }
    if result.error is None:
        return {**form, "value": result.value}
    info = {} if result.error.info is None else result.error.info.to_json()
    return {**form, "error": {"message": result.error.message, **info}}
