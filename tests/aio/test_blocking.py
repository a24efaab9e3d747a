import asyncio
import concurrent.futures
import contextlib
import contextvars
import signal
import subprocess
import sys
import threading

import pytest
import trio

from aio.aio_support import call, codes, echo
from dsh_sched import ToolCall, aio, open_runtime, tool
from dsh_sched.aio import open_blocking_runtime

who = contextvars.ContextVar("who")

INTERRUPTED = '''
import asyncio, sys
from dsh_sched import ToolCall, aio, tool

@tool
async def hang() -> None:
    """Hang."""
    try:
        print("started", flush=True)
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0.05)
        print("cleaned")

def set_up(runtime):
    runtime.register(hang)
    runtime.on("tools/result", lambda execution, result: print(result.error.info.code))
    return [ToolCall("", "hang")] * 2

async def main():
    async with aio.open_runtime() as runtime:
        await runtime.run_batch(set_up(runtime))

try:
    if sys.argv[1] == "asyncio":
        asyncio.run(main())
    else:
        with aio.open_blocking_runtime() as runtime:
            runtime.run_batch(set_up(runtime))
except KeyboardInterrupt:
    print("interrupted")
'''


def test_a_plain_script_runs_calls_from_any_thread_with_its_variables():
    @tool
    async def whose() -> str:
        """Read the variable."""
        return who.get()

    def ask(name):
        who.set(name)
        return agent.execute(call("whose")).value

    with open_blocking_runtime() as runtime, concurrent.futures.ThreadPoolExecutor(4) as pool:
        runtime.register(whose)
        agent = runtime.agent("a")
        assert list(pool.map(ask, "abcdefgh")) == list("abcdefgh")
        agent.restrict(deny=["whose"])
        batch = agent.run_batch([call("whose")] * 2, stop_on_error=True)
        assert codes(batch.results) == ["UNKNOWN_TOOL", "SKIPPED"]


def test_call_and_enter_lend_the_asyncio_scope():
    @contextlib.asynccontextmanager
    async def mounted(scope, definition):
        dispose = scope.register(definition)
        yield definition.name
        dispose()

    async def streamed(scope, *, text):
        async with scope.open_batch() as batch:
            return await batch.submit(call("echo", text=text)).result()

    with open_blocking_runtime() as runtime:
        with runtime.enter(mounted, echo) as name:
            assert runtime.call(streamed, text=name).value == "echo"
        assert runtime.schemas() == []
        with pytest.raises(AttributeError, match=r"given to call\(\)"):
            runtime.open_batch()


def test_errors_come_out_as_themselves_and_leave_no_thread():
    @tool
    async def leave() -> None:
        """Exit."""
        raise SystemExit(4)

    before = set(threading.enumerate())
    with pytest.raises(ValueError, match="mode must be"), open_blocking_runtime(mode="other"):
        pass
    with pytest.raises(SystemExit, match="4"), open_blocking_runtime() as runtime:
        runtime.register(leave)
        runtime.execute(call("leave"))
    assert set(threading.enumerate()) <= before
    with pytest.raises(RuntimeError, match="runtime is closed"):
        runtime.execute(call("leave"))


def test_blocking_inside_one_of_its_own_callbacks_fails_and_does_not_hang(caplog):
    with open_blocking_runtime() as runtime:
        runtime.guard(lambda execution: runtime.execute(call("echo")))
        assert runtime.execute(call("echo")).is_error
    assert "await ctx.scope" in caplog.text


def test_it_works_where_a_loop_is_already_running():
    async def notebook_cell():
        with open_blocking_runtime() as runtime:
            runtime.register(echo)
            return runtime.execute(call("echo", text="x")).value

    assert asyncio.run(notebook_cell()) == "x"


@pytest.mark.parametrize("form", ["asyncio", "blocking"])
def test_ctrl_c_drains_and_commits_before_it_is_raised(form):
    with subprocess.Popen(
        [sys.executable, "-c", INTERRUPTED, form],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline() == "started\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.read().split() == ["cleaned", "ABORTED", "ABORTED_BEFORE_DISPATCH", "interrupted"]


def test_the_other_loops_open_runtime_names_the_right_import():
    async def enter(opener):
        async with opener():
            pass

    with pytest.raises(RuntimeError, match=r"from dsh_sched\.aio import open_runtime"):
        asyncio.run(enter(open_runtime))
    with pytest.raises(RuntimeError, match="from dsh_sched import open_runtime"):
        trio.run(enter, aio.open_runtime)


def test_each_call_of_a_generator_is_snapshotted_as_it_is_yielded():
    def calls():
        arguments = {}
        for text in "abc":
            arguments["text"] = text
            yield ToolCall("", "echo", arguments)

    with open_blocking_runtime() as runtime:
        runtime.register(echo)
        assert [result.value for result in runtime.run_batch(calls()).results] == ["a", "b", "c"]


FORKED = """
import os, sys, warnings
from dsh_sched import ToolCall, aio, tool

warnings.simplefilter("ignore", DeprecationWarning)  # Of forking beside threads.
one = tool(lambda: 1, name="one")
call = ToolCall("", "one")

with aio.open_blocking_runtime() as runtime:
    runtime.register(one)
    agent = runtime.agent("a")
    runtime.execute(call)
    child = os.fork()
    if child == 0:
        for use in (lambda: runtime.execute(call), lambda: agent.run_batch([call]), lambda: runtime.enter(print)):
            try:
                use()
            except RuntimeError as error:
                print("before a fork" in str(error))
        with aio.open_blocking_runtime() as own:
            own.register(one)
            print(own.execute(call).value)
    else:
        print(os.waitpid(child, 0)[1], runtime.execute(call).value)
"""


def test_after_a_fork_it_fails_in_the_child_which_can_open_its_own_and_exit():
    done = subprocess.run([sys.executable, "-c", FORKED], capture_output=True, text=True, timeout=60)
    assert (done.stdout.splitlines(), done.stderr) == (["True"] * 3 + ["1", "0 1"], "")
