"""Runs the checks that apply to a store, and reports all that fail."""

import contextlib
from collections.abc import Callable

from ..interface import RunStore, has_method
from . import index, locks, records
from .trial import Trial

_PARTS = [(records, ()), (index, ("runs", "inbox", "item", "answer", "purge")), (locks, ("locker",))]


def check_store(connect: Callable[[], RunStore], *, lease: float | None = None) -> None:
    """Test a store, and raise `AssertionError` with each promise that it breaks.

    Each call of ``connect`` opens the same storage. Its other records are left alone. The index is checked if the
    store has any of its methods, and the locks if it has ``locker``.
    Given the store's ``lease`` in seconds, holders in other processes are also killed and paused.
    Then ``connect`` must pickle, and a script must have the guard ``if __name__ == "__main__"``.
    """
    checks: list[Callable[[Trial], None]] = []
    with connect() as store:
        for part, methods in _PARTS:
            if not methods or any(has_method(store, method) for method in methods):
                checks += part.CHECKS if lease is None else part.CHECKS + part.PROCESS_CHECKS
    failures: dict[str, Exception] = {}
    for check in checks:
        try:
            with contextlib.ExitStack() as cleanup:
                check(Trial(connect, lease or 0.0, cleanup))
        except Exception as error:
            failures[check.__name__.strip("_").replace("_", " ")] = error
    if failures:
        lines = [f"- {promise}: {type(error).__name__}: {error}" for promise, error in failures.items()]
        cause = ExceptionGroup("the failures", list(failures.values()))
        raise AssertionError("\n".join(["the store breaks these promises:", *lines])) from cause
