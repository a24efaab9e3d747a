"""A budget that many conversations share."""

import math
from collections.abc import Callable, Iterable

from dsh_sched import Scope

from .._core.runtime.inherited import add_limit
from .._tool_names import NamePatterns


def limit(
    scope: Scope, tools: Iterable[str], *, concurrent: int | None = None, per_second: float | None = None
) -> Callable[[], None]:
    """One budget for these tools, across ``scope`` and all below it. Returns its disposer.

    At most ``concurrent`` calls run at once, and at most ``per_second`` bodies start in any second; below 1, one
    starts every ``1 / per_second`` seconds. Calls are served in order of arrival. The wait can be aborted, and is
    no part of ``timeout_ms``. A nested call borrows its ancestor's place. With a store, all runtimes and agents that
    have this scope's path and these ``tools`` share the budget.
    """
    names = NamePatterns("tools", tools)
    if concurrent is None and per_second is None:
        raise ValueError("a limit needs concurrent, per_second or both")
    if concurrent is not None and (type(concurrent) is not int or concurrent < 1):
        raise ValueError(f"concurrent must be a whole number of at least 1, not {concurrent!r}")
    if per_second is not None and (type(per_second) not in (int, float) or not 0 < per_second < math.inf):
        raise ValueError(f"per_second must be a positive, finite number, not {per_second!r}")
    return add_limit(scope, names.patterns, names.__contains__, concurrent, per_second)
