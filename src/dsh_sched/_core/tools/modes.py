"""How a call may overlap with its siblings."""

from collections.abc import Iterable
from typing import Literal

import attrs


def _names(names: Iterable[str]) -> tuple[str, ...]:
    listed = tuple(names)
    if isinstance(names, str) or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"reads and writes are lists of resource names, not {names!r}")
    return listed


def _check_shared(claims: object, field: object, shared: object) -> None:
    if not isinstance(shared, bool) and shared != "runtime":
        raise TypeError(f'shared must be True, False or "runtime", not {shared!r}')


@attrs.frozen
class Claims:
    """The resources that a call reads and writes. A name is ``/``-separated, and covers all below it.

    They hold against the claims of all other batches too, in every runtime of a store. With ``shared="runtime"`` they
    hold within this runtime, and with ``shared=False`` within the call's own batch.
    """

    reads: tuple[str, ...] = attrs.field(default=(), converter=_names)
    writes: tuple[str, ...] = attrs.field(default=(), converter=_names)
    shared: bool | Literal["runtime"] = attrs.field(default=True, validator=_check_shared)


@attrs.frozen
class ToolExecutionMode:
    """``claims`` is set for the kind ``"claimed"`` alone."""

    kind: Literal["parallel", "exclusive", "claimed"]
    claims: Claims | None = None


PARALLEL = ToolExecutionMode("parallel")
EXCLUSIVE = ToolExecutionMode("exclusive")
