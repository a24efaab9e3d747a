"""Which work a run of a workflow does, so that a run which does it again can be told from one that does new work.

Temporal gives a new run id to a retry and to a reset, which repeat work, and also to a continuation, a cron run and a
child, which do not. A run's *lineage* is a name that is the same for all the runs that do the same work:

- a run that a client started has its own id, which a reset keeps as the original one;
- a retry has the lineage of the run that failed;
- a continuation has one made from its predecessor's, and a child from its parent's and its number among the children.

The first event of a history says which of these a run is. The same way back gives a run's *twins*, the earlier runs of
its lineage. Temporal deletes old histories, so a lineage that was made from another is kept in the store. That also
keeps the way back short, as it ends at a run that is noted to have no twins.
"""

import hashlib
import json

import attrs
from temporalio import activity

from ...store import RunStore
from . import _notes
from ._histories import WorkflowRun
from ._payloads import refusal

_ROOT = _notes.scope_of(())
_RETRY, _CONTINUED = "retry", "continued"


@attrs.frozen
class Lineage:
    name: str
    twins: list[WorkflowRun]


@attrs.frozen
class _Step:
    """How a run came from the one before it. ``how`` is a number for a child, and ``None`` for a run with no other."""

    run: WorkflowRun
    how: str | int | None
    is_reset: bool


async def lineage(store: RunStore) -> Lineage:
    """The lineage of the workflow that started this activity."""
    info = activity.info()
    assert info.workflow_id is not None and info.workflow_run_id is not None
    before, name, steps = await _way_back(store, WorkflowRun(info.namespace, info.workflow_id, info.workflow_run_id))
    twins: list[WorkflowRun] = []
    for step in reversed(steps):
        twins = await _twins(step, before, twins)
        if step.how not in (None, _RETRY):
            name = digest(name, f"child {step.how}" if isinstance(step.how, int) else step.how)
        name, _ = json.loads(await _notes.add(store, _ROOT, _note_name(step.run), json.dumps([name, bool(twins)])))
        before = step.run
    return Lineage(name, twins)


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _note_name(run: WorkflowRun) -> str:
    return f"temporal/run/{run.run_id}"


async def _way_back(store: RunStore, run: WorkflowRun) -> tuple[WorkflowRun, str, list[_Step]]:
    """The run at which it ends, that run's lineage, and the steps, from the latest."""
    steps: list[_Step] = []
    attempt = 1
    while True:
        noted = await _notes.read(store, _ROOT, _note_name(run)) if steps else []
        name, has_twins = json.loads(noted[0]) if noted else (run.run_id, True)
        start = await run.start() if has_twins else None
        if start is None:
            if attempt > 2 and not noted:
                raise refusal("Temporal has deleted earlier attempts of this workflow, which may have run these calls")
            return run, name, steps
        attempt, name = start.attempt, start.original_execution_run_id
        is_reset = name != run.run_id
        if start.continued_execution_run_id:
            steps.append(_Step(run, _RETRY if attempt > 1 else _CONTINUED, is_reset))
            run = run.sibling(start.continued_execution_run_id)
        elif start.HasField("parent_workflow_execution"):
            ids = start.parent_workflow_execution
            parent = WorkflowRun(start.parent_workflow_namespace, ids.workflow_id, ids.run_id)
            number = await parent.number_of_child(start.parent_initiated_event_id)
            steps.append(_Step(run, number or f"child {name}", is_reset))
            run = parent
        else:
            return run, name, [*steps, _Step(run, None, True)] if is_reset else steps


async def _twins(step: _Step, before: WorkflowRun, its_twins: list[WorkflowRun]) -> list[WorkflowRun]:
    firsts: list[WorkflowRun | None] = []
    if step.how == _CONTINUED:
        firsts = [await twin.continuation() for twin in its_twins]
    elif isinstance(step.how, int):
        firsts = [await twin.child(step.how) for twin in its_twins]
    if step.is_reset:
        firsts += await step.run.bases()
    twins = [*its_twins, before] if step.how == _RETRY else []
    for first in filter(None, firsts):
        twins += await first.with_retries()
    return list(dict.fromkeys(twins))
