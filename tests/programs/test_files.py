"""A program's files: each access to the workspace is a tool call, and a write is whole, or absent and reported."""

import contextlib
import os
import sqlite3

import pytest

from dsh_sched import Accept, SandboxConfig
from dsh_sched.policies import permissions
from dsh_sched.store import MemoryStore
from dsh_sched.workspace import workspace_tools
from programs.bench import kind_of, open_bench, program, samples, shared
from programs.comparison import differences, fill

PROGRAMS = samples("files.txt")


@pytest.fixture
def root(tmp_path):
    fill(tmp_path / "root")
    return tmp_path / "root"


def equip(scope, root, **options):
    for definition in workspace_tools(root, **{"write": True, "files": True, **options}):
        scope.register(definition)


def calls(bench):
    return [(entry["name"], entry["arguments"].get("path")) for entry in bench.logged("tool/ptc-dispatch")]


def redact(scope, secret):
    async def listener(execution, result, proceed):
        if execution.name != "read_file" or result.is_error:
            return await proceed()
        return Accept(value={**result.value, "text": result.value["text"].replace(secret, "[hidden]")})

    scope.on("tools/post-execute", listener)


@pytest.mark.parametrize("title", PROGRAMS)
@shared
async def test_a_program_prints_and_leaves_what_it_does_in_cpython(bench, tmp_path, title):
    assert await differences(bench.root, PROGRAMS[title], tmp_path) == []


@shared
async def test_the_comparison_notices_a_difference_in_print_and_in_files(bench, tmp_path):
    found = await differences(
        bench.root, "import os\nprint(os.getcwd(), file=open('x', 'w')); print(os.getcwd())", tmp_path
    )
    assert [line.split()[0] for line in found] == ["printed", "x"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("open('/workspace/notes.txt').read()", [("read_file", "notes.txt")]),
        ("open('src/../a.txt', 'w').write('x')", [("write_file", "a.txt")]),
        ("[(p.is_file(), p.stat()) for p in Path('logs').iterdir()]", [("glob", "logs")]),
        ("os.makedirs('src', exist_ok=True)", [("glob", "src")]),
        ("shutil.copy2('run.sh', 'b')", [("glob", "b"), ("read_file", "run.sh"), ("write_file", "b")]),
        (
            "os.rename('run.sh', 'b')",
            [("glob", "run.sh"), ("glob", "b"), ("read_file", "run.sh"), ("write_file", "b"), ("write_file", "run.sh")],
        ),
        ("sqlite3.connect('app.db').execute('select * from users').connection.close()", [("read_file", "app.db")]),
        ("open('/tmp/a', 'w').write('x'); os.path.exists('/etc'); import statistics, email.message", []),
    ],
)
@shared
async def test_an_access_is_a_call_of_the_tool_that_rules_name(bench, root, code, expected):
    equip(bench.scope, root)
    await bench.value(f"import os, shutil, sqlite3\nfrom pathlib import Path\n{code}")
    assert calls(bench) == expected


CHANGES = [
    "Path('notes.txt').write_text('x')",
    "Path('new').touch()",
    "Path('notes.txt').unlink()",
    "Path('notes.txt').chmod(0o600)",
    "Path('empty').rmdir()",
    "Path('made').mkdir()",
    "Path('notes.txt').rename('moved')",
    "shutil.rmtree('src')",
    "shutil.move('notes.txt', '/tmp')",
    "with open('notes.txt', 'a') as file: file.write('x')",
    "c = sqlite3.connect('app.db'); c.executescript('drop table users'); c.close()",
]
UNSEEN = [
    "open('notes.txt', 'w').write('x')",
    "file = open('notes.txt', 'w')",
    "gzip.open('notes.txt', 'wt').write('x')",
    "zipfile.ZipFile('notes.txt', 'w').writestr('a', 'b')",
    "cycle = [open('notes.txt', 'w')]; cycle.append(cycle); del cycle; [[[]] for _ in range(99999)]",
    "sqlite3.connect('app.db').executescript('drop table users')",
    "sqlite3.connect('app.db').executescript('drop table users'); await tools.echo()",
]
IMPORTS = "import gzip, shutil, sqlite3, zipfile\nfrom pathlib import Path\n"


def state(root):
    return {path: (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in root.rglob("*")}


@pytest.mark.parametrize("code", CHANGES)
@shared
async def test_a_denied_change_raises_with_the_policys_words_and_changes_nothing(bench, root, code):
    equip(bench.scope, root)
    permissions(bench.scope, deny=["write_file"])
    before = state(root)
    caught = await bench.value(f"{IMPORTS}try:\n    {code}\nexcept PermissionError as error:\n    return str(error)")
    assert "deny tool 'write_file'" in caught
    assert state(root) == before


@pytest.mark.parametrize("code", UNSEEN)
@shared
async def test_a_denied_write_that_the_program_never_saw_fails_the_run(bench, root, code):
    equip(bench.scope, root)
    permissions(bench.scope, deny=["write_file"])
    result = await bench.run(f"{IMPORTS}{code}\nreturn 'all is well'")
    assert kind_of(result) == "exception"
    assert "was not written" in result.text
    assert "notes.txt" in result.text or "app.db" in result.text


@pytest.mark.parametrize("code", CHANGES)
@shared
async def test_without_write_nothing_changes(bench, root, code):
    equip(bench.scope, root, write=False)
    before = state(root)
    result = await bench.run(IMPORTS + code)
    assert kind_of(result) == "exception"
    assert "read-only" in result.text or "readonly" in result.text
    assert state(root) == before


@shared
async def test_a_move_obeys_a_rule_on_its_source(bench, root):
    equip(bench.scope, root)
    before = state(root)
    for name in ("read_file", "write_file"):
        remove = bench.scope.guard(
            lambda e, name=name: "no" if (e.name, e.arguments.get("path")) == (name, "run.sh") else None
        )
        assert "PermissionError" in (await bench.run("import shutil\nshutil.move('run.sh', 'b')")).text
        assert state(root) == before
        remove()


@shared
async def test_writing_needs_no_leave_to_list(bench, root):
    equip(bench.scope, root)
    permissions(bench.scope, deny=["glob", "read_file"])
    await bench.value("import os\nos.mkdir('a')\nopen('a/b', 'x').write('1')\nopen('a/b', 'a').write('2')")
    assert (root / "a/b").read_text() == "12"
    assert "FileExistsError" in (await bench.run("open('a/b', 'x').close()")).text


@pytest.mark.parametrize(
    "code",
    [
        "with open('notes.txt', 'w') as file:\n    file.write('half' * 9999)\n    file.flush()\n    1 / 0",
        "file = open('notes.txt', 'w')\nfile.write('half')\n1 / 0",
        "open('notes.txt', 'w').write(str(1 / 0))",
        "open('notes.txt', 'wb').write(bytes(1 // 0))",
        "try:\n    with open('notes.txt', 'w') as file:\n        1 / 0\nfinally:\n    await tools.echo()",
        "import zipfile\nwith zipfile.ZipFile('notes.txt', 'w') as archive:\n    archive.write('missing')",
    ],
)
@shared
async def test_a_program_that_fails_halfway_through_a_file_leaves_the_old_one_and_says_so(bench, root, code):
    equip(bench.scope, root)
    before = state(root)
    assert "notes.txt was not written" in (await bench.run(code)).text
    assert state(root) == before


@shared
async def test_what_was_closed_or_committed_before_a_failure_stands(bench, root):
    equip(bench.scope, root)
    code = """
        import sqlite3
        connection = sqlite3.connect("app.db")
        connection.executescript("delete from users where age = 30")
        connection.execute("delete from users")
        with open("run.log", "a") as file:
            file.write("began")
            1 / 0
    """
    assert "ZeroDivisionError" in (await bench.run(code)).text
    assert (root / "run.log").read_text() == "began"
    with contextlib.closing(sqlite3.connect(root / "app.db")) as connection:
        assert connection.execute("select name from users").fetchall() == [("Bo",)]


@pytest.mark.parametrize(
    ("path", "before", "after"),
    [
        ("notes.txt", "text = open('notes.txt').read()", "with open('notes.txt', 'w') as file: file.write(text)"),
        ("notes.txt", "file = open('notes.txt', 'r+')", "file.write('x'); file.close()"),
        ("notes.txt", "open('notes.txt').read(); open('t', 'w').close()", "os.replace('t', 'notes.txt')"),
        ("notes.txt", "open('notes.txt').read(); open('notes.txt', 'a').write('x')", "open('notes.txt', 'w').close()"),
        ("app.db", "c = sqlite3.connect('app.db')", "c.executescript('drop table users'); c.close()"),
    ],
)
@shared
async def test_a_write_back_fails_if_the_file_has_changed_since_it_was_read(bench, root, path, before, after):
    equip(bench.scope, root)

    @bench.tool()
    async def meddle() -> None:
        (root / path).write_text("theirs")

    result = await bench.run(f"import os, sqlite3\n{before}\nawait tools.meddle()\n{after}")
    assert "has changed since" in result.text
    assert (root / path).read_text() == "theirs"


@shared
async def test_a_programs_own_writes_are_no_conflict(bench, root):
    equip(bench.scope, root)
    code = """
        open("notes.txt").read()
        for mode in "wawaw":
            with open("notes.txt", mode) as file:
                file.write(mode)
    """
    await bench.value(code)
    assert (root / "notes.txt").read_text() == "w"


@shared
async def test_redaction_holds_in_every_mode_and_the_hidden_text_is_never_overwritten(bench, root):
    equip(bench.scope, root)
    redact(bench.scope, "second")
    code = """
        seen = [open("notes.txt", "rb").read().decode(), open("notes.txt").read()]
        for encoding in ("base64", "utf-8", "latin-1"):
            seen.append((await tools.read_file(path="notes.txt", encoding=encoding))["text"])
        return seen
    """
    assert await bench.value(code) == ["first line\n[hidden] line\nno ending"] * 5
    before = state(root)
    copy = "import shutil; shutil.copy('notes.txt', '/tmp/copy')"
    for code in (
        copy,
        "import os; os.rename('notes.txt', 'b')",
        "with open('notes.txt', 'r+') as file: file.write('x')",
    ):
        assert "policy hid a part" in (await bench.run(code)).text
        assert state(root) == before


@shared
async def test_a_policy_that_hides_paths_hides_them_from_listings(bench, root):
    equip(bench.scope, root)

    async def hide(execution, result, proceed):
        if execution.name != "glob":
            return await proceed()
        return Accept(value={**result.value, "paths": [path for path in result.value["paths"] if ".gz" not in path]})

    bench.scope.on("tools/post-execute", hide)
    assert await bench.value("import os\nreturn [os.listdir('logs'), os.path.exists('logs/old.log.gz')]") == [
        ["app.log"],
        False,
    ]


@shared
async def test_a_path_is_asked_about_again_after_a_tool_call_or_a_wait(bench, root):
    equip(bench.scope, root)
    code = """
        import os, time
        seen = [os.path.exists("a")]
        await tools.write_file(path="a", content="")
        seen.append(os.path.exists("a"))
        time.sleep(0.001)
        return [*seen, os.path.exists("a"), os.path.exists("a")]
    """
    assert await bench.value(code) == [False, True, True, True]
    assert calls(bench).count(("glob", "a")) == 3


@shared
async def test_a_tool_sees_what_the_program_has_committed(bench, root):
    equip(bench.scope, root)

    @bench.tool()
    async def count() -> int:
        with contextlib.closing(sqlite3.connect(root / "app.db")) as connection:
            return connection.execute("select count(*) from users").fetchone()[0]

    code = """
        import sqlite3
        connection = sqlite3.connect("app.db")
        for n in range(50):
            with connection:
                connection.execute("insert into users values ('x', 1)")
        return await tools.count()
    """
    assert await bench.value(code) == 52
    assert calls(bench).count(("write_file", "app.db")) == 1


@shared
async def test_a_database_with_changes_in_its_write_ahead_log_is_refused(bench, root):
    equip(bench.scope, root)
    with contextlib.closing(sqlite3.connect(root / "wal.db", isolation_level=None)) as other:
        other.execute("insert into t values (2)")
        assert "is in use" in (await bench.run("import sqlite3\nsqlite3.connect('wal.db')")).text


@pytest.mark.loops
@shared
async def test_large_files_cross_whole_while_other_calls_are_under_way(bench, root):
    equip(bench.scope, root)
    text, blob = "é" * 5_000_001, os.urandom(9 * 2**20)
    (root / "text").write_text(f"x{text}")
    (root / "blob").write_bytes(blob)
    code = """
        others = asyncio.gather(*(tools.echo(value="x" * 300_000) for _ in range(9)))
        await asyncio.sleep(0)
        import email.message, shutil
        shutil.copy("blob", "copy")
        return [len(open("text").read()), len(await others)]
    """
    assert await bench.value(code) == [len(text) + 1, 9]
    assert (root / "copy").read_bytes() == blob


@shared
async def test_nothing_outside_can_be_told_from_what_does_not_exist(bench, root):
    equip(bench.scope, root)
    (root.parent / "there").write_text("secret")
    for name in ("there", "never"):
        (root / f"to-{name}").symlink_to(root.parent / name)
    code = f"""
        import os
        def outcomes(name):
            for path in ({str(root.parent)!r} + "/" + name, "../" + name, "to-" + name, "/etc/../" + name):
                for attempt in (open, os.stat, os.lstat, os.listdir, lambda path: open(path, "w").close()):
                    try:
                        yield repr(attempt(path))
                    except OSError as error:
                        yield type(error).__name__ + error.strerror
        return [list(outcomes("there")), list(outcomes("never")), [n for n in os.listdir() if n.startswith("to-")]]
    """
    there, never, listed = await bench.value(code)
    assert there == never
    assert all("Error" in outcome for outcome in there)
    assert listed == []
    assert not (root.parent / "never").exists()


@shared
async def test_tmp_is_each_programs_own(bench):
    assert await bench.value("import os\nopen('/tmp/a', 'w').write('x')\nreturn os.listdir('/tmp')") == ["a"]
    assert await bench.value("import os\nreturn os.listdir('/tmp')") == []
    assert calls(bench) == []


@shared
async def test_tools_of_the_same_names_are_not_taken_for_files(bench, root):
    equip(bench.scope, root, files=False)
    result = await bench.run("open('notes.txt', 'w').write('x')")
    assert "with tools" in result.text
    assert calls(bench) == []
    assert "/workspace" not in bench.scope.sdk_prompt()


@shared
async def test_the_prompt_tells_of_the_workspace(bench, root):
    for write in (True, False):
        with bench.root.agent("prompted") as agent:
            equip(agent, root, write=write)
            assert "/workspace" in agent.sdk_prompt()
            assert ("read-only" in agent.sdk_prompt()) is not write


async def test_an_approver_is_asked_once_for_a_file_and_sees_its_text(root):
    asked = []

    async def approver(request):
        asked.append(request.execution.arguments["content"])
        return "allowed-once"

    async with open_bench(approver, sandbox=SandboxConfig(cpu_ms=500, max_frame_bytes=200_000)) as bench:
        equip(bench.scope, root)
        permissions(bench.scope, ask=["write_file"])
        await bench.value(
            "with open('a', 'w') as file:\n    for n in range(3):\n        print(n, file=file, flush=True)"
        )
        assert asked == ["0\n1\n2\n"]

        before = state(root)
        assert kind_of(await bench.run("file = open('a', 'w')\nfile.write('half')\nwhile True: pass")) == "timeout"
        assert "larger than the limit" in (await bench.run("open('a', 'wb').write(bytes(160_000))")).text
        assert state(root) == before


async def test_a_write_for_which_memory_is_short_fails_the_run(root):
    async with open_bench(sandbox=SandboxConfig(memory_mb=64)) as bench:
        equip(bench.scope, root)
        for code in (
            "open('notes.txt', 'wb').write(bytes(22_000_000))",
            "sqlite3.connect('app.db').executescript('insert into users values (zeroblob(20000000), 1)')",
        ):
            result = await bench.run(IMPORTS + code)
            assert kind_of(result) == "exception"
            assert "too little memory left to store" in result.text


@shared
async def test_a_database_that_is_left_locked_fails_the_run_and_one_closed_twice_does_not(bench, root):
    equip(bench.scope, root)
    code = f"{IMPORTS}c = sqlite3.connect('app.db')\nc.executescript('pragma locking_mode=exclusive; drop table users')"
    before = state(root)
    assert "was not written" in (await bench.run(code)).text
    assert state(root) == before
    await bench.value(f"{code}\nc.close()\nc.close()")
    assert state(root) != before


@shared
async def test_a_session_is_told_that_its_open_transaction_was_rolled_back(bench, root):
    equip(bench.scope, root)
    with bench.scope.agent("a", session=True) as agent:
        code = f"{IMPORTS}c = sqlite3.connect('app.db')\nc.execute('delete from users')"
        assert "app.db was rolled back" in (await agent.execute(program(code))).text
        assert "rolled back" not in (await agent.execute(program(f"{code}\nc.commit()"))).text


@shared
async def test_a_descriptor_of_a_sessions_earlier_program_stays_open_unless_that_failed(bench, root):
    equip(bench.scope, root)
    code = "import os\nkept = os.open('a', os.O_WRONLY | os.O_CREAT)\nos.write(kept, b'1')"
    with bench.scope.agent("a", session=True) as agent:
        await agent.execute(program(code))
        await agent.execute(program("os.write(kept, b'2')"))
        await agent.execute(program(f"{code}\n1 / 0"))
        assert "Bad file descriptor" in (await agent.execute(program("os.write(kept, b'3')"))).text
    assert (root / "a").read_text() == "12"


async def test_a_rebuilt_session_has_its_files_and_imports_and_repeats_no_access(root):
    async with open_bench(sandbox=SandboxConfig(max_sessions=1)) as bench:
        equip(bench.scope, root)
        agent, other = (bench.scope.agent(name, session=True) for name in "ab")
        code = """
            import os, shutil, sqlite3, statistics, tempfile
            folder = tempfile.mkdtemp()
            shutil.copytree("src", folder + "/src")
            open("count", "a").write("x")
            connection = sqlite3.connect("app.db")
            connection.executescript("insert into users values ('Cy', 1)")
            show_image(b"GIF89a")
        """
        assert not (await agent.execute(program(code))).is_error
        await other.execute(program("pass"))
        made = len(calls(bench))
        code = "connection.executescript('delete from users where age > 1')\nreturn sorted(os.listdir(folder + '/src'))"
        result = await agent.execute(program(code))
        assert (result.value["result"], list(result.additional_contexts)) == (["README.md", "app.py", "pkg"], [])
        assert calls(bench)[made:] == [("write_file", "app.db")]
    assert (root / "count").read_text() == "x"
    with contextlib.closing(sqlite3.connect(root / "app.db")) as connection:
        assert connection.execute("select name from users").fetchall() == [("Cy",)]


@pytest.mark.loops
async def test_a_program_is_suspended_at_a_write_and_resumed_without_repeating_one(root):
    async def later(request):
        return "deferred"

    async with open_bench(later, store=MemoryStore()) as bench:
        equip(bench.scope, root)
        permissions(bench.scope, ask=["write_file"])
        code = """
            import os, statistics, zipfile
            open("count", "a").write(str(statistics.mean([1, 3])))
            with zipfile.ZipFile("b.zip", "w") as archive:
                archive.writestr("now", os.urandom(8).hex())
            left_open = open("last", "w")
        """
        batch, asked = await bench.scope.run_batch([program(code)], run_id="r"), []
        while batch.suspended:
            (pending,) = batch.pending
            asked.append(pending.arguments["path"])
            batch = await bench.scope.resume("r", {pending.id: "allowed-once"})
    assert not batch.results[0].is_error, batch.results[0].text
    assert asked == ["count", "b.zip", "last"]
    assert (root / "count").read_text() == "2"


@shared
async def test_a_missing_file_is_reported_with_one_that_looks_the_same(bench, root):
    equip(bench.scope, root)
    (root / "my\xa0notes").write_text("")
    assert r"No such file or directory; 'my\xa0notes' is there" in (await bench.run("open('my notes')")).text
