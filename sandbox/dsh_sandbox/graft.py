"""Compiles a program as the body of an async function that behaves like a script.

Models write both: ``return`` and ``await`` at the top level, and also ``global``, ``import *`` and classes that
expect to live in a module. So the statements are grafted into an ``async def`` in which every top-level name is
declared global, except those that the program itself reaches with ``nonlocal``.
"""

import __future__

import ast
import opcode
import re
from types import CodeType
from typing import Any

FILENAME = "<program>"
IMPORT_STAR = "<import *>"

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def parse(source: str) -> ast.Module:
    """Raises `SyntaxError`. The body of a function may come with its indentation."""
    try:
        return ast.parse(source, FILENAME)
    except MemoryError:  # The parser's word for a full stack.
        raise SyntaxError("the program is nested too deeply to be parsed") from None
    except IndentationError:
        if not re.match(r"(\s*#.*\n)*\s*?^[ \t]+[^\s#]", source, re.MULTILINE):
            raise
    try:
        tree: Any = ast.increment_lineno(ast.parse(f"if 1:\n{source}", FILENAME), -1)
    except SyntaxError as error:
        raise SyntaxError(error.msg, (FILENAME, (error.lineno or 2) - 1, error.offset, error.text)) from None
    return ast.Module([*tree.body[0].body, *tree.body[1:]], [])


def compile_program(tree: ast.Module) -> CodeType:
    """The code of the async function. Changes ``tree``. Raises `SyntaxError`."""
    flags = _take_future_flags(tree.body)
    names = _top_level_names(tree)
    module = ast.parse("async def _(): global _")
    function: Any = module.body[0]
    function.name = FILENAME
    function.body += tree.body
    while True:
        function.body[0].names = sorted(names) or [FILENAME]
        try:
            code = compile(module, FILENAME, "exec", flags, dont_inherit=True)
            return next(constant for constant in code.co_consts if isinstance(constant, CodeType))
        except SyntaxError as error:
            # The compiler knows best which nonlocal statements reach the top level.
            unbound = re.fullmatch(r"no binding for nonlocal '(\w+)' found", error.msg)
            if unbound is None or unbound[1] not in names:
                raise
            names.remove(unbound[1])


def awaits(code: CodeType) -> bool:
    """Whether the program's top level can suspend."""
    return opcode.opmap["YIELD_VALUE"] in code.co_code[::2]


def _take_future_flags(body: list[ast.stmt]) -> int:
    flags = 0
    start = 1 if body and isinstance(body[0], ast.Expr) and isinstance(body[0].value, ast.Constant) else 0
    while len(body) > start and isinstance(node := body[start], ast.ImportFrom) and node.module == "__future__":
        for alias in node.names:
            if alias.name not in __future__.all_feature_names:
                raise _error(node, f"future feature {alias.name} is not defined")
            flags |= getattr(__future__, alias.name).compiler_flag
        del body[start]
    return flags & __future__.annotations.compiler_flag  # The other features are always on.


def _top_level_names(tree: ast.Module) -> set[str]:
    """The names bound outside any inner scope. Adapts the statements that a function would refuse."""
    names: set[str] = set()
    pending: list[Any] = [tree]
    while pending:
        node = pending.pop()
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, (*_DEFINITIONS, ast.Lambda)):
            inner = node.body if isinstance(node.body, list) else [node.body]
            children = [child for child in children if child not in inner]
        elif isinstance(node, ast.comprehension):
            children.remove(node.target)
        elif isinstance(node, (ast.Yield, ast.YieldFrom)):
            raise _error(node, "'yield' outside function; collect the values in a list and return it")
        elif isinstance(node, ast.AnnAssign):
            node.simple = 0  # A global cannot be annotated, but the same target in parentheses can.
        for block in (getattr(node, field, None) for field in ("body", "orelse", "finalbody")):
            if isinstance(block, list) and not isinstance(node, _DEFINITIONS):
                block[:] = map(_without_star, block)
        if name := _bound_by(node):
            names.add(name)
        pending += children
    return names


def _bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store() | ast.Del()):
            return name
        case ast.alias(name=name, asname=asname):
            return asname or name.partition(".")[0]
        case ast.MatchMapping(rest=rest):
            return rest
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name
        case ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar():
            return node.name
    return None


def _without_star(node: ast.stmt) -> ast.stmt:
    if not (isinstance(node, ast.ImportFrom) and node.names[0].name == "*"):
        return node
    call = ast.Call(ast.Name(IMPORT_STAR, ast.Load()), [ast.Constant("." * node.level + (node.module or ""))], [])
    return ast.fix_missing_locations(ast.copy_location(ast.Expr(call), node))


def _error(node: ast.stmt | ast.expr, message: str) -> SyntaxError:
    return SyntaxError(message, (FILENAME, node.lineno, node.col_offset + 1, None))
