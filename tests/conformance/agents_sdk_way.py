"""OpenAI's Agents SDK, whose state can be saved only when it has paused. Each conversation begins with a greeting."""

import contextlib
import itertools
import json

from conformance.world import Reply, Way

# isort: split
import agents
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from dsh_sched.integrations.openai_agents import tools

agents.set_tracing_disabled(True)


class AgentsSDK(Way):
    name = "Agents SDK"
    features = ("gate", "branches")
    asks_in_programs = asks_about_unknown = saves_replies = False

    @contextlib.asynccontextmanager
    async def opened(self):
        self.tools = tools(self.world.runtime, scope_for=lambda context: self.world.scope(context.context))
        for each in self.tools:
            each.needs_approval = each.name == "gated" and self.feature == "gate"
        yield self

    def _agent(self, name="clerk"):
        def respond(request):
            kinds = [item.get("role") or item["type"] for item in request.input]
            start = len(kinds) - kinds[::-1].index("user") - 1
            is_call = [kind == "function_call" for kind in kinds[start:]]
            turns_done = sum(this and not before for before, this in itertools.pairwise(is_call))
            calls = self.world.reply(request.input[start]["content"], turns_done)
            return [function_call(c["name"], c["args"], call_id=c["id"]) for c in calls] or [assistant_message("done")]

        return agents.Agent(name=name, model=ScriptedModel([ModelStep.respond(respond)] * 5), tools=self.tools)

    async def send(self, chat, script, after=None):
        if self.feature != "branches":
            greeting = {**assistant_message("Hello").model_dump(exclude_none=True), "id": f"msg_{chat}"}
            return await self._go(self._agent(), [greeting, {"role": "user", "content": script}], context=chat)
        calls = [
            function_call(name, {"input": each}, call_id=name)
            for name, each in zip("xy", script.splitlines(), strict=True)
        ]
        helpers = [self._agent(name).as_tool(name, "Helps.") for name in "xy"]
        boss = agents.Agent(name="boss", model=ScriptedModel([calls, [assistant_message("done")]]), tools=helpers)
        return await self._go(boss, "go", context=chat)

    async def approve(self, chat, reply):
        agent = self._agent()
        state = await agents.RunState.from_string(agent, reply.state, context_override=agents.RunContextWrapper(chat))
        for item in state.get_interruptions():
            state.approve(item)
        return await self._go(agent, state)

    async def _go(self, agent, given, **options):
        if self.streamed:
            result = agents.Runner.run_streamed(agent, given, **options)
            [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, given, **options)
        if not result.interruptions:
            return Reply()
        asked = [json.loads(item.arguments)["label"] for item in result.interruptions if item.name in ("pay", "gated")]
        return Reply(True, asked, result.to_state().to_string(context_serializer=lambda chat: {}))
