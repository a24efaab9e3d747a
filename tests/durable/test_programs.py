"""A program is suspended in the middle, and goes on in another process as if nothing had happened."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import anyio
import pytest

from dsh_sched import (
    Accept,
    ImageBlock,
    Resolve,
    SandboxConfig,
    ToolCall,
    ToolDefinition,
    ToolOutputDefinition,
    UserMessage,
    policies,
)
from dsh_sched.store import MemoryStore, RunBusyError, StoreError
from dsh_sched.workspace import workspace_tools
from durable.durable_kit import Bank, SpiedStore, allow, codes, entries_of, store_with
from processes import sandboxed

HERE = Path(__file__).parent
SESSIONS = '["session", "clerk", "analyst"]'
ANALYSTS_RUNS = '["run", "clerk", "analyst"]'
PID = "import random\npid = random._os.getpid()\n"


def program(code, **arguments):
    return [ToolCall("p", "run_code", {"description": "A test", "code": textwrap.dedent(code), **arguments})]


def numbers(bank):
    return [int(effect.rpartition(":")[2]) for effect in bank.effects]


def open_clerk(bank, **limits):
    return bank.clerk(mode="both", sandbox=SandboxConfig(**limits))


async def result_of(agent, code, **arguments):
    return await agent.execute(*program(code, **arguments))


def test_sample_programs_that_are_cut_anywhere_go_on_or_stop_whole_on_each_deployment():
    command = [sys.executable, HERE.parent.parent / "benchmarks" / "replay_sweep.py", "--cuts", "1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert (done.returncode, "0 repeated an effect, 0 went wrong" in done.stdout) == (0, True), done.stderr


@pytest.mark.loops
async def test_all_that_can_be_asked_is_asked_together_and_nothing_runs_twice():
    bank = Bank()
    code = """
        import time, uuid
        order, began = uuid.uuid4(), time.time()
        print("before")
        first = await tools.parallel(order=order)
        async def later():
            await tools.parallel()
            return await tools.parallel(ask=True, began=began)
        rest = await asyncio.gather(tools.parallel(ask=True, order=order), later())
        print("after")
        return [order, began, first, *rest]
    """
    async with open_clerk(bank) as clerk:
        batch = await clerk.run_batch(program(code), run_id="r")
        with anyio.fail_after(30):  # Only the template and its spares are left.
            while len(sandboxed()) != 2:
                await anyio.sleep(0.01)
    assert (codes(batch), numbers(bank)) == (["SUSPENDED"], [1, 3])
    order, began = batch.pending[0].arguments["order"], batch.pending[1].arguments["began"]
    async with open_clerk(bank) as clerk:
        assert (await clerk.resume("r")).pending == batch.pending
        half = await clerk.resume("r", {batch.pending[1].id: "allowed-once"})
        assert half.pending == batch.pending[:1]
        (result,) = (await clerk.resume("r", allow(half))).results
    did = [f"did p:ptc:{n}" for n in (1, 2, 4)]
    assert result.value == {"logs": ["before", "after"], "result": [order, began, *did]}
    assert numbers(bank) == [1, 3, 4, 2]
    assert bank.commits == [*bank.effects, "p"]


async def test_monotonic_time_stands_still_while_suspended_and_the_time_of_day_does_not():
    bank = Bank()
    code = """
        import time
        began = time.monotonic(), time.time()
        await asyncio.wait_for(tools.parallel(ask=True), 60)
        return [time.monotonic() - began[0], time.time() - began[1]]
    """
    async with open_clerk(bank) as clerk:
        batch = await clerk.run_batch(program(code), run_id="r")
        await anyio.sleep(0.3)
        monotonic, of_day = (await clerk.resume("r", allow(batch))).results[0].value["result"]
    assert of_day - monotonic > 0.25


async def test_a_program_that_polls_for_a_parked_call_is_suspended_too():
    bank = Bank()
    code = "task = asyncio.create_task(tools.parallel(ask=True))\nwhile not task.done(): await asyncio.sleep(0)"
    async with open_clerk(bank) as clerk:
        batch = await clerk.run_batch(program(code), run_id="r")
        assert codes(batch) + codes(await clerk.resume("r", allow(batch))) == ["SUSPENDED", "ok"]


@pytest.mark.loops
async def test_a_program_never_sees_an_unknown_outcome_first():
    bank = Bank()
    code = """
        while True:
            try: return await tools.parallel(hang=True)
            except ToolCallError: pass
    """
    async with open_clerk(bank) as clerk:
        await bank.interrupt(lambda: clerk.run_batch(program(code), run_id="r"))
        (pending,) = (await clerk.resume("r")).pending
        assert (pending.kind, pending.call_id) == ("unknown", "p:ptc:1")
        assert (await clerk.resume("r", {pending.id: Resolve("found")})).results[0].text == "found"
    assert numbers(bank) == [1]


async def test_a_call_that_the_program_cancelled_does_not_run_on_resuming():
    bank = Bank()
    code = """
        task = asyncio.create_task(tools.parallel(ask=True))
        await asyncio.sleep(0)  # So that it is sent first, and is parked by the time the next one is answered.
        await tools.parallel()
        task.cancel()
        await asyncio.sleep(0.01)
    """
    async with open_clerk(bank) as clerk:
        await clerk.run_batch(program(code), run_id="r")
    entries = entries_of(bank.store)
    (question,) = [json.loads(entry)["id"] for entry in entries if b'"deferred"' in entry]
    cut = next(n for n, entry in enumerate(entries) if b'"cancel"' in entry)
    bank = Bank(store_with(entries[: cut + 1]))
    async with open_clerk(bank) as clerk:
        assert codes(await clerk.resume("r", {question: "allowed-once"})) == ["ok"]
    assert bank.effects == []


@pytest.mark.loops("trio")
async def test_a_program_that_ran_out_of_time_never_sees_the_aborts_that_followed(manual_clock):
    bank = Bank()
    code = """
        print("trying")
        while True:
            try: return await tools.parallel(hang=True)
            except ToolCallError: pass
    """

    async def pass_time():
        await bank.has_hung.wait()
        manual_clock.jump(0.6)

    async with open_clerk(bank, wall_ms=500) as clerk, anyio.create_task_group() as group:
        group.start_soon(pass_time)
        (first,) = (await clerk.run_batch(program(code), run_id="r")).results
    entries = entries_of(bank.store)
    bank = Bank(store_with(entries[:-2]))  # Without the program's own outcome and commit.
    async with open_clerk(bank, wall_ms=500) as clerk:
        assert (await clerk.resume("r")).results == [first]
    assert (first.meta["kind"], bank.effects) == ("timeout", [])


@pytest.mark.parametrize(
    "astray",
    [
        "await tools.parallel(ask=True, pid=pid)",
        "if pid != first: return\nawait tools.parallel(ask=True)",
        "if pid != first: await asyncio.sleep(999)\nawait tools.parallel(ask=True)",
    ],
    ids=["arguments", "ends", "waits"],
)
async def test_a_replay_that_goes_another_way_runs_nothing_and_lists_what_did_run(astray):
    bank = Bank()
    async with open_clerk(bank, cpu_ms=150) as clerk:

        async def pids(arguments, context):
            return " ".join(str(child.pid) for child in sandboxed())

        clerk.register(bank.tool("pids", pids))
        code = f"{PID}first = pid if str(pid) in (await tools.pids(note='n')).split() else 0\n{astray}"
        batch = await clerk.run_batch(program(code), run_id="r")
        (result,) = (await clerk.resume("r", allow(batch))).results
        assert (result.error.info.code, bank.effects) == ("REPLAY_DIVERGED", [])
        assert result.text.endswith('did run, and stand:\n- p:ptc:1 pids {"note":"n"}: succeeded')
        assert [(run.state, run.pending) for run in await clerk.runs()] == [("finished", [])]


async def test_a_replay_has_values_as_policy_left_them_and_keeps_what_calls_attached():
    bank, image = Bank(), ImageBlock("image/png", "AAAA")

    async def look(arguments, context):
        context.defer_context(UserMessage("seen"))
        context.conclude_turn()
        return "secret"

    async def redact(execution, result, next):
        return Accept(value="redacted") if execution.name == "look" else await next()

    async with open_clerk(bank) as clerk:
        output = ToolOutputDefinition({"type": "string"}, lambda arguments, value: [image])
        dispose = [
            clerk.register(ToolDefinition("look", "", {"type": "object"}, output, look)),
            clerk.on("tools/post-execute", redact),
        ]
        batch = await clerk.run_batch(program("a = await tools.look()\nawait tools.parallel(ask=True)\na"), run_id="r")
        for each in dispose:
            each()
        (result,) = (await clerk.resume("r", allow(batch))).results
    assert (result.text, result.concludes_turn) == ("'redacted'", True)
    assert [list(message.content) for message in result.additional_contexts] == [
        [image],
        list(UserMessage("seen").content),
    ]


async def test_a_wrapper_that_retries_does_not_start_a_suspended_program_again():
    bank = Bank()

    async def insist(execution, next):
        result = await next()
        return await next() if result.is_error else result

    async with open_clerk(bank) as clerk:
        clerk.on("tools/execute", insist)
        batch = await clerk.run_batch(program("await tools.parallel()\nawait tools.parallel(ask=True)"), run_id="r")
        assert codes(batch) + codes(await clerk.resume("r", allow(batch))) == ["SUSPENDED", "ok"]
    assert numbers(bank) == [1, 2]


async def test_a_write_to_a_file_waits_for_approval_and_the_replay_reads_what_it_read_before(tmp_path):
    bank = Bank()
    (tmp_path / "in.csv").write_text("a,1\nb,2\n")
    code = """
        import csv, tempfile, uuid
        with open("in.csv") as source, tempfile.TemporaryFile("w+") as scratch:
            scratch.write(str(sum(int(n) for _, n in csv.reader(source))))
            scratch.seek(0)
            with open(f"{uuid.uuid4()}.txt", "w") as out:
                out.write(scratch.read())
    """

    def with_files(clerk):
        for each in workspace_tools(tmp_path, write=True, files=True):
            clerk.register(each)
        policies.permissions(clerk, ask=["write_file"])
        return clerk

    async with open_clerk(bank) as clerk:
        batch = await with_files(clerk).run_batch(program(code), run_id="r")
    (tmp_path / "in.csv").unlink()
    async with open_clerk(bank) as clerk:
        assert codes(await with_files(clerk).resume("r", allow(batch))) == ["ok"]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {batch.pending[0].arguments["path"]: "3"}


async def test_without_a_sandbox_a_half_done_program_waits_for_one():
    bank = Bank()
    async with open_clerk(bank) as clerk:
        batch = await clerk.run_batch(program("await tools.parallel()\nawait tools.parallel(ask=True)"), run_id="r")
    async with open_clerk(bank, preload=["no_such_module"]) as clerk:
        (item,) = (await clerk.resume("r", allow(batch))).pending
        assert (item.kind, "no_such_module" in item.reason) == ("blocked", True)
    async with open_clerk(bank) as clerk:
        assert codes(await clerk.resume("r")) == ["ok"]
    assert numbers(bank) == [1, 2]


@pytest.mark.loops
async def test_a_store_that_fails_stops_the_program_and_it_goes_on_later():
    is_down = True

    def fail(entries):
        if is_down and any(b'"0.1/3"' in entry for entry in entries):
            raise StoreError("down")

    bank = Bank(SpiedStore(fail))
    code = "for _ in range(5):\n    try: await tools.repeatable()\n    except ToolCallError as error: print(error)"
    async with open_clerk(bank) as clerk:
        with pytest.raises(StoreError, match="down"):
            await clerk.run_batch(program(code), run_id="r")
        assert numbers(bank) == [1, 2]
        is_down = False
        assert (await clerk.resume("r")).results[0].value == {"logs": []}
    assert sorted(set(numbers(bank))) == [1, 2, 3, 4, 5]


async def test_a_damaged_entry_of_a_program_is_named_and_nothing_runs():
    bank = Bank()
    async with open_clerk(bank) as clerk:
        batch = await clerk.run_batch(program("await tools.parallel(ask=True)"), run_id="r")
    bank = Bank(store_with([entry.replace(b'"tape"', b'"tale"') for entry in entries_of(bank.store)]))
    async with open_clerk(bank) as clerk:
        with pytest.raises(StoreError, match="damaged"):
            await clerk.resume("r", allow(batch))
    assert bank.effects == []


# Sessions.

ASKING = "n += 1\nawait tools.parallel(ask=True, n=n, chance=random.random())\nn += 1"


@pytest.mark.loops
async def test_a_session_with_an_id_outlives_its_runtime_and_has_one_holder(store_target):
    bank = Bank(store_target)
    async with open_clerk(bank) as clerk, open_clerk(bank) as elsewhere:
        rival = elsewhere.agent("analyst", session="s")
        with clerk.agent("analyst", session="s") as analyst:
            await analyst.session.set(n=1)
            await result_of(analyst, "rows = (row for row in [await tools.parallel(), '\\ud800', 2**70])\nnext(rows)")
            assert (await result_of(rival, "n")).error.info.code == "SESSION_BUSY"
            with pytest.raises(RunBusyError, match="busy"):
                await rival.session.reset()
            (await analyst.session.fork("copy")).close()
            with pytest.raises(ValueError, match="already has"):
                await analyst.session.fork("copy")
        assert (await result_of(clerk.agent("analyst", session="s"), "n += 1\nn")).text == "2"
    async with open_clerk(bank) as clerk:
        for name, n in (("analyst", 2), ("copy", 1)):
            with clerk.agent(name, session="s") as agent:
                assert (await result_of(agent, "return [n, *rows]")).value["result"] == [n, "\ud800", 2**70]
                await agent.session.reset()
        for name, session in (("analyst", "s"), ("analyst", "another"), ("stranger", "s")):
            assert "NameError" in (await result_of(clerk.agent(name, session=session), "n")).text
    assert numbers(bank) == [1]


@pytest.mark.loops
async def test_a_session_is_busy_while_its_program_is_suspended_even_after_a_restart():
    bank = Bank()
    async with open_clerk(bank) as clerk:
        analyst = clerk.agent("analyst", session="s")
        await result_of(analyst, "import random\nn = 0")
        batch = await analyst.run_batch(program(ASKING), run_id="r")
    async with open_clerk(bank) as clerk:
        analyst = clerk.agent("analyst", session="s")
        busy = await result_of(analyst, "n = 100", fresh=True)
        assert (busy.error.info.code, "'r'" in busy.text) == ("SESSION_BUSY", True)
        with pytest.raises(RunBusyError):
            await analyst.session.set(n=100)
        assert codes(await analyst.resume("r", allow(batch))) == ["ok"]
        await analyst.run_batch(program(ASKING), run_id="to be aborted")
        await analyst.abort_run("to be aborted")
        assert (await result_of(analyst, "n")).text == "2"
    async with open_clerk(bank) as clerk:
        assert (await result_of(clerk.agent("analyst", session="s"), "n")).text == "2"
    assert numbers(bank) == [1]


async def test_a_run_whose_session_another_worker_holds_is_listed_as_one_to_resume():
    bank = Bank()
    async with open_clerk(bank) as first, open_clerk(bank) as second:
        with first.agent("analyst", session="s") as analyst:
            await result_of(analyst, "import random\nn = 0")
            batch = await analyst.run_batch(program(ASKING), run_id="r")
            with pytest.raises(RunBusyError):
                await second.agent("analyst", session="s").resume("r", allow(batch))
            assert [each.state for each in await analyst.runs()] == ["interrupted"]
            assert codes(await analyst.resume("r")) == ["ok"]


async def test_a_suspended_program_resumes_only_on_the_session_that_it_began_on():
    bank = Bank()
    async with open_clerk(bank) as clerk:
        analyst = clerk.agent("analyst", session=True)
        fresh = await analyst.run_batch(program(f"import random\nn = 0\n{ASKING}", fresh=True), run_id="fresh")
        assert codes(await analyst.resume("fresh", allow(fresh))) == ["ok"]
        batch = await analyst.run_batch(program(ASKING), run_id="r")
        await analyst.session.reset()
        (result,) = (await analyst.resume("r", allow(batch))).results
    assert (result.error.info.code, "no longer as it was" in result.text) == ("REPLAY_DIVERGED", True)
    assert numbers(bank) == [1]


async def test_a_crash_between_the_run_and_its_session_applies_the_program_once():
    bank = Bank(SpiedStore())
    async with open_clerk(bank) as clerk:
        analyst = clerk.agent("analyst", session="s")
        await analyst.session.set(n=0)
        await analyst.run_batch(program("n += 1\nreturn await tools.repeatable()"), run_id="r")
    appends = [entries for entries, _ in bank.store.appends if entries]
    for cut in range(1, len(appends) + 1):
        store = MemoryStore()
        for entries in appends[:cut]:
            is_of_run = entries[0].startswith(b'{"type"')
            hold = store.hold(*((ANALYSTS_RUNS, "r") if is_of_run else (SESSIONS, "s")), create=True)
            hold.append(entries)
            hold.release()
        async with open_clerk(Bank(store)) as clerk:
            analyst = clerk.agent("analyst", session="s")
            batch = await analyst.run_batch(program("n += 1\nreturn await tools.repeatable()"), run_id="r")
            assert (batch.results[0].text, (await result_of(analyst, "n")).text) == ("did p:ptc:1", "1")


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ([b'{"format":"dsh-sched session","version":3}', b"?"], "newer"),
        ([b'{"format":"dsh-sched session","version":1}', b'{"code":1}'], "damaged"),
        ([b'{"format":"dsh-sched session","version":2}', b'["cancel",1]'], "damaged"),
        ([b"\xff"], "damaged"),
    ],
)
async def test_a_session_that_cannot_be_read_runs_nothing_and_is_left_until_it_is_reset(entries, words):
    bank = Bank()
    hold = bank.store.hold(SESSIONS, "s", create=True)
    hold.append(entries)
    hold.release()
    async with open_clerk(bank) as clerk:
        analyst = clerk.agent("analyst", session="s")
        result = await result_of(analyst, "await tools.parallel()", fresh=True)
        assert (result.error.info.code, words in result.text, bank.effects) == ("SESSION_UNAVAILABLE", True, [])
        with pytest.raises(StoreError, match=words):
            await analyst.session.set(n=1)
        await analyst.session.reset()
        assert (await result_of(analyst, "1")).text == "1"


async def test_while_the_store_is_down_nothing_runs_and_afterwards_nothing_is_lost():
    is_down = False

    def fail(entries):
        if is_down:
            raise StoreError("the disk is full")

    async def break_store(arguments, context):
        nonlocal is_down
        is_down = True
        return ""

    bank = Bank(SpiedStore(fail))
    async with open_clerk(bank) as clerk:
        clerk.register(bank.tool("break_store", break_store))
        analyst = clerk.agent("analyst", session="s")
        await result_of(analyst, "n = 1")
        is_down = True
        assert (await result_of(analyst, "await tools.parallel()")).error.info.code == "SESSION_UNAVAILABLE"
        is_down = False
        assert "may be lost: the disk is full" in (await result_of(analyst, "n += 1\nawait tools.break_store()")).text
        assert (await result_of(analyst, "await tools.parallel()")).error.info.code == "SESSION_UNAVAILABLE"
        is_down = False
        assert (await result_of(analyst, "n")).text == "2"
    async with open_clerk(bank) as clerk:
        assert ((await result_of(clerk.agent("analyst", session="s"), "n")).text, bank.effects) == ("2", [])


async def test_a_session_and_a_program_that_version_1_stored_still_resume():
    bank = Bank()
    for file, key in (("session", (SESSIONS, "s")), ("program", (ANALYSTS_RUNS, "r"))):
        hold = bank.store.hold(*key, create=True)
        hold.append((HERE / f"{file}-version-1.jsonl").read_bytes().splitlines())
        hold.release()
    async with open_clerk(bank) as clerk:
        analyst = clerk.agent("analyst", session="s")
        batch = await analyst.resume("r")
        (result,) = (await analyst.resume("r", allow(batch))).results
        assert result.value == {"logs": ["did p:ptc:1"], "result": batch.pending[0].arguments["order"]}
        assert (await result_of(analyst, "n")).text == "2"
    assert numbers(bank) == [2]
