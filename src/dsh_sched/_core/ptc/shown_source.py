"""A program's source as it may be shown or logged: with a mask for each literal that it passes as a secret. No I/O.

A person may approve a program by what is shown, so a mask must never cover code. That is why the source is parsed
as the child parses it, and not searched: a pattern can be led to take code for the inside of a string. Only literals
are replaced, and every line keeps its number. A source that does not parse cannot run, and nobody can say where its
secrets end, so if it names a tool with secrets it is masked whole.
"""

import ast
import codecs
import collections
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from dsh_sandbox import graft

from ..schema.secrets import Masker
from ..tools.registry import Registry
from ..values.json import freeze
from ..values.striking import MASK, secrets_in, struck

_Path: TypeAlias = tuple[str | int, ...]  # From a call's arguments down to one value.
_Picks: TypeAlias = tuple[object, ...]  # The keys and indexes that lead into a value. ``None`` stands for any.
_Maskers: TypeAlias = Mapping[str, Iterable[Masker]]

_MAX_CHARS = 2**20  # The parser holds the interpreter's lock, for about a second at this size.
_MAX_STEPS = 200_000
_MAX_DEPTH = 6  # A variable may be built from itself, as in ``rows = [rows]``, and is followed only so deep.
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_FILENAME = "<shown program>"
_LINE_BREAK = re.compile(r"\r\n?|\n")
_QUOTED_LINE = re.compile(r"^([ |]*)([^ |\n].*)$", re.MULTILINE)  # An exception group's traceback has bars in front.


class SourceMasker(Masker):
    """Masks the arguments of ``run_code``. All scopes share that tool, so this goes by the whole runtime's tools."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    @property
    def has_secrets(self) -> bool:
        return self._registry.has_secrets

    def mask(self, arguments: Any) -> Any:
        if arguments is None:
            return None
        if not isinstance(arguments, dict):
            return MASK
        source = arguments.get("code")
        if not isinstance(source, str):  # The call is invalid, and its source may be under any key.
            return MASK if self._maskers_named_in(str(arguments)) else arguments
        shown, secrets = self._masked(source)
        if shown == source:
            return arguments
        rest = {name: struck(value, secrets) for name, value in arguments.items() if isinstance(value, str)}
        return type(arguments)({**arguments, **rest, "code": shown})

    def mask_quotations(self, texts: Iterable[str], sources: Iterable[str]) -> list[str]:
        """The texts with each line that quotes a line of these sources, as a traceback does, in its masked form.

        The values of the literals are struck too, as a program may fail on one before any tool has been given it.
        """
        masked_lines: dict[str, str] = {}
        secrets: set[str] = set()
        for source in sources:
            shown, hidden = self._masked(source)
            secrets |= hidden
            shown_lines = itertools.repeat(MASK) if shown == MASK else _LINE_BREAK.split(shown)
            for line, shown_line in zip(_LINE_BREAK.split(source), shown_lines, strict=False):
                if line != shown_line:
                    masked_lines[line.strip().lstrip("| ")] = shown_line.strip()

        def replace(line: re.Match[str]) -> str:
            return line[1] + masked_lines.get(line[2].strip(), line[2])

        return [struck(_QUOTED_LINE.sub(replace, text), secrets) if masked_lines else text for text in texts]

    def _maskers_named_in(self, source: str) -> _Maskers:
        return {
            name: list(maskers.values())
            for name, maskers in list(self._registry.maskers.items())
            if name in source and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", source)
        }

    def _masked(self, source: str) -> tuple[str, set[str]]:
        """The source to show, and the values that it hides."""
        maskers = self._maskers_named_in(source)
        if not maskers:
            return source, set()
        if len(source) > _MAX_CHARS:
            return MASK, set()
        warnings.filterwarnings("ignore", module=_FILENAME)  # The child, not the host, is to mind a doubtful escape.
        try:
            tree = graft.parse(graft.without_fence(source.removeprefix("\ufeff")), _FILENAME)
            literals = set(_secret_literals(tree, maskers))
            values = [each.value for each in literals if isinstance(each, ast.Constant)]
            return _with_masks(source, literals), set(secrets_in(values, MASK))
        except (SyntaxError, ValueError, RecursionError):
            return MASK, set()


def _secret_literals(tree: ast.AST, maskers: _Maskers) -> Iterator[ast.expr]:
    """Follow each call's arguments down to their literals, through dicts, lists, operators and variables."""
    pending: list[tuple[str, ast.expr, _Picks, _Path]] = [
        (tool, part, (), path)
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and (tool := _tool_called(node.func)) is not None and tool in maskers
        for part, path in _arguments_of(node, ())
    ]
    assigned: dict[str, list[tuple[ast.expr, _Picks]]] = collections.defaultdict(list)
    for name, value, picks in itertools.islice(_bindings(tree), _MAX_STEPS):
        assigned[name].append((value, picks))
    followed: set[tuple[str, str, _Picks, _Path]] = set()
    for steps in itertools.count(sum(map(len, assigned.values()))):
        if not pending:
            return
        if steps >= _MAX_STEPS:
            raise ValueError("the program's variables lead too many ways")
        tool, node, picks, path = pending.pop()
        if _is_literal(node) and any(_hides(masker, path) for masker in maskers[tool]):
            yield node
        if isinstance(node, ast.Name):
            if (tool, node.id, picks, path) not in followed and len(picks) + len(path) <= _MAX_DEPTH:
                followed.add((tool, node.id, picks, path))
                pending += [(tool, value, (*first, *picks), path) for value, first in assigned[node.id]]
        elif isinstance(node, ast.Subscript):
            key = node.slice.value if isinstance(node.slice, ast.Constant) else None
            pending.append((tool, node.value, (key, *picks), path))
        elif picks:
            pending += [(tool, item, picks[1:], path) for item in _items_at(node, picks[0])]
        else:
            pending += [(tool, part, (), place) for part, place in _parts_of(node, path)]


def _bindings(tree: ast.AST) -> Iterator[tuple[str, ast.expr, _Picks]]:
    """Each name with a value that it may get, in whatever scope, and the picks that lead to its part of that value."""
    functions = {node.name: node.args for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)}
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=targets, value=value):
                for each in targets:
                    yield from _unpacked(each, value, ())
            case ast.AnnAssign() | ast.AugAssign() | ast.NamedExpr() if node.value is not None:
                yield from _unpacked(node.target, node.value, ())
            case ast.For() | ast.comprehension():
                yield from _unpacked(node.target, node.iter, (None,))
            case ast.arguments():
                last_first = reversed([*node.posonlyargs, *node.args, *node.kwonlyargs])
                defaults = zip(last_first, reversed([*node.defaults, *node.kw_defaults]), strict=False)
                yield from ((parameter.arg, default, ()) for parameter, default in defaults if default is not None)
            case ast.Call(func=ast.Name(id=name)) if name in functions:
                given = zip([*functions[name].posonlyargs, *functions[name].args], node.args, strict=False)
                yield from ((parameter.arg, argument, ()) for parameter, argument in given)
                yield from ((keyword.arg, keyword.value, ()) for keyword in node.keywords if keyword.arg)


def _unpacked(target: ast.expr, value: ast.expr, picks: _Picks) -> Iterator[tuple[str, ast.expr, _Picks]]:
    if isinstance(target, ast.Name):
        yield target.id, value, picks
    elif isinstance(target, (ast.Tuple, ast.List)):
        for place, each in enumerate(target.elts):
            yield from _unpacked(each, value, (*picks, None if _has_star(target.elts[:place]) else place))


def _items_at(node: ast.expr, pick: object) -> list[ast.expr]:
    """The items of a dict or a list, as it is written out, that a key or an index may lead to."""
    match node:
        case ast.Dict(keys=keys, values=values):
            pairs = zip(keys, values, strict=True)
            return [item for key, item in pairs if not isinstance(key, ast.Constant) or pick in (None, key.value)]
        case ast.Call(func=ast.Name(id="dict"), keywords=keywords):
            return [keyword.value for keyword in keywords if pick in (None, keyword.arg)]
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            return items[pick : pick + 1] if isinstance(pick, int) and not _has_star(items) else items
    return []


def _has_star(items: list[ast.expr]) -> bool:
    return any(isinstance(item, ast.Starred) for item in items)


def _arguments_of(call: ast.Call, path: _Path) -> list[tuple[ast.expr, _Path]]:
    named = [(each.value, path if each.arg is None else (*path, each.arg)) for each in call.keywords]
    return [*((value, path) for value in call.args), *named]


def _parts_of(node: ast.expr, path: _Path) -> list[tuple[ast.expr, _Path]]:
    """The expressions that become this one's value, or a part of it, each with its place."""
    match node:
        case ast.Call(func=ast.Name(id="dict" | "str" | "int")):
            return _arguments_of(node, path)
        case ast.Dict(keys=keys, values=values):
            names = [None if key is None else str(key.value) if isinstance(key, ast.Constant) else "" for key in keys]
            return [(item, path if name is None else (*path, name)) for name, item in zip(names, values, strict=True)]
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            return [(item, (*path, 0)) for item in items]
        case ast.BinOp(left=first, right=second) | ast.IfExp(body=first, orelse=second):
            return [(first, path), (second, path)]
        case ast.BoolOp(values=values):
            return [(item, path) for item in values]
        case ast.UnaryOp(operand=operand) | ast.NamedExpr(value=operand):
            return [(operand, path)]
        case ast.JoinedStr(values=values):
            return [(each.value, path) for each in values if isinstance(each, ast.FormattedValue)]
    return []


def _tool_called(function: ast.expr) -> str | None:
    match function:
        case (
            ast.Attribute(value=ast.Name(id="tools"), attr=name)
            | ast.Subscript(value=ast.Name(id="tools"), slice=ast.Constant(value=str() as name))
            | ast.Name(id=name)  # After ``from tools import name``.
        ):
            return name
    return None


def _is_literal(node: ast.expr) -> bool:
    """An f-string is one if its fields hold only variables, and so no code."""
    match node:
        case ast.Constant(value=value):
            return value is not None and not isinstance(value, bool)
        case ast.JoinedStr(values=values):
            fields = [each for each in values if isinstance(each, ast.FormattedValue)]
            return all(isinstance(each.value, ast.Name) and each.format_spec is None for each in fields)
    return False


def _hides(masker: Masker, path: _Path) -> bool:
    """Whether the tool's own masking would hide a value at this place in its arguments."""
    arguments: Any = ""
    for step in reversed(path):
        arguments = {step: arguments} if isinstance(step, str) else [arguments]
    frozen = freeze(arguments)
    return bool(masker.mask(frozen) != frozen)


def _with_masks(source: str, literals: Iterable[ast.expr]) -> str:
    """Raises `ValueError` or `SyntaxError` if a literal is not where it is said to be, as within 3.11's f-strings."""
    data = source.encode()  # The parser counts columns in bytes.
    first = len(data) - len(data.removeprefix(codecs.BOM_UTF8))
    line_starts = [first, *itertools.accumulate(map(len, data.splitlines(keepends=True)))]
    pieces, done = [], 0
    for literal in sorted(literals, key=lambda each: (each.lineno, each.col_offset)):
        assert literal.end_lineno is not None and literal.end_col_offset is not None
        start = line_starts[literal.lineno - 1] + literal.col_offset
        end = line_starts[literal.end_lineno - 1] + literal.end_col_offset
        if start < done or ast.dump(ast.parse(b"(%b)" % data[start:end], _FILENAME, "eval").body) != ast.dump(literal):
            raise ValueError("the literal is elsewhere")
        pieces += [data[done:start], f'"{MASK}"'.encode(), b"\n" * (literal.end_lineno - literal.lineno)]
        done = end
    return b"".join([*pieces, data[done:]]).decode()
