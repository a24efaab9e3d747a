"""``dsh-sched log show`` and ``repair``, and what all the commands do with bad input."""

import os
import pty
import subprocess
import sys
import textwrap

import pytest

from dsh_sched.cli import main
from dsh_sched.log import FileLog, read_log
from dsh_sched.store import MemoryStore
from log.log_kit import (
    VERSION_1,
    call,
    crash_after,
    open_agent,
    outcomes,
    python,
    run,
    write_delegation,
    write_suspended_run,
)

NESTED = call("b", "compose", calls=[{"id": "n", "name": "echo", "arguments": {"text": "inner", "seconds": 2}}])


def show(path, *flags):
    """The output, without the headings' times."""
    done = python("-m", "dsh_sched.cli", "log", "show", path, *flags)
    assert done.returncode == 0, done.stderr
    return "".join(
        "Batch" + line[28:] if line.startswith("Batch at") else line for line in done.stdout.splitlines(True)
    )


def test_show_draws_calls_with_their_sub_calls_and_leaves_a_crashed_log_as_it_is(path):
    run(path, [call("a", "gated", answer="rejected"), NESTED], [call("c", "fail"), call("d")])
    crash_after(path, "tool/call", "c")
    before = path.read_bytes()
    assert show(path) == textwrap.dedent("""\
        Batch, agent main
        ✗ a  gated  NOT_APPROVED  approval: rejected
            {"answer": "rejected"}
            Error: tool 'gated' needs approval, and the user rejected it
        ✓ b  compose  2.0 s
            {"calls": [{"id": "n", "name": "echo", "arguments": {"text": "inner", "seconds": 2}}]}
            ✓ n  echo  2.0 s
                {"text": "inner", "seconds": 2}
                inner
            1

        Batch, agent main
        ? c  fail  no result: started, outcome unknown
        ? d  echo  no result: not started
        """)
    assert path.read_bytes() == before


def test_show_has_a_card_for_every_call_of_a_first_release_log():
    output = show(VERSION_1)
    cards = [line.split()[1] for line in output.splitlines() if line.lstrip().startswith(("✓", "✗"))]
    assert sorted(cards) == sorted(call_id for call_id, _ in outcomes(read_log(VERSION_1)))
    assert "run_code  A program" in output and "[image/png, 3 bytes]" in output and "{text: 1" in output


TOOLS = """
import pathlib
from dsh_sched import TerminalCallView, TerminalResultView, tool

print("noise")

@tool(
    present_call=lambda args: TerminalCallView(f"say {args['text']}"),
    present_result=lambda args, result: TerminalResultView(output=result.text.upper(), exit_code=0),
)
def echo(text: str) -> str:
    "Must not run."
    pathlib.Path(__file__).with_name("ran").touch()
    return text

@tool(present_call=lambda args: 1 / 0)
def alone() -> None:
    "Its presenter is broken."
"""


def test_show_uses_the_presenters_of_the_workspace_and_of_a_tools_file_and_runs_no_tool(path, tmp_path):
    (tools := tmp_path / "tools.py").write_text(TOOLS)
    run(path, [call("a", text="hello"), call("b", "alone"), call("c", "shell", command=f"touch {tmp_path}/ran")])
    output = show(path, "--tools", tools)
    assert "✓ a  echo  $ say hello  0 ms\n    HELLO\n    exit 0\n✓ b  alone  0 ms\n    done\n" in output
    assert "✗ c  shell  $ touch " in output
    assert "noise" not in output and not (tmp_path / "ran").exists()


def test_show_cuts_long_cards_unless_asked_not_to(path):
    run(path, [call("a", text="\n".join(f"line {number}" for number in range(1, 51)))])
    assert show(path).endswith("    line 20\n    … 30 more lines\n")
    assert show(path, "--full").endswith("    line 50\n")


def test_show_keeps_the_end_of_a_long_error(path):
    run(events := [], [call("a", "fail")])
    events[-1]["data"]["content"][0]["text"] = "\n".join(f"line {number}" for number in range(1, 151))
    with FileLog(path) as log:
        for event in events:
            log.append(event)
    output = show(path)
    assert "    line 10\n    … 130 more lines\n    line 141\n" in output and output.endswith("    line 150\n")


async def test_show_names_the_agent_of_a_sub_call_where_it_changes(path, autojump_clock):
    await write_delegation(path)
    headings = [line.strip() for line in show(path).splitlines() if "✓" in line]
    assert headings == [
        "✓ a  delegate  2.0 s",
        "✓ c1  echo  agent main/reader  1.0 s",
        "✓ c1  echo  agent main/writer  1.0 s",
    ]


def test_show_draws_a_suspension_and_its_resumption(path):
    write_suspended_run(path)
    assert [line for line in show(path).splitlines() if line[:1].strip()] == [
        "Batch, agent clerk, run chat-7",
        "‖ a  pay  SUSPENDED  Waiting for approval",
        "‖ b  pay  SUSPENDED",
        "Batch, agent clerk, run chat-7, resumed",
        "✓ a  pay  approval: allowed-once  1.0 s",
        "✓ b  pay  2.0 s",
    ]


def test_show_keeps_a_logs_text_from_acting_on_a_terminal(path):
    text = "\x1b]0;x\x07[bold]\u202e\ud800"
    run(path, [call(text, text=text), call("b", text), call("c", "gated", answer=text)])
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb") as other_end:
        command = [sys.executable, "-m", "dsh_sched.cli", "log", "show", path]
        subprocess.run(command, stdout=other_end, env={"TERM": "xterm", "PYTHONUTF8": "1"}, check=True)
        os.set_blocking(ours, False)
        output = terminal.readall().decode()
    assert r"\x1b]0;x\x07[bold]\u202e\ud800" in output and "\x1b[32m✓" in output
    assert not any(active in output for active in ("\x1b]", "\x07", "\u202e"))


def test_show_passes_over_an_unknown_event_and_an_unknown_block(path):
    run(events := [], [call("a", text="known")])
    events[-1]["data"]["content"].insert(0, {"type": "audio"})
    events.insert(2, {"seq": 0, "time": 0, "type": "tool/future", "data": {"uid": 1, "calls": None}})
    with FileLog(path) as log:
        for event in events:
            log.append(event)
    assert show(path).endswith("    known\n")


def test_show_says_so_when_there_are_no_calls(path):
    run(path)
    assert show(path) == "The log has no calls.\n"


def test_repair_says_what_it_did_and_then_that_nothing_is_left(path, capsys):
    run(path, [NESTED, call("c\x1b", "alone")])
    crash_after(path, "tool/ptc-dispatch-start", "n")
    assert [main(["log", "repair", str(path)]) for _ in range(2)] == [0, 0]
    assert capsys.readouterr().out.splitlines() == [
        "Dropped a torn last line (25 bytes).",
        "Answered n (echo) with TOOL_OUTCOME_UNKNOWN.",
        "Answered b (compose) with TOOL_OUTCOME_UNKNOWN.",
        r"Answered c\x1b (alone) with TOOL_NOT_STARTED.",
        "The log is sound; there was nothing to repair.",
    ]


def test_show_prints_what_comes_before_damage_and_then_reports_it(path):
    run(path, [call("a")])
    path.write_text(path.read_text() + "oops\n")
    done = python("-m", "dsh_sched.cli", "log", "show", path)
    assert done.returncode == 2 and "✓ a" in done.stdout and "line 5: damaged" in done.stderr


@pytest.mark.parametrize("command", [["repair"], ["stats"], ["trace", "-o", "out.html"]])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("notes\n", "not an event log"),
        ('{"type": "log/header", "version": 9}\n', "version 9"),
        ('{"type": "log/header", "version": 1}\noops\n', "line 2: damaged"),
    ],
)
def test_a_bad_log_gets_a_message_and_the_old_output_is_kept(path, monkeypatch, capsys, command, text, message):
    monkeypatch.chdir(path.parent)
    (output := path.with_name("out.html")).write_text("old")
    if text is not None:
        path.write_text(text)
    assert main(["log", *command, str(path)]) == 2
    assert message in capsys.readouterr().err and output.read_text() == "old"


@pytest.mark.parametrize("field", ['"startedAt":"soon"', '"startedAt":NaN', '"error":3'])
def test_a_field_of_the_wrong_kind_is_reported_with_its_event(path, capsys, field):
    run(path, [call("a")])
    path.write_text(path.read_text().replace('"startedAt"', f'{field},"x"'))
    assert main(["log", "trace", str(path), "-o", str(path.with_name("out.json"))]) == 2
    assert "event 3: damaged" in capsys.readouterr().err


@pytest.mark.parametrize(("output", "message"), [("log.json", "the log itself"), ("out.png", "name a .html file")])
def test_trace_refuses_an_output_of_another_kind_or_the_log_itself(tmp_path, capsys, output, message):
    run(log := tmp_path / "log.json", [call("a")])
    before = log.read_bytes()
    assert main(["log", "trace", str(log), "-o", str(tmp_path / output)]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [log] and log.read_bytes() == before


def test_a_timeline_is_as_private_as_its_log(tmp_path):
    run(log := tmp_path / "log.jsonl", [call("a")])
    assert main(["log", "trace", str(log), "-o", str(page := tmp_path / "out.html")]) == 0
    assert page.stat().st_mode == log.stat().st_mode


async def test_a_real_durable_run_shows_as_suspended_and_then_resumed(path, autojump_clock):
    async def later(request):
        return "deferred"

    async with open_agent(path, store=MemoryStore()) as root:
        clerk = root.agent("clerk", approver=later)
        batch = await clerk.run_batch([call("a", "gated", answer=""), call("b", "alone")], run_id="chat-7")
        await clerk.resume("chat-7", {batch.pending[0].id: "allowed-once"})
    assert [line.split("  ")[0] for line in show(path).splitlines() if line[:1].strip()] == [
        *("Batch, agent main/clerk, run chat-7", "‖ a", "‖ b"),
        *("Batch, agent main/clerk, run chat-7, resumed", "✓ a", "✓ b"),
    ]
