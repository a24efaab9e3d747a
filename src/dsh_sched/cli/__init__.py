"""The ``dsh-sched`` command."""

import argparse
import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Sequence

from dsh_sched.log import LogError

from .errors import InputError, complain

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    parser = argparse.ArgumentParser(
        prog="dsh-sched", description="Run an agent's tool calls: fast, in a safe order, under policy."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {importlib.metadata.version('dsh-sched')}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in ("run", "tools", "doctor", "log", "stress", "serve"):
        if importlib.util.find_spec(f"{__name__}.{name}"):
            importlib.import_module(f"{__name__}.{name}").add_parser(subparsers)
    args = parser.parse_args(argv)
    try:
        code: int = args.handler(args)
        sys.stdout.flush()
    except (InputError, LogError) as error:
        complain(str(error))
        return 2
    except BrokenPipeError:
        sys.stdout = None  # Or Python would flush it again at exit, and report that.
        return 141
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    return code
