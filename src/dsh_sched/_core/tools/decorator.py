"""``@tool``: a definition from a typed function and its docstring."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from .definition import (
    Arguments,
    FunctionTool,
    PresentationMeta,
    Render,
    ToolDefinition,
    ToolOptions,
    ToolOutputDefinition,
    is_async,
    narrowed,
)

_P = ParamSpec("_P")
_R = TypeVar("_R")


@overload
def tool(
    function: Callable[_P, _R],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    render: Render | None = None,
    presentation_meta: PresentationMeta | None = None,
    **options: Unpack[ToolOptions],
) -> FunctionTool[_P, _R]: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    render: Render | None = None,
    presentation_meta: PresentationMeta | None = None,
    **options: Unpack[ToolOptions],
) -> Callable[[Callable[_P, _R]], FunctionTool[_P, _R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a `ToolDefinition` from a typed function. A plain ``def`` runs in a worker thread.

    The function gets fresh values of its annotated types, and the `ToolRunContext` in a parameter annotated
    so. Callbacks given here get the JSON arguments, with defaults filled in. A type that JSON cannot express
    raises `TypeError` now. The definition can still be called as the function.
    """
    # Postponed annotations may name classes that are local to the caller.
    if function is not None:
        return _define(sys._getframe(1).f_locals, function, **options)
    return lambda function: _define(sys._getframe(1).f_locals, function, **options)


def _define(
    local_names: Mapping[str, Any],
    function: Callable[..., Any],
    *,
    name: str | None = None,
    description: str | None = None,
    render: Render | None = None,
    presentation_meta: PresentationMeta | None = None,
    **options: Unpack[ToolOptions],
) -> ToolDefinition:
    # Their libraries would slow down `import dsh_sched`.
    from .function_body import body_of
    from .signature import Signature

    if not callable(function) or isinstance(function, ToolDefinition):
        raise TypeError(f"@tool takes a function, not {function!r}; give a name as @tool(name=...)")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{function.__name__} is a generator; a tool returns one value")
    signature = Signature(function, local_names)

    body = body_of(signature)

    def completed(projection: Callable[[Arguments, Any], Any] | None) -> Any:
        if projection is None or is_async(projection):
            return projection
        return lambda arguments, value: projection(signature.with_defaults(arguments), value)

    definition = FunctionTool(
        signature.name if name is None else name,
        signature.description if description is None else description,
        signature.parameters,
        ToolOutputDefinition(signature.output, completed(render), completed(presentation_meta)),
        body.on_loop if is_async(function) else body.in_thread,
        function=function,
        make_defaults=signature.make_defaults if signature.has_default_factories else None,
        **options,
    )
    return narrowed(definition, signature.with_defaults)
