import io
import typing

import pytest
from rich.console import Console

import dsh_sched as d
from dsh_sched.cli.cards import call_card, call_title, result_card

ACTIVE = "[red]x[/red] :smile: \x1b]0;title\x07\x9b2J\r\u202e\ud800"
INERT = r"[red]x[/red] :smile: \x1b]0;title\x07\x9b2J\r\u202e\ud800"


def call_views(t):
    return {
        f'{{"n": 1}}\n{t}\nb.txt:3': d.GenericCallView(
            "Do", "read", {"n": 1}, [d.TextBlock(t)], [d.FileLocation("b.txt", 3)]
        ),
        f"{t}\nin {t}": d.TerminalCallView("ls", t, t),
        f"{t} (whole file)\n@@ -0,0 +1 @@\n+{t}": d.DiffCallView("Write", [d.FileDiff(t, None, t)]),
    }


def result_views(t):
    return {
        f"{t}\n[image/png, 3 bytes]": d.GenericResultView(None, [d.TextBlock(t), d.ImageBlock("image/png", b"abc")]),
        f"{t}\nexit 3": d.TerminalResultView(None, t + "\n", 3),
        f"body\nkilled by {t}": d.TerminalResultView(signal=t),
        f"f\n@@ -1,2 +1,2 @@\n a\n-b\n+{t}": d.DiffResultView([d.FileDiff("f", "a\r\nb\r\n", f"a\r\n{t}\r\n")]),
        f"{t}\n7  {t}\nmatches: 1 of 9": d.SearchMatchesResultView(
            [d.SearchFileMatches(t, [d.SearchLineMatch(7, t)])], True, 9
        ),
        f"{t}\npaths: 1": d.SearchPathsResultView([t], False, 1),
        f" 9  a\n10  {t}\nlines: 2 of 12": d.ReadResultView(
            "f", 9, [d.ReadFileLine(9, "a"), d.ReadFileLine(10, t)], 12
        ),
        f"{t}\n{t} · 2020\n{t}\n{t}\nmore sources were left out": d.WebSearchResultView(
            [d.WebSource(t, t, t, "2020")], True, t
        ),
        f"404 {t}\nbody": d.WebFetchResultView(t, 404, False),
    }


def shown(card):
    console = Console(file=io.StringIO(), soft_wrap=True, color_system=None)
    console.print(card, end="")
    return console.file.getvalue()


def test_every_call_card_is_drawn_and_its_text_stays_text():
    views = call_views(ACTIVE).values()
    assert {type(view) for view in views} == set(typing.get_args(d.ToolCallView))
    assert [shown(call_card(view)) for view in views] == list(call_views(INERT))


def test_every_result_card_is_drawn_and_its_text_stays_text():
    views = result_views(ACTIVE).values()
    assert {type(view) for view in views} == set(typing.get_args(d.ToolResultView))
    assert [shown(result_card(view, [d.TextBlock("body")])) for view in views] == list(result_views(INERT))


def test_a_title_is_one_short_line():
    assert shown(call_title(d.TerminalCallView("a\n[b]\x1b"))) == r"$ a [b]\x1b"
    assert shown(call_title(d.GenericCallView("x" * 5000))) == "x" * 119 + "…"


def test_a_cut_card_says_so():
    card = result_card(d.GenericResultView(), [d.TextBlock("x" * 5000 + "\nb\nc\nd")], max_lines=2)
    assert card.plain == "x" * 1000 + "…\nb\n… 2 more lines"


@pytest.mark.parametrize("view", [d.TerminalResultView(output=5), d.DiffResultView(None), d.DiffResultView(["x"])])
def test_a_malformed_view_shows_the_result_itself(view):
    assert result_card(view, [d.TextBlock("body")]).plain == "body"
