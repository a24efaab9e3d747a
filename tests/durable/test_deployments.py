"""A worker that differs from the one that made a record goes on rightly, or leaves the record for one that can."""

import importlib
import time
from pathlib import Path

import pytest

from dsh_sched import Resolve
from dsh_sched.store import MemoryStore
from dsh_sched.workspace import workspace_tools
from durable.durable_kit import Bank, allow, codes, entries_of, store_with
from durable.test_programs import SESSIONS, numbers, open_clerk, program, result_of

HERE = Path(__file__).parent
TICKER = """\
import time
def tick(*counts):
    for _ in range(counts[{}]): time.time()
"""
# Each deployment of `ticker` takes its own number of readings from the arguments.
RETRYING = """
    import ticker
    for attempt in range(3):
        ticker.tick(9, 0, 20)
        try:
            return [attempt, await asyncio.wait_for(tools.parallel(hang=True), 300)]
        except TimeoutError:
            pass
"""


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    """Opens a clerk whose preloaded module is of one of three versions."""
    monkeypatch.syspath_prepend(tmp_path)

    def deploy(bank, version, **limits):
        (tmp_path / "ticker.py").write_text(TICKER.format(version) + "#" * version)  # Bytecode goes by the size too.
        importlib.invalidate_caches()
        return open_clerk(bank, preload=["ticker"], **limits)

    return deploy


async def why_stopped(clerk, answers=None):
    """Resume the run, which must stay as it is, and give the reason."""
    batch = await clerk.resume("r", answers)
    (blocked,) = [item for item in batch.pending if item.kind == "blocked"]
    assert (codes(batch), blocked.name) == (["SUSPENDED"], "run_code")
    return blocked.reason


@pytest.mark.parametrize("version", [1, 2], ids=["fewer", "more"])
async def test_a_module_that_reads_the_clock_otherwise_brings_no_timeout_and_no_second_charge(deploy, version):
    bank = Bank()
    async with deploy(bank, 0) as clerk:
        await bank.interrupt(lambda: clerk.run_batch(program(RETRYING), run_id="r"))
        (pending,) = (await clerk.resume("r")).pending
    async with deploy(bank, version) as clerk:
        (result,) = (await clerk.resume("r", {pending.id: Resolve("charged")})).results
    assert (result.value["result"], numbers(bank)) == ([0, "charged"], [1])


async def test_a_record_of_version_1_brings_no_false_timeout_either(deploy):
    """Version 0.1.0 made it from `RETRYING`, and charged again when the module took fewer readings."""
    bank = Bank(store_with((HERE / "retrying-version-1.jsonl").read_bytes().splitlines()))
    bank.hanging = False
    for version in (1, 2):
        async with deploy(bank, version) as clerk:
            assert "dsh-sched 0.1.0" in await why_stopped(clerk)
    async with deploy(bank, 0) as clerk:
        (pending,) = (await clerk.resume("r")).pending
        (result,) = (await clerk.resume("r", {pending.id: Resolve("charged")})).results
    assert (result.value["result"], bank.effects) == ([0, "charged"], [])


@pytest.mark.parametrize("version", [1, 2], ids=["fewer", "more"])
async def test_the_programs_own_readings_are_the_same_whatever_a_module_reads(deploy, version):
    code = """
        import ticker, time
        times, end = [], time.process_time() + 0.15
        for _ in range(8):
            ticker.tick(30, 0, 90)
            times.append(time.time())
            await tools.parallel(times=times)
        while time.process_time() < end: sum(range(300_000))
        await tools.parallel(ask=True, at=time.time())
        return times == sorted(set(times))
    """
    bank = Bank()
    async with deploy(bank, 0) as clerk:
        batch = await clerk.run_batch(program(code), run_id="r")
    async with deploy(bank, version) as clerk:
        assert (await clerk.resume("r", allow(batch))).results[0].text == "true"


async def test_a_replay_stops_if_a_modules_reading_could_be_given_the_time_of_another(deploy):
    code = """
        import ticker
        ticker.tick(4, 0, 9)
        sum(range(2 * 10**7))  # For over a tenth of a second.
        ticker.tick(1, 1, 1)
        await tools.parallel()
        await tools.parallel(ask=True)
    """
    bank = Bank()
    async with deploy(bank, 0) as clerk:
        batch = await clerk.run_batch(program(code), run_id="r")
    async with deploy(bank, 2) as clerk:
        assert "What differs here: the package ticker was" in await why_stopped(clerk, allow(batch))
    async with deploy(bank, 0) as clerk:
        assert codes(await clerk.resume("r")) == ["ok"]
    assert numbers(bank) == [1, 2]


async def test_a_program_that_a_crash_cut_short_is_left_too_and_a_person_can_give_it_up(deploy):
    bank = Bank()
    async with deploy(bank, 0) as clerk:
        await clerk.run_batch(program("import ticker\nawait tools.parallel(n=1)\nawait tools.parallel()"), run_id="r")
    entries = entries_of(bank.store)
    bank = Bank(store_with(entries[: next(n for n, entry in enumerate(entries) if b'["reply",1]' in entry)]))
    async with open_clerk(bank) as clerk:
        assert (await why_stopped(clerk)).endswith('- p:ptc:1 parallel {"n":1}: succeeded')
        (item,) = await clerk.inbox()
        assert (codes(await clerk.resume("r", {item.id: "rejected"})), bank.effects) == (["NOT_APPROVED"], [])


LESSER_WORKERS = [
    ({"preload": []}, "the package ticker was"),
    ({"preload": ["ticker"], "memory_mb": 32}, "memory_mb was 512 and is 32"),
    ({"preload": ["ticker"], "cpu_ms": 10}, "cpu_ms was 60000 and is 10"),
]
DEMANDING = "import ticker\nn = len(bytes(10**8)) + sum(n * 0 for n in range(3 * 10**6))\nawait tools.parallel()\n"


async def test_a_worker_that_cannot_replay_a_program_leaves_it_for_one_that_can(deploy):
    bank = Bank()
    async with deploy(bank, 0) as clerk:
        batch = await clerk.run_batch(program(f"{DEMANDING}await tools.parallel(ask=True)"), run_id="r")
    for limits, difference in LESSER_WORKERS:
        async with open_clerk(bank, **limits) as clerk:
            assert difference in await why_stopped(clerk, allow(batch))
    async with deploy(bank, 0) as clerk:
        assert codes(await clerk.resume("r")) == ["ok"]
    assert numbers(bank) == [1, 2]


async def test_a_worker_that_cannot_rebuild_a_session_leaves_it_whole(deploy):
    bank = Bank()
    async with deploy(bank, 0) as clerk:
        await result_of(clerk.agent("analyst", session="s"), DEMANDING)
    for limits, difference in LESSER_WORKERS:
        async with open_clerk(bank, **limits) as clerk:
            result = await result_of(clerk.agent("analyst", session="s"), "await tools.parallel()")
            assert (result.error.info.code, difference in result.text) == ("SESSION_UNAVAILABLE", True), result.text
    async with deploy(bank, 1) as clerk:
        assert (await result_of(clerk.agent("analyst", session="s"), "n")).text == "100000000"
    assert numbers(bank) == [1]


@pytest.mark.parametrize(
    ("limit", "first", "other", "n"),
    [("memory_mb", 512, 64, "200000000"), ("memory_mb", 64, 512, "-1"), ("max_sub_calls", 9, 8, "200000000")],
)
async def test_a_session_is_not_rebuilt_under_a_limit_that_could_change_what_it_caught(limit, first, other, n):
    bank = Bank()
    async with open_clerk(bank, **{limit: first}) as clerk:
        analyst = clerk.agent("analyst", session="s")
        await result_of(analyst, "def size():\n  try: return len(bytes(200_000_000))\n  except Exception: return -1")
        await result_of(analyst, "n = size()")
    async with open_clerk(bank, **{limit: other}) as clerk:
        result = await result_of(clerk.agent("analyst", session="s"), "await tools.parallel(n=n)")
    assert (result.is_error, bank.effects) == (True, [])
    assert result.error.info.code == "SESSION_UNAVAILABLE"
    assert f"{limit} was {first} and is {other}" in result.text
    async with open_clerk(bank, **{limit: first}) as clerk:
        assert (await result_of(clerk.agent("analyst", session="s"), "return n")).text == n


async def test_a_session_that_could_catch_no_lack_of_memory_goes_on_with_more():
    bank = Bank()
    async with open_clerk(bank, memory_mb=64) as clerk:
        await result_of(clerk.agent("analyst", session="s"), "try: n = int('x')\nexcept ValueError: n = 1")
    for code in ("try: n += 1\nexcept Exception: pass", "return n"):
        async with open_clerk(bank) as clerk:
            result = await result_of(clerk.agent("analyst", session="s"), code)
    assert result.text == "2"


async def test_the_model_is_told_of_a_program_that_now_raises_at_an_earlier_line(deploy):
    bank = Bank()
    async with deploy(bank, 0) as clerk:
        analyst = clerk.agent("analyst", session="s")
        await result_of(analyst, "rate = 1")
        await result_of(analyst, "import ticker\nrate = 2\n1 / 0")
    async with open_clerk(bank) as clerk:
        result = await result_of(clerk.agent("analyst", session="s"), "return rate")
    assert (result.value["result"], "This time <program 2> printed" in result.text) == (1, True)


async def test_a_rebuild_has_the_access_to_files_that_its_programs_had(tmp_path):
    bank = Bank()
    for write, code in ((True, "with open('a', 'w') as file: n = file.write('abc')"), (False, "return n")):
        async with open_clerk(bank) as clerk:
            for each in workspace_tools(tmp_path, write=write, files=True):
                clerk.register(each)
            result = await result_of(clerk.agent("analyst", session="s"), code)
    assert result.text == "3"


async def test_a_holder_that_has_lost_its_session_runs_nothing_on_stale_variables():
    pay = "if not is_paid: await tools.parallel()\nis_paid = True"
    holds = []

    class Store(MemoryStore):
        def hold(self, scope, name, *, create):
            holds.append(super().hold(scope, name, create=create))
            return holds[-1]

    bank = Bank(Store())
    async with open_clerk(bank) as clerk, open_clerk(bank) as elsewhere:
        stale = clerk.agent("analyst", session="s")
        await result_of(stale, "is_paid = False")
        holds[0].release()  # As when its lease has run out.
        with elsewhere.agent("analyst", session="s") as other:
            await result_of(other, pay)
            for _ in range(2):
                assert (await result_of(stale, pay)).error.info.code == "SESSION_BUSY"
    assert numbers(bank) == [1]


@pytest.mark.parametrize("session", [True, "s"])
async def test_a_suspended_program_does_not_resume_on_a_session_that_only_ends_alike(session):
    bank = Bank()
    async with open_clerk(bank) as clerk:
        analyst = clerk.agent("analyst", session=session)
        await analyst.session.set(payee="Ada")
        await analyst.session.set(amount=5)
        batch = await analyst.run_batch(
            program("await tools.parallel(ask=True)\nawait tools.parallel(to=payee)"), run_id="r"
        )
        await analyst.session.reset()
        await analyst.session.set(payee="Eve")
        await analyst.session.set(amount=5)
        assert (codes(await analyst.resume("r", allow(batch))), bank.effects) == (["REPLAY_DIVERGED"], [])


async def test_a_session_can_be_purged_as_soon_as_its_agent_is_closed():
    class Store(MemoryStore):
        def hold(self, scope, name, *, create):
            hold = super().hold(scope, name, create=create)
            release = hold.release
            hold.release = lambda: (time.sleep(0.2), release())  # As a store across a network is slow to.
            return hold

    async with open_clerk(Bank(Store())) as clerk:
        with clerk.agent("analyst", session="s") as analyst:
            await analyst.session.set(n=1)
        assert await clerk.purge() == 1


async def test_a_session_that_version_2_stored_goes_on():
    bank = Bank()
    hold = bank.store.hold(SESSIONS, "s", create=True)
    hold.append((HERE / "session-version-2.jsonl").read_bytes().splitlines())
    hold.release()
    async with open_clerk(bank) as clerk:
        result = await result_of(clerk.agent("analyst", session="s"), "return [n, row, is_late]")
    assert (result.text, bank.effects) == ('[1,"did p:ptc:1",true]', [])
