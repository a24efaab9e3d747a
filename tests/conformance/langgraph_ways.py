"""LangGraph with its default durability, on its SQLite checkpointer, or on its PostgreSQL one if the store is there."""

import contextlib

from conformance.world import Reply, Way, labels_of

# isort: split
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command, RetryPolicy

from dsh_sched.integrations.langchain import Middleware, ToolNode


class Model(BaseChatModel):
    world: object
    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **kwargs):
        start = max(n for n, each in enumerate(messages) if isinstance(each, HumanMessage))
        calls = self.world.reply(messages[start].text, sum(isinstance(each, AIMessage) for each in messages[start:]))
        return ChatResult(generations=[ChatGeneration(message=AIMessage("" if calls else "done", tool_calls=calls))])

    async def _agenerate(self, messages, *args, **kwargs):
        return self._generate(messages)


class Node(Way):
    name = "`ToolNode`"
    features = ("retry", "branches")

    @contextlib.asynccontextmanager
    async def opened(self):
        is_postgres = "://" in str(self.world.store)
        place = self.world.store if is_postgres else str(self.world.folder / "checkpoints.db")
        async with (AsyncPostgresSaver if is_postgres else AsyncSqliteSaver).from_conn_string(place) as saver:
            await saver.setup()
            if self.feature == "retry":
                self.world.runtime.propagate(ConnectionError)
            self.graph = self._branches(saver) if self.feature == "branches" else self.build(saver)
            yield self

    def build(self, checkpointer):
        async def model(state):
            return {"messages": [await Model(world=self.world).ainvoke(state["messages"])]}

        retry = RetryPolicy(initial_interval=0, jitter=False) if self.feature == "retry" else None
        graph = (
            StateGraph(MessagesState).add_node(model).add_node(ToolNode(scope_for=self.scope_for), retry_policy=retry)
        )
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        return graph.compile(checkpointer=checkpointer)

    def scope_for(self, runtime):
        return self.world.scope(runtime.context)

    def _branches(self, checkpointer):
        graph, agent = StateGraph(MessagesState), self.build(None)
        for n in range(2):

            async def branch(state, n=n):
                await agent.ainvoke({"messages": [state["messages"][0].text.splitlines()[n]]})

            graph.add_node(f"branch{n}", branch).add_edge(START, f"branch{n}")
        return graph.compile(checkpointer=checkpointer)

    async def send(self, chat, script, after=None):
        return await self._go(chat, {"messages": [script]})

    async def approve(self, chat, reply):
        def answer(value):
            is_ours = isinstance(value, list)
            return {item["id"]: self.world.answer_to(item) for item in value} if is_ours else {"type": "approve"}

        answers = {id: answer(value) for id, value in reply.state}
        return await self._go(chat, Command(resume=answers if len(answers) > 1 else next(iter(answers.values()))))

    async def recover(self, chat, again):
        state = await self.graph.aget_state({"configurable": {"thread_id": chat}})
        return await (again() if state.created_at is None else self._go(chat, None))

    async def _go(self, chat, given):
        config, interrupts = {"configurable": {"thread_id": chat}}, []
        if self.streamed:
            async for mode, chunk in self.graph.astream(
                given, config, context=chat, stream_mode=["messages", "updates"]
            ):
                interrupts += chunk.get("__interrupt__", ()) if mode == "updates" else ()
        else:
            interrupts = ((await self.graph.ainvoke(given, config, context=chat)) or {}).get("__interrupt__", ())
        values = [each.value for each in interrupts]
        asked = [label for v in values for label in (labels_of(v) if isinstance(v, list) else [v["args"]["label"]])]
        return Reply(bool(interrupts), asked, [[each.id, each.value] for each in interrupts])


class CreateAgent(Node):
    name = "`create_agent`"
    features = ("gate", "retry", "branches")

    def build(self, checkpointer):
        others = {
            "gate": [HumanInTheLoopMiddleware({"gated": True}, interrupt_mode="per_call")],
            "retry": [ToolRetryMiddleware(initial_delay=0)],
        }
        middleware = [*others.get(self.feature, ()), Middleware(scope_for=self.scope_for)]
        return create_agent(Model(world=self.world), middleware=middleware, checkpointer=checkpointer)
