import json
import os
import pathlib
import signal
import subprocess

import pytest

from dsh_sched.log import read_log

GATES = """
    import os
    import anyio
    from dsh_sched import tool

    @tool(is_concurrency_safe=True)
    async def gate(file: str) -> str:
        try:
            while not os.path.exists(file):
                await anyio.sleep(0.01)
            return "[blink]open\\x1b]0;title\\x07"
        finally:
            with anyio.CancelScope(shield=True):
                while os.path.exists("hold"):
                    await anyio.sleep(0.01)
"""
RUNNING = "[⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏]"


def gate(call_id, file):
    return {"id": call_id, "name": "gate", "arguments": {"file": file}}


def touch(name):
    return {"id": name, "name": "shell", "arguments": {"command": f"touch {name}"}}


def outcomes(log):
    return [e["data"].get("error", {}).get("code") for e in read_log(log) if e["type"] == "tool/result"]


@pytest.fixture
def asking(write):
    return ["--shell", "--log", "l.jsonl", "--config", write("dsh.toml", "permissions.ask = ['shell']")]


def test_calls_show_as_they_start_and_end_and_their_text_stays_text(on_terminal, write):
    batch = write("b.json", [gate("slow", "go"), gate("fast", ".")])
    terminal = on_terminal("run", batch, "--tools", write("t.py", GATES))
    terminal.expect(f"{RUNNING} slow  gate.*\n✓ fast  gate")
    write("go", "")
    assert terminal.finish() == 0
    assert terminal.text.count(r"[blink]open\x1b]0;title\x07") == 2
    assert b"\x1b]" not in terminal.raw


def test_sub_calls_show_under_their_program(on_terminal, write):
    program = write("p.py", "await tools.glob(pattern='*')\nawait tools.gate(file='go')\nreturn 6 * 7")
    terminal = on_terminal("run", program, "--tools", write("t.py", GATES))
    terminal.expect(f"{RUNNING} program  run_code.*\n  ✓ glob.*\n  {RUNNING} gate")
    write("go", "")
    terminal.expect("✓ program  run_code.*\n  ✓ glob.*\n  ✓ gate.*\n42\n")
    assert terminal.finish() == 0


def test_progress_shows_as_text_while_its_call_runs(on_terminal, write):
    tools = """
        import os, time
        from dsh_sched import ToolRunContext, tool

        @tool
        def index(ctx: ToolRunContext) -> str:
            ctx.progress("[red]a\\n\\x1b]0;b", done=1200, total=5000.0)
            while not os.path.exists("go"):
                time.sleep(0.01)
            return "indexed"
    """
    terminal = on_terminal("run", write("p.py", "return await tools.index()"), "--tools", write("t.py", tools))
    terminal.expect(rf"  {RUNNING} index .* 1,200/5,000 \[red\]a.*\\x1b\]0;b")
    write("go", "")
    terminal.expect(r"✓ index  [\d.]+ m?s\nindexed\n")
    assert terminal.finish() == 0
    assert b"\x1b]" not in terminal.raw


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_drains_and_logs_and_still_gives_every_result(on_terminal, write, stop):
    write("hold", "")
    batch = write("b.json", [gate("a", "never"), touch("b")])
    flags = ["--tools", write("t.py", GATES), "--shell", "--log", "l.jsonl", "--json"]
    terminal = on_terminal("run", batch, *flags, stdout=subprocess.PIPE)
    terminal.expect(f"{RUNNING} a  gate")
    terminal.process.send_signal(stop)
    terminal.expect("Stopping")
    terminal.type("\x03")
    terminal.expect(r"(?s)\^C.*Stopping")
    os.remove("hold")
    assert terminal.finish() == 128 + stop
    codes = [result["error"]["code"] for result in json.load(terminal.process.stdout)["results"]]
    assert codes == outcomes("l.jsonl") == ["ABORTED", "ABORTED_BEFORE_DISPATCH"]


def test_questions_reach_the_terminal_when_the_calls_come_from_standard_input(on_terminal, write, asking):
    with open(write("b.json", [touch(name) for name in "abcd"])) as calls:
        terminal = on_terminal("run", "-", *asking, stdin=calls)
    # The second "y" is typed ahead of the question about b, and so must not answer it.
    for name, keys in zip("abcd", ["y\ny\n", "\n", "what\nYES\n", "\x04"], strict=True):
        terminal.expect(rf'"touch {name}"\n.*timeout_ms: 120000\nAllow shell\? \[y/N\] ')
        terminal.type(keys)
    assert terminal.finish() == 1
    assert sorted(path.name for path in pathlib.Path().glob("?")) == ["a", "c"]
    decided = [event["data"]["outcome"] for event in read_log("l.jsonl") if event["type"] == "approval/decided"]
    assert decided == ["allowed-once", "rejected", "allowed-once", "cancelled"]


def test_a_question_shows_all_of_the_arguments_and_ctrl_c_ends_it(on_terminal, write, asking):
    command = "touch a #\x1b[2K\nAllow nothing? [y/N] \n" + "x" * 3000 + " the end"
    batch = write("b.json", [{"name": "shell", "arguments": {"command": command}}, touch("b")])
    terminal = on_terminal("run", batch, *asking)
    terminal.expect(r"\nAllow shell\? \[y/N\] ")
    assert f"  │   touch a #\\x1b[2K\n  │   Allow nothing? [y/N] \n  │   {'x' * 3000} the end\n" in terminal.text
    terminal.type("\x03")
    assert terminal.finish() == 130
    assert outcomes("l.jsonl") == ["ABORTED_BEFORE_DISPATCH"] * 2
    assert "Traceback" not in terminal.text
