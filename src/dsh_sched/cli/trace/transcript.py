"""Logged calls as cards for a terminal."""

import datetime
from collections.abc import Iterable, Iterator, Mapping

from rich.text import Text

from dsh_sched import (
    DiffResultView,
    GenericCallView,
    GenericResultView,
    ToolCallView,
    ToolDefinition,
    call_view,
    result_view,
)

from ..cards import call_card, call_title, result_card
from ..escaping import one_line
from .calls import LoggedCall, walk


def transcript(
    calls: Iterable[LoggedCall], tools: Mapping[str, ToolDefinition], max_lines: int | None
) -> Iterator[Text]:
    """A card for each call and sub-call, and a heading wherever the batch changes."""
    batch = None
    for root in calls:
        if root.batch is not batch:
            gap, batch = "" if batch is None else "\n", root.batch
            when = datetime.datetime.fromtimestamp(root.start)
            agent = "" if batch.agent is None else f", agent {one_line(batch.agent)}"
            yield Text(f"{gap}Batch at {when:%Y-%m-%d %H:%M:%S}{agent}", "bold")
        # A call's result comes after its sub-calls, as it did when they ran.
        endings: list[list[Text]] = []
        for call, depth in walk([root]):
            while len(endings) > depth:
                yield from endings.pop()
            opening, ending = _card(call, tools.get(call.name), max_lines)
            yield from _indented(opening, depth)
            endings.append(_indented(ending, depth + 1))
        while endings:
            yield from endings.pop()


def _card(call: LoggedCall, tool: ToolDefinition | None, max_lines: int | None) -> tuple[Text, Text]:
    """What goes before the call's sub-calls, and what goes after them."""
    view, result = _call_view(call, tool), call.result
    title = Text() if view.title == call.name else call_title(view)
    asked, answer = call_card(view, max_lines=max_lines), Text()
    if isinstance(view, GenericCallView):
        asked.stylize("dim")
    if result is not None:
        outcome = result_view(tool, call.arguments, result)
        answer = result_card(outcome, result.content, max_lines=max_lines)
        if outcome.title:
            title = Text(one_line(str(outcome.title)))
        if isinstance(outcome, DiffResultView):
            asked = Text()
        elif result.is_error and isinstance(outcome, GenericResultView):
            answer.stylize("red")
    return Text("\n").join([_heading(call, title), *_indented(asked, 1)]), answer


def _call_view(call: LoggedCall, tool: ToolDefinition | None) -> ToolCallView:
    # The definition of run_code exists only in a runtime that has started a sandbox.
    match call.name, call.arguments:
        case "run_code", {"description": str(description), "code": str(code)}:
            return GenericCallView(description, "execute", code)
    return call_view(tool, call.name, call.arguments)


def _heading(call: LoggedCall, title: Text) -> Text:
    mark, style = ("?", "yellow") if call.result is None else ("✗", "red") if call.result.is_error else ("✓", "green")
    parts = [Text(one_line(call.call_id, 60), "dim"), Text(one_line(call.name, 60), "bold"), title]
    if call.result is None or call.code:
        parts.append(Text(one_line(call.status, 40), style))
    if call.approval:
        parts.append(Text(f"approval: {one_line(call.approval, 40)}", "yellow"))
    for kind, start, end in call.phases:
        if kind == "running":
            seconds = end - start
            parts.append(Text(f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s", "dim"))
    return Text.assemble((mark, style), " ", Text("  ").join(filter(None, parts)))


def _indented(card: Text, depth: int) -> list[Text]:
    return [Text.assemble("    " * depth, line) for line in card.split(allow_blank=True)] if card else []
