"""The system calls that the filter traps, done with the file layer. The structures are those of 64-bit Linux.

Each function takes the call's arguments as numbers, and raises `OSError` as the kernel would fail.
"""

import contextlib
import ctypes
import errno
import fcntl
import functools
import mmap
import os
import posixpath
import stat
import struct
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ..files import handles
from ..files.drafts import Draft
from ..files.handles import RawFile
from ..files.place import Content, failure
from ..files.tree import TREE

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_REMOVEDIR = -100, 0x100, 0x200
_RENAME_NOREPLACE = 1
_MAP_TYPE = 0xF
_F_DUPFD_CLOEXEC, _F_OFD_GETLK, _F_OFD_SETLK, _F_OFD_SETLKW = 1030, 36, 37, 38
_DT_DIR, _DT_REG = 4, 8
_MOST_AT_ONCE = 0x7FFFF000  # Linux moves no more in one call.
_ENTRY = struct.Struct("=QqHB")  # struct linux_dirent64, up to its name.
_IS_X86 = os.uname().machine == "x86_64"

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_long
_libc.mmap.argtypes = [ctypes.c_long] * 6
_libc.mprotect.argtypes = [ctypes.c_long] * 3
_libc.munmap.argtypes = [ctypes.c_long] * 2
_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_long, ctypes.c_long, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


class _Opened:
    """What is known of a file or folder that compiled code has opened by its path."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.status: os.stat_result | None = None
        self.entries: list[tuple[bytes, int]] | None = None  # Of a folder, once they are asked for.


_opened: "weakref.WeakKeyDictionary[Content, _Opened]" = weakref.WeakKeyDictionary()
# The paths that it has opened to change in place. A database that removes its journal must find it gone, come what may.
_journals: set[str] = set()


def table(memory_mb: int) -> dict[str, Callable[..., int | None]]:
    """Each call by its name. The older ones, which only x86_64 has, are the newer with the working directory."""
    here = _AT_FDCWD
    return {
        "openat": _open,
        "open": lambda *given: _open(here, *given),
        "creat": lambda path, mode, *_: _open(here, path, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, mode),
        "newfstatat": _stat,
        "stat": lambda path, status, *_: _stat(here, path, status, 0),
        "lstat": lambda path, status, *_: _stat(here, path, status, _AT_SYMLINK_NOFOLLOW),
        "fstat": lambda number, status, *_: _put(status, _packed(_status_of(_file(number)))),
        "faccessat": _access,
        "access": lambda *given: _access(here, *given),
        "readlinkat": _read_link,
        "readlink": lambda *given: _read_link(here, *given),
        "mkdirat": lambda folder, path, *_: os.mkdir(_path(folder, path)),
        "mkdir": lambda path, *_: os.mkdir(_path(here, path)),
        "unlinkat": _unlink,
        "unlink": lambda path, *_: _unlink(here, path, 0),
        "rmdir": lambda path, *_: _unlink(here, path, _AT_REMOVEDIR),
        "renameat2": _rename,
        "renameat": lambda *given: _rename(*given[:4], 0),
        "rename": lambda old, new, *_: _rename(here, old, here, new, 0),
        "getcwd": _get_working_directory,
        "getdents64": _list,
        "read": lambda number, address, size, *_: _read(_file(number), address, size),
        "write": lambda number, address, size, *_: _file(number).write(_memory(address, size)),
        "pread64": _read_at,
        "pwrite64": _write_at,
        "readv": lambda number, *given: sum(_read(_file(number), *piece) for piece in _pieces(*given)),
        "writev": lambda number, *given: sum(_file(number).write(_memory(*piece)) for piece in _pieces(*given)),
        "lseek": _seek,
        "ftruncate": lambda number, size, *_: _file(number).truncate(size) and 0,
        "fsync": lambda number, *_: _file(number).content.sync(),
        "fdatasync": lambda number, *_: _file(number).content.sync(),
        "close": _close,
        "dup": lambda number, *_: handles.duplicate(_file(number)),
        "fcntl": _control,
        "flock": lambda number, *_: _file(number).number and 0,
        "mmap": _map,
        "sched_getaffinity": _one_processor,
        "sysinfo": functools.partial(_describe_memory, memory_mb * 2**20),
    }


def _open(folder: int, address: int, flags: int, mode: int, *_: int) -> int:
    path, flags = _path(folder, address), _int(flags)
    if flags & os.O_TMPFILE == os.O_TMPFILE:
        _fail(errno.EOPNOTSUPP)
    try:
        number = os.open(path, flags, mode & 0o777)
    except IsADirectoryError:
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            raise
        if not stat.S_ISDIR(os.stat(path).st_mode):
            _fail(errno.ENOTDIR)
        number = handles.hold(RawFile(Content(), flags | os.O_DIRECTORY))
    file = handles.raw_file(number)
    file.name = posixpath.abspath(path)
    if isinstance(file.content, Draft):
        file.content.is_foreign = True
        if flags & os.O_APPEND or (flags & os.O_RDWR and not flags & os.O_TRUNC):
            _journals.add(file.name)
        elif not flags & os.O_RDWR:  # A call that fails may leave it open, for a later one to close.
            TREE.workspace.hold(file.content)
    _opened[file.content] = _Opened(file.name)
    return number


def _close(number: int, *_: int) -> None:
    """A library closes its file before it raises, so one that is still empty is put aside, as if it were dropped."""
    file = _file(number)
    file.content.is_dropped = True
    file.close()


def _stat(folder: int, address: int, status: int, flags: int, *_: int) -> None:
    if _int(folder) != _AT_FDCWD and not (address and ctypes.string_at(address)):  # How glibc spells fstat.
        found = _status_of(_file(folder))
    else:
        found = os.stat(_path(folder, address), follow_symlinks=not flags & _AT_SYMLINK_NOFOLLOW)
    _put(status, _packed(found))


def _status_of(file: RawFile) -> os.stat_result:
    """Libraries know a file again by its number and its time, so these are the ones that its path gives."""
    opened = _opened.get(file.content)
    if opened is not None and opened.status is None:
        with contextlib.suppress(OSError):  # It has been removed, or policy lets it be read but not listed.
            opened.status = os.stat(opened.path)
    known = (opened and opened.status) or os.fstat(file.number)
    return os.stat_result((*known[:6], file.size, *known[7:]), {"st_mtime_ns": known.st_mtime_ns})


def _packed(status: os.stat_result) -> bytes:
    # The file layer follows links, and cannot tell where they lead.
    mode = stat.S_IFREG | stat.S_IMODE(status.st_mode) if stat.S_ISLNK(status.st_mode) else status.st_mode
    rest = (status.st_size, 2**16, -(-status.st_size // 512), *divmod(status.st_mtime_ns, 10**9) * 3)
    if _IS_X86:
        return struct.pack("=QQQI20x9q24x", status.st_dev, status.st_ino, 1, mode, *rest)
    return struct.pack("=QQII24x9q8x", status.st_dev, status.st_ino, mode, 1, *rest)


def _access(folder: int, address: int, mode: int, *_: int) -> None:
    path = _path(folder, address)
    os.stat(path)
    if _int(mode) and not os.access(path, _int(mode)):
        _fail(errno.EACCES)


def _read_link(folder: int, address: int, *_: int) -> NoReturn:
    os.stat(_path(folder, address))
    _fail(errno.EINVAL)  # Which says that it is no link.


def _unlink(folder: int, address: int, flags: int, *_: int) -> None:
    path = _path(folder, address)
    if flags & _AT_REMOVEDIR:
        os.rmdir(path)
    else:
        TREE.remove(path, is_foreign=TREE.absolute(path) not in _journals)


def _rename(old_folder: int, old: int, new_folder: int, new: int, flags: int, *_: int) -> None:
    target = _path(new_folder, new)
    if _int(flags) not in (0, _RENAME_NOREPLACE):
        _fail(errno.EINVAL)
    if _int(flags) and posixpath.lexists(target):
        _fail(errno.EEXIST)
    os.rename(_path(old_folder, old), target)


def _get_working_directory(address: int, size: int, *_: int) -> int:
    path = os.getcwdb() + b"\0"
    if len(path) > size:
        _fail(errno.ERANGE)
    _put(address, path)
    return len(path)


def _list(number: int, address: int, size: int, *_: int) -> int:
    """A folder's position counts its entries."""
    folder = _file(number)
    if not folder.flags & os.O_DIRECTORY:
        _fail(errno.ENOTDIR)
    opened, position = _opened[folder.content], folder.tell()
    if opened.entries is None or not position:
        found = [(os.fsencode(each.name), _DT_DIR if each.is_dir() else _DT_REG) for each in os.scandir(opened.path)]
        opened.entries = [(b".", _DT_DIR), (b"..", _DT_DIR), *found]
    records = bytearray()
    while position < len(opened.entries):
        name, kind = opened.entries[position]
        length = (_ENTRY.size + len(name) + 8) & ~7
        if len(records) + length > _int(size):
            break
        position += 1
        records += (_ENTRY.pack(position, position, length, kind) + name).ljust(length, b"\0")
    if not records and position < len(opened.entries):
        _fail(errno.EINVAL)
    folder.seek(position)
    _put(address, bytes(records))
    return len(records)


def _read(file: RawFile, address: int, size: int) -> int:
    """All that is asked for, short of the end, as libraries expect of a file on a disk."""
    if file.flags & os.O_DIRECTORY:
        _fail(errno.EISDIR)
    memory, count = _memory(address, size), 0
    while count < len(memory) and (more := file.readinto(memory[count:])):
        count += more
    return count


def _read_at(number: int, address: int, size: int, offset: int, *_: int) -> int:
    with _moved_to(_file(number), offset) as file:
        return _read(file, address, size)


def _write_at(number: int, address: int, size: int, offset: int, *_: int) -> int:
    with _moved_to(_file(number), offset) as file:
        return file.write(_memory(address, size))


@contextlib.contextmanager
def _moved_to(file: RawFile, offset: int) -> Iterator[RawFile]:
    position = file.tell()
    file.seek(offset)
    try:
        yield file
    finally:
        file.seek(position)


def _pieces(vector: int, count: int, *_: int) -> Iterator[tuple[int, int]]:
    return struct.iter_unpack("=qq", _memory(vector, 16 * _int(count)))


def _seek(number: int, offset: int, whence: int, *_: int) -> int:
    if _int(whence) not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
        _fail(errno.EINVAL)
    return _file(number).seek(offset, _int(whence))


def _control(number: int, command: int, argument: int, *_: int) -> int:
    """Every lock is granted, as no other process can see these files. A stale write fails when it is stored."""
    file, command = _file(number), _int(command)
    if command in (fcntl.F_DUPFD, _F_DUPFD_CLOEXEC):
        return handles.duplicate(file)
    if command == fcntl.F_GETFL:
        return file.flags & (os.O_ACCMODE | os.O_APPEND)
    if command in (fcntl.F_GETLK, _F_OFD_GETLK):
        _put(argument, struct.pack("h", fcntl.F_UNLCK))
    elif command not in (
        *(fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_SETFL),
        *(fcntl.F_SETLK, fcntl.F_SETLKW, _F_OFD_SETLK, _F_OFD_SETLKW),
    ):
        _fail(errno.EINVAL)
    return 0


def _map(address: int, size: int, protection: int, flags: int, number: int, offset: int) -> int:
    """The mapping is a private copy, so one whose changes should reach the file is refused."""
    file = _file(number)
    if flags & mmap.MAP_SHARED and protection & mmap.PROT_WRITE:
        raise failure(errno.ENODEV, "mmap", "Compiled code cannot write to a file through a memory map; turn that off")
    if size <= 0 or offset % mmap.PAGESIZE:
        _fail(errno.EINVAL)
    private = flags & ~_MAP_TYPE | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    start: int = _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, private, -1, 0)
    if start == -1:
        raise failure(errno.ENOMEM, "mmap", f"A memory map of {size:,} bytes does not fit in the program's memory")
    try:
        with _moved_to(file, offset):
            for done in range(0, size, _MOST_AT_ONCE):
                _read(file, start + done, size - done)
    except BaseException:
        _libc.munmap(start, size)
        raise
    _libc.mprotect(start, size, protection)
    return start


def _one_processor(pid: int, size: int, address: int, *_: int) -> int:
    """Libraries size their pools by it. With one worker they use the least memory, and read files in one order."""
    _put(address, struct.pack("Q", 1)[: _int(size)])
    return min(_int(size), 8)


def _describe_memory(budget: int, address: int, *_: int) -> None:
    """A ``struct sysinfo`` whose total and free memory are the budget, which libraries then keep within."""
    _put(address, struct.pack("=32xQQ56xI4x", budget, budget, 1))


def _path(folder: int, address: int) -> str:
    if not address:
        _fail(errno.EFAULT)
    path = os.fsdecode(ctypes.string_at(address))
    if _int(folder) == _AT_FDCWD or path.startswith("/") or not path:
        return path
    file = _file(folder)
    if not file.flags & os.O_DIRECTORY:
        _fail(errno.ENOTDIR)
    return posixpath.join(_opened[file.content].path, path)


def _file(number: int) -> RawFile:
    return handles.raw_file(_int(number))


def _int(register: int) -> int:
    """An argument that is an ``int`` has only the low half of its register."""
    return ((register + 2**31) & 0xFFFFFFFF) - 2**31


def _memory(address: int, size: int) -> Any:
    if size < 0 or (size and not address):
        _fail(errno.EFAULT)
    return _view(address, min(size, _MOST_AT_ONCE), 0x200) if size else memoryview(bytearray())  # PyBUF_WRITE.


def _put(address: int, data: bytes) -> None:
    _memory(address, len(data))[:] = data


def _fail(number: int) -> NoReturn:
    raise OSError(number, os.strerror(number))
