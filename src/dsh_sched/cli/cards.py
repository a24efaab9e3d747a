"""Call and result views as rich `Text`. Nothing in a view is read as markup or as an escape sequence."""

import difflib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from dsh_sched import (
    ContentBlock,
    DiffCallView,
    DiffResultView,
    FileDiff,
    GenericCallView,
    GenericResultView,
    ReadResultView,
    SearchMatchesResultView,
    SearchPathsResultView,
    TerminalCallView,
    TerminalResultView,
    TextBlock,
    ToolCallView,
    ToolResultView,
    WebFetchResultView,
    WebSearchResultView,
)

from .escaping import escape, one_line

_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_MAX_DIFFED_LINES = 5_000  # difflib can take quadratic time or worse.
_MAX_LINE_CHARS = 1_000  # In a card that is cut.
_MALFORMED = (AttributeError, TypeError, ValueError)  # Nothing checks the fields that a presenter puts in a view.


def call_title(view: ToolCallView) -> Text:
    """One short line that says what a call does."""
    return Text(one_line(f"$ {view.title}" if isinstance(view, TerminalCallView) else str(view.title)))


def call_card(view: ToolCallView, *, max_lines: int | None = None) -> Text:
    """What a pending call shows below its title. It may be empty."""
    try:
        return _card(_call_lines(view), max_lines)
    except _MALFORMED:
        return Text()


def result_card(view: ToolResultView, content: Sequence[ContentBlock] = (), *, max_lines: int | None = None) -> Text:
    """What a finished call shows. ``content`` is the result's own, for the cards that leave the body to it."""
    try:
        return _card(_result_lines(view, content), max_lines)
    except _MALFORMED:
        return _card(_lines(content_text(content)), max_lines)


def content_text(content: Iterable[ContentBlock]) -> str:
    """The blocks' text, not yet escaped, with a note in place of each image."""
    return "\n".join(
        block.text if isinstance(block, TextBlock) else f"[{block.media_type}, {len(block.data) * 3 // 4:,} bytes]"
        for block in content
    )


def _card(lines: Iterator[Text], max_lines: int | None) -> Text:
    shown = list(itertools.islice(lines, max_lines))
    if max_lines is not None:
        shown = [line[:_MAX_LINE_CHARS].append("…") if len(line) > _MAX_LINE_CHARS else line for line in shown]
    if hidden := sum(1 for _ in lines):
        shown.append(Text(f"… {hidden:,} more {'line' if hidden == 1 else 'lines'}", "dim"))
    return Text("\n").join(shown)


def _lines(text: str | None, style: str = "") -> Iterator[Text]:
    if text:
        for line in escape(text).removesuffix("\n").split("\n"):
            yield Text(line, style)


def _call_lines(view: ToolCallView) -> Iterator[Text]:
    match view:
        case GenericCallView(raw_input=raw):
            if raw not in (None, {}):
                yield from _lines(raw if isinstance(raw, str) else json.dumps(raw, ensure_ascii=False, default=repr))
            yield from _lines(content_text(view.content or ()))
            for place in view.locations or ():
                if place.path not in view.title:
                    yield from _lines(place.path if place.line is None else f"{place.path}:{place.line}", "dim")
        case TerminalCallView():
            yield from _lines(view.description, "dim")
            yield from _lines(view.cwd and f"in {view.cwd}", "dim")
        case DiffCallView():
            yield from _diff_lines(view.diffs)


def _result_lines(view: ToolResultView, content: Sequence[ContentBlock]) -> Iterator[Text]:
    match view:
        case GenericResultView():
            yield from _lines(content_text(content if view.content is None else view.content))
        case TerminalResultView():
            yield from _lines(content_text(content) if view.output is None else view.output)
            if view.signal is not None:
                yield from _lines(f"killed by {view.signal}", "red")
            elif view.exit_code is not None:
                yield from _lines(f"exit {view.exit_code}", "red" if view.exit_code else "dim")
        case DiffResultView():
            yield from _diff_lines(view.diffs)
        case SearchMatchesResultView():
            for file in view.files:
                yield from _lines(file.path, "magenta")
                yield from _numbered([(match.line_number, match.line) for match in file.matches])
            yield _count(sum(len(file.matches) for file in view.files), view.total, view.truncated, "matches")
        case SearchPathsResultView():
            for path in view.paths:
                yield from _lines(path, "magenta")
            yield _count(len(view.paths), view.total, view.truncated, "paths")
        case ReadResultView():
            yield from _numbered([(line.number, line.text) for line in view.lines])
            if len(view.lines) < view.total_lines or not view.lines:
                yield _count(len(view.lines), view.total_lines, True, "lines")
        case WebSearchResultView():
            yield from _lines(view.answer)
            for source in view.sources:
                yield from _lines(" · ".join(filter(None, (source.title, source.published_at))), "bold")
                yield from _lines(source.url, "blue")
                yield from _lines(source.snippet, "dim")
            yield from _lines("more sources were left out" * view.truncated, "dim")
        case WebFetchResultView():
            yield from _lines(f"{view.status_code} {view.url}", "red" if view.status_code >= 400 else "blue")
            yield from _lines(content_text(content))
            yield from _lines("the page was cut short" * view.truncated, "dim")


def _count(shown: int, total: int, truncated: bool, noun: str) -> Text:
    return Text(f"{noun}: {shown:,} of {total:,}" if truncated else f"{noun}: {total:,}", "dim")


def _numbered(lines: Sequence[tuple[int, str]]) -> Iterator[Text]:
    width = max((len(str(number)) for number, _ in lines), default=0)
    for number, line in lines:
        yield Text.assemble((f"{number:>{width}d}  ", "dim"), escape(line.rstrip("\r\n")))


def _diff_lines(diffs: Iterable[FileDiff]) -> Iterator[Text]:
    for diff in diffs:
        yield from _lines(diff.path + " (whole file)" * (diff.old_text is None), "magenta")
        old, new = ([line.plain for line in _lines(text)] for text in (diff.old_text, diff.new_text))
        changes: Iterable[str]
        if min(len(old), len(new)) > _MAX_DIFFED_LINES:
            changes = [*(f"-{line}" for line in old), *(f"+{line}" for line in new)]
        else:
            changes = itertools.islice(difflib.unified_diff(old, new, lineterm=""), 2, None)
        for line in changes:
            yield Text(line, _DIFF_STYLES.get(line[0], ""))
