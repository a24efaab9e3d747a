"""A LangChain tool as one of ours."""

import dataclasses
import inspect
import json
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pydantic
from langchain_core.messages import ToolMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import ensure_config
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId, StructuredTool, Tool, ToolException
from langchain_core.tools.base import get_all_basemodel_annotations
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.errors import ParentCommand
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.types import Command

from ... import (
    ContentBlock,
    FullSchema,
    ImageBlock,
    TextBlock,
    ToolDefinition,
    ToolError,
    ToolOutputDefinition,
    ToolRunContext,
)
from .._turn import current_turn
from ._graph_turn import GraphTurn
from ._messages import answers, updated_messages
from ._returned import Returned, as_context

_BLOCK_TYPES = ("text", "image", "image_url", "file", "audio", "video")


def from_langchain(tool: BaseTool, **options: Any) -> ToolDefinition:
    """Make a definition to register. ``options`` are `ToolDefinition`'s, and ``name`` and ``description``.

    Like any tool, it is exclusive unless ``is_concurrency_safe`` or ``claims`` says otherwise.
    """
    if not isinstance(tool, BaseTool):
        raise TypeError(f"from_langchain takes a BaseTool, such as LangChain's @tool makes, not {type(tool).__name__}")
    body = LangChainBody(tool)
    return ToolDefinition(
        options.pop("name", tool.name),
        options.pop("description", tool.description),
        FullSchema(_parameters(tool)),
        ToolOutputDefinition({}, _render),
        body.run_async if body.is_async else body.run,  # We wait for a thread of ours to end, and LangChain does not.
        **options,
    )


def _parameters(tool: BaseTool) -> dict[str, Any]:
    schema = tool.tool_call_schema
    if isinstance(schema, type) and issubclass(schema, pydantic.BaseModel) and tool.args_schema is not None:
        try:
            schema = schema.model_json_schema()
        except pydantic.PydanticUserError as error:
            raise TypeError(f"tool {tool.name!r} has a parameter that JSON cannot hold: {error.message}") from error
    elif not isinstance(schema, dict):
        schema = convert_to_openai_tool(tool)["function"]["parameters"]
    return {key: value for key, value in schema.items() if key not in ("title", "description")}


class LangChainBody:
    def __init__(self, tool: BaseTool) -> None:
        self._tool = tool
        function, self.is_async = _function_of(tool)
        hints = _hints_of(function)
        self._returns = hints.pop("return", Any)
        if tool.response_format == "content_and_artifact":
            self._returns = next(iter(typing.get_args(self._returns)), Any)
        parameters = inspect.signature(function).parameters.values()
        self._optional = {parameter.name for parameter in parameters if parameter.default is not parameter.empty}
        if not isinstance(tool.args_schema, dict):
            hints |= get_all_basemodel_annotations(tool.get_input_schema())
        self._markers = {name: marker for name, hint in hints.items() for marker in _markers(hint)}
        for name, marker in self._markers.items():
            is_known = _is(marker, InjectedState, InjectedStore, InjectedToolCallId, ToolRuntime)
            if not is_known and name not in self._optional:
                raise TypeError(
                    f"tool {tool.name!r}: nothing here can supply the injected argument {name!r}; "
                    "give it a default, or take it from ToolRuntime's context"
                )

    def run(self, arguments: Mapping[str, Any], ctx: ToolRunContext) -> Any:
        try:
            output = self._tool.invoke(*self._request(arguments, ctx))
        except (ParentCommand, ToolException, pydantic.ValidationError) as error:
            output = self._output_for(error)
        return self._value(output, ctx)

    async def run_async(self, arguments: Mapping[str, Any], ctx: ToolRunContext) -> Any:
        try:
            output = await self._tool.ainvoke(*self._request(arguments, ctx))
        except (ParentCommand, ToolException, pydantic.ValidationError) as error:
            output = self._output_for(error)
        return self._value(output, ctx)

    def _request(self, arguments: Mapping[str, Any], ctx: ToolRunContext) -> tuple[Any, RunnableConfig]:
        config = ensure_config()
        # A copy that the tool may change, without what the model has put under the name of an injected argument.
        given = {name: value for name, value in json.loads(json.dumps(arguments)).items() if name not in self._markers}
        for name, marker in self._markers.items():
            try:
                if _is(marker, InjectedState, InjectedStore, ToolRuntime):
                    given[name] = _injected(marker, ctx, config)
            except LookupError as error:
                if name not in self._optional:
                    raise ToolError(f"tool {self._tool.name!r} cannot be given {name!r}: {error}") from None
        return {"type": "tool_call", "id": ctx.call_id, "name": self._tool.name, "args": given}, config

    def _output_for(self, error: Exception) -> Command[Any]:
        if isinstance(error, ParentCommand):  # A subgraph in the tool has addressed the graph that runs the tool.
            command: Command[Any] = error.args[0]
            return dataclasses.replace(command, graph=None)
        if not isinstance(error, pydantic.ValidationError):
            raise ToolError(str(error)) from error
        schema = self._tool.get_input_schema()
        if error.title != (getattr(schema, "model_config", {}).get("title") or schema.__name__):
            raise error  # The body has raised it, about something other than the model's arguments.
        # Its own text shows the input, which has the injected state in it.
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise ToolError(faults, code="INVALID_ARGS") from error

    def _value(self, output: Any, ctx: ToolRunContext) -> Any:
        turn = _graph_turn()
        outputs = output if isinstance(output, list) else [output]
        commands = [item for item in outputs if isinstance(item, Command)]
        if commands and turn is None:
            raise ToolError(f"tool {self._tool.name!r} returned a Command, which only a graph can apply")
        key = "messages" if turn is None else turn.messages_key
        in_commands = [item for command in commands for item in updated_messages(command, key)]
        candidates = [item for item in outputs if isinstance(item, ToolMessage)]
        candidates += convert_to_messages([item for item in in_commands if answers(item, ctx.call_id)])  # type: ignore[arg-type]
        message = candidates[-1] if candidates else ToolMessage("", tool_call_id=ctx.call_id)
        if turn is not None and (commands or message.artifact is not None):
            ctx.defer_context(as_context(turn, Returned(ctx.call_id, commands, message.artifact)))
        if message.status == "error":
            raise ToolError(message.text)
        if self._tool.return_direct and ctx.parent is None:
            ctx.conclude_turn()
        return message.content if commands else self._decoded(message.content)

    def _decoded(self, content: Any) -> Any:
        """LangChain has turned the tool's value into JSON text, and a program wants the value."""
        if not isinstance(content, str) or str in (self._returns, *_alternatives(self._returns)):
            return content
        try:
            value = json.loads(content, parse_constant=str)
        except (ValueError, RecursionError):
            return content
        may_be_text = self._returns is Any and not isinstance(value, (dict, list))
        return content if may_be_text or json.dumps(value, ensure_ascii=False) != content else value


def _function_of(tool: BaseTool) -> tuple[Callable[..., Any], bool]:
    """What the tool's author wrote, and whether it is async. Subclasses write ``_run``, and may add ``_arun``."""
    if isinstance(tool, (StructuredTool, Tool)) and (tool.coroutine or tool.func):
        return tool.coroutine or typing.cast(Callable[..., Any], tool.func), tool.coroutine is not None
    is_async = type(tool)._arun is not BaseTool._arun  # noqa: SLF001
    return getattr(tool, "_arun" if is_async else "_run"), is_async


def _hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function, include_extras=True)
    except (NameError, TypeError):  # A partial, or a name that is imported only for type checkers.
        return {}


def _alternatives(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, type(int | str)) else ()


def _markers(hint: Any) -> Iterator[Any]:
    """The classes or instances in a type that say that its argument is injected."""
    if _is(typing.get_origin(hint) or hint, InjectedToolArg, ToolRuntime):
        yield typing.get_origin(hint) or hint
    for part in typing.get_args(hint) if typing.get_origin(hint) is typing.Annotated else _alternatives(hint):
        yield from _markers(part)


def _is(marker: object, *kinds: type) -> bool:
    return issubclass(marker if isinstance(marker, type) else type(marker), kinds)


def _graph_turn() -> GraphTurn | None:
    turn = current_turn.get()
    return turn if isinstance(turn, GraphTurn) else None


def _injected(marker: Any, ctx: ToolRunContext, config: RunnableConfig) -> Any:
    turn = _graph_turn()
    if turn is None:
        raise LookupError("it is not run by a ToolNode or a Middleware")
    runtime = turn.runtime
    if _is(marker, ToolRuntime):
        return ToolRuntime(
            state=turn.state,
            context=runtime.context,
            config=config,
            stream_writer=runtime.stream_writer,
            tool_call_id=ctx.call_id,
            store=runtime.store,
            execution_info=runtime.execution_info,
            server_info=runtime.server_info,
        )
    if _is(marker, InjectedStore):
        if runtime.store is None:
            raise LookupError("the graph was compiled without a store")
        return runtime.store
    if turn.state is None:
        raise LookupError("the node was sent the calls without the state")
    state = {turn.messages_key: turn.state} if isinstance(turn.state, list) else turn.state
    field = getattr(marker, "field", None)
    if not field:
        return state
    if not (field in state if isinstance(state, Mapping) else hasattr(state, field)):
        raise LookupError(f"the state has no {field!r}")
    return state[field] if isinstance(state, Mapping) else getattr(state, field)


def _render(arguments: Mapping[str, Any], value: Any) -> str | list[ContentBlock]:
    if isinstance(value, str):
        return value
    is_content = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    if not is_content or not all(isinstance(item, str) or _is_block(item) for item in value):
        return json.dumps(value, ensure_ascii=False)
    return [_block(block) for block in ToolMessage(json.loads(json.dumps(value)), tool_call_id="").content_blocks]


def _is_block(item: object) -> bool:
    """A row of data may have a ``type`` too."""
    if not isinstance(item, dict) or item.get("type") not in _BLOCK_TYPES:
        return False
    return bool(item.keys() & {"text", "base64", "url", "image_url", "source", "data", "file_id"})


def _block(block: Mapping[str, Any]) -> ContentBlock:
    if block["type"] == "text" and "text" in block:
        return TextBlock(block["text"])
    if block["type"] == "image" and "base64" in block:
        return ImageBlock(block.get("mime_type", ""), block["base64"])
    if "base64" in block:
        return TextBlock(f"[content of type {block.get('mime_type', block['type'])}, which cannot be shown]")
    return TextBlock(json.dumps(block, ensure_ascii=False))
