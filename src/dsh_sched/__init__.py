"""Runs an agent's tool calls: fast, in a safe order, under policy, with an answer for every call."""

from ._core.durable.answers import Answers, Resolve
from ._core.durable.listing import RunInfo
from ._core.pipeline.activity import Activity
from ._core.pipeline.decisions import (
    Accept,
    Allow,
    ApprovalOutcome,
    Ask,
    Block,
    Cancel,
    Deny,
    PostToolDecision,
    PreToolDecision,
    Reject,
)
from ._core.pipeline.execution import ToolCall, ToolExecutionToken
from ._core.pipeline.outcomes import Wait
from ._core.pipeline.signal import AbortSignal
from ._core.ptc.config import SandboxConfig
from ._core.runtime.opening import open_trio_runtime as open_runtime
from ._core.runtime.probe import SandboxCheck, check_sandbox
from ._core.runtime.scopes import (
    Agent,
    ApprovalRequest,
    Approver,
    PtcDispatchLog,
    Scope,
    ToolExecution,
    ToolGuard,
    ToolRunContext,
)
from ._core.scheduler.batch import Batch, CallHandle
from ._core.schema.dsl import parameter_schema_spec_to_json_schema, validate_args, value_schema_spec_to_json_schema
from ._core.schema.full import FullSchema
from ._core.schema.subset import assert_object_json_schema, assert_supported_json_schema
from ._core.schema.validate import Violation, validate_json_schema_value
from ._core.stores.interface import AnswerConflictError, RunBusyError
from ._core.tools.cards import (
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
from ._core.tools.decorator import tool
from ._core.tools.definition import ToolDefinition, ToolOutputDefinition, ToolSchema, define_tool
from ._core.tools.modes import Claims, ToolExecutionMode
from ._core.tools.presenting import call_view, result_view
from ._core.tools.registry import ToolPresentationMode
from ._core.values.content import ContentBlock, ImageBlock, TextBlock, UserMessage, content_from_json
from ._core.values.errors import (
    JsonSchemaError,
    ToolArgsError,
    ToolError,
    ToolErrorInfo,
    ToolFailure,
    ToolNotFoundError,
    ToolOutputError,
)
from ._core.values.json import JsonValue
from ._core.values.pending import Pending
from ._core.values.results import ToolExecutionFailure, ToolExecutionResult, ToolExecutionSuccess, ToolResult

__version__ = "0.2.0"

__all__ = [
    "AbortSignal",
    "Accept",
    "Activity",
    "Agent",
    "Allow",
    "AnswerConflictError",
    "Answers",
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
    "Pending",
    "PostToolDecision",
    "PreToolDecision",
    "PtcDispatchLog",
    "ReadFileLine",
    "ReadResultView",
    "Reject",
    "Resolve",
    "RunBusyError",
    "RunInfo",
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
    "Wait",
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
