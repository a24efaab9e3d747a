"""A log that cannot be written, and a host that dies."""

import errno
import itertools
import json
import runpy
import signal

import pytest
import trio

from dsh_sched import ToolRunContext, tool
from dsh_sched.log import read_log, repair_log
from log.log_kit import ROOT, STARTS, assert_balanced, call, id_of, open_agent, outcomes, program, python, run


class FullAfter(list):
    def __init__(self, room):
        self.room = room
        self.error = OSError(errno.ENOSPC, "No space left on device")
        self.refused = 0

    def append(self, event):
        if len(self) == self.room:
            self.refused += 1
            raise self.error
        super().append(event)


def worker(sink, began, ended, seconds):
    @tool(is_concurrency_safe=True)
    async def work(ctx: ToolRunContext) -> None:
        """Note the start, with whether the log had failed, and the end."""
        began[ctx.call_id] = sink.refused
        await trio.sleep(seconds)
        ended.append(ctx.call_id)

    return work


@pytest.mark.parametrize("room", range(9))
async def test_whichever_write_fails_nothing_new_starts_work_drains_and_the_caller_hears(room, autojump_clock):
    sink, began, ended = FullAfter(room), {}, []
    async with open_agent(sink, max_parallel=2) as agent:
        agent.register(worker(sink, began, ended, 1))
        for _ in range(2):  # The second batch finds the log already broken.
            with pytest.raises(OSError) as caught:
                await agent.run_batch([call(name, "work") for name in "abcd"])
            assert caught.value is sink.error
            assert sorted(ended) == sorted(began)
    assert began == {id_of(event): 0 for event in sink if event["type"] in STARTS}
    assert sink.refused == 1


async def test_a_program_stops_whichever_write_fails():
    began, ended = {}, []
    code = "await asyncio.gather(*(tools.work() for _ in range(3)), return_exceptions=True)\n"
    async with open_agent(None, mode="both", max_parallel_sub_calls=2) as root:
        for room in range(2, 9):
            sink = FullAfter(room)
            agent = root.agent("full", log=sink)
            agent.register(worker(sink, began, ended, 0.01))
            with pytest.raises(OSError) as caught:
                await agent.run_batch([program(f"while True:\n    {code}"), call("later", "work")])
            assert caught.value is sink.error
            assert began == {id_of(event): 0 for event in sink if event["type"] == "tool/ptc-dispatch-start"}
            began.clear()


async def test_a_stopped_programs_sub_calls_drain_before_the_caller_hears():
    ended = []

    @tool(is_concurrency_safe=True)
    async def work(ctx: ToolRunContext) -> None:
        """Clean up slowly once aborted."""
        with trio.CancelScope(shield=True):
            await ctx.signal.wait()
            await trio.sleep(0.05)
        ended.append(ctx.call_id)

    async with open_agent(FullAfter(3), mode="both") as agent:
        agent.register(work)
        with pytest.raises(OSError):
            await agent.execute(program("await asyncio.gather(tools.work(), tools.work())"))
        assert ended == ["p:ptc:1"]


async def test_a_handle_gives_the_logs_error_in_place_of_a_result_that_was_not_logged():
    sink = FullAfter(2)
    async with open_agent(sink) as agent:
        with pytest.raises(OSError) as on_leaving:
            async with agent.open_batch() as batch:
                with pytest.raises(OSError) as on_waiting:
                    await batch.submit(call("a")).result()
    assert on_waiting.value is on_leaving.value is sink.error


FULL_DISK = """
import json, resource, sys, trio
from dsh_sched import ToolCall, ToolRunContext, open_runtime, tool

began = []

@tool(is_concurrency_safe=True)
async def work(ctx: ToolRunContext) -> None:
    "Have an effect."
    began.append(ctx.call_id)
    await trio.sleep(0.001)

async def main():
    code = "while True: await asyncio.gather(tools.work(), tools.work(), return_exceptions=True)"
    program = ToolCall("p", "run_code", {"description": "Loop", "code": code})
    batch = [ToolCall(f"c{number}", "work", {}) for number in range(20)]
    async with open_runtime(mode="both", max_parallel=3) as runtime:
        runtime.register(work)
        await runtime.execute(ToolCall("warm", "run_code", {"description": "Start the sandbox", "code": "pass"}))
        for number, limit in enumerate(range(300, 4000, 331)):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
            try:
                await runtime.agent("a", log=f"{limit}.jsonl").run_batch([program] if number % 2 else batch)
            except OSError as error:
                print(json.dumps([error.errno, error.filename, began]))
            began.clear()

trio.run(main)
"""


def test_a_file_that_cannot_grow_repairs_with_every_effect_recorded_as_started(tmp_path):
    host = python("-c", f"import sys; sys.dont_write_bytecode = True{FULL_DISK}", cwd=tmp_path)
    assert (host.returncode, host.stderr) == (0, "")
    runs = list(map(json.loads, host.stdout.splitlines()))
    assert len(runs) == 12
    for number, name, began in runs:
        assert number == errno.EFBIG
        repair_log(tmp_path / name)
        assert_balanced(events := list(read_log(tmp_path / name)))
        codes = dict(outcomes(events))
        assert {codes[call_id] for call_id in began} <= {"ok", "TOOL_OUTCOME_UNKNOWN"}
    assert {"c0", "p:ptc:1"} <= set(itertools.chain.from_iterable(began for *_, began in runs))


KILLED = """
import os, signal, sys, trio
from dsh_sched import ToolCall, open_runtime, tool

@tool
async def step(fatal: bool) -> str:
    "Do a step, or die in it."
    if fatal:
        os.kill(os.getpid(), signal.SIGKILL)
    return "the real result"

async def main():
    async with open_runtime(log=sys.argv[1]) as runtime:
        runtime.register(step)
        await runtime.run_batch([ToolCall(name, "step", {"fatal": name == "b"}) for name in "abc"])

trio.run(main)
"""


def test_a_host_killed_during_the_second_of_three_calls(path):
    assert python("-c", KILLED, path).returncode == -signal.SIGKILL
    repair_log(path)
    events = list(read_log(path))
    assert outcomes(events) == [("a", "ok"), ("b", "TOOL_OUTCOME_UNKNOWN"), ("c", "TOOL_NOT_STARTED")]
    assert events[2]["data"]["content"] == [{"type": "text", "text": "the real result"}]


def test_a_host_killed_at_random_moments_leaves_a_true_log():
    soak = python(ROOT / "benchmarks/log_soak.py", "kill", "--runs", 12, "--seed", 7)
    assert soak.returncode == 0, soak.stdout + soak.stderr
    assert {"killed in batches: 6", "killed in programs: 6", "violations: 0"} <= set(soak.stdout.splitlines())


def test_the_soak_notices_an_effect_or_a_result_that_the_log_lacks(tmp_path):
    violations = runpy.run_path(ROOT / "benchmarks/log_soak.py")["violations"]
    run(tmp_path / "log", [call("a")])
    (tmp_path / "notes").write_text("effect a\neffect lost\nreturned a\nreturned gone\n")
    assert list(violations(tmp_path)) == [
        "lost had an effect, and it or its program is not recorded as started",
        "the caller was given the result of gone, and the log lacks it",
    ]
