"""What the workspace needs of the runtime beyond the public API. No other module here imports the core."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from dsh_sched import ToolError, ToolExecution, ToolExecutionResult
from dsh_sched._core.pipeline.call import call_of
from dsh_sched._core.runtime.scopes import notes_of, reserved_files_of
from dsh_sched.store import RunBusyError, RunStore, StoreError


def reserved_files(execution: ToolExecution) -> tuple[tuple[str, bool], ...]:
    """The glob pattern of each of the runtime's own files, and whether it may be read."""
    return reserved_files_of(execution.scope)


def body_result(execution: ToolExecution) -> ToolExecutionResult | None:
    """The call's result before any policy had seen it, also if its body ran in another process."""
    return call_of(execution.token).attempts.result


def latest_note(execution: ToolExecution, key: str) -> Any:
    return notes_of(execution.scope).latest(call_of(execution.token), key)


def find_note(execution: ToolExecution, key: str, *, stored: bool) -> tuple[int, Any]:
    """A note, after its level, which is lower the more surely the note is the caller's own."""
    with _store_of(execution, stored) as store:
        return notes_of(execution.scope).find(call_of(execution.token), key, store)


def update_note(execution: ToolExecution, key: str, change: Callable[[Any], Any], *, stored: bool) -> None:
    with _store_of(execution, stored) as store:
        notes_of(execution.scope).update(call_of(execution.token), key, change, store)


@contextlib.contextmanager
def _store_of(execution: ToolExecution, stored: bool) -> Iterator[RunStore | None]:
    try:
        yield execution.scope.store if stored else None
    except (StoreError, RunBusyError) as error:
        message = "the store, which keeps track of the files that you have seen, is out of reach; try again later"
        raise ToolError(message, code="IO_ERROR", reason=str(error)) from error
