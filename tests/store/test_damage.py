"""Damage is noticed and named, in both databases."""

import contextlib
import pathlib
import re
import sqlite3

import pytest

from dsh_sched.store import StoreError, open_store


def edit(target, statement):
    if target.startswith("postgresql"):
        import psycopg

        connection = psycopg.connect(target, autocommit=True)
    else:
        connection = sqlite3.connect(target, isolation_level=None)
    with contextlib.closing(connection):
        connection.execute(statement)


@pytest.fixture
def target(store_target):
    with open_store(store_target) as store:
        store.hold("s", "run", create=True).append([b"a", b"b", b"c"], b"summary")
    return store_target


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("UPDATE dsh_sched_entries SET data = key WHERE seq = 1", "an entry, 1, that fails its checksum"),
        ("UPDATE dsh_sched_entries SET seq = 5 - seq", "lost entry 0"),
        ("DELETE FROM dsh_sched_entries WHERE seq = 1", "lost entry 1"),
        ("DELETE FROM dsh_sched_entries WHERE seq = 2", "has 2 entries, and should have 3"),
        ("DELETE FROM dsh_sched_entries", "has 0 entries, and should have 3"),
        ("DELETE FROM dsh_sched_records", "has 3 entries, and should have 0"),
        ("DROP TABLE dsh_sched_entries", "dsh_sched_entries"),
    ],
)
def test_a_damaged_record_is_refused_each_time(target, statement, cause):
    edit(target, statement)
    with open_store(target) as store, open_store(target) as other:
        for one in (store, store, other):
            with pytest.raises(StoreError, match=f"is damaged: .*{cause}"):
                one.hold("s", "run", create=True)


def test_a_damaged_record_can_be_given_up_as_the_guide_says(target):
    edit(target, "DELETE FROM dsh_sched_entries WHERE seq = 1")
    guide = (pathlib.Path(__file__).parents[2] / "docs" / "stores.md").read_text(encoding="utf-8")
    with open_store(target) as store:
        with pytest.raises(StoreError) as caught:
            store.hold("s", "run", create=False)
        number = re.search(r"\(id (\d+)\)", str(caught.value))[1]
        for statement in re.findall("^DELETE .*", guide, re.MULTILINE):
            edit(target, statement.replace("id = 7", f"id = {number}"))
        assert store.hold("s", "run", create=True).entries == []


def test_a_damaged_summary_is_not_listed_as_true(target):
    edit(target, "UPDATE dsh_sched_records SET summary = key")
    with open_store(target) as store, pytest.raises(StoreError, match="the summary of 'run' fails its checksum"):
        store.summaries("s")


def test_a_newer_format_is_refused(target):
    edit(target, "UPDATE dsh_sched_format SET version = 3" if "://" in target else "PRAGMA user_version = 3")
    with pytest.raises(StoreError, match="has format 3, which is newer than 2; upgrade"):
        open_store(target)


def test_a_closed_store_says_so(target):
    store = open_store(target)
    store.close()
    for use in (store.scopes, lambda: store.summaries("s"), lambda: store.hold("s", "run", create=True)):
        with pytest.raises(StoreError, match="is closed"):
            use()
