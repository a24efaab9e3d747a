"""A function's signature and docstring, read as a tool's schemas and as the way to call it."""

import contextlib
import copy
import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from typing import Any

from ..schema.decoding import Decoding, located
from ..schema.encoding import Encoder
from ..schema.hints import UNIONS, Hint, Hints, is_json
from ..schema.records import NO_DEFAULT, Field, described_by, is_field_info, resolved
from ..values.errors import ToolArgsError, ToolOutputError
from ..values.json import LARGE, FrozenDict, NotJsonError, format_path
from .definition import Arguments, InjectedContext
from .docstrings import read_docstring

_SCALAR_TYPES = frozenset([str, int, float, bool, type(None)])
_NO_RUN = Decoding(promptly=False)  # Only a union changes its run.


class Signature:
    def __init__(self, function: Callable[..., Any], local_names: Mapping[str, Any]) -> None:
        self._function = function
        source, bound = _source_of(function)
        self.name: str = getattr(source, "__name__", type(source).__name__)
        written = source if inspect.isroutine(source) or inspect.isclass(source) else type(source).__call__
        global_names = getattr(inspect.unwrap(written), "__globals__", {})
        inputs, outputs = Hints(local_names, output=False), Hints(local_names, output=True)

        def resolve(annotation: Any) -> Any:
            return Any if annotation is Parameter.empty else resolved(annotation, global_names, local_names)

        self._hints: dict[str, Hint] = {}
        self._exact_types: dict[str, type] = {}  # A value of just this type needs no decoding.
        self._hidden = set(bound)  # What a partial has bound is neither shown to the model nor its to set.
        self._context_names: list[str] = []
        self._positional: list[Parameter] = []
        self._factories: dict[str, Callable[[], Any]] = {}  # For defaults that Python would not pass rightly.
        self._made: dict[str, Callable[[], Any]] = {}  # The ``default_factory`` of each argument that has one.
        self._aliased: dict[str, str] = {}  # The parameter for each argument that has another name.
        self._defaults: dict[str, Any] = {}
        self._required: list[str] = []
        self._extra: Hint | None = None
        signature = inspect.signature(function)
        for parameter in signature.parameters.values():
            if parameter.name not in bound:
                with self._blaming(f"parameter {parameter.name!r}"):
                    self._add(parameter, resolve(parameter.annotation), inputs)
        with self._blaming("the return type"):
            returns = resolve(signature.return_annotation)
            output = outputs.of(returns).schema
        self._returns_json = is_json(returns)
        self._hidden |= set(self._aliased.values()) - self._hints.keys()
        self._needs_run = inputs.has_unions
        inputs.forget_local_names()

        own = written.__doc__ if inspect.isfunction(written) else None
        text = inspect.cleandoc(own) if own else inspect.getdoc(source) or ""
        self.description, notes, result_note = read_docstring(text, signature.parameters)
        self.parameters = inputs.document(self._parameters_schema(notes))
        self.output = outputs.document({"description": result_note, **output} if result_note else output)

    @property
    def takes_context(self) -> bool:
        return bool(self._context_names)

    def decode(self, arguments: Arguments, *, promptly: bool) -> dict[str, Any]:
        """The function's arguments by name. With ``promptly``, it may raise `TooMuchWork`."""
        values = {}
        run = Decoding(promptly) if self._needs_run else _NO_RUN
        for name, value in arguments.items():
            if type(value) is self._exact_types.get(name):
                values[name] = value
                continue
            hint = self._hints.get(name, self._extra)
            try:
                if hint is None or name in self._hidden:
                    raise ValueError("there is no such parameter")
                values[self._aliased.get(name, name)] = hint.decode(value, run)
            except ValueError as error:
                where = format_path("arguments", located(error, name).path)
                raise ToolArgsError(f"invalid arguments: {where}: {error}") from None
        for name, factory in self._factories.items():
            if name not in values:
                values[name] = factory()
        return values

    def call(self, values: dict[str, Any], context: object) -> Any:
        for name in self._context_names:
            values[name] = context
        if self._positional:
            return self._function(*[values.pop(p.name, p.default) for p in self._positional], **values)
        return self._function(**values)

    def encode(self, value: object, encoder: Encoder) -> object:
        """Raises `TooMuchWork` past the limit of ``encoder``."""
        try:
            return encoder.encode(value)
        except NotJsonError as error:
            raise ToolOutputError(f"tool {self.name!r} gave an invalid value: {error}") from None

    def takes_as_it_is(self, value: object) -> bool:
        return self._returns_json or type(value) in _SCALAR_TYPES

    @property
    def has_default_factories(self) -> bool:
        return bool(self._made)

    def make_defaults(self, arguments: Arguments) -> Arguments:
        """Call the factories of what ``arguments`` leave out, so that policy sees the very values that the body gets.

        A value that does not come back whole from JSON, as a secret does not, is left for `decode` to make.
        """
        made = {}
        for name in self._made.keys() - arguments.keys():
            with contextlib.suppress(Exception):
                value = self._made[name]()
                encoded = Encoder(LARGE).encode(value)
                if self._hints[name].decode(encoded, Decoding(promptly=False)) == value:
                    made[name] = encoded
        return made

    def with_defaults(self, arguments: Arguments) -> Arguments:
        return FrozenDict({**self._defaults, **arguments}) if self._defaults else arguments

    @contextlib.contextmanager
    def _blaming(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise TypeError(f"@tool cannot express {part} of {self.name}: {error}") from error

    def _add(self, parameter: Parameter, annotation: Any, inputs: Hints) -> None:
        name = parameter.name
        if parameter.kind is Parameter.VAR_POSITIONAL:
            raise TypeError("a model passes arguments by name; take a list")
        if name in ("self", "cls") and parameter.annotation is Parameter.empty:
            raise TypeError("pass the bound method, as in tool(instance.method)")
        if parameter.kind is Parameter.POSITIONAL_ONLY:
            self._positional.append(parameter)
        if _takes_context(annotation):
            self._context_names.append(name)
            self._hidden.add(name)
        elif parameter.kind is Parameter.VAR_KEYWORD:
            self._extra = inputs.of(annotation)
        else:
            self._add_field(parameter.name, _field_of(parameter, annotation), inputs)

    def _add_field(self, parameter: str, field: Field, inputs: Hints) -> None:
        name = field.name
        if name in self._hints:
            raise TypeError(f"two parameters are called {name!r}")
        hint = self._hints[name] = inputs.with_default(field.annotation, field.default)
        if name != parameter:
            self._aliased[name] = parameter
        elif field.annotation in (str, int, float, bool):
            self._exact_types[name] = field.annotation
        if field.required:
            self._required.append(name)
        if field.factory is not None:
            self._factories[parameter] = self._made[name] = field.factory
        if field.default is not NO_DEFAULT and "default" in hint.schema:
            self._defaults[name] = hint.schema["default"]
            if isinstance(self._defaults[name], (list, dict)):
                self._factories[parameter] = functools.partial(copy.deepcopy, field.default)

    def _parameters_schema(self, notes: Mapping[str, str]) -> dict[str, Any]:
        properties = {name: dict(hint.schema) for name, hint in self._hints.items()}
        for name, schema in properties.items():
            note = notes.get(self._aliased.get(name, name))
            if note is not None:
                schema.setdefault("description", note)
        required = {"required": self._required} if self._required else {}
        others = False if self._extra is None else self._extra.schema or True
        return {"type": "object", "properties": properties, **required, "additionalProperties": others}


def _field_of(parameter: Parameter, annotation: Any) -> Field:
    """A parameter as the model sees it."""
    name, default = parameter.name, parameter.default
    if is_field_info(default):
        alias = default.validation_alias or default.alias or name
        if not isinstance(alias, str):
            raise TypeError("an alias must be a string")
        return described_by(alias, annotation, default)
    if default is not Parameter.empty:
        return Field(name, annotation, False, default)
    notes = typing.get_args(annotation)[1:] if typing.get_origin(annotation) is typing.Annotated else ()
    for note in notes:
        if is_field_info(note) and not note.is_required():
            return described_by(name, annotation, note)
    return Field(name, annotation, True)


def _source_of(function: Any) -> tuple[Any, set[str]]:
    """The callable as it was written, and the keywords that partials have bound since."""
    bound: set[str] = set()
    function = inspect.unwrap(function, stop=lambda inner: isinstance(inner, functools.partial))
    while isinstance(function, functools.partial):
        bound.update(function.keywords)
        function = inspect.unwrap(function.func, stop=lambda inner: isinstance(inner, functools.partial))
    return function, bound


def _takes_context(annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in UNIONS:
        return any(map(_takes_context, arguments))
    if origin is typing.Annotated:
        return _takes_context(arguments[0])
    cls = origin or annotation
    if type(cls).__name__ == "TypeAliasType":
        return InjectedContext in getattr(typing.get_origin(cls.__value__) or cls.__value__, "__mro__", ())
    return isinstance(cls, type) and InjectedContext in cls.__mro__
