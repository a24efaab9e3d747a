"""Tools for `dsh-sched run --tools examples/my_tools.py`."""

import statistics

import anyio

from dsh_sched import tool


@tool(is_concurrency_safe=True)
def median(numbers: list[float]) -> float:
    """Find the middle of some numbers."""
    return statistics.median(numbers)


@tool(is_concurrency_safe=True, timeout_ms=10_000)
async def wait(seconds: float) -> str:
    """Do nothing for a while."""
    await anyio.sleep(seconds)
    return f"waited {seconds:g} s"
