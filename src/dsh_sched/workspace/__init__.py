"""Tools that read, search, change and run commands in one folder."""

import os
from collections.abc import Iterable, Mapping

from dsh_sched import ToolDefinition

from ._read import read_tool
from ._root import Root
from ._search import glob_tool, grep_tool
from ._shell import shell_tool
from ._write import edit_tool, write_tool

__all__ = ["workspace_tools"]


def workspace_tools(
    root: str | os.PathLike[str],
    *,
    write: bool = False,
    shell: bool = False,
    files: bool = False,
    env: Mapping[str, str] | None = None,
    hidden: Iterable[str] | None = None,
    read_only: Iterable[str] | None = None,
) -> list[ToolDefinition]:
    """``read_file``, ``glob`` and ``grep``; with ``write``, also ``write_file`` and ``edit_file``.

    The file tools never leave ``root``, which must be a folder. ``shell`` adds a tool that starts there but
    is not confined: it can do whatever this process can. Its commands get a few harmless variables of this
    process, such as ``PATH``, and those in ``env``. With ``files``, a program's ``open``, ``pathlib`` and
    the like work on the root, each access being a call of ``read_file``, ``glob`` or ``write_file``.

    The file tools refuse the runtime's own files and what matches ``hidden``: by default, ``.env`` and other files
    of secrets. They do not change Python, preloaded code or what matches ``read_only``: by default, ``.git`` and
    virtual environments. A list of patterns replaces the default one, for which ``"..."`` stands within it.
    """
    if not isinstance(write, bool) or not isinstance(shell, bool):
        raise TypeError(f"write and shell are True or False, not {write!r} and {shell!r}")
    if not isinstance(files, bool):
        raise TypeError(f"files is True or False, not {files!r}")
    folder = Root(root, is_writable=write, hidden=hidden, read_only=read_only)
    tools = [read_tool(folder, files=files), glob_tool(folder, files=files), grep_tool(folder)]
    if write:
        tools += [write_tool(folder, files=files), edit_tool(folder)]
    if shell:
        tools.append(shell_tool(folder, {} if env is None else env))
    return tools
