"""``dsh-sched resume``: answer what a durable run waits for, and go on with it."""

import argparse
import difflib
from typing import Any, TextIO

import trio

from dsh_sched import AbortSignal, Answers, Batch, RunInfo

from .answer import add_answer_flags, answers_of
from .approval import TerminalApprover
from .batches import Durable, make_display, refusals_as_input_errors, run_and_report
from .errors import InputError
from .runs import own_runs
from .session import add_session_flags, open_session
from .stored import Beginning, Runs, add_store_flag, open_runs
from .streams import reserved_stdout


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "resume",
        help="answer a durable run, and go on with it",
        description="Go on with a run of `run --run-id`, given the flags that it began with. Without answers as flags, "
        "ask at the terminal. The exit codes are those of `run`.",
    )
    parser.add_argument("run_id", metavar="ID", help="the run, as `dsh-sched runs` lists it")
    add_store_flag(parser)
    parser.add_argument("--json", action="store_true", help="print the results as one JSON object")
    add_answer_flags(parser)
    parser.add_argument("--abort", action="store_true", help="instead, end the run for good")
    add_session_flags(parser)
    parser.set_defaults(handler=_handle, root=None)


def _handle(args: argparse.Namespace) -> int:
    answers = answers_of(args)
    if answers and args.abort:
        raise InputError("--abort takes no answers")
    has_root = args.root is not None
    args.root = args.root if has_root else "."
    with open_runs(args, create=False) as runs:
        run = _find(runs, args.run_id)
        now = runs.check_flags(run.run_id, args, has_root=has_root)
        with reserved_stdout() as output:
            return trio.run(_resume, args, runs, run, now, answers, output)


def _find(runs: Runs, run_id: str) -> RunInfo:
    known = {run.run_id: run for run in trio.run(own_runs, runs)}
    if run_id not in known:
        close = difflib.get_close_matches(run_id, known, n=1)
        advice = f"did you mean {close[0]!r}?" if close else "`dsh-sched runs --all` lists those that it has"
        raise InputError(f"the store has no run {run_id!r}; {advice}")
    return known[run_id]


async def _resume(
    args: argparse.Namespace, runs: Runs, run: RunInfo, beginning: Beginning, answers: Answers, output: TextIO
) -> int:
    display = make_display(args, output, bare=beginning.is_program)
    approver = TerminalApprover(display.quiet, can_defer=True)
    async with open_session(args, mode="both", approver=approver, store=runs.store) as scope:

        async def start(abort: AbortSignal) -> Batch:
            with refusals_as_input_errors():
                if args.abort:
                    return await scope.abort_run(run.run_id)
                if answers or run.state == "running":  # The latter will be refused, so nobody is asked in vain.
                    return await scope.resume(run.run_id, answers)
                pending = run.pending
                if any(item.arguments is None for item in pending):  # After a crash, the list leaves long ones out.
                    pending = (await scope.resume(run.run_id)).pending
                return await scope.resume(run.run_id, await approver.answer(pending))

        durable = Durable(run.run_id, runs.resume_command(run.run_id, beginning))
        return await run_and_report(scope, start, display, output if args.json else None, durable)
