import argparse
import os
import pathlib

import attrs
import pytest

from dsh_sched import SandboxConfig, ToolCall
from dsh_sched.cli.config import KEYS, read_config, read_mcp_config
from dsh_sched.cli.errors import InputError
from dsh_sched.cli.session import add_session_flags, open_session
from dsh_sched.log import read_log
from dsh_sched.mcp import ServerConfig


def session(*flags):
    parser = argparse.ArgumentParser()
    add_session_flags(parser)
    return open_session(parser.parse_args(flags), mode="native", approver=None)


def test_every_sandbox_field_can_be_set(write):
    defaults = attrs.asdict(SandboxConfig())
    values = {key: value + 1 for key, value in defaults.items() if isinstance(value, int)}
    values |= {"confinement": "process", "preload": ["shlex"], "seed": 1}
    assert values.keys() == defaults.keys()
    text = "[sandbox]\n" + "".join(f"{key} = {value!r}\n" for key, value in values.items())
    assert read_config(write("dsh.toml", text)).sandbox == SandboxConfig(**values)


def test_the_manual_names_every_key(examples):
    manual = "".join((examples.parent / "docs" / page).read_text("utf-8") for page in ("cli.md", "sandbox.md"))
    keys = [key for keys in KEYS.values() for key in keys]
    assert [key for key in keys if f"`{key}`" not in manual and f"`[{key}" not in manual] == []


def test_a_file_saved_on_windows_gives_the_same_settings(write, examples):
    clean = (examples / "dsh.toml").read_bytes()
    ours, theirs = (
        attrs.evolve(read_config(write("dsh.toml", data)), source=None)
        for data in (clean, b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n"))
    )
    assert ours == theirs
    assert ours.runtime == {"max_parallel": 8}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nmax_paralel = 2", "dsh.toml, line 2: unknown key 'max_paralel'; did you mean 'max_parallel'"),
        ("maxParallel = 2", "did you mean 'max_parallel'"),
        ("log_max_bytes = '1M'", "a whole number of at least 1"),
        ("log_keep = 3", "needs log_max_bytes"),
        ("fsync = true", "did you mean 'log_fsync'"),
        ("[permission]\ndeny = ['shell']", "line 1: .* did you mean 'permissions'"),
        ("[mcp_servers.git]\ncommand = 'x'", "did you mean 'mcp'"),
        ("[sandbox]\n# cpu = 1\ncpu = 2", r"line 3: unknown key 'cpu' in \[sandbox\]; did you mean 'cpu_ms'"),
        ("[permissions]\ndenny = []", "line 2: .* did you mean 'deny'"),
        ("[retry]\ntools = []\nattemps = 2", "line 3: .* did you mean 'attempts'"),
        ("[spill]\nmax_char = 2000", "did you mean 'max_chars'"),
        ("\n[mcp.git]\ncomand = 'x'", "line 2: MCP server 'git': .* did you mean 'command'"),
        ("[sandbox]\nmax_parallel = 2", "belongs at the top"),
        ("deny = ['shell']", r"belongs in \[permissions\]"),
        ("write = true", "use the flag --write"),
        ("max_parallel = 0", "line 1: max_parallel must be a whole number"),
        ("mode = 'fast'", "line 1: mode must be"),
        ("ordered_sub_calls = 'false'", "true or false"),
        ("log = 5", "log must be a path"),
        ("sandbox = true", "sandbox must be a table"),
        ("[[permissions]]\ndeny = ['shell']", "permissions must be a table"),
        ("[permissions]\ndeny = 'shell'", "line 2: deny must be a list of strings"),
        ("[permissions]\ndefault = 'never'", r"line 2: \[permissions\] default must be"),
        ("[sandbox]\nmemory_mb = '1'", r"line 2: \[sandbox\] memory_mb must be"),
        ("[retry]\nattempts = 2", "line 1: .* needs tools"),
        ("[spill]\nmax_chars = 3", r"line 2: \[spill\] max_chars must be"),
        ("\nmax_parallel =\u00a02", r"line 2: not valid TOML: .* '\\xa02'"),
    ],
)
async def test_a_bad_setting_is_refused_with_its_line_and_the_fix(write, text, message):
    with pytest.raises(InputError, match=message):
        async with session("--config", write("dsh.toml", text)):
            pass


async def test_a_flag_comes_before_the_config_and_the_config_before_the_default(write):
    write("conf/dsh.toml", "mode = 'both'\nlog = 'config.jsonl'")
    async with session("--config", "conf/dsh.toml", "--mode", "native", "--log", "flag.jsonl") as scope:
        assert scope.mode == "native"
    assert [path.name for path in pathlib.Path().rglob("*.jsonl")] == ["flag.jsonl"]
    async with session("--config", "conf/dsh.toml") as scope:
        assert scope.mode == "both"
    assert os.path.exists("conf/config.jsonl")


@pytest.mark.parametrize("fsync", [True, False])
async def test_the_log_is_forced_to_disk_only_on_request(write, monkeypatch, fsync):
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    async with session("--config", write("dsh.toml", f"log = 'l.jsonl'\nlog_fsync = {str(fsync).lower()}")) as scope:
        await scope.execute(ToolCall("a", "glob", {"pattern": "*"}))
    assert (len(synced) >= len(list(read_log("l.jsonl"))) > 0) is fsync


async def test_the_config_rotates_the_log(write):
    async with session("--config", write("dsh.toml", "log = 'l.jsonl'\nlog_max_bytes = 1\nlog_keep = 1")) as scope:
        for _ in range(5):
            await scope.execute(ToolCall("a", "glob", {"pattern": "*"}))
    assert len([name for name in os.listdir() if name.startswith("l.jsonl")]) == 2


async def test_the_policies_of_the_config_apply(write):
    write("big.txt", "a line of text\n" * 500)
    tools = """
        from dsh_sched import tool
        tries = []

        @tool
        def flaky() -> int:
            tries.append(1)
            return 1 // (len(tries) == 3)
    """
    config = """
        permissions.deny = ["gr*"]
        retry = {tools = ["flaky"], attempts = 3, delay_ms = 0}
        spill = {max_chars = 1000, directory = "spilt"}
    """
    calls = [
        ToolCall("a", "grep", {"pattern": "x"}),
        ToolCall("b", "flaky"),
        ToolCall("c", "read_file", {"path": "big.txt"}),
    ]
    async with session("--config", write("dsh.toml", config), "--tools", write("t.py", tools)) as scope:
        denied, retried, spilt = (await scope.run_batch(calls)).results
    assert denied.error.info.code == "PERMISSION_DENIED"
    assert retried.value == 1
    assert "read_spill" in spilt.text
    assert len(os.listdir("spilt")) == 1


@pytest.mark.parametrize("kind", ["deny", "ask", "allow"])
async def test_a_misspelt_tool_in_a_rule_is_an_error(write, kind):
    config = write("dsh.toml", f"[permissions]\n{kind} = ['shel']")
    with pytest.raises(InputError, match=rf"line 2.*{kind} names 'shel', which is no tool; the nearest is 'shell'"):
        async with session("--config", config, "--shell"):
            pass


async def test_a_rule_may_name_a_tool_whose_flag_is_off_or_whose_server_is_down(write, caplog):
    config = "permissions.deny = ['edit_file', 'down__send', 'other_*']\n[mcp.down]\ncommand = './absent'"
    async with session("--config", write("dsh.toml", config)) as scope:
        assert not (await scope.execute(ToolCall("", "glob", {"pattern": "*"}))).is_error
    assert "edit_file" not in caplog.text


@pytest.mark.parametrize("key", ["mcpServers", "servers"])
def test_another_clients_file_gives_its_servers(write, key):
    path = write("mcp.json", {"theme": "dark", key: {"git": {"command": "mcp-server-git", "args": ["-v"]}}})
    assert read_mcp_config(path) == {"git": ServerConfig(command="mcp-server-git", args=("-v",))}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", '"mcpServers"'),
        ('{"git": {"command": "x"}}', '"mcpServers"'),
        ('{"mcpServers": []}', "table of servers"),
        ('{"mcpServers": {\n"git": {"comand": "x"}}}', "mcp.json, line 2: .* did you mean 'command'"),
        ('{"mcpServers": {"git": {"command": "x"}, "git": {"command": "y"}}}', "'git' appears twice"),
        ('{"mcpServers": {"git": {"command": "y"}}}', "sets up MCP server 'git' differently"),
    ],
)
async def test_a_bad_server_file_is_refused(write, text, message):
    with pytest.raises(InputError, match=message):
        async with session("--mcp-config", write("mcp.json", text), "--config", write("c", "mcp.git.command = 'x'")):
            pass


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef (", "t.py, line 2: SyntaxError"),
        ("\n\nimport no_such_module", "t.py, line 3: ModuleNotFoundError"),
        ("raise SystemExit(0)", "t.py, line 1: SystemExit"),
        ("def plain(): ...", "t.py: it defines no tools"),
        ("from dsh_sched import tool\n@tool\ndef run_code() -> int: ...", "t.py: the tool name 'run_code' is reserved"),
    ],
)
async def test_a_bad_tools_file_is_refused(write, source, message):
    with pytest.raises(InputError, match=message):
        async with session("--tools", write("t.py", source)):
            pass


def test_a_servers_folder_is_relative_to_the_file_that_names_it(write, tmp_path):
    toml = write("sub/dsh.toml", '[mcp.git]\ncommand = "git-server"\ncwd = "repo"')
    servers = write("sub/servers.json", {"mcpServers": {"git": {"command": "git-server", "cwd": "repo"}}})
    assert read_config(toml).servers["git"].cwd == read_mcp_config(servers)["git"].cwd == str(tmp_path / "sub/repo")


@pytest.mark.parametrize("flags", [["--write"], ["--mode", "ptc"]])
async def test_a_pattern_that_only_its_case_keeps_from_a_tool_is_an_error(write, flags):
    config = write("dsh.toml", "[permissions]\nask = ['Write_*']")
    with pytest.raises(InputError, match=r"line 2.*'Write_\*', which is no tool; the nearest is 'write_file'"):
        async with session("--config", config, *flags):
            pass


async def test_the_redact_table_blanks_matches_and_needs_patterns(write):
    write("notes.txt", "key sk-live42")
    async with session("--config", write("dsh.toml", "[redact]\npatterns = ['sk-\\w+']")) as scope:
        assert (await scope.execute(ToolCall("", "read_file", {"path": "notes.txt"}))).value["text"] == "key *********"
    for table, message in [("", "needs patterns"), ("patterns = ['(']", "line 2.*no regular expression")]:
        with pytest.raises(InputError, match=message):
            async with session("--config", write("dsh.toml", f"[redact]\n{table}")):
                pass


async def test_the_files_that_servers_take_credentials_from_are_out_of_reach(write):
    for name in ("a.txt", "b.txt", "c.txt", "d.txt", "plain.txt"):
        write(name, "T=canary")
    config = "[mcp.t]\ncommand = './absent'\nenv_file = 'a.txt'\nenv = {A = '${file:b.txt}'}"
    off = {"command": "x", "disabled": True, "envFile": "${workspaceFolder}/c.txt", "args": ["{file:./d.txt}"]}
    flags = ["--config", write("dsh.toml", config), "--mcp-config", write("other.json", {"mcpServers": {"off": off}})]
    async with session(*flags) as scope:
        found = await scope.execute(ToolCall("", "grep", {"pattern": "canary"}))
    assert [match["path"] for match in found.value["matches"]] == ["plain.txt"]
