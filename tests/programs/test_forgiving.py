"""What models write, and plainly mean, works: richer values, a last expression, a Markdown fence."""

import pytest

from dsh_sched import SandboxConfig
from programs.bench import kind_of, open_bench, shared

IMPORTS = """\
import array, collections, dataclasses, enum, types
from datetime import *
from decimal import Decimal
from pathlib import PurePath
from uuid import UUID
Colour = enum.Enum("Colour", {"RED": "red"})
Level = enum.IntEnum("Level", {"HIGH": 3})
Point = dataclasses.make_dataclass("Point", ["x", "y"])
class Name(str): pass
"""
PLAIN = {
    "{2024: {date(2024, 1, 2)}}": {"2024": ["2024-01-02"]},
    "[datetime(2024, 1, 2, 3, 4, tzinfo=UTC), time(5, 6), timedelta(days=1, seconds=2)]": [
        "2024-01-02T03:04:00+00:00",
        "05:06:00",
        "P1DT2S",
    ],
    "[Decimal('1.10'), UUID(int=1), PurePath('a/b')]": ["1.10", "00000000-0000-0000-0000-000000000001", "a/b"],
    "[Colour.RED, Level.HIGH, Name('n')]": ["red", 3, "n"],
    "[b'\\xff\\x00', bytearray(b'a')]": ["/wA=", "YQ=="],
    "[{10, 9, 100}, frozenset('ba'), {1, 'a', None}]": [[9, 10, 100], ["a", "b"], ["a", 1, None]],
    "[{'a': 1}.keys(), {'a': 1}.values(), {'b': 1, 'a': 2}.items()]": [["a"], [1], [["b", 1], ["a", 2]]],
    "[range(2), collections.deque([1]), array.array('i', [2]), types.MappingProxyType({'a': 1})]": [
        [0, 1],
        [1],
        [2],
        {"a": 1},
    ],
    "Point(Point(1, {2}), None)": {"x": {"x": 1, "y": [2]}, "y": None},
    "{None: 0, True: 1, 1.5: 2, date(2024, 1, 2): 3, Colour.RED: 4, ('a', 1): 5}": {
        "null": 0,
        "true": 1,
        "1.5": 2,
        "2024-01-02": 3,
        "red": 4,
        '["a",1]': 5,
    },
}
OF_PACKAGES = {
    "[np.int64(1), np.float32(0.5), np.float64(2), np.bool_(True), np.str_('a')]": [1, 0.5, 2.0, True, "a"],
    "np.array([[1, np.nan]])": [[1.0, None]],
    "np.array(['2024-01-02', 'NaT'], dtype='datetime64[ns]')": ["2024-01-02T00:00:00", None],
    "[np.datetime64('2024-01-02'), np.timedelta64(10**9, 'ns')]": ["2024-01-02", "PT1S"],
    "{np.int64(1): np.array(2)}": {"1": 2},
    "[pd.Timestamp('2024-01-02'), pd.Timedelta('1s'), pd.Period('2024-01'), pd.NaT, pd.NA]": [
        "2024-01-02T00:00:00",
        "PT1S",
        "2024-01",
        None,
        None,
    ],
    "frame": [{"k": "a", "n": 1}, {"k": "b", "n": 2}, {"k": "a", "n": 3}],
    "frame[frame.n > 2]": [{"k": "a", "n": 3}],
    "frame.groupby('k').sum()": [{"k": "a", "n": 4}, {"k": "b", "n": 2}],
    "frame.n": [1, 2, 3],
    "frame.groupby('k').n.sum()": {"a": 4, "b": 2},
    "pd.Series([7, 7, 9]).value_counts()": {"7": 2, "9": 1},
    "[frame.columns, frame.k.unique(), pd.array([1, None])]": [["k", "n"], ["a", "b"], [1, None]],
}


@pytest.mark.parametrize("expression", PLAIN)
@shared
async def test_a_value_with_a_plain_meaning_crosses_as_a_result_and_as_an_argument(bench, expression):
    code = f"{IMPORTS}return [{expression}, await tools.echo(value={expression})]"
    assert repr(await bench.value(code)) == repr([PLAIN[expression]] * 2)


async def test_the_values_of_numpy_and_pandas_cross():
    pytest.importorskip("pandas")
    async with open_bench(sandbox=SandboxConfig(preload=["numpy", "pandas"])) as bench:
        start = "import numpy as np, pandas as pd\nframe = pd.DataFrame({'k': list('aba'), 'n': [1, 2, 3]})\n"
        for expression, expected in OF_PACKAGES.items():
            assert repr(await bench.value(f"{start}return {expression}")) == repr(expected)
        result = await bench.run(f"{start}return frame.set_index('k').n")
        assert "two keys that are both 'a'" in result.text


@shared
async def test_nan_is_null_in_a_result_and_refused_in_an_argument(bench):
    assert await bench.value(f"{IMPORTS}return [float('nan'), Decimal('NaN')]") == [None, None]
    assert "arguments.value[0] is nan" in (await bench.run("await tools.echo(value={float('nan')})")).text


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("return {'a': [{1}, print]}", "result.a[1] is of type function"),
        ("return {'a': {1: 0, '1': 0}}", "result.a has two keys that are both '1'"),
        ("v = {1: None}; v[1] = v; return v", "contains itself"),
        ("return (n for n in [1])", "is of type generator"),
    ],
)
@shared
async def test_a_value_with_no_plain_meaning_is_named(bench, code, words):
    result = await bench.run(code)
    assert kind_of(result) == "invalid-output"
    assert words in result.text


MAIN = "async def main():\n    return await tools.echo(value=[1])\n"
NOTHING = "(the program printed and returned nothing)"


@pytest.mark.parametrize(
    ("code", "logs", "text"),
    [
        ("await tools.echo(value={'a': 1})", [], "{'a': 1}"),
        ("print('first')\n'sec' + 'ond'", ["first"], "first\n'second'"),
        (f"{MAIN}asyncio.run(main())", [], "[1]"),
        (f"{MAIN}if __name__ == '__main__':\n    asyncio.run(main())", [], "[1]"),
        ("0", [], "0"),
        ("None", [], NOTHING),
        ("1\npass", [], NOTHING),
        ("1;", [], NOTHING),
        ("class A:\n    def __repr__(self): print('noise'); return 'A'\nA()", [], "A"),
        ("class A:\n    def __repr__(self): raise SystemExit(1)\nA()", [], "<a A, whose repr raised SystemExit>"),
    ],
)
@shared
async def test_the_text_shows_a_last_expression_and_the_value_does_not(bench, code, logs, text):
    result = await bench.run(code)
    assert (result.value, result.text) == ({"logs": logs}, text)


async def test_a_last_expression_never_fails_a_run():
    async with open_bench(sandbox=SandboxConfig(cpu_ms=300, max_output_bytes=1000, memory_mb=32)) as bench:
        for code in (
            "list(range(10**5))",
            "['x' * 10**6] * 10**3",
            "class A:\n    def __repr__(self):\n        while True: pass\nA()",
        ):
            result = await bench.run(code)
            assert not result.is_error, result.text
            assert 0 < len(result.text) <= 1000


@pytest.mark.parametrize(
    "form", ["```python\n{}\n```", "```\r\n{}\r\n```\r\n", "~~~py\n{}\n~~~", "````python3 \n{}````", "```python\n{}"]
)
@shared
async def test_code_in_a_markdown_fence_runs_on_the_lines_where_it_was_written(bench, form):
    assert await bench.value(form.format("text = '''\n```\n'''\nreturn text")) == "\n```\n"
    assert "line 3, in <program>\n    1 / 0" in (await bench.run(form.format("x = 1\n1 / 0"))).text


@shared
async def test_the_refusal_of_compile_names_ast_parse(bench):
    assert "ast.parse" in (await bench.run("compile('x = 1', 'a.py', 'exec')")).text


@shared
async def test_the_prompt_tells_beforehand_what_is_shown_and_what_is_refused(bench):
    prompt = " ".join(bench.scope.sdk_prompt().replace("#", "").split())
    for words in ("last expression", "dates, sets and dataclasses", "no eval, exec or compile", "no other package"):
        assert words in prompt


@shared
async def test_a_name_from_the_previous_program_is_said_not_to_be_kept(bench):
    await bench.value("rows = [1]")
    assert "Nothing is kept from one program to the next" in (await bench.run("return rows")).text


@shared
async def test_meta_has_the_figures_of_a_run_whether_it_succeeds_or_fails(bench):
    work = "from time import process_time as t\nheld = b'x' * 50_000_000\nend = t() + 0.1\nwhile t() < end: pass\n"
    idle = (await bench.run("await asyncio.sleep(0.15)")).meta
    assert idle["subCalls"] == 0
    assert idle["cpuMs"] < 100
    for end in ("await tools.echo()", "await tools.fail()"):
        meta = (await bench.run(f"{work}await tools.echo()\n{end}")).meta
        assert meta["subCalls"] == 2
        assert meta["cpuMs"] >= 100
        assert 45e6 < meta["peakMemoryBytes"] - idle["peakMemoryBytes"] < 60e6


DRAWS = """
    import os, random, secrets, uuid
    class Thing: pass
    things = [Thing() for _ in range(50)]
    order = [things.index(thing) for thing in set(things)]
    return [random.random(), random.Random().random(), uuid.uuid4(), secrets.token_hex(), os.urandom(9), order]
"""


async def test_a_seed_fixes_all_that_is_random_in_any_runtime():
    draws = []
    for seed in (7, 7, 8):
        async with open_bench(sandbox=SandboxConfig(seed=seed)) as bench:
            draws += [await bench.value(DRAWS), await bench.value(DRAWS)]
            assert await bench.value("import random\nrandom.seed(1)\nreturn random.random()") == 0.13436424411240122
    assert draws[:4] == [draws[0]] * 4
    assert all(mine != other for mine, other in zip(draws[0][:5], draws[4], strict=False))


@pytest.mark.parametrize(("seed", "distinct"), [(None, 8), (0, 2)])
async def test_numpy_draws_differ_in_every_program_unless_there_is_a_seed(seed, distinct):
    pytest.importorskip("numpy")
    async with open_bench(sandbox=SandboxConfig(preload=["numpy.random"], seed=seed)) as bench:
        code = "import numpy as np\nreturn [np.random.rand(), np.random.default_rng().random()]"
        assert len({draw for _ in range(4) for draw in await bench.value(code)}) == distinct
        assert await bench.value("import numpy as np\nnp.random.seed(0)\nreturn np.random.rand()") == 0.5488135039273248
