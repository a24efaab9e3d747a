"""A function's signature and docstring, read as a tool's schemas and as the way to call it."""

import contextlib
import copy
import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from typing import Any

import docstring_parser

from ..schema.hints import Hint, assembled, schemas_for, to_json
from ..schema.subset import JsonSchemaNode
from ..values.errors import ToolArgsError, ToolOutputError
from ..values.json import FrozenDict, freeze
from .definition import Arguments, InjectedContext


class Signature:
    def __init__(self, function: Callable[..., Any], local_names: Mapping[str, Any]) -> None:
        self._function = function
        source = _source_of(function)
        self.name: str = getattr(source, "__name__", type(source).__name__)
        written = source if inspect.isroutine(source) or inspect.isclass(source) else type(source).__call__
        self._names = getattr(written, "__globals__", {}), local_names

        self._hints: dict[str, Hint] = {}
        self._context_names: list[str] = []
        self._positional: list[Parameter] = []
        self._mutable_defaults: dict[str, Any] = {}
        self._defaults: dict[str, Any] = {}
        self._required: list[str] = []
        self._extra: Hint | None = None
        signature = inspect.signature(function)
        for parameter in signature.parameters.values():
            with self._blaming(f"parameter {parameter.name!r}"):
                self._add(parameter)
        with self._blaming("the return type"):
            self._result = Hint(self._resolved(signature.return_annotation))

        text = inspect.getdoc(source) or ""
        docstring = docstring_parser.parse(text)
        notes = {note.arg_name: note.description for note in docstring.params if note.description}
        documented = notes.keys() & signature.parameters.keys()
        self.description = _description(docstring) if documented else text
        self.parameters = self._parameters_schema(notes)
        (output,), definitions = schemas_for([self._result], output=True)
        if documented and docstring.returns and docstring.returns.description:
            output.setdefault("description", docstring.returns.description)
        self.output = assembled(output, definitions)

    def call(self, arguments: Arguments, context: object) -> Any:
        values = copy.deepcopy(self._mutable_defaults) if self._mutable_defaults else {}
        for name, value in arguments.items():
            hint = self._hints.get(name, self._extra)
            try:
                if hint is None or name in self._context_names:
                    raise ValueError("there is no such parameter")
                values[name] = hint.decode(value)
            except ValueError as error:
                raise ToolArgsError(f"invalid arguments: arguments.{name}: {error}") from None
        for name in self._context_names:
            values[name] = context
        if self._positional:
            return self._function(*[values.pop(p.name, p.default) for p in self._positional], **values)
        return self._function(**values)

    def encode(self, value: object) -> object:
        try:
            return self._result.encode(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise ToolOutputError(f"tool {self.name!r} gave a value that is not JSON: {error}") from None

    def with_defaults(self, arguments: Arguments) -> Arguments:
        return FrozenDict({**self._defaults, **arguments}) if self._defaults else arguments

    @contextlib.contextmanager
    def _blaming(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise TypeError(f"@tool cannot express {part} of {self.name}: {error}") from error

    def _resolved(self, annotation: Any) -> Any:
        if annotation is Parameter.empty:
            return Any
        holder = types.SimpleNamespace(__annotations__={"it": annotation})
        return typing.get_type_hints(holder, *self._names, include_extras=True)["it"]

    def _add(self, parameter: Parameter) -> None:
        name, default = parameter.name, parameter.default
        if parameter.kind is Parameter.VAR_POSITIONAL:
            raise TypeError("a model passes arguments by name; take a list")
        if name in ("self", "cls") and parameter.annotation is Parameter.empty:
            raise TypeError("pass the bound method, as in tool(instance.method)")
        if type(default).__name__ == "FieldInfo":
            raise TypeError("put Field(...) inside Annotated[...], and give a plain default")
        if parameter.kind is Parameter.POSITIONAL_ONLY:
            self._positional.append(parameter)
        annotation = self._resolved(parameter.annotation)
        if _takes_context(annotation):
            self._context_names.append(name)
        elif parameter.kind is Parameter.VAR_KEYWORD:
            self._extra = Hint(annotation)
        else:
            self._hints[name] = Hint(annotation)
            if default is Parameter.empty:
                self._required.append(name)
                return
            if isinstance(default, (list, dict, set)):
                self._mutable_defaults[name] = default
            with contextlib.suppress(TypeError, ValueError):  # A sentinel has no JSON form to show.
                self._defaults[name] = freeze(to_json(default))

    def _parameters_schema(self, notes: Mapping[str, str]) -> JsonSchemaNode:
        extra = [self._extra] if self._extra else []
        schemas, definitions = schemas_for([*self._hints.values(), *extra], closed=True)
        others = (schemas.pop() or True) if extra else False
        properties = dict(zip(self._hints, schemas, strict=True))
        for name, schema in properties.items():
            if name in notes:
                schema.setdefault("description", notes[name])
            if name in self._defaults:
                schema["default"] = self._defaults[name]
        required = {"required": self._required} if self._required else {}
        schema = {"type": "object", "properties": properties, **required, "additionalProperties": others}
        return assembled(schema, definitions)


def _source_of(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.unwrap(function)


def _takes_context(annotation: Any) -> bool:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return any(map(_takes_context, typing.get_args(annotation)))
    return isinstance(annotation, type) and InjectedContext in annotation.__mro__


def _description(docstring: docstring_parser.Docstring) -> str:
    """The docstring less its parameters and result, which the schemas carry."""
    described = (docstring_parser.DocstringParam, docstring_parser.DocstringReturns)
    docstring = copy.copy(docstring)
    docstring.meta = [section for section in docstring.meta if not isinstance(section, described)]
    return docstring_parser.compose(docstring).strip()
