"""Temporal: a conversation is a workflow, and the model is an activity.

A worker polls only while it serves a request, so a scenario decides which worker takes each. No workflow is cached, so
each is replayed at every step. An activity cannot stream, so the streamed form passes its calls by `save_calls`.
"""

import asyncio
import atexit
import contextlib
import functools
import subprocess
import sys
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import RetryPolicy
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

import temporal_server
from conformance.world import Reply, Way, labels_of
from dsh_sched import Resolve, ToolCall
from dsh_sched.integrations.temporal import Batches, batch_activity, get_pending, save_calls, send_answers

# What a killed worker had taken goes to the next after this long.
_PATIENCE = timedelta(seconds=3)
_AT_ONCE = RetryPolicy(initial_interval=timedelta(seconds=0.1), backoff_coefficient=1)


@workflow.defn
class Conversation:
    def __init__(self):
        self.batches = Batches(heartbeat_timeout=_PATIENCE, retry_policy=_AT_ONCE)

    @workflow.run
    async def run(self, chat: str, scripts: list[str]) -> None:
        await asyncio.gather(*(self.branch(chat, script) for script in scripts))

    async def branch(self, chat, script, turns_done=0):
        options = {"start_to_close_timeout": _PATIENCE, "retry_policy": _AT_ONCE}
        while reply := await workflow.execute_activity("model", args=[chat, script, turns_done], **options):
            if isinstance(reply, str):
                await self.batches.run(run_id=reply, context=chat)
            else:
                await self.batches.run(_calls(reply), context=chat)
            turns_done += 1


def _calls(reply):
    return [ToolCall(each["id"], each["name"], each["args"]) for each in reply]


@functools.cache
def _server():
    """Its keeper, address and namespace. Another process starts it, as one that has had a client cannot fork."""
    keeper = subprocess.Popen([sys.executable, temporal_server.__file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(keeper.communicate)
    return keeper, *keeper.stdout.readline().decode().split()


def stop_server():
    if _server.cache_info().currsize:
        keeper, *_ = _server()
        atexit.unregister(keeper.communicate)
        keeper.communicate()
        _server.cache_clear()


class Temporal(Way):
    name = "Temporal"
    features = ("branches",)
    points_per_conversation = 3  # A conversation costs more here, so each is to see more kills.

    @classmethod
    def prepare(cls):
        _server()

    @contextlib.asynccontextmanager
    async def opened(self):
        _, address, namespace = _server()
        self._client = await Client.connect(address, namespace=namespace)
        self._queue, self._requests = str(self.world.folder), 0
        yield self

    async def send(self, chat, script, after=None):
        async with self._working():
            if after is not None:
                await self._handle(chat).cancel()
                with contextlib.suppress(WorkflowFailureError):
                    await self._handle(chat).result()
            options = {"id": self._handle(chat).id, "task_queue": self._queue, "task_timeout": _PATIENCE}
            await self._client.start_workflow(Conversation.run, args=[chat, script.splitlines()], **options)
            return await self._reply(chat)

    async def approve(self, chat, reply):
        answers = {item["id"]: self.world.answer_to(item) for item in reply.state}
        answers = {id: Resolve(each["resolve"]) if isinstance(each, dict) else each for id, each in answers.items()}
        async with self._working():
            await send_answers(self._handle(chat), answers)
            return await self._reply(chat, answered=answers.keys())

    async def recover(self, chat, again):
        try:
            await self._handle(chat).describe()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return await again()
        async with self._working():
            return await self._reply(chat)

    def _handle(self, chat):
        return self._client.get_workflow_handle(f"{self._queue}/{chat}")

    async def _reply(self, chat, answered=frozenset()):
        """A query replays the workflow, so this asks only once the store has a question."""
        handle = self._handle(chat)
        ending = asyncio.create_task(handle.result())
        try:
            while not (await asyncio.wait([ending], timeout=0.25))[0]:
                runs = await self.world.scope(chat).runs()
                if {item.id for run in runs if run.state == "suspended" for item in run.pending} - answered:
                    with contextlib.suppress(RPCError):  # It may have gone to the poll of a killed worker.
                        if pending := [item.to_json() for item in await get_pending(handle)]:
                            return Reply(True, labels_of(pending), pending)
            await ending
            return Reply()
        finally:
            ending.cancel()

    @contextlib.asynccontextmanager
    async def _working(self):
        if not self._requests:
            self._worker = self._new_worker()
            self._running = asyncio.create_task(self._worker.run())
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            if not self._requests:
                await asyncio.gather(self._worker.shutdown(), self._running)

    def _new_worker(self):
        @activity.defn
        async def model(chat: str, script: str, turns_done: int):
            reply = self.world.reply(script, turns_done)
            return await save_calls(self.world.scope(chat), _calls(reply)) if reply and self.streamed else reply

        return Worker(
            self._client,
            task_queue=self._queue,
            workflows=[Conversation],
            activities=[model, batch_activity(scope_for=self.world.scope)],
            workflow_runner=UnsandboxedWorkflowRunner(),
            max_cached_workflows=0,
            max_concurrent_workflow_tasks=2,  # More would only wait for the loop, and run out of time.
            max_heartbeat_throttle_interval=_PATIENCE / 4,
            debug_mode=True,  # On a loaded machine, a slow task is no deadlock.
        )
