"""One file log among threads, runtimes and forked processes, and on a disk that fills up."""

import concurrent.futures
import copy
import errno
import os
import pickle
import sys

import pytest
import trio

from dsh_sched.log import FileLog, LogError, RepairReport, read_log, repair_log
from log.log_kit import assert_balanced, call, open_agent, outcomes, python, run


@pytest.mark.parametrize("max_bytes", [None, 20_000])
def test_runtimes_in_several_threads_share_one_file(path, max_bytes):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with FileLog(path, max_bytes=max_bytes) as log, concurrent.futures.ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda name: run(log, *[[call(f"{name}{n}") for n in range(5)]] * 20), "abc"))
    finally:
        sys.setswitchinterval(interval)
    assert repair_log(path) == RepairReport()
    assert sorted(outcomes(read_log(path))) == [(f"{x}{n}", "ok") for x in "abc" for n in range(5) for _ in range(20)]


def test_a_log_error_survives_pickling_and_copying():
    error = LogError("calls.jsonl", "damaged", 7)
    error.add_note("in a worker")
    for again in (pickle.loads(pickle.dumps(error)), copy.copy(error)):
        assert (type(again), str(again), again.line) == (LogError, "calls.jsonl, line 7: damaged", 7)
        assert again.__notes__ == ["in a worker"]


HOST = """
import concurrent.futures, multiprocessing, os, sys, time, trio, warnings
warnings.simplefilter('ignore', DeprecationWarning)
from dsh_sched import ToolCall, open_runtime, tool
from dsh_sched.log import FileLog, LogError

fork = multiprocessing.get_context("fork")
pool = concurrent.futures.ProcessPoolExecutor(2, fork)

@tool
async def square(n: int) -> int:
    "Work in a pool whose processes outlive the call."
    return pool.submit(pow, n, 2).result()

async def serve(log, name="square"):
    async with open_runtime(log=log) as runtime:
        runtime.register(square)
        await runtime.execute(ToolCall(str(os.getpid()), name, {"n": 3}))
"""


def host(folder, code):
    done = python("-c", HOST + code, cwd=folder)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_log_opens_again_while_a_forked_pool_lives_on(path):
    host(path.parent, "for _ in range(2): trio.run(serve, 'calls.jsonl')")
    assert [code for _, code in outcomes(read_log(path))] == ["ok", "ok"]


def test_a_child_that_outlives_a_crashed_writer_can_take_the_log_over(path):
    code = """
log = FileLog("calls.jsonl")
trio.run(serve, log, "first")
parent = os.getpid()
if os.fork():
    os._exit(0)
while os.getppid() == parent:
    time.sleep(0.01)
FileLog("calls.jsonl").close()
trio.run(serve, log, "second")
log.close()
"""
    host(path.parent, code)
    assert [event["data"]["name"] for event in read_log(path) if event["type"] == "tool/result"] == ["first", "second"]


@pytest.mark.parametrize("log", ["'{x}-{pid}.jsonl'", "FileLog('{x}-{pid}.jsonl')"], ids=["a path", "made before"])
def test_each_forked_worker_gets_a_file_of_its_own(tmp_path, log):
    code = f"""
log = {log}
workers = [fork.Process(target=trio.run, args=(serve, log, "missing")) for _ in range(3)]
for worker in workers:
    worker.start()
trio.run(serve, log, "missing")
for worker in workers:
    worker.join()
print(os.getpid(), *(worker.pid for worker in workers))
"""
    pids = host(tmp_path, code).split()
    found = {path.name: [call_id for call_id, _ in outcomes(read_log(path))] for path in tmp_path.iterdir()}
    assert found == {f"{{x}}-{pid}.jsonl": [pid] for pid in pids}


def test_a_forked_worker_neither_writes_to_its_parents_file_nor_unlocks_it(path):
    code = """
def work():
    try:
        trio.run(serve, log, "child")
    except LogError as error:
        print(error)
    log.close()

with FileLog("calls.jsonl") as log:
    worker = fork.Process(target=work)
    worker.start()
    worker.join()
    try:
        FileLog("calls.jsonl")
    except LogError as error:
        print(error)
    trio.run(serve, log, "parent")
"""
    assert host(path.parent, code).count("another writer has this log open; put {pid} in the path") == 2
    assert [event["data"]["name"] for event in read_log(path) if event["type"] == "tool/result"] == ["parent"]


class Disk:
    """Takes ``room`` more bytes, and then is full."""

    def __init__(self, monkeypatch):
        self.room = None
        self._write = os.write
        monkeypatch.setattr(os, "write", self.write)

    def write(self, descriptor, data):
        if self.room is None or not os.path.isfile(f"/dev/fd/{descriptor}"):
            return self._write(descriptor, data)
        if self.room == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written = self._write(descriptor, data[: self.room])
        self.room -= written
        return written


@pytest.fixture
def disk(monkeypatch):
    return Disk(monkeypatch)


@pytest.mark.parametrize("max_bytes", [None, 1_200])
def test_wherever_the_disk_fills_the_next_runtime_finds_a_sound_log_that_takes_calls(tmp_path, disk, max_bytes):
    nested = call("b", "compose", calls=[{"id": "n", "name": "echo"}])
    for room in range(0, 1_900, 53):
        with FileLog(path := tmp_path / f"log{room}", max_bytes=max_bytes) as log:
            disk.room = room
            for _ in range(2):
                with pytest.raises(OSError, match="No space"):
                    run(log, [call("a", "alone"), nested, call("c", "alone")])
            disk.room = None
            run(log, [call("later")])
        assert_balanced(events := list(read_log(path)))
        assert outcomes(events)[-1] == ("later", "ok")
        assert repair_log(path) == RepairReport()


def test_a_sink_that_retries_a_refused_event_loses_no_call(path, disk):
    class Patient:
        def append(self, event):
            disk.room = 10
            with pytest.raises(OSError):
                log.append(event)
            disk.room = None
            log.append(event)

    with FileLog(path) as log:
        run(Patient(), [call("a"), call("b")])
    assert outcomes(read_log(path)) == [("a", "ok"), ("b", "ok")]


@pytest.mark.parametrize("max_bytes", [None, 1_200])
async def test_wherever_the_disk_fills_the_same_runtime_takes_calls_again(tmp_path, disk, max_bytes, autojump_clock):
    nested = call("b", "compose", calls=[{"id": "n", "name": "echo"}])
    for room in range(0, 1_900, 53):
        with FileLog(path := tmp_path / f"log{room}", max_bytes=max_bytes) as log:
            async with open_agent(log) as agent:
                for disk.room in (room, 0, 100):  # The last may be full again in the middle of recovery.
                    with pytest.raises(OSError, match="No space"):
                        await agent.run_batch([call("a", "alone"), nested, call("c", "alone")])
                disk.room = None
                assert (await agent.execute(call("later", text="yes"))).value == "yes"
        assert_balanced(events := list(read_log(path)))
        assert outcomes(events)[-1] == ("later", "ok")
        assert repair_log(path) == RepairReport()


async def test_recovery_answers_the_calls_that_were_cut_off_and_no_others(path, disk, autojump_clock):
    async def cut_off(agent):
        with pytest.raises(OSError, match="No space"):
            await agent.run_batch([call("running", "alone", seconds=5), call("queued")])

    with FileLog(path) as log:
        async with open_agent(log) as failing, open_agent(log) as other, trio.open_nursery() as nursery:
            nursery.start_soon(cut_off, failing)
            nursery.start_soon(other.run_batch, [call("spared", "alone", seconds=9), call("spared too")])
            await trio.sleep(1)
            disk.room = 20
            with pytest.raises(OSError, match="No space"):
                await failing.execute(call("refused"))
            disk.room = None
            await failing.execute(call("later", seconds=6))
    assert outcomes(read_log(path)) == [
        ("running", "TOOL_OUTCOME_UNKNOWN"),
        ("queued", "TOOL_NOT_STARTED"),
        ("later", "ok"),
        ("spared", "ok"),
        ("spared too", "ok"),
    ]


FULL_THEN_NOT = """
import asyncio, resource
from dsh_sched import aio

async def main():
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    async with aio.open_runtime(log="calls.jsonl") as runtime:
        for call_id, limit in [("cut", 500), ("refused", 500), ("later", soft)]:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
            try:
                print((await runtime.execute(ToolCall(call_id, "missing", {}))).error.info.code)
            except OSError as error:
                print(error.strerror)

sys.dont_write_bytecode = True
asyncio.run(main())
"""


def test_on_asyncio_a_log_that_the_kernel_refused_takes_calls_again(path):
    assert host(path.parent, FULL_THEN_NOT).splitlines() == ["File too large", "File too large", "UNKNOWN_TOOL"]
    assert outcomes(read_log(path)) == [("cut", "TOOL_OUTCOME_UNKNOWN"), ("later", "UNKNOWN_TOOL")]
