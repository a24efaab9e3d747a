"""``glob`` and ``grep``."""

import contextlib
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, TypedDict

from msgspec import Meta

from dsh_sched import (
    Claims,
    ContentBlock,
    GenericCallView,
    JsonValue,
    SearchFileMatches,
    SearchLineMatch,
    SearchMatchesResultView,
    SearchPathsResultView,
    ToolDefinition,
    ToolError,
    ToolResult,
    ToolRunContext,
    tool,
)

from .._screening import screened
from ._details import FileDetails, details_of
from ._files import ABSENT, WorkspaceError
from ._glob import MAX_PATTERN_CHARS, Glob, split_folder
from ._listing import fitting, listing, measure, rows_of
from ._regex import LineMatcher
from ._root import Root
from ._seen import Seen
from ._text import lines_of
from ._walk import MAX_SKIPPED, SkippedPath, Walk, unimportance

_MAX_PATHS = 20_000
_MAX_MATCHES = 5_000
_MAX_LINE_CHARS = 500
# How gzip, bzip2, Zstandard and UTF-16 begin. A short file of one of these may have no NUL to give it away.
_NOT_PLAIN = re.compile(rb"\x1f\x8b|BZh[1-9]1AY&SY|\x28\xb5\x2f\xfd|\xff\xfe|\xfe\xff")
_MATCH_ROW = re.compile(r"(.*?):(\d+):(.*)")

_Pattern = Annotated[str, Meta(min_length=1, max_length=MAX_PATTERN_CHARS)]
_Truncated = Annotated[bool, Meta(description="Whether the search stopped early, at its limit of results or of time.")]
_Skipped = Annotated[list[SkippedPath], Meta(description=f"Up to {MAX_SKIPPED} places that could not be searched.")]


class FoundPaths(TypedDict):
    paths: Annotated[list[str], Meta(description="Relative to the workspace root.")]
    truncated: _Truncated
    skipped: _Skipped


class FoundDetails(FoundPaths):
    details: Annotated[dict[str, FileDetails], Meta(description="By path, if they were asked for.")]


class LineMatch(TypedDict):
    path: str
    line: int
    text: Annotated[str, Meta(description=f"The line, or the {_MAX_LINE_CHARS} characters of it round the match.")]


class FoundLines(TypedDict):
    matches: list[LineMatch]
    truncated: _Truncated
    skipped: _Skipped


def glob_tool(workspace: Root, *, files: bool) -> ToolDefinition:
    def folder_of(pattern: str, path: str) -> str:
        return os.path.join(path, split_folder(pattern)[0])

    def is_listed(root: Root, name: str, kind: int) -> bool:
        if kind != stat.S_IFLNK:
            return kind == stat.S_IFREG
        try:
            return not os.path.isdir(os.path.join(root.path, root.admit(name)))
        except ToolError:
            return False

    def glob(context: ToolRunContext, pattern: _Pattern, path: str = ".") -> FoundPaths:
        """List the files that match a pattern, in order of name.

        Wildcards do not enter .git, .venv, node_modules or caches; name such a folder to look inside it.

        Args:
            pattern: Such as `*.md` for one folder, `**/*` for all below it, or `src/**/*.{c,h}`.
            path: The folder to start from, relative to the workspace root.
        """
        return find(context, Walk(workspace.for_call(context), context.signal), pattern, path, is_listed)

    def glob_with_details(
        context: ToolRunContext, pattern: _Pattern, path: str = ".", details: bool = False, peek: bool = False
    ) -> FoundDetails:
        """List the files that match a pattern, in order of name.

        Wildcards do not enter .git, .venv, node_modules or caches; name such a folder to look inside it.

        Args:
            pattern: Such as `*.md` for one folder, `**/*` for all below it, or `src/**/*.{c,h}`.
            path: The folder to start from, relative to the workspace root.
            details: List folders too, and give sizes and times. The pattern `.` then stands for path itself.
            peek: The listing is only for a copy or a move, and does not count as seeing what is there.
        """
        root = workspace.for_call(context)
        described: dict[str, FileDetails] = {}

        def describe(root: Root, name: str, kind: int = 0) -> bool:
            with contextlib.suppress(WorkspaceError):  # It has gone, is hidden, or leads nowhere or outside.
                status = root.status(name)
                is_link = stat.S_ISLNK(status.st_mode)
                status = root.status(root.resolve(name)) if is_link else status
                if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
                    described[name] = details_of(status, is_link=is_link)
            return name in described

        if not details:
            found = glob(context, pattern, path)
        elif pattern == ".":
            name = root.resolve_folders(path)
            if not describe(root, name) and not root.is_hidden(name):
                Seen(root, context).note_read(name, ABSENT, peek=peek)
            found = FoundPaths(paths=list(described), truncated=False, skipped=[])
        else:
            found = find(
                None if peek else context, Walk(root, context.signal, with_folders=True), pattern, path, describe
            )
        return FoundDetails(**found, details=described)

    def find(
        seer: ToolRunContext | None, walk: Walk, pattern: str, path: str, is_wanted: Callable[[Root, str, int], bool]
    ) -> FoundPaths:
        root = walk.root
        start = root.admit(path)
        folder, wanted = root.admit(folder_of(pattern, path)), Glob.parse(split_folder(pattern)[1])
        names = (name for name, kind in walk.files(folder, wanted) if is_wanted(root, name, kind))
        try:
            paths = list(itertools.islice(names, _MAX_PATHS + 1))
        except WorkspaceError as error:
            # A folder in the pattern may be missing, which is no match. The one in path may not.
            if error.code not in ("NOT_FOUND", "NOT_A_FOLDER") or not os.path.isdir(os.path.join(root.path, start)):
                raise root.explained(error, start) from None
            paths = []
        if seer is not None:
            for listed, leaves in walk.listings.items():
                Seen(root, seer).note_listing(listed, leaves)
        truncated = walk.stopped or len(paths) > _MAX_PATHS
        return FoundPaths(paths=paths[:_MAX_PATHS], truncated=truncated, skipped=walk.skipped)

    return tool(
        glob_with_details if files else glob,
        name="glob",
        claims=lambda args: Claims(
            reads=[workspace.resource(folder_of(args["pattern"], args["path"]))], shared="runtime"
        ),
        read_only=True,
        **_presented("paths", _printable),
        present_call=lambda args: _call_card("Find", args),
        present_result=_paths_card,
    )


def grep_tool(workspace: Root) -> ToolDefinition:
    def read(root: Root, name: str) -> bytes:
        data = root.read(name)
        if _NOT_PLAIN.match(data):
            raise WorkspaceError(f"{name!r} is compressed or UTF-16, not UTF-8 text", code="NOT_TEXT")
        try:
            return screened(data)
        except ToolError as error:  # So that a search of a folder skips the file.
            raise WorkspaceError(str(error), code=error.code) from None

    def contents(walk: Walk, start: str, wanted: Glob) -> Iterator[tuple[str, bytes]]:
        root = walk.root
        try:
            is_folder = root.is_folder(start)
        except WorkspaceError as error:
            raise root.explained(error, start) from None
        if not is_folder:
            yield start, read(root, start)
            return
        for name, kind in walk.files(start, wanted):
            if kind == stat.S_IFLNK:
                walk.skip(name, "SYMLINK")
                continue
            try:
                yield name, read(root, name)
            except WorkspaceError as error:
                walk.skip(name, error.code)

    @tool(
        claims=lambda args: Claims(reads=[workspace.resource(args["path"])], shared="runtime"),
        read_only=True,
        **_presented("matches", lambda match: f"{_printable(match['path'])}:{match['line']}:{match['text']}"),
        present_call=lambda args: _call_card("Search for", args),
        present_result=_matches_card,
    )
    def grep(
        context: ToolRunContext,
        pattern: _Pattern,
        path: str = ".",
        glob: Annotated[str, Meta(max_length=MAX_PATTERN_CHARS)] | None = None,
        ignore_case: bool = False,
    ) -> FoundLines:
        """Find the lines of text files that match a regular expression.

        It passes over .git, .venv, node_modules and caches unless path or glob names them. Files that it
        cannot search, such as binary and compressed ones, are listed as skipped.

        Args:
            pattern: A Python regular expression, matched against each line.
            path: The folder or file to search, relative to the workspace root.
            glob: Search only such files: `*.py` at any depth, or `src/**/*.py` from path.
            ignore_case: Let upper and lower case match each other.
        """
        matcher, walk = LineMatcher(pattern, ignore_case), Walk(workspace.for_call(context), context.signal)
        files = contents(walk, walk.root.admit(path), Glob.parse(glob or "*", anywhere=True))
        found = (match for name, data in files for match in _matches(name, data, matcher, walk))
        matches = list(itertools.islice(found, _MAX_MATCHES + 1))
        truncated = walk.stopped or len(matches) > _MAX_MATCHES
        return FoundLines(matches=matches[:_MAX_MATCHES], truncated=truncated, skipped=walk.skipped)

    return grep


def _matches(name: str, data: bytes, matcher: LineMatcher, walk: Walk) -> Iterator[LineMatch]:
    whole = data.decode("utf-8-sig", "replace")
    if not matcher.may_match(whole):
        return
    for number, line in enumerate(lines_of(whole), 1):
        if walk.must_stop():
            return
        if not matcher.can_search(line):
            walk.skip(name, "LINE_TOO_LONG")
        elif (column := matcher.find(line)) >= 0:
            start = max(0, min(column - _MAX_LINE_CHARS // 5, len(line) - _MAX_LINE_CHARS))
            end = start + _MAX_LINE_CHARS
            text = "[…]" * (start > 0) + line[start:end] + "[…]" * (end < len(line))
            yield LineMatch(path=name, line=number, text=text)


def _printable(path: str) -> str:
    """A name with a line break in it must not pass for two results."""
    return path if path.isprintable() else repr(path)


def _presented(key: str, row_of: Callable[[Any], str]) -> dict[str, Any]:
    """``render`` and ``presentation_meta`` for a search whose results are ``value[key]``."""

    def render(args: Mapping[str, Any], value: Mapping[str, Any]) -> list[ContentBlock]:
        rows, found, skipped = fitting(map(row_of, value[key])), len(value[key]), value["skipped"]
        notes = [] if rows else ["No matches."]
        if len(rows) < found:
            notes.append(f"Truncated: showing {len(rows):,} of {found:,} {key}. Narrow the search to see the rest.")
        if value["truncated"]:
            notes.append(f"Truncated: the search reached its limit of {key} or of time, so there may be more.")
        if skipped:
            shown = sorted(skipped, key=unimportance)[:5]
            named = ", ".join(f"{place['path'][-100:]!r} ({place['reason']})" for place in shown)
            notes.append(f"Not searched: {named}{' and more' * (len(skipped) > 5)}.")
        return listing(rows, notes)

    def meta(args: Mapping[str, Any], value: Mapping[str, Any]) -> JsonValue:
        rows, found = fitting(map(row_of, value[key])), len(value[key])
        return {"total": found, "truncated": value["truncated"] or len(rows) < found, **measure(rows)}

    return {"render": render, "presentation_meta": meta}


def _call_card(verb: str, args: Mapping[str, Any]) -> GenericCallView:
    return GenericCallView(f"{verb} {args['pattern']}" + f" in {args['path']}" * (args["path"] != "."), "search")


def _paths_card(args: Mapping[str, Any], result: ToolResult) -> SearchPathsResultView | None:
    rows = rows_of(result)
    return None if rows is None else SearchPathsResultView(rows, result.meta["truncated"], result.meta["total"])


def _matches_card(args: Mapping[str, Any], result: ToolResult) -> SearchMatchesResultView | None:
    if (rows := rows_of(result)) is None:
        return None
    files = [
        SearchFileMatches(path, [SearchLineMatch(int(row[2]), row[3]) for row in group])
        for path, group in itertools.groupby(filter(None, map(_MATCH_ROW.match, rows)), lambda row: row[1])
    ]
    return SearchMatchesResultView(files, result.meta["truncated"], result.meta["total"])
