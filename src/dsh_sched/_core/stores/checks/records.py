"""The checks of records and their holders, which every store must pass."""

import concurrent.futures
import contextlib
import functools
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from ..interface import RunBusyError, RunFencedError, RunHold, RunStore, RunSummary
from .trial import Trial, answer_from, expect, found, race, raises


def _a_record_is_made_only_on_request(trial: Trial) -> None:
    expect(trial.store.hold(trial.scope, "run", create=False), None)
    expect(trial.store.summaries(trial.scope), [])
    expect(trial.scope in trial.store.scopes(), False)
    trial.hold().release()
    expect(trial.read(), [])
    expect(trial.other.summaries(trial.scope), [RunSummary("run", b"", False)])


def _entries_come_back_whole_and_in_order(trial: Trial) -> None:
    entries = [b"", bytes(range(256)), b"same", b"same", os.urandom(2**20), *(b"%d" % n for n in range(300))]
    for start, end in [(0, 1), (1, 1), (1, 5), (5, len(entries))]:
        hold = trial.hold()
        hold.append(entries[start:end])
        expect(hold.entries, entries[:end])
        hold.release()
    expect(trial.read(), entries)


def _any_string_is_a_name(trial: Trial) -> None:
    names = ["", "a", "A", "a ", "a\0", "a\0b", "\ud800", "\udc00", "\ud83d\ude00", "\U0001f600", "\xe9", "e\u0301"]
    names += ["%", "'; --", "../a", "1", "01", os.urandom(10_000).hex()]
    places = [(trial.scope, name) for name in names] + [(trial.scope + name, "") for name in names[1:]]
    for number, (scope, name) in enumerate(places):
        hold = found(trial.store.hold(scope, name, create=True))
        hold.append([b"%d" % number])
        hold.release()
    for number, (scope, name) in enumerate(places):
        expect(found(trial.other.hold(scope, name, create=False)).entries, [b"%d" % number])
    expect([record.name for record in trial.other.summaries(trial.scope)], names)
    ours = [scope for scope in trial.other.scopes() if scope.startswith(trial.scope)]
    expect(ours, sorted(trial.scope + name for name in names))


def _the_latest_summaries_are_listed_oldest_first(trial: Trial) -> None:
    first, second, third = trial.hold("c"), trial.hold("a"), trial.hold("b")
    third.append([b"x"], b"old")
    third.append([], b"")
    second.append([b"x"], b"\0kept")
    second.append([b"y"])
    second.release()
    first.append([b"x"], b"old")
    first.append([], b"new")
    expect(trial.other.summaries(trial.scope), [("c", b"new", True), ("a", b"\0kept", False), ("b", b"", True)])


def _an_append_is_all_or_nothing(trial: Trial) -> None:
    hold = trial.hold()
    with raises(Exception):
        hold.append([b"half", object()], b"half")  # type: ignore[list-item]
    hold.append([b"whole"])
    hold.release()
    expect(trial.read(), [b"whole"])
    expect(trial.other.summaries(trial.scope), [("run", b"", False)])


def _a_second_holder_is_refused(trial: Trial) -> None:
    hold = trial.hold()
    for store in (trial.store, trial.other):
        for create in (True, False):
            with raises(RunBusyError):
                store.hold(trial.scope, "run", create=create)
    hold.append([b"still mine"])


def _a_hold_that_has_ended_changes_nothing(trial: Trial) -> None:
    old = trial.hold()
    old.release()
    with raises(RunFencedError):
        old.append([b"late"])
    new = trial.hold()
    with raises(RunFencedError):
        old.append([b"late"], b"late")
    with raises(RunFencedError):
        old.delete()
    old.release()
    expect(trial.other.summaries(trial.scope), [("run", b"", True)])
    new.append([b"new"])
    new.release()
    expect(trial.read(), [b"new"])


def _a_deleted_record_is_gone(trial: Trial) -> None:
    old = trial.hold()
    old.append([b"old"], b"old")
    old.delete()
    expect(trial.other.hold(trial.scope, "run", create=False), None)
    expect(trial.scope in trial.other.scopes(), False)
    expect(trial.hold().entries, [])
    with raises(RunFencedError):
        old.append([b"late"])
    old.release()
    expect(trial.other.summaries(trial.scope), [("run", b"", True)])


def _closing_ends_its_holds_and_keeps_its_records(trial: Trial) -> None:
    hold = trial.hold()
    hold.append([b"kept"])
    trial.store.close()
    with raises(RunFencedError):
        hold.append([b"late"])
    hold.release()
    expect(trial.read(), [b"kept"])


def _one_of_many_racing_threads_wins(trial: Trial) -> None:
    def take(store: RunStore) -> RunHold | None:
        with contextlib.suppress(RunBusyError):
            return trial.hold(store=store)
        return None

    for _ in range(3):
        holds = race([functools.partial(take, store) for store in [trial.store, trial.other] * 3])
        winners = [hold for hold in holds if hold is not None]
        expect(len(winners), 1)
        winners[0].release()


def _appends_from_many_threads_are_all_kept(trial: Trial) -> None:
    holds = [trial.hold(str(number)) for number in range(4)]

    def write(writer: int) -> None:
        for number in range(10):
            holds[writer % 4].append([b"%d.%d" % (writer, number)] * 2)

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(write, range(8)))
    for number, hold in enumerate(holds):
        hold.release()
        stored = trial.read(str(number))
        expect(stored, hold.entries)
        expect(stored[::2], stored[1::2])
        expect(sorted(stored[::2]), [b"%d.%d" % (writer, n) for writer in (number, number + 4) for n in range(10)])


def _hold_and_obey(connect: Callable[[], RunStore], scope: str, pipe: Connection) -> None:
    with connect() as store:
        hold = found(store.hold(scope, "run", create=True))
        hold.append([b"theirs"], b"theirs")
        pipe.send("held")
        action = pipe.recv()
        try:
            if action == "append":
                hold.append([b"late"], b"late")
            elif action == "delete":
                hold.delete()
            answer = "done"
        except RunFencedError:
            answer = "fenced"
        hold.release()
    pipe.send(answer)


def _an_idle_holder_keeps_its_run_and_a_killed_one_does_not(trial: Trial) -> None:
    pid, _ = trial.start(_hold_and_obey)
    time.sleep(1.5 * trial.lease)
    expect(trial.store.summaries(trial.scope), [("run", b"theirs", True)])
    with raises(RunBusyError):
        trial.hold()
    os.kill(pid, signal.SIGKILL)
    expect(trial.hold_within_lease().entries, [b"theirs"])


def _check_paused_holder(trial: Trial, action: str) -> None:
    pid, pipe = trial.start(_hold_and_obey)
    os.kill(pid, signal.SIGSTOP)
    hold = trial.hold_within_lease()
    os.kill(pid, signal.SIGCONT)
    pipe.send(action)
    expect(answer_from(pipe), "fenced")
    expect(trial.other.summaries(trial.scope), [("run", b"theirs", True)])
    hold.append([b"ours"])
    hold.release()
    expect(trial.read(), [b"theirs", b"ours"])


def _a_paused_holder_loses_its_run_and_cannot_append(trial: Trial) -> None:
    _check_paused_holder(trial, "append")


def _a_paused_holder_loses_its_run_and_cannot_delete(trial: Trial) -> None:
    _check_paused_holder(trial, "delete")


CHECKS = [
    _a_record_is_made_only_on_request,
    _entries_come_back_whole_and_in_order,
    _any_string_is_a_name,
    _the_latest_summaries_are_listed_oldest_first,
    _an_append_is_all_or_nothing,
    _a_second_holder_is_refused,
    _a_hold_that_has_ended_changes_nothing,
    _a_deleted_record_is_gone,
    _closing_ends_its_holds_and_keeps_its_records,
    _one_of_many_racing_threads_wins,
    _appends_from_many_threads_are_all_kept,
]
PROCESS_CHECKS = [
    _an_idle_holder_keeps_its_run_and_a_killed_one_does_not,
    _a_paused_holder_loses_its_run_and_cannot_append,
    _a_paused_holder_loses_its_run_and_cannot_delete,
]
