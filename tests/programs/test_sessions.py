"""A session keeps an agent's variables, and a rebuilt one is the same as the live one, with no tool run again."""

import contextlib
import os
import pathlib
import random
import signal
import subprocess
import sys

import anyio
import psutil
import pytest

from dsh_sched import AbortSignal, SandboxConfig, ToolCall, ToolError, ToolRunContext, aio, tool
from dsh_sched._core.ptc import session_record
from dsh_sched._core.ptc.config import WithoutLanguageLayer
from loops import open_runtime
from processes import is_running, sandboxed
from programs.bench import kind_of, linux_only, program, samples

DURABLE = samples("durable.txt")
ROLLED_BACK = "variables are as they were before this program. Its tool calls stand."


class Lab:
    """A runtime with tools that note each run of their bodies. Only one session keeps its child."""

    def __init__(self, root):
        self.root = root
        self.ran = []
        self.holding = anyio.Event()
        self._other = root.agent("other", session=True)
        chance = random.Random(0)

        @tool(is_concurrency_safe=True)
        async def read(key: str, delay: float = 0) -> dict:
            self.ran.append(key)
            await anyio.sleep(delay or chance.random() * 0.006)
            return {"key": key, "size": sum(key.encode()) % 97}

        @tool(is_concurrency_safe=True)
        async def write(key: str, value: object) -> None:
            self.ran.append(key)
            await anyio.sleep(chance.random() * 0.002)

        @tool(is_concurrency_safe=True)
        async def flaky(key: str, attempt: int) -> None:
            self.ran.append(key)
            if attempt < 2:
                raise ToolError("try later", code="BUSY")

        @tool(is_concurrency_safe=True)
        async def hold() -> None:
            self.holding.set()
            await anyio.sleep_forever()

        for each in (read, write, flaky, hold):
            root.register(each)

    async def evict(self):
        await value(self._other, "pass")


@contextlib.asynccontextmanager
async def open_lab(config=SandboxConfig, **limits):
    async with open_runtime(mode="both", sandbox=config(**{"max_sessions": 1, **limits})) as root:
        yield Lab(root)


async def run(agent, code, **options):
    return await agent.execute(program(code), **options)


async def value(agent, code):
    result = await run(agent, code)
    assert not result.is_error, result.text
    assert "session" not in result.text.replace(str(result.value.get("result")), "")
    return result.value.get("result")


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.01)


@pytest.mark.loops
async def test_variables_functions_and_imports_are_kept_for_that_agent_alone():
    async with open_lab() as lab:
        agent = lab.root.agent("a", session=True)
        first = """
            import math
            row = await tools.read(key="a")
            squares = (n * n for n in range(9))
            input, total = "text", 0
            def add(n):
                nonlocal total
                total += n
        """
        await value(agent, first)
        for n in range(3):
            code = "add(2)\nreturn [row['key'], next(squares), math.floor(1.5), input, total]"
            assert await value(agent, code) == ["a", n * n, 1, "text", 2 * n + 2]
            await lab.evict()
        assert lab.ran == ["a"]
        for stranger in (lab.root, agent.agent("below"), lab.root.agent("a", session=True)):
            assert "NameError" in (await run(stranger, "return row")).text
        assert agent.agent("below").session is None


async def test_every_sample_leaves_the_same_variables_when_it_is_rebuilt():
    look = "return {name: repr(item) for name, item in vars(sys.modules['__main__']).items() if type(item) in KINDS}"
    async with open_lab(WithoutLanguageLayer) as lab:
        for title, code in DURABLE.items():
            with lab.root.agent(title, session=True) as agent:
                await value(agent, code)
                await value(agent, "import sys\nKINDS = (int, float, str)")
                live, ran = await value(agent, look), len(lab.ran)
                await lab.evict()
                assert await value(agent, look) == live, title
                assert len(lab.ran) == ran


async def test_after_an_exception_the_variables_stay_and_tracebacks_have_each_programs_lines():
    async with open_lab() as lab:
        agent = lab.root.agent("a", session=True)
        assert kind_of(await run(agent, "x = 1\ndef f():\n    return 1 / 0\nraise KeyError")) == "exception"
        assert kind_of(await run(agent, "y = 2\nreturn print")) == "invalid-output"
        assert kind_of(await run(agent, "def (")) == "exception"
        await lab.evict()
        text = (await run(agent, "print(x + y)\nf()")).text
        assert '"<program 4>", line 2, in <program>\n    f()\n' in text
        assert '"<program 1>", line 3, in f\n    return 1 / 0\n' in text
        assert text.endswith("It had printed:\n3")
        assert "Nothing is kept" not in (await run(agent, "z")).text


@pytest.mark.parametrize(
    ("end", "kind"),
    [
        ("while True: pass", "timeout"),
        ("sum(range(10**15))", "timeout"),
        ("await tools.hold()", "timeout"),
        ("bytes(10**9)", "memory"),
        ("import random; random._os._exit(3)", "worker-exit"),
    ],
)
async def test_after_a_lost_process_the_variables_are_as_before_that_program(end, kind):
    async with open_lab(cpu_ms=300, wall_ms=2000 if "hold" in end else 60_000) as lab:
        agent = lab.root.agent("a", session=True)
        await value(agent, "rows = [await tools.read(key='first')]")
        result = await run(agent, f"rows.append(await tools.read(key='second'))\n{end}")
        assert kind_of(result) == kind
        assert ROLLED_BACK in result.text
        assert await value(agent, "return len(rows)") == 1
        assert lab.ran == ["first", "second"]


@pytest.mark.loops
async def test_after_an_abort_the_variables_are_as_before_that_program():
    async with open_lab() as lab:
        agent, abort = lab.root.agent("a", session=True), AbortSignal()
        await value(agent, "n = 1")
        async with agent.open_batch(signal=abort) as batch:
            batch.submit(program("n = 2\nawait tools.hold()"))
            await lab.holding.wait()
            abort.abort()
        assert batch.results[0].error.info.code == "ABORTED"
        assert ROLLED_BACK in batch.results[0].text
        assert await value(agent, "return n") == 1


async def test_each_program_has_budgets_of_its_own_and_so_has_its_replay():
    async with open_lab(cpu_ms=250, max_sub_calls=1, max_output_bytes=100) as lab:
        agent = lab.root.agent("a", session=True)
        code = """
            import time
            end = time.process_time() + 0.12
            while time.process_time() < end: sum(range(9999))
            print("x" * 60)
            row = await tools.read(key="a")
        """
        for _ in range(4):
            result = await run(agent, code)
            assert (result.text, result.meta["subCalls"]) == ("x" * 60, 1)
            assert 119 <= result.meta["cpuMs"] < 250
        await lab.evict()
        assert await value(agent, "return end > 0.4") is True
        assert "line 1" in (await run(agent, "while True: pass")).text


@pytest.mark.loops
async def test_what_a_program_leaves_running_is_cancelled_and_never_reaches_the_next():
    async with open_lab() as lab:
        agent = lab.root.agent("a", session=True)
        code = """
            lock, notes = asyncio.Lock(), []
            async def linger():
                async with lock:
                    try: await tools.hold()
                    finally: await tools.write(key="too late", value=0)
            async def stubborn():
                while True:
                    try: await asyncio.sleep(0.001)
                    except asyncio.CancelledError: pass
            tasks = [asyncio.create_task(linger()), asyncio.create_task(stubborn())]
            await tools.read(key="a", delay=0.01)
            asyncio.get_running_loop().call_later(0.5, notes.append, "timer")
        """
        assert "1 running were aborted" in (await run(agent, code)).text
        for _ in range(2):
            result = await run(agent, "await asyncio.sleep(0.6)\nreturn [lock.locked(), notes]")
            assert result.text == "[false,[]]"
            await lab.evict()
        assert lab.ran == ["a"]


async def test_large_replies_that_a_program_never_reads_do_not_reach_the_next():
    async with open_lab() as lab:
        agent = lab.root.agent("a", session=True)
        code = """
            import time
            tasks = [asyncio.create_task(tools.read(key="k" * 10**6)) for _ in range(3)]
            await asyncio.sleep(0)
            time.sleep(0.3)
            print("p" * 900_000)
        """
        assert not (await run(agent, code)).is_error
        for _ in range(2):
            assert await value(agent, "return (await tools.read(key='b'))['key']") == "b"
            await lab.evict()


async def test_a_session_that_cannot_be_rebuilt_runs_nothing_until_it_is_started_fresh():
    async with open_lab() as lab:
        agent = lab.root.agent("a", session=True)
        await value(agent, "import random\nawait tools.write(key='a', value=random._os.getpid())")
        await lab.evict()
        for _ in range(2):
            result = await run(agent, "await tools.read(key='b')")
            assert (result.error.info.code, lab.ran) == ("SESSION_UNAVAILABLE", ["a"])
            assert "<program 1> went another way" in result.text
            assert "fresh: true" in result.text
        with pytest.raises(RuntimeError, match="cannot be rebuilt"):
            await agent.session.get("random")
        fresh = ToolCall("", "run_code", {"description": "d", "code": "return 1", "fresh": True})
        assert (await agent.execute(fresh)).text == "1"


@pytest.mark.parametrize("code", ["print(pid)", "pid", "return pid", "raise KeyError(pid)"])
async def test_the_model_is_told_once_of_a_program_whose_output_differs_in_a_rebuild(code):
    async with open_lab() as lab:
        agent = lab.root.agent("a", session=True)
        await value(agent, "import random\npid, n = random._os.getpid(), 1\nprint(object(), map(str, []))")
        await run(agent, code)
        await lab.evict()
        result = await run(agent, "return n")
        assert (result.value["result"], "This time <program 2> printed" in result.text) == (1, True)
        assert 0 < result.meta["replayCpuMs"] < result.meta["cpuMs"]
        result = await run(agent, "return n")
        assert (result.text, "replayCpuMs" in result.meta) == ("1", False)
        await lab.evict()
        assert "This time <program 2>" in (await run(await agent.session.fork("b"), "pass")).text


async def test_sqlites_clock_and_random_numbers_are_the_same_in_a_rebuild():
    code = """
        import sqlite3, time
        db = sqlite3.connect(":memory:")
        query = "select random(), hex(randomblob(8)), current_timestamp, (julianday('now') - 2440587.5) * 86400"
        rows = [db.execute(query).fetchone() for _ in range(2)]
        assert abs(rows[1][3] - time.time()) < 30 and rows[0][0] != rows[1][0]
        return rows
    """
    async with open_lab() as lab:
        agent = lab.root.agent("a", session=True)
        rows = await value(agent, code)
        await lab.evict()
        assert await value(agent, "return rows") == rows
        agents = [agent, await agent.session.fork("b"), await agent.session.fork("c")]
        assert len({await value(each, "return db.execute(query).fetchone()[0]") for each in agents}) == 3


@pytest.mark.loops
async def test_the_host_gets_a_variable_and_changes_nothing():
    code = """
        import collections.abc, datetime
        rows, when, text, odd = [{"a": (1, 2.5)}], {datetime.date(2020, 1, 2)}, "x" * 2_000_000, [print]
        class Counting(collections.abc.Mapping):
            reads = 0
            def __len__(self): return 1
            def __iter__(self): return iter("k")
            def __getitem__(self, key):
                self.reads += 1
                return self.reads
        counting, huge = Counting(), "x" * 4_000_000
    """
    async with open_lab(max_frame_bytes=3_000_000) as lab:
        agent = lab.root.agent("a", session=True)
        await value(agent, code)
        await agent.session.set(given=[1])
        for _ in range(2):
            rows = await agent.session.get("rows")
            assert rows == [{"a": [1, 2.5]}]
            rows.clear()
            assert [await agent.session.get(name) for name in ("given", "when", "counting")] == [
                [1],
                ["2020-01-02"],
                {"k": 1},
            ]
            assert len(await agent.session.get("text")) == 2_000_000
            await lab.evict()
        for name, error, words in [
            ("nothing", KeyError, "nothing"),
            ("odd", TypeError, r"odd\[0\]"),
            ("huge", ValueError, "4,000,002"),
        ]:
            with pytest.raises(error, match=words):
                await agent.session.get(name)
        assert '"<program 2>"' in (await run(agent, "assert counting.reads == 0\n1 / 0")).text
        assert await value(agent, "return counting.reads") == 0


async def test_a_fork_can_replace_the_tools_that_it_was_given():
    def place(name):
        return tool(name="place", description="Where am I?")(lambda: name)

    async with open_lab() as lab:
        agent = lab.root.agent("a", session=True)
        agent.register(place("original"))
        await value(agent, "ask = tools.place\nfirst = await ask()")
        fork = await agent.session.fork("b")
        dispose = fork.register(place("own"))
        with pytest.raises(ValueError, match="already registered"):
            fork.register(place("another"))
        code = "return [first, await ask()]"
        assert [await value(each, code) for each in (agent, fork)] == [["original", "original"], ["original", "own"]]
        dispose()
        assert await value(fork, code) == ["original", "original"]


async def test_the_host_sets_and_resets_variables_and_the_model_starts_fresh():
    async with open_lab() as lab:
        agent, rows = lab.root.agent("a", session=True), [1]
        await agent.session.set(rows=rows, self="me")
        rows.append("the host's own")
        assert await value(agent, "rows.append(2)\nreturn [rows, self]") == [[1, 2], "me"]
        await agent.session.set(self="you")
        await lab.evict()
        assert await value(agent, "return [rows, self]") == [[1, 2], "you"]
        with pytest.raises(TypeError, match=r"rows\[0\] is of type object"):
            await agent.session.set(self="lost", rows=[object()])
        with pytest.raises(ValueError, match="'no name'"):
            await agent.session.set(**{"no name": 1})
        assert await value(agent, "return self") == "you"
        fresh = await agent.execute(
            ToolCall("", "run_code", {"description": "d", "code": "n = 1\nrows", "fresh": True})
        )
        assert "NameError" in fresh.text
        assert await value(agent, "return n") == 1
        await agent.session.reset()
        assert "NameError" in (await run(agent, "n")).text
        agent.close()
        with pytest.raises(RuntimeError, match="closed"):
            await agent.session.set(n=1)


@pytest.mark.parametrize("code", ["while True: pass", "await tools.hold()"])
async def test_a_fresh_program_that_is_undone_does_not_claim_that_the_variables_are_back(code):
    async with open_lab(cpu_ms=300) as lab:
        agent, abort = lab.root.agent("a", session=True), AbortSignal()
        await value(agent, "n = 1")
        async with agent.open_batch(signal=abort) as batch:
            batch.submit(ToolCall("", "run_code", {"description": "d", "code": code, "fresh": True}))
            if "hold" in code:
                await lab.holding.wait()
                abort.abort()
        text = batch.results[0].text
        assert (ROLLED_BACK in text, "The session has no variables" in text) == (False, True), text
        assert "NameError" in (await run(agent, "n")).text


async def test_the_host_cannot_hide_a_name_that_programs_are_given():
    async with open_lab() as lab:
        agent = lab.root.agent("a", session=True)
        for name in ("tools", "ToolCallError", "asyncio", "print", "display", "show_image", "exit", "quit"):
            with pytest.raises(ValueError, match=f"'{name}' is given to every program"):
                await agent.session.set(n=1, **{name: ["hammer"]})
        assert await value(agent, "return (await tools.read(key='a'))['key']") == "a"
        assert "NameError" in (await run(agent, "n")).text


async def test_only_a_sessions_prompt_and_schema_speak_of_what_is_kept():
    async with open_runtime(mode="ptc") as root:
        agent = root.agent("a", session=True)
        for scope, is_kept in ((root, False), (agent, True), (agent.agent("below"), False)):
            assert ("Nothing is kept" not in scope.sdk_prompt()) is is_kept
            assert ("are kept for your next program" in scope.sdk_prompt()) is is_kept
            assert ("fresh" in scope.model_tools()[0].parameters["properties"]) is is_kept
        with pytest.raises(ValueError, match="store"):
            root.agent("b", session="an id")
        with pytest.raises(TypeError, match="session"):
            root.agent("b", session=1)


@pytest.mark.loops
async def test_a_fork_has_a_copy_of_the_variables_and_of_the_policy():
    async with open_lab() as lab:
        agent = lab.root.agent("a", session=True)
        agent.restrict(deny=["write"])
        agent.guard(lambda execution: "not that" if execution.arguments.get("key") == "secret" else None)
        await value(agent, "rows = [await tools.read(key='a')]")
        fork = await agent.session.fork("b")
        assert await value(agent, "rows.append(1)\nreturn len(rows)") == 2
        agent.close()
        assert (fork.name, await value(fork, "return len(rows)")) == ("b", 1)
        assert "not that" in (await run(fork, "await tools.read(key='secret')")).text
        assert fork.get("write") is None
        assert lab.ran == ["a"]


@pytest.mark.parametrize("seed", [None, 1])
async def test_forks_draw_different_numbers_unless_the_program_chose_its_seed(seed):
    draw = "return [random.random(), str(uuid.uuid4()), own.random()]"
    runs = []
    for _ in range(2):
        async with open_lab(seed=seed) as lab:
            agent = lab.root.agent("a", session=True)
            await value(agent, "import random, uuid\nown = random.Random(5)")
            agents = [agent, await agent.session.fork("b"), await agent.session.fork("c")]
            runs.append([await value(each, draw) for each in agents])
    assert [len(set(column)) for column in zip(*runs[0], strict=True)] == [3, 3, 1]
    assert (runs[0] == runs[1]) is (seed is not None)


async def test_clocks_go_on_between_programs_whether_or_not_the_child_was_dropped():
    async with open_lab() as lab:
        agent = lab.root.agent("a", session=True)
        await value(agent, "import time\nbegan = time.monotonic(), time.time()")
        await anyio.sleep(0.2)
        await lab.evict()
        elapsed = await value(agent, "return [time.monotonic() - began[0], time.time() - began[1]]")
        assert min(elapsed) >= 0.19
        assert abs(elapsed[0] - elapsed[1]) < 0.05


@pytest.mark.loops
async def test_programs_take_turns_and_one_nested_in_a_tool_runs_outside():
    async with open_lab() as lab:
        agent = lab.root.agent("a", session=True)

        @tool
        async def nested(ctx: ToolRunContext) -> list[str]:
            with pytest.raises(RuntimeError, match="its own program"):
                await agent.session.reset()
            fork = await agent.session.fork("b")
            lab.ran.append(fork)
            return [(await run(agent, "n", parent=parent)).text for parent in (ctx.token, None)]

        agent.register(nested)
        await value(agent, "n = 0")
        async with anyio.create_task_group() as tasks:
            for _ in range(5):
                tasks.start_soon(value, agent, "seen = n\nawait tools.read(key='a')\nn = seen + 1")
        assert all("NameError" in text for text in await value(agent, "n += 1\nreturn await tools.nested()"))
        assert [await value(each, "return n") for each in (agent, lab.ran[-1])] == [6, 5]


@linux_only
async def test_idle_sessions_stay_within_max_sessions_and_closing_frees_a_child():
    async with open_lab(max_sessions=3) as lab:
        agents = [lab.root.agent(str(n), session=True) for n in range(40)]
        for n, agent in enumerate(agents):
            await value(agent, f"n = {n}")
        await until(lambda: len(sandboxed()) == 3 + 2)  # With the two spares.
        assert [await value(agent, "return n") for agent in agents] == list(range(40))
        agents[-1].close()
        await until(lambda: len(sandboxed()) == 2 + 2)


@linux_only
@pytest.mark.parametrize("victim", ["child", "template"])
async def test_a_session_outlives_the_killing_of_its_idle_process(victim):
    async with open_lab() as lab:
        agent = lab.root.agent("a", session=True)
        await value(agent, "import random\nn = 1")
        await agent.session.set(m=2)
        child = psutil.Process(await pid_of(agent))
        os.kill(child.pid if victim == "child" else child.ppid(), signal.SIGKILL)
        await until(lambda: not is_running(child))
        assert await value(agent, "return n + m") == 3


async def pid_of(agent):
    await value(agent, "pid = random._os.getpid()")
    return await agent.session.get("pid")


@linux_only
async def test_a_child_that_works_while_it_should_be_idle_is_killed_at_its_budget():
    async with open_lab(config=WithoutLanguageLayer, cpu_ms=200) as lab:
        code = """
            import os, sys
            print(os.getpid())
            sys.stdout._link.send("done", 0)
            sum(range(10**15))
        """
        child = psutil.Process(int((await run(lab.root.agent("a", session=True), code)).text))
        await until(lambda: not child.is_running())


async def test_a_rebuild_has_the_same_frames_and_draws_from_packages():
    pytest.importorskip("pandas")
    async with open_lab(preload=["pandas"]) as lab:
        agent = lab.root.agent("a", session=True)
        code = """
            import numpy as np, pandas as pd
            frame = pd.DataFrame({"x": np.random.rand(3), "y": np.random.default_rng().random(3)})
            frame["at"] = pd.Timestamp.now()
            print(frame.sample(2))
        """
        await value(agent, code)
        live = await value(agent, "return frame")
        fork = await agent.session.fork("b")
        assert await value(fork, "return frame") == live
        assert await value(fork, "return np.random.rand()") != await value(agent, "return np.random.rand()")


async def test_a_program_that_overfills_the_record_is_undone(monkeypatch):
    monkeypatch.setattr(session_record, "MAX_RECORD_BYTES", 50_000)
    async with open_lab() as lab:
        agent = lab.root.agent("a", session=True)
        await value(agent, "n = 1")
        result = await run(agent, "n = 2\nreturn len((await tools.read(key='k' * 60_000))['key'])")
        assert (kind_of(result), "past its limit" in result.text, ROLLED_BACK in result.text) == (
            "session-limit",
            True,
            True,
        )
        assert await value(agent, "return n") == 1


async def test_a_failure_that_cannot_be_described_leaves_the_session_usable():
    async with open_lab(wall_ms=20_000) as lab:
        agent = lab.root.agent("a", session=True)
        assert "ToolCallError: no" in (await run(agent, "kept = 1\nraise ToolCallError('no', 404)")).text
        code = "class Odd(ToolCallError):\n    def __init__(self): pass\nkept = 2\nraise Odd()"
        assert ROLLED_BACK in (await run(agent, code)).text
        assert await value(agent, "return kept") == 1


async def test_a_programs_classes_hash_as_in_cpython():
    code = """
        import dataclasses, enum, pickle, typing
        class Mixin: pass
        class Word(Mixin, str): pass
        class Row(Mixin, list): pass
        class Slotted: __slots__ = ()
        class Colour(Mixin, enum.Enum): RED = 1
        class Pair(typing.NamedTuple): a: int
        @dataclasses.dataclass(frozen=True)
        class Point(Mixin): x: int
        @dataclasses.dataclass
        class Box: x: int
        one = Slotted()
        assert {Word("a"), Point(1), Point(1), Pair(1), one, one, Colour(1)} == {"a", Point(1), (1,), one, Colour.RED}
        assert len({Mixin(), Mixin(), Slotted(), Slotted()}) == 4 and id([]) != id([])
        assert pickle.loads(pickle.dumps(Point(1))) == Point(1)
        for unhashable in (Row(), Box(1)):
            try: hash(unhashable)
            except TypeError: continue
            raise AssertionError(unhashable)
    """
    async with open_lab() as lab:
        assert await value(lab.root.agent("a", session=True), f"{code}    return len({{Mixin(), one}})") == 2


def test_the_example_searches_a_tree_of_forks():
    example = pathlib.Path(__file__).parent.parent.parent / "examples" / "rollouts.py"
    assert subprocess.check_output([sys.executable, example], text=True).splitlines() == [
        "30 branches, from 5 quotes. The best is worth 2330:",
        *("buy at 10", "sell at 14", "buy at 9", "sell at 15"),
    ]


def test_the_blocking_form_has_sessions():
    with aio.open_blocking_runtime(mode="ptc") as root:
        agent = root.agent("a", session=True)
        agent.session.set(n=1)
        fork = agent.session.fork("b")
        assert agent.session.get("n") == 1
        agent.session.reset()
        assert fork.execute(program("return n")).text == "1"
        assert agent.execute(program("return n")).is_error
        assert root.agent("c").session is None
