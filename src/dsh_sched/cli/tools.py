"""``dsh-sched tools``: what a call or a program can use."""

import argparse
import json
from typing import Any, TextIO

import attrs
import trio

from dsh_sched import ToolSchema

from .escaping import escape, one_line
from .session import add_session_flags, open_session
from .streams import reserved_stdout


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "tools", help="list the tools", description="List the tools that `run` would have with the same flags."
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--sdk", action="store_true", help="print the prompt that declares the tools to programs")
    form.add_argument("--json", action="store_true", help="print each tool's name, description and JSON Schema")
    add_session_flags(parser)
    parser.set_defaults(handler=_tools)


def _tools(args: argparse.Namespace) -> int:
    with reserved_stdout() as output:
        trio.run(_list, args, output)
    return 0


async def _list(args: argparse.Namespace, output: TextIO) -> None:
    async with open_session(args, mode="both", approver=None) as scope:
        if args.sdk:
            text = escape(scope.sdk_prompt()).removesuffix("\n")
        elif args.json:
            text = json.dumps({"tools": [attrs.asdict(schema) for schema in scope.schemas()]})
        else:
            text = "\n".join(map(_entry, scope.schemas()))
    print(text, file=output)


def _entry(schema: ToolSchema) -> str:
    required = schema.parameters.get("required", ())
    names = ", ".join(name + "?" * (name not in required) for name in schema.parameters.get("properties", ()))
    summary = one_line(schema.description.strip().split("\n\n")[0], 300)
    return one_line(f"{schema.name}({names})", 1_000) + (f"\n    {summary}" if summary else "")
