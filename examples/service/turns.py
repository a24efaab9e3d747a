"""The agent loop. A turn goes from a user's message to the model's last word, or to a wait for approval.

Nothing of a conversation stays in a worker between requests. The history is saved before each batch, and the batch
is a durable run whose id is its place in that history. So any worker, also after a restart, can load the history and
go on: the same id resumes the same run, and repeats none of its calls. For the same reason it does no harm to start a
turn twice. The one that comes second finds the run held, or the history saved, and ends.
"""

import asyncio
import collections
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from dsh_sched import AbortSignal, Activity, Agent, Scope
from dsh_sched.providers import openai_chat
from dsh_sched.store import RunBusyError

from .database import ConflictError, Conversation, Database
from .model import Model
from .tools import Desk

logger = logging.getLogger(__name__)

MAX_STEPS = 40
REPORT_SECONDS = 0.2
RECOVERY_SECONDS = 5


@dataclass(eq=False)
class Turn:
    conversation: Conversation
    stop: AbortSignal = field(default_factory=AbortSignal)
    news: dict[str, Any] = field(default_factory=dict)  # The activity that the database does not have yet.

    def hear(self, activity: Activity) -> None:
        call = self.news.setdefault(self.conversation.run_id, {}).setdefault(activity.call_id, {})
        call |= {"message": None, "total": None, **activity.to_json()}
        if activity.kind == "ended":
            call["has_run"] = True


class Turns:
    """The turns that this worker is running. Leaving the block cancels them, which leaves their runs to be resumed."""

    def __init__(self, runtime: Scope, database: Database, model: Model) -> None:
        self._runtime = runtime
        self._database = database
        self._model = model
        self._running: set[Turn] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._spawn(_repeat(self.recover, RECOVERY_SECONDS))
        self._spawn(_repeat(lambda: self._report(*self._running, is_busy=True), REPORT_SECONDS))
        return self

    async def __aexit__(self, *exception: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def start(self, conversation: Conversation) -> None:
        """The turn has a task of its own, so that it goes on if the browser leaves."""
        self._spawn(self._run(Turn(conversation)))

    async def recover(self) -> None:
        """Take up each run whose worker has stopped, and each that has an answer or an expiry to act on."""
        for state in ("interrupted", "ready"):
            for run in await self._runtime.runs(below=True, state=state):
                if conversation := await self._database.conversation(run.path[-1]):
                    self.start(conversation)

    async def describe(self, conversation: Conversation) -> dict[str, Any]:
        with self.agent(conversation) as agent:
            pending = [] if conversation.is_answered else await agent.inbox()
        return {
            "history": conversation.history,
            "calls": list(conversation.activity.get(conversation.run_id, {}).values()),
            "pending": [item.to_json() for item in pending],
            "is_answered": conversation.is_answered,
            "is_busy": bool(conversation.is_busy),
        }

    @contextlib.contextmanager
    def agent(self, conversation: Conversation) -> Iterator[Agent]:
        """Runs are kept under the agents' names, so no conversation can reach those of another."""
        desk = Desk(self._database, conversation.shop, conversation.clerk)
        with self._runtime.agent(conversation.shop) as shop:
            yield shop.agent(conversation.id, deps=desk)

    def _spawn(self, work: Any) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)

    async def _report(self, *turns: Turn, is_busy: bool) -> None:
        """A page or a Stop may reach any worker, so activity goes out, and Stops come in, by way of the database."""
        news: dict[str, Any] = collections.defaultdict(dict)
        for turn in turns:
            news[turn.conversation.id] |= turn.news
            turn.news = {}
        stopped = await self._database.report(news, is_busy=is_busy) if turns else ()
        for turn in turns:
            if turn.conversation.id in stopped:
                turn.stop.abort("the user pressed Stop")

    async def _run(self, turn: Turn) -> None:
        self._running.add(turn)
        try:
            with self.agent(turn.conversation) as agent:
                agent.on("tools/activity", turn.hear)
                await self._advance(agent, turn)
        except (ConflictError, RunBusyError):
            return
        except Exception:
            logger.exception("a turn of conversation %s failed", turn.conversation.id)
        finally:
            self._running.remove(turn)
        await self._report(turn, is_busy=False)

    async def _advance(self, agent: Agent, turn: Turn) -> None:
        conversation, history = turn.conversation, turn.conversation.history
        for _ in range(MAX_STEPS):
            if conversation.is_answered:
                return
            if conversation.stop:
                turn.stop.abort("the user pressed Stop")
            if history[-1].get("tool_calls"):
                done = await openai_chat.run(agent, history[-1], run_id=conversation.run_id, signal=turn.stop)
                if done.batch.suspended:
                    await self._report(turn, is_busy=True)
                    if turn.stop.aborted:  # The Stop came as the run was being suspended.
                        continue
                    return
                history[-1:] = [done.assistant, *done.messages]
            elif turn.stop.aborted:
                history.append({"role": "assistant", "content": "Stopped."})
            else:
                history.append(await self._model(agent, history))
            await self._database.save(conversation)


async def _repeat(step: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        try:
            await step()
        except Exception:
            logger.exception("a task in the background failed, and will try again")
        await asyncio.sleep(seconds)
