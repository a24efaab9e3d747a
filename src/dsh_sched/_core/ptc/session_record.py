"""A session's steps, and their copy in a store.

In a store the first entry has the format's version, and each chunk and head of `session_steps` is an entry. Between
steps, ``{"suspended": run id}`` says that a program of that run is suspended, until the next entry. That may be
``{"suspended": null}``. A record that version 0.1.0 began keeps its first entry, and goes on in today's format.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dsh_sandbox.wire import decoded, encoded

from ..backends.interface import Backend
from ..backends.threads import off_loop
from ..durable.records import MAX_RECORD_BYTES, check_version, damaged
from ..stores.index import store_scope
from ..stores.interface import RunBusyError, RunFencedError, RunHold, RunStore, StoreError
from .deployment import Deployment
from .session_steps import SessionStep, first_version_base, read_steps

LARGE_BYTES = 2**16  # Work on more than this is done off the loop.
_VERSION = 2
_FORMAT = "dsh-sched session"


class StoredAt(NamedTuple):
    store: RunStore
    path: tuple[str, ...]
    session_id: str


class SessionRecord:
    """One task at a time may use it. The store's copy is the truth: after a fault this one must be opened again.

    A change is made whole or not at all, even if the wait for it raises a cancellation.
    """

    def __init__(self, backend: Backend, place: StoredAt | None) -> None:
        self._backend = backend
        self._place = place
        self._owner = "the session" if place is None else f"the session {place.session_id!r}"
        self._hold: RunHold | None = None
        self.suspended_run: str | None = None
        self._unstored: SessionStep | None = None  # A program that ran, and that the store then failed to take.
        self._start_again()

    @property
    def is_open(self) -> bool:
        return self._place is None or self._hold is not None

    @property
    def room(self) -> int:
        return MAX_RECORD_BYTES - self._size

    async def digest(self) -> str:
        """Names this state of the session. It covers the whole record."""
        if self._size - self._bytes_hashed > LARGE_BYTES:
            return await off_loop(self._backend, self._digest)
        return self._digest()

    async def is_at(self, base: str) -> bool:
        """Whether the session is in the state that a suspended program began on."""
        return base == await self.digest() or base == await off_loop(
            self._backend, lambda: first_version_base(self.steps)
        )

    async def open(self) -> None:
        """Become the holder, and read the steps. Raises `RunBusyError` or `StoreError`.

        ``steps`` stays the same list if the store's copy has only grown, so that what has applied it is still right.
        """
        await self._do(self._read)

    async def prove_hold(self) -> None:
        """Raises `RunBusyError` or `StoreError` unless no other holder can have changed the session."""
        if self._place is not None:
            await self._do(lambda: self._write([]))

    async def append(self, steps: Sequence[SessionStep]) -> None:
        await self._do(lambda: self._append(steps))

    async def append_program(self, step: SessionStep) -> None:
        """Its tool calls stand even if the store fails, so the step is then kept for `store_unstored`."""
        self._unstored = step
        await self.store_unstored()

    async def store_unstored(self) -> None:
        def store() -> None:
            assert self._unstored is not None
            self._append([self._unstored])
            self._unstored = None

        if self._unstored is not None:
            await self._do(store)

    async def mark(self, run_id: str | None) -> None:
        def mark() -> None:
            self._write([encoded({"suspended": run_id})])
            self.suspended_run = run_id

        if run_id != self.suspended_run:
            await self._do(mark)

    async def clear(self) -> None:
        """It need not be open, so that a damaged session can be reset."""
        await self._do(self._delete)

    async def close(self) -> None:
        if self._hold is not None:
            await self._do(self._release)
        self._start_again()

    def damage(self) -> StoreError:
        return damaged(self._owner, "in its entries; session.reset() discards it")

    def _start_again(self) -> None:
        self.steps: list[SessionStep] = []
        self.deployment: Deployment | None = None  # Of the last program.
        self._size = 0
        self._hash = hashlib.sha256()
        self._steps_hashed = self._bytes_hashed = 0
        self._unstored = None

    def _add(self, steps: Sequence[SessionStep]) -> None:
        self.steps += steps
        for step in steps:
            self._size += step.size
            self.deployment = step.deployment or self.deployment

    def _digest(self) -> str:
        for step in self.steps[self._steps_hashed :]:
            for part in (*step.chunks, step.head):
                self._hash.update(part)
                self._hash.update(b"\n")
        self._steps_hashed, self._bytes_hashed = len(self.steps), self._size
        return self._hash.hexdigest()

    async def _do(self, change: Callable[[], None]) -> None:
        if self._place is None:
            return change()

        def change_or_let_go() -> None:
            try:
                change()
            except BaseException as error:
                self._release()
                if isinstance(error, RunFencedError):
                    raise RunFencedError(f"another agent has taken {self._owner} meanwhile") from None
                raise

        await self._backend.wait_for_store(change_or_let_go, shield=True)

    def _take_hold(self) -> RunHold:
        assert self._place is not None
        store, path, session_id = self._place
        try:
            self._hold = self._hold or store.hold(store_scope("session", path), session_id, create=True)
        except RunBusyError:
            raise RunBusyError(f"{self._owner} is busy: another agent holds it until it closes") from None
        assert self._hold is not None
        return self._hold

    def _read(self) -> None:
        entries = self._take_hold().entries
        try:
            if entries:
                self._check_header(decoded(entries[0]))
            steps, self.suspended_run = read_steps(entries[1:])
        except (ValueError, RecursionError):
            raise self.damage() from None
        if steps[: len(self.steps)] != self.steps:
            self._start_again()
        if len(steps) > len(self.steps):
            self._unstored = None  # It was stored after all, or another holder has gone on without it.
            self._add(steps[len(self.steps) :])

    def _check_header(self, header: object) -> None:
        if not isinstance(header, dict) or header.get("format") != _FORMAT:
            raise self.damage()
        check_version(self._owner, header.get("version"), _VERSION)

    def _append(self, steps: Sequence[SessionStep]) -> None:
        if self._place is not None:
            self._write([part for step in steps for part in (*step.chunks, step.head)])
        self._add(steps)
        self.suspended_run = None

    def _write(self, entries: list[bytes]) -> None:
        if self._place is not None:
            assert self._hold is not None
            is_first = entries and not self._hold.entries
            self._hold.append([encoded({"format": _FORMAT, "version": _VERSION}), *entries] if is_first else entries)

    def _delete(self) -> None:
        if self._place is not None:
            self._take_hold().delete()
            self._hold = None
        self._start_again()
        self.suspended_run = None
        if self._place is not None:
            self._read()

    def _release(self) -> None:
        hold, self._hold = self._hold, None
        if hold is not None:
            hold.release()
