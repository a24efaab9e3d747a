"""Files for a process that can open none.

``open`` and the functions of ``os`` are replaced by ones that know three places:

- ``/workspace``, the working directory, where each access is a tool call;
- ``/tmp``, in the program's memory;
- the files of Python and of the preloaded packages, which the host serves read-only from an index.

All this is convenience, and a program may undo it. The kernel still refuses every real path, the host serves
nothing but members of the index, and tool calls pass policy.
"""

import contextlib
import gc
import io
import sys
from collections.abc import Callable, Iterable
from typing import Any

from ..imports import after_import
from . import copying, databases, system
from .drafts import Draft
from .place import SCRATCH, WORKSPACE, is_within
from .tree import TREE

BEFORE_STORING: list[Callable[[], None]] = []  # Each brings what it holds of open files into them.
# Why the file layer has refused compiled code, which learns only a number. A failed program's report has these.
REFUSALS: dict[str, None] = {}


def install() -> None:
    """First of all, in the template. Real files are still used until `activate`."""
    system.replace_functions()


def prepare(installed_folders: Iterable[str]) -> None:
    """In the template, once the packages are loaded."""
    TREE.installed_folders = [
        folder for folder in installed_folders if is_within(folder, SCRATCH) or is_within(folder, WORKSPACE)
    ]
    after_import("shutil", copying.adapt)
    after_import("tarfile", copying.adapt_tarfile)
    after_import("sqlite3", databases.adapt)
    after_import("sqlite3.dbapi2", databases.adapt)
    after_import("tempfile", lambda tempfile: setattr(tempfile, "tempdir", SCRATCH))
    after_import("linecache", _keep_to_absolute_paths)


def activate() -> None:
    """In a child, once it has a host to ask. Until then an import, such as a rehearsal's, reads the real files."""
    system.redirect_imports()
    TREE.is_active = True


def attach(
    request: Callable[..., tuple[bool, Any]],
    call: Callable[[str, dict[str, Any]], tuple[bool, Any]],
    activity: Callable[[], int],
    is_first_version: Callable[[], bool],
    is_own: Callable[[str], bool],
    tell: Callable[[str], None],
) -> None:
    """``activity`` gives a number that changes whenever the program has called a tool or waited.

    ``is_own`` says whether the code of a file is the program's, and ``tell`` prints a note for the model.
    """
    TREE.installed.request = TREE.workspace.request = request
    TREE.workspace.call = call
    TREE.workspace.activity = activity
    TREE.workspace.is_first_version = is_first_version
    TREE.workspace.library_calls.is_own = is_own
    TREE.workspace.tell = tell


def has_workspace() -> bool:
    return TREE.workspace.access != "none"


def settle() -> None:
    """Before a tool call, which may read what the program has closed, flushed or committed."""
    if not (TREE.workspace.drafts or databases.DATABASES):
        return
    for bring in BEFORE_STORING:
        bring()
    may_be_failing = sys.exception() is not None  # As in a call from ``finally``.
    heeds_flush = not TREE.workspace.is_first_version()
    for draft in list(TREE.workspace.drafts):
        is_due = draft.is_flushed and heeds_flush if draft.is_open else not (draft.is_interrupted and may_be_failing)
        if not is_due:
            continue
        with contextlib.suppress(OSError):  # `finish` reports it.
            draft.sync()
    for database in list(databases.DATABASES.values()):
        with contextlib.suppress(Exception):
            database.store()


def uncommitted_databases() -> list[str]:
    """The paths of those whose transactions `finish` will roll back."""
    return [path for path, database in databases.DATABASES.items() if database.is_in_transaction]


def finish(*, failed: bool, in_session: bool) -> str:
    """A program has ended. Stores what it left open, unless it ``failed``, and says which writes were lost.

    In a session, files stay open for the next program, and the model is told of each that is not yet stored.
    """
    workspace = TREE.workspace
    notes = list(REFUSALS)[-3:] if failed else []
    REFUSALS.clear()
    if not (workspace.drafts or workspace.failed_stores or databases.DATABASES):
        workspace.reset()
        return "\n".join(notes)
    import traceback  # Not at the top, as it would bring in modules that keep the real ``open``.

    for bring in BEFORE_STORING:
        bring()
    if not in_session and not failed and any(map(_is_unfinished, workspace.drafts)):
        _finalize_variables()
    kept = _keep_open(failed=failed) if in_session and not workspace.is_first_version() else []
    drafts = [draft for draft in workspace.drafts if draft not in kept]
    if failed:
        workspace.drafts.clear()
    for draft in drafts:
        if not failed and _is_unfinished(draft):
            workspace.drafts.remove(draft)
            notes.append(f"{draft.path} was not written, as a package still has it open; close it, or use `with`.")
        _close_with_users(draft.outermost())
        draft.is_open = False
        with contextlib.suppress(OSError):
            draft.sync()
        if failed and draft.is_changed:
            notes.append(f"{draft.path} was not written, as the program failed before it had finished the file.")
    for database in list(databases.DATABASES.values()):
        with contextlib.suppress(Exception):
            database.finish()
    is_own = workspace.library_calls.is_own
    for error in workspace.failed_stores:
        # One that a finalizer or this function swallowed has passed through none of the program's frames.
        if not any(is_own(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__)):
            notes.append(f"A file was not written: {type(error).__name__}: {error}")
    workspace.reset()
    workspace.drafts += kept
    return "\n".join(notes[:20])


def _is_unfinished(draft: Draft) -> bool:
    return draft.is_foreign and draft.is_open and draft.is_changed and not draft.appends


def _finalize_variables() -> None:
    """As CPython does when it exits. A writer such as ``h5py.File`` then writes its last bytes, and closes its file."""
    names = vars(sys.modules["__main__"])
    for name in [name for name in reversed(names) if not name.startswith("__")]:
        names.pop(name, None)
    gc.collect()


def _keep_open(*, failed: bool) -> list[Draft]:
    """The drafts that outlast a session's program.

    Text is of use as far as it goes, so it is stored now. An unfinished workbook or archive is not, and must not take
    the old one's place. Parts that were sent ahead do not outlast their program, so such a draft is closed with it.
    """
    if any(draft.is_open for draft in TREE.workspace.drafts):
        gc.collect()  # So that it does not matter whether the collector had closed a file that was dropped.
    kept = []
    for draft in list(TREE.workspace.drafts):
        if not draft.is_open or (failed and not draft.is_inherited):
            continue
        with contextlib.suppress(OSError, ValueError):  # `finish` reports the first.
            if not failed and (draft.is_flushed or draft.is_text or draft.appends):
                getattr(draft.outermost(), "flush", int)()
                if draft.size:
                    draft.sync()
        if not draft.staged:
            draft.is_inherited = True
            kept.append(draft)
            if draft.is_changed:
                TREE.workspace.tell(f"[{draft.path} is still open, and will be written when it is closed.]\n")
    return kept


def _close_with_users(file: Any, below: tuple[object, ...] = ()) -> None:
    """An archive or a compressed stream on top of a file has its last bytes to write, so it is closed first."""
    if file is None:
        return
    kinds = (io.IOBase, getattr(sys.modules.get("zipfile"), "ZipFile", io.IOBase))
    holders = gc.get_referrers(file)
    attributes = [holder for holder in holders if type(holder) is dict]
    for user in [*holders, *gc.get_referrers(*attributes)]:
        if isinstance(user, kinds) and user not in (file, *below):
            _close_with_users(user, (file, *below))
    with contextlib.suppress(OSError, ValueError):
        file.close()


def _keep_to_absolute_paths(linecache: Any) -> None:
    """Compiled extensions name their sources by relative paths, and a traceback must not make tool calls."""
    update = linecache.updatecache
    linecache.updatecache = lambda name, *more: update(name, *more) if name.startswith(("/", "<")) else []
