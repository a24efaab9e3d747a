"""Appending to a held record without blocking the loop.

Entries gather in a buffer. Whoever first needs them on the disk writes all that have gathered, in a thread, while
others wait for that write or for the next. So calls that start or end together share one commit.
"""

import contextlib
import math
from collections.abc import Callable
from typing import TypeAlias

from ..backends.interface import Backend, Tasks, Undo
from ..backends.latch import Latch
from ..stores.interface import AnswerConflictError, RunFencedError, RunHold, StoreError
from ..values.json import to_ascii_each

Write: TypeAlias = Callable[[list[bytes]], None]  # It stores these entries, and blocks.

_LAZY_SECONDS = 0.002  # An entry that nobody waits for still leaves this soon, if no other takes it along.
_LAZY_INTERVAL = 0.02  # Such writes are this far apart, or a stream of read-only calls would keep the disk busy.


class RecordWriter:
    """``next_write`` is asked as each write begins, and ``on_failure`` is told of one that fails.

    After a failure nothing is written until `close` tries once more. Waits are never cut short. Each returns the
    cancellation that came meanwhile, for its caller to raise.
    """

    def __init__(
        self,
        backend: Backend,
        tasks: Tasks,
        hold: RunHold,
        next_write: Callable[[], Write],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self.size = sum(map(len, hold.entries))  # An entry counts once it has been encoded.
        self._backend = backend
        self._tasks = tasks
        self._hold = hold
        self._next_write = next_write
        self._on_failure = on_failure
        self._error: BaseException | None = None
        self._stored_size = self.size  # Of the entries that have left the buffer.
        self._unwritten: list[object] = []
        self._failed: tuple[Write, list[bytes]] | None = None
        self._appended = self._written = 0
        self._writing: Latch | None = None
        self._cancel_timer: Undo | None = None
        self._last_lazy_write = -math.inf
        self._is_closed = False

    def append(self, entry: object) -> None:
        """The entry is JSON that nobody will change, or its encoding."""
        self._unwritten.append(entry)
        self._appended += 1
        if type(entry) is bytes:
            self.size += len(entry)
        if self._cancel_timer is None and not self._is_closed:
            due = max(self._backend.now() + _LAZY_SECONDS, self._last_lazy_write + _LAZY_INTERVAL)
            self._cancel_timer = self._backend.call_at(due, self._flush_in_background)

    def forget_unwritten(self) -> None:
        self._stop_timer()
        self._appended -= len(self._unwritten)
        self._unwritten = []

    async def flush(self) -> BaseException | None:
        """Return once all that has been appended is on the disk, or a write has failed."""
        wanted, cancellation = self._appended, None
        while self._written < wanted and self._error is None:
            cancellation = (
                await (self._write_buffer() if self._writing is None else self._writing.wait()) or cancellation
            )
        return cancellation

    async def close(self, has_changed: bool, last_look: Callable[[], None] | None) -> BaseException | None:
        """Write what is left, call ``last_look`` in the same thread, and release the hold."""
        self._is_closed, cancellation = True, None
        self._stop_timer()
        while self._writing is not None:
            cancellation = await self._writing.wait() or cancellation
        writes = [] if self._failed is None else [self._failed]
        if has_changed:
            writes.append(self._take_buffer())
        self._written = self._appended
        if isinstance(self._error, (RunFencedError, AnswerConflictError)):  # What is left must never be stored.
            writes, last_look = [], None

        def finish() -> None:
            try:
                for write, entries in writes:
                    write(entries)
                with contextlib.suppress(StoreError):
                    if last_look is not None:
                        last_look()
            finally:
                self._hold.release()

        return await self._in_thread(finish) or cancellation

    def _flush_in_background(self) -> None:
        self._cancel_timer, self._last_lazy_write = None, self._backend.now()
        self._tasks.spawn(self.flush, name="dsh-sched record")

    def _stop_timer(self) -> None:
        if self._cancel_timer is not None:
            self._cancel_timer()
            self._cancel_timer = None

    def _take_buffer(self) -> tuple[Write, list[bytes]]:
        unwritten, self._unwritten = self._unwritten, []
        entries = to_ascii_each(unwritten)
        self.size = self._stored_size = self._stored_size + sum(map(len, entries))
        return self._next_write(), entries

    async def _write_buffer(self) -> BaseException | None:
        self._stop_timer()
        write, entries = self._take_buffer()
        writing = self._writing = Latch(self._backend)
        cancellation = await self._in_thread(lambda: write(entries))
        if self._error is None:
            self._written += len(entries)
        else:
            self._failed = (write, entries)
        self._writing = None
        writing.set()
        return cancellation

    async def _in_thread(self, function: Callable[[], None]) -> BaseException | None:
        errors: list[BaseException] = []

        def run() -> None:
            try:
                function()
            except BaseException as error:
                errors.append(error)

        cancellation = None
        try:
            await self._backend.wait_for_store(run, shield=True)
        except (self._backend.Cancelled, KeyboardInterrupt) as error:
            cancellation = error
        except Exception as error:
            errors.append(error)
        if errors and self._error is None:
            self._error = errors[0]
            self._on_failure(self._error)
        return cancellation
