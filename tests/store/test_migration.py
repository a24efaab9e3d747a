"""A store of format 1 becomes one of format 2, in both databases.

``version-1-runs.db`` was written by 0.1.0. It has a run in each state, and one, ``many``, whose process died with 105
approvals and a running call, of which its summary lists only 100. Its rows are copied to make the PostgreSQL sample.
"""

import contextlib
import json
import pathlib
import shutil
import sqlite3
import subprocess
import sys

import pytest

import warm
from dsh_sched import ToolDefinition, ToolOutputDefinition, open_runtime
from dsh_sched.store import AnswerConflictError, open_store

SAMPLE = pathlib.Path(__file__).with_name("version-1-runs.db")
STATES = {
    "finished": "finished",
    "half-answered": "suspended",
    "aborted": "aborted",
    "many": "suspended",
    "interrupted": "interrupted",
}


def connect(target):
    if "://" in target:
        import psycopg

        return contextlib.closing(psycopg.connect(target, autocommit=True))
    return contextlib.closing(sqlite3.connect(target, isolation_level=None))


@pytest.fixture
def target(store_target, tmp_path):
    shutil.copy(SAMPLE, tmp_path / "runs.db")
    if "://" in store_target:
        from dsh_sched._core.stores.postgres_schema import FORMAT_1

        columns = "key, scope_key, length, checksum, scope, name, summary"
        with connect(str(tmp_path / "runs.db")) as source, connect(store_target) as server:
            server.execute(FORMAT_1)
            runs = source.execute(f"SELECT {columns} FROM dsh_sched_runs ORDER BY id")
            server.cursor().executemany(
                f"INSERT INTO dsh_sched_runs ({columns}) VALUES ({', '.join(['%s'] * 7)})", runs
            )
            entries = source.execute("SELECT * FROM dsh_sched_entries")
            server.cursor().executemany("INSERT INTO dsh_sched_entries VALUES (%s, %s, %s, %s)", entries)
    return store_target


def check_whole(target):
    with open_store(target) as store:
        assert [(run.name, run.state) for run in store.runs((), below=True)] == list(STATES.items())
        found = store.inbox((), limit=1000)
    assert [(one.path, one.name) for one in found] == [(("acme", "chat"), "half-answered")] + [
        (("bolt",), "many")
    ] * 106
    shown = [json.loads(one.item.shown) for one in found]
    assert [item["call_id"] for item in shown] == ["c1"] + [f"c{n}" for n in range(106)]
    assert [item["kind"] for item in shown] == ["approval"] * 106 + ["unknown"]
    assert shown[1]["arguments"]["memo"] == "x" * 5000


def test_the_index_has_every_item_also_those_that_a_summary_left_out(target):
    with connect(target) as connection:
        summaries = [json.loads(data[4:]) for (data,) in connection.execute("SELECT summary FROM dsh_sched_runs")]
        entries = [json.loads(data) for (data,) in connection.execute("SELECT data FROM dsh_sched_entries")]
    check_whole(target)
    with open_store(target) as store:
        listed = [item for summary in summaries for item in summary["pending"] if item["arguments"]]
        assert [json.loads(store.item((), item["id"]).item.shown) for item in listed] == listed
        [answered] = [entry["id"] for entry in entries if entry["type"] == "answer"]
        with pytest.raises(AnswerConflictError):
            store.answer(("acme",), answered, b"late")
        assert sorted(name for _, name in store.purge(("acme",))) == ["finished", "half-answered"]


async def test_a_suspended_run_goes_on(target):
    async def pay(arguments, ctx):
        return f"paid {arguments['n']} now"

    async with open_runtime(store=target) as runtime:
        runtime.register(ToolDefinition("pay", "", {"type": "object"}, ToolOutputDefinition({"type": "string"}), pay))
        chat = runtime.agent("acme").agent("chat")
        [_, run] = await chat.runs()
        batch = await chat.resume(run.run_id, {run.pending[0].id: "allowed-once"})
    assert [result.value for result in batch.results] == ["paid 0", "paid 1 now"]


def test_workers_that_start_at_once_finish_what_a_killed_one_began(target):
    def start(python, code):
        prelude = "import sys; from dsh_sched.store import open_store; from dsh_sched._core.stores import migration\n"
        command = [*python, "-c", prelude + code, target]
        return cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))

    with contextlib.ExitStack() as cleanup:
        doomed = start(
            [sys.executable], "migration._fold = lambda entries: input('midway\\n'); open_store(sys.argv[1])"
        )
        cleanup.callback(doomed.kill)
        assert doomed.stdout.readline() == b"midway\n"
        others = [start(warm.python(), "print(flush=True); open_store(sys.argv[1]).close()") for _ in range(3)]
        assert [other.stdout.readline() for other in others] == [b"\n"] * 3
        doomed.kill()
        assert [other.wait() for other in others] == [0] * 3
    check_whole(target)


@pytest.mark.parametrize(
    "write",
    [
        "UPDATE dsh_sched_runs SET length = 0",
        "DELETE FROM dsh_sched_runs",
        "INSERT INTO dsh_sched_runs (key, scope_key, scope, name) VALUES ('a', 'b', 'c', 'd')",
    ],
)
def test_a_worker_of_format_1_that_has_the_store_open_is_told_to_upgrade(target, write):
    with connect(target) as old:
        old.execute("SELECT count(*) FROM dsh_sched_runs").fetchall()
        open_store(target).close()
        with pytest.raises(Exception, match=r"has upgraded it to format 2.*upgrade dsh-sched"):
            old.execute(write)
    check_whole(target)


def test_a_damaged_record_does_not_keep_the_others_from_migrating(target):
    with connect(target) as connection:
        connection.execute(
            "UPDATE dsh_sched_entries SET data = key"
            " WHERE key = (SELECT key FROM dsh_sched_runs WHERE length > 200) AND seq = 3"
        )
    with open_store(target) as store:
        assert [run.name for run in store.runs((), below=True)] == list(STATES)
        assert [one.name for one in store.inbox((), limit=1000)] == ["half-answered"]
