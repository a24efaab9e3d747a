"""What a store knows of its records without reading them: the states of runs, their pending items, and answers.

A scope that is a JSON list of strings, ``[kind, *path]``, belongs to the agent with that path of names. Listing,
answering and purging take such a path, and cover the records of every kind that are there or below it.

An item is *open* from the commit that opens it to the commit that settles it. An open item takes one answer, the
first, whoever gives it. The holder's own answers and expiries compete in the same way, through `RunHold.answers`, so
an answer that was accepted is the one that every holder finds. Being ``ready`` is never stored. It follows from the
open items, so no order of answers and releases can miss it.

Times are seconds since the epoch, by the clock of the process that calls the store.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

AgentPath: TypeAlias = tuple[str, ...]
StoredState: TypeAlias = Literal["suspended", "interrupted", "finished", "aborted"]
ListedState: TypeAlias = Literal["running", "ready", "suspended", "interrupted", "finished", "aborted"]

ENDED = ("finished", "aborted")
# The command notes its runs' flags in a scope with no path. They are its agent's, and last as long as those runs.
COMMAND_SCOPE, COMMAND_AGENT = '["command"]', "cli"


class Item(NamedTuple):
    """Something that can be answered. The store keeps ``shown`` until the item is settled, and never looks into it.

    While it is open, unanswered and not expired, it is ``listed`` always, never, or only when its run has no live
    holder. It takes an answer whether it is listed or not.
    """

    id: str
    shown: bytes
    asked_at: float
    expires_at: float | None = None
    listed: Literal["always", "unheld", "never"] = "always"


class IndexChange(NamedTuple):
    """What a commit does to the index: it sets the run's state, opens items, and then settles items by their ids.

    To open an id that the run has had replaces that item and keeps its answer. To settle an unknown id does nothing.
    A state of ``finished`` or ``aborted`` settles every item.
    """

    state: StoredState
    opened: Sequence[Item] = ()
    settled: Sequence[str] = ()


class StoredAnswer(NamedTuple):
    """The answer that stands for an item. ``answer`` is `None` if a holder has found the item expired."""

    id: str
    answer: bytes | None
    by: str | None
    at: float


class FoundItem(NamedTuple):
    """An item, with the agent and the name of its run."""

    path: AgentPath
    name: str
    item: Item


class ListedRun(NamedTuple):
    """A record that has been given a state.

    ``updated`` is the time of its last append or answer. ``items`` are those that are listed now, oldest first.
    """

    path: AgentPath
    name: str
    state: ListedState
    created: float
    updated: float
    summary: bytes
    items: list[Item]


class RecordAge(NamedTuple):
    """What `choose_for_purge` must know of a record."""

    scope: str
    name: str
    state: str | None
    created: float
    updated: float
    is_held: bool


def store_scope(kind: str, path: AgentPath) -> str:
    """The scope, in a store, of an agent's records of one kind."""
    return json.dumps([kind, *path])


def path_of(scope: str) -> AgentPath | None:
    """The path of the agent that a scope belongs to, or `None` if the scope has another form."""
    if scope == COMMAND_SCOPE:
        return (COMMAND_AGENT,)
    try:
        parts = json.loads(scope)
    except (ValueError, RecursionError):
        return None
    if isinstance(parts, list) and parts and all(isinstance(part, str) for part in parts):
        return tuple(parts[1:])
    return None


def listed_state(stored: StoredState, *, is_held: bool, is_due: bool) -> ListedState:
    """A run ``is_due`` if one of its open items has an answer or has expired."""
    if stored in ENDED:
        return stored
    if is_held:
        return "running"
    return "ready" if is_due else stored


def choose_for_purge(records: Iterable[RecordAge], before: float | None) -> list[RecordAge]:
    """The records that a purge is to erase, with the runs first.

    A run may need a session or a note that was last written long before the run itself. So while an agent keeps a
    run that began before ``before`` and has not ended, it also keeps its records that are no runs. For the same
    reason a purge that is cut short must not have erased those first.
    """
    ordered = sorted(records, key=lambda record: record.state is None)
    if before is None:
        return ordered
    chosen, in_use = [], set()
    for record in ordered:
        if record.is_held or record.updated >= before:
            if record.state is not None and record.state not in ENDED and record.created < before:
                in_use.add(path_of(record.scope))
        elif record.state is not None or path_of(record.scope) not in in_use:
            chosen.append(record)
    return chosen
