"""A server's tools as definitions, and its results as values and content."""

import json
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import attrs
import mcp_types as types
from mcp.shared.dispatcher import ProgressFnT

from .. import (
    ContentBlock,
    FullSchema,
    ImageBlock,
    TextBlock,
    ToolArgsError,
    ToolDefinition,
    ToolExecution,
    ToolExecutionResult,
    ToolExecutionToken,
    ToolOutputDefinition,
    ToolOutputError,
    ToolRunContext,
)
from ._config import ServerConfig
from ._connection import McpError

_UNDECLARED = ToolOutputDefinition(
    FullSchema({"type": ["string", "object"], "description": "Text, unparsed, unless the server sends a dict too."})
)


@attrs.frozen(eq=False)
class MountedTool(ToolDefinition):
    """A server's tool. `serve` passes its title and hints on to the client."""

    title: str | None = attrs.field(kw_only=True)
    annotations: types.ToolAnnotations | None = attrs.field(kw_only=True)


class Translator:
    def __init__(
        self,
        server: str,
        config: ServerConfig,
        call: Callable[[str, Mapping[str, Any], ProgressFnT], Awaitable[types.CallToolResult]],
        report: Callable[[str], None],
    ) -> None:
        self._server = server
        self._config = config
        self._call = call
        self._report = report
        self._known: dict[str, tuple[types.Tool, ToolDefinition]] = {}
        # A body gives only a value, so the server's own content waits here for the commit.
        self._answers: dict[ToolExecutionToken, tuple[object, list[ContentBlock]]] = {}
        self._error_images: dict[ToolExecutionToken, tuple[str, list[ImageBlock]]] = {}

    def definitions(self, tools: Sequence[types.Tool]) -> list[ToolDefinition]:
        """A tool that has not changed since the last list keeps its definition."""
        config, known = self._config, {}
        overridden = config.parallel if isinstance(config.parallel, Mapping) else ()
        named = {*(config.include_tools or ()), *config.exclude_tools, *config.idempotent, *overridden}
        for name in sorted(named - {tool.name for tool in tools}):
            self._report(f"its config names {name!r}, but it has no such tool")
        for tool in tools:
            if tool.name in config.exclude_tools or not (
                config.include_tools is None or tool.name in config.include_tools
            ):
                continue
            if tool.name in known:
                self._report(f"tool {tool.name!r} is listed twice; the first is used")
            elif (before := self._known.get(tool.name)) and before[0] == tool:
                known[tool.name] = before
            else:
                try:
                    known[tool.name] = (tool, self._define(tool))
                except ValueError as error:
                    self._report(f"tool {tool.name!r} is left out: {error}")
        self._known = known
        return [definition for _, definition in known.values()]

    def _define(self, tool: types.Tool) -> ToolDefinition:
        async def execute(arguments: Mapping[str, Any], context: ToolRunContext) -> object:
            try:
                json.dumps(arguments, ensure_ascii=False).encode()
            except UnicodeEncodeError:  # In the SDK's writer, this would end the connection.
                raise ToolArgsError("invalid arguments: a lone surrogate cannot be sent to an MCP server") from None
            result = await self._call(tool.name, arguments, _progress_to(context))
            content = [_block(block) for block in result.content]
            text = _text(result, content)
            if result.is_error:
                message = text or "the tool failed and gave no reason"
                self._error_images[context.token] = (message, [b for b in content if isinstance(b, ImageBlock)])
                raise McpError(message, code="MCP_TOOL_ERROR")
            value = _value(tool, result, text)
            self._answers[context.token] = (value, content)
            return value

        parallel = self._config.parallel
        if isinstance(parallel, Mapping):
            parallel = parallel.get(tool.name)
        if parallel is None:
            parallel = bool(tool.annotations and tool.annotations.read_only_hint)
        return MountedTool(
            f"{self._server}__{tool.name}",
            tool.description or tool.title or "",
            FullSchema(tool.input_schema),
            _UNDECLARED if tool.output_schema is None else ToolOutputDefinition(FullSchema(tool.output_schema)),
            execute,
            is_concurrency_safe=parallel,
            idempotent=tool.name in self._config.idempotent,
            project_content=self._project,
            finalize_content=self._forget,
            title=tool.title,
            annotations=tool.annotations,
        )

    def _project(self, execution: ToolExecution, result: ToolExecutionResult) -> list[ContentBlock] | None:
        """The server's own content, unless a wrapper has changed the result, as it may do to redact it."""
        if result.error is not None:
            message, images = self._error_images.get(execution.token, ("", []))
            is_unchanged = result.error.message == message and result.text.endswith(message)
            return [*result.content, *images] if images and is_unchanged else None
        value, content = self._answers.get(execution.token, (None, []))
        if not content or result.value != value:
            return None
        has_text = any(isinstance(block, TextBlock) for block in content)
        return content if has_text or value == "" else [*result.content, *content]

    def _forget(self, execution: ToolExecution, result: ToolExecutionResult) -> None:
        self._answers.pop(execution.token, None)
        self._error_images.pop(execution.token, None)


def _progress_to(context: ToolRunContext) -> ProgressFnT:
    latest = -math.inf

    async def report(progress: float, total: float | None, message: str | None) -> None:
        nonlocal latest
        if latest <= progress < math.inf:  # The SDK gives each report a task, and Trio runs those in any order.
            latest = progress
            context.progress(message, done=progress, total=total if math.isfinite(total or 0) else None)

    return report


def _text(result: types.CallToolResult, content: Sequence[ContentBlock]) -> str:
    text = "\n".join(block.text for block in content if isinstance(block, TextBlock))
    if not text and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return text


def _value(tool: types.Tool, result: types.CallToolResult, text: str) -> object:
    structured = result.structured_content
    if tool.output_schema is None:
        return structured if isinstance(structured, dict) else text
    if "structured_content" not in result.model_fields_set:
        raise ToolOutputError(f"the tool declares an output schema, but gave only this text: {text}")
    return structured


def _block(block: types.ContentBlock) -> ContentBlock:
    if isinstance(block, types.TextContent):
        return TextBlock(block.text)
    if isinstance(block, types.ImageContent):
        return ImageBlock(block.mime_type, block.data)
    if isinstance(block, types.ResourceLink):
        return TextBlock(f"[resource {block.name}: {block.uri}]")
    if isinstance(block, types.AudioContent):
        return TextBlock(f"[{block.mime_type} audio, not shown]")
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return TextBlock(resource.text)
    if resource.mime_type and resource.mime_type.startswith("image/"):
        return ImageBlock(resource.mime_type, resource.blob)
    return TextBlock(f"[binary resource {resource.uri}, not shown]")
