"""What an agent is known to have seen, kept for tools that must not act on a stale view.

"The agent" is not one object. A service makes its agent anew for each request, perhaps on another worker, while
two objects of one name, or two programs of one agent, may be at work together. So a note is written at four levels,
and is read from the narrowest that has it:

1. the program or tool that made the call;
2. the durable run;
3. the scope object;
4. the path of agent names.

The second and fourth make a *page*, one for each path and key, which is a record in the store if there is one. A
run that is resumed thus finds what it saw itself, whatever its namesakes have seen since.
"""

import contextlib
import functools
import hashlib
import json
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ..durable.run import Run
from ..pipeline.call import Call
from ..stores.holding import holding
from ..stores.index import store_scope
from ..stores.interface import RunStore

Note: TypeAlias = Any  # JSON, or ``None`` where there is no note.
_Page: TypeAlias = dict[str, Note]  # By the nonce of a durable run, oldest first, and under `_PATH`.

_PATH = ""
_MAX_PAGES = 200_000  # In memory.
_MAX_PAGE_CHARS = 2**16
_MAX_EDITIONS = 32  # Of a page, in its record.
_BUSY_SECONDS = 20  # Longer than the default lease, so that a dead holder is outlasted.
_holding = functools.partial(holding, wait_seconds=_BUSY_SECONDS)


class Notebook:
    """The pages of a runtime that are not in a store."""

    def __init__(self) -> None:
        self._pages: dict[tuple[tuple[str, ...], str], _Page] = {}  # The least recently used comes first.
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def page(self, path: tuple[str, ...], key: str) -> Iterator[_Page]:
        with self._lock:
            page = self._pages[path, key] = self._pages.pop((path, key), {})
            if len(self._pages) > _MAX_PAGES:
                del self._pages[next(iter(self._pages))]
            yield page
            _drop_old_runs(page)


class Notes:
    """The notes of one scope. Its methods may be called from any thread."""

    def __init__(self, notebook: Notebook, path: tuple[str, ...]) -> None:
        self._notebook = notebook
        self._path = path
        self._own: dict[str, Note] = {}
        self._by_caller: weakref.WeakKeyDictionary[Call, dict[str, Note]] = weakref.WeakKeyDictionary()
        self._origin_path: tuple[str, ...] | None = None  # Of the agent that this one is a fork of.

    def inherit(self, origin: "Notes") -> None:
        """A fork has the variables of its origin, and so has seen what that had."""
        self._own = dict(origin._own)  # noqa: SLF001
        self._origin_path = origin._origin_path or origin._path  # noqa: SLF001

    def latest(self, call: Call, key: str) -> Note:
        """The note that `update` has last left for this call's caller. This never waits for a store."""
        return self._of_caller(call).get(key, self._own.get(key))

    def own(self, key: str) -> Note:
        """The note that `update` has last left for any caller."""
        return self._own.get(key)

    def find(self, call: Call, key: str, store: RunStore | None) -> tuple[int, Note]:
        """The note, after its level, which is lower the narrower it is. With a store this blocks."""
        with self._narrowest(call, key, store) as (_, level, note):
            return level, note

    def update(self, call: Call, key: str, change: Callable[[Note], Note], store: RunStore | None) -> None:
        """Write what ``change`` makes of the note, unless it returns the very same object."""
        with self._narrowest(call, key, store) as (page, _, before):
            note = change(before)
            if note is not before:
                self._of_caller(call)[key] = self._own[key] = page[_PATH] = page[_nonce_of(call) or _PATH] = note

    @contextlib.contextmanager
    def _narrowest(self, call: Call, key: str, store: RunStore | None) -> Iterator[tuple[_Page, int, Note]]:
        inherited, nonce = None, _nonce_of(call)
        if self._origin_path is not None and key not in self._own:
            with self._page(self._origin_path, key, store) as page:
                inherited = page.get(_PATH)
        with self._page(self._path, key, store) as page:
            of_run = None if nonce is None else page.get(nonce)
            notes = (self._of_caller(call).get(key), of_run, self._own.get(key), page.get(_PATH), inherited)
            level = next((level for level, note in enumerate(notes) if note is not None), len(notes) - 1)
            yield page, level, notes[level]

    def _of_caller(self, call: Call) -> dict[str, Note]:
        caller = call.batch_state.parent
        return {} if caller is None else self._by_caller.setdefault(caller, {})

    def _page(
        self, path: tuple[str, ...], key: str, store: RunStore | None
    ) -> contextlib.AbstractContextManager[_Page]:
        """A page to read and change, which nobody else can until the block ends."""
        return self._notebook.page(path, key) if store is None else _stored_page(store, path, key)


@contextlib.contextmanager
def _stored_page(store: RunStore, path: tuple[str, ...], key: str) -> Iterator[_Page]:
    """Each entry of the record is a whole edition of the page.

    A record only grows, so a long one is deleted. Its last edition first goes to a spare record, from which the
    next user takes it back, and so a crash at any point loses nothing.
    """
    scope, name = store_scope("notes", path), hashlib.sha256(json.dumps(key).encode()).hexdigest()
    spare_name = f"{name}-spare"
    with _holding(store, scope, name, create=True) as hold:
        assert hold is not None
        if not hold.entries:
            with _holding(store, scope, spare_name, create=False) as spare:
                if spare is not None:
                    hold.append(spare.entries[-1:])
                    spare.delete()
        before = hold.entries[-1] if hold.entries else b"{}"
        page = json.loads(before)
        yield page
        _drop_old_runs(page)
        after = json.dumps(page).encode()
        if after == before:
            return
        if len(hold.entries) < _MAX_EDITIONS:
            hold.append([after])
            return
        with _holding(store, scope, spare_name, create=True) as spare:
            assert spare is not None
            spare.append([after])
        hold.delete()


def _nonce_of(call: Call) -> str | None:
    run = call.batch_state.run
    return run.history.header["nonce"] if isinstance(run, Run) else None


def _drop_old_runs(page: _Page) -> None:
    while len(page) > 2 and len(json.dumps(page)) > _MAX_PAGE_CHARS:
        del page[next(level for level in page if level != _PATH)]
