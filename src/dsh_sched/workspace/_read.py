"""``read_file``."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, TypedDict

from msgspec import Meta

from dsh_sched import (
    Claims,
    ContentBlock,
    FileLocation,
    GenericCallView,
    JsonValue,
    ReadFileLine,
    ReadResultView,
    ToolDefinition,
    ToolResult,
    tool,
)

from ._listing import fitting, listing, measure, rows_of
from ._root import Root
from ._text import count_lines, decode, lines_of, skip_lines

_MAX_TEXT_CHARS = 4_000_000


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


def read_tool(root: Root) -> ToolDefinition:
    @tool(
        claims=lambda args: Claims(reads=[root.resource(args["path"])]),
        render=_render,
        presentation_meta=_meta,
        present_call=lambda args: GenericCallView(
            f"Read {args['path']}", "read", locations=[FileLocation(args["path"], int(args["offset"]))]
        ),
        present_result=_card,
    )
    def read_file(
        path: str, offset: Annotated[int, Meta(ge=1)] = 1, limit: Annotated[int, Meta(ge=1)] | None = None
    ) -> FileText:
        """Read a UTF-8 text file, or some of its lines.

        Args:
            path: The file, relative to the workspace root.
            offset: The first line to read, counted from 1.
            limit: How many lines to read. By default, all the rest.
        """
        name = root.resolve(path)
        whole = decode(name, root.read(name))
        text = whole[skip_lines(whole, offset - 1) :]
        if limit is not None:
            text = text[: skip_lines(text, limit)]
        if truncated := len(text) > _MAX_TEXT_CHARS:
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

    return read_file


def _rows(value: FileText) -> list[str]:
    return fitting(f"{number}\t{line}" for number, line in enumerate(lines_of(value["text"]), value["offset"]))


def _render(args: Mapping[str, Any], value: FileText) -> list[ContentBlock]:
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
    if (rows := rows_of(result)) is None:
        return None
    path, offset = args["path"], int(args["offset"])
    lines = [ReadFileLine(number, row.partition("\t")[2]) for number, row in enumerate(rows, offset)]
    return ReadResultView(path, offset, lines, result.meta["totalLines"], lang=PurePath(path).suffix[1:] or None)
