"""Whole files as each client documents them. The samples are model-written."""

import json
import os
import sys

import pytest

from dsh_sched.cli.config import read_config, read_mcp_config
from dsh_sched.cli.errors import InputError
from dsh_sched.mcp import ServerConfig, parse_servers

URL = "http://127.0.0.1:1/mcp"
LOCAL = {"command": "x", "args": ["-v"], "env": {"KEY": "k"}}
AS_LOCAL = ServerConfig(command="x", args=("-v",), env={"KEY": "k"})
AS_REMOTE = ServerConfig(url=URL, headers={"Authorization": "Bearer k"})


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KEY", "k")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CLAUDE_PROJECT_DIR", raising=False)

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8", newline="")
        return str(path)

    return write


def remote(header, key="url", **more):
    return {key: URL, "headers": {"Authorization": f"Bearer {header}"}, **more}


ENTRIES = {
    "VS Code": (
        {**LOCAL, "env": {"KEY": "${env:KEY}", "GONE": None}, "dev": {}, "sandboxEnabled": False, "sandbox": {}},
        remote("${env:KEY}", type="http", gallery=True, version="1.0.0"),
    ),
    "Claude Code": ({**LOCAL, "alwaysLoad": True}, remote("${KEY}", type="http", oauth={}, headersHelper="x.sh")),
    "Cursor": ({"command": "x", "args": ["-v"], "envFile": ".env"}, remote("${env:KEY}", auth={})),
    "Windsurf": ({**LOCAL, "disabled": False}, remote("${file:~/token}", "serverUrl")),
    "Zed": ({**LOCAL, "source": "custom", "enabled": True, "remote": False}, remote("k", timeout=60)),
    "older Zed": ({"command": {"path": "x", "args": ["-v"], "env": {"KEY": "k"}}, "settings": {}}, remote("k")),
    "Gemini CLI": (
        {**LOCAL, "env": {"KEY": "$KEY"}, "trust": True},
        remote("$KEY", "httpUrl", authProviderType="google_credentials"),
    ),
    "Cline": ({"transport": {"type": "stdio", **LOCAL}}, remote("k", type="streamableHttp", env={"A": "b"})),
    "Copilot": ({**LOCAL, "type": "local", "tools": ["*"]}, remote("${KEY}", type="http", tools=["*"])),
    "OpenCode": (
        {"type": "local", "command": ["x", "-v"], "environment": {"KEY": "{env:KEY}"}},
        remote("{file:~/token}", type="remote", oauth=False),
    ),
    "Codex": (
        {"command": "x", "args": ["-v"], "env_vars": ["KEY", "NO_KEY"], "required": True},
        {"url": URL, "bearer_token_env_var": "KEY", "env_http_headers": {"X-Extra": "NO_KEY"}},
    ),
    "by hand": ({**LOCAL, "_comment": "Ours", "url": "", "cwd": ""}, remote("k", **{"//": "Theirs"})),
}


@pytest.mark.parametrize("client", ENTRIES)
def test_each_clients_entries_mean_the_same_servers(write, client):
    write(".env", "\ufeff# A comment\r\nexport KEY='k'\r\n\r\n")
    write("home/token", "k\n")
    assert parse_servers(dict(zip("ab", ENTRIES[client], strict=True))) == {"a": AS_LOCAL, "b": AS_REMOTE}


@pytest.mark.parametrize(
    ("entry", "fields"),
    [
        ({"command": "x", "tools": ["a"]}, {"command": "x", "include_tools": ["a"]}),
        ({"command": "x", "tool_timeout_sec": 1.5}, {"command": "x", "timeout_ms": 1500}),
        ({"url": URL, "type": "Streamable HTTP", "timeout_ms": "1500"}, {"url": URL, "timeout_ms": 1500}),
        ({"command": "x", "env": {"A": 0.5}}, {"command": "x", "env": {"A": "0.5"}}),
        ({"command": "x", "env": {"A": "pa$KEY", "B": "$NO"}}, {"command": "x", "env": {"A": "pa$KEY", "B": "$NO"}}),
        ({"command": f"'{sys.executable}' -m 'a b'"}, {"command": sys.executable, "args": ("-m", "a b")}),
        ({"command": "/my apps/x"}, {"command": "/my apps/x"}),
    ],
)
def test_an_entry_keeps_its_meaning(entry, fields):
    assert parse_servers({"s": entry}) == {"s": ServerConfig(**fields)}


def test_the_predefined_variables_and_the_home_folder(tmp_path):
    written = ["${workspaceFolder}${/}a", "${workspaceFolderBasename}", "${CLAUDE_PROJECT_DIR:-.}", "${userHome}"]
    written += ["~/a", "--dir=~/a", "~", "HEAD~", "~1.2", "a ~/b"]
    (server,) = parse_servers({"s": {"command": "x", "args": written}}, workspace="work").values()
    work, home = tmp_path / "work", tmp_path / "home"
    expected = [work / "a", "work", work, home, home / "a", f"--dir={home}/a", home, "HEAD~", "~1.2", "a ~/b"]
    assert list(server.args) == list(map(str, expected))


def test_env_comes_before_its_file_whose_path_starts_at_the_config(write):
    write("sub/.env", "A=file\nB=${KEY}\nC\n")
    config = write("sub/dsh.toml", "[mcp.s]\ncommand = 'x'\nenv_file = '.env'\nenv.A = 'entry'")
    assert read_config(config).servers["s"].env == {"A": "entry", "B": "${KEY}"}


@pytest.mark.parametrize(
    ("entry", "words", "is_mistake"),
    [
        ({"command": "x", "env": {"A": "${input:api-key}"}}, "write ${env:API_KEY} in its place", False),
        ({"command": "${command:python.interpreterPath}"}, "only an editor can fill in", False),
        ({"command": "x", "sandboxEnabled": True}, "asks for a sandbox", False),
        ({"source": "extension", "settings": {}}, "give its 'command' or 'url'", False),
        ({"command": "x", "envFile": "gone.env"}, "gone.env: No such file", True),
        ({"command": "x", "args": ["${NO_KEY}"]}, "'NO_KEY', which is not set", True),
        ({"command": "x", "exlude_tools": ["rm"]}, "did you mean 'exclude_tools'", True),
        ({"type": "ws", "url": "ws://127.0.0.1:1"}, "'type' must be", True),
        ("A comment", "must be a table", True),
    ],
)
def test_an_entry_that_cannot_be_used_costs_only_itself(caplog, entry, words, is_mistake):
    assert parse_servers({"bad": entry, "good": LOCAL}) == {"good": AS_LOCAL}
    (warning,) = caplog.messages
    assert warning.startswith("MCP server 'bad': it is left out") and words in warning
    if is_mistake:
        with pytest.raises(ValueError, match="'bad'"):
            parse_servers({"bad": entry})
    else:
        assert parse_servers({"bad": entry}) == {}


@pytest.mark.parametrize(
    ("written", "oauth"),
    [
        (
            {"oauth": {"clientId": "1", "callbackPort": 81}},
            {"client_id": "1", "redirect_uri": "http://localhost:81/callback"},
        ),
        ({"auth": {"CLIENT_ID": "1", "CLIENT_SECRET": "${NONE:-s}"}}, {"client_id": "1", "client_secret": "s"}),
        ({"oauth": {"enabled": True, "scope": "read list"}}, {"scopes": ("read", "list")}),
        ({"scopes": ["read"]}, {"scopes": ("read",)}),
    ],
)
def test_a_sign_in_keeps_the_client_and_the_scopes_that_were_written(written, oauth, caplog):
    assert parse_servers({"s": {"url": URL, **written}}) == {"s": ServerConfig(url=URL, oauth=oauth)}
    assert caplog.messages == []


def test_a_sign_in_that_we_cannot_do_is_pointed_out(caplog):
    assert parse_servers({"s": {"url": URL, "headersHelper": "x.sh"}}) == {"s": ServerConfig(url=URL)}
    assert "put a token in 'headers'" in caplog.text


@pytest.mark.parametrize(
    "keys",
    [
        "mcpServers",
        "servers",
        "mcp/servers",
        "mcp.servers",
        "settings/mcp/servers",
        "customizations/vscode/mcp/servers",
        "context_servers",
        "amp.mcpServers",
        "mcp",
    ],
)
def test_the_servers_are_found_under_each_clients_key(write, keys):
    document = {"s": LOCAL}
    for key in reversed(keys.split("/")):
        document = {key: document}
    assert read_mcp_config(write("settings.json", {"theme": "dark", **document})) == {"s": AS_LOCAL}


def test_codexs_file_is_toml(write):
    text = "model = 'm'\n[mcp_servers.s]\ncommand = 'x'\nargs = ['-v']\nenv.KEY = 'k'"
    assert read_mcp_config(write("config.toml", text)) == {"s": AS_LOCAL}


def test_a_server_that_its_file_turns_off_elsewhere_stays_off(write, tmp_path):
    servers = dict.fromkeys("abc", LOCAL)
    gemini = {"mcpServers": servers, "mcp": {"allowed": ["a", "b"], "excluded": ["b"]}}
    assert list(read_mcp_config(write("settings.json", gemini))) == ["a"]
    here = {"mcpServers": {"d": LOCAL}, "disabledMcpServers": ["b"]}
    claude = {"mcpServers": servers, "projects": {str(tmp_path): here, "/other": {"mcpServers": {"e": LOCAL}}}}
    assert list(read_mcp_config(write("home/.claude.json", claude))) == ["a", "c", "d"]


@pytest.mark.parametrize(
    ("path", "workspace", "cwd"),
    [
        ("project/.vscode/mcp.json", "project", "project"),
        ("project/.mcp.json", "project", "project"),
        ("home/.cursor/mcp.json", "root", None),
        ("elsewhere/servers.json", "root", None),
    ],
)
def test_the_workspace_is_the_files_project_or_else_the_root(write, path, workspace, cwd):
    document = {"mcpServers": {"s": {"command": "x", "args": ["${workspaceFolder}"]}}}
    server = read_mcp_config(write(path, document), "root")["s"]
    assert (server.args, server.cwd) == ((os.path.abspath(workspace),), cwd and os.path.abspath(cwd))


COMMENTED = """\ufeff// The "servers", {of ours}.\r
{"servers": {\r
    /* "s": {"command": "y"},\r
    */\r
    "s": {"command": "x", "args": ["a//b", "/* c */", "d,]", "\\ud83d\\ude00",\r
    ],},\r
    MORE\r
},} // The end."""


def test_comments_and_trailing_commas_are_passed_over_except_in_strings(write):
    args = ("a//b", "/* c */", "d,]", "\U0001f600")
    assert read_mcp_config(write("mcp.json", COMMENTED.replace("MORE", ""))) == {
        "s": ServerConfig(command="x", args=args)
    }


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ('"t" {}', "line 7: not valid JSON: Expecting ':' delimiter"),
        ('"t": {"command": "C:\\dir"}', r"line 7: not valid JSON: Invalid \\escape"),
        ("\u201ct\u201d: {}", "line 7: not valid JSON: Expecting property name .* at '\u201ct"),
        ('"t": {', "line 8: not valid JSON: .* at the end"),
    ],
)
def test_a_syntax_error_is_given_the_line_that_it_has_among_the_comments(write, more, message):
    with pytest.raises(InputError, match=message):
        read_mcp_config(write("mcp.json", COMMENTED.replace("MORE", more)))
