"""Keeping what polars writes within the call that asked for it.

Its threads open a sink's file in their own time, which for a query that fails early is after the call has raised.
The file layer would take that for a new write. So a sink is given a file that ends with its call, in place of a path.
"""

import functools
import io
import os
from collections.abc import Callable
from typing import Any

from ..files.tree import TREE
from ..imports import after_import
from .traps import LOCK


class _Target(io.RawIOBase):
    """Until the file is closed, the query finds the old one at that path, which it may have yet to read."""

    def __init__(self, file: Any) -> None:
        self._file = file
        file.content.is_private = True

    def write(self, data: Any) -> int:
        with LOCK:
            return int(self._file.write(data))


def install() -> None:
    after_import("polars.lazyframe.frame", _adapt)


def _adapt(frame: Any) -> None:
    for name in ("sink_csv", "sink_ipc", "sink_ndjson", "sink_parquet"):
        sink = getattr(frame.LazyFrame, name, None)
        if sink is not None and "IO[bytes]" in str(sink.__annotations__.get("path")):  # Older ones take no file.
            setattr(frame.LazyFrame, name, _within_its_call(sink))


def _within_its_call(sink: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(sink)
    def sink_to_target(query: Any, path: Any, **options: Any) -> Any:
        if (
            not isinstance(path, (str, os.PathLike))
            or options.get("lazy")
            or TREE.locate(path)[0] is not TREE.workspace
        ):
            return sink(query, path, **options)
        if options.pop("mkdir", False):
            os.makedirs(os.path.dirname(path) or os.curdir, exist_ok=True)
        with open(path, "wb", buffering=0) as file:
            return sink(query, _Target(file), **options)

    return sink_to_target
