"""``dsh-sched run``: one batch, program or assistant message."""

import argparse
import json
import signal
from collections.abc import AsyncIterator
from typing import Any, TextIO

import trio

from dsh_sched import AbortSignal, ToolExecution, ToolExecutionResult

from .approval import TerminalApprover
from .errors import InputError, complain
from .inputs import Work, read_work
from .session import STOP_SIGNALS, add_session_flags, open_session
from .streams import reserved_stdout


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a batch of calls, a program or an assistant message",
        description="Run the calls in FILE. Exits with 0 if all succeeded, 1 if one failed, and 2 for bad input.",
    )
    parser.add_argument(
        "file",
        metavar="FILE",
        help='a .py program; a JSON array or JSON Lines of {"id", "name", "arguments"}; an OpenAI or Anthropic '
        "assistant message; or - for standard input",
    )
    parser.add_argument("--json", action="store_true", help="print the results as one JSON object")
    parser.add_argument("--stop-on-error", action="store_true", help="once a call fails, skip those not yet started")
    add_session_flags(parser)
    parser.set_defaults(handler=_handle)


def _handle(args: argparse.Namespace) -> int:
    work = read_work(args.file)
    with reserved_stdout() as output:
        return trio.run(_run, args, work, output)


async def _run(args: argparse.Namespace, work: Work, output: TextIO) -> int:
    from .display import Display

    display = Display(None if args.json else output, bare=work.is_program)
    abort = AbortSignal()
    results: list[dict[str, Any]] = []

    def keep(execution: ToolExecution, result: ToolExecutionResult) -> None:
        if execution.parent is None:
            results.append(_json_form(execution, result))

    async def abort_on(signals: AsyncIterator[int]) -> None:
        async for number in signals:
            display.stopping = True
            abort.abort(signal.Signals(number))

    async with open_session(args, mode="both", approver=TerminalApprover(display.quiet)) as scope:
        if work.is_program and scope.mode == "native":
            raise InputError('a program cannot run in mode "native"; give --mode both')
        calls = work.calls(scope)
        scope.on("tools/result", keep)
        display.watch(scope, len(calls))
        try:
            with trio.open_signal_receiver(*STOP_SIGNALS) as signals:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(abort_on, signals)
                    nursery.start_soon(display.animate)
                    await scope.run_batch(calls, signal=abort, stop_on_error=args.stop_on_error)
                    nursery.cancel_scope.cancel()
        except* SystemExit:
            complain("a tool called sys.exit(), which stopped the batch")
        finally:
            display.print_cards()
            if args.json:
                print(json.dumps({"results": results}), file=output, flush=True)
    if isinstance(abort.reason, signal.Signals):
        return 128 + abort.reason
    return int(any(result["isError"] for result in results))


def _json_form(execution: ToolExecution, result: ToolExecutionResult) -> dict[str, Any]:
    form = {
        "callId": execution.call_id,
        "name": execution.name,
        "isError": result.is_error,
        "content": [block.to_json() for block in result.content],
    }
    if result.error is None:
        return {**form, "value": result.value}
    info = {} if result.error.info is None else result.error.info.to_json()
    return {**form, "error": {"message": result.error.message, **info}}
