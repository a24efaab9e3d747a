"""The language layer. It refuses introspection and unlisted imports early, in words a model can act on.

It is no boundary: allowed modules lead to ``sys``. It only checks, since RestrictedPython's rewriting changes
what programs compute and slows them threefold.
"""

import ast
import builtins
from collections.abc import Callable, Container
from typing import Any, NoReturn

from RestrictedPython.transformer import INSPECT_ATTRIBUTES, RestrictingNodeTransformer

from .library import Library

_INTROSPECTION = INSPECT_ATTRIBUTES | {
    "__builtins__",
    "__closure__",
    "__code__",
    "__globals__",
    "__import__",
    "__loader__",
    "__spec__",
    "__subclasses__",
    "_getframe",
}
_USE_A_DICT = "keep the values in a dict"
_WRITE_IT_OUT = "write the code out, or parse data with json.loads or ast.literal_eval"
_REFUSED_BUILTINS = {
    "input": "no one can answer; put the data in the program, or get it from a tool",
    "eval": _WRITE_IT_OUT,
    "exec": _WRITE_IT_OUT,
    "compile": "to check syntax, use ast.parse",
    "globals": _USE_A_DICT,
    "locals": _USE_A_DICT,
    "breakpoint": "print what you want to see",
    "help": "print the object's __doc__",
}
_NO_INTROSPECTION = "{} is not available in a program; use the object's public attributes"

# The nodes that `_check_node` has a case for. Trying each case on all the others would double the time of a check.
_OF_INTEREST = {ast.Name, ast.Attribute, ast.Call, ast.Import, ast.ImportFrom, ast.arg} | {
    kind for kind in vars(ast).values() if isinstance(kind, type) and "name" in getattr(kind, "_fields", ())
}


class Refused(Exception):
    """The program was not run. The message has a line for each reason."""


class _Policy(RestrictingNodeTransformer):
    def __init__(self, library: Library, *, is_module: bool = False) -> None:
        super().__init__()
        self._is_module = is_module
        self._library = library
        self._bound: set[str] = set()
        self._suspects: list[tuple[ast.Name, str]] = []

    def check(self, tree: ast.AST, kept: Container[str]) -> None:
        """Visit without recursion, so that any tree that CPython compiles can be checked."""
        pending: list[tuple[ast.AST, bool]] = [(tree, False)]
        while pending:
            node, guarded = pending.pop()
            if type(node) in _OF_INTEREST:
                self._check_node(node, guarded)
            guarded = guarded or isinstance(node, (ast.Try, ast.With))
            for field in reversed(node._fields):
                value = getattr(node, field, None)
                for child in reversed(value) if type(value) is list else (value,):
                    if isinstance(child, ast.AST) and child._fields:
                        pending.append((child, guarded))
        for name, advice in self._suspects:
            if name.id not in self._bound and name.id not in kept:
                self.error(name, f"{name.id}() is not available in a program; {advice}")

    def _check_node(self, node: ast.AST, guarded: bool) -> None:
        match node:
            case ast.Name(id="__import__"):
                self.error(node, "__import__ is not available in a program; write `import name`")
            case ast.Attribute(attr=name) | ast.Name(id=name) if name in _INTROSPECTION:
                self.error(node, _NO_INTROSPECTION.format(name))
            case ast.Name(id=name, ctx=ast.Load()):
                if name in _REFUSED_BUILTINS:
                    self._suspects.append((node, _REFUSED_BUILTINS[name]))
            case ast.Call(func=ast.Name(id="vars" | "dir") as function, args=[]):
                self._suspects.append((function, f"give it an object, or {_USE_A_DICT}"))
            # Under try or suppress, the program may be ready for an ImportError, which it gets when it runs.
            case ast.Import(names=aliases) if not guarded:
                for alias in aliases:
                    self._check_import(node, alias.name)
            case ast.ImportFrom(module=module, level=level) if not guarded and not (level and self._is_module):
                self._check_import(node, "." * level + (module or ""))
            case ast.Name(id=name) | ast.arg(arg=name):
                self._bound.add(name)
            case _:
                for field in ("name", "asname"):
                    if isinstance(bound := getattr(node, field, None), str):
                        self._bound.add(bound)

    def _check_import(self, node: ast.AST, name: str) -> None:
        if refusal := self._library.refusal(name):
            self.error(node, refusal)


def check(tree: ast.AST, library: Library, kept: Container[str]) -> None:
    """``kept`` has the names that a session's earlier programs have bound."""
    policy = _Policy(library)
    policy.check(tree, kept)
    if policy.errors:
        raise Refused("\n".join(dict.fromkeys(policy.errors[:20])))


def check_module(tree: ast.AST, library: Library) -> None:
    """The same check of a module of the workspace. It raises `ImportError`."""
    policy = _Policy(library, is_module=True)
    policy.check(tree, ())
    if policy.errors:
        raise ImportError("\n".join(dict.fromkeys(policy.errors[:20])))


def checked_getattr(owner: object, name: str, /, *default: object) -> Any:
    if name in _INTROSPECTION:
        raise RuntimeError(_NO_INTROSPECTION.format(name))
    return getattr(owner, name, *default)


def restricted_builtins(library: Library) -> dict[str, Any]:
    """For what the check cannot see: names that a program also binds, computed attributes, guarded imports."""

    def refuser(name: str, advice: str) -> Callable[..., NoReturn]:
        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise RuntimeError(f"{name}() is not available in a program; {advice}")

        return refuse

    refusers = {name: refuser(name, advice) for name, advice in _REFUSED_BUILTINS.items()}
    return {**vars(builtins), **refusers, "getattr": checked_getattr, "__import__": library.import_}
