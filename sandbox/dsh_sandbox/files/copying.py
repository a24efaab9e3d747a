"""``shutil``'s copies and moves, with one write for a file. Its own would have an approver asked again and again."""

import functools
import os
import posixpath
from collections.abc import Callable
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

    copy_entries = vars(shutil)["_copytree"]

    def copy_folder(*, entries: list[Any], src: Any, dst: Any, ignore: Any, **options: Any) -> Any:
        """A hidden file is in no listing. It is reported as ``copytree`` reports any file that it could not copy."""
        hidden = TREE.workspace.hidden_in(TREE.absolute(src), {entry.name for entry in entries})
        ignored = ignore(os.fspath(src), hidden) if ignore and hidden else ()
        errors = [
            (posixpath.join(src, name), posixpath.join(dst, name), "It is hidden, and was left out")
            for name in hidden
            if name not in ignored
        ]
        try:
            copy_entries(entries=entries, src=src, dst=dst, ignore=ignore, **options)
        except shutil.Error as error:
            errors += error.args[0]
        if errors:
            raise shutil.Error(errors)
        return dst

    defaults = shutil.copytree.__defaults__
    shutil.copytree.__defaults__ = tuple(copy2 if default is shutil.copy2 else default for default in defaults)
    vars(shutil).update(copyfile=copyfile, copy=copy, copy2=copy2, copystat=copystat, move=move, _copytree=copy_folder)
    shutil.make_archive = _archiving(shutil.make_archive)


def adapt_tarfile(tarfile: Any) -> None:
    tarfile.TarFile.add = _archiving(tarfile.TarFile.add)
    # A stream, such as ``make_archive`` writes, would use ``os.read`` and ``os.write``, which here are the link's.
    tarfile._LowLevelFile = lambda name, mode: open(name, f"{mode}b")  # noqa: SIM115


def _archiving(function: Callable[..., Any]) -> Callable[..., Any]:
    """An archive would pass for the whole of a folder, so the model is told what the listings leave out."""

    @functools.wraps(function)
    def archive(*args: Any, **options: Any) -> Any:
        before, TREE.workspace.is_archiving = TREE.workspace.is_archiving, True
        try:
            return function(*args, **options)
        finally:
            TREE.workspace.is_archiving = before

    return archive


def _inside(target: Any, source: Any) -> Any:
    """A target that is a folder stands for the source's name in it."""
    with TREE.workspace.peeking():
        if not posixpath.isdir(target):
            return target
    return posixpath.join(target, posixpath.basename(os.fsdecode(source).rstrip("/")))
