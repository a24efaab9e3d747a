"""Our own loop, on Chat Completions' messages. It saves each reply of the model before it runs it."""

import asyncio
import json

from conformance.world import Reply, Way, labels_of
from dsh_sched import Resolve, policies
from dsh_sched.providers import openai_chat


class OwnLoop(Way):
    name = "Our own loop"
    features = ("retry", "branches")

    async def send(self, chat, script, after=None):
        if self.feature == "branches":
            await asyncio.gather(*(self._begin(f"{chat}-{n}", each) for n, each in enumerate(script.splitlines())))
            return Reply()
        if self.feature == "retry":
            policies.retry(self.world.scope(chat), ["flaky"], delay_ms=0)
        if after is not None:
            await self.world.scope(chat).abort_run(after.state["run_id"])
        return await self._begin(chat, script)

    async def approve(self, chat, reply):
        answers = {item["id"]: self.world.answer_to(item) for item in reply.state["pending"]}
        answers = {id: Resolve(each["resolve"]) if isinstance(each, dict) else each for id, each in answers.items()}
        return await self._go(chat, reply.state["run_id"], answers)

    async def recover(self, chat, again):
        return await (again() if self.world.load(chat) is None else self._go(chat))

    async def _begin(self, chat, script):
        self.world.save(
            chat, {"script": script, "replies": [], "number": (self.world.load(chat) or {}).get("number", 0) + 1}
        )
        return await self._go(chat)

    async def _go(self, chat, answered=None, answers=None):
        scope, turns_done = self.world.scope(chat), 0
        if answered is not None and not answered.startswith(f"{self.world.load(chat)['number']}/"):
            raise LookupError("the conversation has moved on")
        while True:
            saved = self.world.load(chat)
            if turns_done == len(saved["replies"]):
                saved["replies"].append(self.world.reply(saved["script"], turns_done))
                self.world.save(chat, saved)
            calls, run_id = saved["replies"][turns_done], f"{saved['number']}/{turns_done}"
            if not calls:
                return Reply()
            turn = await self._run(scope, calls, run_id=run_id, answers=answers if run_id == answered else None)
            if turn.batch.suspended:
                pending = [item.to_json() for item in turn.batch.pending]
                return Reply(True, labels_of(pending), {"run_id": run_id, "pending": pending})
            turns_done += 1

    def _run(self, scope, calls, **options):
        written = [
            {
                "index": n,
                "id": c["id"],
                "type": "function",
                "function": {"name": c["name"], "arguments": json.dumps(c["args"])},
            }
            for n, c in enumerate(calls)
        ]
        if not self.streamed:
            return openai_chat.run(scope, {"role": "assistant", "tool_calls": written}, **options)
        chunks = [{"choices": [{"index": 0, "delta": {"tool_calls": [each]}}]} for each in written]
        end = {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]}
        return openai_chat.run_stream(scope, [*chunks, end], **options)
