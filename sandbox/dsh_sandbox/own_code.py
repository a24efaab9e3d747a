"""Importing the workspace's code: a model's helpers, or a project with its tests.

A module is looked for among the installed files first, and only then on ``sys.path`` and in the working directory.
Its source is read as any file is, by a sub-call, and passes the same check as a program. An installed package's own
imports never look here, so it can neither make a sub-call by trying for an optional module nor run a file by chance.

A session's next program may find a file changed. So between programs the modules *rest*: they are out of
``sys.modules``, and the next import of one puts them all back if no source has changed, and otherwise loads anew.
"""

import ast
import contextlib
import importlib.machinery
import importlib.util
import linecache
import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType, ModuleType
from typing import Any

from . import files
from .files.tree import TREE
from .graft import is_program

# These import by a name that the program gave them.
_AGENTS = ("_pytest", "doctest", "pickle", "pkgutil", "unittest")
_MACHINERY = ("dsh_sandbox", "importlib", "_frozen_importlib", "_frozen_importlib_external")


class _State:
    check: Callable[[ast.Module], None]
    builtins: dict[str, Any]


_sources: dict[str, bytes] = {}  # By path, as each was last loaded.
_names: dict[str, None] = {}  # Of the modules that were found here.
_resting: dict[str, ModuleType] = {}


class _Loader(importlib.machinery.SourceFileLoader):
    """It is of this class because pytest rewrites the assertions of no other's modules."""

    def __init__(self, name: str, path: str, tree: ast.Module) -> None:
        super().__init__(name, path)
        self._tree = tree

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = _State.builtins
        exec(compile(self._tree, self.path, "exec", dont_inherit=True), vars(module))

    def get_data(self, path: str) -> bytes:
        return _read(path)


class _Waker(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever is in ``sys.modules`` when this ends."""
        _wake()


def install() -> None:
    """For the template, before it loads pytest, which keeps the method that it finds."""
    among_installed = importlib.machinery.PathFinder.find_spec

    def find_spec(cls: type, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> Any:
        return among_installed(name, path, target) or (_find(name, path) if TREE.is_active else None)

    importlib.machinery.PathFinder.find_spec = classmethod(find_spec)  # type: ignore[method-assign, assignment]


def begin_program(check: Callable[[ast.Module], None], builtins: dict[str, Any]) -> None:
    _State.check, _State.builtins = check, builtins
    _resting.update({name: sys.modules.pop(name) for name in _names if name in sys.modules})


def may_be_own(name: str) -> bool:
    """Whether a top-level module could be one of the workspace's. That it is not shows only when it is imported."""
    is_taken = name in sys.stdlib_module_names or name in sys.modules
    return name in _names or (name.isidentifier() and not is_taken and files.has_workspace())


def is_own(filename: str | None) -> bool:
    """Whether the code is the program's, or was imported from the workspace."""
    return is_program(filename) or filename in _sources


def reload(module: ModuleType) -> ModuleType:
    """``importlib.reload``, for a module that may be resting."""
    if _resting.get(module.__name__) is module:
        _wake()
    return importlib.reload(module)


def _find(name: str, path: Sequence[str] | None) -> importlib.machinery.ModuleSpec | None:
    parent, _, last = name.rpartition(".")
    if not (parent in _names if parent else _is_asked_by_own_code() and may_be_own(name)):
        return None
    if name in _resting and _is_all_as_loaded():
        return importlib.machinery.ModuleSpec(name, _Waker(name, ""), origin=getattr(_resting[name], "__file__", None))
    folders = dict.fromkeys(os.path.abspath(each) for each in path or [*sys.path, os.curdir])
    portions = []
    for base in [f"{folder}/{last}" for folder in folders if TREE.place_of(folder) is not TREE.installed]:
        if os.path.isdir(base):
            if os.path.isfile(f"{base}/__init__.py"):
                return _spec_of(name, f"{base}/__init__.py")
            portions.append(base)
        if os.path.isfile(f"{base}.py"):
            return _spec_of(name, f"{base}.py")
    if not portions:
        return None
    _names[name] = None
    namespace = importlib.machinery.ModuleSpec(name, None, is_package=True)
    namespace.submodule_search_locations = portions
    return namespace


def _spec_of(name: str, path: str) -> importlib.machinery.ModuleSpec | None:
    source = _read(path)
    tree = ast.parse(source, path)
    try:
        _State.check(tree)
    except ImportError as error:
        raise ImportError(f"{path} was refused, and none of it ran.\n{error}", name=name, path=path) from None
    _names[name], _sources[path] = None, source
    # So that a traceback shows these lines, and makes no sub-call for them.
    lines = [f"{line}\n" for line in importlib.util.decode_source(source).split("\n")]
    linecache.cache[path] = (len(source), None, lines, path)
    return importlib.util.spec_from_file_location(name, path, loader=_Loader(name, path, tree))


def _is_asked_by_own_code() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and _package_of(frame) in _MACHINERY:
        frame = frame.f_back
    return frame is not None and (is_own(frame.f_code.co_filename) or _package_of(frame) in _AGENTS)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_all_as_loaded() -> bool:
    """If not, the resting modules are forgotten. One may have taken names from another, so none is kept."""
    paths = [path for module in _resting.values() if (path := vars(module).get("__file__")) in _sources]
    with contextlib.suppress(OSError):
        if all(_read(path) == _sources[path] for path in paths):
            return True
    _resting.clear()
    return False


def _wake() -> None:
    sys.modules.update(_resting)
    _resting.clear()


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
