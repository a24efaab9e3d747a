import os
import random

import pytest

from dsh_sched import ToolCall, open_runtime
from dsh_sched.workspace import workspace_tools


def test_writing_and_the_shell_are_absent_unless_asked_for(root):
    def names(**options):
        return [definition.name for definition in workspace_tools(root, **options)]

    assert names() == ["read_file", "glob", "grep"]
    assert names(write=True) == [*names(), "write_file", "edit_file"]
    assert names(shell=True) == [*names(), "shell"]
    with pytest.raises(TypeError):
        names(shell="false")


def test_the_root_must_be_a_folder(root):
    with pytest.raises(NotADirectoryError, match="missing"):
        workspace_tools(root / "missing")


async def test_a_program_gets_the_exact_text_of_a_long_source_file(root, make):
    text = "".join(f"\tname_{n} = 'é\u2028\f{'x' * 60}'  \r\n" for n in range(8_000)) + "end"
    make({"big.py": text})
    async with open_runtime(mode="ptc") as runtime:
        runtime.register(workspace_tools(root)[0])
        code = "return await tools.read_file(path='big.py')"
        result = await runtime.execute(ToolCall("", "run_code", {"description": "Read", "code": code}))
    assert result.value["result"] == {
        "path": "big.py", "text": text, "offset": 1, "total_lines": 8_001, "next_offset": None, "truncated": False,
    }  # fmt: skip


@pytest.mark.parametrize("data", [b"a\n\nb\n", b"a\r\n\r\nb\r\n", b"\xef\xbb\xbfa\r\n\r\nb"])
async def test_the_model_sees_the_same_lines_however_the_file_was_saved(call, make, data):
    make({"f": data})
    assert (await call("read_file", path="f")).text == "1\ta\n2\t\n3\tb"
    assert (await call("grep", pattern="^[ab]$")).text == "f:1:a\nf:3:b"


async def test_any_window_is_that_slice_of_the_lines(call, make):
    rng = random.Random(1)
    lines = ["x" * rng.choice([0, 0, 5, 80, 900]) + "\n" for _ in range(2_000)]
    make({"f": "".join(lines)})
    for offset, limit in [(1, 2_000), (2_000, 1), (2_001, 1), (10**30, 10**30)] + [
        (rng.randint(1, 2_000), rng.randint(1, 900)) for _ in range(40)
    ]:
        value = (await call("read_file", path="f", offset=offset, limit=limit)).value
        assert value["text"] == "".join(lines[offset - 1 : offset - 1 + limit])
        assert value["next_offset"] == (offset + limit if offset + limit <= 2_000 else None)


async def test_the_model_is_told_where_to_go_on(call, make):
    make({"f": f"{'x' * 99}\n" * 1_000})
    result = await call("read_file", path="f")
    shown = result.content[0].text.count("\n") + 1
    assert len(result.text) < 50_000
    assert result.content[1].text == f"[Truncated: lines 1-{shown} of 1000. Go on with offset={shown + 1}.]"


async def test_an_empty_window_says_why(call, make):
    make({"empty": "", "one": "x\n"})
    assert (await call("read_file", path="empty")).text == "[The file is empty.]"
    assert (await call("read_file", path="one", offset=5)).text == "[The file ends at line 1.]"


async def test_a_capped_value_ends_on_a_line_and_says_so(call, make):
    text = f"{'x' * 2_999}\n" * 2_000
    make({"f": text})
    first = (await call("read_file", path="f")).value
    rest = (await call("read_file", path="f", offset=first["next_offset"])).value
    assert (first["truncated"], rest["truncated"]) == (True, False)
    assert first["text"] + rest["text"] == text


async def test_a_huge_line_is_cut_and_marked(call, make):
    make({"f": "x" * 5_000_000})
    result = await call("read_file", path="f")
    assert result.value["truncated"]
    assert len(result.text) < 50_000
    assert "truncated" in result.text


@pytest.mark.parametrize(
    ("path", "code", "words"),
    [
        ("missing", "NOT_FOUND", "No such file"),
        ("binary/below", "NOT_A_FOLDER", "Not a directory"),
        (".", "NOT_A_FILE", "folder"),
        ("pipe", "NOT_A_FILE", "pipe"),
        ("loop", "NOT_A_FILE", "loop"),
        ("binary", "NOT_TEXT", "binary"),
        ("utf16", "NOT_TEXT", "UTF-16"),
        ("latin1", "NOT_TEXT", "line 2"),
        ("huge", "TOO_LARGE", "limit"),
        ("a\0b", "INVALID_ARGS", "not a usable path"),
        ("\ud800", "INVALID_ARGS", "not a usable path"),
        pytest.param("a/" * 9_000, "INVALID_ARGS", "at most", id="long"),
    ],
)
async def test_what_cannot_be_read_or_edited_gets_a_clear_answer(root, call, make, path, code, words):
    make({"binary": b"x\0", "utf16": "x".encode("utf-16"), "latin1": b"x\n\xe9\n", "huge": ""})
    os.mkfifo(root / "pipe")
    os.truncate(root / "huge", 2**36)
    (root / "loop").symlink_to("loop")
    for result in (await call("read_file", path=path), await call("edit_file", path=path, old="x", new="y")):
        assert result.error.info.code == code
        assert words in result.text


@pytest.mark.parametrize(
    ("there", "typed", "said"),
    [
        ("Shot 9.41\u202fAM.txt", "Shot 9.41 AM.txt", "U+202F NARROW NO-BREAK SPACE"),
        ("cafe\u0301/menu", "caf\xe9/menu", r"'cafe\u0301' is there"),
        ("re\u200bport", "report", "U+200B"),
        ("report ", "report", "has ' ' (U+0020 SPACE) where the name given has its end"),
        ("Bo\u2019s list", "Bo's list", "U+2019"),
        ("d\u0430ta.csv", "data.csv", "CYRILLIC"),
    ],
)
async def test_a_name_that_differs_in_what_cannot_be_seen_is_pointed_out(call, make, there, typed, said):
    make({there: "text"})
    for name, arguments in {"read_file": {}, "edit_file": {"old": "t", "new": ""}, "grep": {"pattern": "t"}}.items():
        result = await call(name, path=typed, **arguments)
        assert (result.error.info.code, said in result.text) == ("NOT_FOUND", True), result.text
    assert "is there" not in (await call("read_file", path=f"x{typed[1:]}")).text
