"""A file is replaced only by one who has seen it as it is."""

import contextlib
import os
import pathlib
import sqlite3
import subprocess
import sys
import threading

import anyio
import pytest

from dsh_sched import AbortSignal, Accept, Block, ToolCall, open_runtime, policies, tool
from dsh_sched.store import MemoryStore, StoreError
from dsh_sched.workspace import workspace_tools

READ = ToolCall("", "read_file", {"path": "f"})
WRITE = ToolCall("", "write_file", {"path": "f", "content": "mine"})
IMPORTS = "import os, shutil, sqlite3\nfrom pathlib import Path\n"


@contextlib.asynccontextmanager
async def open_workspace(root, **options):
    async with open_runtime(**options) as runtime:
        for definition in workspace_tools(root, write=True, files=True):
            runtime.register(definition)
        yield runtime


@pytest.fixture
async def runtime(root, make):
    make({"f": "one\ntwo\n"})
    async with open_workspace(root) as runtime:
        yield runtime


def program(code):
    return ToolCall("", "run_code", {"description": "A test", "code": IMPORTS + code})


def code_of(result):
    return result.error and result.error.info.code


async def defer(request):
    return "deferred"


@pytest.mark.parametrize("arguments", [{"content": "mine"}, {"action": "remove"}])
async def test_a_change_by_another_is_not_replaced_until_it_has_been_read(call, root, arguments):
    await call("read_file", path="f")
    (root / "f").write_text("one\n2wo\n")
    for _ in range(2):
        assert "read it again" in (await call("write_file", path="f", **arguments)).text
    assert (root / "f").read_text() == "one\n2wo\n"
    await call("read_file", path="f")
    assert not (await call("write_file", path="f", **arguments)).is_error


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("read_file", {"path": "new"}),
        ("glob", {"pattern": "n*"}),
        ("glob", {"pattern": ".", "path": "new", "details": True}),
    ],
)
async def test_a_file_that_was_found_missing_is_not_replaced(call, root, name, arguments):
    await call(name, **arguments)
    (root / "new").write_text("theirs")
    assert code_of(await call("write_file", path="new", content="mine")) == "CHANGED"
    assert not (await call("write_file", path="f", content="mine")).is_error


async def test_ordinary_use_is_never_refused(call, root):
    steps = [
        ("write_file", {"content": "never read"}),
        ("write_file", {"content": "again"}),
        ("edit_file", {"old": "again", "new": "edited"}),
        ("write_file", {"content": "more", "action": "append"}),
        ("write_file", {"action": "set_details", "modified": 1}),
        ("read_file", {"limit": 1}),
        ("write_file", {"action": "remove"}),
        ("write_file", {"content": "anew"}),
    ]
    for name, arguments in steps:
        assert not (await call(name, path="f", **arguments)).is_error
    os.utime(root / "f")
    assert not (await call("write_file", path="f", content="touched")).is_error
    (root / "f").unlink()
    assert not (await call("write_file", path="f", content="an output that was cleared away")).is_error


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("edit_file", {"old": "one", "new": "1"}),
        ("write_file", {"content": "more", "action": "append"}),
        ("read_file", {"peek": True}),
        ("read_file", {"offset": 2}),
        ("grep", {"pattern": "theirs"}),
    ],
)
async def test_what_does_not_show_the_whole_change_does_not_count_as_seeing_it(call, root, name, arguments):
    await call("read_file", path="f")
    (root / "f").write_text("theirs\none\n")
    assert not (await call(name, path="f", **arguments)).is_error
    assert code_of(await call("write_file", path="f", content="mine")) == "CHANGED"
    await call("read_file", path="f", limit=1)
    assert "read on from line 2" in (await call("write_file", path="f", content="mine")).text
    await call("read_file", path="f", offset=2)
    assert not (await call("write_file", path="f", content="mine")).is_error


@pytest.mark.parametrize(
    "decide",
    [
        lambda result: Accept(content=result.text.replace("two", "***")),
        lambda result: Accept(value={**result.value, "text": result.value["text"].replace("two", "***")}),
        lambda result: Block("no") if "two" in result.text else Accept(),
    ],
)
async def test_what_policy_hid_is_not_overwritten(runtime, call, root, decide):
    async def redact(execution, result, proceed):
        return decide(result) if execution.name == "read_file" else await proceed()

    runtime.on("tools/post-execute", redact)
    await call("read_file", path="f")
    await call("read_file", path="f", limit=1)
    assert not (await call("edit_file", path="f", old="one", new="1")).is_error
    assert "policy hid a part" in (await runtime.run_batch([READ, WRITE])).results[1].text
    assert (root / "f").read_text() == "1\ntwo\n"


async def test_a_policy_that_only_adds_to_a_read_does_not_stop_a_write(runtime):
    async def annotate(execution, result, proceed):
        return Accept(content=f"Reviewed:\n{result.text}")

    runtime.on("tools/post-execute", annotate)
    await runtime.execute(READ)
    assert not (await runtime.execute(WRITE)).is_error


async def test_agents_of_one_name_are_told_apart_while_they_live_and_one_made_anew_remembers(runtime, root):
    first, second = runtime.agent("chat"), runtime.agent("chat")
    for agent in (first, second):
        await agent.execute(READ)
    assert [code_of(await agent.execute(WRITE)) for agent in (second, first)] == [None, "CHANGED"]
    (root / "f").write_text("theirs")
    assert code_of(await runtime.agent("chat").execute(WRITE)) == "CHANGED"
    assert code_of(await runtime.agent("another chat").execute(WRITE)) is None


@pytest.mark.parametrize("is_changed", [False, True])
async def test_an_agent_remembers_on_another_worker(root, make, tmp_path, is_changed):
    async with open_workspace(root, store=tmp_path / "runs.db") as runtime:
        for count in range(40 + is_changed):  # More editions than a record keeps.
            make({"f": str(count)})
            await runtime.agent("chat").execute(READ)
    if is_changed:
        make({"f": "0"})
    async with open_workspace(root, store=tmp_path / "runs.db") as runtime:
        assert (await runtime.agent("chat").execute(WRITE)).is_error is is_changed


async def test_a_resumed_run_goes_by_what_it_saw_itself(root, make):
    make({"f": "old"})
    store = MemoryStore()

    @contextlib.asynccontextmanager
    async def open_agent():
        async with open_workspace(root, store=store) as runtime:
            policies.permissions(runtime, ask=["write_file"])
            yield runtime.agent("chat", approver=defer)

    async with open_agent() as agent:
        pending = {run: (await agent.run_batch([READ, WRITE], run_id=run)).pending[0].id for run in "ab"}
    codes = []
    for run in "ab":
        async with open_agent() as agent:
            codes.append(code_of((await agent.resume(run, {pending[run]: "allowed-once"})).results[1]))
    assert codes == [None, "CHANGED"]


async def test_nothing_is_replaced_while_the_store_cannot_say_what_was_seen(root, make):
    class Down(MemoryStore):
        def hold(self, scope, name, *, create):
            raise StoreError("down")

    make({"f": "old"})
    async with open_workspace(root, store=Down()) as runtime:
        assert "out of reach" in (await runtime.execute(WRITE)).text
    assert (root / "f").read_text() == "old"


DETOURS = [
    "",
    "shutil.copy('count', 'backup')",
    "shutil.copy('count', '/tmp')",
    "os.replace('count', 'backup')",
    "shutil.move('count', '/tmp/backup')",
    "os.remove('count')",
]
WAYS = [
    ("int(open('count').read())", "Path('count').write_text(str(n + 1))"),
    ("int((await tools.read_file(path='count'))['text'])", "await tools.write_file(path='count', content=str(n + 1))"),
    ("int(open('count').read())", "Path('/tmp/new').write_text(str(n + 1)); shutil.move('/tmp/new', 'count')"),
]
WHEN_MISSING = ["os.path.exists('count')", "'count' in os.listdir()"]


async def test_of_four_who_read_wait_and_write_back_one_succeeds(root):
    """They share one scope, so that only their programs tell them apart."""
    cases = [("0", f"n = {read}", f"{detour}\n{write}") for detour in DETOURS for read, write in WAYS]
    cases += [(None, f"n = int({look})", WAYS[0][1]) for look in WHEN_MISSING]
    async with open_workspace(root, mode="both") as runtime:
        for number, (start, before, after) in enumerate(cases):
            for path in root.iterdir():
                path.unlink()
            if start is not None:
                (root / "count").write_text(start)
            agent = runtime.agent(str(number))
            results = await take_turns(agent, f"{before}\nawait tools.take_turn()\n{after}")
            assert [result.is_error for result in results] == [False, True, True, True], (before, after, results)
            assert (root / "count").read_text() == "1"


async def take_turns(agent, code):
    """Run the program four times over. Once all wait in ``take_turn``, each in turn goes on to its end."""
    turns, results = [], []

    @tool(is_concurrency_safe=True)
    async def take_turn() -> None:
        turns.append(anyio.Event())
        if len(turns) == 4:
            turns[0].set()
        await turns[-1].wait()

    async def run():
        results.append(await agent.execute(program(code)))
        for turn in turns[len(results) :][:1]:
            turn.set()

    agent.register(take_turn)
    with anyio.fail_after(60):
        async with anyio.create_task_group() as tasks:
            for _ in range(4):
                tasks.start_soon(run)
    return results


async def test_a_session_remembers_in_its_next_program_in_a_fork_and_on_another_worker(root, make):
    make({"f": "old"})
    store, write = MemoryStore(), program("shutil.copy('f', '/tmp')\nPath('f').write_text(text + '!')")
    async with open_workspace(root, mode="both", store=store) as runtime:
        with runtime.agent("chat", session="s") as agent:
            await agent.execute(program("text = open('f').read()"))
            make({"f": "theirs"})
            for each in (agent, await agent.session.fork("fork")):
                assert "has changed since" in (await each.execute(write)).text
    async with open_workspace(root, mode="both", store=store) as runtime:
        with runtime.agent("chat", session="s") as agent:
            for each in (await agent.session.fork("later fork"), agent):
                assert "has changed since" in (await each.execute(write)).text
            await agent.execute(program("text = open('f').read()"))
            assert not (await agent.execute(write)).is_error
    assert (root / "f").read_text() == "theirs!"


INSERT = """
connection = sqlite3.connect("app.db")
for n in (1, 2):
    with connection:
        connection.execute("insert into t values (?)", [n])
    await tools.glob(pattern="*")
"""


@pytest.mark.parametrize(("journal", "rows"), [("wal", [0, 3]), ("delete", [0, 1, 2, 3]), ("persist", [0, 1, 2, 3])])
async def test_a_commit_to_a_database_that_the_host_has_open_stays_or_fails(root, journal, rows):
    with contextlib.closing(sqlite3.connect(root / "app.db", isolation_level=None)) as host:
        host.executescript(
            f"pragma journal_mode = {journal}; create table t (n); insert into t values (0);"
            "pragma wal_checkpoint(truncate)"
        )
        async with open_workspace(root, mode="both") as runtime:
            result = await runtime.execute(program(INSERT))
            assert ("is in use" in result.text) if journal == "wal" else not result.is_error, result.text
            host.executescript("begin; insert into t values (3)")
            if journal == "wal":
                for path in ("app.db", "app.db-wal"):
                    removal = ToolCall("", "write_file", {"path": path, "action": "remove"})
                    assert code_of(await runtime.execute(removal)) == "IN_USE"
            host.execute("commit")
        assert [n for (n,) in host.execute("select n from t")] == rows
    with contextlib.closing(sqlite3.connect(root / "app.db")) as later:
        assert [n for (n,) in later.execute("select n from t")] == rows


async def test_an_append_loses_nothing_of_one_who_has_the_file_open(call, root):
    with open(root / "f", "a") as theirs:
        await call("write_file", path="f", content="mine\n", action="append")
        theirs.write("theirs\n")
    assert (root / "f").read_text() == "one\ntwo\nmine\ntheirs\n"


@pytest.mark.parametrize(
    ("name", "arguments", "left"),
    [("write_file", {"content": "mine"}, "one\ntheirs"), ("edit_file", {"old": "one", "new": "1"}, "1\ntheirs")],
)
async def test_a_change_that_comes_while_the_new_file_is_synced_is_kept(call, root, monkeypatch, name, arguments, left):
    def meddle(descriptor):
        monkeypatch.undo()
        (root / "f").write_text("one\ntheirs")

    monkeypatch.setattr(os, "fsync", meddle)
    await call(name, path="f", **arguments)
    assert {path.name: path.read_text() for path in root.iterdir()} == {"f": left}


async def test_a_program_that_0_1_0_suspended_in_a_copy_goes_on(root, make):
    make({"f": "old"})
    store = MemoryStore()
    hold = store.hold('["run", "chat"]', "r", create=True)
    hold.append(pathlib.Path(__file__).with_name("copying-version-1.jsonl").read_bytes().splitlines())
    hold.release()
    async with open_workspace(root, mode="both", store=store) as runtime:
        agent = runtime.agent("chat")
        (pending,) = (await agent.resume("r")).pending
        (result,) = (await agent.resume("r", {pending.id: "allowed-once"})).results
    assert not result.is_error, result.text
    assert {path.name: path.read_text() for path in root.iterdir()} == {"f": "old!", "backup": "old"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process of its own locks")
async def test_reading_a_database_leaves_the_hosts_locks_on_it(call, root):
    def count_elsewhere():
        """The last connection to close deletes the write-ahead log, and locks tell it whether it is the last."""
        code = "import sqlite3; c = sqlite3.connect('app.db'); print(*c.execute('select count(*) from t')); c.close()"
        return subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip()

    with contextlib.closing(sqlite3.connect(root / "app.db", isolation_level=None)) as host:
        host.executescript("pragma journal_mode = wal; create table t (n)")
        await call("grep", pattern="x")
        descriptors = len(os.listdir("/proc/self/fd"))
        await call("grep", pattern="x")
        assert len(os.listdir("/proc/self/fd")) <= descriptors
        assert count_elsewhere() == "(0,)"
        host.execute("insert into t values (1)")
        assert count_elsewhere() == "(1,)"
    await call("read_file", path="f")
    assert len(os.listdir("/proc/self/fd")) <= descriptors - 5


OPEN, REWRITE = program("open('f').read()"), program("Path('f').write_text('mine')")
PEEP = ToolCall("", "read_file", {"path": "f", "limit": 1})


@pytest.mark.parametrize(
    ("is_session", "before", "after", "is_kept"),
    [
        (False, READ, [OPEN, WRITE], True),
        (False, READ, [OPEN, REWRITE], True),
        (False, READ, [OPEN, PEEP, WRITE], True),
        (False, WRITE, [program("Path('f').write_text(open('f').read() + '!')"), WRITE], True),
        (True, OPEN, [READ, REWRITE], True),
        (False, READ, [OPEN, READ, WRITE], False),
        (False, READ, [program("open('f').read()\nPath('f').write_text('mine')")], False),
        (False, OPEN, [READ, REWRITE], False),
        (True, OPEN, [OPEN, REWRITE], False),
        (True, READ, [READ, REWRITE, WRITE, REWRITE], False),
    ],
)
async def test_a_read_vouches_only_for_the_one_who_made_it(root, make, is_session, before, after, is_kept):
    make({"f": "one\n"})
    async with open_workspace(root, mode="both") as runtime:
        agent = runtime.agent("chat", session=is_session)
        await agent.execute(before)
        make({"f": "one\ntheirs\n"})
        results = [await agent.execute(call) for call in after]
    assert [result.is_error for result in results] == [False] * (len(after) - 1) + [is_kept], results[-1].text
    assert ("theirs" in (root / "f").read_text()) is is_kept


async def test_a_read_by_a_program_that_is_undone_does_not_count(root, make):
    make({"f": "old"})
    signal = AbortSignal()

    @tool
    async def stop() -> None:
        signal.abort()

    async with open_workspace(root, mode="both") as runtime:
        runtime.register(stop)
        agent = runtime.agent("chat", session=True)
        await agent.execute(program("text = open('f').read()"))
        make({"f": "theirs"})
        undone = await agent.execute(program("text = open('f').read()\nawait tools.stop()"), signal=signal)
        assert "as they were before" in undone.text
        assert "has changed since" in (await agent.execute(program("Path('f').write_text(text)"))).text
    assert (root / "f").read_text() == "theirs"


async def test_notes_are_never_stored_on_the_event_loop(root, make):
    threads = set()

    class Watched(MemoryStore):
        def hold(self, scope, name, *, create):
            threads.add(threading.current_thread())
            return super().hold(scope, name, create=create)

    async def hide(execution, result, proceed):
        return Accept(content="hidden") if execution.arguments.get("limit") == 9 else await proceed()

    async with open_workspace(root, store=Watched()) as runtime:
        runtime.on("tools/post-execute", hide)
        for content, options in [("a\nb", {}), ("c\nd", {"limit": 1}), ("c\nd", {"offset": 2}), ("c\nd", {"limit": 9})]:
            make({"f": content})
            await runtime.execute(ToolCall("", "read_file", {"path": "f", **options}))
        assert "policy hid a part" in (await runtime.execute(WRITE)).text
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize(("is_by_listener", "padding"), [(False, 0), (True, 0), (False, 33 * 2**20)])
async def test_a_file_that_policy_alters_is_not_copied_and_the_error_names_that_cause(
    root, make, is_by_listener, padding
):
    async def hide(execution, result, proceed):
        if execution.name != "read_file":
            return await proceed()
        return Accept(value={**result.value, "text": result.value["text"].replace("sk-1", "****")})

    make({"f": "\n" * padding + "sk-1"})
    async with open_workspace(root, mode="both") as runtime:
        runtime.on("tools/post-execute", hide) if is_by_listener else policies.redact(runtime, [r"sk-\d"])
        for code in ["shutil.copy('f', 'g')", "Path('f').write_text(open('f').read())"][: 1 if padding else 2]:
            text = (await runtime.execute(program(code))).text
            assert "policy hid a part" in text and "has changed" not in text
    assert os.listdir(root) == ["f"]


async def test_a_database_is_not_copied_without_the_rows_in_its_wal_file(root):
    with contextlib.closing(sqlite3.connect(root / "app.db", isolation_level=None)) as host:
        host.executescript("pragma journal_mode = wal; create table t (n); insert into t values (1)")
        async with open_workspace(root, mode="both") as runtime:
            copy = program(
                "shutil.copy('app.db', 'b.db')\nreturn sqlite3.connect('b.db').execute('select n from t').fetchall()"
            )
            assert "is in use" in (await runtime.execute(copy)).text
            host.execute("pragma wal_checkpoint(truncate)")
            assert (await runtime.execute(copy)).value["result"] == [[1]]


@pytest.mark.parametrize("is_durable", [False, True])
@pytest.mark.parametrize("before", [None, "old"])
@pytest.mark.parametrize("meanwhile", [None, "theirs"])
async def test_an_approval_does_not_cover_what_was_written_while_it_waited(root, make, is_durable, before, meanwhile):
    async def wait(request):
        if meanwhile:
            await anyio.sleep(0.02)  # A file's times are those of the kernel's last tick.
            make({"f": meanwhile})
        return "allowed-once"

    make({"f": before} if before else {})
    async with open_workspace(root, store=MemoryStore()) as runtime:
        policies.permissions(runtime, ask=["write_file"])
        if is_durable:
            (item,) = (await runtime.run_batch([WRITE], run_id="r")).pending
            (result,) = (await runtime.resume("r", {item.id: await wait(item)})).results
        else:
            result = await runtime.agent("a", approver=wait).execute(WRITE)
    assert (root / "f").read_text() == (meanwhile or "mine")
    assert ("while this call waited" in result.text) == result.is_error == bool(meanwhile)
