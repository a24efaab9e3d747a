import os
import signal
import sys

import pytest
import trio

from dsh_sched import AbortSignal, ToolCall, open_runtime
from dsh_sched.workspace import workspace_tools

# The child ignores SIGTERM, and holds the pipe "alive" open for as long as it lives.
STUBBORN = "trap '' TERM; exec 3>alive; sleep 600 & exec 3>&-; echo begun; echo >&2; touch ready; "


@pytest.fixture
def child_is_gone(root):
    os.mkfifo(root / "alive")
    pipe = os.open(root / "alive", os.O_RDONLY | os.O_NONBLOCK)

    async def child_is_gone():
        with trio.fail_after(60):
            await trio.lowlevel.wait_readable(pipe)
        return os.read(pipe, 1) == b""

    yield child_is_gone
    os.close(pipe)


async def test_a_command_runs_at_the_root_and_its_exit_code_is_a_value(root, call):
    result = await call("shell", command=r"pwd -P; printf 'bad \377' >&2; exit 3")
    assert result.value == {"exit_code": 3, "stdout": f"{root.resolve()}\n", "stderr": "bad \ufffd", "truncated": False}
    assert result.text == f"{root.resolve()}\n[stderr]\nbad \ufffd\n[Exit code 3.]"


async def test_a_command_does_not_get_the_hosts_input(call):
    kept, (reader, writer) = os.dup(0), os.pipe()
    os.write(writer, b"for the host")
    os.close(writer)
    os.dup2(reader, 0)
    try:
        assert (await call("shell", command="cat")).value["stdout"] == ""
    finally:
        os.dup2(kept, 0)
        os.close(kept)
        os.close(reader)


async def test_a_flood_keeps_its_two_ends(call):
    result = await call("shell", command="echo first; yes | head -c 20000000; echo last; seq 500000 >&2")
    stdout = result.value["stdout"]
    assert result.value["truncated"]
    assert (stdout[:6], stdout[-5:]) == ("first\n", "last\n")
    assert f"{20_000_011 - 2**20:,} bytes left out" in stdout
    assert len(result.text) < 50_000
    assert result.text.endswith("500000\n[Exit code 0.]")


async def test_a_timeout_kills_the_group_and_keeps_the_output(call, child_is_gone):
    result = await call("shell", command=STUBBORN + "wait", timeout_ms=2_000)
    assert result.error.info.code == "TOOL_TIMEOUT"
    assert "begun" in result.text
    assert await child_is_gone()


@pytest.mark.parametrize("by", ["signal", "scope"])
async def test_cancellation_kills_the_group(root, runtime, child_is_gone, by):
    abort = AbortSignal()
    with trio.CancelScope() as scope:
        async with runtime.open_batch(signal=abort) as batch:
            batch.submit(ToolCall("", "shell", {"command": STUBBORN + "wait"}))
            while not (root / "ready").exists():
                await trio.sleep(0.01)
            abort.abort() if by == "signal" else scope.cancel()
    assert batch.results[0].error.info.code == "ABORTED"
    assert await child_is_gone()


async def test_a_background_child_neither_holds_up_the_call_nor_outlives_it(call, child_is_gone):
    assert (await call("shell", command=STUBBORN)).value["stdout"] == "begun\n"
    assert await child_is_gone()


async def test_a_process_that_left_the_group_does_not_hold_up_the_call(call):
    code = "import subprocess; print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)"
    result = await call("shell", command=f'"{sys.executable}" -c "{code}"')
    os.kill(int(result.value["stdout"]), signal.SIGKILL)
    assert result.value["exit_code"] == 0


async def test_a_command_that_no_shell_can_take_is_refused(call):
    assert (await call("shell", command="echo \0")).error.info.code == "INVALID_ARGS"


async def test_a_command_gets_the_variables_that_mcp_servers_get_and_no_others(call, monkeypatch):
    from mcp.client.stdio import DEFAULT_INHERITED_ENV_VARS

    for name in ("API_KEY", "BASH_ENV", *set(DEFAULT_INHERITED_ENV_VARS) - {"PATH"}):
        monkeypatch.setenv(name, "/tweet")
    lines = (await call("shell", command="env")).value["stdout"].splitlines()
    set_by_the_shell = {"PWD", "OLDPWD", "SHLVL", "_"}
    assert {line.partition("=")[0] for line in lines} - set_by_the_shell == set(DEFAULT_INHERITED_ENV_VARS)


async def test_env_adds_variables_and_replaces_them(root):
    async with open_runtime() as runtime:
        runtime.register(workspace_tools(root, shell=True, env={"STAGE": "a b", "HOME": "/nowhere"})[-1])
        result = await runtime.execute(ToolCall("c", "shell", {"command": 'echo "$STAGE" ~; command -v env'}))
    assert (result.value["stdout"].splitlines()[0], result.value["exit_code"]) == ("a b /nowhere", 0)


@pytest.mark.parametrize(
    "env", [["KEY=tweet"], {"KEY": None}, {"KEY": b"tweet"}, {"KEY=tweet": ""}, {"KEY": "tweet\0"}]
)
def test_a_bad_env_is_refused_at_once_and_not_quoted(root, env):
    with pytest.raises((TypeError, ValueError), match="env") as caught:
        workspace_tools(root, shell=True, env=env)
    assert "tweet" not in str(caught.value)
