"""An agent's path as the command shows and takes it, and the scope of the store that it names."""

import argparse
import contextlib
import functools
import re
from collections.abc import AsyncIterator, Sequence

from dsh_sched import Scope, open_runtime
from dsh_sched.store import RunStore

_ESCAPES = {"%": "%25", "/": "%2F"}


def add_agent_flag(parser: "argparse._ActionsContainer", meaning: str) -> None:
    parser.add_argument("--agent", metavar="PATH", type=_names, default=(), help=f"{meaning}, such as acme/chat-7")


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
