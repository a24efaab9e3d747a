"""The modules that a program may import. A child cannot open a file, so the template loads them all."""

import contextlib
import importlib
import os
import pkgutil
import sys
import types
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

MODULES = """
    __future__ abc array ast asyncio base64 binascii bisect calendar cmath codecs collections collections.abc
    colorsys contextlib contextvars copy csv dataclasses datetime decimal difflib enum errno fnmatch fractions
    functools graphlib gzip hashlib heapq hmac html html.entities html.parser io ipaddress itertools json
    keyword logging math numbers operator os os.path pathlib pickle pprint queue random re reprlib secrets shlex
    statistics string struct sys textwrap time timeit tomllib traceback types typing unicodedata urllib
    urllib.parse uuid warnings weakref xml xml.etree xml.etree.ElementTree zlib zoneinfo
""".split()  # noqa: SIM905

# What those modules import only when a function needs it.
_LAZY = """
    _pydatetime _pydecimal _pylong _strptime _suggestions copyreg glob importlib.resources inspect linecache
    locale ntpath pyexpat stringprep tokenize xml.parsers.expat
""".split()  # noqa: SIM905

# Of these modules a program gets the parts that need no files. The rest would not always fail:
# os.path.exists would say False.
_PARTS = {
    "sys": """
        argv byteorder exc_info exception exit float_info float_repr_style get_int_max_str_digits
        getdefaultencoding getrecursionlimit getsizeof hash_info hexversion implementation int_info intern maxsize
        maxunicode platform set_int_max_str_digits setrecursionlimit stderr stdout version version_info
        __stderr__ __stdout__
    """,
    "os": """
        PathLike altsep curdir extsep fsdecode fsencode fspath linesep name pardir path pathsep sep strerror urandom
    """,
    "os.path": """
        altsep basename commonpath commonprefix curdir dirname extsep isabs join normcase normpath pardir pathsep
        relpath sep split splitdrive splitext splitroot
    """,
    "pathlib": "PurePath PurePosixPath PureWindowsPath",
}
_ADVICE = {"pathlib": "use PurePath for names, and tools for files"}


class _Part(types.ModuleType):
    """Some of a module's names. Reads and writes go through, so that setting sys.stdout works."""

    def __getattr__(self, name: str) -> Any:
        names = _PARTS[self.__name__].split()
        if name == "__all__":
            return [name for name in names if not name.startswith("_") and hasattr(self, name)]
        if name not in names:
            advice = _ADVICE.get(self.__name__, "use tools for files, processes and the environment")
            raise AttributeError(
                f"{self.__name__}.{name} is not available in a program; {advice}. "
                f"{self.__name__} has: {', '.join(self.__all__)}",
                name=None,
            )
        return _PART_MODULES.get(f"{self.__name__}.{name}") or getattr(sys.modules[self.__name__], name)

    def __setattr__(self, name: str, value: object) -> None:
        getattr(self, name)
        setattr(sys.modules[self.__name__], name, value)


_PART_MODULES = {name: _Part(name) for name in _PARTS}
_zones: list[object] = []


def _relpath(path: Any, start: Any = os.curdir, _real: Any = os.path.relpath) -> Any:
    """A child has no working directory, so the answer must not depend on one."""
    if os.path.isabs(path) != os.path.isabs(start):
        raise ValueError("a program has no working directory; give relpath two absolute or two relative paths")
    climbs = [os.path.normpath(os.fsdecode(each)).split("/").count("..") for each in (path, start)]
    if climbs[1] > climbs[0]:
        raise ValueError("a program has no working directory, so relpath cannot start above it")
    root: Any = "/" + "<working directory>/" * climbs[0]
    root = root if isinstance(os.fspath(path), str) else root.encode()
    return _real(os.path.join(root, path), os.path.join(root, start))


class Library:
    def __init__(self, extra: Iterable[str]) -> None:
        """Load everything. Raises if a module in ``extra`` does not import."""
        self._extra = frozenset(name.partition(".")[0] for name in extra)
        for name in extra:
            importlib.import_module(name)
        import encodings

        codecs = [f"encodings.{module.name}" for module in pkgutil.iter_modules(encodings.__path__)]
        with warnings.catch_warnings(action="ignore"):
            for name in (*MODULES, *_LAZY, *codecs):
                with contextlib.suppress(ImportError):  # Not in this version, or not on this platform.
                    importlib.import_module(name)
        vars(_PART_MODULES["os.path"])["relpath"] = _relpath
        _load_time_zones()
        import unicodedata

        b"\\N{DIGIT ONE}".decode("unicode_escape")  # Binds the parser to unicodedata.
        unicodedata.normalize("NFKC", "é")

    def refusal(self, name: str) -> str | None:
        """Why a module cannot be imported, or ``None`` if it can."""
        parent = name.rpartition(".")[0]
        if name in sys.modules and (
            name in MODULES or name.partition(".")[0] in self._extra or parent in ("asyncio", "json")
        ):
            return None
        if name == "tools":
            return None
        available = sorted({*(module for module in MODULES if module in sys.modules), *self._extra})
        return (
            f"module {name!r} is not available in a program; use tools for files, network and processes. "
            f"These can be imported: {', '.join(available)}"
        )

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
        if refusal := self.refusal("." * level + name):
            raise ModuleNotFoundError(refusal, name=name)
        if not fromlist:
            name = name.partition(".")[0]
        if name not in _PART_MODULES:
            module = sys.modules[name]
            for attribute in fromlist or ():
                if attribute != "*" and hasattr(module, "__path__") and not hasattr(module, attribute):
                    raise ImportError(f"cannot import name {attribute!r}: {self.refusal(f'{name}.{attribute}')}")
            return module
        for attribute in fromlist or ():
            try:
                getattr(_PART_MODULES[name], "__all__" if attribute == "*" else attribute)
            except AttributeError as error:
                raise ImportError(str(error)) from None
        return _PART_MODULES[name]


def _load_time_zones() -> None:
    import zoneinfo

    keys = zoneinfo.available_timezones()
    _zones.extend(map(zoneinfo.ZoneInfo, keys))  # ZoneInfo's cache keeps a zone as long as we do.
    zoneinfo.available_timezones = keys.copy
