"""Thread pools work in every runtime, and the gate lets compiled code have a bounded number of real threads."""

import os

import pytest

from dsh_sandbox.limits import MAX_DESCRIPTORS
from dsh_sandbox.wire import MAX_THREADS
from dsh_sched import SandboxConfig, check_sandbox
from dsh_sched._core.ptc.config import WithoutLanguageLayer
from dsh_sched._core.runtime.scopes import sandbox_layers
from programs.bench import kind_of, linux_only, open_bench, program, shared, until

pytestmark = linux_only

POOLS = """\
import threading, time
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
lock, seen = threading.Lock(), []
def work(n):
    with lock:
        seen.append(n)
    return 6 // n
with ThreadPoolExecutor(4, initializer=seen.append, initargs=["ready"]) as pool:
    mapped = list(pool.map(work, [1, 2]))
    futures = {pool.submit(work, n): n for n in range(40)}
    order = [futures[future] for future in as_completed(futures)]
    failed = [repr(future.exception()) for future in wait(futures).done if future.exception()]
    looped = await asyncio.get_running_loop().run_in_executor(pool, work, 3)
threaded = await asyncio.gather(asyncio.to_thread(work, n=6), asyncio.to_thread(asyncio.run, tools.echo(value=7)))
await tools.echo(value=[order, time.time()])
return [mapped, sorted(order) == list(range(40)), len(failed), looped, threaded, seen[:2]]
"""
# A thread of `_thread` is a real one, as compiled code would start it.
REAL_THREADS = """\
import _thread, os, time
_thread.stack_size(2**18)
held = _thread.allocate_lock()
held.acquire()
def rest():
    with held:
        pass
def start(function):
    try:
        return bool(_thread.start_new_thread(function, ()))
    except RuntimeError:
        return False
"""


@pytest.fixture(scope="module")
def sandbox_config():
    return WithoutLanguageLayer(preload=["msgspec"], cpu_ms=2_000)


async def test_thread_pools_work_with_no_package_and_replay():
    async with open_bench() as bench:
        agent = bench.scope.agent("kept", session=True)
        result = await agent.execute(program(POOLS))
        assert result.value["result"] == [[6, 3], True, 1, 2, [1, 7], ["ready", 1]]
        order = (await agent.execute(program("return order"))).value
        assert kind_of(await agent.execute(program("import queue\nqueue.Queue().get()"))) == "worker-exit"
        assert (await agent.execute(program("return order"))).value == order


@pytest.mark.parametrize("preload", [[], ["sortedcontainers"]])
async def test_without_compiled_packages_no_real_thread_starts(preload):
    async with open_bench(sandbox=WithoutLanguageLayer(preload=preload)) as bench:
        assert await bench.value(f"{REAL_THREADS}return start(rest)") is False


@shared
async def test_threads_stop_at_the_limit_and_those_that_end_make_room(bench):
    code = f"""{REAL_THREADS}
started = sum(start(rest) for _ in range(100))
held.release()
for _ in range(100):
    while not start(int):
        time.sleep(0.001)
return started
"""
    assert await bench.value(code) == MAX_THREADS - 1


@shared
async def test_threads_that_all_start_threads_stay_within_the_limit(bench):
    @bench.tool()
    async def count(pid: int) -> int:
        return len(os.listdir(f"/proc/{pid}/task"))

    code = f"""{REAL_THREADS}
import ctypes
libc = ctypes.CDLL(None)  # It lets go of Python's lock, so the clones overlap.
def spread():
    for _ in range(20):
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.sleep, ctypes.c_void_p(60))
    done.append(1)
    rest()
done = []
starters = sum(start(spread) for _ in range(8))
while len(done) < starters:
    time.sleep(0.01)
return await tools.count(pid=os.getpid())
"""
    assert 8 < await bench.value(code) <= MAX_THREADS


@shared
async def test_the_gate_refuses_every_clone_that_is_not_a_plain_thread(bench):
    code = """
        import ctypes, os
        from dsh_sandbox.filter import numbers_on
        libc, numbers = ctypes.CDLL(None, use_errno=True), numbers_on(os.uname().machine)
        thread = 0x10F00
        others = [17, 0, *(thread ^ 1 << bit for bit in (0, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, *range(25, 34)))]
        def error(name, flags):
            assert libc.syscall(numbers[name], ctypes.c_ulong(flags), None, None, None, None) == -1
            return os.strerror(ctypes.get_errno())
        return [{error("clone", flags) for flags in others}, error("clone3", 0)]
    """
    assert await bench.value(code) == [["Operation not permitted"], "Function not implemented"]


@shared
async def test_the_descriptors_that_a_child_can_make_are_bounded(bench):
    code = """
        import contextlib, os
        made = []
        with contextlib.suppress(OSError):
            while len(made) < 1000:
                made.append(os.eventfd(0))
        return len(made)
    """
    assert 0 < await bench.value(code) < MAX_DESCRIPTORS


@shared
async def test_the_work_of_threads_counts_against_the_cpu_budget(bench):
    code = f"""{REAL_THREADS}
import signal
def spin():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        pass
start(spin)
rest()
"""
    assert kind_of(await bench.run(code)) == "timeout"


@shared
async def test_threads_that_all_wait_for_each_other_are_ended_with_the_reason(bench):
    result = await bench.run(f"{REAL_THREADS}start(rest)\nrest()")
    assert kind_of(result) == "worker-exit"
    assert "waited for another thread" in result.text


@shared
async def test_a_wait_for_a_thread_that_sleeps_is_no_stall(bench):
    assert await bench.value(f"{REAL_THREADS}start(lambda: (time.sleep(3), held.release()))\nrest()\nreturn 1") == 1


@shared
async def test_the_template_keeps_no_listener_of_a_child_that_is_gone(bench):
    @bench.tool()
    async def parent(pid: int) -> int:
        with open(f"/proc/{pid}/stat") as stat:
            return int(stat.read().rpartition(")")[2].split()[1])

    template = await bench.value("import os\nreturn await tools.parent(pid=os.getpid())")
    for _ in range(20):
        await bench.value("return 1")
    await until(lambda: len(os.listdir(f"/proc/{template}/fd")) < 12)


async def test_where_the_kernel_gives_no_listener_programs_run_with_no_threads(tmp_path, monkeypatch):
    """A process can have only one listener, so this module stands for a container runtime that holds its own."""
    (tmp_path / "listening.py").write_text(
        "import os\nfrom dsh_sandbox.filter import _ALLOW, _assemble\nfrom dsh_sandbox.kernel import Kernel, _program\n"
        "kernel = Kernel(is_native=False)\nkernel._call('prctl', 38, 1)\n"
        "kernel._install(_program(_assemble(os.uname().machine, {}, _ALLOW)), 8)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    async with open_bench(sandbox=WithoutLanguageLayer(preload=["msgspec", "listening"])) as bench:
        assert await bench.value(f"{REAL_THREADS}return start(rest)") is False
        assert "gate" not in sandbox_layers(bench.root)
        assert "seccomp" in sandbox_layers(bench.root)


async def test_a_wait_that_nothing_could_end_fails_at_once_and_one_with_a_timeout_is_allowed():
    async with open_bench(sandbox=SandboxConfig()) as bench:
        assert "waited for another thread" in (await bench.run("import queue\nqueue.Queue().get()")).text
        assert await bench.value("import threading\nreturn threading.Event().wait(0.01)") is False


async def test_the_doctor_finds_that_the_long_list_holds():
    checks = {check.name: check.holds for check in await check_sandbox(SandboxConfig(preload=["msgspec"]))}
    assert checks["gate"]
    assert {name for name, holds in checks.items() if not holds} <= {"Landlock"}
