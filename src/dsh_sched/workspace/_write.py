"""``write_file`` and ``edit_file``."""

import base64
import codecs
import contextlib
import io
import os
import stat
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypedDict, cast

from msgspec import Meta

from dsh_sched import (
    Claims,
    DiffCallView,
    DiffResultView,
    FileDiff,
    FileLocation,
    GenericCallView,
    JsonValue,
    ToolArgsError,
    ToolDefinition,
    ToolRunContext,
    tool,
)

from .._screening import screened
from ._changes import Change, FileWritten, move_here, until_undisturbed
from ._files import ABSENT, WorkspaceError, check_size, checked_text
from ._nearest import describe_nearest
from ._root import Root
from ._seen import Seen
from ._text import checked_codec, decode
from ._uploads import draft_of, stage


class FileEdited(TypedDict):
    path: str
    replacements: int


_Action = Literal["write", "append", "stage", "make_folder", "remove", "remove_folder", "set_details"]
# What a card calls each action beforehand, and afterwards.
_VERBS = {
    "append": ("Append to", "Appended to"),
    "stage": ("Write a part of", "Wrote a part of"),
    "make_folder": ("Make the folder", "Made the folder"),
    "remove": ("Remove", "Removed"),
    "remove_folder": ("Remove the folder", "Removed the folder"),
    "set_details": ("Set the mode or time of", "Set the mode or time of"),
}
_WITH_CONTENT = ("write", "append", "stage")
_REMOVALS = ("remove", "remove_folder")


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
        upload: Annotated[str, Meta(pattern="^[0-9a-f]{16}$")] | None = None,
        offset: Annotated[int, Meta(ge=0)] = 0,
        source: str | None = None,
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
            upload: What `stage` gave for the earlier parts of a large file, which a write or append then completes.
            offset: Where this part goes among them.
            source: The file that is being moved here. `content` is its own, or none if it is over 8 MiB.
        """
        if source is not None and (action != "write" or upload is not None):
            raise ToolArgsError("invalid arguments: source goes only with a plain write")
        if (content is not None) != (action in _WITH_CONTENT) and source is None:
            raise ToolArgsError(f"invalid arguments: {action} {'needs' if content is None else 'takes no'} content")
        root = workspace.for_call(context)
        name, seen = root.admit(path, follow=action not in _REMOVALS, changes=True), Seen(root, context)
        if action in _WITH_CONTENT and os.path.basename(path) in ("", ".", ".."):
            raise WorkspaceError(f"{path!r} names a folder; give the path of a file", code="NOT_A_FILE")
        change = Change(root, seen, name, expect, mode, modified)
        if source is not None:
            data = None if content is None else _encode_as(content, encoding or "utf-8")
            # For a large file this is a coroutine, which the runtime then awaits.
            return cast(FileWritten, move_here(change, context, root.admit(source, changes=True), data))
        if content is not None and (action == "stage" or upload is not None):
            data = _encode_as(content, encoding or "utf-8")
            upload = stage(root, context, name, upload, offset, data)
            if action == "stage":
                return FileWritten(path=name, bytes=offset + len(data), created=False, upload=upload)
            with root.lock(name):
                return change.complete(draft_of(name, upload), appends=action == "append")

        def store(content: str) -> FileWritten:
            version = change.checked_version()
            data = _new_content(root, name, content, encoding, appends=action == "append")
            return change.append(io.BytesIO(data), version) if action == "append" else change.write(data, version)

        with root.lock(name):
            if content is not None:
                return until_undisturbed(lambda: store(content)) if action == "append" else store(content)
            is_file = action in ("remove", "set_details") and stat.S_ISREG(root.status(name).st_mode)
            version = change.checked_version() if is_file or expect is not None else None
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
            reads=[workspace.resource(args["source"])] if args.get("source") else [],
            writes=[workspace.resource(args["path"], follow=args.get("action") not in _REMOVALS)],
        ),
        render=_render_written,
        presentation_meta=_meta_of_written,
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
        presentation_meta=lambda args, value: {"files": {"changed": [value["path"]]}},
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
            return until_undisturbed(edit)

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
    """A model cannot see line endings, so ``old`` may stand for lines that end in CRLF, and ``new`` gets the same.

    An edit that differs only in its line endings is meant to change those.
    """
    if _is_crlf(data):
        old, new = _to_crlf(old), new if old != new and _to_crlf(new) == old else _to_crlf(new)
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


def _meta_of_written(args: Mapping[str, Any], value: FileWritten) -> JsonValue:
    stored = "made" if value["created"] else "changed"
    kind = {"write": stored, "append": stored, "remove": "removed"}.get(args.get("action", "write"))
    return {"created": value["created"], **({"files": {kind: [value["path"]]}} if kind else {})}


def _render_written(args: Mapping[str, Any], value: FileWritten) -> str:
    size = "" if args["content"] is None else f" ({value['bytes']:,} bytes)"
    return f"{_verb(value, args)} {value['path']}{size}."


def _has_text(args: Mapping[str, Any]) -> bool:
    return args["content"] is not None and args.get("encoding") != "base64"


def _write_call_card(args: Mapping[str, Any]) -> DiffCallView | GenericCallView:
    verb = _VERBS[args["action"]][0] if args.get("action") in _VERBS else "Write"
    if args.get("source") is not None:
        verb = f"Move {args['source']} to"
    elif args.get("upload") is not None and args["action"] != "stage":
        verb = f"{verb}, after {args['offset']:,} bytes of earlier parts,"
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
