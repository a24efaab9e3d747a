"""The budgets of a child. They are set before confinement, after which nothing can change them."""

import math
import mmap
import resource
import signal
import sys
from collections.abc import Callable
from types import FrameType

_RESERVE_BYTES = 8 * 2**20
MAX_DESCRIPTORS = 64


def address_space() -> int | None:
    """This process's size, which the memory budget comes on top of. Only Linux enforces that budget."""
    if sys.platform != "linux":
        return None
    with open("/proc/self/statm", "rb") as statm:
        return int(statm.read().split()[0]) * mmap.PAGESIZE


def limit_memory(baseline: int | None, budget_mb: int) -> mmap.mmap:
    """Returns a reserve, to be closed when there is a failure to report."""
    reserve = mmap.mmap(-1, _RESERVE_BYTES, mmap.MAP_PRIVATE)
    if baseline is not None:
        _lower(resource.RLIMIT_AS, baseline + _RESERVE_BYTES + budget_mb * 2**20)
    return reserve


def limit_cpu(budget_ms: float, on_spent: Callable[[FrameType | None], None]) -> None:
    """Three timers. The first lets Python say where it was; the others end C code that ignores signals."""
    seconds = min(budget_ms / 1000, 1e8)
    signal.signal(signal.SIGPROF, lambda _, frame: on_spent(frame))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds + 0.05)
    _lower(resource.RLIMIT_CPU, math.ceil(seconds) + 1, slack=1)


def limit_descriptors() -> None:
    """For a child that can make the kernel's own, each of which takes memory that no other budget counts."""
    _lower(resource.RLIMIT_NOFILE, MAX_DESCRIPTORS)


def forbid_shared_memory() -> None:
    """For the template. A mapping that is shared and could be written would join all of its children."""
    if sys.platform != "linux":
        return
    with open("/proc/self/smaps") as mappings:
        for line in mappings:
            name, *fields = line.split(maxsplit=5)
            if not name.endswith(":"):
                mapped = fields[-1].strip()
            elif name == "VmFlags:" and "sh" in line.split():
                raise RuntimeError(
                    f"a preloaded module has mapped {mapped} as shared memory, which all programs would share"
                )


def forbid_core_dumps() -> None:
    _lower(resource.RLIMIT_CORE, 0)


def _lower(which: int, limit: int, slack: int = 0) -> None:
    ceiling = resource.getrlimit(which)[1]
    ceiling = sys.maxsize if ceiling == resource.RLIM_INFINITY else ceiling
    resource.setrlimit(which, (min(limit, ceiling), min(limit + slack, ceiling)))
