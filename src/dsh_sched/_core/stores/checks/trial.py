"""What every check of a store is given, and how it says what it expects."""

import concurrent.futures
import contextlib
import json
import multiprocessing
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import TypeVar

from ..interface import RunBusyError, RunHold, RunStore

T = TypeVar("T")

PATIENCE = 60.0  # For a process to start or answer, on a busy machine.


class Trial:
    """Two openings of the store, and a scope and an agent's path that nothing else uses."""

    def __init__(self, connect: Callable[[], RunStore], lease: float, cleanup: contextlib.ExitStack) -> None:
        self.connect = connect
        self.lease = lease
        self.scope = f"check-{uuid.uuid4().hex}"
        self.path = (self.scope,)
        self.cleanup = cleanup
        cleanup.callback(self._delete_records)
        self.store = cleanup.enter_context(connect())
        self.other = cleanup.enter_context(connect())

    def hold(self, name: str = "run", store: RunStore | None = None) -> RunHold:
        return found((store or self.store).hold(self.scope, name, create=True))

    def hold_run(self, name: str = "run", *below: str, kind: str = "run") -> RunHold:
        """A record of the trial's agent, or of one below it."""
        return found(self.store.hold(json.dumps([kind, *self.path, *below]), name, create=True))

    def read(self, name: str = "run") -> list[bytes]:
        hold = found(self.other.hold(self.scope, name, create=False))
        hold.release()
        return hold.entries

    def hold_within_lease(self) -> RunHold:
        deadline = time.monotonic() + 2 * self.lease + 2
        while time.monotonic() < deadline:
            with contextlib.suppress(RunBusyError):
                return self.hold()
            time.sleep(self.lease / 10)
        raise AssertionError("the run is still busy after its lease")

    def start(self, function: Callable[[Callable[[], RunStore], str, Connection], None]) -> tuple[int, Connection]:
        """A process that runs the function, once that has sent ``"held"``."""
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        self.cleanup.enter_context(ours)
        process = context.Process(target=function, args=[self.connect, self.scope, theirs])
        with theirs:
            process.start()
        self.cleanup.callback(process.join)
        self.cleanup.callback(process.kill)
        expect(answer_from(ours), "held")
        assert process.pid is not None
        return process.pid, ours

    def _delete_records(self) -> None:
        with self.connect() as store:
            for scope in store.scopes():
                if self.scope in scope:
                    for record in store.summaries(scope):
                        with contextlib.suppress(RunBusyError):
                            found(store.hold(scope, record.name, create=False)).delete()


def race(functions: Sequence[Callable[[], T]]) -> list[T]:
    """Call them all at the same moment, each in a thread."""
    start = threading.Barrier(len(functions))

    def call(function: Callable[[], T]) -> T:
        start.wait(PATIENCE)
        return function()

    with concurrent.futures.ThreadPoolExecutor(len(functions)) as threads:
        return list(threads.map(call, functions))


def answer_from(pipe: Connection) -> object:
    if not pipe.poll(PATIENCE):
        raise AssertionError("the other process does not answer")
    return pipe.recv()


def found(hold: RunHold | None) -> RunHold:
    if hold is None:
        raise AssertionError("the record is missing")
    return hold


def expect(actual: object, expected: object) -> None:
    if actual != expected:
        raise AssertionError(f"expected {expected!r:.300}, and got {actual!r:.300}")


@contextlib.contextmanager
def raises(kind: type[Exception], naming: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        if naming not in str(error):
            raise AssertionError(f"expected an error that names {naming!r}, and got {error}") from None
        return
    raise AssertionError(f"expected {kind.__name__}, and nothing was raised")
