"""The modules that a program may import. This is a part of the language layer, and no boundary."""

import importlib.util
import os
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import files, own_code
from .files.system import DESCRIPTOR_FUNCTIONS

MODULES = """
    __future__ abc argparse array ast asyncio base64 binascii bisect bz2 calendar cmath codecs collections
    collections.abc colorsys concurrent concurrent.futures configparser contextlib contextvars copy csv dataclasses
    datetime decimal difflib doctest email enum errno filecmp fnmatch fractions functools glob graphlib gzip hashlib
    heapq hmac html html.entities html.parser importlib io ipaddress itertools json keyword logging lzma math
    mimetypes numbers operator os os.path pathlib pickle pprint queue random re reprlib secrets shlex shutil sqlite3
    stat statistics string struct sys tarfile tempfile textwrap threading time timeit tokenize tomllib traceback types
    typing unicodedata unittest unittest.mock urllib urllib.parse uuid warnings weakref xml xml.etree
    xml.etree.ElementTree zipfile zlib zoneinfo
""".split()  # noqa: SIM905
_WITH_SUBMODULES = ("asyncio", "email", "json", "sqlite3", "xml")

# Of these modules a program gets the parts that can work. The rest would not always fail: os.environ is empty.
_PARTS = {
    "sys": """
        argv byteorder exc_info exception exit float_info float_repr_style get_int_max_str_digits
        getdefaultencoding getrecursionlimit getsizeof hash_info hexversion implementation int_info intern maxsize
        maxunicode path platform set_int_max_str_digits setrecursionlimit stderr stdout version version_info
        __stderr__ __stdout__
    """,
    "os": """
        DirEntry F_OK O_APPEND O_CREAT O_EXCL O_RDONLY O_RDWR O_TRUNC O_WRONLY PathLike R_OK SEEK_CUR SEEK_END SEEK_SET
        W_OK X_OK access altsep chdir chmod close cpu_count curdir devnull error extsep fdopen fsdecode fsencode fspath
        fstat fsync ftruncate getcwd linesep listdir lseek lstat makedirs mkdir name open pardir path pathsep read
        remove removedirs rename renames replace rmdir scandir sep stat stat_result strerror truncate unlink urandom
        utime walk write
    """,
    "importlib": "import_module invalidate_caches reload",
    "os.path": """
        abspath altsep basename commonpath commonprefix curdir dirname exists expanduser extsep getatime getctime
        getmtime getsize isabs isdir isfile islink join lexists normcase normpath pardir pathsep realpath relpath
        samefile sep split splitdrive splitext splitroot
    """,
}


class _Part(types.ModuleType):
    """Some of a module's names. Reads and writes go through, so that setting sys.stdout works."""

    def __getattr__(self, name: str) -> Any:
        names = _PARTS[self.__name__].split()
        if name == "__all__":
            return [name for name in names if not name.startswith("_") and hasattr(self, name)]
        if name not in names:
            raise AttributeError(
                f"{self.__name__}.{name} is not available in a program; use tools for processes and the environment. "
                f"{self.__name__} has: {', '.join(self.__all__)}",
                name=None,
            )
        return _PART_MODULES.get(f"{self.__name__}.{name}") or getattr(sys.modules[self.__name__], name)

    def __setattr__(self, name: str, value: object) -> None:
        getattr(self, name)
        setattr(sys.modules[self.__name__], name, value)


def _relpath(path: Any, start: Any = os.curdir) -> Any:
    """Without a workspace there is no working directory, so the answer must not depend on one."""
    if (os.path.isabs(path) and os.path.isabs(start)) or files.has_workspace():
        return os.path.relpath(path, start)
    if os.path.isabs(path) != os.path.isabs(start):
        raise ValueError("this program has no working directory; give relpath two absolute or two relative paths")
    climbs = [os.path.normpath(os.fsdecode(each)).split("/").count("..") for each in (path, start)]
    if climbs[1] > climbs[0]:
        raise ValueError("this program has no working directory, so relpath cannot start above it")
    root: Any = "/" + "<working directory>/" * climbs[0]
    root = root if isinstance(os.fspath(path), str) else root.encode()
    return os.path.relpath(os.path.join(root, path), os.path.join(root, start))


_PART_MODULES = {name: _Part(name) for name in _PARTS}
vars(_PART_MODULES["os.path"])["relpath"] = _relpath
vars(_PART_MODULES["os"]).update(DESCRIPTOR_FUNCTIONS)
vars(_PART_MODULES["importlib"])["reload"] = own_code.reload


class Library:
    def __init__(self, extra: Iterable[str]) -> None:
        """``extra`` has the modules that are allowed, with all their submodules, beyond `MODULES`."""
        self._extra = frozenset(name.partition(".")[0] for name in extra)
        vars(_PART_MODULES["importlib"])["import_module"] = self._import_module

    def refusal(self, name: str) -> str | None:
        """Why a module cannot be imported, or ``None`` if it can, or if it may turn out to be the workspace's."""
        top = name.partition(".")[0]
        if name in MODULES or name == "tools" or top in self._extra or top in _WITH_SUBMODULES:
            return None
        return None if own_code.may_be_own(top) else self._explain(name)

    def import_(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = None,
        level: int = 0,
    ) -> Any:
        """A program's ``__import__``."""
        if type(fromlist) is list:  # C code, such as strptime's, that needs a module for itself.
            return __import__(name, fromlist=fromlist)
        if level and globals and globals.get("__package__"):  # Within a package of the workspace.
            return __import__(name, globals, None, fromlist or (), level)
        refusal = self.refusal("." * level + name)
        if refusal:
            raise ModuleNotFoundError(refusal, name=name)
        given = name if fromlist else name.partition(".")[0]
        if given in _PART_MODULES:
            return _part_with(given, fromlist or ())
        try:
            __import__(name)
        except ModuleNotFoundError as error:
            if error.name == name.partition(".")[0] and error.name not in self._extra:
                raise ModuleNotFoundError(self._explain(name), name=error.name) from None
            raise
        module = sys.modules[given]
        for attribute in fromlist or ():
            if attribute != "*" and hasattr(module, "__path__") and not hasattr(module, attribute):
                refusal = self.refusal(f"{name}.{attribute}")
                if refusal:
                    raise ImportError(f"cannot import name {attribute!r}: {refusal}")
        return __import__(name, fromlist=fromlist or ())

    def _import_module(self, name: str, package: str | None = None) -> Any:
        return self.import_(importlib.util.resolve_name(name, package), fromlist=("__name__",))

    def _explain(self, name: str) -> str:
        available = sorted({*MODULES, *(module for module in self._extra if not module.startswith("_"))})
        is_sought = own_code.may_be_own(name.partition(".")[0])
        return (
            f"module {name!r} is not available in a program{', nor is it in the workspace' * is_sought}; "
            f"use tools for network and processes. These can be imported: {', '.join(available)}"
        )


def _part_with(name: str, attributes: Sequence[str]) -> _Part:
    for attribute in attributes:
        try:
            getattr(_PART_MODULES[name], "__all__" if attribute == "*" else attribute)
        except AttributeError as error:
            raise ImportError(str(error)) from None
    return _PART_MODULES[name]
