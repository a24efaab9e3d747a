"""LangGraph's and LangChain's retries, where they would repeat an effect or show the model an exception.

A ``RetryPolicy`` runs the whole node again. With a store, the run's record answers for the calls that have ended.
Without one, `Attempts` does, in the memory of the step.
"""

import functools
import logging
import os
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

from langchain.agents.middleware import ToolRetryMiddleware

from ... import Batch, Scope, ToolCall, ToolExecutionResult
from .._frameworks import RUN_CODE

logger = logging.getLogger("dsh_sched")
_IS_OURS = "_dsh_sched_propagated"


class Attempts:
    """What a node's attempts have made of one list of calls. ``kept`` is the turn's."""

    def __init__(self) -> None:
        self.kept: dict[str, Any] = {}
        self._results: dict[str, ToolExecutionResult] = {}
        self._number = 0

    async def run(self, scope: Scope, calls: Sequence[ToolCall], number: int) -> list[ToolExecutionResult]:
        """A call that was cut short runs again only if it is idempotent, or is plainly the one that raised."""
        if number == self._number:  # This is no retry: the node has made the same calls twice.
            self._results.clear()
        self._number = number
        batch = None
        try:
            async with scope.open_batch() as batch:
                for call in calls:
                    if call.call_id not in self._results:
                        batch.submit(call)
        except BaseException as error:
            if batch is not None:
                self._keep(batch)
                self._forget_unfinished(scope, batch.calls, has_raised=isinstance(error, Exception))
            raise
        self._keep(batch)
        return [self._results[call.call_id] for call in calls]

    def _keep(self, batch: Batch) -> None:
        self._results.update(zip((call.call_id for call in batch.calls), batch.results, strict=True))

    def _forget_unfinished(self, scope: Scope, calls: Sequence[ToolCall], *, has_raised: bool) -> None:
        unstarted, cut_short = self._with_code(calls, "ABORTED_BEFORE_DISPATCH"), self._with_code(calls, "ABORTED")
        for call in unstarted:
            del self._results[call.call_id]
        for call in cut_short:
            # Policy may have raised for a call that was to start beside it. A program would repeat its own calls.
            was_alone = len(cut_short) == 1 and (
                not unstarted or any(scope.execution_mode(each).kind == "exclusive" for each in (call, unstarted[0]))
            )
            definition = scope.get(call.name)
            is_harmless = definition is not None and (definition.idempotent or definition.read_only)
            if is_harmless or (has_raised and was_alone and call.name != RUN_CODE):
                del self._results[call.call_id]

    def _with_code(self, calls: Sequence[ToolCall], code: str) -> list[ToolCall]:
        errors = ((call, self._results[call.call_id].error) for call in calls)
        return [call for call, error in errors if error and error.info and error.info.code == code]


def mask_for_retries(error: Exception, middleware: Iterable[object]) -> None:
    """Have retry middleware that gives up on this exception tell the model a reference, in place of its text.

    That middleware may be outside ours, so its wording is changed, for the exceptions that are marked here alone.
    """
    vars(error)[_IS_OURS] = True
    for each in middleware:
        if isinstance(each, ToolRetryMiddleware) and "_format_failure_message" not in vars(each):
            vars(each)["_format_failure_message"] = functools.partial(_failure_message, each._format_failure_message)  # noqa: SLF001


def _failure_message(theirs: Any, name: str, error: Exception, attempts: int) -> str:
    if _IS_OURS in vars(error):
        reference = os.urandom(6).hex()
        # Its text may have the call's secrets, which are not known here. So the logger gets only where it was raised.
        where = "".join(traceback.format_tb(error.__traceback__))
        logger.error("reference %s: a call to %r raised %s\n%s", reference, name, type(error).__name__, where)
        error = RuntimeError(f"an internal error occurred (reference {reference})")
    return str(theirs(name, error, attempts))
