"""The Linux layer, which is the boundary: the seccomp filters, Landlock, and the parent-death signal."""

import contextlib
import ctypes
import os
import re
import signal
import socket
import struct
import sys
from typing import Any, NamedTuple

from .copies import COPY_FLAGS, REPORT
from .filter import AUDIT_ARCH, copy_list, gate_filter, long_list, main_filter, numbers_on, short_list
from .gate import hand_over

_PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS = 1, 38
_SECCOMP_SET_MODE_FILTER, _FOR_ALL_THREADS, _WITH_LISTENER = 1, 1, 8
_LANDLOCK_CREATE_RULESET, _LANDLOCK_RESTRICT_SELF = 444, 446
_GATE_SINCE = (5, 8)  # Before this version of Linux, a listener could not tell that its process was gone.


class Unavailable(Exception):
    """The kernel layer cannot be had here."""


class _Program(NamedTuple):
    """A filter as the kernel takes it. The header is a ``struct sock_fprog``, which points to the instructions."""

    header: bytes
    instructions: bytes


def _program(instructions: bytes) -> _Program:
    address = ctypes.cast(instructions, ctypes.c_void_p).value  # type: ignore[arg-type]
    return _Program(struct.pack("HP", len(instructions) // 8, address), instructions)


class Kernel:
    """Made once, in the template, so that a child has only the system calls left to make.

    ``is_native`` says that children get the long list of calls, for the compiled code of preloaded packages.
    """

    def __init__(self, *, is_native: bool) -> None:
        system = os.uname()
        self._machine = system.machine
        self._libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
        self._functions: dict[str, Any] = {name: getattr(self._libc, name, None) for name in ("prctl", "syscall")}
        self._is_supported = self._libc is not None and self._machine in AUDIT_ARCH and sys.maxsize > 2**32
        self.is_native = is_native and self._is_supported
        if self._is_supported:
            rules = long_list() if is_native else short_list()
            self._filters = [_program(main_filter(self._machine, rules, is_gated=gated)) for gated in (False, True)]
            self._filter_for_copies = _program(main_filter(self._machine, rules | copy_list(), is_gated=True))
            self._clone = numbers_on(self._machine)["clone"]
            self._gate_filter = _program(gate_filter(self._machine))
            self._seccomp = numbers_on(self._machine)["seccomp"]
            self._may_have_gate = tuple(map(int, re.findall(r"\d+", system.release)[:2])) >= _GATE_SINCE

    def die_with(self, parent: int) -> None:
        """Some platforms, such as AWS Lambda, deny ``prctl``. `confine` fails there, so no confined child lacks it."""
        if self._libc is not None:
            with contextlib.suppress(OSError):
                self._call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)

    def confine(self, outbox: socket.socket, *, may_be_copied: bool) -> list[str]:
        """Confine this process for good. Returns the layers that took hold, or raises `Unavailable`.

        ``outbox`` leads to the template's gate. A child that gets no gate can make no clone at all.
        """
        if not self._is_supported:
            raise Unavailable(f"it needs 64-bit Linux on x86_64 or aarch64, and this is {sys.platform} {self._machine}")
        try:
            self._call("prctl", _PR_SET_NO_NEW_PRIVS, 1)
            is_gated = (self.is_native or may_be_copied) and self._pass_under_gate(outbox)
            landlock = self.landlock()
            # A preloaded module may have started a thread since the fork. The answer names one that was left out.
            program = self._filter_for_copies if is_gated and may_be_copied else self._filters[is_gated]
            if self._install(program, _FOR_ALL_THREADS):
                raise Unavailable("a thread of the process could not be confined")
        except OSError as error:
            raise Unavailable(f"the kernel refused the seccomp filter ({error.strerror})") from None
        return ["seccomp", *["landlock"] * landlock, *["gate"] * is_gated]

    def copy_process(self) -> bool:
        """Do the child's part of `copies`. Returns whether this is the copy.

        It is the bare system call, as the handlers that `os.fork` runs would make the copy differ from a replay.
        """
        try:
            if self._call("syscall", self._clone, COPY_FLAGS):
                return False
            is_copy = True
        except OSError:
            is_copy = False
        with contextlib.suppress(OSError):  # The template kills a copy that it refuses.
            self._call("prctl", *REPORT)
            return is_copy
        if is_copy:
            os._exit(1)
        return False

    def landlock(self) -> bool:
        """Deny all that this kernel's Landlock can deny, with a ruleset that has no rules."""
        try:
            abi = self._call("syscall", _LANDLOCK_CREATE_RULESET, 0, 0, 1)
            file_rights = 13 + (abi >= 2) + (abi >= 3) + (abi >= 5)
            handled = struct.pack("=QQQ", 2**file_rights - 1, 0b11 * (abi >= 4), 0b11 * (abi >= 6))
            ruleset = self._call("syscall", _LANDLOCK_CREATE_RULESET, handled, len(handled))
            try:
                self._call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset)
            finally:
                os.close(ruleset)
        except OSError:
            return False
        return True

    def _pass_under_gate(self, outbox: socket.socket) -> bool:
        """False where there is no listener to be had, as under a container runtime that holds one of its own."""
        if not self._may_have_gate:
            return False
        try:
            hand_over(self._install(self._gate_filter, _WITH_LISTENER), outbox)
        except OSError:
            return False
        return True

    def _install(self, program: _Program, flags: int) -> int:
        return self._call("syscall", self._seccomp, _SECCOMP_SET_MODE_FILTER, flags, program.header)

    def _call(self, function: str, *args: int | bytes) -> int:
        # Both functions are variadic, and prctl insists that unused arguments are zero.
        words = [arg if isinstance(arg, bytes) else ctypes.c_ulong(arg) for arg in (*args, 0, 0, 0, 0)[:6]]
        result: int = self._functions[function](*words)
        if result < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return result
