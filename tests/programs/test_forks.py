"""A fork, and the state kept for undoing, are copies of the live process. The gate holds with no language layer."""

import os
import signal
import subprocess
import sys
import time

import anyio
import psutil
import pytest

from dsh_sched import check_sandbox
from dsh_sched._core.ptc import process
from dsh_sched._core.ptc.config import WithoutLanguageLayer
from processes import is_running, kill, sandboxed, templates
from programs.bench import kind_of, linux_only
from programs.test_confinement import ATTEMPT, PROBES, targets, user  # noqa: F401
from programs.test_sessions import ROLLED_BACK, open_lab, run, until, value

pytestmark = linux_only

# A replay would give `born_in` another value.
BORN = "import os, random, time\nborn_in = random._os.getpid()\n"
SLOW = f"{BORN}while time.process_time() < 0.15: sum(range(9999))\n"
RAW = """\
import ctypes, os, signal, sys, time
from dsh_sandbox.copies import COPY_FLAGS
from dsh_sandbox.filter import numbers_on
from dsh_sandbox.kernel import Kernel, _program
libc = ctypes.CDLL(None, use_errno=True)
born_in, link = os.getpid(), sys.stdout._link._descriptor
def clone(flags=COPY_FLAGS):
    return libc.syscall(*map(ctypes.c_long, (numbers_on(os.uname().machine)["clone"], flags, 0, 0, 0, 0)))
def report():
    return libc.prctl(*map(ctypes.c_long, (1, 9, 0, 0, 0)))
"""
FILTERED = """\
import os
from dsh_sandbox.filter import _ALLOW, _assemble, _fail
from dsh_sandbox.kernel import Kernel, _program
kernel = Kernel(is_native=False)
kernel._call("prctl", 38, 1)
kernel._install(_program(_assemble(os.uname().machine, {rules}, _ALLOW)), {flags})
"""
NO_GATE = FILTERED.format(rules="{}", flags=8)  # It takes a listener, and a process can have only one.


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module to preload, and gives its name."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(source):
        (tmp_path / "prelude.py").write_text(source)
        return "prelude"

    return write


@pytest.fixture
def as_user(module, user):  # noqa: F811
    """Has the template become the user before its first child, and be as open to inspection as if it had begun so."""
    become = f"lambda: os.getpid() == template and (os.setuid({user}), ctypes.CDLL(None).prctl(4, 1, 0, 0, 0))"
    return module(f"import ctypes, os\ntemplate = os.getpid()\nos.register_at_fork(before={become})")


def open_raw(*preload, **limits):
    return open_lab(WithoutLanguageLayer, preload=preload, max_sessions=8, **limits)


async def is_live_copy(fork, original):
    return await fork.session.get("born_in") == await original.session.get("born_in")


def descriptors_of(pid):
    return {os.readlink(f"/proc/{pid}/fd/{name}") for name in os.listdir(f"/proc/{pid}/fd")}


@pytest.mark.loops
async def test_a_fork_repeats_no_computation_and_has_the_state_of_the_moment_when_it_was_made():
    async with open_lab(max_sessions=8) as lab:
        agent = lab.root.agent("a", session=True)
        await value(agent, f"{BORN}rows = [await tools.read(key='a')]")
        await agent.session.set(n=1)
        fork = await agent.session.fork("b")
        born_in = await value(agent, "rows.clear()\nn = 2\nreturn born_in")
        agent.close()
        below = await fork.session.fork("c")
        for each in (fork, below):
            result = await run(each, "rows.append(await tools.read(key='b'))\nreturn [born_in, len(rows), n]")
            assert (result.value["result"], "replayCpuMs" in result.meta) == ([born_in, 2, 1], False)
        assert lab.ran == ["a", "b", "b"]


@pytest.mark.parametrize("end", ["while True: pass", "bytes(10**9)"])
async def test_a_slow_session_is_undone_from_a_copy_and_each_copy_has_budgets_of_its_own(end):
    async with open_lab(cpu_ms=400, max_sessions=8) as lab:
        agent = lab.root.agent("a", session=True)
        born_in = await value(agent, f"{SLOW}n = 0\nreturn born_in")
        for n in (1, 2):
            await value(agent, "n += 1")
            result = await run(agent, f"n = 100\n{end}")
            assert (ROLLED_BACK in result.text, "line 2" in result.text) == (True, True)
            assert await value(agent, "return [born_in, n]") == [born_in, n]
        fork = await agent.session.fork("b")
        assert kind_of(await run(fork, "sum(range(10**15))")) == "timeout"
        assert await value(fork, "return born_in") == born_in


async def test_an_undone_program_has_not_drawn_the_next_ones_secrets():
    async with open_lab(max_sessions=8) as lab:
        agent = lab.root.agent("a", session=True)
        await value(agent, f"{SLOW}import uuid")
        for _ in range(3):
            await run(agent, "await tools.read(key=str(uuid.uuid4()))\nbytes(10**9)")
        assert len(set(lab.ran)) == 3


async def test_a_live_fork_and_a_replayed_one_give_the_same_results_under_one_seed(module):
    pytest.importorskip("numpy")
    prepare = """
        import random, uuid, sqlite3, numpy as np
        class Thing: pass
        things, own, rng, seeded = {Thing() for _ in range(5)}, random.Random(), np.random.default_rng(), np.random.default_rng(1)
        others = [np.random.RandomState(), np.random.Generator(np.random.PCG64()), *rng.spawn(1)]
        db = sqlite3.connect(":memory:")
        db.execute("select random()"), random.random(), await tools.read(key="a")
    """  # noqa: E501
    draw = """
        draws = [random.random(), own.random(), uuid.uuid4(), np.random.rand(), rng.random(), db.execute("select random()").fetchone()[0]]
        draws += [each.random() for each in (*others, *rng.spawn(1))]
        return draws, [seeded.random(), [id(each) for each in things | {Thing()}], asyncio.current_task().get_name()]
    """  # noqa: E501
    runs, replayed = [], []
    for preload in (["numpy"], ["numpy", module(NO_GATE)]):
        async with open_lab(seed=1, preload=preload, max_sessions=8) as lab:
            agent = lab.root.agent("a", session=True)
            await value(agent, prepare)
            results = [
                await run(each, draw) for each in (await agent.session.fork("b"), await agent.session.fork("c"), agent)
            ]
            runs.append([result.value["result"] for result in results])
            replayed.append("replayCpuMs" in results[0].meta)
    assert (runs[0], replayed) == (runs[1], [False, True])
    draws, shared = zip(*runs[0], strict=True)
    assert {len(set(column)) for column in zip(*draws, strict=True)} == {3}
    assert shared[0] == shared[1] == shared[2]


@pytest.mark.loops
async def test_copies_count_against_max_sessions_and_leave_nothing_behind():
    async with open_lab(max_sessions=3) as lab:
        agent = lab.root.agent("a", session=True)
        born_in = await value(agent, f"{SLOW}return born_in")
        await until(lambda: len(sandboxed()) == 1 + 2)  # With the two spares.
        (template,) = templates()
        descriptors = psutil.Process().num_fds(), template.num_fds()
        forks = []

        async def roll_out(n):
            forks.append(fork := await agent.session.fork(str(n)))
            assert await value(fork, f"n = {n}\nawait tools.read(key='a')\nreturn [n, born_in]") == [n, born_in]

        async with anyio.create_task_group() as tasks:
            for n in range(20):
                tasks.start_soon(roll_out, n)
        await until(lambda: len(sandboxed()) == 3 + 2)
        assert sorted([await each.session.get("n") for each in forks]) == list(range(20))
        for each in (agent, *forks):
            each.close()
        await until(lambda: len(sandboxed()) == 2)
        await until(lambda: psutil.Process().num_fds() <= descriptors[0] and template.num_fds() <= descriptors[1])


async def test_a_session_outlives_the_killing_of_all_its_processes():
    async with open_lab(max_sessions=8) as lab:
        agent = lab.root.agent("a", session=True)
        await value(agent, "n = 1")
        fork = await agent.session.fork("b")
        victims = sandboxed()
        for each in victims:
            kill(each)
        await until(lambda: not any(map(is_running, victims)))
        assert [await value(each, "return n") for each in (fork, await agent.session.fork("c"), agent)] == [1, 1, 1]


# The boundary.


@pytest.mark.parametrize("compiled", [[], ["msgspec"]], ids=["short list", "long list"])
async def test_a_session_and_its_copy_are_denied_every_probe(as_user, compiled, targets):  # noqa: F811
    probes = {
        **{name: probe for name, probe in PROBES.items() if name != "exec"},
        "copy itself": "checked(clone())",
        "report": "checked(report())",
        "set another timer": "signal.setitimer(signal.ITIMER_REAL, 0)",
    }
    async with open_raw(as_user, "encodings.idna", *compiled) as lab:
        agent = lab.root.agent("a", session=True)
        await value(agent, RAW)
        fork = await agent.session.fork("b")
        assert await is_live_copy(fork, agent)
        for each in (agent, fork):
            found = {
                name: (await run(each, ATTEMPT.format(targets=targets, probe=probe))).text
                for name, probe in probes.items()
            }
            assert found == dict.fromkeys(probes, "denied")
        original, copy = [descriptors_of(await value(each, "return os.getpid()")) for each in (agent, fork)]
        assert (original & copy, len(copy)) == ({"/dev/null"}, 2)


@pytest.mark.parametrize(
    "obstacle",
    [
        "kept = libc.fcntl(link, 1030, 10)",  # F_DUPFD_CLOEXEC: a second descriptor of the original's socket.
        "os.close(0)\nkept = libc.fcntl(link, 1030, 0)",
        "kept = os.eventfd(0)",
        "import _thread\n_thread.start_new_thread(time.sleep, (999,))",
        "Kernel.copy_process = lambda self: [clone(COPY_FLAGS | 0x400), report()] is None",  # With CLONE_FILES.
        "import _thread\nKernel.copy_process = lambda self: not clone() and "
        "[_thread.start_new_thread(time.sleep, (999,)), report()]",
    ],
    ids=["socket", "socket as input", "eventfd", "thread", "flags", "thread in the copy"],
)
async def test_a_process_that_would_share_anything_with_its_copy_is_replayed(as_user, obstacle):
    async with open_raw(as_user, "msgspec") as lab:
        agent = lab.root.agent("a", session=True)
        await value(agent, RAW + obstacle)
        assert not await is_live_copy(await agent.session.fork("b"), agent)
        assert await value(agent, "return born_in == os.getpid()")
        await until(lambda: len(sandboxed()) == 2 + 2)


@pytest.mark.parametrize(
    "misbehaviour",
    [
        "clone() or time.sleep(999)",
        "report() if clone() else time.sleep(999)",
        "clone() or (clone(), clone(), time.sleep(999))",
    ],
    ids=["nobody reports", "the original reports", "it clones again"],
)
async def test_a_copy_that_does_not_report_is_killed(as_user, misbehaviour, monkeypatch):
    monkeypatch.setattr(process, "PATIENCE_SECONDS", 0.3)
    async with open_raw(as_user) as lab:
        agent = lab.root.agent("a", session=True)
        await value(agent, f"{RAW}Kernel.copy_process = lambda self: [{misbehaviour}] is None\nn = 1")
        with await agent.session.fork("b") as fork:
            assert await value(fork, "return n") == 1
        agent.close()
        await until(lambda: len(sandboxed()) == 2)


async def test_a_copy_that_is_slow_to_report_outlives_the_failure_of_another_sessions():
    async with open_raw() as lab:
        slow, failing = (lab.root.agent(name, session=True) for name in ("slow", "failing"))
        sleep = "__import__('dsh_sandbox.clocks').clocks.REAL['sleep'](1.5)"
        await value(slow, f"{RAW}Kernel.copy_process = lambda self: not clone() and [{sleep}, report()]")
        await value(
            failing, f"{RAW}Kernel.copy_process = lambda self: [report() if clone() else time.sleep(999)] is None"
        )

        async def fork_slowly():
            assert await is_live_copy(await slow.session.fork("b"), slow)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(fork_slowly)
            await until(lambda: len(sandboxed()) >= 2 + 3)
            await failing.session.fork("c")


async def test_a_preloaded_module_cannot_give_programs_memory_to_share(module):
    async with open_lab(preload=[module("import mmap\nboard = mmap.mmap(-1, 10)")]) as lab:
        result = await run(lab.root, "1")
    assert (kind_of(result), "as shared memory" in result.text) == ("sandbox-unavailable", True)


HOST = """
import asyncio, sys
from dsh_sched import ToolCall
from dsh_sched._core.ptc.config import WithoutLanguageLayer
from dsh_sched.aio import open_runtime

async def main():
    async with open_runtime(mode="ptc", sandbox=WithoutLanguageLayer()) as runtime:
        async def run(agent, code):
            await agent.execute(ToolCall("", "run_code", {"description": "d", "code": code}))
        agent = runtime.agent("a", session=True)
        await run(agent, sys.argv[1])
        fork = await agent.session.fork("b")
        await run(fork, sys.argv[2])
        await fork.session.fork("c")
        await asyncio.sleep(999)

asyncio.run(main())
"""


@pytest.mark.parametrize("victims", [["host"], ["template"], ["template", "host"]], ids=" and ".join)
def test_no_copy_outlives_its_host(victims):
    """With one of the two left, that holds even of a copy that has not reported."""
    hides = "Kernel.copy_process = lambda self: [clone() or time.sleep(999)] is None"
    with subprocess.Popen([sys.executable, "-c", HOST, RAW, hides if len(victims) == 1 else "pass"]) as host:
        family = []
        try:
            deadline = time.monotonic() + 60
            while len(family) < 7:  # The template, two spares, two children and two copies of them.
                assert time.monotonic() < deadline
                time.sleep(0.05)
                family = psutil.Process(host.pid).children(recursive=True)
            pids = {"host": host.pid, "template": family[0].pid}
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for victim in victims:
                    os.kill(pids[victim], number)
            while any(map(is_running, family)):
                assert time.monotonic() < deadline
                time.sleep(0.05)
        finally:
            host.kill()
            for each in family:
                kill(each)


@pytest.mark.parametrize("has_gate", [True, False])
def test_the_doctor_says_whether_forks_are_live(module, has_gate):
    config = WithoutLanguageLayer(preload=[] if has_gate else [module(NO_GATE)])
    checks = {check.name: check for check in anyio.run(check_sandbox, config, backend="trio")}
    assert (checks["live forks"].holds, checks["live forks"].required) == (has_gate, False)
    assert checks["cannot copy its session"].holds


async def test_programs_and_forks_work_where_prctl_is_denied(module):
    """As on AWS Lambda."""
    source = FILTERED.format(rules="{'prctl': _fail(1)}", flags=0)
    async with open_lab(confinement="process", preload=[module(source)]) as lab:
        agent = lab.root.agent("a", session=True)
        await value(agent, "n = 1")
        assert [await value(lab.root, "return 1"), await value(await agent.session.fork("b"), "return n")] == [1, 1]
    async with open_lab(preload=[module(source)]) as lab:
        assert "the kernel refused the seccomp filter (Operation not permitted)" in (await run(lab.root, "1")).text
