"""Large files are read as needed and written whole or not at all. A move is all or nothing, and changes are listed."""

import contextlib
import json
import os
import sqlite3
import zipfile

import pytest

from dsh_sched import Accept, SandboxConfig
from dsh_sched.policies import permissions, redact
from dsh_sched.store import MemoryStore
from dsh_sched.workspace import workspace_tools
from programs.bench import kind_of, open_bench, program, shared

ROWS = 340_000  # Of 101 bytes, so that the file is just past 32 MiB.
BLOCK = "".join(f"{number:<99}é"[1:] + "\n" for number in range(1000, 2000)).encode()
BIG = BLOCK * (ROWS // 1000)
WRITE_BIG = f"block = {BLOCK!r}\nfor _ in range({ROWS // 1000}): file.write(block)\n"
BREAK_THE_PROCESS = program("import queue\nqueue.Queue().get()")


@pytest.fixture(scope="module")
def sandbox_config():
    return SandboxConfig(memory_mb=128, cpu_ms=20_000)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/big").write_bytes(BIG)
    (tmp_path / "data/small").write_text("small")
    return tmp_path


@pytest.fixture
def scope(bench, root):
    return equip(bench.scope, root)


def equip(scope, root):
    for definition in workspace_tools(root, write=True, files=True):
        scope.register(definition)
    return scope


def names(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


@shared
async def test_only_the_parts_that_are_used_are_read(bench, scope):
    result = await bench.run("return open('data/big').readline()[:3]")
    assert (result.text, result.meta["subCalls"]) == ("000", 2)
    places = [2**20 - 5, 2**23 - 5, 2**23 + 30, 2**24, len(BIG) - 9, len(BIG) + 1, 7]
    code = f"file = open('data/big', 'rb', 0)\nreturn [file.seek(at) and file.read(200).hex() for at in {places}]"
    assert await bench.value(code) == [BIG[at : at + 200].hex() for at in places]
    assert await bench.value("return sum(1 for _ in open('data/big'))") == ROWS


@shared
async def test_a_file_that_changes_while_it_is_read_is_an_error(bench, scope, root):
    @bench.tool()
    async def meddle() -> None:
        with open(root / "data/big", "ab") as file:
            file.write(b"more")

    result = await bench.run("file = open('data/big')\nfile.readline()\nawait tools.meddle()\nfile.read()")
    assert "changed while it was being read" in result.text
    result = await bench.run("open('data/big').readline()\nawait tools.meddle()\nopen('data/big', 'w').close()")
    assert "has changed since" in result.text


@shared
async def test_redaction_holds_in_every_part_and_keeps_the_file_from_being_replaced(bench, scope, root):
    (root / "data/big").write_bytes(BIG + b"key-12345\n")
    redact(scope, [r"key-\d+"])
    tail = "file = open('data/big', 'rb')\nfile.seek(-10, 2)\nprint(file.read())\n"
    result = await bench.run(f"{tail}open('data/big', 'w').close()")
    assert "12345" not in result.text
    assert "b'*********\\n'" in result.text
    assert "policy hid a part" in result.text


@shared
async def test_a_listener_that_changes_a_parts_length_gives_no_wrong_bytes_and_is_not_evaded_by_a_move(
    bench, scope, root
):
    (root / "data/big").write_bytes(BIG + b"secret\n")

    async def hide(execution, result, proceed):
        if execution.arguments.get("path") != "data/big" or execution.name != "read_file" or result.is_error:
            return await proceed()
        return Accept(value={**result.value, "text": result.value["text"].replace("secret", "*")})

    scope.on("tools/post-execute", hide)
    assert "policy hid a part" in (await bench.run("import os\nos.rename('data/big', 'b')")).text
    assert await bench.value("return open('data/big', 'rb').read()[-3:].decode()") == "\n*\n"
    assert "only be read whole" in (await bench.run("f = open('data/big', 'rb')\nf.seek(-5, 2)\nf.read(1)")).text
    assert names(root) == ["data", "data/big", "data/small"]


@shared
async def test_a_large_file_is_written_appended_to_and_copied(bench, scope, root):
    code = f"import shutil\nfile = open('out', 'wb')\n{WRITE_BIG}file.seek(1)\nfile.write(b'!')\nfile.close()\n"
    result = await bench.run(f"{code}open('out', 'ab').write(b'end')\nshutil.copy('out', 'copy');")
    assert (root / "copy").read_bytes() == BIG[:1] + b"!" + BIG[2:] + b"end", result.text
    assert names(root) == ["copy", "data", "data/big", "data/small", "out"]


@shared
async def test_a_large_append_and_a_large_archive_are_whole(bench, scope, root):
    code = f"file = open('data/small', 'ab')\n{WRITE_BIG}file.close()\n"
    await bench.value(f"{code}import zipfile\nwith zipfile.ZipFile('a.zip', 'w') as z:\n    z.write('data/big')")
    assert (root / "data/small").read_bytes() == b"small" + BIG
    with zipfile.ZipFile(root / "a.zip") as archive:
        assert archive.read("data/big") == BIG


@pytest.mark.parametrize("ending", ["1 / 0", "import queue\nqueue.Queue().get()", "file.close()"])
@shared
async def test_a_large_write_that_does_not_end_leaves_the_old_file_and_nothing_else(bench, scope, root, ending):
    scope.guard(lambda call: "not the last part" if call.arguments.get("action") == "write" else None)
    result = await bench.run(f"file = open('data/small', 'wb')\n{WRITE_BIG}{ending}")
    assert result.is_error
    assert (root / "data/small").read_text() == "small"
    assert names(root) == ["data", "data/big", "data/small"]


@shared
async def test_after_a_refused_part_no_later_one_passes_for_the_whole_file(bench, scope, root):
    refusals = iter([None, "not this part"])
    scope.guard(lambda call: next(refusals, None) if call.arguments.get("action") == "stage" else None)
    code = f"block = {BLOCK!r}\nfile = open('data/small', 'wb', 0)\nfor _ in range(400):\n"
    await bench.run(f"{code}    try: file.write(block)\n    except OSError: pass\nfile.close()")
    assert (root / "data/small").read_text() == "small"


@shared
async def test_parts_are_out_of_sight_and_serve_only_their_own_path(bench, scope, root):
    code = """
        import os
        upload = (await tools.write_file(path="a", content="12", action="stage"))["upload"]
        seen = [os.listdir()]
        for path, offset in [("b", 2), ("a", 3), ("a", 2**33), ("a", 2), ("a", 2)]:
            try:
                seen.append((await tools.write_file(path=path, content="3", upload=upload, offset=offset))["bytes"])
            except ToolCallError as error:
                seen.append(error.code)
        return seen
    """
    assert await bench.value(code) == [["data"], "IO_ERROR", "IO_ERROR", "TOO_LARGE", 3, "IO_ERROR"]
    assert (root / "a").read_text() == "123"


@pytest.mark.loops
@shared
async def test_a_move_copies_nothing(bench, scope, root):
    before = [(root / "data" / name).stat() for name in ("big", "small")]
    result = await bench.run("import os\nos.rename('data', 'moved')")
    assert names(root) == ["moved", "moved/big", "moved/small"], result.text
    after = [(root / "moved" / name).stat() for name in ("big", "small")]
    assert [(each.st_ino, each.st_nlink, each.st_mtime) for each in after] == [
        (each.st_ino, 1, each.st_mtime) for each in before
    ]


@pytest.mark.parametrize(
    ("tool", "path"),
    [
        *(("read_file", path) for path in ("data/big", "data/small")),
        *(("write_file", path) for path in ("moved/big", "moved/small", "data/big", "data/small", "data")),
    ],
)
@shared
async def test_a_folder_moves_whole_or_not_at_all_whichever_step_is_refused(bench, scope, root, tool, path):
    scope.guard(lambda call: "not that" if (call.name, call.arguments.get("path")) == (tool, path) else None)
    result = await bench.run("import os\nos.rename('data', 'moved')")
    assert "not that" in result.text
    assert names(root) == ["data", "data/big", "data/small"]
    assert (root / "data/big").stat().st_size == len(BIG)


@shared
async def test_source_is_no_way_to_a_file_that_may_not_be_read_or_changed(bench, scope, root):
    (root / ".git").mkdir()
    (root / ".git/config").write_text("x")
    code = """
        async def code_of(**arguments):
            try:
                await tools.write_file(path="mine", **arguments)
            except ToolCallError as error:
                return error.code
        return [await code_of(source="data/small"), await code_of(source="data/small", content="guess"),
                await code_of(source=".git/config", content="x"), await code_of(source="../x", content="")]
    """
    assert await bench.value(code) == ["INVALID_ARGS", "CHANGED", "PROTECTED", "OUTSIDE_ROOT"]


@shared
async def test_a_file_that_is_replaced_by_a_move_gets_no_rights_through_its_source(bench, scope, root):
    (root / "private").write_text("old")
    os.setxattr(root / "private", "user.label", b"kept")
    await bench.value("import os\nos.replace('data/big', 'private')")
    assert (os.getxattr(root / "private", "user.label"), (root / "private").stat().st_size) == (b"kept", len(BIG))


async def test_a_session_is_not_rebuilt_on_a_large_file_whose_content_has_changed(root):
    status = (root / "data/big").stat()

    def begin_with(byte):
        with open(root / "data/big", "r+b") as file:
            file.write(byte)
        os.utime(root / "data/big", ns=(status.st_atime_ns, status.st_mtime_ns))

    async with open_bench(mode="ptc", sandbox=SandboxConfig(max_sessions=1)) as bench:
        first, second = (equip(bench.scope.agent(name, session=True), root) for name in "ab")
        await first.execute(program("line = open('data/big').readline()[:3]"))
        await second.execute(program("pass"))
        begin_with(b"9")
        assert "'data/big' cannot be read as it was then" in (await first.execute(program("return line"))).text
        begin_with(b"0")
        assert await first.session.get("line") == "000"


@pytest.mark.parametrize("changes", [False, True])
async def test_a_durable_program_goes_on_only_with_the_large_file_that_it_had(root, changes):
    async def later(request):
        return "deferred"

    store = MemoryStore()
    async with open_bench(later, store=store) as bench:
        permissions(equip(bench.scope, root), ask=["write_file"])
        code = "size = len(open('data/big', 'rb').read())\nopen('size', 'w').write(str(size));"
        (pending,) = (await bench.scope.run_batch([program(code)], run_id="r")).pending
        hold = store.hold(json.dumps(["run", "bench"]), "r", create=False)
        assert sum(map(len, hold.entries)) < 20_000
        hold.release()
        if changes:
            (root / "data/big").write_bytes(b"9" + BIG[1:])
        (result,) = (await bench.scope.resume("r", {pending.id: "allowed-once"})).results
    if changes:
        assert (result.error.info.code, (root / "size").exists()) == ("REPLAY_DIVERGED", False)
        assert "'data/big' cannot be read as it was then" in result.text
    else:
        assert (root / "size").read_text() == str(len(BIG))


@shared
async def test_a_result_lists_what_came_of_each_file_also_when_the_program_fails(bench, scope, root):
    code = """
        import os
        for name in ("new", "brief", "odd\\n]"):
            open(name, "w").write("1")
        open("new", "a").write("2")
        os.remove("brief")
        os.rename("data/big", "big")
        await tools.edit_file(path="data/small", old="s", new="S")
        1 / 0
    """
    result = await bench.run(code)
    assert kind_of(result) == "exception"
    assert result.meta["files"] == {
        "made": ["big", "new", "odd\n]"],
        "changed": ["data/small"],
        "removed": ["data/big"],
    }
    assert result.text.endswith('[Files: made "big", "new", "odd\\n]"; changed "data/small"; removed "data/big".]')
    assert "files" not in (await bench.run("open('new').read()")).meta


@pytest.mark.parametrize(
    "code",
    [
        "file = open('data/small', 'w')\nprint('new', end='', file=file, flush=True)",
        "file = open('data/small', 'r+b')\nfile.write(b'new')\nfile.truncate()\nfile.flush()",
        "file = open('data/small', 'wb', buffering=0)\nfile.write(b'new')",
    ],
)
@shared
async def test_a_tool_sees_what_has_been_flushed(bench, scope, code):
    assert await bench.value(f"{code}\nreturn (await tools.read_file(path='data/small'))['text']") == "new"


@shared
async def test_an_archive_that_a_session_leaves_open_replaces_the_old_file_only_when_it_is_closed(bench, scope, root):
    agent = scope.agent("kept", session=True)
    code = "import zipfile\narchive = zipfile.ZipFile('data/small', 'w')\nlog = open('log', 'w')\nlog.write('1');"
    assert "data/small is still open" in (await agent.execute(program(code))).text
    await agent.execute(program("archive.writestr('a', 'b')\n1 / 0"))
    await agent.execute(BREAK_THE_PROCESS)
    assert ((root / "data/small").read_text(), (root / "log").read_text()) == ("small", "1")
    result = await agent.execute(program("archive.close()\nlog.write('2');"))
    assert (root / "log").read_text() == "12", result.text
    with zipfile.ZipFile(root / "data/small") as archive:
        assert archive.read("a") == b"b"


@shared
async def test_a_large_file_does_not_replace_a_database_that_is_open_elsewhere(bench, scope, root):
    with contextlib.closing(sqlite3.connect(root / "app.db", isolation_level=None)) as host:
        host.execute("create table t (n)")
        (root / "data/big").write_bytes((root / "app.db").read_bytes() + BIG)
        assert "may be open elsewhere" in (await bench.run("import os\nos.replace('data/big', 'app.db')")).text
        assert host.execute("select count(*) from t").fetchall() == [(0,)]


async def test_parts_use_up_a_programs_calls(root):
    async with open_bench(sandbox=SandboxConfig(max_sub_calls=2)) as bench:
        equip(bench.scope, root)
        for last in ("await tools.echo()", "file.seek(2**24)\nfile.read(1)"):
            result = await bench.run(f"file = open('data/big', 'rb')\nfile.read(1)\n{last}")
            assert "at most 2 tool calls" in result.text


@shared
async def test_a_part_that_was_read_ahead_is_not_served_after_another_call(bench, scope, root):
    @bench.tool()
    async def meddle() -> None:
        (root / "data/big").write_bytes(BIG.replace(b" ", b"_"))

    code = "open('data/big', 'rb').read(2**23 + 999)\nawait tools.meddle()\nfile = open('data/big', 'rb')\n"
    assert await bench.value(f"{code}file.seek(2**24 + 999)\nreturn b' ' in file.read(200)") is False
    parts = [each["arguments"].get("part") for each in bench.logged("tool/ptc-dispatch")]
    assert parts == [0, 0, 1, 2, 3, None, 0, 3]
