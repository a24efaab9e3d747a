"""For whoever shows a workflow's questions to a person."""

import asyncio
from typing import Any

from temporalio.client import WorkflowHandle, WorkflowUpdateFailedError
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from ... import AnswerConflictError, Answers, Pending
from ..._core.durable.answers import answer_to_json
from . import _payloads

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5
_MAX_REFUSALS = 30  # They take about two minutes, and a workflow that fails for longer is broken.


async def get_pending(handle: WorkflowHandle[Any, Any]) -> list[Pending]:
    """What the workflow's batches wait for. It is a query."""
    return [Pending(**item) for item in await handle.query(_payloads.QUERY)]


async def send_answers(handle: WorkflowHandle[Any, Any], answers: Answers, *, by: str | None = None) -> None:
    """Give answers by pending id, as an update. Returns once the workflow has them. ``by`` goes in the record.

    Raises `ValueError`, and none is taken, if an id is unknown or an answer is of the wrong kind. The same
    answer again is fine; another, or one too late, raises `AnswerConflictError`.
    """
    data = {pending_id: answer_to_json(answer) for pending_id, answer in answers.items()}
    pause, refusals = _FIRST_PAUSE_SECONDS, 0
    while True:
        try:
            await handle.execute_update(_payloads.UPDATE, args=[data] if by is None else [data, by])
            return
        except WorkflowUpdateFailedError as error:
            if not isinstance(error.cause, ApplicationError):
                raise
            if error.cause.type == "ValueError":
                raise ValueError(error.cause.message) from None
            if error.cause.type == _payloads.CONFLICT:
                raise AnswerConflictError(error.cause.message) from None
            if error.cause.type != _payloads.TRY_LATER:
                raise
        except RPCError as error:
            # Temporal takes no update while a workflow's task keeps failing, as it does when workers die in a row.
            refusals += 1
            if error.status != RPCStatusCode.FAILED_PRECONDITION or refusals > _MAX_REFUSALS:
                raise
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
