"""``run --run-id``, ``runs`` and ``resume``, each in a process of its own."""

import datetime
import json
import pathlib
import shlex
import signal
import subprocess

import pytest

from dsh_sched.cli import main
from dsh_sched.store import open_store

TOOLS = """
    import os
    import anyio
    from dsh_sched import Wait, tool

    def note(line):
        with open("effects", "a") as file:
            print(line, file=file)

    @tool
    async def reserve(item: str) -> str:
        note(f"reserve {item}")
        return f"reserved {item}"

    @tool(is_concurrency_safe=True, secret=["card"])
    async def pay(amount: int, card: str = "", memo: str = "") -> str:
        note(f"pay {amount}")
        return f"paid {amount}"

    @tool(is_concurrency_safe=True)
    async def ask(question: str) -> int:
        note("ask")
        raise Wait(question, data={"unit": "kg\\x1b"}, expires_in=3600)

    @tool
    async def ship(hang: bool = False, label: str = "") -> str:
        note("ship")
        if hang:
            await anyio.sleep_forever()
        if not os.path.exists("steady"):
            os._exit(9)
        return "shipped"
"""
STORE = ["--store", "runs.db"]


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def effects():
    return pathlib.Path("effects").read_text().splitlines()


def texts(done):
    return [result["content"][0]["text"] for result in json.loads(done.stdout)["results"]]


@pytest.fixture
def flags(write):
    return [*STORE, "--tools", write("t.py", TOOLS), "--config", write("dsh.toml", "permissions.ask = ['pay']")]


@pytest.fixture
def suspend(dsh, write, flags):
    """Runs calls as the run ``r``, up to their questions, and gives the pending ids."""

    def suspend(*calls):
        done = dsh("run", write("b.json", list(calls)), "--run-id", "r", "--json", *flags)
        report = json.loads(done.stdout)
        assert (done.returncode, report["runId"], report["suspended"]) == (3, "r", True)
        return [item["id"] for item in report["pending"]]

    return suspend


def test_with_no_terminal_a_run_waits_and_is_answered_by_flags_one_question_at_a_time(dsh, suspend, flags):
    first, second = suspend(call("reserve", item="a"), call("pay", amount=1), call("pay", amount=2))
    assert dsh("resume", "r", "--allow", first, *flags).returncode == 3
    (run,) = json.loads(dsh("runs", "--json", *STORE).stdout)["runs"]
    assert (run["runId"], run["state"], [item["id"] for item in run["pending"]]) == ("r", "suspended", [second])
    done = dsh("resume", "r", "--reject", second, "--message", "too dear", "--json", *flags)
    assert done.returncode == 1
    assert texts(done) == [
        "reserved a",
        "paid 1",
        "Error: tool 'pay' needs approval, and the user rejected it: too dear",
    ]
    again = dsh("run", "b.json", "--run-id", "r", *flags)
    assert [line.split()[:2] for line in again.stdout.splitlines() if line[0] != " "] == [
        ["✓", "call_1"],
        ["✓", "call_2"],
        ["✗", "call_3"],
    ]
    assert effects() == ["reserve a", "pay 1"]
    assert dsh("runs", *STORE).stdout == "No run is waiting.\n"
    assert dsh("runs", "--discard", "r", *STORE).returncode == 0
    with open_store("runs.db") as store:
        assert store.scopes() == []


def test_the_list_shows_each_question_as_text_with_a_command_that_resumes_its_run(dsh, write, flags):
    batch = write("b.json", [call("pay", amount=1, card="4111", memo="\x1b[2J\n  --allow p-0")])
    waiting = dsh("run", batch, "--run-id=-it's $mine", *flags)
    listing = dsh("runs", *STORE).stdout
    assert listing.startswith("-it's $mine  suspended\n? pay needs approval")
    for text in (listing, waiting.stderr):
        assert "4111" not in text and "\x1b" not in text
    (answer,) = [line.split(",")[0].split() for line in listing.splitlines() if line.startswith("  --allow")]
    _, command, *words = shlex.split(listing.splitlines()[-1])
    assert waiting.stderr.splitlines()[-1] == listing.splitlines()[-1]
    assert dsh(command, *answer, *words).returncode == 0
    assert effects() == ["pay 1"]


def test_a_program_goes_on_in_a_second_process_from_where_it_waited(dsh, write, flags):
    program = write("p.py", "print(await tools.reserve(item='a'))\nreturn await tools.pay(amount=3)")
    waiting = dsh("run", program, "--run-id", "r", *flags)
    assert (waiting.returncode, waiting.stdout) == (3, "")
    (pending,) = json.loads(dsh("runs", "--json", *STORE).stdout)["runs"][0]["pending"]
    done = dsh("resume", "r", "--allow", pending["id"], *flags)
    assert (done.returncode, done.stdout, effects()) == (0, "reserved a\npaid 3\n", ["reserve a", "pay 3"])


def test_at_a_terminal_a_question_can_be_put_off_and_ctrl_c_loses_nothing(on_terminal, write, flags):
    batch = write("b.json", [call("pay", amount=1), call("pay", amount=2), call("pay", amount=3)])

    def answer(terminal, amount, keys):
        terminal.expect(rf"amount: {amount}\n(  │ .*\n)*Allow pay\? \[y/N/later\] $")
        terminal.type(keys)

    terminal = on_terminal("run", batch, "--run-id", "r", *flags)
    answer(terminal, 1, "later\n")
    answer(terminal, 2, "\x04")
    answer(terminal, 3, "\x03")
    assert terminal.finish() == 130
    assert "the run is interrupted" in terminal.text
    terminal = on_terminal("resume", "r", *flags)
    answer(terminal, 1, "y\n")
    answer(terminal, 2, "\n")
    answer(terminal, 3, "y\n")
    assert terminal.finish() == 1
    assert sorted(effects()) == ["pay 1", "pay 3"]


@pytest.mark.parametrize(
    ("answer", "text", "runs"),
    [(["--retry"], "shipped", 2), (["--fail"], "may have had effects", 1), (["--resolve", '"by hand"'], "by hand", 1)],
)
def test_a_call_that_a_crash_cut_off_waits_for_a_decision(dsh, write, flags, answer, text, runs):
    assert dsh("run", write("b.json", [call("ship")]), "--run-id", "r", *flags).returncode == 9
    write("steady", "")
    (pending,) = json.loads(dsh("runs", "--json", *STORE).stdout)["runs"][0]["pending"]
    done = dsh("resume", "r", answer[0], pending["id"], *answer[1:], "--json", *flags)
    assert text in texts(done)[0]
    assert effects() == ["ship"] * runs


def test_a_call_that_waits_for_input_takes_it_by_flag_by_the_answer_command_or_at_the_terminal(
    dsh, on_terminal, suspend, flags
):
    ids = suspend(*(call("ask", question=f"weight {number}?") for number in range(5)))
    listing = dsh("runs", *STORE).stdout
    assert (
        '? ask waits for input: weight 0?\n  │ question: "weight 0?"\n  data: {"unit": "kg\\u001b"}\n  exp' in listing
    )
    assert f"  --resolve {ids[0]} JSON, or --reject" in listing
    assert dsh("resume", "r", "--resolve", ids[0], '"heavy"', *flags).returncode == 2
    assert dsh("resume", "r", "--resolve", ids[0], "7", "--reject", ids[1], *flags).returncode == 3
    assert main(["answer", "--resolve", ids[2], "8", *STORE]) == 0
    terminal = on_terminal("resume", "r", "--json", *flags, stdout=subprocess.PIPE)
    for asked, keys in [("weight", "nine\n"), ("nine", "9\n"), ("9\n.*weight", "reject\n")]:
        terminal.expect(rf"(?s){asked}.*\[JSON/reject/Later\] $")
        terminal.type(keys)
    assert terminal.finish() == 1
    values = [result.get("value") for result in json.load(terminal.process.stdout)["results"]]
    assert (values[:3], set(values[3:])) == ([7, None, 8], {9, None})
    assert effects() == ["ask"] * 5


def test_a_call_whose_tool_is_gone_stays_blocked_until_the_tool_is_back(dsh, write, suspend, flags):
    (pending,) = suspend(call("pay", amount=1))
    write("t.py", TOOLS.replace("def pay", "def remit"))
    write("dsh.toml", "permissions.ask = ['pay*']")
    blocked = dsh("resume", "r", "--allow", pending, *flags)
    assert blocked.returncode == 3 and "? pay cannot go on: " in blocked.stderr
    write("t.py", TOOLS)
    write("dsh.toml", "permissions.ask = ['pay']")
    assert (dsh("resume", "r", *flags).returncode, effects()) == (0, ["pay 1"])


def test_a_purge_that_keeps_a_run_keeps_the_flags_that_it_needs(dsh, suspend, flags, capsys):
    first, _ = suspend(call("pay", amount=1), call("pay", amount=2))
    before = datetime.datetime.now().isoformat()
    assert dsh("resume", "r", "--allow", first, *flags).returncode == 3
    assert main(["purge", "--before", before, *STORE]) == 0
    assert main(["resume", "r", *STORE]) == 2
    assert "which it still needs" in capsys.readouterr().err


def test_after_a_crash_the_question_still_shows_long_arguments_whole(dsh, on_terminal, write, flags):
    assert dsh("run", write("b.json", [call("ship", label="x" * 5000)]), "--run-id", "r", *flags).returncode == 9
    terminal = on_terminal("resume", "r", *flags)
    terminal.expect(r'label: "x{5000}"\n(  │ .*\n)*Run it again.*Later\] $')
    terminal.type("\n")
    assert terminal.finish() == 3
    assert effects() == ["ship"]


def test_a_busy_run_is_refused_and_sigterm_leaves_it_to_be_decided_at_the_terminal(dsh, on_terminal, write, flags):
    batch = write("b.json", [call("ship", hang=True), call("reserve", item="a")])
    terminal = on_terminal("run", batch, "--run-id", "r", "--json", *flags, stdout=subprocess.PIPE)
    terminal.expect(r"ship  [\d.]+ m?s(.|\n)*ship  [\d.]+ s")
    busy = dsh("resume", "r", "--json", *flags)
    assert (busy.returncode, busy.stdout) == (2, "")
    assert "has another holder" in busy.stderr
    terminal.process.send_signal(signal.SIGTERM)
    assert terminal.finish() == 143
    assert json.load(terminal.process.stdout) == {"results": [], "runId": "r", "suspended": True, "pending": []}
    terminal = on_terminal("resume", "r", *flags)
    terminal.expect(r"(?s)ship started, and may have had effects.*\[retry/fail/Later\] $")
    terminal.type("fail\n")
    assert terminal.finish() == 1
    assert effects() == ["ship", "reserve a"]


def test_bad_input_names_its_cause_and_leaves_the_run_as_it_was(dsh, write, suspend, flags):
    (pending,) = suspend(call("pay", amount=1))
    other = write("other.json", [call("pay", amount=2)])
    for arguments, cause in [
        (["resume", "r", "--allow", pending, *STORE], "began with --tools, --config, which it still needs"),
        (["resume", "r", "--allow", pending, "--allow", "p-0", *flags], "never had the pending id 'p-0'"),
        (["resume", "r", "--retry", pending, *flags], "is of kind 'approval'"),
        (["run", "b.json", "--run-id", "r", *STORE], "began with --tools, --config, which it still needs"),
        (["run", other, "--run-id", "r", *flags], "exists, with other calls"),
        (["runs", "--discard", "r", *STORE], "has not ended"),
    ]:
        done = dsh(*arguments)
        assert (done.returncode, done.stdout) == (2, ""), arguments
        assert cause in done.stderr
    assert "--config dsh.toml" in dsh("runs", *STORE).stdout
    assert "aborted before it started" in texts(dsh("resume", "r", "--abort", "--json", *flags))[0]
    assert dsh("runs", "--all", *STORE).stdout == "r  aborted\n"
    assert not pathlib.Path("effects").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run b.json --store new.db", "--store needs --run-id"),
        ("run b.json --run-id r", "durable runs need a store"),
        ("runs --store new.db", "there is no store"),
        ("runs --store b.json", "b.json"),
        ("resume r --store runs.db", "has no run 'r'"),
        ("resume r --store runs.db --allow p --reject p", "two different answers"),
        ("resume r --store runs.db --resolve p done", "a string needs its quotes"),
        ("resume r --store runs.db --message no", "a --reject to go with"),
    ],
)
def test_a_wrong_flag_or_store_is_refused_before_anything_runs(write, capsys, arguments, cause):
    write("b.json", [call("glob", pattern="*")])
    open_store("runs.db").close()
    assert main(arguments.split()) == 2
    assert cause in capsys.readouterr().err
    assert not pathlib.Path("new.db").exists()


def test_each_file_of_a_repeated_flag_is_needed_again(dsh, write, flags, capsys):
    more = write("more.py", "from dsh_sched import tool\nidle = tool(lambda: None, name='idle')")
    assert (
        dsh("run", write("b.json", [call("pay", amount=1)]), "--run-id", "r", "--tools", more, *flags).returncode == 3
    )
    assert main(["resume", "r", *flags]) == 2
    assert "began with --tools, which" in capsys.readouterr().err


def test_the_config_can_name_the_store_and_the_root_does_not_change_with_the_current_folder(dsh, write, tmp_path):
    config = tmp_path / write("etc/dsh.toml", "store = 'runs.db'\npermissions.ask = ['glob']")
    assert dsh("run", write("b.json", [call("glob", pattern="*")]), "--run-id", "r", "--config", config).returncode == 3
    assert (tmp_path / "etc/runs.db").exists()
    elsewhere = dsh("resume", "r", "--config", config, cwd="etc")
    assert elsewhere.returncode == 2
    assert f"--root {tmp_path}" in elsewhere.stderr


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        (b'{"version": 1, "flags": [["--root", "/srv"], ["--shell"]], "isProgram": false}', "--root /srv --shell"),
        (b'{"version": 2}', "a newer release"),
        (b"[", "are damaged"),
    ],
)
def test_the_flags_are_a_stored_format_with_a_version(suspend, capsys, stored, shown):
    suspend(call("pay", amount=1))
    with open_store("runs.db") as store:
        store.hold('["command"]', "r", create=True).append([], stored)
    main(["runs", *STORE])
    assert shown in "".join(capsys.readouterr())
