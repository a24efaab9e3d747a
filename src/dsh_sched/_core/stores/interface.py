"""What a store of runs must do.

A record is a list of entries that only grows, with a summary that is replaced. It is named by a scope and a name,
which may be any strings. Only its one holder writes it. Every method blocks, and may be called from any thread.

The abstract methods are enough for runs and sessions. The others keep the index that `index` describes, and the locks
that `locks` does. A store that leaves one of those out refuses whatever needs it.
"""

import abc
import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from .index import AgentPath, FoundItem, IndexChange, Item, ListedRun, ListedState, RecordAge, StoredAnswer, path_of
from .locks import Locker

APPLICATION_ID = b"dshR"  # It is in the header of every SQLite store.


class StoreError(Exception):
    """The store is down, damaged, of a newer format or no store at all. The message says which."""


class RunBusyError(Exception):
    """The run has another holder. Try again later."""


class RunFencedError(RunBusyError):
    """This holder has lost the run, and must do nothing more for it."""


class AnswerConflictError(ValueError):
    """The pending item has another answer already, has expired, or no longer waits for one."""

    pending_id: str | None = None


class RunSummary(NamedTuple):
    """A record as it is listed. ``summary`` is empty until one has been appended."""

    name: str
    summary: bytes
    is_held: bool


class RunHold(abc.ABC):
    """The sole right to write one record."""

    entries: list[bytes]
    """All that is stored, in order. `append` extends it."""

    @abc.abstractmethod
    def append(self, entries: Sequence[bytes], summary: bytes | None = None) -> None:
        """Add the entries and, unless it is `None`, replace the summary: all or nothing, and on the disk on return.

        Raises `RunFencedError`, and stores nothing, if the hold has ended or another has taken the run.
        After a `StoreError` it is unknown whether all or nothing was stored, and the same append may be tried again.
        """

    @abc.abstractmethod
    def release(self) -> None:
        """End the hold, if it has not ended. This never fails: if the store is down, the lease runs out instead."""

    @abc.abstractmethod
    def delete(self) -> None:
        """Remove the record, and end the hold. It is fenced as `append` is."""

    def commit(self, entries: Sequence[bytes], summary: bytes | None, change: IndexChange) -> None:
        """Do as `append` does, and change the index in the same transaction. A store with no index only appends."""
        self.append(entries, summary)

    def answers(self, own: Mapping[str, bytes | None] | None = None, by: str | None = None) -> list[StoredAnswer]:
        """The answers of this run's open items, oldest first. Each comes again until its item is settled.

        First each of the holder's ``own`` answers is stored, unless its item has one. `None` stands for an expiry.
        The holder must act on what is returned. An id that is not open in the index comes back as it was given.
        """
        return with_own_answers([], own, by)


class RunStore(abc.ABC):
    """Keeps records. Subclass it for a database of your own, and test that with `check_store`."""

    @abc.abstractmethod
    def hold(self, scope: str, name: str, *, create: bool) -> RunHold | None:
        """Become the record's holder. If there is no such record, ``create`` an empty one, or else return `None`.

        Raises `RunBusyError` at once if it has a live holder, even in this process.
        """

    @abc.abstractmethod
    def summaries(self, scope: str) -> list[RunSummary]:
        """The scope's records, oldest first, without holding them or reading their entries."""

    @abc.abstractmethod
    def scopes(self) -> list[str]:
        """The scopes that have a record, sorted."""

    @abc.abstractmethod
    def close(self) -> None:
        """End every hold that was taken through this object, and free its resources. It may be called again."""

    def runs(
        self,
        path: AgentPath,
        *,
        below: bool = False,
        state: ListedState | None = None,
        before: float | None = None,
        limit: int | None = None,
        name: str | None = None,
    ) -> list[ListedRun]:
        """The agent's runs, oldest first, that are in ``state`` and were last updated ``before`` that time.

        Runs that are asked for as ``ready`` may come in another order, such as that in which they became so.
        With ``name``, only the agent's own run of that name is listed.
        """
        raise self._lacks("runs", "list runs by their agents, states or times")

    def inbox(self, path: AgentPath, *, limit: int, after: tuple[float, str] | None = None) -> list[FoundItem]:
        """The items that are listed here and below, oldest first. ``after`` is an item's ``asked_at`` and id."""
        raise self._lacks("inbox", "list pending items")

    def item(self, path: AgentPath, item_id: str) -> FoundItem:
        """An item here or below, in any state. Raises `LookupError`."""
        raise self._lacks("item", "find a pending item")

    def answer(self, path: AgentPath, item_id: str, answer: bytes, by: str | None = None) -> bool:
        """Store the answer to an item here or below, on the disk. Returns false if it has that answer already.

        Raises `AnswerConflictError` if it has another, has expired or is settled, and `LookupError` if there is none.
        """
        raise self._lacks("answer", "take an answer")

    def purge(self, path: AgentPath, *, before: float | None = None) -> list[tuple[str, str]]:
        """Erase the records here and below, with their items and answers. Returns their scopes and names.

        With ``before``, it keeps what is held, or has been updated since. While an agent keeps a run
        that began earlier and has not ended, it also keeps its records that are no runs.
        Without ``before``, a record that is held raises `RunBusyError`, and nothing is erased unless that record was
        taken only while the purge was under way.
        """
        raise self._lacks("purge", "erase an agent's records")

    def locker(self) -> Locker:
        """A new owner of locks. This does no I/O. Closing the store closes it too."""
        raise self._lacks("locker", "share claims and limits between runtimes")

    def _lacks(self, method: str, purpose: str) -> StoreError:
        return StoreError(f"the store {type(self).__name__} cannot {purpose}; add the method RunStore.{method} to it")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def has_method(store: RunStore, method: str) -> bool:
    """Whether the store has its own version of one of the methods that it may leave out."""
    return getattr(type(store), method) is not getattr(RunStore, method)


def busy_error(name: str) -> RunBusyError:
    return RunBusyError(f"the run {name!r} has another holder; try again when that one has finished")


def fenced_error(name: str) -> RunFencedError:
    return RunFencedError(f"the run {name!r} is no longer held here: it was released, or another holder has taken it")


def checked_entries(entries: Sequence[bytes], summary: bytes | None) -> list[bytes]:
    """A copy of the entries of an append. Raises `TypeError` unless they and the summary are bytes."""
    copy = list(entries)
    for value in copy if summary is None else [*copy, summary]:
        if not isinstance(value, bytes):
            raise TypeError(f"entries and summaries are bytes, not {type(value).__name__}")
    return copy


def check_change(change: IndexChange) -> None:
    """Raises `TypeError` for a change that a database would refuse, and with it the others of its transaction."""
    for item in change.opened:
        match item:
            case Item(str(), bytes(), asked_at, expires_at, "always" | "unheld" | "never") if math.isfinite(
                asked_at + (expires_at or 0)
            ):
                pass
            case _:
                raise TypeError(f"item {item.id!r:.200} has a field of the wrong type, or a time that is not finite")


def with_own_answers(
    stored: list[StoredAnswer], own: Mapping[str, bytes | None] | None, by: str | None
) -> list[StoredAnswer]:
    """The stored answers, and then those of the holder's own for which none is stored."""
    known, now = {answer.id for answer in stored}, time.time()
    return stored + [
        StoredAnswer(item_id, answer, None if answer is None else by, now)
        for item_id, answer in (own or {}).items()
        if item_id not in known
    ]


def no_item_error(path: AgentPath, item_id: str) -> LookupError:
    where = f"of agent {'/'.join(path)!r} or below it" if path else "in the store"
    return LookupError(f"no run {where} has the pending id {item_id!r:.200}")


def conflict_error(item: Item, standing: StoredAnswer | None) -> AnswerConflictError:
    """Why an item takes no answer, given the one that it has."""
    if standing is not None and standing.answer is not None:
        cause = "has another answer already" + ("" if standing.by is None else f", by {standing.by!r}")
    elif standing is not None or (item.expires_at is not None and item.expires_at <= time.time()):
        cause = "has expired"
    else:
        cause = "no longer waits for an answer"
    return AnswerConflictError(f"the pending item {item.id!r} {cause}")


def held_error(held: Sequence[RecordAge], erased: int) -> RunBusyError:
    """The refusal of a purge, which names the first ten records that are held."""
    names = [f"{record.name!r} of {_owner_of(record.scope)}" for record in held[:10]]
    if len(held) > len(names):
        names.append(f"and {len(held) - len(names)} more")
    done = f"{erased} other records were erased" if erased else "nothing was erased"
    return RunBusyError(f"a record that is held cannot be purged: {', '.join(names)}; {done}")


def _owner_of(scope: str) -> str:
    path = path_of(scope)
    return f"agent {'/'.join(path)!r}" if path else "the root scope"
