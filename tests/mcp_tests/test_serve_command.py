"""``dsh-sched serve`` as a process: in front of real servers, and on raw pipes."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys

import mcp_types as types
import pytest
import trio
from mcp import Client, StdioServerParameters, stdio_client

import warm
from dsh_sched import open_runtime
from dsh_sched.mcp import ServerConfig, mount
from mcp_tests.rig import PATIENT_MS, call, is_alive, json_lines, program, until

SERVE = ["-m", "dsh_sched.cli", "serve", "--log", "log.jsonl"]
TOOLS = """
import atexit, os, pathlib, subprocess, sys, time
import trio
from dsh_sched import tool

print("noise on import")
atexit.register(print, "noise at exit")
seen = []

@tool
def noisy() -> str:
    print("noise from print")
    os.write(1, b"noise from the descriptor")
    subprocess.run([sys.executable, "-c", "print('noise from a child', open(0).read())"])
    return sys.stdin.read() + "done é"

@tool
async def push(n: int) -> list[int]:
    seen.append(n)
    return seen

@tool
async def slow() -> None:
    try:
        pathlib.Path("started").touch()
        await trio.sleep_forever()
    finally:
        with trio.CancelScope(shield=True):
            await trio.sleep(0.1)
        pathlib.Path("drained").touch()

@tool
async def flood() -> str:
    return "x" * 1_000_000

@tool
def leave() -> None:
    sys.exit(0)
"""
LOOK_AROUND = """
import os, sys
from mcp.server import MCPServer
server = MCPServer("look", log_level="ERROR")

@server.tool()
def look() -> str:
    return " | ".join([sys.argv[1], os.environ["TOKEN"], os.getcwd()])

server.run()
"""
EDITORS_FILE = """{
    // Ours.
    "servers": {
        "asks": {"type": "http", "url": "http://127.0.0.1:1/", "headers": {"X-Key": "${input:api-key}"}},
        "local": {
            "command": PYTHON, /* The venv's. */
            "args": ["~/server.py", "${workspaceFolder}/data",],
            "envFile": "${workspaceFolder}/.env",
            "connect_timeout_ms": 120000,
        },
    },
    "inputs": [{"id": "api-key", "type": "promptString"}],
}"""


def served(folder, servers, *flags, **options):
    (folder / "servers.json").write_text(json.dumps({"mcpServers": servers}))
    python, *arguments = [*warm.python(warm.MCP), *SERVE, "--mcp-config", "servers.json", *flags]
    return Client(StdioServerParameters(command=python, args=arguments, cwd=folder), **options)


def python_server(*args):
    return {"command": sys.executable, "args": args, "connect_timeout_ms": PATIENT_MS}


def logged(folder, kind):
    return [event["data"] for event in json_lines(folder / "log.jsonl") if event["type"] == kind]


class Pipes:
    """A client that writes its own frames."""

    def __init__(self, process):
        self.process = process
        self._count = 0

    def send(self, method, **params):
        self._count += 1
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", "id": self._count, "method": method, "params": params}))
        self.process.stdin.write("\r\n")
        self.process.stdin.flush()

    def call(self, name, **arguments):
        self.send("tools/call", name=name, arguments=arguments)

    def receive(self):
        return json.loads(self.process.stdout.readline())


@contextlib.contextmanager
def raw_server(folder, *, is_warm=True):
    (folder / "tools.py").write_text(TOOLS, encoding="utf-8")
    python = warm.python(warm.MCP) if is_warm else [sys.executable]
    command = [*python, *SERVE, "--tools", "tools.py", "--mode", "native"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(command, cwd=folder, env=environment, encoding="utf-8", **pipes) as process:
        try:
            client = Pipes(process)
            client.send(
                "initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "", "version": ""}
            )
            assert client.receive()["result"]["serverInfo"]["name"] == "dsh-sched"
            process.stdin.write('{"jsonrpc": "2.0", "method": "notifications/initialized"}\n\nnot JSON\n')
            yield client
        finally:
            process.kill()


@pytest.mark.skipif(not shutil.which("git"), reason="mcp-server-git needs the git program")
@pytest.mark.parametrize("era", ["legacy", "auto"])
async def test_one_program_joins_data_from_the_real_git_and_time_servers(tmp_path, era):
    git = ["git", "-C", str(tmp_path), "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    for subject, clock in [("Dawn", "05:30"), ("Dusk", "18:45")]:
        commit = ["commit", "-q", "--no-gpg-sign", "--allow-empty", "-m", subject, f"--date=2024-03-01T{clock}:00Z"]
        subprocess.run([*git, *commit], check=True)
    servers = {
        "git": python_server(*warm.python(warm.MCP)[1:], "-m", "mcp_server_git", "--repository", str(tmp_path)),
        "time": python_server(*warm.python(warm.MCP)[1:], "-m", "mcp_server_time"),
        "gone": {"command": str(tmp_path / "no-such-server")},
    }
    code = rf"""
import re
log = await tools.git__git_log(repo_path={str(tmp_path)!r})
commits = re.findall(r"Date: \S+ (\d\d:\d\d).*\nMessage: (\w+)", log)
times = await asyncio.gather(*(
    tools.time__convert_time(source_timezone="UTC", time=clock, target_timezone="Asia/Tokyo") for clock, _ in commits
))
return {{subject: time["target"]["datetime"][11:16] for (_, subject), time in zip(commits, times)}}
"""
    async with served(tmp_path, servers, "--root", ".", mode=era) as client:
        run_code, search = (await client.list_tools()).tools
        assert max(len(run_code.description), len(search.description)) <= 2048
        assert {"git__git_log", "time__convert_time", "read_file"} <= set(search.description.split())
        (found,) = (await client.call_tool(search.name, {"query": "git__git_log time__convert_time"})).content
        assert "async def git__git_log(" in found.text and "async def time__convert_time(" in found.text
        result = await client.call_tool("run_code", program(code))
    assert not result.is_error, result.content
    assert json.loads(result.content[0].text) == {"Dawn": "14:30", "Dusk": "03:45"}
    assert [data["name"] for data in logged(tmp_path, "tool/ptc-dispatch")] == [
        "git__git_log",
        *["time__convert_time"] * 2,
    ]


async def test_a_flag_gives_room_for_the_declarations_and_then_there_is_no_search(tmp_path):
    async with served(tmp_path, {}, "--root", ".", "--max-description-chars", "20000") as client:
        (run_code,) = (await client.list_tools()).tools
    assert len(run_code.description) > 2048 and "async def read_file(" in run_code.description


async def test_without_a_root_there_are_no_file_tools(tmp_path):
    async with served(tmp_path, {}, "--mode", "native") as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["read_spill"]


async def test_the_instructions_for_files_and_a_session_fit_in_the_description(tmp_path):
    async with served(tmp_path, {}, "--root", ".", "--files", "--write", "--session") as client:
        run_code, _ = (await client.list_tools()).tools
    assert "/workspace" in run_code.description and run_code.description.endswith("tools: Tools\n")


async def test_with_a_session_a_clients_programs_share_their_variables(tmp_path):
    async with served(tmp_path, {}, "--session") as client:
        run_code = (await client.list_tools()).tools[0]
        await client.call_tool("run_code", {"description": "d", "code": "n = 41"})
        result = await client.call_tool("run_code", {"description": "d", "code": "n + 1"})
    assert "kept for the next program" in run_code.description and "fresh" in run_code.input_schema["properties"]
    assert result.content[0].text == "42"


async def test_an_editors_file_starts_its_servers_as_the_editor_would(tmp_path):
    project = tmp_path / "project"
    (project / ".vscode").mkdir(parents=True)
    (project / ".env").write_bytes(b"\xef\xbb\xbfTOKEN='t ${x}'\r\n")
    (tmp_path / "server.py").write_text(LOOK_AROUND)
    (project / ".vscode" / "mcp.json").write_text(EDITORS_FILE.replace("PYTHON", json.dumps(sys.executable)))
    arguments = [*SERVE, "--mode", "native", "--mcp-config", "project/.vscode/mcp.json"]
    process = StdioServerParameters(command=sys.executable, args=arguments, cwd=tmp_path, env={"HOME": str(tmp_path)})
    with open(tmp_path / "errors", "w") as errors:
        async with Client(stdio_client(process, errors)) as client:
            seen = (await client.call_tool("local__look")).content[0].text
    assert seen == f"{project}/data | t ${{x}} | {project}"
    (warning,) = (tmp_path / "errors").read_text().splitlines()
    assert "'asks'" in warning and "write ${env:API_KEY}" in warning


FILESYSTEM_SERVER = os.path.join(sys.prefix, "node_modules", ".bin", "mcp-server-filesystem")


@pytest.mark.skipif(
    not os.path.exists(FILESYSTEM_SERVER),
    reason="@modelcontextprotocol/server-filesystem is not installed; make test installs it where npm is",
)
async def test_every_tool_of_the_real_filesystem_server_mounts(tmp_path):
    command = FILESYSTEM_SERVER
    async with Client(StdioServerParameters(command=command, args=[str(tmp_path)])) as direct:
        offered = [f"fs__{tool.name}" for tool in (await direct.list_tools()).tools]
    servers = {"fs": ServerConfig(command=command, args=[str(tmp_path)], connect_timeout_ms=PATIENT_MS)}
    async with open_runtime(mode="ptc") as scope, mount(scope, servers) as problems:
        assert (problems, [schema.name for schema in scope.schemas()]) == ([], [*offered, "run_code"])
        path = str(tmp_path / "note.txt")
        code = f"""
_, read = await asyncio.gather(
    tools.fs__write_file(path={path!r}, content="hello"), tools.fs__read_text_file(path={path!r})
)
return read["content"]
"""
        assert (await call(scope, "run_code", **program(code))).text == "hello"


@pytest.mark.parametrize(("era", "remote"), [("legacy", "stdio-2026"), ("auto", "stdio-2025")], indirect=["remote"])
async def test_approval_and_cancellation_pass_through_a_program_to_the_server_behind(tmp_path, era, remote):
    asked = []

    async def user(context, params):
        asked.append(params.message)
        return types.ElicitResult(action="accept")

    (tmp_path / "rules.toml").write_text('[permissions]\nask = ["s__act"]\n')
    servers = {"s": python_server(*remote.args)}
    async with served(tmp_path, servers, "--config", "rules.toml", mode=era, elicitation_callback=user) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.call_tool, "run_code", program("await tools.s__act(do='wait')"))
            (event,) = await until(lambda: remote.events("call"))
            nursery.cancel_scope.cancel()
        await until(lambda: remote.events("cancelled"))
        assert not (await client.call_tool("run_code", program("await tools.s__act()"))).is_error
    assert [message.splitlines()[0] for message in asked] == ["Allow s__act?"] * 2
    assert [data.get("error", {}).get("code") for data in logged(tmp_path, "tool/result")] == ["ABORTED", None]
    await until(lambda: not is_alive(event["pid"]))


def test_standard_output_carries_only_protocol_and_requests_keep_their_order(tmp_path):
    with raw_server(tmp_path, is_warm=False) as client:
        client.call("noisy")
        for n in range(50):
            client.call("push", n=n)
        answers = {}
        while len(answers) < 51:
            if "result" in (frame := client.receive()):
                answers[frame["id"]] = frame["result"]["content"][0]["text"]
        output, errors = client.process.communicate()
    assert answers[2] == "done é"
    assert json.loads(answers[52]) == list(range(50))
    assert (output, errors.count("noise"), client.process.returncode) == ("", 5, 0)


@pytest.mark.parametrize(
    ("stop", "code"), [("end of input", 0), (signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGHUP, 129)]
)
def test_a_stop_drains_the_running_call_and_logs_an_answer_for_each(tmp_path, stop, code):
    with raw_server(tmp_path) as client:
        client.call("slow")
        client.call("push", n=1)
        trio.run(until, lambda: (tmp_path / "started").exists() and len(logged(tmp_path, "tool/requested")) == 2)
        client.process.stdin.close() if code == 0 else client.process.send_signal(stop)
        assert client.process.wait() == code
        assert "Traceback" not in client.process.stderr.read()
    assert (tmp_path / "drained").exists()
    assert {data["error"]["code"] for data in logged(tmp_path, "tool/result")} == {"ABORTED", "ABORTED_BEFORE_DISPATCH"}


@pytest.mark.parametrize(("fault", "code"), [("stops reading", 143), ("closes its end", 0), ("tool exits", 1)])
def test_the_server_ends_cleanly_when_it_can_serve_no_more(tmp_path, fault, code):
    with raw_server(tmp_path) as client:
        if fault == "closes its end":
            client.process.stdout.close()
        client.call("leave" if fault == "tool exits" else "flood")
        if fault == "stops reading":
            trio.run(until, lambda: logged(tmp_path, "tool/result"))
            client.process.terminate()
        assert client.process.wait() == code
        assert "Traceback" not in client.process.stderr.read()


async def test_a_large_print_is_spilled_and_the_sign_ins_are_never_served(home):
    (home / ".dsh-sched").mkdir()
    (home / ".dsh-sched" / "oauth.sqlite3").write_text("a token")
    (home / "note.txt").write_text("a note")
    async with served(home, {}, "--root", ".", "--mode", "both") as client:
        (preview,) = (await client.call_tool("run_code", {"code": "print('x' * 800_000, 'the end')"})).content
        assert len(preview.text) < 10_000 and "read_spill" in preview.text and "the end" in preview.text
        assert "a note" in (await client.call_tool("read_file", {"path": "note.txt"})).content[0].text
        refused = await client.call_tool("read_file", {"path": ".dsh-sched/oauth.sqlite3"})
        assert refused.is_error and "a token" not in refused.content[0].text
