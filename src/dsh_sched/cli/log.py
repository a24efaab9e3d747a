"""``dsh-sched log``: show, repair, draw or sum up an event log."""

import argparse
import json
import os
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from dsh_sched.log import repair_log

from .errors import InputError
from .escaping import escape, one_line
from .streams import reserved_stdout
from .user_tools import load_tools

_CARD_LINES = 20


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("log", help="show, repair, draw or sum up an event log")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add_action(name: str, summary: str, handler: object, *, nargs: str | None = None) -> Any:
        action = actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        action.add_argument("file", metavar="FILE", nargs=nargs, help="an event log")
        action.set_defaults(handler=handler)
        return action

    show = add_action("show", "replay the calls and sub-calls as cards, without running any", _show)
    show.add_argument(
        "--tools", metavar="FILE.py", action="append", default=[], help="use this file's presenters too; repeatable"
    )
    show.add_argument("--full", action="store_true", help=f"do not cut arguments and results at {_CARD_LINES} lines")
    add_action("repair", "drop a torn last line, and answer each call that a crash left open", _repair)
    trace = add_action("trace", "draw the calls of one or more logs on a timeline", _trace, nargs="+")
    trace.add_argument(
        "-o", "--output", metavar="OUT", required=True, help="a .html page, or a .json file in Chrome's trace format"
    )
    stats = add_action("stats", "count calls, failures, times and characters, by tool and by agent", _stats, nargs="+")
    stats.add_argument("--json", action="store_true", help="print one JSON object, with more figures")


def _show(args: argparse.Namespace) -> int:
    from rich.console import Console

    from dsh_sched.workspace import workspace_tools

    from .trace import replay, transcript

    with reserved_stdout() as output:
        tools = [
            *workspace_tools(".", write=True, shell=True, files=True),
            *(t for path in args.tools for t in load_tools(path)),
        ]
        by_name = {tool.name: tool for tool in tools}
        console, is_terminal, is_empty = Console(file=output, soft_wrap=True), output.isatty(), True
        for line in transcript(replay(args.file), by_name, None if args.full else _CARD_LINES):
            is_empty = False
            if is_terminal:
                console.print(line)
            else:
                print(line.plain, file=output)
        if is_empty:
            print("The log has no calls.", file=output)
    return 0


def _repair(args: argparse.Namespace) -> int:
    report = repair_log(args.file)
    if report.torn_bytes:
        print(f"Dropped a torn last line ({report.torn_bytes:,} bytes).")
    for event in report.answered:
        data = event["data"]
        call = one_line(f"{data.get('subCallId') or data['callId']} ({data['name']})")
        print(f"Answered {call} with {data['error']['code']}.")
    if not (report.torn_bytes or report.answered):
        print("The log is sound; there was nothing to repair.")
    return 0


def _stats(args: argparse.Namespace) -> int:
    from .trace import join_resumptions, replay, statistics, statistics_text

    figures = statistics(join_resumptions(call for path in _distinct_logs(args.file) for call in replay(path)))
    if args.json:
        print(json.dumps(figures, indent=2))
    elif figures["total"]["calls"]:
        print(*statistics_text(figures), sep="\n")
    else:
        print("The log has no calls.")
    return 0


def _distinct_logs(paths: list[str]) -> list[str]:
    """A log is read with its rotated files, which a wildcard may name as well."""
    named = {os.path.realpath(path): path for path in paths}
    return [path for real, path in named.items() if not _is_part_of_any(real, named)]


def _is_part_of_any(path: str, logs: Container[str]) -> bool:
    part = re.fullmatch(r"(.*)\.(\d+|next)", path, re.DOTALL)
    return part is not None and part[1] in logs


def _trace(args: argparse.Namespace) -> int:
    from .trace import chrome_trace, join_resumptions, replay, timeline_page, with_strays_adopted

    output = Path(args.output)
    suffix = output.suffix.lower()
    if suffix not in (".html", ".json"):
        raise InputError(f"-o {args.output}: name a .html file for a page, or a .json file for Chrome's trace format")
    if output.exists() and any(map(output.samefile, args.file)):
        raise InputError(f"-o {args.output}: that is the log itself; name another file")
    logs = _distinct_logs(args.file)
    calls = list(join_resumptions(with_strays_adopted([call for path in logs for call in replay(path)])))
    title = Path(logs[0]).name + (f" and {len(logs) - 1:,} more" if logs[1:] else "")
    text = timeline_page(calls, title) if suffix == ".html" else chrome_trace(calls)
    output.touch(0o600)  # As private as the log that it quotes.
    output.write_text(text, "utf-8")
    print(f"Wrote {escape(args.output)}")
    return 0
