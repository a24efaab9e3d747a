"""Tools that read, search, change and run commands in one folder."""

import os

from dsh_sched import ToolDefinition

from ._read import read_tool
from ._root import Root
from ._search import glob_tool, grep_tool
from ._shell import shell_tool
from ._write import edit_tool, write_tool

__all__ = ["workspace_tools"]


def workspace_tools(root: str | os.PathLike[str], *, write: bool = False, shell: bool = False) -> list[ToolDefinition]:
    """``read_file``, ``glob`` and ``grep``; with ``write``, also ``write_file`` and ``edit_file``.

    The file tools never leave ``root``, which must be a folder. ``shell`` adds a tool that starts there but
    is not confined: it can do whatever this process can.
    """
    if not isinstance(write, bool) or not isinstance(shell, bool):
        raise TypeError(f"write and shell are True or False, not {write!r} and {shell!r}")
    folder = Root(root)
    makers = [read_tool, glob_tool, grep_tool]
    if write:
        makers += [write_tool, edit_tool]
    if shell:
        makers.append(shell_tool)
    return [make(folder) for make in makers]
