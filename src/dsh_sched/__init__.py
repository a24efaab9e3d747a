"""Runs an agent's tool calls: fast, in a safe order, under policy, with an answer for every call."""

from .pipeline.decisions import (
    Accept,
    Allow,
    ApprovalOutcome,
    ApprovalRequest,
    Approver,
    Ask,
    Block,
    Cancel,
    Deny,
    PostToolDecision,
    PreToolDecision,
    ToolGuard,
)
from .pipeline.execution import PtcDispatchLog, ToolCall, ToolExecution, ToolExecutionToken, ToolRunContext
from .pipeline.signal import AbortSignal
from .ptc.config import SandboxConfig
from .runtime.opening import open_runtime
from .runtime.probe import SandboxCheck, check_sandbox
from .runtime.scopes import Agent, Scope
from .scheduler.batch import Batch, CallHandle
from .schema.dsl import parameter_schema_spec_to_json_schema, validate_args, value_schema_spec_to_json_schema
from .schema.full import FullSchema
from .schema.subset import assert_object_json_schema, assert_supported_json_schema
from .schema.validate import Violation, validate_json_schema_value
from .tools.cards import (
    DiffCallView,
    DiffResultView,
    FileDiff,
    FileLocation,
    GenericCallView,
    GenericResultView,
    ReadFileLine,
    ReadResultView,
    SearchFileMatches,
    SearchLineMatch,
    SearchMatchesResultView,
    SearchPathsResultView,
    TerminalCallView,
    TerminalResultView,
    ToolCallKind,
    ToolCallView,
    ToolResultView,
    WebFetchResultView,
    WebSearchResultView,
    WebSource,
)
from .tools.decorator import tool
from .tools.definition import ToolDefinition, ToolOutputDefinition, ToolSchema, define_tool
from .tools.modes import Claims, ToolExecutionMode
from .tools.presenting import call_view, result_view
from .tools.registry import ToolPresentationMode
from .values.content import ContentBlock, ImageBlock, TextBlock, UserMessage, content_from_json
from .values.errors import (
    JsonSchemaError,
    ToolArgsError,
    ToolError,
    ToolErrorInfo,
    ToolFailure,
    ToolNotFoundError,
    ToolOutputError,
)
from .values.json import JsonValue
from .values.results import ToolExecutionFailure, ToolExecutionResult, ToolExecutionSuccess, ToolResult

__all__ = [
    "AbortSignal",
    "Accept",
    "Agent",
    "Allow",
    "ApprovalOutcome",
    "ApprovalRequest",
    "Approver",
    "Ask",
    "Batch",
    "Block",
    "CallHandle",
    "Cancel",
    "Claims",
    "ContentBlock",
    "Deny",
    "DiffCallView",
    "DiffResultView",
    "FileDiff",
    "FileLocation",
    "FullSchema",
    "GenericCallView",
    "GenericResultView",
    "ImageBlock",
    "JsonSchemaError",
    "JsonValue",
    "PostToolDecision",
    "PreToolDecision",
    "PtcDispatchLog",
    "ReadFileLine",
    "ReadResultView",
    "SandboxCheck",
    "SandboxConfig",
    "Scope",
    "SearchFileMatches",
    "SearchLineMatch",
    "SearchMatchesResultView",
    "SearchPathsResultView",
    "TerminalCallView",
    "TerminalResultView",
    "TextBlock",
    "ToolArgsError",
    "ToolCall",
    "ToolCallKind",
    "ToolCallView",
    "ToolDefinition",
    "ToolError",
    "ToolErrorInfo",
    "ToolExecution",
    "ToolExecutionFailure",
    "ToolExecutionMode",
    "ToolExecutionResult",
    "ToolExecutionSuccess",
    "ToolExecutionToken",
    "ToolFailure",
    "ToolGuard",
    "ToolNotFoundError",
    "ToolOutputDefinition",
    "ToolOutputError",
    "ToolPresentationMode",
    "ToolResult",
    "ToolResultView",
    "ToolRunContext",
    "ToolSchema",
    "UserMessage",
    "Violation",
    "WebFetchResultView",
    "WebSearchResultView",
    "WebSource",
    "assert_object_json_schema",
    "assert_supported_json_schema",
    "call_view",
    "check_sandbox",
    "content_from_json",
    "define_tool",
    "open_runtime",
    "parameter_schema_spec_to_json_schema",
    "result_view",
    "tool",
    "validate_args",
    "validate_json_schema_value",
    "value_schema_spec_to_json_schema",
]
