"""What the workspace needs of the runtime beyond the public API. No other module here imports the core."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

from dsh_sched import Agent, ToolError, ToolExecution, ToolExecutionResult, ToolExecutionToken
from dsh_sched._core.pipeline.call import call_of
from dsh_sched._core.pipeline.hooks import EXECUTE, POST_EXECUTE, REDACT
from dsh_sched._core.ptc.leftovers import leave
from dsh_sched._core.runtime.scopes import notes_of, reserved_files_of
from dsh_sched._core.stores.interface import APPLICATION_ID
from dsh_sched.store import RunBusyError, RunStore, StoreError


def reserved_files(execution: ToolExecution) -> tuple[tuple[str, bool], ...]:
    """The glob pattern of each of the runtime's own files, and whether it may be read."""
    return reserved_files_of(execution.scope)


def body_result(execution: ToolExecution) -> ToolExecutionResult | None:
    """The call's result before any policy had seen it, also if its body ran in another process."""
    return call_of(execution.token).attempts.result


def when_program_ends(execution: ToolExecution, discard: Callable[[], None]) -> None:
    """Have it called once the program that made this call has ended for good. For any other caller it never is."""
    if execution.parent is not None:
        leave(call_of(execution.parent), discard)


def before_result(token: ToolExecutionToken, work: Callable[[], None]) -> None:
    """Have ``work`` done in a thread before that call's result comes out. If it raises, the call fails."""
    call_of(token).add_last_work(work)


def caller_key(execution: ToolExecution) -> str | None:
    """What the program that made this call is known by, also once it is resumed. It is ``None`` for a model's call."""
    is_program = execution.parent is not None and execution.schema is not None
    return call_of(cast(ToolExecutionToken, execution.parent)).idempotency_key if is_program else None


def is_in_session(execution: ToolExecution) -> bool:
    return isinstance(execution.scope, Agent) and execution.scope.session is not None


def asked_at(execution: ToolExecution) -> float | None:
    """When somebody was asked to approve the call, if anybody was."""
    return call_of(execution.token).asked_at


def is_store(start: bytes) -> bool:
    """Whether a file that begins so is the SQLite store of any runtime."""
    return start.startswith(b"SQLite format 3\0") and start[68:72] == APPLICATION_ID


def has_succeeded(token: ToolExecutionToken) -> bool:
    result = call_of(token).attempts.result
    return result is not None and not result.is_error


def may_alter_results(execution: ToolExecution) -> bool:
    """Whether any policy of the call's scope sees what a tool gives, and so might hide a part of it."""
    hooks = call_of(execution.token).scope_state.hooks
    return any(hooks.of(kind) for kind in (EXECUTE, POST_EXECUTE, REDACT))


def latest_note(execution: ToolExecution, key: str) -> Any:
    return notes_of(execution.scope).latest(call_of(execution.token), key)


def scopes_note(execution: ToolExecution, key: str) -> Any:
    """The latest note of any caller in the call's scope."""
    return notes_of(execution.scope).own(key)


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
