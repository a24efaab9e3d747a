"""Templates and children come and go without leaving anything behind."""

import os
import signal
import subprocess
import sys

import anyio
import pytest

from dsh_sched import AbortSignal, SandboxConfig, ToolCall, check_sandbox
from loops import open_runtime
from processes import kill, sandboxed
from programs.bench import descendants, kind_of, linux_only, open_bench, parent_of, program, shared, until

pytestmark = [linux_only, pytest.mark.loops]

PID = "import random; pid = random._os.getpid()\n"
REPORT = PID + "print('so far'); await tools.report(pid=pid)\n"


def reports(bench):
    """What awaits the next process id that a program reports, and gives it with its template's."""
    reported, unread = [], anyio.Semaphore(0)

    @bench.tool()
    async def report(pid: int) -> None:
        reported.append((pid, parent_of(pid)))
        unread.release()

    async def receive():
        await unread.acquire()
        return reported.pop(0)

    return receive


def holdings():
    return descendants(os.getpid()), set(os.listdir("/proc/self/fd"))


async def test_no_process_starts_until_a_scope_presents_run_code():
    before = descendants(os.getpid())
    async with open_bench(mode="native") as bench:
        await bench.scope.execute(ToolCall("", "echo"))
        assert descendants(os.getpid()) <= before
        bench.scope.present_as("ptc")
        assert await bench.value("return 1") == 1
        assert descendants(os.getpid()) - before


@pytest.mark.parametrize("leaving", ["at once", "after runs", "by an exception", "cancelled in a run"])
async def test_on_exit_no_process_or_descriptor_is_left(leaving):
    before, pids = holdings(), set()
    with anyio.CancelScope() as scope, pytest.raises(KeyError) if leaving == "by an exception" else anyio.CancelScope():
        async with open_bench() as bench:

            @bench.tool()
            async def cancel() -> None:
                scope.cancel()

            if leaving != "at once":
                await bench.run("return 1")
                await bench.run("1 / 0")
            pids = descendants(os.getpid()) - before[0]
            if leaving == "by an exception":
                raise KeyError
            if leaving == "cancelled in a run":
                await bench.run("await tools.cancel()\nwhile True: pass")
    assert pids
    assert [pid for pid in pids if os.path.exists(f"/proc/{pid}")] == []
    assert [now - then for now, then in zip(holdings(), before, strict=True)] == [set(), set()]


@pytest.mark.parametrize("confinement", ["kernel", "process"])
async def test_a_spinning_program_is_gone_after_its_budget_or_an_abort(confinement):
    async with open_bench(sandbox=SandboxConfig(cpu_ms=300, confinement=confinement)) as bench:
        next_report = reports(bench)
        assert kind_of(await bench.run(REPORT + "while True: pass")) == "timeout"
        pid, _ = await next_report()
        assert not os.path.exists(f"/proc/{pid}")
        abort = AbortSignal()
        async with bench.scope.open_batch(signal=abort) as batch:
            batch.submit(program(REPORT + "while True: pass"))
            pid, _ = await next_report()
            abort.abort()
        assert batch.results[0].error.info.code == "ABORTED"
        assert not os.path.exists(f"/proc/{pid}")


async def test_a_killed_template_takes_its_children_along_and_is_replaced():
    async with open_bench() as bench:
        next_report = reports(bench)
        async with bench.scope.open_batch() as batch:
            batch.submit(program(REPORT + "while True: pass"))
            _, template = await next_report()
            children = descendants(template)
            os.kill(template, signal.SIGKILL)
        assert kind_of(batch.results[0]) == "worker-exit"
        assert "so far" in batch.results[0].text
        await until(lambda: not any(map(parent_of, children)))

        await bench.value(REPORT)
        _, template = await next_report()
        os.kill(template, signal.SIGKILL)
        os.waitid(os.P_PID, template, os.WEXITED | os.WNOWAIT)  # Blocks, so the host has not yet noticed.
        assert await bench.value("return 'replaced'") == "replaced"


HOST = """
import sys, trio
from dsh_sched import SandboxConfig, ToolCall, open_runtime, tool

@tool
async def ready() -> None:
    print("ready", flush=True)

async def main():
    async with open_runtime(mode="ptc", sandbox=SandboxConfig(confinement=sys.argv[1])) as runtime:
        runtime.register(ready)
        code = "asyncio.create_task(tools.ready()); await asyncio.sleep(0); import time; time.sleep(999)"
        await runtime.execute(ToolCall("c", "run_code", {"description": "Sleep", "code": code}))

trio.run(main)
"""


@pytest.mark.parametrize(
    ("confinement", "number"), [("kernel", signal.SIGKILL), ("process", signal.SIGKILL), ("kernel", signal.SIGINT)]
)
@pytest.mark.loops("trio")  # The host is another process.
async def test_a_killed_host_leaves_no_process(confinement, number):
    command = [sys.executable, "-c", HOST, confinement]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as host:
        try:
            assert host.stdout.readline() == b"ready\n"
            pids = descendants(host.pid)
        finally:
            host.send_signal(number)
    assert len(pids) >= 2
    await until(lambda: not any(map(parent_of, pids)))


DEAD_SPARES = """
import contextlib, psutil, trio
from dsh_sched import ToolCall, open_runtime

call = ToolCall("c", "run_code", {"description": "One", "code": "return 1"})

async def main():
    async with open_runtime(mode="ptc") as runtime:
        await runtime.execute(call)
        await trio.sleep(0.1)  # The spent child is replaced.
        for spare in psutil.Process().children()[0].children():
            with contextlib.suppress(psutil.NoSuchProcess):
                spare.kill()
                while spare.status() != "zombie":
                    await trio.sleep(0.01)
        assert (await runtime.execute(call)).text == "1"

trio.run(main)
"""
# A runtime writes to a dead template only in the instant before it learns of the death.
DEAD_TEMPLATE = """
import psutil, trio
from dsh_sched import SandboxConfig
from dsh_sched._core.backends.on_trio import TrioBackend
from dsh_sched._core.ptc.template import REAP, Template

async def main():
    for write in (lambda: template.fork(spare=True), lambda: template.request(REAP, 1)):
        template = Template(SandboxConfig(), TrioBackend())
        (process,) = psutil.Process().children()
        process.kill()
        process.wait()
        write()

trio.run(main)
"""


@pytest.mark.parametrize("script", [DEAD_SPARES, DEAD_TEMPLATE], ids=["spares", "template"])
def test_a_dead_sandbox_does_not_kill_a_host_that_has_sigpipe_at_its_default(script):
    command = [sys.executable, "-c", f"import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL){script}"]
    host = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (host.returncode, host.stderr) == (0, "")


ELSEWHERE = """
import os, sys, trio
del os.fork
sys.modules["resource"] = None
from dsh_sched import ToolCall, open_runtime, tool

@tool
async def one() -> int:
    return 1

async def main():
    async with open_runtime(mode="both") as runtime:
        runtime.register(one)
        code = {"description": "One", "code": "return 1"}
        batch = await runtime.run_batch([ToolCall("a", "one"), ToolCall("b", "run_code", code)])
        print(batch.results[0].text, batch.results[1].meta["kind"])

trio.run(main)
"""


def test_without_fork_the_package_imports_and_native_batches_run():
    host = subprocess.run([sys.executable, "-c", ELSEWHERE], capture_output=True, check=True)
    assert host.stdout == b"1 sandbox-unavailable\n"


async def test_without_the_kernel_layer_nothing_runs_unless_process_confinement_is_chosen(tmp_path, monkeypatch):
    (tmp_path / "other_machine.py").write_text(
        "import os\nreal = os.uname()\nos.uname = lambda: os.uname_result([*real[:4], 'riscv64'])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    async with open_bench(sandbox=SandboxConfig(preload=["other_machine"])) as bench:
        result = await bench.run("await tools.release(key='ran')")
        assert kind_of(result) == "sandbox-unavailable"
        assert 'confinement="process"' in result.text
        assert not bench.flag("ran").is_set()
    async with open_bench(sandbox=SandboxConfig(preload=["other_machine"], confinement="process")) as bench:
        assert await bench.value("return await tools.echo(value=1)") == 1
        assert "was refused" in (await bench.run("import socket")).text
        assert kind_of(await bench.run("bytes(2**30)")) == "memory"


async def test_check_sandbox_tells_the_two_confinements_apart():
    assert [check for check in await check_sandbox() if check.required and not check.holds] == []
    checks = await check_sandbox(SandboxConfig(confinement="process"))
    holding = {"programs run", "language layer", "CPU limit", "memory limit", "has no environment"}
    assert {check.name for check in checks if check.holds} == holding
    assert len(checks) > len(holding)


async def test_a_host_that_holds_many_descriptors_runs_programs():
    with open(os.devnull) as null:
        try:
            held = [os.dup(null.fileno()) for _ in range(1100)]
        except OSError:
            pytest.skip("the limit on descriptors is too low")
    try:
        async with open_runtime(mode="ptc") as runtime:
            assert (await runtime.execute(program("return await asyncio.sleep(0.001, 1)"))).text == "1"
    finally:
        for descriptor in held:
            os.close(descriptor)


@shared
async def test_each_run_has_a_process_of_its_own_that_is_then_ended(bench):
    code = PID + "import json; seen = hasattr(json, 'mark'); json.mark = 1; return [pid, seen]"
    runs = dict([await bench.value(code) for _ in range(6)])
    assert list(runs.values()) == [False] * 6
    await until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in runs))


@shared
async def test_a_killed_child_is_a_worker_exit_and_killed_spares_are_passed_over(bench):
    next_report = reports(bench)
    async with bench.scope.open_batch() as batch:
        batch.submit(program(REPORT + "await tools.hold(key='a')"))
        await bench.flag("started a").wait()
        await next_report()
        for each in sandboxed():
            kill(each)
    assert kind_of(batch.results[0]) == "worker-exit"
    assert "so far" in batch.results[0].text
    assert bench.trace == ["cancelled a"]
    assert await bench.value("return 1") == 1


async def test_a_spare_woken_for_programs_that_never_come_runs_the_next_one():
    async with open_bench() as bench:
        assert await bench.value("return 1") == 1
        await anyio.sleep(0.05)  # The spent child is replaced.
        aborted = AbortSignal()
        aborted.abort()
        for _ in range(1000):
            assert (await bench.run("return 2", signal=aborted)).is_error
        assert await bench.value("return [__doc__, 3]") == [None, 3]
        assert "1 / 0" in (await bench.run("1 / 0")).text
