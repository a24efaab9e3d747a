"""Logged calls as cards for a terminal."""

import datetime
import sys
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
from .words import duration, story_with_author

_OPEN_STATES = {
    "not started": "not started",
    "in approval": "in approval, not started",
    "refused": "refused, not started",
    "started": "started, outcome unknown",
    "continued": "continued in the next file",
}


def transcript(
    calls: Iterable[LoggedCall], tools: Mapping[str, ToolDefinition], max_lines: int | None
) -> Iterator[Text]:
    """A card for each call and sub-call, and a heading wherever the batch changes."""
    batch = None
    for root in calls:
        if root.batch is not batch:
            gap, batch = "" if batch is None else "\n", root.batch
            when = datetime.datetime.fromtimestamp(root.start)
            agent = "" if batch.agent_label is None else f", agent {one_line(batch.agent_label)}"
            run = "" if batch.run_id is None else f", run {one_line(batch.run_id)}{', resumed' * batch.resumed}"
            yield Text(f"{gap}Batch at {when:%Y-%m-%d %H:%M:%S}{agent}{run}", "bold")
        # A call's result comes after its sub-calls, as it did when they ran.
        endings: list[list[Text]] = []
        agents = [root.batch.names]  # Of the batch, and then of each call above this one.
        for call, depth in walk([root]):
            while len(endings) > depth:
                yield from endings.pop()
            agents[depth + 1 :] = [call.batch.names]
            opening, ending = _card(call, tools.get(call.name), max_lines, agents[-1] != agents[-2])
            yield from _indented(opening, depth)
            endings.append(_indented(ending, depth + 1))
        while endings:
            yield from endings.pop()


def _card(call: LoggedCall, tool: ToolDefinition | None, max_lines: int | None, names_agent: bool) -> tuple[Text, Text]:
    """What goes before the call's sub-calls, and what goes after them."""
    view, result = _call_view(call, tool), call.result
    title = Text() if view.title == call.name else call_title(view)
    asked, answer = call_card(view, max_lines=max_lines), Text()
    if isinstance(view, GenericCallView):
        asked.stylize("dim")
    if result is not None:
        outcome = result_view(tool, call.arguments, result)
        if call.failed and max_lines is not None:
            answer = _head_and_tail(result_card(outcome, result.content, max_lines=sys.maxsize), max_lines)
        else:
            answer = result_card(outcome, result.content, max_lines=max_lines)
        if outcome.title:
            title = Text(one_line(str(outcome.title)))
        if isinstance(outcome, DiffResultView):
            asked = Text()
        elif result.is_error and isinstance(outcome, GenericResultView):
            answer.stylize("yellow" if call.suspended else "red")
    return Text("\n").join([_heading(call, title, names_agent), *_indented(asked, 1)]), answer


def _head_and_tail(card: Text, max_lines: int) -> Text:
    """An error says what matters last."""
    lines = list(card.split(allow_blank=True))
    hidden = len(lines) - max_lines
    if hidden > 1:
        start = max_lines // 2
        lines[start : start + hidden] = [Text(f"… {hidden:,} more lines", "dim")]
    return Text("\n").join(lines)


def _call_view(call: LoggedCall, tool: ToolDefinition | None) -> ToolCallView:
    # The definition of run_code exists only in a runtime that has started a sandbox.
    if call.code_run is None:
        return call_view(tool, call.name, call.arguments)
    lines = call.code_run.removesuffix("\n").split("\n")
    width = len(str(len(lines)))
    numbered = "\n".join(f"{number:>{width}}  {line}" for number, line in enumerate(lines, 1))
    return GenericCallView(str(call.arguments.get("description", call.name)), "execute", numbered)


def _mark(call: LoggedCall) -> tuple[str, str]:
    if call.result is None:
        return "?", "yellow"
    if call.suspended:
        return "‖", "yellow"
    return ("✗", "red") if call.failed else ("✓", "green")


def _heading(call: LoggedCall, title: Text, names_agent: bool) -> Text:
    mark, style = _mark(call)
    parts = [Text(one_line(call.call_id, 60), "dim"), Text(one_line(call.name, 60), "bold"), title]
    if names_agent:
        agent = call.batch.agent_label
        parts.append(Text("root scope" if agent is None else f"agent {one_line(agent)}"))
    if call.open_state is not None:
        parts.append(Text(f"no result: {_OPEN_STATES[call.open_state]}", style))
    elif call.code:
        parts.append(Text(one_line(call.code, 60), style))
    if call.questions:
        parts += [Text(story_with_author(question, call), "yellow") for question in call.questions]
    elif call.approval:
        parts.append(Text(f"approval: {one_line(call.approval, 40)}", "yellow"))
    for kind, start, end in call.phases:
        if kind == "running":
            parts.append(Text(duration(end - start), "dim"))
    return Text.assemble((mark, style), " ", Text("  ").join(filter(None, parts)))


def _indented(card: Text, depth: int) -> list[Text]:
    return [Text.assemble("    " * depth, line) for line in card.split(allow_blank=True)] if card else []
