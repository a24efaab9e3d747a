"""Freezing the arguments of a list of calls, without holding up the loop."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ..backends.interface import Backend
from ..backends.threads import off_loop
from ..pipeline.execution import ToolCall, snapshot_of
from ..values.json import LARGE, KeptText, TooMuchWork
from ..values.large import HostFreezer, keep_text

_T = TypeVar("_T")
_WEIGHT_PER_STEP = 4 * LARGE


async def take_snapshots(
    backend: Backend,
    calls: Iterable[ToolCall],
    make: Callable[[ToolCall, Any], _T],
    kept_texts: list[KeptText | None] | None = None,
) -> list[_T]:
    """What ``make`` makes of each call and its frozen arguments, before the next call is drawn from ``calls``.

    Whichever call overruns what one step may do goes to a thread. For a run that will store them, the JSON of large
    arguments is made there too, and put in ``kept_texts``.
    """
    freezer, made = HostFreezer(_WEIGHT_PER_STEP), []
    for call in map(checked_call, calls):
        try:
            snapshot = snapshot_of(call.arguments, freezer)
        except TooMuchWork:
            freezer.limit = freezer.weight + _WEIGHT_PER_STEP
            snapshot = await off_loop(backend, functools.partial(_take_large, call.arguments, kept_texts))
        made.append(make(call, snapshot))
    return made


def paired(call: ToolCall, snapshot: Any) -> tuple[ToolCall, Any]:
    return call, snapshot


def checked_call(call: ToolCall) -> ToolCall:
    if not isinstance(call, ToolCall):
        raise TypeError(f"a batch takes ToolCall objects, not {type(call).__name__}")
    return call


def _take_large(arguments: object, kept_texts: list[KeptText | None] | None) -> Any:
    snapshot = snapshot_of(arguments)
    if kept_texts is not None:
        kept_texts.append(keep_text(snapshot))
    return snapshot
