"""Server entries as users and other clients write them."""

import subprocess
import sys

import pytest

from dsh_sched import mcp, open_runtime
from dsh_sched.mcp import ServerConfig, mount, parse_servers

URL = "http://127.0.0.1:1/mcp"


@pytest.mark.parametrize(
    ("entry", "fields"),
    [
        ({"command": "x", "type": "stdio", "cwd": "/w", "disabled": False}, {"command": "x", "cwd": "/w"}),
        ({"command": "x", "args": None, "env": {}, "autoApprove": ["a"], "trust": True}, {"command": "x"}),
        ({"command": "x", "args": ["-p", 80]}, {"command": "x", "args": ("-p", "80")}),
        ({"command": "x", "env": {"N": 1, "ON": True}}, {"command": "x", "env": {"N": "1", "ON": "true"}}),
        ({"command": "x", "disabledTools": ["rm"]}, {"command": "x", "exclude_tools": ["rm"]}),
        ({"command": "x", "includeTools": []}, {"command": "x", "include_tools": []}),
        ({"command": "x", "parallel": {"a": False}}, {"command": "x", "parallel": {"a": False}}),
        ({"url": URL, "type": "streamable-http"}, {"url": URL}),
        ({"serverUrl": URL, "transportType": "streamableHttp"}, {"url": URL}),
        ({"url": URL, "type": "sse", "timeout_ms": 5}, {"url": URL, "sse": True, "timeout_ms": 5}),
        ({"url": URL, "headers": {"A": "Bearer ${KEY}"}}, {"url": URL, "headers": {"A": "Bearer ${k}"}}),
        (
            {"command": "x", "args": ["${env:KEY}", "${NO_KEY:-d}", "$KEY"]},
            {"command": "x", "args": ("${k}", "d", "$KEY")},
        ),
    ],
)
def test_an_entry_means_what_it_means_to_other_clients(entry, fields, monkeypatch):
    monkeypatch.setenv("KEY", "${k}")
    assert parse_servers({"s": entry}) == {"s": ServerConfig(**fields)}


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"comand": "x"}, "unknown key 'comand'; did you mean 'command'?"),
        ({"URL": URL}, "did you mean 'url'?"),
        ({"command": "x", "disable": True}, "did you mean 'disabled'?"),
        ({"command": "x", "zzz": {}}, "the keys are command, args"),
        ({}, "exactly one of 'command'"),
        ({"command": "x", "url": URL}, "exactly one of 'command'"),
        ("x --stdio", "must be a table"),
        ({"command": ["x", "-v"]}, "its arguments go in"),
        ({"command": "x", "args": "-v"}, "'args' must be a list"),
        ({"command": "x", "args": [1.10]}, "'args' must be a list of strings"),
        ({"command": "x", "env": ["A=secret"]}, "'env' must be a table"),
        ({"command": "x", "env": {"A": "${NO_KEY}"}}, "'env' uses the variable 'NO_KEY', which is not set"),
        ({"command": "x", "disabled": "true"}, "'disabled' must be true or false"),
        ({"command": "x", "headers": {"A": "b"}}, "'headers' applies only to a server with a 'url'"),
        ({"command": "x", "type": "http"}, "needs a 'url'"),
        ({"command": "x", "timeout_ms": 0}, "'timeout_ms' must be a positive number"),
        ({"command": "x", "timeout_ms": float("nan")}, "'timeout_ms' must be a positive number"),
        ({"command": "x", "timeout_ms": True}, "'timeout_ms' must be a positive number"),
        ({"command": "x", "parallel": ["a"]}, "'parallel' must be true, false, or a table"),
        ({"command": "x", "exclude_tools": "rm"}, "'exclude_tools' must be a list"),
        ({"command": "x", "excludeTools": ["a"], "disabledTools": ["b"]}, "keep one"),
        ({"url": "localhost:80"}, "starts with http://"),
        ({"url": "http://["}, "starts with http://"),
        ({"url": URL, "type": "ws"}, "'type' must be 'stdio', 'http' or 'sse'"),
        ({"url": URL, "headers": {"A": "secret\nB: c"}}, "one-line"),
    ],
)
def test_a_bad_entry_is_refused_by_name_with_a_way_out_and_no_secret(entry, words):
    with pytest.raises(ValueError, match=r"^MCP server 's': ") as raised:
        parse_servers({"s": entry})
    assert words in str(raised.value) and "secret" not in str(raised.value)


def test_a_disabled_server_is_not_read():
    assert parse_servers({"a": {"disabled": True, "command": "${NO_KEY}"}, "b": {"enabled": False}}) == {}


def test_a_timeout_of_unknown_unit_is_not_guessed(caplog):
    assert parse_servers({"s": {"command": "x", "timeout": 60}}) == {"s": ServerConfig(command="x")}
    assert "write 'timeout_ms'" in caplog.text


@pytest.mark.parametrize("name", ["git__hub", "git_", " ", "a\nb"])
def test_a_name_that_would_blur_whose_tool_is_whose_is_refused(name):
    with pytest.raises(ValueError, match=r"rename one|printable"):
        parse_servers({"git": {"command": "x"}, name: {"command": "x"}})


def test_a_configs_repr_shows_no_secret():
    configs = [ServerConfig(command="x", env={"A": "secret"}), ServerConfig(url=URL, headers={"A": "secret"})]
    assert "secret" not in repr(configs)


async def test_mount_points_plain_data_to_parse_servers():
    async with open_runtime() as scope:
        with pytest.raises(TypeError, match="parse_servers"):
            async with mount(scope, {"s": {"command": "x"}}):
                pass


def test_reading_a_config_does_not_load_the_sdk():
    code = "import sys, dsh_sched.mcp, dsh_sched.cli.serve; print('mcp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_exported_names():
    assert mcp.__all__ == ["ServerConfig", "login", "logout", "mount", "parse_servers", "serve"]
