"""``dsh-sched run``: one batch, program or assistant message."""

import argparse
import contextlib
from typing import Any, TextIO

import trio

from dsh_sched import AbortSignal, Batch
from dsh_sched._core.stores.index import ENDED

from .approval import TerminalApprover
from .batches import Durable, make_display, refusals_as_input_errors, run_and_report
from .errors import InputError
from .inputs import Work, read_work
from .runs import own_runs
from .session import add_session_flags, open_session
from .stored import Beginning, Runs, add_store_flag, open_runs
from .streams import reserved_stdout


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a batch of calls, a program or an assistant message",
        description="Run the calls in FILE. Exits with 0 if all succeeded, 1 if one failed, 2 for bad input, "
        "and 3 if a durable run waits for an answer.",
    )
    parser.add_argument(
        "file",
        metavar="FILE",
        help='a .py program; a JSON array or JSON Lines of {"id", "name", "arguments"}; an OpenAI or Anthropic '
        "assistant message; or - for standard input",
    )
    parser.add_argument("--json", action="store_true", help="print the results as one JSON object")
    parser.add_argument("--stop-on-error", action="store_true", help="once a call fails, skip those not yet started")
    parser.add_argument("--run-id", metavar="ID", help="make the run durable, so that it can wait and be resumed")
    add_store_flag(parser)
    add_session_flags(parser)
    parser.set_defaults(handler=_handle, root=None)


def _handle(args: argparse.Namespace) -> int:
    if args.store is not None and args.run_id is None:
        raise InputError("--store needs --run-id, the name under which the run is kept")
    if args.run_id is not None and not args.run_id.strip():
        raise InputError("--run-id must not be blank")
    has_root = args.root is not None
    args.root = args.root if has_root else "."
    work = read_work(args.file)
    stored = contextlib.nullcontext() if args.run_id is None else open_runs(args, create=True)
    with stored as runs, reserved_stdout() as output:
        if runs is not None and trio.run(_is_unfinished, runs, args.run_id):
            runs.check_flags(args.run_id, args, has_root=has_root)
        return trio.run(_run, args, work, runs, output)


async def _is_unfinished(runs: Runs, run_id: str) -> bool:
    return any(run.run_id == run_id and run.state not in ENDED for run in await own_runs(runs))


async def _run(args: argparse.Namespace, work: Work, runs: Runs | None, output: TextIO) -> int:
    display = make_display(args, output, bare=work.is_program)
    approver = TerminalApprover(display.quiet, can_defer=runs is not None)
    async with open_session(args, mode="both", approver=approver, store=runs.store if runs else None) as scope:
        if work.is_program and scope.mode == "native":
            raise InputError('a program cannot run in mode "native"; give --mode both')
        calls = work.calls(scope)
        durable = None
        if runs is not None:
            beginning = Beginning.of(args, is_program=work.is_program)
            if args.run_id not in [run.run_id for run in await scope.runs()]:
                runs.note_beginning(args.run_id, beginning)
            durable = Durable(args.run_id, runs.resume_command(args.run_id, beginning))

        async def start(abort: AbortSignal) -> Batch:
            with refusals_as_input_errors():
                return await scope.run_batch(calls, signal=abort, stop_on_error=args.stop_on_error, run_id=args.run_id)

        return await run_and_report(scope, start, display, output if args.json else None, durable)
