"""The handler of ``SIGSYS``, which stands in for the kernel.

The signal comes at the system call itself, on the thread that made it, so the handler is in effect a function that
the library has called. It finds the arguments in the saved registers, and leaves the result in one of them.
"""

import contextlib
import ctypes
import errno
import os
import signal
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from ..files import REFUSALS
from ..files.tree import TREE
from ..filter import numbers_on

LOCK = threading.RLock()  # One thread at a time may use the files, or the link to the host.


class _Registers(NamedTuple):
    """Where they are in a ``ucontext_t``: the offset of the first, and the places of the result and the arguments."""

    offset: int
    result: int
    arguments: tuple[int, ...]


_REGISTERS = {"x86_64": _Registers(40, 13, (8, 9, 12, 2, 0, 1)), "aarch64": _Registers(184, 0, (0, 1, 2, 3, 4, 5))}
_CALL_OFFSET = 24  # Of si_syscall in a siginfo_t.
_SA_SIGINFO, _SA_NODEFER = 4, 0x40000000  # The handler's own work can be trapped, and a blocked SIGSYS would kill.
_DEALLOC_OFFSET = 48  # Of tp_dealloc in a PyTypeObject.
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, use_errno=True)
_WATCHES_THE_STACK = hasattr(ctypes.pythonapi, "PyUnstable_ThreadState_SetStackProtection")
thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_on_unwatched_stacks: set[int] = set()  # The threads that are in the handler.
_kept: list[object] = []  # C has pointers to these.


class _Unwinding:
    """Carries an exception past the handler.

    A destructor may close a file while an exception is on its way up. Python code cannot run while one is pending,
    and ctypes discards what a callback raises. But the last thing that it does is to release the callback's result,
    and this class's destructor is replaced by a call of the object, which raises the exception again.
    """

    def __init__(self, error: BaseException) -> None:
        self._error: BaseException | None = error

    def __call__(self) -> NoReturn:
        _kept.append(self)  # Or it would be released a second time.
        raise vars(self).pop("_error")


def install(calls: Mapping[str, Callable[..., int | None]]) -> None:
    """Each of the ``calls`` takes six numbers, and returns its result or raises `OSError`."""
    machine = os.uname().machine
    by_number = {number: calls[name] for name, number in numbers_on(machine).items() if name in calls}
    offset, result, arguments = _REGISTERS[machine]
    saved_registers = ctypes.c_int64 * 16
    raise_what_is_pending = ctypes.PYFUNCTYPE(None)(("PyErr_Occurred", ctypes.pythonapi))

    def handle(number: int, information: int, context: int) -> _Unwinding | None:
        try:
            raise_what_is_pending()
        except BaseException as error:
            serve(information, context)
            return _Unwinding(error)
        serve(information, context)
        return None

    def serve(information: int, context: int) -> None:
        registers = saved_registers.from_address(context + offset)
        given = [registers[place] for place in arguments]
        registers[result] = -errno.ENOMEM  # In case there is not even room to say so.
        with LOCK, _on_any_stack(), TREE.workspace.apart():
            registers[result] = _outcome(by_number[ctypes.c_int.from_address(information + _CALL_OFFSET).value], given)

    call_object = ctypes.cast(ctypes.pythonapi.PyObject_CallNoArgs, ctypes.c_void_p).value
    ctypes.c_void_p.from_address(id(_Unwinding) + _DEALLOC_OFFSET).value = call_object
    handler = _Handler(handle)
    _kept.append(handler)
    libc = ctypes.CDLL(None)
    action = struct.pack("P128xi4xP", ctypes.cast(handler, ctypes.c_void_p).value, _SA_SIGINFO | _SA_NODEFER, 0)
    if libc.sigaction(signal.SIGSYS, action, None):
        raise OSError("SIGSYS cannot be handled")


@contextlib.contextmanager
def _on_any_stack() -> Iterator[None]:
    """A library may call from a stack of its own making, as polars does.

    Python 3.14 takes that for its own stack being full, and puts off freeing objects. A view that lingers would
    then keep its buffer from being resized.
    """
    api, thread = ctypes.pythonapi, threading.get_ident()
    if not _WATCHES_THE_STACK or thread in _on_unwatched_stacks:  # The handler's own work can be trapped.
        yield
        return
    state = ctypes.c_void_p(thread_state())
    _on_unwatched_stacks.add(thread)
    api.PyUnstable_ThreadState_SetStackProtection(state, ctypes.c_void_p(2**16), ctypes.c_size_t(2**62))
    try:
        yield
    finally:
        api.PyUnstable_ThreadState_ResetStackProtection(state)
        _on_unwatched_stacks.remove(thread)


def _outcome(call: Callable[..., int | None], arguments: list[Any]) -> int:
    try:
        return call(*arguments) or 0
    except OSError as error:
        # Libraries look for many a file that is missing, and do without.
        if error.errno and error.errno != errno.ENOENT and error.strerror != os.strerror(error.errno):
            REFUSALS[f"A package could not use a file: {error}"] = None
        return -(error.errno or errno.EBADF)  # Without a number, it is not open for reading, or for writing.
    except MemoryError:
        return -errno.ENOMEM
    except BaseException as error:
        REFUSALS[f"A package could not use a file: {error}"] = None
        return -errno.EIO
