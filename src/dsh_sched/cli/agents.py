"""An agent's path as the command shows and takes it, and the scope of the store that it names."""

import argparse
import contextlib
import functools
import re
from collections.abc import AsyncIterator, Sequence

from dsh_sched import Scope, open_runtime
from dsh_sched.store import RunStore

_ESCAPES = {"%": "%25", "/": "%2F"}


class _Once(argparse.Action):
    """argparse would keep the last value alone, and a purge of two tenants would then spare the first."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: object, flag: str | None = None
    ) -> None:
        if getattr(args, self.dest):
            raise argparse.ArgumentError(self, "give it once, and run the command again for another agent")
        setattr(args, self.dest, value)


def add_agent_flag(parser: "argparse._ActionsContainer", meaning: str) -> None:
    meaning += ", such as acme/chat-7"
    parser.add_argument("--agent", action=_Once, metavar="PATH", type=_names, default=(), help=meaning)


def path_text(path: Sequence[str]) -> str:
    """The names with slashes between them. A slash or a percent sign within a name is written as in a URL."""
    return "/".join(name.translate(str.maketrans(_ESCAPES)) for name in path)


@contextlib.asynccontextmanager
async def open_scope(store: RunStore, path: Sequence[str]) -> AsyncIterator[Scope]:
    """The agent with that path, in a runtime that has no tools."""
    async with open_runtime(store=store) as runtime:
        root: Scope = runtime
        yield functools.reduce(lambda scope, name: scope.agent(name), path, root)


def _names(text: str) -> tuple[str, ...]:
    names = text.split("/")
    # A script's unset variable must not widen a purge to every tenant, nor make it miss.
    if "" in names:
        raise argparse.ArgumentTypeError("give the agents' names with slashes between them, and none of them empty")
    plain = {escaped: character for character, escaped in _ESCAPES.items()}
    return tuple(re.sub("%25|%2[Ff]", lambda match: plain[match[0].upper()], name) for name in names)
