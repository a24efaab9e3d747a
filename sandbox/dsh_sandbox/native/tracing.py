"""Letting a package's thread turn on the main thread's tracing, which Python 3.11 offers only to C."""

import ctypes
import sys

from ..files.tree import TREE
from .traps import thread_state

_TRACE_FUNCTION_OFFSET = 72  # Of c_tracefunc in a PyThreadState of Python 3.11.


def install() -> None:
    """For the template's only thread, whose state is at the same address in every child."""
    if sys.version_info < (3, 12):
        pointer = ctypes.c_void_p
        state = thread_state()
        set_trace = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, pointer, ctypes.py_object)(
            ("_PyEval_SetTrace", ctypes.pythonapi)
        )
        sys.settrace(lambda *event: None)
        calls_python = pointer.from_address(state + _TRACE_FUNCTION_OFFSET).value
        sys.settrace(None)
        TREE.workspace.library_calls.trace_main_thread = lambda function: set_trace(state, calls_python, function)
