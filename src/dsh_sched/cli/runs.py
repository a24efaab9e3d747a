"""``dsh-sched runs``: the durable runs of every agent in a store, and what each waits for."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

import trio

from dsh_sched import RunInfo
from dsh_sched._core.stores.index import COMMAND_AGENT, ENDED

from .agents import add_agent_flag, open_scope, path_text
from .batches import refusals_as_input_errors
from .escaping import escape, one_line
from .stored import Runs, add_store_flags, open_runs, pending_lines

_UNENDED = ("running", "suspended", "ready", "interrupted")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "runs",
        help="list the durable runs that wait",
        description="List every agent's runs that have not ended, oldest first, with what each waits for.",
    )
    add_store_flags(parser)
    add_agent_flag(parser, "list only those of this agent and those below it")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--all", action="store_true", help="list those that have ended too")
    which.add_argument("--state", choices=(*_UNENDED, *ENDED), help="list only those in this state")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the list as one JSON object")
    form.add_argument("--discard", metavar="ID", help="instead, forget this run, which must have ended")
    parser.set_defaults(handler=_handle)


def _handle(args: argparse.Namespace) -> int:
    with open_runs(args, create=False) as runs:
        if args.discard is not None:
            trio.run(_discard, runs, args.agent or (COMMAND_AGENT,), args.discard)
            return 0
        listed = trio.run(_list, runs, args.agent, [args.state] if args.all or args.state else _UNENDED)
        if args.json:
            print(json.dumps({"runs": [_json_form(run) for run in listed]}))
        elif listed:
            print("\n\n".join(_entries(runs, listed)))
        else:
            print("There are no such runs." if args.all or args.state else "No run is waiting.")
    return 0


async def own_runs(runs: Runs) -> list[RunInfo]:
    """The runs that ``dsh-sched run`` began."""
    async with open_scope(runs.store, [COMMAND_AGENT]) as scope:
        return await scope.runs()


async def _list(runs: Runs, path: Sequence[str], states: Sequence[Any]) -> list[RunInfo]:
    """Asking for each state reads none of the runs that have ended, which may be very many."""
    async with open_scope(runs.store, path) as scope:
        found = {(run.path, run.run_id): run for state in states for run in await scope.runs(below=True, state=state)}
    return sorted(found.values(), key=lambda run: run.created or 0)


async def _discard(runs: Runs, path: tuple[str, ...], run_id: str) -> None:
    async with open_scope(runs.store, path) as scope:
        with refusals_as_input_errors():
            await scope.discard_run(run_id)
    if path == (COMMAND_AGENT,):
        runs.forget_beginning(run_id)


def _json_form(run: RunInfo) -> dict[str, Any]:
    return {
        "runId": run.run_id,
        "path": run.path,
        "state": run.state,
        "created": run.created,
        "updated": run.updated,
        "pending": [item.to_json() for item in run.pending],
    }


def _entries(runs: Runs, listed: list[RunInfo]) -> list[str]:
    """Only the command's own runs can be resumed by it. The others need their application's tools."""
    beginnings = runs.beginnings()
    entries = []
    for run in listed:
        is_own = run.path == (COMMAND_AGENT,)
        agent = "  agent " + escape(path_text(run.path)).replace("\n", "\\n") if run.path else "  root scope"
        lines = [f"{one_line(run.run_id, 200)}  {run.state}{'' if is_own else agent}", *pending_lines(run.pending)]
        if is_own and run.state in ("suspended", "ready", "interrupted"):
            lines.append(f"  {runs.resume_command(run.run_id, beginnings.get(run.run_id))}")
        entries.append("\n".join(lines))
    return entries
