"""One way to drive an agent in each framework, with that framework's own scripted model.

A driver is made of a scope, a script and a folder, in which it keeps what the framework needs to resume. So a new
driver on the same folder is the agent after a restart. A script is a list of turns, each a list of ``call(...)``.
"""

import asyncio
import base64
import contextlib
import io
import json
import os

os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false", OPENAI_AGENTS_DISABLE_TRACING="1")

import agents
import agents.testing
import anyio
import attrs
import pydantic_ai
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command
from PIL import Image
from pydantic_ai import messages as parts
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from dsh_sched import Ask, ToolRunContext, tool
from dsh_sched.integrations import langchain, openai_agents
from dsh_sched.integrations.pydantic_ai import ToolProgressEvent, Toolset


def call(call_id, name, /, **arguments):
    return {"id": call_id, "name": name, "args": arguments}


def picture(height=1, format="PNG"):
    """In base64."""
    data = io.BytesIO()
    Image.new("L", (1, height)).save(data, format)
    return base64.b64encode(data.getvalue()).decode()


def program(code, call_id="p"):
    return call(call_id, "run_code", code=code, description="Try it")


class Ledger:
    """Tools whose effects show a lost update, a wrong order or a repeat."""

    def __init__(self):
        self.total, self.effects = 0, []
        self.met = anyio.Event()

    def install(self, scope):
        @tool
        async def add(n: int) -> int:
            """Add to the total."""
            before = self.total
            await anyio.sleep(0.01)
            self.total = before + n
            self.effects.append(f"add {n}")
            return self.total

        @tool(is_concurrency_safe=True)
        async def pay(n: int) -> str:
            self.effects.append(f"pay {n}")
            return f"paid {n}"

        @tool(is_concurrency_safe=True)
        async def note(text: str, ctx: ToolRunContext) -> str:
            self.effects.append(text)
            return f"{text} for {ctx.deps}"

        @tool(is_concurrency_safe=True, timeout_ms=20_000)
        async def meet(first: bool) -> str:
            await self.met.wait() if first else self.met.set()
            return "met"

        async def gate(execution, next):
            return Ask("moves money") if execution.name == "pay" else await next()

        for definition in (add, pay, note, meet):
            scope.register(definition)
        scope.on("tools/pre-execute", gate)
        return self


@attrs.define
class Outcome:
    """``answers`` are the texts that the model was sent, by call id. ``asked`` are the ids that wait for approval."""

    answers: dict
    output: object = None
    is_paused: bool = False
    asked: list = attrs.Factory(list)


class Driver:
    def __init__(self, scope, script, folder, *, streamed=False, **options):
        self.scope, self.script, self.folder, self.streamed, self.options = scope, script, folder, streamed, options
        self.offered = {}  # Descriptions, by name.
        self.prompt = ""
        self.requests = 0
        self.progress = []

    def turn(self, step):
        self.requests += 1
        return self.script[step] if step < len(self.script) else []


class ScriptedChat(GenericFakeChatModel):
    """LangChain's fake model cannot bind tools, and a restart would begin its script again."""

    driver: object
    messages: object = None
    disable_streaming: bool = True

    def bind_tools(self, tools, **kwargs):
        functions = [each["function"] for each in tools if isinstance(each, dict)]
        self.driver.offered = {function["name"]: function["description"] for function in functions}
        return self

    def _generate(self, messages, *args, **kwargs):
        self.driver.prompt = "".join(message.text for message in messages if isinstance(message, SystemMessage))
        self.driver.sent = messages
        calls = self.driver.turn(sum(isinstance(message, AIMessage) for message in messages))
        return ChatResult(generations=[ChatGeneration(message=AIMessage("" if calls else "done", tool_calls=calls))])


class Graph(Driver):
    config = {}  # noqa: RUF012

    def build(self, checkpointer):
        def model(state, runtime):
            scope = self.options.get("scope_for", lambda runtime: self.scope)(runtime)
            return {
                "messages": [ScriptedChat(driver=self).bind_tools(langchain.tools(scope)).invoke(state["messages"])]
            }

        graph = StateGraph(MessagesState).add_node(model).add_node(langchain.ToolNode(self.scope, **self.options))
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition)
        graph.add_conditional_edges("tools", lambda state: END if langchain.concluded(state) else "model")
        return graph.compile(checkpointer=checkpointer)

    @staticmethod
    def user_of(runtime):
        return runtime.context

    async def run(self, user=None):
        return await self.go({"messages": [HumanMessage("go")]}, user)

    async def resume(self, decisions):
        pending = json.loads((self.folder / "pending.json").read_text())
        words = {True: "allowed-once", False: {"reject": "not today"}}
        answers = {item["id"]: words[decisions[item["call_id"].split(":")[0]]] for item in pending}
        return await self.go(Command(resume=answers), None)

    async def go(self, given, user):
        config = {"configurable": {"thread_id": user or "t"}, **self.config}
        async with AsyncSqliteSaver.from_conn_string(str(self.folder / "checkpoints.db")) as saver:
            graph = self.build(saver)
            if self.streamed:
                async for mode, chunk in graph.astream(given, config, context=user, stream_mode=["messages", "custom"]):
                    self.progress += [chunk["message"]] if mode == "custom" else []
            else:
                await graph.ainvoke(given, config, context=user)
            return self.outcome(await graph.aget_state(config))

    def run_sync(self):
        self.messages = self.build(None).invoke({"messages": [HumanMessage("go")]})["messages"]
        return Outcome({m.tool_call_id: m.text for m in self.messages if isinstance(m, ToolMessage)})

    def outcome(self, state):
        self.messages, self.interrupts = state.values["messages"], state.interrupts
        answers = {message.tool_call_id: message.text for message in self.messages if isinstance(message, ToolMessage)}
        if not state.interrupts:
            return Outcome(answers, self.messages[-1].text)
        pending = [item for each in state.interrupts if isinstance(each.value, list) for item in each.value]
        (self.folder / "pending.json").write_text(json.dumps(pending))
        questions = [each.value for each in state.interrupts if not isinstance(each.value, list)]
        return Outcome(answers, None, True, [*questions, *(item["call_id"] for item in pending)])


class CreateAgent(Graph):
    before = after = own_tools = ()

    def build(self, checkpointer):
        middleware = [*self.before, langchain.Middleware(self.scope, **self.options), *self.after]
        return create_agent(
            ScriptedChat(driver=self),
            self.own_tools,
            system_prompt="Be brief.",
            middleware=middleware,
            checkpointer=checkpointer,
        )


class PydanticAI(Driver):
    output_type = str
    wrap = staticmethod(lambda toolset: toolset)
    capabilities = ()

    def build(self):
        def next_calls(messages, info):
            self.offered = {each.name: each.description for each in info.function_tools}
            self.prompt = info.instructions or ""
            return self.turn(sum(isinstance(message, parts.ModelResponse) for message in messages))

        async def whole(messages, info):
            calls = [parts.ToolCallPart(c["name"], c["args"], c["id"]) for c in next_calls(messages, info)]
            return parts.ModelResponse(calls or [parts.TextPart("done")])

        async def streamed(messages, info):
            calls = next_calls(messages, info)
            for index, c in enumerate(calls):
                yield {index: DeltaToolCall(c["name"], json.dumps(c["args"]), tool_call_id=c["id"])}
            if not calls:
                yield "done"

        return pydantic_ai.Agent(
            FunctionModel(whole, stream_function=streamed),
            toolsets=[self.wrap(Toolset(self.scope, **self.options))],
            output_type=[self.output_type, pydantic_ai.DeferredToolRequests],
            capabilities=list(self.capabilities),
        )

    @staticmethod
    def user_of(ctx):
        return ctx.deps

    async def run(self, user=None):
        return await self.go("go", deps=user)

    async def resume(self, decisions, metadata=None):
        history = parts.ModelMessagesTypeAdapter.validate_json((self.folder / "history.json").read_bytes())
        waiting = json.loads((self.folder / "waiting.json").read_text())
        waiting = (
            waiting if isinstance(waiting, dict) else {id: {} for id in waiting}
        )  # Version 0.1 saved the ids alone.
        approvals = {id: decisions.get(id, True) or pydantic_ai.ToolDenied("not today") for id in waiting}
        results = pydantic_ai.DeferredToolResults(
            approvals=approvals, metadata=waiting if metadata is None else metadata
        )
        return await self.go(None, message_history=history, deferred_tool_results=results)

    async def go(self, prompt, **options):
        async def on_events(ctx, events):
            self.progress += [e.activity["message"] async for e in events if isinstance(e, ToolProgressEvent)]

        handler = on_events if self.streamed else None
        return self.outcome(await self.build().run(prompt, event_stream_handler=handler, **options))

    def run_sync(self):
        with own_loop():
            return self.outcome(self.build().run_sync("go"))

    def outcome(self, result):
        self.result = result
        self.parts = [part for message in result.all_messages() for part in message.parts]
        answers = {p.tool_call_id: p.content for p in self.parts if isinstance(p, parts.ToolReturnPart)}
        if not isinstance(result.output, pydantic_ai.DeferredToolRequests):
            return Outcome(answers, result.output)
        waiting = {
            each.tool_call_id: result.output.metadata.get(each.tool_call_id, {})
            for each in (*result.output.approvals, *result.output.calls)
        }
        (self.folder / "history.json").write_bytes(result.all_messages_json())
        (self.folder / "waiting.json").write_text(json.dumps(waiting))
        asked = [item["call_id"] for metadata in waiting.values() for item in metadata.get("pending", ())]
        return Outcome(answers, None, True, asked)


class AgentsSDK(Driver):
    run_options = {}  # noqa: RUF012
    adjust = staticmethod(lambda tools: tools)

    def build(self):
        def respond(request):
            self.offered = {each.name: each.description for each in request.tools}
            seen = {item.get("call_id") for item in request.input if isinstance(item, dict)}
            calls = self.turn(sum(turn[0]["id"] in seen for turn in self.script))
            items = [
                agents.testing.function_call(c["name"], c["args"], call_id=c["id"], namespace=c.get("namespace"))
                for c in calls
            ]
            return items or [agents.testing.assistant_message("done")]

        return agents.Agent(
            name="clerk",
            model=agents.testing.ScriptedModel([agents.testing.ModelStep.respond(respond)] * (len(self.script) + 1)),
            tools=self.adjust(openai_agents.tools(self.scope, **self.options)),
            tool_use_behavior=openai_agents.stop_when_concluded,
        )

    @staticmethod
    def user_of(context):
        return context.context

    async def run(self, user=None):
        return await self.go(self.build(), "go", context=user)

    async def resume(self, decisions, *, always=False):
        """A call that is not in ``decisions`` is approved, and one with ``None`` is left undecided."""
        agent = self.build()
        state = await agents.RunState.from_string(agent, (self.folder / "state.json").read_text())
        for item in state.get_interruptions():
            decision = decisions.get(item.raw_item.call_id, True)
            if decision:
                state.approve(item, always_approve=always)
            elif decision is False:
                state.reject(item, rejection_message="not today")
        return await self.go(agent, state)

    async def go(self, agent, given, **options):
        if not self.streamed:
            return self.outcome(await agents.Runner.run(agent, given, **options, **self.run_options))
        result = agents.Runner.run_streamed(agent, given, **options, **self.run_options)
        async for _ in result.stream_events():
            pass
        return self.outcome(result)

    def run_sync(self):
        with own_loop():
            return self.outcome(agents.Runner.run_sync(self.build(), "go"))

    def outcome(self, result):
        outputs = [item for item in result.to_input_list() if item.get("type") == "function_call_output"]
        answers = {item["call_id"]: item["output"] for item in outputs}
        if not result.interruptions:
            return Outcome(answers, result.final_output)
        (self.folder / "state.json").write_text(result.to_state().to_string())
        self.waiting = [item.raw_item.call_id for item in result.interruptions]
        return Outcome(answers, None, True, [i.raw_item.call_id for i in result.interruptions if i.name == "pay"])


@contextlib.contextmanager
def own_loop():
    """``run_sync`` leaves the thread's loop open."""
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        yield
    finally:
        asyncio.set_event_loop(None)
        loop.close()
