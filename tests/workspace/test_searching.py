import bz2
import gzip
import os

import pytest
import trio

TREE = [".flags", "README.md", "app/[id]/page.tsx", "src/a.py", "src/deep/b.py", "src/deep/c.h", "top.py"]


@pytest.fixture
def tree(make):
    make(dict.fromkeys([*TREE, ".git/HEAD", "node_modules/m/i.py"], "one\nNeedle two\n"))


@pytest.mark.parametrize(
    ("arguments", "paths"),
    [
        ({"pattern": "*.py"}, ["top.py"]),
        ({"pattern": "**"}, TREE),
        ({"pattern": "./**/*.py"}, ["src/a.py", "src/deep/b.py", "top.py"]),
        ({"pattern": "*.py", "path": "src"}, ["src/a.py"]),
        ({"pattern": "src/"}, ["src/a.py"]),
        ({"pattern": "src/**/?.{h,{c,py}}"}, ["src/a.py", "src/deep/b.py", "src/deep/c.h"]),
        ({"pattern": "*/*/[!b].h"}, ["src/deep/c.h"]),
        ({"pattern": "app/[id]/*"}, ["app/[id]/page.tsx"]),
        ({"pattern": "README.md"}, ["README.md"]),
        ({"pattern": "**/node_modules/**"}, ["node_modules/m/i.py"]),
        ({"pattern": "*", "path": ".git"}, [".git/HEAD"]),
        ({"pattern": "missing/*"}, []),
    ],
)
async def test_glob_lists_the_matching_files_in_order(call, tree, arguments, paths):
    assert (await call("glob", **arguments)).value == {"paths": paths, "truncated": False, "skipped": []}


@pytest.mark.parametrize(
    ("arguments", "paths"),
    [
        ({"pattern": "Needle"}, TREE),
        ({"pattern": "needle"}, []),
        ({"pattern": "needle", "ignore_case": True, "path": "top.py"}, ["top.py"]),
        ({"pattern": r"\AN\w+ two$", "glob": "*.py", "path": "src"}, ["src/a.py", "src/deep/b.py"]),
        ({"pattern": "two", "glob": "src/*.py"}, ["src/a.py"]),
        ({"pattern": r"one\sNeedle"}, []),
    ],
)
async def test_grep_gives_each_matching_line(call, tree, arguments, paths):
    matches = (await call("grep", **arguments)).value["matches"]
    assert matches == [{"path": path, "line": 2, "text": "Needle two"} for path in paths]


@pytest.mark.parametrize("name", ["glob", "grep"])
async def test_a_missing_path_is_an_error_and_not_an_empty_answer(call, name):
    assert (await call(name, pattern="x", path="missing")).error.info.code == "NOT_FOUND"


async def test_grep_says_what_it_could_not_search(root, call, make):
    make({"binary": b"x\0", "huge": "", "latin1": b"\xe9x", "long": ("x" * 300_000 + "\n") * 2})
    os.truncate(root / "huge", 2**36)
    os.mkfifo(root / "pipe")
    (root / "link").symlink_to("latin1")
    (root / "cycle").symlink_to(".")
    result = await call("grep", pattern="x+")
    assert result.value["matches"] == [{"path": "latin1", "line": 1, "text": "\ufffdx"}]
    assert [(place["path"], place["reason"]) for place in result.value["skipped"]] == [
        ("binary", "NOT_TEXT"), ("cycle", "SYMLINK"), ("huge", "TOO_LARGE"), ("link", "SYMLINK"),
        ("long", "LINE_TOO_LONG"), ("pipe", "NOT_A_FILE"),
    ]  # fmt: skip
    assert "'huge' (TOO_LARGE)" in result.text
    assert (await call("grep", pattern="x", path="pipe")).error.info.code == "NOT_A_FILE"
    assert (await call("glob", pattern="**")).value["paths"] == ["binary", "huge", "latin1", "link", "long"]


@pytest.mark.parametrize(
    "data",
    [gzip.compress(b"error"), bz2.compress(b"error"), "error".encode("utf-16"), "错误".encode("utf-16")],
    ids=["gzip", "bzip2", "UTF-16", "UTF-16 with no zero"],
)
async def test_grep_lists_text_that_it_cannot_read_even_among_many_pictures(call, make, data):
    make({f"icons/{number}.png": b"\x89PNG\0" for number in range(120)} | {"logs/app.log.gz": data})
    result = await call("grep", pattern="error")
    assert len(result.value["skipped"]) == 100
    assert result.value["skipped"][-1] == {"path": "logs/app.log.gz", "reason": "NOT_TEXT"}
    assert "Not searched: 'logs/app.log.gz' (NOT_TEXT), 'icons/0.png'" in result.text
    assert (await call("grep", pattern="error", glob="*.py")).value["skipped"] == []


async def test_a_match_in_a_huge_line_is_shown_with_its_surroundings(call, make):
    make({"f": "a" * 10**6 + "needle" + "b" * 10**6})
    (match,) = (await call("grep", pattern="needle")).value["matches"]
    assert match["text"] == f"[…]{'a' * 100}needle{'b' * 394}[…]"


async def test_a_large_set_is_not_run_over_a_long_line(call, make):
    make({"f": "a" * 200_000})
    members = "".join(chr(0x4E00 + 2 * number) for number in range(900))
    result = await call("grep", pattern=f"[{members}a]*[cd]")
    assert result.value["skipped"] == [{"path": "f", "reason": "LINE_TOO_LONG"}]


@pytest.mark.slow
async def test_a_capped_search_says_so(root, call, make):
    make({"at": "x\n" * 5_000, "over": "x\n" * 5_001})
    assert (await call("grep", pattern="x", path="at")).value["truncated"] is False
    result = await call("grep", pattern="x", path="over")
    assert (len(result.value["matches"]), result.value["truncated"]) == (5_000, True)
    assert "there may be more" in result.text
    for number in range(20_000):
        os.link(root / ("at", "over")[number % 2], root / f"file-{number}")
    result = await call("glob", pattern="*")
    assert (len(result.value["paths"]), result.value["truncated"]) == (20_000, True)
    assert "of 20,000 paths" in result.text
    assert len(result.text) < 50_000


async def test_odd_file_names_can_be_found_and_then_read(call, make):
    make({"two\nlines": "x", os.fsdecode(b"caf\xe9"): "x"})
    result = await call("glob", pattern="*")
    assert len(result.text.splitlines()) == 2
    assert [(await call("read_file", path=path)).value["text"] for path in result.value["paths"]] == ["x", "x"]


@pytest.mark.slow
async def test_a_pathological_regex_is_stopped_while_the_host_runs_on(call, make):
    make({"f": "a" * 80 + "!"})
    beats = 0

    async def heartbeat():
        nonlocal beats
        while True:
            await trio.sleep(0.001)
            beats += 1

    async with trio.open_nursery() as nursery:
        nursery.start_soon(heartbeat)
        result = await call("grep", pattern="(a|aa)+$")
        nursery.cancel_scope.cancel()
    assert result.error.info.code == "PATTERN_TOO_SLOW"
    assert beats > 50


@pytest.mark.parametrize(
    "pattern",
    [
        "(",
        "a\nb",
        "(" * 490 + ")" * 490,
        "((a{999}){999}){999}",
        "(?x)((a{9 99}) {9 99}) {9 99}",
        "(" * 40 + "a" + ")+" * 40,
    ],
    ids=lambda pattern: pattern[:12],
)
async def test_a_regex_that_cannot_be_compiled_in_bounds_is_refused(call, pattern):
    assert (await call("grep", pattern=pattern)).error.info.code == "INVALID_ARGS"


async def test_pathological_globs_get_an_answer(call, make):
    make({"a/" * 40 + "a" * 200: ""})
    for pattern in ("**/" + "*a" * 80 + "b", "**/a/" * 30 + "b", "**/" * 300 + "b"):
        assert (await call("glob", pattern=pattern)).text == "[No matches.]"
    for pattern in ("{a,b}" * 100, "!*.md"):
        assert (await call("glob", pattern=pattern)).error.info.code == "INVALID_ARGS"
