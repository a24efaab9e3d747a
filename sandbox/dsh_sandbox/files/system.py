"""``open`` and the functions of ``os`` that touch files, on which ``pathlib``, ``glob`` and the rest are built."""

import builtins
import errno
import functools
import io
import os
import posixpath
import stat
import sys
import time
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

from . import handles
from .place import FILE_MODE, Info, failure
from .tree import TREE

_RealFileIO = io.FileIO
_HOME = "/home/program"  # There is no such folder, so what is meant for a home is not lost in silence.


def _status(path: str, info: Info, follow_symlinks: bool = True) -> os.stat_result:
    kind = stat.S_IFLNK if info.is_link and not follow_symlinks else stat.S_IFDIR if info.is_folder else stat.S_IFREG
    times = {f"st_{which}time": info.modified for which in "amc"}
    exact_times = {f"{name}_ns": int(value * 1e9) for name, value in times.items()}
    inode = zlib.crc32(os.fsencode(path))
    fields = (kind | info.mode, inode, 1, 1, 0, 0, info.size, *[int(info.modified)] * 3)
    return os.stat_result(fields, {**times, **exact_times, "st_blksize": 4096, "st_blocks": -(-info.size // 512)})


def _stat(path: Any, *, follow_symlinks: bool = True) -> os.stat_result:
    if isinstance(path, int):
        return _status(str(path), Info(False, handles.raw_file(path).size, mode=FILE_MODE))
    place, absolute = TREE.locate(path)
    return _status(absolute, place.info(absolute), follow_symlinks)


def _access(path: Any, mode: int, **options: object) -> bool:
    try:
        place, absolute = TREE.locate(path)
        rights = place.info(absolute).mode >> 6
    except OSError:
        return False
    if place is TREE.installed or (place is TREE.workspace and TREE.workspace.access != "write"):
        rights &= ~os.W_OK
    return rights & mode == mode


class _Entry:
    """``os.DirEntry``."""

    def __init__(self, folder: Any, name: str, absolute: str, info: Info) -> None:
        self.name = os.fsencode(name) if isinstance(folder, bytes) else name
        self.path = posixpath.join(folder, self.name)
        self._absolute = absolute
        self._info = info

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._info.is_folder and (follow_symlinks or not self._info.is_link)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return not self._info.is_folder and (follow_symlinks or not self._info.is_link)

    def is_symlink(self) -> bool:
        return self._info.is_link

    def is_junction(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return _status(self._absolute, self._info, follow_symlinks)

    def inode(self) -> int:
        return self.stat().st_ino


class _Scan(Iterator[_Entry]):
    """``os.scandir``."""

    def __init__(self, path: Any = None) -> None:
        folder = "." if path is None else os.fspath(path)
        place, absolute = TREE.locate(folder)
        found = place.entries(absolute)
        self._entries = iter([_Entry(folder, name, f"{absolute}/{name}", found[name]) for name in sorted(found)])

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _mkdir(path: Any, mode: int = 0o777) -> None:
    place, absolute = TREE.locate(path)
    place.make_folder(absolute, parents=False)


def _makedirs(name: Any, mode: int = 0o777, exist_ok: bool = False) -> None:
    place, absolute = TREE.locate(name)
    try:
        place.make_folder(absolute, parents=True)
    except OSError:
        if not (exist_ok and posixpath.isdir(name)):
            raise


def _remove(path: Any) -> None:
    TREE.remove(path)


def _rmdir(path: Any) -> None:
    place, absolute = TREE.locate(path)
    place.remove_folder(absolute)


def _rename(src: Any, dst: Any) -> None:
    TREE.rename(src, dst)


def _chmod(path: Any, mode: int, *, follow_symlinks: bool = True) -> None:
    place, absolute = TREE.locate(path)
    if place.info(absolute).mode != mode & 0o777:
        place.set_info(absolute, mode=mode & 0o777)


def _utime(path: Any, times: Any = None, *, ns: Any = None, follow_symlinks: bool = True) -> None:
    place, absolute = TREE.locate(path)
    place.info(absolute)  # Path.touch tries this first, and nobody need be asked about a file that is missing.
    place.set_info(absolute, modified=ns[1] / 1e9 if ns else times[1] if times else time.time())


def _truncate(path: Any, length: int) -> None:
    with handles.open_file(path, "r+b", closefd=not isinstance(path, int)) as file:
        file.truncate(length)


def _chdir(path: Any) -> None:
    if not stat.S_ISDIR(_stat(path).st_mode):
        raise failure(errno.ENOTDIR, path)
    TREE.cwd = TREE.absolute(path)


def _realpath(filename: Any, *, strict: bool = False) -> Any:
    """Links are the host's business, and asking after each folder of a path would cost a call apiece."""
    if strict is True:
        _stat(filename)
    return posixpath.abspath(filename)


def _expanduser(path: Any) -> Any:
    path = os.fspath(path)
    return _HOME + path[1:] if isinstance(path, str) and path.partition("/")[0] == "~" else path


def _no_links(*paths: Any, **options: object) -> NoReturn:
    raise OSError(errno.EINVAL, "A program cannot make or read links; copy the file")


def _not_permitted(path: Any, *args: object, **options: object) -> NoReturn:
    """Without the kernel layer, the real function would act on a real file of the same name."""
    raise failure(errno.EPERM, path)


def _close(descriptor: int, real: Callable[[int], None] = os.close) -> None:
    if descriptor < handles.FIRST_DESCRIPTOR:
        real(descriptor)
    else:
        handles.raw_file(descriptor).close()


def _write(descriptor: int, data: Any) -> int:
    file = handles.raw_file(descriptor)
    file.is_unbuffered = True
    return file.write(data)


_OS: dict[str, Callable[..., Any]] = {
    "stat": _stat,
    "lstat": functools.partial(_stat, follow_symlinks=False),
    "fstat": _stat,
    "access": _access,
    "scandir": _Scan,
    "listdir": lambda path=None: [entry.name for entry in _Scan(path)],
    "mkdir": _mkdir,
    "makedirs": _makedirs,
    "remove": _remove,
    "unlink": _remove,
    "rmdir": _rmdir,
    "rename": _rename,
    "replace": _rename,
    "chmod": _chmod,
    "utime": _utime,
    "truncate": _truncate,
    "ftruncate": _truncate,
    "chdir": _chdir,
    "getcwd": lambda: TREE.cwd,
    "getcwdb": lambda: os.fsencode(TREE.cwd),
    "open": handles.open_descriptor,
    "close": _close,
    "fsync": lambda descriptor: handles.raw_file(descriptor).content.sync(),
    "link": _no_links,
    "symlink": _no_links,
    "readlink": _no_links,
    **dict.fromkeys(("chown", "lchown", "mkfifo", "mknod"), _not_permitted),
}

# The link to the host needs the real ones, and at their full speed. These are for a program's own ``os``.
DESCRIPTOR_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "read": lambda descriptor, count: handles.raw_file(descriptor).read(count),
    "write": _write,
    "lseek": lambda descriptor, offset, whence: handles.raw_file(descriptor).seek(offset, whence),
}


class _Switch:
    """Calls the real function in the template, and ours in a child. Like a builtin, it does not bind as a method."""

    def __init__(self, real: Callable[..., Any], ours: Callable[..., Any]) -> None:
        functools.update_wrapper(self, real)
        self._real = real
        self._ours = ours

    def __call__(self, *args: Any, **options: Any) -> Any:
        if not TREE.is_active:
            return self._real(*args, **options)
        options = {key: value for key, value in options.items() if value is not None or not key.endswith("dir_fd")}
        try:
            return self._ours(*args, **options)
        except OSError as error:
            if error.filename and args and isinstance(args[0], (str, os.PathLike)) and self._ours is not _rename:
                error.filename = os.fspath(args[0])  # As the program spelt it.
            raise

    def __repr__(self) -> str:
        return repr(self._real)


class _AnyRawFile(type):
    def __instancecheck__(cls, instance: object) -> bool:
        if cls is _FileIO:
            return isinstance(instance, (_RealFileIO, handles.RawFile))
        return super().__instancecheck__(instance)


class _FileIO(_RealFileIO, metaclass=_AnyRawFile):  # type: ignore[metaclass]
    """``io.FileIO``, which some packages use in place of ``open``."""

    def __new__(cls, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> Any:
        if cls is _FileIO and TREE.is_active:
            return open(file, mode.replace("b", "") + "b", 0, closefd=closefd, opener=opener)
        return super().__new__(cls)


def replace_functions() -> None:
    """Before other imports, as many modules keep a reference to the function that they find."""
    for name, ours in _OS.items():
        setattr(os, name, _Switch(getattr(os, name), ours))
    for name, ours in (("realpath", _realpath), ("expanduser", _expanduser)):
        setattr(posixpath, name, _Switch(getattr(posixpath, name), ours))
    switch = _Switch(io.open, handles.open_file)
    for module in (builtins, io, sys.modules["_io"]):
        vars(module)["open"] = switch
    vars(io)["FileIO"] = _FileIO


def redirect_imports() -> None:
    """Imports look among the installed files alone, so that none is ever a tool call."""
    machinery: Any = sys.modules["_frozen_importlib_external"]
    machinery._os = types.SimpleNamespace(
        stat=lambda path: _status(path, TREE.installed.info(path)),
        listdir=lambda path: list(TREE.installed.entries(path)),
        getcwd=os.getcwd,
        fspath=os.fspath,
    )
    machinery.FileLoader.get_data = lambda loader, path: TREE.installed.read(posixpath.abspath(path))[0]
    sys.dont_write_bytecode = True
    sys.path_importer_cache.clear()
