"""A record that is held only for a moment, as the small notes beside runs are."""

import contextlib
import time
from collections.abc import Iterator

from .interface import RunBusyError, RunHold, RunStore

_PAUSE_SECONDS = 0.005


@contextlib.contextmanager
def holding(
    store: RunStore, scope: str, name: str, *, create: bool, wait_seconds: float = 0
) -> Iterator[RunHold | None]:
    """Hold a record for the block, as `RunStore.hold` does. Another holder is waited for up to ``wait_seconds``."""
    deadline = time.monotonic() + wait_seconds
    while True:
        try:
            hold = store.hold(scope, name, create=create)
            break
        except RunBusyError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(_PAUSE_SECONDS)
    try:
        yield hold
    finally:
        if hold is not None:
            hold.release()


def discard(store: RunStore, scope: str, name: str, *, wait_seconds: float = 0) -> None:
    """Delete a record, if there is one."""
    with holding(store, scope, name, create=False, wait_seconds=wait_seconds) as hold:
        if hold is not None:
            hold.delete()
