"""A tool: what the model is told, what runs, and what only the host knows."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeAlias, TypedDict, TypeVar, Unpack

import attrs

from ..schema.dsl import (
    ParameterSchemaSpec,
    parameter_schema_spec_to_json_schema,
    value_schema_spec_to_json_schema,
)
from ..schema.faults import quote
from ..schema.full import FullSchema
from ..schema.secrets import Masker
from ..schema.subset import JsonSchemaNode, enforceable
from ..schema.validate import Validator, Violation
from ..values.content import ContentBlock
from ..values.errors import JsonSchemaError
from ..values.json import JsonValue, NotJsonError, freeze, is_same_json, thaw
from ..values.results import ToolExecutionResult, ToolResult
from ..values.striking import MASK
from .cards import ToolCallView, ToolResultView
from .modes import Claims

_P = ParamSpec("_P")
_R = TypeVar("_R", covariant=True)

Arguments: TypeAlias = Mapping[str, Any]
Render: TypeAlias = Callable[[Arguments, Any], Sequence[ContentBlock] | str]
PresentationMeta: TypeAlias = Callable[[Arguments, Any], JsonValue]
# The pipeline is built on this module, so `Any` stands for its `ToolExecution` and its `ToolRunContext`.
ContentHook: TypeAlias = Callable[[Any, ToolExecutionResult], Sequence[ContentBlock] | str | None]
ClaimsFunction: TypeAlias = Callable[[Arguments], Claims] | Callable[[Arguments, Any], Claims]
Body: TypeAlias = Callable[[Arguments, Any], Any]


class InjectedContext:
    """Base of `ToolRunContext`, by which ``@tool`` knows the parameter that takes it."""

    __slots__ = ()

    async def _off_loop(self, function: Callable[[], Any], *, shield: bool) -> Any:
        raise NotImplementedError


class ContextFreeBody:
    """Marks an object whose methods, as ``execute``, pass their context to nothing but `off_loop_for`."""


async def off_loop_for(context: object, function: Callable[[], Any], *, shield: bool = False) -> Any:
    """Call it in a thread, unless the body has been called by hand with no real context."""
    return await context._off_loop(function, shield=shield) if isinstance(context, InjectedContext) else function()


def is_async(function: object) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _plain_function(owner: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if value is not None and (not callable(value) or is_async(value)):
        raise TypeError(f"{field.name} must be a plain function, not {value!r}")


def _argument_names(names: Iterable[str]) -> tuple[str, ...]:
    listed = () if isinstance(names, str) else tuple(names)
    if isinstance(names, str) or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"secret must be a list of argument names, not {names!r}")
    return listed


def _needs_two_arguments(function: Callable[..., object]) -> bool:
    """A second parameter that has a default, as in ``lambda args, table=table``, is the function's own."""
    try:
        inspect.signature(function.callback if type(function) is _Narrowed else function).bind(None)
    except TypeError:
        return True
    except ValueError:  # A builtin may have no signature.
        pass
    return False


def _defaults_in(parameters: JsonSchemaNode) -> Arguments:
    properties = parameters.get("properties", {}).items()
    defaults = {name: node["default"] for name, node in properties if isinstance(node, dict) and "default" in node}
    frozen: Arguments = freeze(defaults)
    return frozen


@attrs.frozen
class ToolSchema:
    """All that a model is told of a tool."""

    name: str
    description: str
    parameters: JsonSchemaNode


@attrs.frozen
class ToolOutputDefinition:
    """What a tool gives. Without ``render``, a string shows as itself and anything else as JSON."""

    schema: JsonSchemaNode
    render: Render | None = attrs.field(default=None, validator=_plain_function)
    presentation_meta: PresentationMeta | None = attrs.field(default=None, validator=_plain_function)


@attrs.frozen(eq=False)
class ToolDefinition:
    """A tool, with raw JSON Schema for its parameters and output. It is checked when it is made.

    ``execute(args, ctx)`` gets frozen arguments that fit ``parameters``. If it is a plain function it runs in
    a worker thread.
    """

    name: str = attrs.field(validator=attrs.validators.instance_of(str))
    description: str = attrs.field(validator=attrs.validators.instance_of(str))
    parameters: JsonSchemaNode = attrs.field(converter=enforceable)
    output: ToolOutputDefinition = attrs.field(validator=attrs.validators.instance_of(ToolOutputDefinition))
    execute: Body = attrs.field(validator=attrs.validators.is_callable())
    timeout_ms: float | None = attrs.field(default=None, kw_only=True)
    is_concurrency_safe: bool | Callable[[Arguments], bool] | None = attrs.field(default=None, kw_only=True)
    claims: ClaimsFunction | None = attrs.field(default=None, kw_only=True, validator=_plain_function)
    project_content: ContentHook | None = attrs.field(default=None, kw_only=True, validator=_plain_function)
    finalize_content: ContentHook | None = attrs.field(default=None, kw_only=True, validator=_plain_function)
    present_call: Callable[[Arguments], ToolCallView | None] | None = attrs.field(
        default=None, kw_only=True, validator=_plain_function
    )
    present_result: Callable[[Arguments, ToolResult], ToolResultView | None] | None = attrs.field(
        default=None, kw_only=True, validator=_plain_function
    )
    cancellable: bool = attrs.field(default=True, kw_only=True, validator=attrs.validators.instance_of(bool))
    idempotent: bool = attrs.field(default=False, kw_only=True, validator=attrs.validators.instance_of(bool))
    read_only: bool = attrs.field(default=False, kw_only=True, validator=attrs.validators.instance_of(bool))
    resumable: bool = attrs.field(default=False, kw_only=True, validator=attrs.validators.instance_of(bool))
    secret: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=_argument_names)
    _masker: Masker = attrs.field(init=False, repr=False)
    _schema: ToolSchema = attrs.field(init=False, repr=False)
    _threaded: bool = attrs.field(init=False, repr=False)
    _takes_context: bool = attrs.field(init=False, repr=False)
    _claims_take_execution: bool = attrs.field(init=False, repr=False)
    _defaults: Arguments = attrs.field(init=False, repr=False)
    _arguments_validator: Validator = attrs.field(init=False, repr=False)
    _output_validator: Validator = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if not self.name.strip():
            raise ValueError("a tool's name must not be blank")
        if self.timeout_ms is not None and not is_positive(self.timeout_ms):
            raise ValueError(f"tool {self.name!r}: timeout_ms must be a positive, finite number")
        if self.timeout_ms is not None and not self.cancellable:
            raise ValueError(f"tool {self.name!r}: a body that is not cancellable cannot have timeout_ms")
        if self.resumable and self.read_only:
            raise ValueError(f"tool {self.name!r}: declare resumable or read_only, not both")
        if not isinstance(self.is_concurrency_safe, bool):
            _plain_function(self, attrs.fields(ToolDefinition).is_concurrency_safe, self.is_concurrency_safe)
        if self.claims is not None and self.is_concurrency_safe is not None:
            raise ValueError(f"tool {self.name!r}: declare claims or is_concurrency_safe, not both")
        kind = self.parameters.get("type", "object")
        if kind != "object" and not (isinstance(kind, list) and "object" in kind):
            raise JsonSchemaError([f"the parameters of tool {self.name!r} must be an object"])
        for name in self.secret:  # A misspelt name would leave the secret in the open.
            if name not in self.parameters.get("properties", [name]):
                raise ValueError(f"tool {self.name!r}: secret names {name!r}, which is not among its parameters")
        output = attrs.evolve(self.output, schema=enforceable(self.output.schema))
        derive = functools.partial(object.__setattr__, self)
        derive("output", output)
        derive("_threaded", not is_async(self.execute))
        derive("_takes_context", not isinstance(getattr(self.execute, "__self__", None), ContextFreeBody))
        derive("_claims_take_execution", self.claims is not None and _needs_two_arguments(self.claims))
        derive("_defaults", _defaults_in(self.parameters))
        derive("_arguments_validator", Validator(self.parameters))
        derive("_output_validator", Validator(output.schema))
        derive("_masker", Masker(self.parameters, self.secret))
        derive("_schema", ToolSchema(self.name, self.description, self._without_secret_defaults()))

    def _without_secret_defaults(self) -> JsonSchemaNode:
        masked = self.mask(self._defaults)
        secret = [name for name, value in self._defaults.items() if masked == MASK or masked[name] != value]
        if not secret:
            return self.parameters
        parameters = thaw(self.parameters)
        for name in secret:
            del parameters["properties"][name]["default"]
        return enforceable(FullSchema(parameters) if isinstance(self.parameters, FullSchema) else parameters)

    def mask(self, arguments: Any) -> Any:
        """The arguments as they may be shown or stored, with ``"**********"`` in place of each secret.

        They need not be valid. If the tool has secrets and they are not JSON, all is masked.
        """
        if not self._masker.has_secrets:
            return arguments
        try:
            return self._masker.mask(freeze(arguments))
        except NotJsonError:
            return MASK


@attrs.frozen(eq=False)
class FunctionTool(ToolDefinition, Generic[_P, _R]):
    """What ``@tool`` makes. It can still be called as the function that it was, outside any pipeline."""

    _function: Callable[_P, _R] = attrs.field(kw_only=True, repr=False)
    _make_defaults: Callable[[Arguments], Arguments] | None = attrs.field(default=None, kw_only=True, repr=False)

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return self._function(*args, **kwargs)


# What a definition works out when it is made is for the core alone.


def schema_of(definition: ToolDefinition) -> ToolSchema:
    return definition._schema


def manner_of(definition: ToolDefinition) -> tuple[bool, bool]:
    """Whether the body runs in a thread, and whether it looks at its context."""
    return definition._threaded, definition._takes_context


def claims_take_execution(definition: ToolDefinition) -> bool:
    return definition._claims_take_execution


def defaults_for(definition: ToolDefinition, arguments: Any) -> Arguments | None:
    """The values that the top-level parameters will have which these arguments leave out."""
    make = definition._make_defaults if type(definition) is FunctionTool else None
    if not (definition._defaults or make) or not isinstance(arguments, dict):
        return None
    declared = {name: value for name, value in definition._defaults.items() if name not in arguments}
    return declared if make is None else {**declared, **make(arguments)}


def arguments_for_body(definition: ToolDefinition, arguments: Any, defaults: Arguments) -> Any:
    """The arguments, with those of a call's ``defaults`` that the body would not come to by itself."""
    declared, properties = definition._defaults, definition.parameters.get("properties", ())
    others = {
        name: value
        for name, value in defaults.items()
        if name in properties and not (name in declared and is_same_json(declared[name], value))
    }
    return type(arguments)({**arguments, **others}) if others else arguments


def masker_of(definition: ToolDefinition) -> Masker:
    return definition._masker


def masked_by(definition: ToolDefinition, masker: Masker) -> ToolDefinition:
    """For a new definition whose secrets no schema can describe."""
    object.__setattr__(definition, "_masker", masker)
    return definition


def has_secrets(definition: ToolDefinition) -> bool:
    return definition._masker.has_secrets


def argument_violations(definition: ToolDefinition, arguments: Any, *, promptly: bool = False) -> list[Violation]:
    """Of frozen arguments. With ``promptly``, this and the next may raise `TooMuchWork`."""
    if not isinstance(arguments, dict):
        return [Violation("arguments", (), f"must be a JSON object, not {quote(definition.mask(arguments), 80)}")]
    return definition._arguments_validator.violations(arguments, "arguments", mask=definition.mask, promptly=promptly)


def value_violations(definition: ToolDefinition, value: Any, *, promptly: bool = False) -> list[Violation]:
    return definition._output_validator.violations(value, "value", promptly=promptly)


def is_positive(number: object) -> bool:
    return isinstance(number, (int, float)) and not isinstance(number, bool) and 0 < number < math.inf


class ToolOptions(TypedDict, total=False):
    """The optional fields of `ToolDefinition`."""

    timeout_ms: float | None
    is_concurrency_safe: bool | Callable[[Arguments], bool] | None
    claims: ClaimsFunction | None
    project_content: ContentHook | None
    finalize_content: ContentHook | None
    present_call: Callable[[Arguments], ToolCallView | None] | None
    present_result: Callable[[Arguments, ToolResult], ToolResultView | None] | None
    cancellable: bool
    idempotent: bool
    read_only: bool
    resumable: bool
    secret: Sequence[str]


def define_tool(
    *,
    name: str,
    description: str,
    parameters: ParameterSchemaSpec,
    output: ToolOutputDefinition,
    execute: Body,
    **options: Unpack[ToolOptions],
) -> ToolDefinition:
    """Make a `ToolDefinition` whose ``parameters`` and ``output.schema`` are written in the schema DSL."""
    if not isinstance(output, ToolOutputDefinition):
        raise TypeError(f"tool {name!r}: output must be a ToolOutputDefinition")
    output = attrs.evolve(output, schema=value_schema_spec_to_json_schema(output.schema))
    schema = parameter_schema_spec_to_json_schema(parameters)
    return narrowed(ToolDefinition(name, description, schema, output, execute, **options))


@attrs.frozen
class _Narrowed:
    """A callback that sees only valid arguments, whoever calls it."""

    definition: ToolDefinition
    callback: Callable[..., Any]
    complete: Callable[[Arguments], Arguments] | None
    otherwise: object

    def __call__(self, arguments: Arguments, *more: object) -> Any:
        try:
            is_valid = not argument_violations(self.definition, freeze(arguments))
        except NotJsonError:
            is_valid = False
        return self.on_valid(arguments, *more) if is_valid else self.otherwise

    def on_valid(self, arguments: Arguments, *more: object) -> Any:
        return self.callback(self.complete(arguments) if self.complete else arguments, *more)


def narrowed(definition: ToolDefinition, complete: Callable[[Arguments], Arguments] | None = None) -> ToolDefinition:
    """Let the classifier and presenters see only valid arguments."""
    fallbacks = {"is_concurrency_safe": False, "claims": None, "present_call": None, "present_result": None}
    changes: dict[str, Any] = {
        field: _Narrowed(definition, getattr(definition, field), complete, otherwise)
        for field, otherwise in fallbacks.items()
        if callable(getattr(definition, field))
    }
    return attrs.evolve(definition, **changes) if changes else definition


def trusting(definition: ToolDefinition, callback: Callable[..., Any]) -> Callable[..., Any]:
    """One of a definition's callbacks, for a caller that has checked the arguments already."""
    if type(callback) is _Narrowed and callback.definition.parameters == definition.parameters:
        return callback.on_valid
    return callback
