"""Files for compiled code, which asks the kernel for them and not Python.

The long filter answers each call that names a path, or one of the file layer's descriptors, with a signal in place of
carrying it out. `traps` handles that signal, and `calls` does what was asked with the same ``open`` and ``os`` that a
program uses. So C, C++ and Rust see the same three places, each access to the workspace is a sub-call, and what they
hold in memory is on the child's own heap, within its budget.

All this is convenience. The kernel has refused the call before the handler runs, whatever the handler then does.
"""

from ..files import handles
from . import calls, mappings, sinks, tracing, traps, turns


def install(memory_mb: int) -> None:
    """For the template, once the packages are loaded. No call is trapped until a child is confined."""
    handles.RawFile.has_descriptor = True
    mappings.install()
    sinks.install()
    traps.install(calls.table(memory_mb))
    turns.install()
    tracing.install()
