"""Running a failed call again."""

import logging
import math
import random
from collections.abc import Awaitable, Callable, Iterable

import anyio

from dsh_sched import Scope, ToolExecution, ToolExecutionResult

from .._core.pipeline.call import call_of
from .._tool_names import NamePatterns

logger = logging.getLogger("dsh_sched")

_FINAL_CODES = frozenset(
    {
        "ABORTED",
        "ABORTED_BEFORE_DISPATCH",
        "AGENT_CLOSED",
        "CANNOT_WAIT",  # The body has started what it would have waited for.
        "INVALID_ARGS",
        "INVALID_TOOL_OUTPUT",  # The body ran to its end, so it has had its effects.
        "RECORD_FULL",
        "REPLAY_DIVERGED",
        "SUSPENDED",
        "TOOL_CHANGED",
        "UNKNOWN_TOOL",
    }
)


def retry(
    scope: Scope, tools: Iterable[str], *, attempts: int = 3, delay_ms: float = 200, max_delay_ms: float = 10_000
) -> Callable[[], None]:
    """Run a failing call of these tools up to ``attempts`` times in all. Name only tools that are safe to repeat.

    The wait doubles from ``delay_ms`` up to ``max_delay_ms``, less up to a quarter at random, and an abort
    ends it. No wildcard matches ``run_code``, as a program would repeat its calls of every other tool.
    """
    named = NamePatterns("tools", tools)
    if type(attempts) is not int or attempts < 1:
        raise ValueError(f"attempts must be a whole number of at least 1, not {attempts!r}")
    for option, value in (("delay_ms", delay_ms), ("max_delay_ms", max_delay_ms)):
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise ValueError(f"{option} must be a finite number of at least 0, not {value!r}")

    async def wrapper(
        execution: ToolExecution, run: Callable[[], Awaitable[ToolExecutionResult]]
    ) -> ToolExecutionResult:
        result, delay = await run(), min(delay_ms, max_delay_ms)
        if execution.name not in (named.patterns if execution.name == "run_code" else named):
            return result
        record = call_of(execution.token).record  # A resumed program or sub-agent has used up attempts already.
        for attempt in range(1 if record is None else record.first_attempt, attempts):
            error = result.error
            if error is None or execution.signal.aborted or (error.info and error.info.code in _FINAL_CODES):
                break
            logger.info("retrying tool %r after attempt %d of %d failed", execution.name, attempt, attempts)
            await anyio.sleep(delay * random.uniform(0.75, 1) / 1000)
            result, delay = await run(), min(delay * 2, max_delay_ms)
        return result

    return scope.on("tools/execute", wrapper)
