"""Every store passes the checks, and the checks catch stores that are wrong."""

import functools
import pickle
import subprocess
import sys

import pytest

from dsh_sched.store import (
    AnswerConflictError,
    MemoryStore,
    RunBusyError,
    RunFencedError,
    RunHold,
    RunStore,
    StoreError,
    check_store,
    open_store,
)


def test_the_memory_store_conforms():
    store = MemoryStore()
    check_store(lambda: store)


@pytest.mark.slow
def test_a_database_conforms_and_its_other_records_are_left_alone(store_target):
    with open_store(store_target) as store:
        store.hold("mine", "run", create=True).append([b"entry"], b"summary")
        check_store(functools.partial(open_store, store_target, lease=1.5), lease=1.5)
        assert store.scopes() == ["mine"]
        assert store.summaries("mine") == [("run", b"summary", True)]


class FoldsCase(MemoryStore):
    def hold(self, scope, name, *, create):
        return super().hold(scope, name.lower(), create=create)


class ListsByName(MemoryStore):
    def summaries(self, scope):
        return sorted(super().summaries(scope))


class LastAnswerWins(MemoryStore):
    def answer(self, path, item_id, answer, by=None):
        try:
            return super().answer(path, item_id, answer, by)
        except AnswerConflictError:
            return True


class AnswersForAnyone(MemoryStore):
    def answer(self, path, item_id, answer, by=None):
        return super().answer((), item_id, answer, by)


class PurgesEverything(MemoryStore):
    def purge(self, path, *, before=None):
        return super().purge(path[:1], before=before)


class LocksForItself(MemoryStore):
    def locker(self):
        return MemoryStore().locker()


class LastHolderWins(MemoryStore):
    def hold(self, scope, name, *, create):
        try:
            return super().hold(scope, name, create=create)
        except RunBusyError:
            self.close()
            return super().hold(scope, name, create=create)


def with_append(append):
    class Hold(RunHold):
        def __init__(self, inner):
            self.inner = inner
            self.entries = inner.entries

        def append(self, entries, summary=None):
            append(self.inner, entries, summary)

        def release(self):
            self.inner.release()

        def delete(self):
            self.inner.delete()

    class Store(RunStore):
        """It has only the methods that a store must have."""

        def __init__(self):
            self.inner = MemoryStore()

        def hold(self, scope, name, *, create):
            inner = self.inner.hold(scope, name, create=create)
            return inner and Hold(inner)

        def summaries(self, scope):
            return self.inner.summaries(scope)

        def scopes(self):
            return self.inner.scopes()

        def close(self):
            self.inner.close()

    return Store


def test_a_store_with_no_index_and_no_locks_conforms_and_names_what_it_lacks():
    store = with_append(lambda hold, entries, summary: hold.append(entries, summary))()
    check_store(lambda: store)
    uses = {
        "runs": lambda: store.runs(()),
        "inbox": lambda: store.inbox((), limit=1),
        "item": lambda: store.item((), "id"),
        "answer": lambda: store.answer((), "id", b""),
        "purge": lambda: store.purge(()),
        "locker": store.locker,
    }
    for method, use in uses.items():
        with pytest.raises(StoreError, match=f"add the method RunStore.{method} "):
            use()
    assert [answer[:3] for answer in store.hold("s", "run", create=True).answers({"id": b"yes"}, "me")] == [
        ("id", b"yes", "me")
    ]


def one_by_one(hold, entries, summary):
    for entry in entries:
        hold.append([entry])
    hold.append([], summary)


def silently_fenced(hold, entries, summary):
    try:
        hold.append(entries, summary)
    except RunFencedError:
        return


@pytest.mark.parametrize(
    ("kind", "promise"),
    [
        (FoldsCase, "any string is a name"),
        (ListsByName, "listed oldest first"),
        (LastAnswerWins, "agree on one winner"),
        (AnswersForAnyone, "in its scope"),
        (PurgesEverything, "here and below"),
        (LocksForItself, "never pass a limit"),
        (LastHolderWins, "a second holder is refused"),
        (with_append(one_by_one), "all or nothing"),
        (with_append(silently_fenced), "a hold that has ended changes nothing"),
        (with_append(lambda hold, entries, summary: hold.append(entries[:100], summary)), "whole and in order"),
        (with_append(lambda hold, entries, summary: hold.append(entries, summary or None)), "latest summaries"),
    ],
)
def test_a_faulty_store_is_told_which_promise_it_breaks(kind, promise):
    store = kind()
    with pytest.raises(AssertionError, match=promise):
        check_store(lambda: store)


def test_the_checks_need_no_pytest_and_no_assert_statement():
    code = (
        "import sys; from dsh_sched.store import *; print({'pytest', 'sqlite3', 'psycopg'} & set(sys.modules));"
        "check_store(MemoryStore)"
    )
    done = subprocess.run([sys.executable, "-O", "-c", code], capture_output=True, text=True)
    assert done.stdout == "set()\n"
    assert "the store breaks these promises" in done.stderr


@pytest.mark.parametrize("kind", [StoreError, RunBusyError, RunFencedError, AnswerConflictError])
def test_errors_pickle(kind):
    copy = pickle.loads(pickle.dumps(kind("why")))
    assert (type(copy), str(copy)) == (kind, "why")
