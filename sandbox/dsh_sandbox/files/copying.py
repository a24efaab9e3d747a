"""``shutil``'s copies and moves, with one write for a file. Its own would have an approver asked again and again."""

import os
import posixpath
from typing import Any

from .tree import TREE


def adapt(shutil: Any) -> None:
    def copyfile(src: Any, dst: Any, *, follow_symlinks: bool = True, **keep: bool) -> Any:
        if TREE.absolute(src) == TREE.absolute(dst):
            raise shutil.SameFileError(f"{src!r} and {dst!r} are the same file")
        TREE.copy(src, dst, **keep)
        return dst

    def copy(src: Any, dst: Any, *, follow_symlinks: bool = True) -> Any:
        return copyfile(src, _inside(dst, src), keep_mode=True)

    def copy2(src: Any, dst: Any, *, follow_symlinks: bool = True) -> Any:
        return copyfile(src, _inside(dst, src), keep_mode=True, keep_time=True)

    def copystat(src: Any, dst: Any, *, follow_symlinks: bool = True) -> None:
        status = os.stat(src)
        os.chmod(dst, status.st_mode)
        if not posixpath.isdir(dst):  # A folder's time is not worth a call.
            os.utime(dst, (status.st_atime, status.st_mtime))

    def move(src: Any, dst: Any, copy_function: object = None) -> Any:
        target = _inside(dst, src)
        with TREE.workspace.peeking():
            if target is not dst and posixpath.exists(target):
                raise shutil.Error(f"Destination path {target!r} already exists")
        TREE.rename(src, target)
        return target

    defaults = shutil.copytree.__defaults__
    shutil.copytree.__defaults__ = tuple(copy2 if default is shutil.copy2 else default for default in defaults)
    vars(shutil).update(copyfile=copyfile, copy=copy, copy2=copy2, copystat=copystat, move=move)


def _inside(target: Any, source: Any) -> Any:
    """A target that is a folder stands for the source's name in it."""
    with TREE.workspace.peeking():
        if not posixpath.isdir(target):
            return target
    return posixpath.join(target, posixpath.basename(os.fsdecode(source).rstrip("/")))
