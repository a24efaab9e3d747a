"""The command's durable runs: their store, the flags that each began with, and how one that waits is shown.

A run that was resumed without its ``--config`` would go on under no rules, and one without its ``--tools`` would
fail its calls for good. So its flags are noted beside it, and must be given again. They are only ever compared and
shown: others may be able to write the store, so it must not be able to name code to run.
"""

import argparse
import collections
import contextlib
import json
import os
import shlex
from collections.abc import Iterator, Sequence

import attrs

from dsh_sched import Pending
from dsh_sched._core.stores.holding import discard, holding
from dsh_sched._core.stores.index import COMMAND_SCOPE
from dsh_sched.store import RunStore, StoreError, open_store

from .approval import describe_pending
from .config import is_url, read_config
from .errors import InputError
from .escaping import escape, one_line
from .session import SWITCHES

_ANSWER_FLAGS = {
    "approval": "--allow {}, or --reject",
    "unknown": "--retry {}, or --fail, or --resolve",
    "input": "--resolve {} JSON, or --reject",
    "blocked": "--reject {}, or resume the run where it can go on",
}
_VERSION = 1


@attrs.frozen
class Beginning:
    """How a run began. Each of ``flags`` is a flag with its value, if it takes one. Paths are absolute."""

    flags: list[list[str]]
    is_program: bool

    @classmethod
    def of(cls, args: argparse.Namespace, *, is_program: bool) -> "Beginning":
        paths = {
            "--root": [args.root],
            "--tools": args.tools,
            "--config": [args.config],
            "--mcp-config": args.mcp_config,
            "--log": [args.log],
        }
        flags = [[flag, os.path.abspath(path)] for flag, given in paths.items() for path in given if path is not None]
        flags += [[f"--{switch}"] for switch in SWITCHES if getattr(args, switch)]
        flags += [["--preload", name] for name in args.preload]
        return cls(flags + ([["--mode", args.mode]] if args.mode else []), is_program)

    def left_out(self, now: "Beginning", *, has_root: bool) -> list[str]:
        """A flag may have another value now, as a file may have moved. The root must not change by default."""
        needed = collections.Counter(flag[0] for flag in self.flags if flag[0] != "--log")
        given = collections.Counter(flag[0] for flag in now.flags)
        if not has_root and ["--root", os.getcwd()] not in self.flags:
            del given["--root"]
        return list(needed - given)


class Runs:
    def __init__(self, store: RunStore, target: str) -> None:
        self.store = store
        self._target = target

    def beginnings(self) -> dict[str, Beginning]:
        return {run.name: _read(run.name, run.summary) for run in self.store.summaries(COMMAND_SCOPE) if run.summary}

    def note_beginning(self, run_id: str, beginning: Beginning) -> None:
        data = {"version": _VERSION, "flags": beginning.flags, "isProgram": beginning.is_program}
        with holding(self.store, COMMAND_SCOPE, run_id, create=True) as hold:
            assert hold is not None
            hold.append([], json.dumps(data).encode())

    def check_flags(self, run_id: str, args: argparse.Namespace, *, has_root: bool) -> Beginning:
        """Refuse to go on without a flag that the run began with. Returns the flags as they are now."""
        then = self.beginnings().get(run_id)
        now = Beginning.of(args, is_program=then is not None and then.is_program)
        left_out = then.left_out(now, has_root=has_root) if then else []
        if left_out:
            command = self.resume_command(run_id, then)
            raise InputError(f"the run began with {', '.join(left_out)}, which it still needs:\n  {command}")
        return now

    def forget_beginning(self, run_id: str) -> None:
        discard(self.store, COMMAND_SCOPE, run_id)

    def resume_command(self, run_id: str, beginning: Beginning | None) -> str:
        store = "URL" if is_url(self._target) else _short(os.path.abspath(self._target))  # A URL may have a password.
        words = ["--store", store]
        for flag in beginning.flags if beginning else ():
            if flag != ["--root", os.getcwd()]:
                words += map(_short, flag)
        words = [*words, "--", run_id] if run_id.startswith("-") else [run_id, *words]
        return escape(shlex.join(["dsh-sched", "resume", *words])).replace("\n", "\\n")


def add_store_flags(parser: argparse.ArgumentParser) -> None:
    """For a command that runs no tools, and so has no ``--config`` among its other flags."""
    add_store_flag(parser)
    parser.add_argument("--config", metavar="dsh.toml", help="take the store from this file")


def add_store_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--store", metavar="FILE", help="where durable runs are kept: a SQLite file or a postgresql:// URL"
    )


@contextlib.contextmanager
def open_runs(args: argparse.Namespace, *, create: bool) -> Iterator[Runs]:
    target = args.store
    if target is None and args.config is not None:
        target = read_config(args.config, getattr(args, "root", None) or ".").store
    if target is None:
        raise InputError("durable runs need a store; give --store FILE, or store in the file of --config")
    if not (create or is_url(target) or os.path.exists(target)):
        raise InputError("there is no store at that path")  # Unnamed, as it may be a mistyped URL with a password.
    with open_store(target) as store:
        yield Runs(store, target)


def pending_lines(pending: Sequence[Pending]) -> Iterator[str]:
    for item in pending:
        yield describe_pending(item)
        yield "  " + _ANSWER_FLAGS[item.kind].format(one_line(item.id))


def _short(word: str) -> str:
    """A path under the current folder is shown from there."""
    short = word.removeprefix(os.path.join(os.getcwd(), ""))
    return word if short.startswith("-") and short != word else short


def _read(run_id: str, summary: bytes) -> Beginning:
    try:
        data = json.loads(summary)
        if data["version"] > _VERSION:
            raise StoreError(f"run {run_id!r} was begun by a newer release of dsh-sched; upgrade to use it")
        return Beginning([[str(flag), *map(str, values)] for flag, *values in data["flags"]], data["isProgram"])
    except (ValueError, LookupError, TypeError):
        raise StoreError(f"the flags of run {run_id!r} are damaged") from None
