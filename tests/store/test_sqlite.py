import concurrent.futures
import contextlib
import json
import os
import pathlib
import random
import shutil
import sqlite3
import subprocess
import sys

import pytest

from dsh_sched._core.stores import sqlite
from dsh_sched._core.stores.holder_files import HolderFiles
from dsh_sched.store import IndexChange, Item, RunBusyError, StoreError, open_store

SAMPLE = pathlib.Path(__file__).with_name("version-1.db")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


def connect(path):
    return contextlib.closing(sqlite3.connect(path, isolation_level=None))


def test_the_first_format_opens_whole_and_goes_on(path):
    shutil.copy(SAMPLE, path)
    with open_store(path) as store:
        assert store.scopes() == ["a\0b", "clerk"]
        assert store.summaries("clerk") == [("chat-7/turn-3", b"suspended", False), ("empty", b"", False)]
        assert store.hold("a\0b", "\ud800é", create=False).entries == [b"odd"]
        store.hold("clerk", "chat-7/turn-3", create=False).append([b"more"])
    with open_store(path) as store:
        assert store.hold("clerk", "chat-7/turn-3", create=False).entries == [b"first", b"", bytes(range(256)), b"more"]


@pytest.mark.parametrize("before", ["missing", "empty", "copied"])
def test_only_the_owner_can_read_its_files(path, before):
    if before != "missing":
        path.write_bytes(SAMPLE.read_bytes() if before == "copied" else b"")
        path.chmod(0o666)
    umask = os.umask(0)
    try:
        with open_store(path) as store:
            store.hold("s", "run", create=True).append([b"secret"])
            assert [file.stat().st_mode & 0o777 for file in path.parent.iterdir()] == [0o600] * 4
    finally:
        os.umask(umask)


@pytest.mark.parametrize("kind", ["database", "text"])
def test_another_programs_file_is_refused_and_not_touched(path, kind):
    if kind == "text":
        path.write_text("my notes\n" * 100)
    else:
        with connect(path) as connection:
            connection.execute("CREATE TABLE orders (id)")
    before = (path.read_bytes(), path.stat().st_mode)
    with pytest.raises(StoreError, match="is not a dsh-sched store"):
        open_store(path)
    assert (path.read_bytes(), path.stat().st_mode) == before
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("damage", [lambda data: data[:6000], lambda data: data.replace(b"UNIQUE", b"\xd5NIQUE")])
def test_a_truncated_or_garbled_file_is_damaged(path, damage):
    path.write_bytes(damage(SAMPLE.read_bytes()))
    with pytest.raises(StoreError, match="is damaged"):
        open_store(path)


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("missing/runs.db", "No such file or directory"),
        (".", "is not a file"),
        (":memory:", "MemoryStore"),
        ("", "path of a file"),
        ("a\0b", "path of a file"),
        ("sqlite:///runs.db", "path of a file"),
        ("postgresql+psycopg://me:hunter2@127.0.0.1/db", "starts with postgresql://"),
        (pathlib.Path("postgresql://me:hunter2@127.0.0.1/db"), "starts with postgresql://"),
        ("host=127.0.0.1 password=hunter2", "starts with postgresql://"),
    ],
)
def test_a_target_that_is_no_store_is_refused_and_makes_no_file(target, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match=cause) as caught:
        open_store(target)
    assert "hunter2" not in str(caught.value)
    assert os.listdir() == []


@pytest.mark.parametrize("lease", [0, -1, float("nan"), float("inf"), True])
def test_a_senseless_lease_is_refused(path, lease):
    with pytest.raises(ValueError, match="lease must be"):
        open_store(path, lease=lease)


def test_one_file_under_two_names_is_one_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("elsewhere")
    os.symlink("../a [b]?.db", "elsewhere/link")
    with open_store("a [b]?.db") as store, open_store("elsewhere/link") as other:
        os.chdir("elsewhere")
        store.hold("s", "run", create=True).append([b"entry"])
        with pytest.raises(RunBusyError):
            other.hold("s", "run", create=True)


def test_a_dead_holder_is_not_listed_as_live_and_its_file_is_cleared_away(path):
    code = "import os, sys, dsh_sched.store as s; s.open_store(sys.argv[1]).hold('s', 'run', create=True); os._exit(0)"
    subprocess.run([sys.executable, "-c", code, path], check=True)
    assert len(list(path.parent.glob("*-holder-*"))) == 1
    with open_store(path) as store:
        assert store.summaries("s") == [("run", b"", False)]
        store.hold("s", "another", create=True)
    assert os.listdir(path.parent) == [path.name]


def test_nothing_is_written_to_a_file_that_is_gone(path):
    with open_store(path) as store:
        hold = store.hold("s", "run", create=True)
        moved = path.rename(path.with_name("moved"))
        with pytest.raises(StoreError, match="removed or replaced"):
            hold.append([b"lost"])
        moved.rename(path)
        hold.append([b"kept"])
        hold.release()
        assert store.hold("s", "run", create=False).entries == [b"kept"]


def test_a_locked_store_says_so_and_works_again(path, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_TIMEOUT", 0.05)
    with open_store(path) as store, connect(path) as blocker:
        hold = store.hold("s", "run", create=True)
        released = store.hold("s", "released", create=True)
        blocker.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="locked"):
            hold.append([b"lost"])
        released.release()
        with open_store(path) as other:
            assert other.summaries("s")[0] == ("run", b"", True)
        blocker.execute("ROLLBACK")
        hold.append([b"kept"])
        assert hold.entries == [b"kept"]
        assert store.hold("s", "released", create=False).entries == []


def test_appends_are_synced_and_those_that_wait_share_a_commit(path, monkeypatch):
    statements = []
    real_connect = sqlite3.connect

    def traced(*arguments, **options):
        connection = real_connect(*arguments, **options)
        connection.set_trace_callback(statements.append)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    with open_store(path) as store, concurrent.futures.ThreadPoolExecutor(20) as threads:
        holds = [store.hold("s", str(number), create=True) for number in range(20)]
        with contextlib.closing(real_connect(path, isolation_level=None)) as blocker:
            blocker.execute("BEGIN IMMEDIATE")
            statements.clear()
            appends = [threads.submit(hold.append, [b"entry"]) for hold in holds]
            assert not concurrent.futures.wait(appends, timeout=0.3).done
        for append in appends:
            append.result()
        assert 1 <= statements.count("COMMIT") <= 5
        assert [text for text in statements if "synchronous" in text] == ["PRAGMA synchronous = FULL"]


def test_a_purged_tenants_bytes_leave_every_file_while_others_have_the_store_open(path):
    sizes = random.Random(1)
    with open_store(path) as store, open_store(path) as other:
        for number in range(120):
            tenant = ("gone-tenant", "kept-tenant", "third")[number % 3]
            text = tenant.encode()
            hold = other.hold(json.dumps(["run", tenant]), f"{tenant}-{number}", create=True)
            entries = [text * sizes.choice([1, 10, 30, 900]) for _ in range(4)]
            hold.commit(entries, text, IndexChange("suspended", [Item(f"{tenant}-{number}", text * 20, 1.0)]))
            other.answer((), f"{tenant}-{number}", text, tenant)
            hold.delete() if tenant == "third" or number == 0 else hold.release()
        assert len(store.purge(("gone-tenant",))) == 39
        # Another process reads them, since closing the file here would drop this one's locks.
        stored = subprocess.run(["cat", *path.parent.iterdir()], capture_output=True, check=True).stdout
        assert (b"gone-tenant" in stored, b"kept-tenant" in stored) == (False, True)
        assert len(other.hold('["run", "kept-tenant"]', "kept-tenant-1", create=False).entries) == 4


def test_a_purge_says_so_if_a_reader_keeps_the_bytes_and_a_second_one_finishes(path, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_TIMEOUT", 0.05)
    with open_store(path) as store, connect(path) as reader:
        hold = store.hold('["run", "a"]', "run", create=True)
        hold.append([b"secret"])
        hold.release()
        reader.executescript("BEGIN; SELECT * FROM dsh_sched_entries")
        with pytest.raises(StoreError, match="purge again"):
            store.purge(("a",))
        reader.execute("COMMIT")
        assert store.purge(("a",)) == []
        assert path.with_name("runs.db-wal").stat().st_size == 0


def test_writers_wait_past_their_timeout_for_a_migration_or_a_compaction(path, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_TIMEOUT", 0.2)
    with open_store(path) as store, connect(path) as worker, concurrent.futures.ThreadPoolExecutor() as threads:
        hold = store.hold("s", "run", create=True)
        with HolderFiles(os.path.realpath(path)).long_work():
            worker.execute("BEGIN IMMEDIATE")
            append = threads.submit(hold.append, [b"patient"])
            assert not concurrent.futures.wait([append], timeout=0.6).done
            worker.execute("ROLLBACK")
            append.result()
