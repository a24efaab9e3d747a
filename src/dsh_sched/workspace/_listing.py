"""What the model sees of a long value, and how a card reads that back.

Cards are made from content, and meta holds only counts. So a policy that redacts or cuts content leaves no
copy of the text in the log.
"""

from collections.abc import Iterable

from dsh_sched import ContentBlock, TextBlock, ToolResult

# Under the default limit of `spill`, so that a page of a file is not paged again.
MAX_SHOWN_CHARS = 48_000


def fitting(rows: Iterable[str]) -> list[str]:
    """The leading rows that fit. Only a first row that is too long by itself is cut."""
    shown: list[str] = []
    room = MAX_SHOWN_CHARS
    for row in rows:
        room -= len(row) + 1
        if room < -1:
            return shown or [f"{row[:MAX_SHOWN_CHARS]} [truncated: this line is too long to show]"]
        shown.append(row)
    return shown


def listing(rows: list[str], notes: list[str]) -> list[ContentBlock]:
    """A block for the rows and one for the notes, where there are any."""
    return [TextBlock("\n".join(part)) for part in (rows, [f"[{note}]" for note in notes]) if part]


def measure(rows: list[str]) -> dict[str, int]:
    """The part of meta by which `rows_of` knows the rows again."""
    return {"rows": len(rows), "chars": sum(map(len, rows))}


def rows_of(result: ToolResult) -> list[str] | None:
    """The rows of a listing, or ``None`` if the call failed or a policy has reshaped its content."""
    if result.is_error:
        return None
    rows = ToolResult(result.content[:1]).text.split("\n") if result.meta["rows"] else []
    return rows if measure(rows).items() <= result.meta.items() else None
