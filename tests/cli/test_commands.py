import asyncio
import json
import os
import pathlib
import re
import subprocess
import sys

import pytest

import warm
from dsh_sched.log import read_log


def results(done):
    return json.loads(done.stdout)["results"]


def test_json_has_a_result_for_each_call_in_order_and_a_failure_exits_with_1(dsh, write):
    calls = [
        {"id": "w", "name": "write_file", "arguments": {"path": "a.txt", "content": "é\n"}},
        {"id": "r", "name": "read_file", "arguments": {"path": "a.txt"}},
        {"id": "s", "name": "shell", "arguments": {"command": "true"}},
        {"id": "s", "name": "glob", "arguments": "{pattern"},
    ]
    done = dsh("run", "-", "--write", "--json", stdin=json.dumps(calls))
    written, read, absent, malformed = results(done)
    assert done.returncode == 1
    assert written.keys() == {"callId", "name", "isError", "content", "value"}
    assert (read["callId"], read["name"], read["isError"], read["value"]["text"]) == ("r", "read_file", False, "é\n")
    assert absent.keys() == {"callId", "name", "isError", "content", "error"}
    assert absent["error"]["code"] == "UNKNOWN_TOOL"
    assert absent["content"] == [{"type": "text", "text": f"Error: {absent['error']['message']}"}]
    assert (malformed["error"]["code"], malformed["callId"] != "s") == ("INVALID_ARGS", True)


def test_nothing_is_written_without_the_flag_and_stop_on_error_skips_the_rest(dsh, write):
    calls = [{"name": "write_file", "arguments": {"path": "a", "content": ""}}, {"name": "glob"}]
    done = dsh("run", write("b.json", calls), "--json", "--stop-on-error")
    assert [result["error"]["code"] for result in results(done)] == ["UNKNOWN_TOOL", "SKIPPED"]
    assert not os.path.exists("a")


def test_a_piped_program_gives_its_text_alone_and_the_log_has_its_sub_calls(dsh, write):
    write("root/a.txt", "[bold]one\x1b[2J")
    write("dsh.toml", "sandbox.preload = ['colorsys']")
    code = (
        "import colorsys\nprint((await tools.read_file(path='a.txt'))['text'])\nreturn colorsys.rgb_to_hsv(0, 0, 1)[2]"
    )
    done = dsh("run", "-", "--root", "root", "--log", "l.jsonl", "--config", "dsh.toml", stdin=code)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[bold]one\\x1b[2J\n1\n", "")
    assert [e["data"]["name"] for e in read_log("l.jsonl") if e["type"] == "tool/ptc-dispatch"] == ["read_file"]


def test_flags_give_a_program_packages_and_files(dsh, write):
    write("root/a.yaml", "n: 1")
    code = "import attrs, yaml\nopen('b.txt', 'w').write(str(yaml.safe_load(open('a.yaml'))))"
    done = dsh("run", "-", "--root", "root", "--files", "--write", "--preload", "PyYAML,attrs", stdin=code)
    assert done.returncode == 0, done.stderr
    with open("root/b.txt") as file:
        assert file.read() == "{'n': 1}"
    done = dsh("run", "-", "--preload", "numpy>=2", stdin="pass")
    assert (done.returncode, "--preload numpy>=2" in done.stderr) == (2, True)


def test_a_piped_program_that_fails_says_so_on_standard_error(dsh):
    done = dsh("run", "-", "--verbose", stdin="x = 1\nreturn x / 0")
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search("(?s)line 2.*ZeroDivisionError", done.stderr)


def test_a_pipe_gets_whole_cards(dsh, write):
    write("a.txt", "".join(f"line {number}\n" for number in range(1, 101)))
    done = dsh("run", write("b.json", {"id": "c", "name": "read_file", "arguments": {"path": "a.txt"}}))
    assert done.returncode == 0
    assert done.stdout.startswith("✓ c  read_file  ")
    assert done.stdout.endswith(" 99  line 99\n    100  line 100\n")


def test_standard_output_is_the_json_alone_whatever_a_tool_prints(dsh, write):
    write("lib/neighbour.py", "ANSWER = 42")
    tools = """
        import atexit, os, subprocess, sys
        import neighbour
        from dsh_sched import tool
        print("at import")
        atexit.register(print, "at exit")

        @tool
        def noisy() -> int:
            print("by print")
            print("by the first stream", file=sys.__stdout__)
            os.write(1, b"by descriptor")
            subprocess.run(["echo", "by a child"])
            return neighbour.ANSWER

        @tool
        def broken() -> int:
            raise ValueError("no\\x1b[2J")
    """
    batch = write("b.json", [{"name": "noisy"}, {"name": "broken"}])
    done = dsh("run", batch, "--json", "--tools", write("lib/t.py", tools))
    answered, failed = results(done)
    assert (answered["value"], "reference" in failed["error"]["message"]) == (42, True)
    assert "ValueError: no" in done.stderr
    for words in ("at import", "at exit", "by print", "by the first stream", "by descriptor", "by a child"):
        assert words in done.stderr
    assert "\x1b" not in done.stderr + done.stdout
    assert "line 18, in broken" in dsh("run", batch, "--verbose", "--tools", "lib/t.py").stderr


def test_a_tool_that_exits_loses_no_result(dsh, write):
    write("t.py", "import sys\nfrom dsh_sched import tool\n@tool\ndef leave() -> int:\n    sys.exit(0)")
    batch = write("b.json", [{"name": "glob", "arguments": {"pattern": "*"}}, {"name": "leave"}, {"name": "glob"}])
    done = dsh("run", batch, "--json", "--tools", "t.py")
    assert (done.returncode, [result["isError"] for result in results(done)]) == (1, [False, True, True])


def test_tools_written_for_asyncio_share_a_loop_and_are_drained_on_a_timeout(dsh, write):
    tools = """
        import asyncio, pathlib
        from dsh_sched import tool
        both = asyncio.Barrier(2)

        @tool(is_concurrency_safe=True)
        async def meet() -> int:
            return await both.wait()

        @tool(timeout_ms=1_000)
        async def hang() -> None:
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.05)
                pathlib.Path("cleaned").touch()
    """
    calls = [{"name": "meet"}, {"name": "meet"}, {"name": "hang"}, {"name": "glob", "arguments": {"pattern": "cl*"}}]
    *met, hung, found = results(dsh("run", write("b.json", calls), "--json", "--tools", write("t.py", tools)))
    assert {result["value"] for result in met} == {0, 1}
    assert (hung["error"]["code"], found["value"]["paths"]) == ("TOOL_TIMEOUT", ["cleaned"])


def test_with_no_terminal_a_question_is_a_denial_whatever_standard_input_says(dsh, write):
    batch = write("b.json", {"name": "shell", "arguments": {"command": "touch ran"}})
    done = dsh("run", batch, "--shell", "--json", "--config", write("c", "permissions.ask = ['shell']"), stdin="y\n")
    assert (done.returncode, results(done)[0]["error"]["code"]) == (1, "NOT_APPROVED")
    assert not os.path.exists("ran")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing.json"], "missing.json: No such file"),
        (["bad.jsonl"], "bad.jsonl, line 2: not valid JSON"),
        (["good.json", "--root", "good.json"], "--root good.json: there is no such folder"),
        (["good.json", "--log", "bad.jsonl"], "bad.jsonl"),
        (["good.json", "--config", "a", "--config", "b"], "only once"),
        (["p.py", "--mode", "native"], "--mode both"),
    ],
)
def test_bad_input_exits_with_2_and_runs_nothing(dsh, write, args, message):
    call = json.dumps({"name": "shell", "arguments": {"command": "touch ran"}})
    write("good.json", call)
    write("bad.jsonl", f"{call}\n{{")
    write("p.py", "await tools.shell(command='touch ran')")
    done = dsh("run", *args, "--shell", "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert not os.path.exists("ran")
    assert pathlib.Path("bad.jsonl").read_text() == f"{call}\n{{"


def test_a_log_that_fails_midway_stops_the_batch_with_a_message(dsh, write):
    tools = """
        import os, resource
        from dsh_sched import tool

        @tool
        def fill_the_disk() -> None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("l.jsonl"), -1))
    """
    batch = write("b.json", [{"name": "fill_the_disk"}, {"name": "shell", "arguments": {"command": "touch ran"}}])
    done = dsh("run", batch, "--shell", "--log", "l.jsonl", "--tools", write("t.py", tools))
    assert (done.returncode, done.stderr) == (2, "dsh-sched: l.jsonl: File too large\n")
    assert not os.path.exists("ran")


def test_a_reader_that_has_left_disturbs_no_call(dsh, write):
    reader, writer = os.pipe()
    os.close(reader)
    calls = [{"name": "shell", "arguments": {"command": f"touch {name}"}} for name in "ab"]
    with open(writer) as pipe:
        done = dsh("run", write("b.json", calls), "--shell", stdout=pipe)
    assert (done.returncode, done.stderr, os.path.exists("b")) == (141, "", True)


def test_a_message_reaches_the_servers_of_both_config_forms(dsh, write):
    pytest.importorskip("mcp")
    server = """
        from mcp.server import MCPServer
        server = MCPServer("sums")

        @server.tool()
        def add(a: int, b: int) -> int:
            return a + b

        server.run()
    """
    write("server.py", server)
    command, *args = [*warm.python(warm.MCP), "server.py"]
    write("dsh.toml", f"[mcp.one]\ncommand = {command!r}\nargs = {args}")
    write("mcp.json", {"mcpServers": {"two": {"command": command, "args": args}}})
    blocks = [{"type": "tool_use", "id": n, "name": f"{n}__add", "input": {"a": 1, "b": 2}} for n in ("one", "two")]
    message = write("m.json", {"role": "assistant", "content": blocks})
    done = dsh("run", message, "--json", "--config", "dsh.toml", "--mcp-config", "mcp.json")
    assert [result.get("value") for result in results(done)] == [{"result": 3}] * 2


def test_tools_lists_what_the_flags_give(dsh, examples):
    listing = dsh("tools", "--tools", examples / "my_tools.py", "--config", examples / "dsh.toml").stdout
    names = re.findall(r"^(\w+)\(", listing, re.MULTILINE)
    assert sorted(names) == ["glob", "grep", "median", "read_file", "read_spill", "run_code", "wait"]
    assert "median(numbers)\n    Find the middle of some numbers.\n" in listing
    schemas = {tool["name"]: tool for tool in json.loads(dsh("tools", "--json", "--shell").stdout)["tools"]}
    assert schemas["shell"]["parameters"]["required"] == ["command"]


def test_the_sdk_prompt_is_python_that_declares_the_tools(dsh):
    prompt = dsh("tools", "--sdk", "--write").stdout
    compile(prompt, "prompt", "exec")
    assert "def edit_file(" in prompt


def test_doctor_tells_a_confined_sandbox_from_an_unconfined_one(dsh, write):
    confined = dsh("doctor")
    assert (confined.returncode, "ok     cannot read a file" in confined.stdout) == (0, True)
    loose = dsh("doctor", "--config", write("dsh.toml", "sandbox.confinement = 'process'"))
    assert (loose.returncode, "FAILED cannot read a file" in loose.stdout) == (1, True)


def test_the_demo_reads_every_module_and_logs_every_sub_call(examples, tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    shown = subprocess.check_output([sys.executable, examples / "demo.py"], encoding="utf-8", env=environment)
    modules = sorted(pathlib.Path(asyncio.__file__).parent.glob("*.py"))
    events = list(read_log(shown.split()[-1]))
    sub_calls = [event["data"] for event in events if event["type"] == "tool/ptc-dispatch"]
    _, *reads, _, waiting, written = sub_calls
    assert sorted(call["arguments"]["path"] for call in reads) == [module.name for module in modules]
    assert (waiting["error"]["code"], written["isError"]) == ("SUSPENDED", False)
    assert waiting["arguments"] == written["arguments"]
    assert "The second process ran only: write_file." in shown
    assert "exclusive" in [event["data"]["mode"] for event in events if event["type"] == "tool/call"][1:4]
    produced, sent = (int(figure.replace(",", "")) for figure in re.findall(r"([\d,]+) bytes", shown))
    assert produced > sum(module.stat().st_size for module in modules) / 2 > 100 * sent


def test_a_failure_that_a_flag_or_an_import_would_mend_says_so_once(dsh, write):
    tools = """
        from dsh_sched import tool

        @tool
        async def nap() -> None:
            import asyncio
            await asyncio.sleep(0.01)
    """
    calls = [{"name": name} for name in ("write_file", "write_file", "shell", "nap")]
    errors = dsh("run", write("calls.json", calls), "--tools", write("naps.py", tools)).stderr
    assert [errors.count(advice) for advice in ("flag --write", "flag --shell", "put `import asyncio`")] == [1, 1, 1]
    assert "RuntimeError: no running event loop" in errors
