"""A call's result as pydantic-ai takes it: a return, a failure, or the run's output."""

import base64
import contextlib
from collections.abc import Iterable
from typing import Any

from pydantic_ai import BinaryContent, RunContext, ToolReturn
from pydantic_ai.exceptions import (
    ToolFailed,
    ToolRetryError,
)

from ... import (
    ContentBlock,
    FullSchema,
    TextBlock,
    ToolExecutionResult,
    validate_json_schema_value,
)
from .._sending import Showing


async def tool_return(result: ToolExecutionResult, ctx: RunContext[Any], showing: Showing) -> ToolReturn[Any]:
    contexts = _content(showing.blocks(block for context in result.additional_contexts for block in context.content))
    if result.is_error:  # A failure holds only text.
        images = _content(showing.blocks(block for block in result.content if not isinstance(block, TextBlock)))
        if images or contexts:
            ctx.enqueue(*images, *contexts)
        raise ToolFailed(str(showing.text_or_blocks(block for block in result.content if isinstance(block, TextBlock))))
    if result.concludes_turn:
        await _submit_output(result, ctx)
    shown = showing.text_or_blocks(result.content)
    return ToolReturn(shown if isinstance(shown, str) else _content(shown), content=contexts or None)


async def _submit_output(result: ToolExecutionResult, ctx: RunContext[Any]) -> None:
    """The value, or else the text, becomes the run's output. If neither fits the output type, the run goes on."""
    # pydantic-ai takes an output that is not an object under the key "response".
    candidates: list[Any] = [result.value, {"response": result.value}, {"response": result.text}]
    for arguments in candidates:
        for name, output in ctx.output_tools.items():
            if not validate_json_schema_value(FullSchema(output.parameters_json_schema), arguments):
                with contextlib.suppress(ToolRetryError):  # The call has succeeded, whatever a validator thinks.
                    await ctx.submit_output(name, arguments)
                return


def _content(blocks: Iterable[ContentBlock]) -> list[str | BinaryContent]:
    content: list[str | BinaryContent] = []
    for block in blocks:
        if isinstance(block, TextBlock):
            content.append(block.text)
        else:
            content.append(BinaryContent(base64.b64decode(block.data), media_type=block.media_type))
    return content
