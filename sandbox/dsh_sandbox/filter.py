"""The seccomp filters: all that a confined child may ask of the kernel, and why. No I/O.

The kernel carries out no call that names a path, opens a socket, starts a program or reaches another process.
A call that no rule names gets ``EPERM``, so that a stray one is an exception and not a dead child.

Every child has `short_list`. If a preloaded package has compiled code, it has `long_list` instead. A child that may
start threads or be copied first installs `gate_filter`, which makes each ``clone`` wait for the gate. The kernel
runs all of a process's filters and takes the strictest answer, so the second can allow ``clone`` outright.

A rule may look at a call's arguments only where they are plain numbers in registers, which no other thread can change.
"""

import errno
import struct
from collections.abc import Iterable, Mapping
from typing import TypeAlias

AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

# Each call's number on x86_64, and on aarch64 if it exists there.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "access": (21, None),
    "brk": (12, 214),
    "clock_getres": (229, 114),
    "clock_gettime": (228, 113),
    "clock_nanosleep": (230, 115),
    "clone": (56, 220),
    "clone3": (435, 435),
    "close": (3, 57),
    "creat": (85, None),
    "dup": (32, 23),
    "epoll_create1": (291, 20),
    "epoll_ctl": (233, 21),
    "epoll_pwait": (281, 22),
    "epoll_wait": (232, None),
    "eventfd2": (290, 19),
    "exit": (60, 93),
    "exit_group": (231, 94),
    "faccessat": (269, 48),
    "faccessat2": (439, 439),
    "fadvise64": (221, 223),
    "fallocate": (285, 47),
    "fcntl": (72, 25),
    "fdatasync": (75, 83),
    "flock": (73, 32),
    "fstat": (5, 80),
    "fsync": (74, 82),
    "ftruncate": (77, 46),
    "futex": (202, 98),
    "getcwd": (79, 17),
    "getdents64": (217, 61),
    "getpid": (39, 172),
    "getrandom": (318, 278),
    "gettid": (186, 178),
    "gettimeofday": (96, 169),
    "ioctl": (16, 29),
    "lseek": (8, 62),
    "lstat": (6, None),
    "madvise": (28, 233),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mmap": (9, 222),
    "mprotect": (10, 226),
    "mremap": (25, 216),
    "msync": (26, 227),
    "munmap": (11, 215),
    "newfstatat": (262, 79),
    "open": (2, None),
    "openat": (257, 56),
    "prctl": (157, 167),
    "pread64": (17, 67),
    "pselect6": (270, 72),
    "pwrite64": (18, 68),
    "read": (0, 63),
    "readahead": (187, 213),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "readv": (19, 65),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "restart_syscall": (219, 128),
    "rmdir": (84, None),
    "rseq": (334, 293),
    "rt_sigaction": (13, 134),
    "rt_sigprocmask": (14, 135),
    "rt_sigreturn": (15, 139),
    "sched_getaffinity": (204, 123),
    "sched_yield": (24, 124),
    "seccomp": (317, 277),
    "select": (23, None),
    "setitimer": (38, 103),
    "stat": (4, None),
    "statx": (332, 291),
    "sysinfo": (99, 179),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "write": (1, 64),
    "writev": (20, 66),
}

# A rule is a piece of BPF that ends in a verdict on every path. An instruction is an operation, how far to jump
# if its test holds and if it does not, and an operand.
Rule: TypeAlias = tuple[tuple[int, int, int, int], ...]

_LOAD, _AND, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x54, 0x15, 0x45, 0x06
_NUMBER_OFFSET, _ARCH_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16

_ALLOW: Rule = ((_RETURN, 0, 0, 0x7FFF0000),)
_ASK_THE_GATE: Rule = ((_RETURN, 0, 0, 0x7FC00000),)
_TRAP: Rule = ((_RETURN, 0, 0, 0x00030000),)  # The call is not carried out, and the thread gets SIGSYS.
_KILL: Rule = ((_RETURN, 0, 0, 0x80000000),)

_FILE_LAYER_BITS = 0xFF000000  # The file layer numbers its descriptors from 2**24, far above the kernel's.
_MAP_SHARED, _MAP_ANONYMOUS = 1, 0x20
_PR_SET_PDEATHSIG, _ITIMER_PROF = 1, 2
_FUTEX_COMMAND_MASK = 0x7F
_FUTEX_WAITS, _FUTEX_WAKES = (0, 9), (1, 3, 4, 10)  # Plain and by bit set. Requeueing is a way to wake.
_F_GETFD, _F_SETFD, _F_GETFL, _F_DUPFD_CLOEXEC = 1, 2, 3, 1030
_MADV_HINTS, _MADV_DONTNEED, _MADV_FREE = (0, 1, 2, 3), 4, 8


def numbers_on(machine: str) -> dict[str, int]:
    """The number of each call that a rule names and that the machine has."""
    column = list(AUDIT_ARCH).index(machine)
    return {name: number for name, numbers in _NUMBERS.items() if (number := numbers[column]) is not None}


def short_list() -> dict[str, Rule]:
    """What CPython needs to compute, and to talk to the host. None of these calls makes a descriptor or a task."""
    # With one thread nothing could end a wait that has no timeout, so it would last for the whole wall-clock budget.
    wait = _if_one_of(3, [0], _if_one_of(3, [0], _KILL, _ALLOW, high_word=True), _ALLOW)
    return {
        # The socket to the host is the only descriptor that leads anywhere.
        **_each("read write close select pselect6", _ALLOW),
        # RLIMIT_AS bounds memory. The pages of a shared mapping would escape it, by staying once most are unmapped.
        "mmap": _if_any_bit(3, _MAP_SHARED, _fail(errno.EPERM), _ALLOW),
        **_each("munmap mremap brk", _ALLOW),
        "futex": _futex(wait),
        **_each("getpid getrandom gettimeofday clock_gettime clock_getres clock_nanosleep", _ALLOW),
        # The budgets' timers interrupt the program with signals.
        **_each("rt_sigreturn restart_syscall", _ALLOW),
        **_each("exit exit_group", _ALLOW),
    }


def long_list() -> dict[str, Rule]:
    """What the C, C++ and Rust code of packages needs besides."""
    short = short_list()
    # tokio copies its epoll descriptor. Other commands could aim signals at a process, or lock a file.
    fcntl = _if_one_of(1, [_F_GETFD, _F_SETFD, _F_GETFL, _F_DUPFD_CLOEXEC], _ALLOW, _fail(errno.EPERM))
    return short | {
        # The kernel carries out none of these. The child's own handler answers them, from the file layer.
        **_each("open openat creat stat lstat fstat newfstatat access faccessat readlink readlinkat getcwd", _TRAP),
        **_each("mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 getdents64 dup flock", _TRAP),
        **_each("lseek pread64 pwrite64 readv writev ftruncate fsync fdatasync sysinfo", _TRAP),
        # glibc asks about a thread by its id while it holds that thread's lock, and does without the answer. From
        # Python 3.14 on, the handler takes that lock too, the first time that it runs on a thread.
        "sched_getaffinity": _if_one_of(0, [0], _TRAP, _fail(errno.ENOSYS)),
        **_each("read write close", _if_any_bit(0, _FILE_LAYER_BITS, _TRAP, _ALLOW)),
        "fcntl": _if_any_bit(0, _FILE_LAYER_BITS, _TRAP, fcntl),
        "mmap": _if_any_bit(3, _MAP_ANONYMOUS, short["mmap"], _TRAP),
        # Nor these. Each gets the answer on which libraries do without it.
        **_each("statx faccessat2", _fail(errno.ENOSYS)),
        **_each("fadvise64 readahead msync", _fail(0)),
        "fallocate": _fail(errno.EOPNOTSUPP),
        "ioctl": _fail(errno.ENOTTY),
        # Threads wait for each other with no timeout. The template ends a child in which all of them do.
        "futex": _futex(_ALLOW),
        # A thread's stack has a guard page. This changes only the child's own mappings, and to nothing that mmap bars.
        "mprotect": _ALLOW,
        # Allocators give pages back, and readers give hints. Other advice can share pages, or change what a fork gets.
        "madvise": _if_one_of(2, [*_MADV_HINTS, _MADV_DONTNEED, _MADV_FREE], _ALLOW, _fail(errno.EINVAL)),
        # Locks ask which thread they are on, and yield as they spin.
        **_each("gettid sched_yield", _ALLOW),
        # Rust's tokio wakes its threads with these. They lead nowhere, and RLIMIT_NOFILE bounds their number.
        **_each("eventfd2 epoll_create1 epoll_ctl epoll_wait epoll_pwait", _ALLOW),
        # These are not carried out, but report success, as libraries abort otherwise. So no library comes to block
        # or ignore the budgets' signals.
        **_each("rt_sigprocmask rt_sigaction rseq", _fail(0)),
        # Without a gate no thread can start, which libraries know by this error.
        "clone": _fail(errno.EAGAIN),
        # Its flags are in memory, where they could change once they were checked. libc falls back on clone.
        "clone3": _fail(errno.ENOSYS),
    }


def copy_list() -> dict[str, Rule]:
    """What a session's child needs besides, under the gate, as a copy of it inherits neither of these settings."""
    return {
        # The parent-death signal. The gate is asked too, and lets only a new copy set it.
        "prctl": _if_one_of(0, [_PR_SET_PDEATHSIG], _ALLOW, _fail(errno.EPERM)),
        # The timer by which Python says where its CPU budget ran out. The host enforces that budget.
        "setitimer": _if_one_of(0, [_ITIMER_PROF], _ALLOW, _fail(errno.EPERM)),
    }


def main_filter(machine: str, rules: Mapping[str, Rule], *, is_gated: bool) -> bytes:
    """``is_gated`` says that `gate_filter` is in place already."""
    return _assemble(machine, {**rules, "clone": _ALLOW} if is_gated else rules, _fail(errno.EPERM))


def gate_filter(machine: str) -> bytes:
    """It allows every other call, so that the child can still hand the listener over."""
    return _assemble(machine, _each("clone prctl", _ASK_THE_GATE), _ALLOW)


def _futex(wait: Rule) -> Rule:
    """The other commands are for locks with priorities, which name a task by its id."""
    others = _if_one_of(1, _FUTEX_WAKES, _ALLOW, _fail(errno.ENOSYS), mask=_FUTEX_COMMAND_MASK)
    return _if_one_of(1, _FUTEX_WAITS, wait, others, mask=_FUTEX_COMMAND_MASK)


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def _fail(error: int) -> Rule:
    """The call is not carried out, and returns this error, or for 0 success."""
    return ((_RETURN, 0, 0, 0x00050000 | error),)


def _if_one_of(
    argument: int, values: Iterable[int], then: Rule, otherwise: Rule, *, mask: int = 0, high_word: bool = False
) -> Rule:
    """It tests one half of the argument. The kernel, too, reads only the low half of an ``int``."""
    masking = [(_AND, 0, 0, mask)] if mask else []
    return (_load(argument, high_word), *masking, *_branch(list(values), then), *otherwise)


def _if_any_bit(argument: int, bits: int, then: Rule, otherwise: Rule) -> Rule:
    return (_load(argument), (_IF_ANY_BIT, 0, len(then), bits), *then, *otherwise)


def _load(argument: int, high_word: bool = False) -> tuple[int, int, int, int]:
    return _LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * argument + 4 * high_word  # Both machines are little-endian.


def _branch(values: list[int], then: Rule) -> Rule:
    """Enter ``then`` if the word that was loaded is one of the values, and otherwise go on after it."""
    *most, last = values
    tests = [(_IF_EQUAL, len(most) - index, 0, value) for index, value in enumerate(most)]
    return (*tests, (_IF_EQUAL, 0, len(then), last), *then)


def _assemble(machine: str, rules: Mapping[str, Rule], default: Rule) -> bytes:
    numbers = numbers_on(machine)
    by_rule: dict[Rule, list[int]] = {}
    for name, rule in rules.items():
        if name in numbers:
            by_rule.setdefault(rule, []).append(numbers[name])
    program = [
        (_LOAD, 0, 0, _ARCH_OFFSET),
        (_IF_EQUAL, 1, 0, AUDIT_ARCH[machine]),
        *_KILL,  # Under another calling convention the numbers mean other calls.
        (_LOAD, 0, 0, _NUMBER_OFFSET),
        *(instruction for rule, calls in by_rule.items() for instruction in _branch(calls, rule)),
        *default,
    ]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)
