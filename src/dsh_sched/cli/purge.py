"""``dsh-sched purge``: erase a tenant's records, or everyone's old ones."""

import argparse
import datetime
import json
import re
import time
from typing import Any

import trio

from .agents import add_agent_flag, open_scope
from .errors import InputError
from .stored import Runs, add_store_flags, open_runs

_SECONDS = {"h": 3_600, "d": 86_400}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "purge",
        help="erase stored runs and sessions",
        description="Erase runs and sessions for good, also those that wait. Give --agent, --before or both.",
    )
    add_store_flags(parser)
    add_agent_flag(parser, "erase only those of this agent and those below it")
    parser.add_argument(
        "--before",
        metavar="WHEN",
        type=_moment,
        help="erase only what had ended or lain idle by then: an age such as 30d or 12h, or an ISO 8601 date or time",
    )
    parser.add_argument("--json", action="store_true", help="print how many were erased as one JSON object")
    parser.set_defaults(handler=_handle)


def _moment(text: str) -> float:
    if age := re.fullmatch(r"([0-9]{1,6})([hd])", text):
        return time.time() - int(age[1]) * _SECONDS[age[2]]
    try:
        moment = datetime.datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError("give an age such as 30d or 12h, or a date such as 2025-01-31") from None
    if moment > time.time():
        raise argparse.ArgumentTypeError("that time is in the future, so it would erase everything")
    return moment


def _handle(args: argparse.Namespace) -> int:
    if not args.agent and args.before is None:
        raise InputError("say what to erase, with --agent PATH, --before WHEN or both")
    with open_runs(args, create=False) as runs:
        erased = trio.run(_purge, runs, args.agent, args.before)
    print(json.dumps({"erased": erased}) if args.json else f"Erased {erased:,} record{'s' * (erased != 1)}.")
    return 0


async def _purge(runs: Runs, path: tuple[str, ...], before: float | None) -> int:
    async with open_scope(runs.store, path) as scope:
        return await scope.purge(before=before)
