"""Gives SQLite the program's clock and randomness, for ``CURRENT_TIMESTAMP``, ``'now'`` and ``random()``.

SQLite asks for both through its table of system functions (``sqlite3_vfs``), whose entries are replaced here.
"""

import contextlib
import ctypes
from typing import Any

from . import clocks, entropy

_JULIAN_MS_AT_EPOCH = 210_866_760_000_000
_Randomness = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
_CurrentTime = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64))
_callbacks: list[object] = []  # They must outlive every call from C.


class _Vfs(ctypes.Structure):
    """``sqlite3_vfs``, as far as its second version goes."""

    _fields_ = (
        ("version_and_sizes", ctypes.c_int * 3),
        ("next", ctypes.c_void_p),
        ("name_data_and_file_functions", ctypes.c_void_p * 10),
        ("randomness", _Randomness),
        ("sleep_time_and_last_error", ctypes.c_void_p * 3),
        ("current_time", _CurrentTime),
    )


def install() -> None:
    """For the template. It does nothing on a Python that has no SQLite, or hides its functions."""
    with contextlib.suppress(ImportError, AttributeError):
        module = __import__("_sqlite3")
        _replace_functions(ctypes.CDLL(getattr(module, "__file__", None)))


def _replace_functions(library: Any) -> None:
    find, draw = library.sqlite3_vfs_find, library.sqlite3_randomness
    find.restype = ctypes.POINTER(_Vfs)

    def randomness(vfs: int, size: int, out: int) -> int:
        # SQLite asks once, to seed a generator of its own. A draw of no bytes makes it ask again.
        ctypes.memmove(out, entropy.seed_for("sqlite", size, forget=lambda: draw(0, None)), size)
        return size

    def current_time(vfs: int, out: Any) -> int:
        out[0] = _JULIAN_MS_AT_EPOCH + clocks.sqlite_time_ns() // 1_000_000
        return 0

    vfs = find(None).contents  # Databases in memory use the default table's entries too.
    _callbacks.extend([_Randomness(randomness), _CurrentTime(current_time)])
    vfs.randomness, vfs.current_time = _callbacks
    draw(0, None)
