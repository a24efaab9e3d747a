"""``write_file`` and ``edit_file``."""

import base64
import codecs
import contextlib
import hashlib
import os
import stat
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypedDict, TypeVar

from msgspec import Meta

from dsh_sched import (
    Claims,
    DiffCallView,
    DiffResultView,
    FileDiff,
    FileLocation,
    GenericCallView,
    ToolArgsError,
    ToolDefinition,
    ToolRunContext,
    tool,
)

from .._screening import screened
from ._databases import check_not_in_use, needs_sqlite, write_through_sqlite
from ._nearest import describe_nearest
from ._root import ABSENT, ChangedError, Root, WorkspaceError, check_size, checked_text, unless_missing
from ._seen import Seen
from ._text import checked_codec, decode


class FileWritten(TypedDict):
    path: str
    bytes: int
    created: bool


class FileEdited(TypedDict):
    path: str
    replacements: int


_Action = Literal["write", "append", "make_folder", "remove", "remove_folder", "set_details"]
# What a card calls each action beforehand, and afterwards.
_VERBS = {
    "append": ("Append to", "Appended to"),
    "make_folder": ("Make the folder", "Made the folder"),
    "remove": ("Remove", "Removed"),
    "remove_folder": ("Remove the folder", "Removed the folder"),
    "set_details": ("Set the mode or time of", "Set the mode or time of"),
}
_REMOVALS = ("remove", "remove_folder")
_MAX_ATTEMPTS = 50
_T = TypeVar("_T")


def write_tool(workspace: Root, *, files: bool) -> ToolDefinition:
    def write_file(context: ToolRunContext, path: str, content: str) -> FileWritten:
        """Create a text file, and any folders above it, or replace a file's whole content.

        It fails if the file has changed since you last saw it.

        Args:
            path: The file, relative to the workspace root.
            content: All of its text.
        """
        return change_file(context, path, content)

    def change_file(
        context: ToolRunContext,
        path: str,
        content: str | None = None,
        encoding: str | None = None,
        action: _Action = "write",
        expect: Annotated[str, Meta(pattern="^(absent|[0-9a-f]{64})$")] | None = None,
        mode: Annotated[int, Meta(ge=0, le=0o777)] | None = None,
        modified: Annotated[float, Meta(ge=0, le=1e11)] | None = None,
    ) -> FileWritten:
        """Create a file, and any folders above it, or replace a file's whole content; or make another change.

        Replacing or removing a file fails if it has changed since you last saw it.

        Args:
            path: The file or folder, relative to the workspace root.
            content: All of its text, or the text to append.
            encoding: A codec, or `base64` for bytes. With one, line endings are written exactly as given.
            action: What to do. Only an empty folder can be removed.
            expect: Fail unless the file now has this SHA-256, or is `absent`.
            mode: The permission bits to give it.
            modified: The time of change to give it, in seconds since 1970.
        """
        if (content is not None) != (action in ("write", "append")):
            raise ToolArgsError(f"invalid arguments: {action} {'needs' if content is None else 'takes no'} content")
        root = workspace.for_call(context)
        name, seen = root.admit(path, follow=action not in _REMOVALS, changes=True), Seen(root, context)
        if content is not None and os.path.basename(path) in ("", ".", ".."):
            raise WorkspaceError(f"{path!r} names a folder; give the path of a file", code="NOT_A_FILE")

        def store(content: str) -> FileWritten:
            version = _checked_version(root, seen, name, expect)
            data = _new_content(root, name, content, encoding, appends=action == "append")
            if action == "append":
                seen.note_change(name, version, root.append(name, data, version, mode, modified))
                return FileWritten(path=name, bytes=root.status(name).st_size, created=version == ABSENT)
            seen.check(name, version)
            if needs_sqlite(root, name, data):
                seen.note_write(name, write_through_sqlite(root, name, data, version), hashlib.sha256(data).hexdigest())
            else:
                seen.note_write(name, root.write(name, data, version, mode, modified))
            return FileWritten(path=name, bytes=len(data), created=version == ABSENT)

        with root.lock(name):
            if content is not None:
                return _until_undisturbed(lambda: store(content)) if action == "append" else store(content)
            is_file = action in ("remove", "set_details") and stat.S_ISREG(root.status(name).st_mode)
            version = _checked_version(root, seen, name, expect) if is_file or expect is not None else None
            if action == "set_details":
                root.set_details(name, mode, modified)
                if version is not None:
                    seen.note_change(name, version, root.version(name))
            elif action == "make_folder":
                root.make_folder(name)
            elif action == "remove_folder":
                root.remove_folder(name)
            else:
                if version is not None:
                    seen.check(name, version)
                root.remove(name, version)
                seen.note_write(name, ABSENT)
        return FileWritten(path=name, bytes=0, created=action == "make_folder")

    return tool(
        change_file if files else write_file,
        name="write_file",
        claims=lambda args: Claims(
            writes=[workspace.resource(args["path"], follow=args.get("action") not in _REMOVALS)]
        ),
        render=_render_written,
        presentation_meta=lambda args, value: {"created": value["created"]},
        present_call=_write_call_card,
        present_result=lambda args, result: (
            _result_card(_verb(result.meta, args), args) if _has_text(args) and not result.is_error else None
        ),
    )


def _new_content(root: Root, name: str, content: str, encoding: str | None, *, appends: bool) -> bytes:
    if encoding is not None:
        return _encode_as(content, encoding)
    data = _encode(content)
    try:
        before = root.read(name)
    except WorkspaceError:  # No text, so no conventions to keep. Writing reports what matters.
        before = b""
    if _is_crlf(before):
        data = _to_crlf(data)
    if before.startswith(codecs.BOM_UTF8) and not appends:
        data = codecs.BOM_UTF8 + data.removeprefix(codecs.BOM_UTF8)
    return data


def _checked_version(root: Root, seen: Seen, name: str, expected: str | None) -> str:
    """The version of a file that is about to be changed."""
    check_not_in_use(root, name)
    version = root.version(name)
    if expected is None or expected == version or seen.has_written(name, expected, version):
        return version
    if expected == ABSENT:
        raise WorkspaceError(f"{name!r} exists already, and was left as it is", code="EXISTS")
    with unless_missing(), root.open(name) as (file, _):  # The version of a large file is not its digest.
        if hashlib.file_digest(file, "sha256").hexdigest() == expected:
            return version
    message = f"{name!r} is not as it was read, and was left as it is: it has changed since, or policy hid a part"
    raise WorkspaceError(message, code="CHANGED")


def _until_undisturbed(change: Callable[[], _T]) -> _T:
    """An edit or an append suits any version of its file, so it is made again if another process got there first."""
    for _ in range(_MAX_ATTEMPTS - 1):
        with contextlib.suppress(ChangedError):
            return change()
    return change()


def _encode_as(content: str, encoding: str) -> bytes:
    try:
        if encoding == "base64":
            return base64.b64decode("".join(content.split()), validate=True)
        return content.encode(checked_codec(encoding))
    except ValueError as error:
        raise ToolArgsError(f"invalid arguments: content is not {encoding}: {error}") from None


def edit_tool(workspace: Root) -> ToolDefinition:
    @tool(
        claims=lambda args: Claims(writes=[workspace.resource(args["path"])]),
        render=lambda args, value: (
            f"Edited {value['path']} ({value['replacements']:,} replacement{'s' * (value['replacements'] > 1)})."
        ),
        present_call=lambda args: _call_card("Edit", args),
        present_result=lambda args, result: None if result.is_error else _result_card("Edited", args),
    )
    def edit_file(context: ToolRunContext, path: str, old: str, new: str, replace_all: bool = False) -> FileEdited:
        """Replace exact text in a file. Nothing changes unless `old` occurs just once or `replace_all` is set.

        Args:
            path: The file, relative to the workspace root.
            old: The text to replace, with its indentation and without line numbers.
            new: The text to put in its place.
            replace_all: Replace every occurrence.
        """
        if not old:
            raise ToolArgsError("invalid arguments: old must not be empty; write_file makes a whole file")
        root = workspace.for_call(context)
        name = root.admit(path, changes=True)

        def edit() -> FileEdited:
            try:
                before, version = root.read_version(name)
            except WorkspaceError as error:
                raise root.explained(error, name) from None
            decode(name, checked_text(name, before))
            after, count = _replace_in_view(name, before, _encode(old), _encode(new), replace_all)
            Seen(root, context).note_change(name, version, root.write(name, after, version))
            return FileEdited(path=name, replacements=count)

        with root.lock(name):
            return _until_undisturbed(edit)

    return edit_file


def _replace_in_view(name: str, data: bytes, old: bytes, new: bytes, replace_all: bool) -> tuple[bytes, int]:
    """An edit is judged by the file as policy shows it, and may neither touch nor uncover what that hides."""
    shown = screened(data)
    shown_after, count = _replace(name, shown, old, new, replace_all)
    if shown == data:
        return shown_after, count
    with contextlib.suppress(WorkspaceError):
        after, real_count = _replace(name, data, old, new, replace_all)
        if real_count == count and screened(after) == screened(shown_after):
            return after, count
    raise WorkspaceError(f"{name!r} was left as it is: the edit touches text that policy hides", code="WITHHELD")


def _replace(name: str, data: bytes, old: bytes, new: bytes, replace_all: bool) -> tuple[bytes, int]:
    """A model cannot see line endings, so ``old`` may stand for lines that end in CRLF."""
    if _is_crlf(data):
        old, new = _to_crlf(old), _to_crlf(new)
    pairs = [(old, new)] if _to_crlf(old) == old else [(_to_crlf(old), _to_crlf(new)), (old, new)]
    # Text has no NUL or 0xFF, so these can hold the places of the two spellings.
    marks = dict(zip((b"\0", b"\xff"), pairs, strict=False))
    marked = data
    for mark, (spelling, _) in marks.items():
        marked = marked.replace(spelling, mark)
    count = sum(map(marked.count, marks))
    if not count:
        advice = _advice(decode(name, data), old.decode())
        raise WorkspaceError(f"old does not occur in {name!r}; {advice}", code="NO_MATCH")
    overlaps = any(data.find(spelling, data.find(spelling) + 1) >= 0 for spelling, _ in pairs)
    if not replace_all and (count > 1 or overlaps):
        message = f"old occurs {max(count, 2):,} times in {name!r}; add the text around it, or set replace_all"
        raise WorkspaceError(message, code="AMBIGUOUS_MATCH")
    check_size(name, len(marked) + sum(marked.count(mark) * (len(pair[1]) - 1) for mark, pair in marks.items()))
    for mark, (_, replacement) in marks.items():
        marked = marked.replace(mark, replacement)
    return marked, count


def _advice(text: str, old: str) -> str:
    text, old = text.replace("\r\n", "\n"), old.replace("\r\n", "\n")
    if old in text:
        return "it mixes LF and CRLF, so edit one line at a time"
    return describe_nearest(text, old) or "read it, and copy the text exactly"


def _encode(text: str) -> bytes:
    if "\0" in text:
        raise ToolArgsError("invalid arguments: a text file cannot hold a NUL character")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ToolArgsError(f"invalid arguments: {text[error.start]!r} is half of a surrogate pair") from None


def _is_crlf(data: bytes) -> bool:
    return 0 < data.count(b"\r\n") == data.count(b"\n")


def _to_crlf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")


def _verb(written: Mapping[str, Any], args: Mapping[str, Any]) -> str:
    if args.get("action") in _VERBS:
        return _VERBS[args["action"]][1]
    return "Created" if written["created"] else "Replaced"


def _render_written(args: Mapping[str, Any], value: FileWritten) -> str:
    size = "" if args["content"] is None else f" ({value['bytes']:,} bytes)"
    return f"{_verb(value, args)} {value['path']}{size}."


def _has_text(args: Mapping[str, Any]) -> bool:
    return args["content"] is not None and args.get("encoding") != "base64"


def _write_call_card(args: Mapping[str, Any]) -> DiffCallView | GenericCallView:
    verb = _VERBS[args["action"]][0] if args.get("action") in _VERBS else "Write"
    if _has_text(args):
        return _call_card(verb, args)
    kind: Any = "delete" if args["action"] in _REMOVALS else "edit"
    return GenericCallView(f"{verb} {args['path']}", kind, locations=[FileLocation(args["path"])])


def _diffs(args: Mapping[str, Any]) -> list[FileDiff]:
    return [FileDiff(args["path"], args.get("old"), args["new"] if "new" in args else args["content"])]


def _call_card(verb: str, args: Mapping[str, Any]) -> DiffCallView:
    return DiffCallView(f"{verb} {args['path']}", _diffs(args), [FileLocation(args["path"])])


def _result_card(verb: str, args: Mapping[str, Any]) -> DiffResultView:
    return DiffResultView(_diffs(args), f"{verb} {args['path']}")
