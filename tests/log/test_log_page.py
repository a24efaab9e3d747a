"""The timeline's page, in a real browser. Set DSH_SCREENSHOTS to a folder to keep a picture from each test."""

import itertools
import os
import shutil

import pytest
import trio
import trio.testing
from playwright.sync_api import expect, sync_playwright

from dsh_sched.cli import main
from dsh_sched.log import FileLog, repair_log
from log.log_kit import RESUMED_1, ROOT, call, crash_after, program, python, run, write_delegation, write_suspended_run

PHONE = {"width": 400, "height": 720}


@pytest.fixture(scope="module")
def page():
    """The tests share it, since a new one takes a second to open."""
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if executable is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=executable).new_page(offline=True)


@pytest.fixture
def visit(page, path, request):
    errors = []
    page.on("pageerror", note := lambda error: errors.append(error))

    def visit(row="", width=1300, height=800, logs=(path,)):
        output = path.with_suffix(".html")
        assert main(["log", "trace", *map(str, logs), "-o", str(output)]) == 0
        page.set_viewport_size({"width": width, "height": height})
        page.goto("about:blank")
        page.goto(f"{output.as_uri()}#{row}")
        settle(page)
        return page

    yield visit
    if "DSH_SCREENSHOTS" in os.environ:
        page.screenshot(path=f"{os.environ['DSH_SCREENSHOTS']}/{request.node.name}.png")
    page.remove_listener("pageerror", note)
    assert errors == []


def settle(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def write_altered(path, calls, alter):
    """A log of these calls, with each event's data passed through ``alter``."""
    run(events := [], calls)
    with FileLog(path) as log:
        for event in events:
            log.append({**event, "data": alter(event["data"])})


def assert_in_view(page, call_id):
    settle(page)
    expect(page.locator(".selected .name small").first).to_have_text(call_id)
    row, ruler, scroller = (page.locator(name).bounding_box() for name in (".selected", "#ruler", "#scroller"))
    assert ruler["y"] + ruler["height"] - 1 <= row["y"] <= scroller["y"] + scroller["height"] - row["height"] + 1


def test_the_page_draws_all_that_the_example_does(path, visit):
    assert python(ROOT / "examples/timeline.py", path).returncode == 0
    page = visit(3)
    expect(page.locator(".call")).to_have_count(14)
    for kind in ("queued", "approval", "running", "commit", "barrier", "abort", "wait"):
        assert page.locator(f"#sheet i.{kind}").count() > 0
    expect(page.locator("#sheet")).to_contain_text("waited for c3")


def test_a_tools_text_stays_text_in_the_page(path, visit):
    text = "</script><!--<script>document.title='x'</script><img src=x onerror=alert(1)>$data &amp; \u202e\ud800"
    run(path, [call(text, text=text), call("b", text)])
    page = visit(1)
    shown = text.replace("\u202e\ud800", r"\u202e\ud800")
    assert page.locator("pre").last.text_content() == page.locator(".call b").last.text_content() == shown
    assert (page.locator("img").count(), page.title()) == (0, "calls.jsonl")


def test_of_ten_thousand_calls_the_page_holds_only_those_in_view(path, visit):
    run(path, [call(f"c{number}", seconds=0) for number in range(1, 10_001)])
    page = visit(9_000)
    expect(page.locator("#summary")).to_contain_text("10,000 calls in 1 batch")
    assert_in_view(page, "c9000")
    assert 10 < page.locator(".call").count() < 50


def test_a_log_that_ends_in_a_call_says_which_calls_started_and_counts_none_as_failed(path, visit):
    run(path, [call("a", seconds=1), call("b", "alone"), call("c")])
    crash_after(path, "tool/call", "b")
    page = visit(2)
    expect(page.locator(".call .status")).to_have_text(["ok", "started, outcome unknown", "not started"])
    expect(page.locator("#summary")).to_contain_text("0 failed · 2 open")
    expect(page.locator("#details")).to_contain_text("It may have had effects.")
    page.locator("#scroller").press("ArrowDown")
    expect(page.locator("#details")).to_contain_text("It had no effect.")
    page.get_by_label("Failures").check()
    expect(page.locator(".call .status")).to_have_text(["started, outcome unknown"])
    page.get_by_label("Failures").uncheck()


@pytest.mark.parametrize("width", [320, 400, 800, 1100])
def test_a_narrow_page_keeps_its_details_readable_and_its_error_codes_whole(path, visit, width):
    run(path, [call("a", seconds=1), call("b", "alone", seconds=1), call("c")])
    crash_after(path, "tool/call", "b")
    repair_log(path)
    page = visit(2, **{**PHONE, "width": width})
    assert_in_view(page, "b")
    code = page.locator("dd", has_text="TOOL_OUTCOME_UNKNOWN").bounding_box()
    assert code["height"] < 25 and code["x"] + code["width"] <= width
    assert page.locator("pre").last.bounding_box()["width"] > 280
    assert page.locator(".status").evaluate_all("(all) => all.every((one) => one.scrollWidth <= one.clientWidth)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_end_of_a_long_error_is_shown_and_found(path, visit):
    text = "".join(f'  File "app.py", line {number}, in handle\n' for number in range(149)) + "KeyError: 'needle'"
    content = [{"type": "text", "text": text}]
    write_altered(
        path, [call("a"), call("b", "fail")], lambda data: data | {"content": content} if data.get("isError") else data
    )
    page = visit(2)
    shown = page.locator("pre").last.text_content()
    assert shown.startswith(text[:500]) and shown.endswith(text[-500:]) and "more characters" in shown
    page.get_by_label("Filter").fill("needle")
    expect(page.locator(".call b")).to_have_text(["fail"])


@pytest.mark.parametrize(("width", "x"), [(1300, 500), (1300, 1000), (1300, 1260), (900, 300), (400, 380)])
def test_a_double_click_zooms_to_its_call_even_where_the_details_open(path, visit, width, x):
    run(path, [call(f"c{number}", "alone", seconds=1) for number in range(10)])
    page = visit(width=width)
    row = page.locator("#call-9").bounding_box()
    page.mouse.dblclick(x, row["y"] + 10, delay=40)
    assert_in_view(page, "c8")
    bar, track = (page.locator(f".selected {part}").bounding_box() for part in (".running", ".track"))
    assert bar["width"] > 0.8 * track["width"]
    assert page.evaluate("getSelection().toString()") == ""


def test_the_selection_stays_in_view_as_filters_and_the_window_change(path, visit):
    run(path, [call(f"c{number}", "fail" if number == 120 else "echo") for number in range(150)])
    page = visit()
    page.get_by_label("Failures").check()
    settle(page)
    page.locator(".call").click()
    page.get_by_label("Failures").uncheck()
    assert_in_view(page, "c120")
    for query in ("c12", ""):
        page.get_by_label("Filter").fill(query)
        assert_in_view(page, "c120")
    page.set_viewport_size(PHONE)
    assert_in_view(page, "c120")


def test_keys_move_the_selection_and_focus_is_visible(path, visit):
    run(path, *([call(f"{batch}{number}") for number in range(60)] for batch in "ab"))
    page = visit()
    page.get_by_text("Zoom out").focus()
    page.keyboard.press("Tab")
    expect(page.locator("#scroller")).to_be_focused()
    expect(page.locator("#scroller")).to_have_css("outline-style", "solid")
    for key, call_id in [("ArrowDown", "a0"), ("End", "b59"), ("ArrowDown", "b59"), ("ArrowUp", "b58"), ("Home", "a0")]:
        page.keyboard.press(key)
        assert_in_view(page, call_id)
    for key in ("Tab", "Enter"):  # The Close button.
        page.keyboard.press(key)
    expect(page.locator("#details")).to_be_hidden()
    expect(page.locator("#scroller")).to_be_focused()


def test_a_row_names_its_agent_where_that_changes(path, visit):
    trio.run(write_delegation, path, clock=trio.testing.MockClock(autojump_threshold=0))
    expect(visit().locator(".call .agent")).to_have_text(["reader", "writer"])


def test_a_programs_code_has_numbered_lines_and_can_be_searched(path, visit):
    run(path, [program('total = 0\r\n\r\nfor price in [1, 2]:\r\n    total += "price"\r\n'), call("b")])
    page = visit(1)
    lines = page.locator(".code > span")
    assert lines.all_text_contents() == ["total = 0\n", "\n", "for price in [1, 2]:\n", '    total += "price"\n']
    assert lines.last.evaluate("(line) => getComputedStyle(line, '::before').content") == "counter(line)"
    page.get_by_label("Filter").fill('+= "price"')
    expect(page.locator(".call b")).to_have_text(["run_code"])


def assert_drawn_in_order(place, pieces):
    """Each piece of text is wholly to the right of the one before it."""
    boxes = place.evaluate(
        """(place, pieces) => {
          const walker = document.createTreeWalker(place, NodeFilter.SHOW_TEXT), letters = [];
          while (walker.nextNode()) {
            for (let at = 0; at < walker.currentNode.length; at++) letters.push([walker.currentNode, at]);
          }
          let end = 0;
          return pieces.map((piece) => {
            const start = place.textContent.indexOf(piece, end), range = document.createRange();
            end = start + piece.length;
            range.setStart(...letters[start]);
            range.setEnd(letters[end - 1][0], letters[end - 1][1] + 1);
            const { left, right } = range.getBoundingClientRect();
            return [left, right];
          });
        }""",
        pieces,
    )
    edges = [round(edge) for box in boxes for edge in box]
    assert all(left <= right + 1 for left, right in itertools.pairwise(edges)), (pieces, boxes)


@pytest.mark.parametrize(
    "pieces",
    [
        ["{", '"שם"', ":", '"דנה"', ",", '"גיל"', ":", "30", "}"],
        ["[", '"أحمد"', ",", "10", ",", "20", ",", '"ليلى"', "]"],
        ["דנה", ",", "10", ",", "משה", ",", "20"],
        ["{", "'מאת'", ":", "[", "1", ",", "2", "]", ",", "'אל'", ":", "3", "}"],
    ],
)
def test_right_to_left_values_keep_their_places_in_a_result(path, visit, pieces):
    run(path, [call("a", text="".join(pieces))])
    assert_drawn_in_order(visit(1).locator("pre").last, pieces)


def test_right_to_left_text_keeps_its_place_in_arguments_and_comments_and_prose_runs_from_the_right(path, visit):
    comment = ["x", "=", "1", "#", "בין", "[", "1", ",", "2", "]", "ובין", "(", "3", ")"]
    run(path, [call("a", text="שלום, world!"), call("b", מאת="דנה", אל="משה"), program(" ".join(comment))])
    page = visit(1)
    expect(page.locator("pre").last).to_have_css("direction", "rtl")
    page.locator("#scroller").press("ArrowDown")
    settle(page)
    for place in (page.locator("pre").first, page.locator(".selected .name")):
        assert_drawn_in_order(place, ["{", "מאת", "דנה", "אל", "משה", "}"])
    page.locator("#scroller").press("ArrowDown")
    assert_drawn_in_order(page.locator(".code > span"), comment)


@pytest.mark.parametrize("width", [400, 1300])
def test_a_row_tells_how_long_its_call_waited_and_who_answered(path, visit, width):
    write_suspended_run(path, names_items=True)
    page = visit(1, width=width)
    expect(page.locator("#summary")).to_contain_text("2 calls in 1 batch · 0 failed · 6 s busy")
    expect(page.locator(".heading")).to_contain_text("agent acme/clerk · run chat-7 · resumed · 2 calls · 24.0 h")
    story = page.locator("#call-1 .question")
    expect(story).to_have_text("Waited 109 s for approval: allowed once by <b>kim</b>")
    assert story.evaluate("(line) => line.scrollWidth <= line.clientWidth && line.scrollHeight <= line.clientHeight")
    expect(page.locator("dt:text-is('Suspended') + dd")).to_have_text("24.0 h")
    for key, call_id in [("ArrowDown", "b"), ("ArrowUp", "a")]:
        page.locator("#scroller").press(key)
        assert_in_view(page, call_id)


def test_failures_include_an_unknown_outcome_until_it_is_settled(visit):
    logs = sorted(RESUMED_1.iterdir())
    page = visit(logs=logs[:3])
    page.get_by_label("Failures").check()
    expect(page.locator(".call b")).to_have_text(["ship"])
    page = visit(7, logs=logs)
    expect(page.locator("dt:text-is('Logs') + dd")).to_have_text(", ".join(log.name for log in logs))
    page.get_by_label("Failures").check()
    expect(page.locator(".call")).to_have_count(0)
    page.get_by_label("Failures").uncheck()
