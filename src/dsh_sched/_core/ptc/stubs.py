"""Tools as Python declarations.

Names and descriptions come from anywhere, so they enter the text only as checked identifiers, as ``repr``
literals, or as comments and docstrings from which all that could end them has been escaped.
"""

import builtins
import keyword
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from ..schema.references import References
from ..tools.definition import ToolDefinition, schema_of
from ..values.json import to_text

IMPORTS = "from typing import Any, Literal, NotRequired, TypeAlias, TypedDict"
_TAKEN = {*dir(builtins), "Any", "Literal", "NotRequired", "TypeAlias", "TypedDict", "Tools", "ToolCallError"}
_SIMPLE = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_CONSTRAINTS = (
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength",
    "pattern", "format", "contentEncoding", "minItems", "maxItems", "uniqueItems",
)  # fmt: skip
_MAX_DEPTH = 24

# The name and text of each type, by the name it wanted and its body, so that tools can share one.
_Declared: TypeAlias = dict[tuple[str, str], tuple[str, str]]


def declarations(tools: Iterable[ToolDefinition]) -> str:
    """The types and the ``Tools`` class that declare these tools, in order of name."""
    types: _Declared = {}
    taken = set(_TAKEN)
    ordered = sorted(tools, key=lambda tool: tool.name)
    taken.update(tool.name for tool in ordered)
    methods = [_method(tool, types, taken) for tool in ordered]
    return "\n\n".join([*(text for _, text in types.values()), "class Tools:\n" + ("\n\n".join(methods) or "    pass")])


def comment(text: str, indent: str = "") -> str:
    return "".join(f"{indent}# {_printable(line)}".rstrip() + "\n" for line in text.strip().splitlines())


def _printable(line: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def _is_name(name: str) -> bool:
    # Python normalises other identifiers, and mangles dunder-led ones inside a class.
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("__")


def _docstring(text: str, indent: str) -> str:
    body = "\n".join(f"{indent}{_printable(line)}".rstrip() for line in text.strip().splitlines()).lstrip()
    body = re.sub(r'"(?="|\Z)', r'\\"', body.replace("\\", "\\\\"))
    return f'{indent}"""{body}"""' if body else f"{indent}..."


def _method(tool: ToolDefinition, types: _Declared, taken: set[str]) -> str:
    stem = _class_name(tool.name)
    schema = schema_of(tool).parameters
    arguments, output = _Types(schema, types, taken), _Types(tool.output.schema, types, taken)
    result = output.of(tool.output.schema, f"{stem}Result")
    properties = arguments.fields(schema)
    notes = []
    if all(_is_name(name) and name != "self" for name in properties) and not _is_union(schema):
        listed = ["*"] if properties else []
        for name, (node, required) in sorted(properties.items(), key=lambda item: not item[1][1]):
            default = "" if required else f" = {_default(node)}"
            listed.append(f"{name}: {arguments.of(node, stem + _class_name(name))}{default}")
            if note := _note(node, with_default=False):
                notes.append(f"{name}: {note}")
        others = schema.get("additionalProperties", not properties and "properties" not in schema)
        if others is not False or schema.get("patternProperties"):
            rest = "more"
            while rest in properties:
                rest += "_"
            listed.append(f"**{rest}: {arguments.of(others, f'{stem}Extra')}")
    else:
        listed = [f"arguments: {arguments.of(schema, f'{stem}Arguments')}", "/"]
    if note := _note(tool.output.schema):
        notes.append(f"Returns: {note}")
    name, heading = tool.name, ""
    if not _is_name(name):
        name, heading = (
            _fresh("_" + re.sub(r"\W", "_", name, flags=re.ASCII).strip("_"), taken),
            f"Call it as tools[{name!r}](...).",
        )
    docstring = _docstring("\n".join(filter(None, [tool.description.strip(), *notes])), " " * 8)
    return f"{comment(heading, '    ')}    async def {name}({', '.join(['self', *listed])}) -> {result}:\n{docstring}"


def _required(schema: Mapping[str, Any]) -> list[str]:
    required = schema.get("required")
    return required if isinstance(required, list) else []


def _branches(node: Mapping[str, Any]) -> list[Any]:
    return [*node.get("anyOf", ()), *node.get("oneOf", ())]


def _is_union(node: Mapping[str, Any]) -> bool:
    return "properties" not in node and bool(_branches(node))


def _default(node: Any) -> str:
    shown = repr(node["default"]) if isinstance(node, dict) and "default" in node else "..."
    return shown if len(shown) <= 80 else "..."


def _note(node: Any, with_default: bool = True) -> str:
    """What a type cannot say of a node, its branches and its items."""
    if not isinstance(node, dict):
        return ""
    keywords = (*_CONSTRAINTS, "default") if with_default else _CONSTRAINTS
    limits = ", ".join(f"{keyword} {to_text(node[keyword])}" for keyword in keywords if keyword in node)
    notes = [node.get("description", ""), limits and f"({limits})", *map(_note, _branches(node))]
    if each := _note(node.get("items")):
        notes.append(f"Each item: {each}")
    return " ".join(dict.fromkeys(filter(None, notes)))


def _class_name(text: str) -> str:
    name = "".join(word[0].upper() + word[1:] for word in re.findall(r"[A-Za-z0-9]+", text))[:80]
    return name if name[:1].isalpha() else f"T{name}"


def _fresh(name: str, taken: set[str]) -> str:
    candidate, count = name, 1
    while candidate in taken or not _is_name(candidate):
        count += 1
        candidate = f"{name}{count}"
    taken.add(candidate)
    return candidate


class _Types:
    """Annotations for the nodes of one schema. The named types that they need are added to ``types``."""

    def __init__(self, root: Mapping[str, Any], types: _Declared, taken: set[str]) -> None:
        self._references = References(root)
        self._types = types
        self._taken = taken
        # By node, so that recursion ends and a shared type is declared once.
        self._names: dict[int, str] = {}
        self._aliases: dict[int, str] = {}

    def of(self, node: Any, hint: str, depth: int = 0) -> str:
        return " | ".join(self._members(node, hint, depth))

    def _members(self, node: Any, hint: str, depth: int) -> list[str]:
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return ["Any"]
        options = [node["const"]] if "const" in node else node.get("enum")
        if options and not any(isinstance(option, (dict, list)) for option in options):
            literals = ", ".join(repr(option) for option in options if option is not None)
            return [*([f"Literal[{literals}]"] if literals else []), *(["None"] if None in options else [])]
        if isinstance(node.get("$ref"), str) and "properties" not in node:
            return [self._reference(node, hint, depth)]
        kinds = node.get("type") or ("object" if "properties" in node else "array" if "items" in node else [])
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if _is_union(node):
            members = [m for branch in _branches(node) for m in self._members(branch, hint, depth + 1)]
            if "Any" not in members or not kinds:
                return ["Any"] if "Any" in members else list(dict.fromkeys(members))
        if (parts := node.get("allOf")) and len(parts) == 1 and kinds in ([], ["object"]) and "properties" not in node:
            return self._members(parts[0], hint, depth + 1)
        if parts and self.fields(node):
            kinds = ["object"]
        return [self._of_kind(node, kind, hint, depth) for kind in kinds] or ["Any"]

    def _of_kind(self, node: dict[str, Any], kind: Any, hint: str, depth: int) -> str:
        if kind == "object":
            if self.fields(node):
                return self._record(node, hint, depth)
            return f"dict[str, {self.of(node.get('additionalProperties'), f'{hint}Value', depth + 1)}]"
        if kind != "array":
            return _SIMPLE.get(kind, "Any") if isinstance(kind, str) else "Any"
        items = node.get("prefixItems") or node.get("items")
        if isinstance(items, list) and isinstance(rest := node.get("items"), dict):
            items = {"anyOf": [*items, rest]}
        if isinstance(items, list) and items:
            return f"tuple[{', '.join(self.of(item, f'{hint}Item', depth + 1) for item in items)}]"
        return f"list[{self.of(items, f'{hint}Item', depth + 1)}]"

    def fields(self, node: Any) -> dict[str, tuple[Any, bool]]:
        """Each property's schema and whether it is required. Those of a branch beside properties are optional."""
        always: dict[str, Any] = {}
        sometimes: dict[str, list[Any]] = {}
        required: dict[str, None] = {}
        pending, seen = [(node, False)], set()
        while pending:
            part, in_branch = pending.pop(0)
            if not isinstance(part, dict) or id(part) in seen:
                continue
            seen.add(id(part))
            for name, child in part.get("properties", {}).items():
                if in_branch:
                    sometimes.setdefault(name, []).append(child)
                else:
                    always.setdefault(name, child)
            required |= dict.fromkeys(() if in_branch else _required(part))
            pending += [(other, in_branch) for other in (*part.get("allOf", ()), self._references.target(part))]
            pending += [(branch, True) for branch in (() if _is_union(node) else _branches(part))]
        return {
            name: (always.get(name, {"anyOf": sometimes.get(name, [])}), name in required)
            for name in (*always, *sometimes, *required)
        }

    def _record(self, node: dict[str, Any], hint: str, depth: int, note: str = "") -> str:
        if id(node) in self._names:
            return self._names[id(node)]
        name = self._names[id(node)] = _fresh(hint[:100], self._taken)
        fields = self.fields(node)
        as_class = all(map(_is_name, fields))
        lines = []
        for field, (child, required) in fields.items():
            annotation = self.of(child, name + _class_name(field), depth + 1)
            annotation = annotation if required else f"NotRequired[{annotation}]"
            line = f"{field}: {annotation}" if as_class else f"{field!r}: {annotation!r},"
            lines.append(f"{comment(_note(child), '    ')}    {line}")
        body = "\n".join(lines)
        text = f"class {name}(TypedDict):\n{body}" if as_class else f"{name} = TypedDict({name!r}, {{\n{body}\n}})"
        shape = re.sub(rf"(?<!')\b{name}\b", "<itself>", body)
        self._names[id(node)] = self._types.setdefault((hint, note + shape), (name, comment(note) + text))[0]
        return self._names[id(node)]

    def _reference(self, node: dict[str, Any], hint: str, depth: int) -> str:
        reference, target = node["$ref"], self._references.target(node)
        if not isinstance(target, dict):
            return "Any"
        if known := self._aliases.get(id(target)):
            return known
        wanted = hint if reference == "#" else _class_name(re.split(r"[/.]", reference)[-1])
        if target.get("type", "object") == "object" and "$ref" not in target and self.fields(target):
            return self._record(target, wanted, depth + 1, _note(target))
        name = self._aliases[id(target)] = _fresh(wanted, self._taken)
        annotation = self.of(target, name, depth + 1)
        note = comment(_note(target))
        declared = name, f"{note}{name}: TypeAlias = {annotation!r}"
        self._aliases[id(target)] = self._types.setdefault((wanted, note + annotation), declared)[0]
        return self._aliases[id(target)]
