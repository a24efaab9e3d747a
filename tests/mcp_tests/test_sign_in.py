"""Servers that need OAuth: signing in, staying signed in, and going without."""

import json
import stat
import subprocess
import webbrowser

import anyio
import httpx2
import pytest
from mcp.client.oauth import BrowserAuth
from mcp.shared.auth import OAuthClientInformationFull

import warm
from dsh_sched import ToolCall, aio, open_runtime
from dsh_sched.mcp import ServerConfig, login, logout, mount
from mcp_tests.oauth_server import oauth_server
from mcp_tests.rig import PATIENT_MS, SDK_STREAMS, call, code_of, odd_server, spec, until

pytestmark = [SDK_STREAMS, pytest.mark.usefixtures("home")]


def visit(url):
    httpx2.get(url, follow_redirects=True, timeout=None, trust_env=False, verify=False)


@pytest.fixture(autouse=True)
def browser(monkeypatch):
    """The pages that were opened."""
    opened = []
    monkeypatch.setattr(webbrowser, "open", lambda url: (opened.append(url), visit(url)))
    monkeypatch.setenv("BROWSER", "true")
    return opened


@pytest.fixture
def issuer():
    with oauth_server() as issuer:
        yield issuer


def server(issuer, **options):
    return ServerConfig(url=issuer.url, connect_timeout_ms=PATIENT_MS, **options)


@pytest.mark.parametrize(("backend", "legacy"), [("trio", False), ("asyncio", True)])
def test_a_server_that_needs_a_sign_in_costs_its_own_entry_and_joins_after_the_login(issuer, browser, backend, legacy):
    servers = {"my tracker": server(issuer, legacy=legacy), "other": odd_server({"tools/list": {"tools": [spec("t")]}})}

    async def main():
        runtime = aio.open_runtime() if backend == "asyncio" else open_runtime()
        async with runtime as scope, mount(scope, servers) as (problem,):
            assert problem.endswith("it needs a sign-in; run: dsh-sched login 'my tracker'")
            assert ([schema.name for schema in scope.schemas()], browser) == (["other__t"], [])
            await login("my tracker")
            await until(lambda: scope.get("my tracker__read"))
            assert (await call(scope, "my tracker__read")).value == "done"

    anyio.run(main, backend=backend)


async def test_tokens_are_refreshed_once_for_many_calls_and_the_new_ones_are_kept(issuer, browser):
    await login("s", server(issuer))
    for refreshes in (1, 2):
        async with open_runtime() as scope, mount(scope, {"s": server(issuer, parallel=True)}):
            issuer.access.clear()
            batch = await scope.run_batch([ToolCall("", "s__read") for _ in range(5)])
        assert [result.value for result in batch.results] == ["done"] * 5
        assert (len(issuer.ran), len(issuer.granted), len(browser)) == (5 * refreshes, 1 + refreshes, 1)


async def test_a_revoked_sign_in_fails_calls_with_the_command_until_the_next_login(issuer):
    await login("s", server(issuer))
    async with open_runtime() as scope, mount(scope, {"s": server(issuer)}):
        await issuer.revoke_token(None)
        for _ in range(3):
            result = await call(scope, "s__read")
            assert (code_of(result), result.text.endswith("run: dsh-sched login s")) == ("MCP_SIGN_IN_REQUIRED", True)
        assert issuer.ran == []
        await login("s")
        assert (await call(scope, "s__read")).value == "done"


async def test_a_login_asks_for_the_scopes_that_a_call_lacked(issuer):
    await login("s", server(issuer))
    async with open_runtime() as scope, mount(scope, {"s": server(issuer)}):
        assert "more rights; run: dsh-sched login s" in (await call(scope, "s__erase")).text
        assert (await call(scope, "s__read")).value == "done"
        await login("s")
        assert (await call(scope, "s__erase")).value == "done"
    assert (issuer.ran, issuer.granted) == (["read", "erase"], [["read"], ["read", "write"]])


async def test_mount_takes_an_auth_object_of_the_sdk_and_then_stores_nothing(issuer, home):
    async with open_runtime() as scope, mount(scope, {"s": server(issuer)}, auth={"s": BrowserAuth("app")}):
        assert (await call(scope, "s__read")).value == "done"
    assert list(home.iterdir()) == []


async def test_auth_must_name_a_server_with_a_url():
    servers = {"s": ServerConfig(command="true")}
    async with open_runtime() as scope:
        for auth, error in ((BrowserAuth("app"), TypeError), ({"s": None}, ValueError), ({"z": None}, ValueError)):
            with pytest.raises(error, match="auth"):
                await mount(scope, servers, auth=auth).__aenter__()


async def test_a_stored_sign_in_serves_only_its_own_url_and_yields_to_other_credentials(issuer):
    await login("s", server(issuer))
    with oauth_server() as other:
        servers = {"s": server(other), "keyed": server(issuer, headers={"Authorization": "x"}), "none": server(issuer)}
        async with open_runtime() as scope, mount(scope, servers, auth={"none": None}) as problems:
            assert ["dsh-sched login" in problems[0], "HTTP 401" in problems[1], "HTTP 401" in problems[2]] == [
                True
            ] * 3
    assert other.shown == issuer.shown == []


@pytest.mark.parametrize("remote", ["http-2026"], indirect=True)
async def test_a_server_that_needs_no_sign_in_leaves_nothing_in_the_home_folder(remote, home):
    async with remote.mounted() as scope:
        assert not (await call(scope, "s__act")).is_error
    assert list(home.iterdir()) == []


async def test_an_issuer_that_registers_no_clients_takes_the_one_in_the_config(free_tcp_port):
    redirect_uri = f"http://127.0.0.1:{free_tcp_port}/callback"
    oauth = {"client_id": "ours", "client_secret": "hush", "redirect_uri": redirect_uri, "scopes": ["read", "write"]}
    with oauth_server(registers=False) as issuer:
        issuer.clients["ours"] = OAuthClientInformationFull(
            client_id="ours",
            client_secret="hush",
            redirect_uris=[redirect_uri],
            scope="read write",
            token_endpoint_auth_method="client_secret_post",
        )
        with pytest.raises(ConnectionError, match=f"register an application with {issuer.address}"):
            await login("s", server(issuer))
        with pytest.raises(ConnectionError, match=f"names the issuer {issuer.address}"):
            await login("s", server(issuer, oauth=oauth))
        config = server(issuer, oauth={**oauth, "issuer": issuer.address})
        await login("s", config)
        issuer.access.clear()
        async with open_runtime() as scope, mount(scope, {"s": config}):
            assert (await call(scope, "s__erase")).value == "done"
    assert "hush" not in repr(config)


async def test_a_login_that_cannot_be_made_says_why(issuer, home):
    with pytest.raises(ValueError, match="no MCP server named 's' has asked"):
        await login("s")
    with pytest.raises(ValueError, match="takes no sign-in"):
        await login("s", ServerConfig(command="true"))
    issuer.consents = False
    with pytest.raises(ConnectionError, match="access_denied"):
        await login("s", server(issuer))
    (home / ".dsh-sched" / "oauth.sqlite3").write_text("damaged " * 100)
    with pytest.raises(ConnectionError, match=r"not a database.*\.dsh-sched"):
        await logout("s", server(issuer))


def test_the_command_signs_in_for_later_commands_keeps_the_tokens_private_and_signs_out(issuer, home, tmp_path):
    def run(*arguments):
        return subprocess.run([*warm.dsh_sched(warm.MCP), *arguments], cwd=tmp_path, capture_output=True, text=True)

    entry = {"url": issuer.url, "connect_timeout_ms": PATIENT_MS}
    (tmp_path / "servers.json").write_text(json.dumps({"mcpServers": {"s": entry}}))
    (home / ".dsh-sched").mkdir(mode=0o755)
    arguments = [*warm.dsh_sched(warm.MCP), "login", "s", "--mcp-config", "servers.json"]
    with subprocess.Popen(
        arguments, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        visit(process.stderr.readline().split()[-1])
        assert process.communicate() == (f"Signed in to s, at {issuer.address.removeprefix('http://')}.\n", "")
    assert [stat.S_IMODE(path.stat().st_mode) for path in sorted(home.rglob("*"))] == [0o700, 0o600]
    assert "s__read" in run("tools", "--mcp-config", "servers.json").stdout
    (token,) = issuer.refresh
    assert (run("logout", "s").returncode, issuer.refresh) == (0, {})
    assert token.encode() not in (home / ".dsh-sched" / "oauth.sqlite3").read_bytes()
