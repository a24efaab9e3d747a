"""Small records of the activity's own, beside the runs in the store. A note is a list of texts."""

import asyncio
import contextlib
import functools
import json
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from ...store import RunBusyError, RunHold, RunStore

PLACES = json.dumps(["turns"])  # Lineages, and which run each batch of one is.

_T = TypeVar("_T")
_TRIES = 5
_FIRST_PAUSE_SECONDS = 0.02


def saved_calls_scope(path: tuple[str, ...]) -> str:
    """Where an agent's calls are until their run begins. Purging the agent erases them."""
    return json.dumps(["temporal-calls", *path])


def has_index(store: RunStore) -> bool:
    """Whether the store can list one run, and take an answer for it. A user's own store need not."""
    return type(store).runs is not RunStore.runs


class Note:
    """A note that is held, so that nothing else reads or writes it."""

    def __init__(self, hold: RunHold | None) -> None:
        self._hold = hold
        self.entries = [] if hold is None else [entry.decode() for entry in hold.entries]

    async def append(self, text: str) -> None:
        assert self._hold is not None
        await _in_thread(functools.partial(self._hold.append, [text.encode()]))
        self.entries.append(text)

    async def delete(self) -> None:
        if self._hold is not None:
            await _in_thread(self._hold.delete)


@contextlib.asynccontextmanager
async def holding(store: RunStore, scope: str, name: str, *, create: bool) -> AsyncIterator[Note]:
    """A note is held only for a moment, so this tries again before it lets `RunBusyError` cost a whole attempt."""
    holds: list[RunHold | None] = []
    try:
        for tries in range(_TRIES):
            try:
                await _in_thread(lambda: holds.append(store.hold(scope, name, create=create)))
                break
            except RunBusyError:
                if tries == _TRIES - 1:
                    raise
                await asyncio.sleep(_FIRST_PAUSE_SECONDS * 2**tries)
        yield Note(holds[0])
    finally:
        if holds and holds[0] is not None:
            await _in_thread(holds[0].release)


async def read(store: RunStore, scope: str, name: str) -> list[str]:
    async with holding(store, scope, name, create=False) as note:
        return note.entries


async def first(store: RunStore, scope: str, name: str, text: str) -> str:
    """The note's first entry, which is ``text`` unless it had one."""
    async with holding(store, scope, name, create=True) as note:
        if not note.entries:
            await note.append(text)
        return note.entries[0]


async def _in_thread(function: Callable[[], _T]) -> _T:
    """A cancellation waits for the thread, or a hold that it was taking would never be released."""
    work = asyncio.ensure_future(asyncio.to_thread(function))
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        await asyncio.gather(work, return_exceptions=True)
        raise
