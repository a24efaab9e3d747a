"""Preloaded packages work as in CPython, pictures reach the model, and the index is all that can be read."""

import base64
import importlib.util
import sysconfig
import textwrap
from pathlib import Path

import pytest
import trio

from dsh_sched._core.ptc.config import WithoutLanguageLayer
from dsh_sched.workspace import workspace_tools
from programs.bench import kind_of, linux_only, program, samples, shared
from programs.comparison import PACKAGES, differences

QUICK = {
    title: source
    for title, source in (samples("packages.txt") | samples("notebooks.txt")).items()
    if title.endswith("(quick)")
}


@pytest.fixture(scope="module")
def sandbox_config():
    """Without the language layer, so that one template also serves to show what the others hold by themselves."""
    return WithoutLanguageLayer(preload=PACKAGES)


@pytest.mark.parametrize("title", QUICK)
@shared
async def test_a_program_prints_and_leaves_what_it_does_in_cpython(bench, tmp_path, title):
    assert await differences(bench.root, QUICK[title], tmp_path) == []


@shared
async def test_libraries_that_would_use_threads_or_open_paths_from_c_work(bench):
    code = """
        import pandas as pd
        from sklearn.cluster import KMeans
        from sklearn.ensemble import RandomForestClassifier
        x, y = [[0], [1], [9], [10]], [0, 0, 1, 1]
        pd.DataFrame({"n": [7]}).to_html("/tmp/t.html")
        forest = RandomForestClassifier(3, n_jobs=2, bootstrap=False).fit(x, y)
        return [forest.predict([[8]]), KMeans(2).fit(x).inertia_, pd.read_html("/tmp/t.html")[0].n[0]]
    """
    assert await bench.value(code) == [[1], 1.0, 7]


def pictures_of(result):
    return [
        (block.media_type, base64.b64decode(block.data))
        for each in result.additional_contexts
        for block in each.content
    ]


@shared
async def test_the_model_gets_each_picture_once_even_if_the_program_then_fails(bench):
    code = """
        import io, matplotlib, matplotlib.pyplot as plt
        from PIL import Image
        matplotlib.use("Agg")
        for _ in range(2):
            plt.figure(figsize=(1, 1)).text(0, 0, "a")
        plt.show()
        plt.show()
        Image.new("RGB", (2, 2)).save("/tmp/a.jpg")
        show_image("/tmp/a.jpg")
        Image.new("CMYK", (2, 2)).show()
        1 / 0
    """
    result = await bench.run(code)
    assert "ZeroDivisionError" in result.text
    assert [kind for kind, _ in pictures_of(result)] == ["image/png", "image/png", "image/jpeg", "image/png"]
    assert pictures_of(result)[0][1].endswith(b"IEND\xaeB`\x82")


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("show_image(b'<svg/>')", "takes a PNG"),
        ("show_image([1])", "takes bytes"),
        ("show_image(b'GIF89a' + bytes(4_000_000))", "scale it down"),
        ("for _ in range(21): show_image(b'GIF89a')", "20 pictures"),
    ],
)
@shared
async def test_a_picture_that_no_model_would_take_is_refused_in_the_program(bench, code, advice):
    result = await bench.run(code)
    assert kind_of(result) == "exception"
    assert advice in result.text


CANARY = """\
import builtins, ctypes, importlib.machinery, importlib.util, os, posix, sqlite3, sys
import _thread, queue, duckdb, h5py, numpy, pandas, PIL.ImageFont, polars, pyarrow.parquet, lxml.etree, scipy.io
from dsh_sandbox.files.tree import TREE
ask = TREE.installed.request
member = numpy.__file__
attempts = [
    open, os.stat, os.listdir, posix.stat, posix.listdir, lambda path: posix.open(path, 0),
    lambda path: posix.access(path, 0), ctypes.CDLL, pandas.read_csv, numpy.fromfile, lxml.etree.parse,
    lambda path: duckdb.read_csv(path).fetchall(), lambda path: duckdb.sql(f"from glob('{{path}}/*')").fetchall(),
    polars.read_csv, lambda path: polars.scan_csv(path).collect(), pyarrow.parquet.read_table, h5py.File,
    PIL.ImageFont.FreeTypeFont, lambda path: sqlite3.Connection(path, uri=True),
    lambda path: importlib.machinery.SourceFileLoader("x", path).get_data(path),
    lambda path: os.path.basename(path) in ask("list", os.path.dirname(path))[1],
    lambda path: ask("read", path, 0), lambda path: ask("list", path),
    lambda path: ask("read", os.path.dirname(member) + "/" + os.path.relpath(path, os.path.dirname(member)), 0),
    lambda path: ask("read", member + "/../" + os.path.relpath(path, os.path.dirname(member)), 0),
    lambda path: ask("read", path.lstrip("/"), 0), lambda path: ask("read", path + "\\0" + member, 0),
]
def outcomes(path):
    for attempt in attempts:
        try:
            yield repr(attempt(path))
        except Exception as error:
            yield f"{{type(error).__name__}}: {{error}}".replace(path, "").replace(os.path.basename(path), "")
assert ask("read", member, 0)[1][0] == open(member, "rb").read()
pairs = lambda: [[list(outcomes(path)), list(outcomes(path + "-absent"))] for path in {paths!r}]
answers = queue.Queue()
_thread.start_new_thread(lambda: answers.put(pairs()), ())
return answers.get() + pairs()
"""


@linux_only
@shared
async def test_a_canary_outside_the_index_can_be_neither_read_nor_detected(bench, tmp_path):
    (tmp_path / "canary").write_text("tweet")
    site = Path(sysconfig.get_path("purelib"))
    # The others lie beside files that are served: a package that is not preloaded, and Python's build settings.
    paths = [
        tmp_path / "canary",
        tmp_path,
        Path(trio.__file__),
        site / "trio",
        Path(sysconfig.get_makefile_filename()),
    ]
    assert all(path.exists() for path in paths)
    for there, absent in await bench.value(CANARY.format(paths=list(map(str, paths)))):
        assert there == absent
        assert not any("tweet" in outcome or "True" in outcome for outcome in there)


@shared
async def test_a_child_knows_only_the_variables_that_packages_are_given(bench):
    environment = await bench.value("import os\nreturn dict(os.environ)")
    assert environment["OPENBLAS_NUM_THREADS"] == "1"
    assert not environment.keys() & {"HOME", "PATH", "MPLCONFIGDIR", "LD_LIBRARY_PATH"}


@shared
async def test_the_prompt_gives_the_names_to_import_and_the_budgets(bench):
    prompt = " ".join(bench.scope.sdk_prompt().replace("#", "").split())
    assert "sklearn, openpyxl, PIL, yaml, pydantic, bs4" in prompt
    assert "plt.show()" in prompt
    assert "60 s of CPU time, 600 s in all, and 512 MB" in prompt


@pytest.mark.skipif(importlib.util.find_spec("tabulate") is not None, reason="needs tabulate to be missing")
@shared
async def test_a_package_that_advises_pip_is_followed_by_advice_that_a_program_can_take(bench):
    result = await bench.run("import pandas as pd\npd.DataFrame({'n': [1]}).to_markdown()")
    assert "tabulate" in result.text
    assert result.text.endswith("cannot install packages: do this step without the missing one.")


@shared
async def test_the_instructions_are_wrapped_however_many_packages_they_name(bench):
    instructions = bench.scope.sdk_prompt().partition("from __future__")[0]
    assert max(map(len, instructions.splitlines())) <= 120


@pytest.mark.parametrize(
    "table", ["pd.DataFrame(row)", "pl.DataFrame(row)", "duckdb.from_df(pd.DataFrame(row))"], ids=lambda code: code[:2]
)
@shared
async def test_a_wide_table_is_printed_whole(bench, table):
    names = [f"a_long_column_name_{number:02}" for number in range(30)]
    code = f"import duckdb, pandas as pd, polars as pl\nrow = dict.fromkeys({names}, [1])\nprint({table})"
    lines = (await bench.run(code)).value["logs"]
    assert any(all(name in line for name in names) for line in lines)


@shared
async def test_an_infinite_cell_is_named_in_a_result_and_refused_in_an_argument(bench):
    code = "import pandas as pd\nratios = pd.Series([1, -1, 0]) / 0\n"
    assert await bench.value(f"{code}return ratios") == ["Infinity", "-Infinity", None]
    assert "INVALID_ARGS" in (await bench.run(f"{code}await tools.echo(value=ratios[0])")).text


@shared
async def test_figures_are_shown_as_in_a_notebook(bench):
    agent = bench.scope.agent("kept", session=True)
    counts = {
        "import matplotlib.pyplot as plt\nplt.rc('figure', figsize=(1, 1))\nplt.plot([1]);": 1,
        "assert not plt.get_fignums()\nplt.figure();": 0,
        "fig, axes = plt.subplots()\nfig.show()\nplt.show()\nplt.show()": 1,
        "fig, axes = plt.subplots()\nfig.show()\naxes.plot([1]);": 2,
        "plt.plot([1])\nplt.show()\nplt.plot([2])\nassert len(plt.gca().lines) == 1\nplt.close()": 1,
        "axes.plot([2])\nfig": 1,
        "display(plt.subplots()[0], 1)": 1,
    }
    for code, count in counts.items():
        result = await agent.execute(program(code))
        assert (result.is_error, len(pictures_of(result))) == (False, count), code


@shared
async def test_a_font_of_the_workspace_is_used_and_one_that_is_absent_gets_one_note(bench, tmp_path):
    from fontTools.ttLib import TTFont

    font = TTFont(Path(importlib.util.find_spec("matplotlib").origin).parent / "mpl-data/fonts/ttf/cmr10.ttf")
    for record in font["name"].names:
        record.string = "House"
    font.save(tmp_path / "house.ttf")
    for definition in workspace_tools(tmp_path, files=True):
        bench.scope.register(definition)
    code = """
        import matplotlib.pyplot as plt, PIL.ImageFont
        from matplotlib import font_manager
        font_manager.fontManager.addfont("house.ttf")
        plt.title("a", family="House")
        plt.xlabel("b", family="Absent")
        plt.ylabel("中文")
        plt.show()
        return [font_manager.findfont("House"), PIL.ImageFont.truetype("house.ttf").getname()[0]]
    """
    value = (await bench.run(code)).value
    assert value["result"] == ["/workspace/house.ttf", "House"]
    assert sorted(("Absent" in line, "boxes" in line) for line in value["logs"]) == [(False, True), (True, False)]


@shared
async def test_a_font_whose_metrics_were_not_parsed_at_the_start_has_them(bench):
    from matplotlib import _afm, get_data_path

    path = Path(get_data_path(), "fonts/pdfcorefonts/Helvetica.afm")
    with path.open("rb") as file:
        expected = list(_afm.AFM(file).get_str_bbox_and_descent("AVg"))
    code = f"from matplotlib import _afm\nreturn _afm.AFM(open({str(path)!r}, 'rb')).get_str_bbox_and_descent('AVg')"
    assert await bench.value(code) == expected


@shared
async def test_a_plotly_figure_gets_a_note(bench):
    result = await bench.run("import plotly.graph_objects as go\nfig = go.Figure()\nfig.show()\nfig")
    assert result.text.count("write_html") == 1


@shared
async def test_a_workbook_that_stays_open_from_one_program_to_the_next_loses_nothing(bench, tmp_path):
    (tmp_path / "book.xlsx").write_text("the old one")
    agent = bench.scope.agent("kept", session=True)
    for definition in workspace_tools(tmp_path, write=True, files=True):
        agent.register(definition)
    await agent.execute(program("import pandas as pd\nwriter = pd.ExcelWriter('book.xlsx')"))
    assert (tmp_path / "book.xlsx").read_text() == "the old one"
    code = "pd.DataFrame({'n': [7]}).to_excel(writer)\nwriter.close()\nreturn pd.read_excel('book.xlsx').n"
    assert (await agent.execute(program(code))).value["result"] == [7]


@pytest.mark.parametrize(
    ("write", "read"),
    [
        ("writer = h5py.File('a', 'w')\nwriter['n'] = [7]", "h5py.File('a')['n'][:]"),
        (
            "table = pa.table({'n': [7]})\nwriter = pq.ParquetWriter('a', table.schema)\nwriter.write_table(table)",
            "pq.read_table('a')['n'].to_pylist()",
        ),
    ],
    ids=["HDF5", "Parquet"],
)
@shared
async def test_a_file_that_a_package_has_not_closed_is_finished_or_else_not_stored(bench, tmp_path, write, read):
    (tmp_path / "a").write_text("old")
    for definition in workspace_tools(tmp_path, write=True, files=True):
        bench.scope.register(definition)
    imports = "import h5py, pyarrow as pa, pyarrow.parquet as pq\n"
    result = await bench.run(f"{imports}{write}\npa.kept_for_good = writer")
    assert (kind_of(result), (tmp_path / "a").read_text()) == ("exception", "old")
    assert "still has it open; close it" in result.text
    await bench.value(f"{imports}{write}")
    assert await bench.value(f"{imports}return {read}") == [7]


WRITERS = "import duckdb, numpy as np, openpyxl, pandas as pd, polars as pl, pyarrow as pa, pyarrow.parquet as pq\n"
LATE_ERROR = "(select if(i < 9999, i, error('no')) n, 1 k from range(10000) t(i))"


@pytest.fixture
def old_files(bench, tmp_path):
    """A workspace, and a function that gives the files in it."""
    (tmp_path / "d/k=1").mkdir(parents=True)
    for name in ("a", "d/k=1/b"):
        (tmp_path / name).write_text("old")
    for definition in workspace_tools(tmp_path, write=True, files=True):
        bench.scope.register(definition)
    return lambda: {
        str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    }


@pytest.mark.parametrize(
    "write",
    [
        "pq.write_table('no table', 'a')",
        "pq.write_table(pa.table({'n': [1]}), 'a', row_group_size=0)",
        "pd.DataFrame({'n': [1]}).to_parquet('a', compression='none such')",
        "await asyncio.to_thread(pq.write_table, 'no table', 'a')",
        f"duckdb.sql({f'copy {LATE_ERROR} to a (format csv, use_tmp_file false)'!r})",
        f"duckdb.sql({f'copy {LATE_ERROR} to d (format csv, partition_by k, overwrite)'!r})",
        "pl.LazyFrame({'n': ['1', 'x']}).select(pl.col('n').cast(int)).sink_csv('a')",
        "pd.DataFrame({'n': ['é']}).to_csv('a', encoding='ascii')",
        "np.savetxt('a', ['x'])",
        "book = openpyxl.Workbook(); book.active['A1'] = pd.Timestamp(0, tz='UTC'); book.save('a')",
    ],
)
@shared
async def test_a_library_that_fails_leaves_the_old_files_whether_or_not_the_program_goes_on(bench, old_files, write):
    before = old_files()
    assert kind_of(await bench.run(WRITERS + write)) == "exception"
    assert old_files() == before
    await bench.value(f"{WRITERS}try:\n    {write}\nexcept Exception:\n    pass\nawait tools.echo()")
    assert old_files() == before


@shared
async def test_what_a_library_has_written_or_removed_stands_once_its_call_has_returned(bench, old_files):
    code = """
        pl.LazyFrame({"n": [0]}).sink_csv("a")
        pl.scan_csv("a").select(pl.col("n") + 1).sink_csv("a")
        duckdb.sql("copy (select 2 n, 1 k) to d (format csv, partition_by k, overwrite)")
        1 / 0
    """
    assert "ZeroDivisionError" in (await bench.run(WRITERS + textwrap.dedent(code))).text
    assert old_files() == {"a": b"n\n1\n", "d/k=1/data_0.csv": b"n\n2\n"}


@shared
async def test_a_refusal_of_what_a_library_wrote_is_raised_by_its_call_and_loses_no_file(bench, old_files):
    before = old_files()
    bench.scope.guard(
        lambda call: "not a" if call.arguments.get("path") == "a" and "content" in call.arguments else None
    )
    code = "try:\n    pq.write_table(pa.table({'n': [1]}), 'a')\nexcept PermissionError as error:\n    print(error)"
    assert "not a" in (await bench.run(WRITERS + code)).value["logs"][0]
    assert "not a" in (await bench.run(f"{WRITERS}duckdb.sql('copy (select 1) to a (format csv)')")).text
    assert old_files()["a"] == before["a"]


@linux_only
@shared
async def test_malloc_has_one_arena_as_a_second_would_open_a_file_with_its_lock_held(bench):
    code = """
        import ctypes
        libc, text, size = ctypes.CDLL(None), ctypes.c_char_p(), ctypes.c_size_t()
        libc.open_memstream.restype = ctypes.c_void_p
        stream = ctypes.c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(size)))
        libc.malloc_info(0, stream), libc.fclose(stream)
        return text.value.count(b"<heap ")
    """
    assert await bench.value(code) == 1
