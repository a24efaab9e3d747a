"""``dsh-sched serve``: an MCP server on standard input and output."""

import argparse
import contextlib
import importlib.util
import os
import signal
from typing import Any

import trio

from dsh_sched.mcp import serve

from .errors import InputError, complain
from .session import STOP_SIGNALS, SWITCHES, add_session_flags, open_session
from .streams import reserved_stdout

# What the description of run_code holds besides declarations.
_INSTRUCTION_CHARS = 2000


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "serve",
        help="offer the tools to an MCP client, on standard input and output",
        description="Be an MCP server on stdio. In the default mode, ptc, the client gets run_code over all the tools.",
    )
    add_session_flags(parser, default_root=None)
    parser.add_argument(
        "--max-description-chars",
        metavar="N",
        type=_description_limit,
        default=2048,
        help="the longest tool description that the client passes on whole (default: %(default)s, as in Claude Code)",
    )
    parser.add_argument("--session", action="store_true", help="keep variables from one program to the next")
    parser.set_defaults(handler=_handle)


def _description_limit(text: str) -> int:
    if not text.isdecimal() or int(text) < 256:
        raise argparse.ArgumentTypeError(f"it must be a whole number of at least 256, not {text!r}")
    return int(text)


def _handle(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("mcp") is None:
        raise InputError('serve needs the mcp extra: pip install ".[mcp]"')
    if args.root is None and (needless := [f"--{switch}" for switch in SWITCHES if getattr(args, switch)]):
        raise InputError(f"{needless[0]} needs --root DIR: serve has no file tools without it")
    # A tool, or a process that it starts, must neither eat a request nor write among the answers.
    stdin = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    with reserved_stdout() as output:
        return trio.run(_serve, args, stdin, output.fileno())


async def _serve(args: argparse.Namespace, stdin: int, stdout: int) -> int:
    code = 0
    lifetime, token = trio.CancelScope(), trio.lowlevel.current_trio_token()

    def stop(number: int, frame: object) -> None:
        nonlocal code
        code = 128 + number
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(lifetime.cancel)

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    limit = args.max_description_chars
    # The runtime offers its search only once the declarations are past its own budget.
    max_prompt_chars = max(1, limit - _INSTRUCTION_CHARS)
    with lifetime:
        async with open_session(
            args, mode="ptc", approver=None, max_prompt_chars=max_prompt_chars, spills=True
        ) as scope:
            try:
                await serve(scope, stdin=stdin, stdout=stdout, max_description_chars=limit, session=args.session)
            except* SystemExit:
                complain("a tool called sys.exit(), which stopped the server")
                code = 1
    return code
