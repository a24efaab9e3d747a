"""The checks of a store's index: listing, the inbox, answers and purging."""

import contextlib
import functools
import itertools
import json
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from ..index import IndexChange, Item, StoredState
from ..interface import AnswerConflictError, RunBusyError, RunFencedError, RunHold, RunStore
from .trial import Trial, expect, found, race, raises


def _leave_run(trial: Trial, name: str, *below: str, state: StoredState = "suspended", items: Any = ()) -> None:
    hold = trial.hold_run(name, *below)
    hold.commit([b"entry"], b"summary", IndexChange(state, items))
    hold.release()


def _item(item_id: str, asked_at: float = 1.0, **facts: Any) -> Item:
    return Item(item_id, b"shown", asked_at, **facts)


def _inbox(trial: Trial, *below: str) -> list[str]:
    return [one.item.id for one in trial.other.inbox((*trial.path, *below), limit=100)]


def _names(trial: Trial, *under: str, below: bool = True, **filters: Any) -> list[str]:
    return [run.name for run in trial.other.runs((*trial.path, *under), below=below, **filters)]


def _answers(hold: RunHold, own: dict[str, bytes | None] | None = None) -> dict[str, bytes | None]:
    return {answer.id: answer.answer for answer in hold.answers(own, "holder")}


def _moment() -> float:
    """A time that is after all that has been done, and before all that will be."""
    time.sleep(0.02)
    now = time.time()
    time.sleep(0.02)
    return now


def _runs_are_listed_here_or_below_and_never_beside(trial: Trial) -> None:
    paths = [(), ("a",), ("a", "b"), ("ab",), ('a", "b',), ("a/b",), ("A",), ("",), ("a", "\0\ud800" * 3000), ("%",)]
    for number, path in enumerate(paths):
        _leave_run(trial, str(number), *path, items=[_item(str(number), number)])
    trial.hold_run("session", kind="session").append([b"step"])
    expect([run.path[1:] for run in trial.other.runs(trial.path, below=True)], paths)
    expect(_names(trial, below=False), ["0"])
    expect(_names(trial, "a", below=False), ["1"])
    expect(_names(trial, "a"), ["1", "2", "8"])
    expect(_inbox(trial, "a"), ["1", "2", "8"])
    expect(_inbox(trial, "%"), ["9"])
    expect(_names(trial, limit=2), ["0", "1"])
    expect([_names(trial, "a", name=name) for name in "012"], [[], ["1"], []])


def _runs_are_listed_by_state_and_by_their_last_append(trial: Trial) -> None:
    start = _moment()
    states: list[StoredState] = ["suspended", "interrupted", "finished", "aborted"]
    for state in states:
        _leave_run(trial, state, state=state)
    middle = _moment()
    trial.hold_run("running").commit([], None, IndexChange("interrupted"))
    trial.hold_run("finished").append([b"later"])
    for name in [*states, "running"]:
        expect(_names(trial, state=name, limit=1), [name])
    expect(_names(trial, before=middle), ["suspended", "interrupted", "aborted"])
    [run] = trial.other.runs(trial.path, state="finished")
    expect((run.state, run.summary, start < run.created < middle < run.updated), ("finished", b"summary", True))


def _the_inbox_is_paged_oldest_first(trial: Trial) -> None:
    _leave_run(trial, "one", items=[_item(f"a{n}", n // 2) for n in range(7)])
    _leave_run(trial, "two", "below", items=[_item(f"b{n}", n / 3) for n in range(7)])
    whole = trial.other.inbox(trial.path, limit=100)
    expect([one.item.asked_at for one in whole], sorted([n // 2 for n in range(7)] + [n / 3 for n in range(7)]))
    expect(whole[2], trial.other.item(trial.path, whole[2].item.id))
    expect(trial.other.item(trial.path, "b3"), ((*trial.path, "below"), "two", _item("b3")))
    for start in range(len(whole)):
        last = whole[start].item
        expect(trial.other.inbox(trial.path, limit=3, after=(last.asked_at, last.id)), whole[start + 1 : start + 4])


def _items_are_listed_as_they_say(trial: Trial) -> None:
    hold = trial.hold_run()
    items = [_item("always", 1), _item("unheld", 2, listed="unheld"), _item("never", 3, listed="never")]
    hold.commit([], None, IndexChange("suspended", [*items, _item("brief"), _item("old", expires_at=2.0)], ["brief"]))
    expect((_inbox(trial), trial.other.runs(trial.path)[0].items), (["always"], items[:1]))
    hold.release()
    expect((_inbox(trial), trial.other.runs(trial.path)[0].items), (["always", "unheld"], items[:2]))
    hold = trial.hold_run()
    hold.commit([], None, IndexChange("suspended", [_item("never", 3), _item("brief", 4)], ["always", "unknown"]))
    expect(_inbox(trial), ["never", "brief"])
    hold.commit([], None, IndexChange("aborted"))
    expect((_inbox(trial), trial.other.item(trial.path, "never").item.shown), ([], b""))


def _a_commit_that_fails_leaves_the_index_alone(trial: Trial) -> None:
    hold = trial.hold_run()
    hold.commit([], None, IndexChange("suspended", [_item("kept")]))
    change = IndexChange("interrupted", [_item("new")], ["kept"])
    with raises(Exception):
        hold.commit([object()], None, change)  # type: ignore[list-item]
    hold.release()
    with raises(RunFencedError):
        hold.commit([b"late"], None, change)
    expect((_inbox(trial), _names(trial, state="suspended")), (["kept"], ["run"]))


def _an_item_takes_one_answer_in_time_and_in_its_scope(trial: Trial) -> None:
    hold = trial.hold_run("run", "a")
    items = [_item("open", expires_at=time.time() + 3600), _item("settled"), _item("expired", expires_at=2.0)]
    hold.commit([], None, IndexChange("suspended", items, ["settled"]))
    for path, item_id in [((*trial.path, "b"), "open"), ((*trial.path, "a", "a"), "open"), (trial.path, "other")]:
        with raises(LookupError):
            trial.other.answer(path, item_id, b"yes")
        with raises(LookupError):
            trial.other.item(path, item_id)
    start = _moment()
    expect([trial.other.answer(trial.path, "open", b"", by) for by in ("\0\ud800", "second")], [True, False])
    for item_id in ("open", "settled", "expired"):
        with raises(AnswerConflictError):
            trial.other.answer(trial.path, item_id, b"no")
    [answer] = hold.answers()
    expect((answer[:3], start < answer.at < _moment(), _inbox(trial)), (("open", b"", "\0\ud800"), True, []))
    hold.commit([], None, IndexChange("interrupted", settled=["open"]))
    expect((hold.answers(), trial.other.answer(trial.path, "open", b"")), ([], False))


def _an_early_answer_outlasts_the_replacing_of_its_item(trial: Trial) -> None:
    hold = trial.hold_run()
    hold.commit([], None, IndexChange("interrupted", [_item("key", listed="never")]))
    trial.other.answer(trial.path, "key", b"early")
    hold.commit([], None, IndexChange("suspended", [_item("key", expires_at=time.time() + 3600)]))
    hold.release()
    expect((_inbox(trial), _names(trial, state="ready")), ([], ["run"]))
    expect(_answers(trial.hold_run(), {"key": None}), {"key": b"early"})


def _a_run_is_ready_until_its_answers_and_expiries_are_settled(trial: Trial) -> None:
    _leave_run(trial, "answered", items=[_item("a"), _item("b"), _item("c")])
    _leave_run(trial, "expired", "below", items=[_item("d", expires_at=2.0)])
    _leave_run(trial, "waiting", items=[_item("e", expires_at=time.time() + 3600)])
    for item_id in "ab":
        trial.other.answer(trial.path, item_id, b"yes")
    expect([run.state for run in trial.other.runs(trial.path, below=True)], ["ready", "ready", "suspended"])
    expect(sorted(_names(trial, state="ready", limit=2)), ["answered", "expired"])
    expect((_names(trial, below=False, state="ready"), _names(trial, state="suspended")), (["answered"], ["waiting"]))
    expect([_names(trial, state="ready", name=name) for name in ("answered", "waiting")], [["answered"], []])
    hold = trial.hold_run("answered")
    expect((_answers(hold), _names(trial, state="ready")), ({"a": b"yes", "b": b"yes"}, ["expired"]))
    hold.commit([], None, IndexChange("suspended", settled=["a", "b"]))
    hold.release()
    expect(_names(trial, state="ready"), ["expired"])


def _a_holders_own_answer_stands_only_if_it_is_the_first(trial: Trial) -> None:
    hold = trial.hold_run()
    hold.commit([], None, IndexChange("suspended", [_item("theirs"), _item("own"), _item("expired")]))
    trial.other.answer(trial.path, "theirs", b"no")
    own = {"theirs": b"yes", "own": b"yes", "expired": None, "unlisted": b"yes"}
    expect(_answers(hold, own), {**own, "theirs": b"no"})
    expect(_answers(hold), {"theirs": b"no", "own": b"yes", "expired": None})
    for item_id in ("own", "expired"):
        with raises(AnswerConflictError):
            trial.other.answer(trial.path, item_id, b"no")


def _racing_answers_and_expiries_agree_on_one_winner(trial: Trial) -> None:
    ids = [str(number) for number in range(20)]
    hold = trial.hold_run()
    hold.commit([], None, IndexChange("suspended", [_item(item_id) for item_id in ids]))

    def wins(item_id: str, answer: bytes | None, store: RunStore) -> bool:
        if answer is None:
            return _answers(hold, {item_id: None})[item_id] is None
        with contextlib.suppress(AnswerConflictError):
            return store.answer(trial.path, item_id, answer)
        return False

    rivals = {b"yes": trial.store, b"no": trial.other, None: trial.store}
    for item_id in ids:
        outcomes = race([functools.partial(wins, item_id, *rival) for rival in rivals.items()])
        expect(list(itertools.compress(rivals, outcomes)), [_answers(hold)[item_id]])


def _a_purge_erases_every_kind_here_and_below(trial: Trial) -> None:
    _leave_run(trial, "run", "a", items=[_item("gone")])
    _leave_run(trial, "beside", "ab", items=[_item("kept")])
    session = trial.hold_run("in use", "a", "b", kind="session")
    session.append([b"step"])
    with raises(RunBusyError, naming="in use"):
        trial.other.purge((*trial.path, "a"))
    expect(_inbox(trial, "a"), ["gone"])
    session.release()
    expect(sorted(name for _, name in trial.other.purge((*trial.path, "a"))), ["in use", "run"])
    expect([scope for scope in trial.other.scopes() if trial.scope in scope], [json.dumps(["run", *trial.path, "ab"])])
    expect((_inbox(trial), trial.hold_run("run", "a").entries), (["kept"], []))
    with raises(LookupError):
        trial.other.answer(trial.path, "gone", b"yes")


def _a_purge_by_time_keeps_what_is_in_use(trial: Trial) -> None:
    for agent in ("idle", "answered", "held", "appended"):
        _leave_run(trial, f"{agent} run", agent, items=[_item(agent)])
        trial.hold_run(f"{agent} note", agent, kind="note").release()
    before = _moment()
    trial.other.answer(trial.path, "answered", b"yes")
    trial.hold_run("held run", "held")
    _leave_run(trial, "appended run", "appended", state="finished")
    _leave_run(trial, "new run", "idle")
    erased = sorted(name for _, name in trial.other.purge(trial.path, before=before))
    expect(erased, ["appended note", "idle note", "idle run"])


def _a_deleted_record_takes_its_items_along(trial: Trial) -> None:
    _leave_run(trial, "run", items=[_item("answered"), _item("open")])
    trial.other.answer(trial.path, "answered", b"yes")
    trial.hold_run().delete()
    expect((trial.hold_run().answers(), _inbox(trial)), ([], []))


def _start_a_call(connect: Callable[[], RunStore], scope: str, pipe: Connection) -> None:
    hold = found(connect().hold(json.dumps(["run", scope]), "run", create=True))
    hold.commit([], None, IndexChange("suspended", [_item("in doubt", listed="unheld")]))
    pipe.send("held")
    pipe.recv()


def _a_killed_holders_calls_come_into_the_inbox(trial: Trial) -> None:
    pid, _ = trial.start(_start_a_call)
    expect((_inbox(trial), _names(trial, state="running")), ([], ["run"]))
    os.kill(pid, signal.SIGKILL)
    deadline = time.monotonic() + 2 * trial.lease + 2
    while not _inbox(trial) and time.monotonic() < deadline:
        time.sleep(trial.lease / 10)
    expect((_inbox(trial), _names(trial, state="suspended")), (["in doubt"], ["run"]))


CHECKS = [
    _runs_are_listed_here_or_below_and_never_beside,
    _runs_are_listed_by_state_and_by_their_last_append,
    _the_inbox_is_paged_oldest_first,
    _items_are_listed_as_they_say,
    _a_commit_that_fails_leaves_the_index_alone,
    _an_item_takes_one_answer_in_time_and_in_its_scope,
    _an_early_answer_outlasts_the_replacing_of_its_item,
    _a_run_is_ready_until_its_answers_and_expiries_are_settled,
    _a_holders_own_answer_stands_only_if_it_is_the_first,
    _racing_answers_and_expiries_agree_on_one_winner,
    _a_purge_erases_every_kind_here_and_below,
    _a_purge_by_time_keeps_what_is_in_use,
    _a_deleted_record_takes_its_items_along,
]
PROCESS_CHECKS = [_a_killed_holders_calls_come_into_the_inbox]
