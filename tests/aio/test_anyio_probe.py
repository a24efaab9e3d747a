"""An asyncio runtime opens only on an anyio whose cancellations it can recognise."""

import asyncio

import pytest
from anyio._backends._asyncio import CancelScope

from dsh_sched.aio import open_blocking_runtime, open_runtime

on_asyncio = pytest.mark.loops("asyncio", "uvloop")


@pytest.fixture(
    params=[
        lambda message: message.replace("Cancelled via cancel scope", "Stopped by scope"),
        lambda message: message.partition("; reason")[0],
        lambda message: None,
    ],
    ids=["other words", "no reason", "no message"],
)
def reworded(request, monkeypatch):
    cancel = CancelScope.cancel

    def cancel_in_other_words(scope, reason=None):
        cancel(scope, reason)
        scope._cancel_reason = request.param(scope._cancel_reason)

    monkeypatch.setattr(CancelScope, "cancel", cancel_in_other_words)


@on_asyncio
async def test_a_reworded_cancellation_is_refused_before_anything_runs(reworded):
    tasks = asyncio.all_tasks()
    with pytest.raises(RuntimeError, match="install an earlier anyio"):
        async with open_runtime():
            pytest.fail("it opened")
    assert asyncio.all_tasks() == tasks


def test_the_blocking_form_refuses_it_too(reworded):
    with pytest.raises(RuntimeError, match="install an earlier anyio"), open_blocking_runtime():
        pytest.fail("it opened")


@on_asyncio
async def test_a_cancellation_during_the_probe_goes_on_and_leaves_no_task():
    async def opening():
        async with open_runtime():
            pytest.fail("it opened")

    tasks = asyncio.all_tasks()
    task = asyncio.create_task(opening())
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert asyncio.all_tasks() == tasks
