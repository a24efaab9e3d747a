"""``read_file``."""

import base64
import contextlib
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Annotated, Any, BinaryIO, NotRequired, TypedDict

from msgspec import Meta

from dsh_sandbox.file_parts import PART_BYTES, start_of_open_part
from dsh_sched import (
    Claims,
    ContentBlock,
    FileLocation,
    GenericCallView,
    JsonValue,
    ReadFileLine,
    ReadResultView,
    ToolArgsError,
    ToolDefinition,
    ToolExecution,
    ToolExecutionResult,
    ToolResult,
    ToolRunContext,
    tool,
)

from .._screening import MARGIN_BYTES, is_screening, screened
from ._databases import check_is_whole
from ._details import FileDetails, details_of
from ._files import ABSENT, MAX_FILE_BYTES, WorkspaceError, checked_text, version_of
from ._host import body_result
from ._listing import fitting, listing, measure, rows_of
from ._root import Root
from ._seen import Seen
from ._text import as_utf8, count_lines, decode, decode_as, lines_of, skip_lines

_MAX_TEXT_CHARS = 4_000_000
_MAX_SHOWN_BASE64 = 4_000


class FileText(TypedDict):
    path: str
    text: Annotated[
        str, Meta(description="The exact text of the lines read, with their endings and without line numbers.")
    ]
    offset: int
    total_lines: int
    next_offset: Annotated[int | None, Meta(description="The line to go on from, or null at the end of the file.")]
    truncated: Annotated[
        bool, Meta(description=f"Whether text was cut at its limit of {_MAX_TEXT_CHARS:,} characters.")
    ]


class FileContent(FileText):
    encoding: Annotated[str, Meta(description="How text was made of the bytes: utf-8, base64, or the codec asked for.")]
    next_part: Annotated[int | None, Meta(description="With encoding='base64', the part to go on with, if any.")]
    details: FileDetails
    span: NotRequired[Annotated[list[int], Meta(description="Of one of several parts, where it starts and ends.")]]


_Line = Annotated[int, Meta(ge=1)]
_Read = tuple[FileContent, str, bool]  # With the file's version, and whether policy has blanked a part.


def read_tool(workspace: Root, *, files: bool) -> ToolDefinition:
    def read_file(context: ToolRunContext, path: str, offset: _Line = 1, limit: _Line | None = None) -> FileText:
        """Read a UTF-8 text file, or some of its lines.

        Args:
            path: The file, relative to the workspace root.
            offset: The first line to read, counted from 1.
            limit: How many lines to read. By default, all the rest.
        """
        root = workspace.for_call(context)
        name, seen = root.admit(path), Seen(root, context)
        with _noting_absence(root, seen, name, peek=False):
            data, version = root.read_version(name)
        shown = screened(checked_text(name, data))
        page = _page(name, decode(name, shown), offset, limit)
        seen.note_read(name, version, is_whole=offset == 1 and page["next_offset"] is None, is_screened=shown != data)
        return page

    def read_any_file(
        context: ToolRunContext,
        path: str,
        offset: _Line = 1,
        limit: _Line | None = None,
        encoding: str | None = None,
        part: Annotated[int, Meta(ge=0, le=2**20)] = 0,
        peek: bool = False,
        skip_large: bool = False,
        is_open: bool = False,
    ) -> FileContent:
        """Read a file, or some of its lines.

        Args:
            path: The file, relative to the workspace root.
            offset: The first line to read, counted from 1.
            limit: How many lines to read. By default, all the rest.
            encoding: The file's codec if that is not UTF-8, such as `latin-1`; or `base64` for its exact bytes.
            part: With `base64`, which 8 MiB of a larger file to read.
            peek: The read is only for a copy, and does not count as seeing the file.
            skip_large: With `base64`, give only the details of a file over 32 MiB, and `truncated`.
            is_open: With `peek`, the part is of an open file, and not for a copy. The first 1 MiB is then a part too.
        """
        if encoding == "base64" and (offset, limit) != (1, None):
            raise ToolArgsError("invalid arguments: base64 has no lines; leave out offset and limit")
        if part and encoding != "base64":
            raise ToolArgsError("invalid arguments: part needs encoding='base64'; text is read by offset and limit")
        root = workspace.for_call(context)
        name, seen = root.admit(path), Seen(root, context)
        with _noting_absence(root, seen, name, peek=peek):
            if peek:
                check_is_whole(root, name)
            if encoding == "base64":
                content, version, is_screened = _read_part(root, name, part, skip_large, is_open and peek)
                if content["encoding"] != "base64" and not (is_open and peek):  # Counting takes longer than reading.
                    content["total_lines"] = count_lines(content["text"])
            else:
                content, version, is_screened = _read_text(root, name, encoding, offset, limit)
        is_unread = skip_large and content["truncated"]
        if peek and not is_open and (is_screened or (is_unread and _has_screened_part(root, name))):
            raise _cannot_copy(name)
        seen.note_read(
            name, version, is_whole=_span(context.arguments, content) == (1, None), peek=peek, is_screened=is_screened
        )
        return content

    def note_what_was_shown(execution: ToolExecution, result: ToolExecutionResult) -> None:
        read = body_result(execution)
        if read is None or read.is_error:
            return
        seen, value = Seen(workspace, execution), read.value
        # A program is given the value, and a model the content, to which a policy may have added.
        is_for_copy = execution.arguments.get("peek") and not execution.arguments.get("is_open")
        if is_for_copy and not result.is_error and result.value["text"] != value["text"]:
            raise _cannot_copy(value["path"])
        if result.is_error or result.value["text"] != value["text"]:
            seen.retract(value["path"], is_withheld=not execution.signal.aborted)
        elif execution.schema is None and ToolResult(read.content[:1]).text not in result.text:
            seen.retract(value["path"], is_withheld=True)
        elif not execution.arguments.get("peek"):
            seen.confirm(value["path"], *_span(execution.arguments, value))

    return tool(
        read_any_file if files else read_file,
        name="read_file",
        claims=lambda args: Claims(reads=[workspace.resource(args["path"])], shared="runtime"),
        finalize_content=note_what_was_shown,
        read_only=True,
        render=_render,
        presentation_meta=_meta,
        present_call=lambda args: GenericCallView(
            f"Read {args['path']}", "read", locations=[FileLocation(args["path"], int(args["offset"]))]
        ),
        present_result=_card,
    )


@contextlib.contextmanager
def _noting_absence(root: Root, seen: Seen, name: str, *, peek: bool) -> Iterator[None]:
    try:
        yield
    except WorkspaceError as error:
        if error.code == "NOT_FOUND":
            seen.note_read(name, ABSENT, peek=peek)
        raise root.explained(error, name) from None


def _cannot_copy(name: str) -> WorkspaceError:
    return WorkspaceError(f"{name!r} cannot be copied or moved, as policy hid a part of it", code="WITHHELD")


def _has_screened_part(root: Root, name: str) -> bool:
    parts = range(root.status(name).st_size // PART_BYTES + 1) if is_screening() else ()
    return any(_read_part(root, name, part, skip_large=False)[2] for part in parts)


def _span(args: Mapping[str, Any], value: Mapping[str, Any]) -> tuple[int, int | None]:
    """Where a read began and where the next would, counted from 1: in lines, or in parts if it was by parts."""
    if args.get("encoding") == "base64":
        return int(args.get("part", 0)) + 1, value["next_part"] and value["next_part"] + 1
    return value["offset"], value["next_offset"]


def _read_text(root: Root, name: str, encoding: str | None, offset: int, limit: int | None) -> _Read:
    data, version = root.read_version(name)
    shown = screened(checked_text(name, data) if encoding is None else data)
    whole = decode(name, shown) if encoding is None else decode_as(name, shown, encoding)
    page, details = _page(name, whole, offset, limit), details_of(root.status(name))
    content = FileContent(**page, encoding=encoding or "utf-8", next_part=None, details=details)  # type: ignore[typeddict-item]
    return content, version, shown != data


def _page(name: str, whole: str, offset: int, limit: int | None) -> FileText:
    text = whole[skip_lines(whole, offset - 1) :]
    if limit is not None:
        text = text[: skip_lines(text, limit)]
    truncated = len(text) > _MAX_TEXT_CHARS
    if truncated:
        text = text[: text.rfind("\n", 0, _MAX_TEXT_CHARS) + 1 or _MAX_TEXT_CHARS]
    total, following = count_lines(whole), offset + count_lines(text)
    return FileText(
        path=name,
        text=text,
        offset=offset,
        total_lines=total,
        next_offset=following if following <= total else None,
        truncated=truncated,
    )


def _read_part(root: Root, name: str, part: int, skip_large: bool, is_open: bool = False) -> _Read:
    """UTF-8 text comes as itself, so that a listener can read it."""
    with root.open(name) as (file, status):
        is_skipped = skip_large and status.st_size > MAX_FILE_BYTES
        places = [start_of_open_part(each) if is_open else each * PART_BYTES for each in (part, part + 1)]
        start, end = (0, 0) if is_skipped else (_start_near(file, place) for place in places)
        file.seek(start)
        data = file.read(max(0, min(end, status.st_size) - start))
        version = version_of(data if len(data) == status.st_size else file, status)
        shown = _screened_part(file, start, data) if is_screening() and not is_skipped else data
    text = as_utf8(shown)
    content = FileContent(
        path=name,
        text=base64.b64encode(shown).decode() if text is None else text,
        offset=1,
        total_lines=0,
        next_offset=None,
        truncated=is_skipped,
        encoding="base64" if text is None else "utf-8",
        next_part=part + 1 if end < status.st_size and not is_skipped else None,
        details=details_of(status),
    )
    if status.st_size > PART_BYTES or is_open:
        content["span"] = [start, start + len(data)]
    return content, version, shown != data


def _screened_part(file: BinaryIO, start: int, data: bytes) -> bytes:
    """The margin before it begins at a multiple of four, which is where a character of UTF-16 or UTF-32 can."""
    first = max(0, start - MARGIN_BYTES) // 4 * 4
    file.seek(first)
    before = file.read(start - first)
    file.seek(start + len(data))
    return screened(before + data + file.read(MARGIN_BYTES))[len(before) : len(before) + len(data)]


def _start_near(file: BinaryIO, place: int) -> int:
    """The start of a line if there is one nearby, and otherwise of a character."""
    if not place:
        return 0
    file.seek(place)
    ahead = file.read(2**16)
    rest_of_character = ahead[:3].lstrip(bytes(range(0x80, 0xC0)))
    return place + (ahead.find(b"\n") + 1 or len(ahead[:3]) - len(rest_of_character))


def _rows(value: FileText) -> list[str]:
    if value.get("encoding") == "base64":
        return []
    return fitting(f"{number}\t{line}" for number, line in enumerate(lines_of(value["text"]), value["offset"]))


def _render(args: Mapping[str, Any], value: FileText) -> list[ContentBlock]:
    if value.get("encoding") == "base64":
        is_short = len(value["text"]) <= _MAX_SHOWN_BASE64
        return listing(
            [value["text"]] * is_short, ["Base64." if is_short else "Too long to show; open it in a program."]
        )
    rows, first, total = _rows(value), value["offset"], value["total_lines"]
    last = first + len(rows) - 1
    if not rows:
        return listing([], [f"The file ends at line {total}." if total else "The file is empty."])
    if last < total:
        lead = "Lines" if len(rows) == args["limit"] else "Truncated: lines"
        return listing(rows, [f"{lead} {first}-{last} of {total}. Go on with offset={last + 1}."])
    return listing(rows, [])


def _meta(args: Mapping[str, Any], value: FileText) -> JsonValue:
    return {"totalLines": value["total_lines"], **measure(_rows(value))}


def _card(args: Mapping[str, Any], result: ToolResult) -> ReadResultView | None:
    rows = rows_of(result)
    if rows is None or (not rows and args.get("encoding") == "base64"):
        return None
    path, offset = args["path"], int(args["offset"])
    lines = [ReadFileLine(number, row.partition("\t")[2]) for number, row in enumerate(rows, offset)]
    return ReadResultView(path, offset, lines, result.meta["totalLines"], lang=PurePath(path).suffix[1:] or None)
