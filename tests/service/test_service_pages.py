"""The example service's two pages, in a real browser. Set DSH_SCREENSHOTS to a folder to keep pictures of them."""

import os
import shutil
import urllib.parse

import pytest
from playwright.sync_api import expect, sync_playwright

from dsh_sched.log import read_log
from service.desk_kit import begin, request, state_when

PATIENCE = 60_000
PHONE = {"viewport": {"width": 400, "height": 720}, "has_touch": True}


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if executable is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        expect.set_options(timeout=PATIENCE)
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("desk")


@pytest.fixture(scope="module")
def url(load, folder):
    with load.serving(folder) as (url, _):
        yield url


@pytest.fixture
def visit(browser):
    pages, errors = [], []

    def visit(address, **options):
        pages.append(page := browser.new_page(**options))
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)
        return page

    yield visit
    for page in pages:
        page.close()
    assert errors == []


def say(page, text):
    expect(page.locator("#send")).to_be_enabled()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def see(page, selector, text, picture=None):
    page.locator(selector, has_text=text).first.wait_for()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    if picture and "DSH_SCREENSHOTS" in os.environ:
        page.screenshot(path=f"{os.environ['DSH_SCREENSHOTS']}/service-{picture}-{page.viewport_size['width']}.png")


def test_text_stays_text_and_an_exception_stays_on_the_server(visit, url, folder):
    page = visit(url)
    say(page, "track 13, balance <img/src=x>")
    see(page, ".assistant", "internal error", "masked")
    assert page.locator("img").count() == 0
    assert "hunter2" not in page.content()
    assert "hunter2" in (folder / "server.txt").read_text()


def test_a_reload_in_mid_turn_keeps_the_progress_and_stop(visit, url):
    page = visit(url)
    say(page, "track " + " ".join(map(str, range(100, 400))))
    see(page, "#activity .call", "asking")
    page.reload()
    see(page, "#activity .call:has(progress)", "asking", "running")
    page.get_by_role("button", name="Stop").click()
    see(page, ".assistant", "Stopped.", "stopped")


@pytest.mark.parametrize("options", [{}, PHONE], ids=["mouse", "phone"])
def test_a_double_click_approves_one_call_and_calls_that_have_run_are_shown_meanwhile(visit, url, options):
    page = visit(f"{url}/?shop=double-{bool(options)}", **options)
    say(page, "credit cy 5, credit ada 500, credit bob 600, credit dee 6")
    see(page, "#activity .call", "has run")
    page.reload()
    see(page, "#activity .call.done", '"cy"')
    see(page, "#activity .call", "has run", "question")
    approve = page.get_by_role("button", name="Approve")
    expect(approve).to_have_count(2)
    approve.first.click(trial=True)
    box = approve.first.bounding_box()
    point = box["x"] + 9, box["y"] + 9
    # The second click comes at the worst moment, in the very frame in which the next card takes the first one's place.
    page.evaluate("""new MutationObserver(() => document.querySelector(".question button")?.click())
        .observe(document.getElementById("questions"), { childList: true })""")
    if options:
        page.touchscreen.tap(*point)
    else:
        page.mouse.dblclick(*point)
    expect(approve).to_have_count(1)
    expect(approve).to_be_enabled()
    assert [item["arguments"]["account"] for item in request("GET", f"{url}/inbox").json()] == ["bob"]
    page.get_by_role("button", name="Stop").click()
    see(page, ".assistant", "Stopped.")
    assert request("GET", f"{url}/inbox").json() == []


@pytest.mark.parametrize("options", [{}, PHONE], ids=["mouse", "phone"])
def test_an_operator_answers_for_all_shops_and_the_log_has_the_author(visit, url, folder, options):
    conversations = []
    for shop in (f"north {bool(options)}", "<img src=x>"):
        conversations.append(url + begin(url, "credit ada 500", shop))
        state_when(conversations[-1], lambda state: state["pending"])
    page = visit(f"{url}/inbox.html", **options)
    page.get_by_label("Answer as").fill(author := f"lee {bool(options)}")
    see(page, ".question", "<img src=x>", "inbox")
    page.locator(".question", has_text="north").get_by_role("button", name="Approve").click()
    expect(page.locator(".question")).to_have_count(1)
    page.get_by_role("button", name="Reject").click()
    see(page, "#count", "Nothing waits")
    approved, rejected = (state_when(conversation)["history"][-1]["content"] for conversation in conversations)
    assert approved == "500" and "rejected" in rejected
    [log] = folder.glob("calls-*")
    assert [event["data"]["answer"] for event in read_log(log) if event["data"].get("by") == author] == [
        "allowed-once",
        "rejected",
    ]


def test_a_message_is_kept_while_the_service_is_down_and_is_taken_once(visit, load, tmp_path):
    with load.serving(tmp_path) as (url, _):
        page = visit(url, **PHONE)
        expect(page.locator("#send")).to_be_enabled()
    say(page, "credit ada 20")
    see(page, "#problem", "cannot be reached", "down")
    with load.serving(tmp_path, port=urllib.parse.urlsplit(url).port):
        page.reload()
        expect(page.get_by_label("Message")).to_have_value("credit ada 20")
        # Now the service takes the message, and the page hears neither that nor anything else.
        page.route("**/conversations/**", lambda route: (route.fetch(), route.abort()))
        page.get_by_role("button", name="Send").click()
        see(page, "#problem", "cannot be reached")
        state_when(f"{url}/conversations/{page.url.partition('#')[2]}", lambda state: len(state["history"]) == 4)
        page.get_by_role("button", name="Send").click()
        page.unroute_all(behavior="wait")
        see(page, ".assistant", "20")
        expect(page.get_by_label("Message")).to_have_value("")
    assert load.read_balances(tmp_path) == {"ada": 20}
