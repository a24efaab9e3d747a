"""pydantic-ai: with a history that the service keeps, and with one that a browser keeps, through each UI protocol.

The two clients build their messages from the stream, as the protocols' own do.
"""

import asyncio
import contextlib
import copy
import hashlib
import json
import os
import re

from conformance.world import Reply, Way, labels_of

# isort: split
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults
from pydantic_ai import messages as parts
from pydantic_ai.capabilities import Hooks
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.ui.ag_ui import AGUIAdapter
from pydantic_ai.ui.vercel_ai import VercelAIAdapter

from dsh_sched.integrations.pydantic_ai import Toolset


class Plain(Way):
    name = "pydantic-ai"
    features = ("gate", "retry", "branches")

    @contextlib.asynccontextmanager
    async def opened(self):
        def next_calls(messages):
            prompts = [(n, p) for n, m in enumerate(messages) for p in m.parts if isinstance(p, parts.UserPromptPart)]
            start, prompt = prompts[-1]
            return self.world.reply(prompt.content, sum(isinstance(m, parts.ModelResponse) for m in messages[start:]))

        async def whole(messages, info):
            calls = [parts.ToolCallPart(c["name"], c["args"], c["id"]) for c in next_calls(messages)]
            return parts.ModelResponse(calls or [parts.TextPart("done")])

        async def streamed(messages, info):
            calls = next_calls(messages)
            for n, c in enumerate(calls):
                yield {n: DeltaToolCall(c["name"], json.dumps(c["args"]), tool_call_id=c["id"])}
            if not calls:
                yield "done"

        async def retry(ctx, *, call, tool_def, args, handler):
            with contextlib.suppress(ConnectionError):
                return await handler(args)
            return await handler(args)

        toolset = Toolset(scope_for=lambda ctx: self.world.scope(ctx.deps))
        if self.feature == "gate":
            toolset = toolset.approval_required(lambda ctx, tool, args: tool.name == "gated")
        if self.feature == "retry":
            self.world.runtime.propagate(ConnectionError)
        self.agent = Agent(
            FunctionModel(whole, stream_function=streamed),
            name="clerk",
            toolsets=[toolset],
            output_type=[str, DeferredToolRequests],
            capabilities=[Hooks(tool_execute=retry)] if self.feature == "retry" else [],
        )
        yield self

    async def send(self, chat, script, after=None):
        if self.feature == "branches":
            await asyncio.gather(*(self._go(chat, each, []) for each in script.splitlines()))
            return Reply()
        return await self._go(chat, script, [] if after is None else after.state["history"][:1])

    async def approve(self, chat, reply):
        metadata = {
            id: {"answers": {item["id"]: self.world.answer_to(item) for item in items}}
            for id, items in reply.state["waiting"].items()
        }
        results = DeferredToolResults(approvals=dict.fromkeys(metadata, True), metadata=metadata)
        self.world.save(chat, None)
        return await self._go(chat, None, reply.state["history"], results)

    async def recover(self, chat, again):
        history = self.world.load(chat)
        return await (again() if history is None else self._go(chat, None, history))

    def without_fields(self, reply):
        history = [{"kind": each["kind"], "parts": each["parts"]} for each in reply.state["history"]]
        return Reply(True, reply.asked, {**reply.state, "history": history})

    async def _go(self, chat, prompt, history, results=None):
        """Each new response is saved before its calls run."""
        messages = parts.ModelMessagesTypeAdapter.validate_json(json.dumps(history))
        options = {"deferred_tool_results": results, "deps": chat, "conversation_id": chat}
        async with self.agent.iter(prompt, message_history=messages, **options) as run:
            async for node in run:
                if Agent.is_call_tools_node(node) and node.model_response.run_id == run.run_id:
                    self.world.save(chat, json.loads(run.all_messages_json()))
                if self.streamed and (Agent.is_model_request_node(node) or Agent.is_call_tools_node(node)):
                    async with node.stream(run.ctx) as events:
                        [event async for event in events]
        requests = run.result.output
        if not isinstance(requests, DeferredToolRequests):
            return Reply()
        waiting, asked = {}, []
        for call in requests.approvals:
            metadata = requests.metadata.get(call.tool_call_id)
            waiting[call.tool_call_id] = [] if metadata is None else metadata["pending"]
            asked += [call.args_as_dict()["label"]] if metadata is None else labels_of(metadata["pending"])
        return Reply(True, asked, {"history": json.loads(run.result.all_messages_json()), "waiting": waiting})


def _shown(name, arguments):
    """The labels that a person who sees only a call is asked about. In a program, that is the first."""
    if name == "run_code":
        return re.findall(r"tools\.(?:pay|gated)\(label='(.*?)'", arguments["code"])[:1]
    return [arguments["label"]] if name in ("pay", "gated") else []


def _id_of(script):
    """A browser sends a message again under the same id."""
    return hashlib.sha256(script.encode()).hexdigest()[:8]


class Browser(Plain):
    features = ("gate", "retry")
    asks_about_unknown = saves_replies = False
    recover = Way.recover
    without_fields = Way.without_fields  # Every history that comes back has lost them.

    async def events(self, adapter, chat, body, **options):
        adapter = adapter(self.agent, adapter.build_run_input(json.dumps(body).encode()), **options)
        lines = [line async for line in adapter.encode_stream(adapter.run_stream(deps=chat))]
        return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


class Vercel(Browser):
    name = "pydantic-ai, Vercel"

    async def send(self, chat, script, after=None):
        said = {"id": _id_of(script), "role": "user", "parts": [{"type": "text", "text": script}]}
        return await self._post(chat, [*(after.state if after else ()), said])

    async def approve(self, chat, reply):
        messages = copy.deepcopy(reply.state)
        for part in messages[-1]["parts"]:
            if part.get("state") == "approval-requested":
                part.update(state="approval-responded", approval={**part["approval"], "approved": True})
        return await self._post(chat, messages)

    async def _post(self, chat, messages):
        body = {"trigger": "submit-message", "id": chat, "messages": messages}
        chunks = await self.events(VercelAIAdapter, chat, body, sdk_version=6)
        if messages[-1]["role"] == "user":
            messages = [*messages, {"id": os.urandom(4).hex(), "role": "assistant", "parts": []}]
        own = messages[-1]["parts"]
        for chunk in chunks:
            part = next((each for each in own if each.get("toolCallId", "") == chunk.get("toolCallId")), None)
            match chunk.get("type"):
                case "error":
                    raise RuntimeError(chunk["errorText"])
                case "start-step":
                    own.append({"type": "step-start"})
                case "message-metadata":
                    messages[-1]["metadata"] = chunk["messageMetadata"]
                case "tool-input-available" if part is None:
                    fields = {"toolCallId": chunk["toolCallId"], "state": "input-available", "input": chunk["input"]}
                    own.append({"type": f"tool-{chunk['toolName']}", **fields})
                case "tool-approval-request":
                    part.update(state="approval-requested", approval={"id": chunk["approvalId"]})
                case "tool-output-available":
                    part.update(state="output-available", output=chunk["output"])
                case "tool-output-error":
                    part.update(state="output-error", errorText=chunk["errorText"])
        waiting = [part for part in own if part.get("state") == "approval-requested"]
        asked = [label for part in waiting for label in _shown(part["type"].removeprefix("tool-"), part["input"])]
        return Reply(bool(waiting), asked, messages)


class AGUI(Browser):
    name = "pydantic-ai, AG-UI"

    async def send(self, chat, script, after=None):
        said = {"id": _id_of(script), "role": "user", "content": script}
        return await self._post(chat, [*(after.state["messages"] if after else ()), said], [])

    async def approve(self, chat, reply):
        resume = [{"interruptId": id, "status": "resolved", "payload": {"approved": True}} for id in reply.state["ids"]]
        return await self._post(chat, reply.state["messages"], resume)

    async def _post(self, chat, messages, resume):
        body = {"threadId": chat, "runId": os.urandom(4).hex(), "messages": messages, "resume": resume}
        events = await self.events(
            AGUIAdapter, chat, {**body, "state": {}, "tools": [], "context": [], "forwardedProps": {}}
        )
        messages, interrupts = copy.deepcopy(messages), []

        def function(call_id):
            return next(c["function"] for m in reversed(messages) for c in m.get("toolCalls", ()) if c["id"] == call_id)

        for event in events:
            match event["type"]:
                case "RUN_ERROR":
                    raise RuntimeError(event["message"])
                case "TOOL_CALL_START":
                    if messages[-1]["id"] != event["parentMessageId"]:
                        messages.append({"id": event["parentMessageId"], "role": "assistant", "toolCalls": []})
                    written = {"name": event["toolCallName"], "arguments": ""}
                    messages[-1]["toolCalls"].append(
                        {"id": event["toolCallId"], "type": "function", "function": written}
                    )
                case "TOOL_CALL_ARGS":
                    function(event["toolCallId"])["arguments"] += event["delta"]
                case "TOOL_CALL_RESULT":
                    fields = {"toolCallId": event["toolCallId"], "content": event["content"]}
                    messages.append({"id": event["messageId"], "role": "tool", **fields})
                case "RUN_FINISHED":
                    interrupts = event.get("outcome", {}).get("interrupts", [])
        asked = []
        for each in interrupts:
            written = function(each["toolCallId"])
            items = each.get("metadata", {}).get("pending")
            asked += _shown(written["name"], json.loads(written["arguments"])) if items is None else labels_of(items)
        return Reply(bool(interrupts), asked, {"messages": messages, "ids": [each["id"] for each in interrupts]})
