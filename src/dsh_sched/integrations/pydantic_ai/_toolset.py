"""The toolset, which offers a scope's tools and hands their calls to a `Step`."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema

from ... import (
    Scope,
)
from ...providers._names import wire_name
from .._frameworks import AnyScope, inner, scope_chooser
from .._sending import offered_tools, prompt_of
from ._gates import Gates, Label, Reached, listing_for
from ._outside import offer_resumed_results
from ._step import Expect, Step

_Deps = TypeVar("_Deps")
# The pipeline checks the arguments, after policy and with its own words.
_ANY_OBJECT = SchemaValidator(core_schema.dict_schema(core_schema.str_schema()))
# Toolsets of one scope must share its batch. Each value keeps alive the objects whose identities are in its key.
_steps: weakref.WeakValueDictionary[tuple[object, ...], Step] = weakref.WeakValueDictionary()


class Toolset(AbstractToolset[_Deps], Generic[_Deps]):
    """Offers the scope's tools to the model, and runs each turn's calls to them as one batch.

    ``scope_for`` takes the ``RunContext``, and gives the scope for that turn. If the run is cancelled, it ends once
    its calls have drained.
    """

    def __init__(
        self,
        scope: AnyScope | None = None,
        *,
        scope_for: Callable[[RunContext[_Deps]], AnyScope] | None = None,
        id: str | None = None,
    ) -> None:
        self._scope_for = scope_chooser(scope, scope_for)
        self._id = id

    @property
    def id(self) -> str | None:
        return self._id

    async def get_instructions(self, ctx: RunContext[_Deps]) -> str | None:
        return prompt_of(inner(self._scope_for(ctx)))

    async def get_tools(self, ctx: RunContext[_Deps]) -> dict[str, ToolsetTool[_Deps]]:
        scope, gates = self._scope_for(ctx), listing_for.get()
        if gates is not None:
            return self._tools_to_try(ctx, inner(scope), gates)
        key = (id(inner(scope)), id(ctx.messages), len(ctx.messages), ctx.run_id, ctx.run_step)
        step = _steps.get(key)
        if step is None:
            step = _steps[key] = Step(scope, ctx)
            await step.end_last_turn()
            await step.end_abandoned_turns()
        if ctx.tool_manager is not None and step.is_resuming:
            offer_resumed_results(ctx.tool_manager, step.take_outside_results)
        return {
            sent["name"]: self._tool(
                ctx, sent["name"], sent["description"], sent["parameters"], Expect(step, sent["name"])
            )
            for sent in offered_tools(inner(scope), with_prompt=False)
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[_Deps], tool: ToolsetTool[_Deps]
    ) -> Any:
        expect = tool.args_validator_func
        if isinstance(expect, Label):
            raise Reached(tool_args)
        step = expect.step if isinstance(expect, Expect) else Step(self._scope_for(ctx), ctx)
        return await step.call(name, tool_args, ctx)

    def _tools_to_try(self, ctx: RunContext[_Deps], scope: Scope, gates: Gates) -> dict[str, ToolsetTool[_Deps]]:
        """``scope_for`` may make a new agent each time, so an agent is known by its path."""
        own = gates.turn.scope
        schemas = own.schemas() if scope is own or scope.path == own.path != () else []
        return {
            wire_name(each.name): self._tool(
                ctx, wire_name(each.name), each.description, each.parameters, Label(each.name)
            )
            for each in schemas
        }

    def _tool(
        self, ctx: RunContext[_Deps], name: str, description: str, parameters: Any, validator: Callable[..., Any]
    ) -> ToolsetTool[_Deps]:
        return ToolsetTool(
            toolset=self,
            tool_def=ToolDefinition(name=name, description=description, parameters_json_schema=dict(parameters)),
            max_retries=ctx.max_retries,
            args_validator=_ANY_OBJECT,
            args_validator_func=validator,
        )
