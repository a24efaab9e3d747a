"""The ``dsh-sched`` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from dsh_sched import __version__
from dsh_sched.log import LogError
from dsh_sched.store import RunBusyError, StoreError

from . import answer, doctor, log, login, purge, resume, run, runs, serve, stress, tools
from .errors import InputError, complain

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code. It takes over the process's standard output and signals."""
    parser = argparse.ArgumentParser(
        prog="dsh-sched", description="Run an agent's tool calls: fast, in a safe order, under policy."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (run, resume, runs, answer, purge, tools, doctor, log, stress, serve, login):
        command.add_parser(subparsers)
    args = parser.parse_args(argv)
    try:
        code: int = args.handler(args)
        sys.stdout.flush()
    except* BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python would flush again at exit, and report that.
        code = 141
    except* (InputError, LogError, OSError, RunBusyError, StoreError) as errors:
        complain(_message(errors))
        code = 2
    except* KeyboardInterrupt:
        code = 130
    return code


def _message(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return _message(error.exceptions[0])
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return str(error)
