"""Loading the template with what a child could not load for itself.

A child imports Python source through the host, but cannot map a shared library. So each one in the index is
mapped here, where the dynamic loader finds it again by name when a child comes to import it.
"""

import contextlib
import ctypes
import importlib
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence

from . import own_code
from .imports import after_import
from .index import Index
from .needs import NEEDS, ONE_THREAD, UNTRAPPED_CHANGES, VARIABLES

# The compiled parts of the modules that every program may import. Which exist depends on the build.
_STANDARD_EXTENSIONS = """
    _bisect _bz2 _codecs_cn _codecs_hk _codecs_iso2022 _codecs_jp _codecs_kr _codecs_tw _csv _datetime _decimal
    _elementtree _heapq _hmac _json _lzma _multibytecodec _pickle _queue _sha2 _sqlite3 _struct _uuid _zoneinfo _zstd
    array binascii cmath math pyexpat unicodedata zlib
""".split()  # noqa: SIM905
# So many programs import these that each should not pay for it.
_COMMON = ("collections", "csv", "dataclasses", "datetime", "hashlib", "json", "pathlib", "random", "_strptime")
_M_ARENA_MAX = -8
_EXTENSION = re.compile(r"/\w+(\.[\w-]+)?\.so$")
_USELESS_EXTENSION = re.compile(r".*/lib-dynload/(_test|_?xx|_ctypes_test|_tkinter|_curses|readline|_g?dbm|nis).*")


def load(preload: Sequence[str], paths: Iterable[str], standard: Iterable[str]) -> Index:
    """Raises if a module does not import, or a path is missing. Leaves in the environment only what packages need."""
    index = Index()
    index.add_standard_library()
    os.environ.clear()
    own_code.install()
    if preload:
        _load_packages(preload, index)
    for path in paths:
        index.add_path(path)
    # Where Python has no bytecode, as in many container images, each program would compile what it imports.
    uncompiled = [name for name in standard if not _has_bytecode(name)]
    _import_those_present([*_STANDARD_EXTENSIONS, *_COMMON, *uncompiled])
    # matplotlib has listed its fonts by now, and with this set it would ignore those that a program adds.
    for name in os.environ.keys() - (VARIABLES - {"MPL_IGNORE_SYSTEM_FONTS"}):
        del os.environ[name]
    roots = {path for path in sys.path if any(file.startswith(f"{path}/") for file in index.files)}
    sys.path[:] = [path for path in dict.fromkeys(sys.path) if path in roots]
    return index


def has_compiled_code(index: Index) -> bool:
    """Whether a package has any. Python's own needs no more of the kernel than the interpreter does."""
    return bool(index.packages) and any(_EXTENSION.search(path) and "/lib-dynload/" not in path for path in index.files)


def _load_packages(preload: Sequence[str], index: Index) -> None:
    _keep_to_one_arena()
    index.add_packages({name.partition(".")[0] for name in preload}, extras=True)
    needed = [needs for name, needs in NEEDS.items() if name in index.packages]
    if index.packages:
        os.environ.update(ONE_THREAD)
    for needs in needed:
        os.environ.update(needs.environment)
    for needs in NEEDS.values():
        for name, change in needs.changes.items():
            after_import(name, change)
    before = set(sys.modules)
    with _own_settings_folder():
        for name in preload:
            importlib.import_module(name)
        _import_those_present(name for needs in needed for name in needs.imports)
    # A module may use more than its distribution declares, or have no distribution.
    imported = sys.modules.keys() - before - {"__mp_main__"}
    index.add_packages({name.partition(".")[0] for name in imported}, extras=False)
    index.add_modules(preload, imported)
    for path in sorted(index.files):
        if _EXTENSION.search(path) and not _USELESS_EXTENSION.fullmatch(path):
            with contextlib.suppress(OSError):  # Only a program that imports it will mind.
                ctypes.CDLL(path, sys.getdlopenflags())


def _keep_to_one_arena() -> None:
    """Before a package starts a thread as it is imported, for which glibc's malloc would make a second arena.

    To make or shrink one it opens a file with its lock held, and the handler of that trap would wait for the lock.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_ARENA_MAX, 1)


@contextlib.contextmanager
def _own_settings_folder() -> Iterator[None]:
    """The user's matplotlibrc must not reach programs, nor a font list without the system's fonts the user's cache."""
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        os.environ["MPLCONFIGDIR"] = folder
        yield


def _import_those_present(names: Iterable[str]) -> None:
    with warnings.catch_warnings(action="ignore"):
        for name in names:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)


def _has_bytecode(name: str) -> bool:
    spec = importlib.util.find_spec(name.partition(".")[0])
    return spec is None or spec.cached is None or os.path.exists(spec.cached)


def do_without_traps() -> None:
    for name, change in UNTRAPPED_CHANGES:
        after_import(name, change)


def describe_one_processor() -> None:
    """A confined child's kernel answers none of these questions, and libraries ask them to size their thread pools."""
    real = os.uname()
    system = os.uname_result((real.sysname, "sandbox", real.release, real.version, real.machine))
    vars(os).update(uname=lambda: system, cpu_count=lambda: 1, sched_getaffinity=lambda pid: {0})
