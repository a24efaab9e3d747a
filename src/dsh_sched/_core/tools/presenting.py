"""The card for any call or result: the tool's own where it gives one, else the generic card."""

import logging
from collections.abc import Callable
from typing import Any

from ..schema.faults import part_at
from ..values.json import freeze
from ..values.results import ToolExecutionResult, ToolResult
from ..values.striking import MASK
from .cards import GenericCallView, GenericResultView, ToolCallView, ToolResultView
from .definition import ToolDefinition, argument_violations, has_secrets, trusting

logger = logging.getLogger("dsh_sched")


def call_view(definition: ToolDefinition | None, name: str, arguments: object) -> ToolCallView:
    """The card for a pending call. Unknown tools, bad arguments and failing presenters get the generic one."""
    view = definition and _present(definition, definition.present_call, arguments)
    shown = arguments if definition is None else definition.mask(arguments)
    return view if isinstance(view, ToolCallView) else GenericCallView(name, raw_input=shown)


def result_view(
    definition: ToolDefinition | None, arguments: object, result: ToolResult | ToolExecutionResult
) -> ToolResultView:
    """The card for a finished call. The presenter sees only what the log keeps, so a replay looks the same."""
    durable = ToolResult(result.content, result.is_error, result.meta)
    view = definition and _present(definition, definition.present_result, arguments, durable)
    return view if isinstance(view, ToolResultView) else GenericResultView(content=result.content)


def _present(
    definition: ToolDefinition, presenter: Callable[..., object] | None, arguments: object, *more: object
) -> Any:
    if presenter is None:
        return None
    try:
        frozen = freeze(arguments)
        # Arguments that come from the log have a mask where the schema may ask for something else.
        faults = argument_violations(definition, frozen)
        if faults and not (has_secrets(definition) and all(part_at(each.path, frozen) == MASK for each in faults)):
            return None
        return trusting(definition, presenter)(definition.mask(frozen), *more) if isinstance(frozen, dict) else None
    except Exception:
        logger.debug("a presenter of tool %r failed", definition.name, exc_info=True)
        return None
