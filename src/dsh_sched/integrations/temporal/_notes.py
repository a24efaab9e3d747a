"""Small records of the activity's own, beside the runs in the store. A note is a list of texts."""

from ..._core.stores.holding import discard, holding
from ..._core.stores.index import store_scope
from ...store import RunStore
from .._frameworks import in_thread

_BUSY_SECONDS = 1  # A note is held only for a moment, so waiting saves a whole attempt.


def scope_of(path: tuple[str, ...]) -> str:
    """Where an agent's notes are. Purging the agent erases them."""
    return store_scope("turns", path)


def saved_calls_scope(path: tuple[str, ...]) -> str:
    """Where an agent's calls are until their run begins."""
    return store_scope("temporal-calls", path)


def has_index(store: RunStore) -> bool:
    """Whether the store can list one run, and take an answer for it. A user's own store need not."""
    return type(store).runs is not RunStore.runs


async def read(store: RunStore, scope: str, name: str) -> list[str]:
    def read() -> list[str]:
        with holding(store, scope, name, create=False, wait_seconds=_BUSY_SECONDS) as hold:
            return [] if hold is None else [entry.decode() for entry in hold.entries]

    return await in_thread(read)


async def add(store: RunStore, scope: str, name: str, text: str) -> str:
    """Add ``text`` unless the note has it. Returns the note's first entry."""

    def add() -> str:
        with holding(store, scope, name, create=True, wait_seconds=_BUSY_SECONDS) as hold:
            assert hold is not None
            if text.encode() not in hold.entries:
                hold.append([text.encode()])
            return hold.entries[0].decode()

    return await in_thread(add)


async def delete(store: RunStore, scope: str, name: str) -> None:
    await in_thread(lambda: discard(store, scope, name, wait_seconds=_BUSY_SECONDS))
