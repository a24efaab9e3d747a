"""The ways in. To add one, subclass `Way` in a module of its own, and list it here."""

import os

os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false", OPENAI_AGENTS_DISABLE_TRACING="1")

from conformance.agents_sdk_way import AgentsSDK
from conformance.langgraph_ways import CreateAgent, Node
from conformance.own_loop import OwnLoop
from conformance.pydantic_ai_ways import AGUI, Plain, Vercel
from conformance.temporal_way import Temporal
from temporal_server import why_unavailable

WAYS = [OwnLoop, Node, CreateAgent, Plain, Vercel, AGUI, AgentsSDK]
WHY_NO_TEMPORAL = why_unavailable()
if WHY_NO_TEMPORAL is None:
    WAYS.append(Temporal)
