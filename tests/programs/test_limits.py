"""Every failure kind keeps what was printed, and every limit is enforced."""

import anyio
import pytest

from dsh_sched import SandboxConfig, ToolCall
from programs.bench import kind_of, open_bench, program, shared

pytestmark = pytest.mark.loops

NESTED = "v = 0\nfor _ in range({}): v = [v]\n"


@pytest.fixture(scope="module")
def sandbox_config():
    return SandboxConfig(
        cpu_ms=400,
        memory_mb=64,
        max_output_bytes=1000,
        max_code_bytes=2000,
        max_frame_bytes=100_000,
        max_pending_sub_calls=5,
        max_sub_calls=50,
        max_programs=2,
    )


def test_the_defaults_are_the_documented_ones():
    assert SandboxConfig() == SandboxConfig(60_000, 600_000, 512, 1_048_576, "kernel")


@pytest.mark.parametrize(
    "options",
    [{"cpu_ms": 0}, {"wall_ms": float("nan")}, {"memory_mb": True}, {"confinement": "none"}, {"preload": "numpy"}],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SandboxConfig(**options)


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("1 / 0", "exception"),
        ("await tools.fail()", "exception"),
        ("exit(3)", "exception"),
        ("raise KeyboardInterrupt", "exception"),
        ("raise asyncio.CancelledError", "exception"),
        ("def f(): f()\nf()", "exception"),
        ("raise ValueError('x' * 10**7)", "exception"),
        ("class E(Exception):\n    def __str__(self): 1 / 0\nraise E", "exception"),
        ("asyncio.get_running_loop().stop(); await asyncio.sleep(9)", "exception"),
        ("while True: pass", "timeout"),
        ("while True: print(end='x')", "timeout"),
        ("while True:\n    try:\n        while True: pass\n    except BaseException: pass", "timeout"),
        ("while True: await asyncio.sleep(0)", "timeout"),
        ("import re; re.match('(a+)+$', 'a' * 99 + 'b')", "timeout"),
        ("sum(range(10**15))", "timeout"),
        ("bytes(100 * 2**20)", "memory"),
        ("rows = []\nwhile True: rows.append('x' * 5000 + str(len(rows)))", "memory"),
        ("async def f(): bytes(2**30)\nasync with asyncio.TaskGroup() as g: g.create_task(f())", "memory"),
        ("return {print}", "invalid-output"),
        ("return {1: 2, '1': 3}", "invalid-output"),
        ("return [1j]", "invalid-output"),
        ("return tools.echo()", "invalid-output"),
        ("v = []; v.append(v); return v", "invalid-output"),
        (NESTED.format(129) + "return v", "invalid-output"),
        ("return 'x' * 999", "output-limit"),
        ("return 'é' * 500", "output-limit"),
        ("import random; random._os._exit(7)", "worker-exit"),
        ("import random; random._os._exit(0)", "worker-exit"),
    ],
)
@shared
async def test_a_failure_has_its_kind_and_keeps_what_was_printed(bench, code, kind):
    result = await bench.run(f"print('so' + ' far', end='')\n{code}")
    assert kind_of(result) == kind, result.text
    assert "so far" in result.text
    assert len(result.text) < 20_000
    assert await bench.value("return 'next'") == "next"


async def test_the_wall_budget_ends_a_program_that_waits(manual_clock):
    async with open_bench(sandbox=SandboxConfig(wall_ms=500)) as bench:

        @bench.tool()
        async def pass_time() -> None:
            manual_clock.jump(0.6)
            await anyio.sleep_forever()

        start = "print('so far')\ntask = asyncio.create_task(tools.pass_time())\nawait asyncio.sleep(0)"
        for wait in ("import time; time.sleep(999)", "await task"):
            result = await bench.run(f"{start}\n{wait}")
            assert kind_of(result) == "timeout"
            assert "wall-clock budget of 500 ms" in result.text
            assert "so far" in result.text


async def test_many_small_objects_that_fill_memory_are_reported_as_such():
    async with open_bench(sandbox=SandboxConfig(memory_mb=16)) as bench:
        for code in ("v = None\nwhile True: v = (v,)", "d = {}\nwhile True: d[len(d)] = [len(d)]"):
            assert kind_of(await bench.run(code)) == "memory"


@shared
async def test_a_traceback_has_the_programs_own_lines_and_no_others(bench):
    code = """
        import json
        def parse(text):
            return json.loads(text)
        try: parse("{")
        except ValueError as error: raise RuntimeError("bad") from error
    """
    lines = [line.strip() for line in (await bench.run(code)).text.splitlines()]
    assert [line for line in lines if line.startswith("File")] == [
        'File "<program>", line 4, in <program>',
        'File "<program>", line 3, in parse',
        'File "<program>", line 5, in <program>',
    ]
    assert {"return json.loads(text)", "RuntimeError: bad"} <= set(lines)


@shared
async def test_a_cpu_timeout_says_where_the_program_was(bench):
    assert "line 2, in spin" in (await bench.run("def spin():\n    while True: pass\nspin()")).text


@shared
async def test_a_result_at_the_limits_passes(bench):
    assert await bench.value("return 'x' * 998") == "x" * 998
    assert str(await bench.value(NESTED.format(127) + "return v")) == "[" * 127 + "0" + "]" * 127


@shared
async def test_a_result_too_deep_to_sit_in_the_value_is_invalid_output(bench):
    assert kind_of(await bench.run(NESTED.format(128) + "return v")) == "invalid-output"


@pytest.mark.parametrize(
    ("code", "start", "left_out", "end"),
    [
        ("print('x' * 10**6 + '!')", ["x" * 500], "999,002", ["x" * 498 + "!"]),
        ("print('€' * 400)", ["€" * 166], "201", ["€" * 166]),
        ("for n in range(10_000): print(f'{n:04}')", range(100), "49,000", range(9_900, 10_000)),
    ],
    ids=["long", "wide", "many"],
)
@shared
async def test_prints_past_the_cap_keep_both_ends_and_the_program_goes_on(bench, code, start, left_out, end):
    result = await bench.run(f"{code}\nreturn 'end'")
    lines = [*start, f"[{left_out} bytes are left out here: the limit is 1,000]", *end]
    assert result.value == {"logs": [f"{line:04}" for line in lines], "result": "end"}


@pytest.mark.parametrize("ending", ["1 / 0", "while True: pass"])
@shared
async def test_the_end_of_long_prints_is_kept_when_the_program_fails(bench, ending):
    assert "\nthe total" in (await bench.run(f"print('x' * 5000)\nprint('the', 'total')\n{ending}")).text


@shared
async def test_prints_that_just_fit_have_no_marker(bench):
    assert (await bench.run("print('x' * 999)")).value == {"logs": ["x" * 999]}


@shared
async def test_the_size_of_a_program_is_limited_in_bytes(bench):
    assert not (await bench.run("#" * 2000)).is_error
    result = await bench.run("#" + "é" * 1000)
    assert result.error.info.code == "INVALID_ARGS"
    assert "2,000 bytes" in result.text


@shared
async def test_arguments_past_the_frame_limit_fail_that_call_alone(bench):
    code = """
        try: await tools.echo(value="x" * 100_000)
        except ToolCallError as error: print(error.code, error)
        return sum(map(len, await asyncio.gather(*(tools.echo(value="x" * 60_000) for _ in range(20)))))
    """
    result = await bench.run(code)
    assert result.text == "INVALID_ARGS the arguments are larger than the limit of 100,000 bytes\n1200000"


@shared
async def test_calls_past_the_pending_limit_wait_their_turn(bench):
    code = "return len(await asyncio.gather(*(tools.hold(key='a') for _ in range(30))))"
    async with bench.scope.open_batch() as batch:
        batch.submit(program(code))
        await bench.flag("started a").wait()
        await anyio.sleep(0.05)
        started = len(bench.logged("tool/ptc-dispatch-start"))
        bench.flag("a").set()
    assert (started, batch.results[0].text) == (5, "30")


@shared
async def test_cancelled_calls_free_their_places(bench):
    code = """
        tasks = [asyncio.create_task(tools.hold(key="a")) for _ in range(30)]
        await asyncio.sleep(0.01)
        for task in tasks: task.cancel()
        return await tools.echo(value="through")
    """
    assert await bench.value(code) == "through"


@shared
async def test_calls_past_the_total_limit_are_refused(bench):
    result = await bench.run("while True: await tools.echo()")
    assert kind_of(result) == "exception"
    assert "at most 50 tool calls" in result.text
    assert len(bench.logged("tool/ptc-dispatch")) == 50


@shared
async def test_programs_past_the_limit_wait_and_native_calls_do_not(bench):
    async with anyio.create_task_group() as group:
        for key in "ab":
            group.start_soon(bench.value, f"await tools.hold(key='{key}')")
            await bench.flag(f"started {key}").wait()
        group.start_soon(bench.value, "await tools.release(key='third')")
        with anyio.move_on_after(0.2):
            await bench.run("await tools.release(key='gave up')")
        assert not (await bench.scope.execute(ToolCall("", "echo"))).is_error
        assert not bench.flag("third").is_set()
        bench.flag("a").set()
        await bench.flag("third").wait()
        bench.flag("b").set()
    assert not bench.flag("gave up").is_set()


async def test_large_values_and_floods_of_calls_pass_both_ways():
    async with open_bench() as bench:

        @bench.tool()
        async def large(size: int) -> str:
            return "x" * size

        gathered = "return sum(map(len, await asyncio.gather(*(tools.echo(value='x' * {}) for _ in range({})))))"
        assert await bench.value("return len(await tools.large(size=5_000_000))") == 5_000_000
        assert await bench.value(gathered.format(100_000, 200)) == 20_000_000
        assert await bench.value(gathered.format(1, 3000)) == 3000


async def test_a_value_too_large_for_the_memory_budget_is_a_memory_failure():
    async with open_bench(sandbox=SandboxConfig(memory_mb=8)) as bench:

        @bench.tool()
        async def large() -> str:
            return "x" * 20_000_000

        assert kind_of(await bench.run("await tools.large()")) == "memory"


@pytest.mark.parametrize("ordered", [False, True])
async def test_a_child_that_stops_reading_pauses_its_own_calls_and_no_others(ordered):
    async with open_bench(ordered_sub_calls=ordered) as bench:

        @bench.tool(is_concurrency_safe=True)
        async def megabyte() -> str:
            bench.trace.append("made")
            if len(bench.trace) == 8:
                bench.flag("many").set()
            return "x" * 2**20

        code = """
            import time
            tasks = [asyncio.create_task(tools.megabyte()) for _ in range(200)]
            await asyncio.sleep(0)
            time.sleep(999)
        """
        async with anyio.create_task_group() as group:
            group.start_soon(bench.run, code)
            await bench.flag("many").wait()
            assert await bench.value("return await tools.echo(value=1)") == 1
            await anyio.sleep(0.2)
            group.cancel_scope.cancel()
    assert len(bench.trace) < 40
