"""The sink that writes to a file, for any number of threads, runtimes and forked workers.

**Threads** take turns at one `Writer`.

**A forked child** closes its copy of the file at once, so that it never holds the parent's lock. If it appends, it
opens the path for itself, as any other process would.

**A runtime whose event is refused** writes nothing more for the batches that it has under way, so their calls are
answered here as soon as the file takes a write. Other runtimes may have written nothing while the disk was full, and
their calls go on. A runtime is known by the prefix that it gives to the ids of all its batches.
"""

import glob
import os
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple, Self

from . import events
from .events import Event, LogSink
from .writer import RepairReport, RotatedError, Settings, Writer

_OF_A_BATCH = (
    *(events.REQUESTED, events.CALL, events.RESULT, events.SUB_CALL, events.SUB_RESULT),
    *(events.APPROVAL_ASKED, events.APPROVAL_DECIDED, events.BATCH_ABORTED),
)


def repair_log(path: str | os.PathLike[str]) -> RepairReport:
    """Drop a torn last line and answer every open call. A sound log is not touched, nor is a rotated file.

    Raises `LogError`, and changes nothing, if the log is damaged elsewhere or has a live writer.
    """
    if os.stat(path).st_size == 0:
        return RepairReport()
    try:
        writer = Writer(os.fsdecode(path), Settings())
    except RotatedError:
        return RepairReport()
    writer.close()
    return writer.repaired


class FileLog:
    """A sink that appends to a file, and holds it against other writers until `close`.

    An existing log is repaired and continued. Each event is with the operating system when `append` returns,
    and with ``fsync`` on the disk. ``{pid}`` in the path stands for the process that writes. A file that would
    pass ``max_bytes`` is set aside under a number, and only the newest ``keep`` of those are kept.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        fsync: bool = False,
        max_bytes: int | None = None,
        keep: int | None = None,
    ) -> None:
        _check_count("max_bytes", max_bytes, least=1)
        _check_count("keep", keep, least=0)
        if keep is not None and max_bytes is None:
            raise ValueError("keep counts rotated files, so it needs max_bytes")
        self._template = os.fsdecode(path)
        self._folder = "" if os.path.isabs(self._template) else os.getcwd()  # A worker may change its own.
        self._settings = Settings(fsync, max_bytes, keep)
        self._lock = threading.Lock()
        self._is_closed = False
        self._failed_runtimes: set[str | None] = set()
        self._pid = os.getpid()
        self._writer: Writer | None = Writer(self._own_name(), self._settings)
        self.repaired = self._writer.repaired
        _fork_hooks[self] = FileLog._notice_fork

    def append(self, event: Event) -> None:
        """Write the event, under the file's own next ``seq``. If this raises, the event is not in the log."""
        self._append(event, sync=True)

    def recover(self) -> None:
        """Drop what a failed write left, and answer the calls that it cut off. Raises if the file still refuses."""
        self._notice_fork()
        with self._lock:
            self._recover(self._own_writer())

    def close(self) -> None:
        self._notice_fork()
        with self._lock:
            self._is_closed = True
            writer, self._writer = self._writer, None
            if writer is not None:
                writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _append(self, event: Event, sync: bool = False) -> None:
        self._notice_fork()
        with self._lock:
            try:
                writer = self._writer or self._own_writer()
                if self._failed_runtimes:
                    self._failed_runtimes.discard(_runtime_of(event))  # It writes on, so something is retrying.
                    self._recover(writer)
                writer.append(event, sync=sync)
            except BaseException:
                if _runtime_of(event) is not None:
                    self._failed_runtimes.add(_runtime_of(event))
                raise

    def _sync(self) -> None:
        """Appending goes on meanwhile. A file that was rotated or closed was synced then."""
        with self._lock:
            if self._writer is None:
                return
            descriptor = self._writer.duplicate()
        try:
            os.fsync(descriptor)
        except OSError as error:
            error.filename = self._own_name()
            raise
        finally:
            os.close(descriptor)

    def _give_up(self, event: Event) -> None:
        with self._lock:
            self._failed_runtimes.add(_runtime_of(event))

    def _recover(self, writer: Writer) -> None:
        writer.restore()
        if self._failed_runtimes:
            writer.answer("the log failed", lambda answer: _runtime_of(answer) in self._failed_runtimes)
            self._failed_runtimes.clear()

    def _own_name(self) -> str:
        return self._template.replace("{pid}", str(self._pid))

    def _own_writer(self) -> Writer:
        if self._is_closed:
            raise ValueError(f"the log {self._own_name()} is closed")
        if self._writer is None:
            self._writer = Writer(os.path.join(self._folder, self._own_name()), self._settings)
            self.repaired = self._writer.repaired
        return self._writer

    def _notice_fork(self) -> None:
        """Each method asks too, since a server written in C may fork without running Python's hooks."""
        if self._pid != os.getpid():
            self._lock = threading.Lock()  # Its holder, if any, is not in this process.
            self._failed_runtimes = set()
            if self._writer is not None:
                self._writer.disown()
            self._writer = None
            self._pid = os.getpid()


class SplitAppend(NamedTuple):
    """`FileLog.append` in two steps. ``give_up`` takes any event of a runtime whose ``sync`` has failed."""

    write: Callable[[Event], None]
    sync: Callable[[], None]
    give_up: Callable[[Event], None]


def split_append(sink: LogSink) -> SplitAppend | None:
    """For a sink that waits for the disk, unless its user has put an ``append`` of their own in the way."""
    if isinstance(sink, FileLog) and getattr(sink.append, "__func__", None) is FileLog.append and sink._settings.fsync:  # noqa: SLF001
        return SplitAppend(sink._append, sink._sync, sink._give_up)  # noqa: SLF001
    return None


def file_patterns(log: FileLog) -> list[str]:
    """Glob patterns for the files of a log: those that were rotated out of it, and other workers' too."""
    given = os.path.join(log._folder, log._template)  # noqa: SLF001
    stems = [glob.escape(path).replace("{pid}", "[0-9]*") for path in (os.path.abspath(given), os.path.realpath(given))]
    return [stem + ending for stem in stems for ending in ("", ".[0-9]*", ".next")]


def _runtime_of(event: Event) -> str | None:
    batch = event["data"].get("batch") if event["type"] in _OF_A_BATCH else None
    return batch.rpartition("-")[0] if isinstance(batch, str) else None


def _check_count(name: str, value: int | None, least: int) -> None:
    if value is not None and (type(value) is not int or value < least):
        raise ValueError(f"{name} must be a whole number of at least {least}, or None, not {value!r}")


def _after_fork() -> None:
    for log, notice_fork in _fork_hooks.items():
        notice_fork(log)


_fork_hooks: weakref.WeakKeyDictionary[FileLog, Callable[[FileLog], None]] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
