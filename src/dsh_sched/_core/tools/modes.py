"""How a call may overlap with its siblings."""

from collections.abc import Iterable
from typing import Literal

import attrs


def _names(names: Iterable[str]) -> tuple[str, ...]:
    listed = tuple(names)
    if isinstance(names, str) or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"reads and writes are lists of resource names, not {names!r}")
    return listed


@attrs.frozen
class Claims:
    """The resources that a call reads and writes. A name is ``/``-separated, and covers all below it.

    They hold against the claims of all other batches too. With ``shared=False`` they hold within the call's own.
    """

    reads: tuple[str, ...] = attrs.field(default=(), converter=_names)
    writes: tuple[str, ...] = attrs.field(default=(), converter=_names)
    shared: bool = attrs.field(default=True, validator=attrs.validators.instance_of(bool))


@attrs.frozen
class ToolExecutionMode:
    """``claims`` is set for the kind ``"claimed"`` alone."""

    kind: Literal["parallel", "exclusive", "claimed"]
    claims: Claims | None = None


PARALLEL = ToolExecutionMode("parallel")
EXCLUSIVE = ToolExecutionMode("exclusive")
