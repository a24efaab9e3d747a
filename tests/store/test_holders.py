"""Holders in real processes, and what holding costs, in both databases."""

import concurrent.futures
import contextlib
import signal
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest

import warm
from dsh_sched.store import RunBusyError, open_store

PRELUDE = """
import os, sys
from dsh_sched.store import *
target = sys.argv[1]
def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")
"""


@pytest.fixture
def start(store_target):
    with contextlib.ExitStack() as cleanup:

        def start(code, python=(sys.executable,)):
            command = [*python, "-c", PRELUDE + textwrap.dedent(code), store_target]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        yield start


def heard(process):
    return process.stdout.readline().strip()


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def renewing_threads():
    return [thread for thread in threading.enumerate() if thread.name == "dsh-sched leases"]


def test_processes_that_start_at_once_make_one_store_and_take_turns(start, store_target):
    code = """
        if target.startswith("postgresql"):
            import psycopg
        say("ready")
        input()
        with open_store(target) as store:
            turns = 0
            while turns < 10:
                try:
                    hold = store.hold("s", "run", create=True)
                except RunBusyError:
                    continue
                hold.append([b"%d" % len(hold.entries)])
                hold.append([b"%d" % len(hold.entries)])
                hold.release()
                turns += 1
    """
    processes = [start(code, warm.python()) for _ in range(4)]
    assert [heard(process) for process in processes] == ["ready"] * 4
    for process in processes:
        process.stdin.write("\n")
    assert [process.wait() for process in processes] == [0] * 4
    with open_store(store_target) as store:
        assert store.hold("s", "run", create=False).entries == [b"%d" % n for n in range(80)]


def test_a_killed_holders_run_is_free_at_once_with_all_that_it_was_told_is_stored(start, store_target):
    process = start("""
        hold = open_store(target, lease=3600).hold("s", "run", create=True)
        while True:
            hold.append([b"a", b"b", b"c"], b"%d" % (len(hold.entries) + 3))
            say(len(hold.entries))
    """)
    told = [heard(process) for _ in range(20)]
    with open_store(store_target) as store:
        with pytest.raises(RunBusyError):
            store.hold("s", "run", create=False)
        process.kill()
        told += process.stdout.read().split()
        process.wait()
        entries = store.hold("s", "run", create=False).entries
        assert len(entries) - int(told[-1]) in (0, 3)
        assert entries == [b"a", b"b", b"c"] * (len(entries) // 3)
        assert store.summaries("s") == [("run", b"%d" % len(entries), True)]


def test_a_paused_holder_that_nobody_replaced_goes_on(start, store_target):
    process = start("""
        hold = open_store(target, lease=1).hold("s", "run", create=True)
        say("held")
        input()
        hold.append([b"late"])
        say("stored")
        input()
    """)
    with open_store(store_target) as store:
        assert heard(process) == "held"
        process.send_signal(signal.SIGSTOP)
        eventually(lambda: store.summaries("s") == [("run", b"", False)])
        process.send_signal(signal.SIGCONT)
        process.stdin.write("\n")
        assert heard(process) == "stored"
        eventually(lambda: store.summaries("s") == [("run", b"", True)])


@pytest.mark.parametrize("store_target", ["postgres"], indirect=True)
def test_a_holder_that_is_paused_amid_appends_blocks_nobody_and_is_fenced(start, store_target):
    process = start("""
        hold = open_store(target, lease=0.5).hold("s", "run", create=True)
        say("held")
        try:
            while True:
                hold.append([b"theirs"])
        except RunFencedError:
            say(len(hold.entries))
    """)
    with open_store(store_target) as store:
        assert heard(process) == "held"
        process.send_signal(signal.SIGSTOP)
        eventually(lambda: store.summaries("s") == [("run", b"", False)])
        hold = store.hold("s", "run", create=False)
        process.send_signal(signal.SIGCONT)
        theirs = int(heard(process))
        hold.append([b"ours"])
        hold.release()
        assert store.hold("s", "run", create=False).entries == [b"theirs"] * theirs + [b"ours"]


def test_a_forked_child_is_another_holder_and_leaves_its_parent_alone(start, store_target):
    process = start("""
        store = open_store(target, lease=3600)
        hold = store.hold("s", "run", create=True)
        hold.append([b"before"])
        if os.fork() == 0:
            for attempt in (lambda: hold.append([b"child"]), hold.delete, lambda: store.hold("s", "run", create=False)):
                try:
                    attempt()
                except RunBusyError as error:
                    say(type(error).__name__)
            hold.release()
            store.hold("s", "child's", create=True).append([b"own"])
            store.close()
            sys.exit()
        os.wait()
        say("alone")
        input()
        hold.append([b"after"])
    """)
    assert [heard(process) for _ in range(4)] == ["RunFencedError", "RunFencedError", "RunBusyError", "alone"]
    with open_store(store_target) as store:
        assert store.summaries("s") == [("run", b"", True), ("child's", b"", False)]
        process.stdin.write("\n")
        assert process.wait() == 0
        assert store.hold("s", "run", create=False).entries == [b"before", b"after"]
        assert store.hold("s", "child's", create=False).entries == [b"own"]


def test_a_forked_child_does_not_keep_its_dead_parents_run(start, store_target):
    process = start("""
        open_store(target, lease=3600).hold("s", "run", create=True)
        if os.fork() == 0:
            say("forked")
            say(input())
        else:
            os.wait()
    """)
    assert heard(process) == "forked"
    process.kill()
    process.wait()
    with open_store(store_target) as store:
        assert store.hold("s", "run", create=False).entries == []
    process.stdin.write("still alive\n")
    assert heard(process) == "still alive"


def test_what_a_forked_child_stores_outlasts_its_parents_closing(start, store_target):
    process = start("""
        store = open_store(target)
        store.hold("s", "parent's", create=True)
        (from_child, to_parent), (from_parent, to_child) = os.pipe(), os.pipe()
        if os.fork() == 0:
            hold = store.hold("s", "run", create=True)
            os.write(to_parent, b".")
            os.read(from_parent, 1)
            hold.append([b"kept"])
            os._exit(0)
        os.read(from_child, 1)
        store.close()
        os.write(to_child, b".")
        os.wait()
    """)
    assert process.wait() == 0
    with open_store(store_target) as store:
        assert store.hold("s", "run", create=False).entries == [b"kept"]


def test_many_holds_share_one_connection_and_thread_and_released_ones_keep_nothing(store_target):
    eventually(lambda: not renewing_threads())
    with open_store(store_target) as store:
        store.hold("s", "first", create=True).release()
        descriptors = psutil.Process().num_fds()
        holds = [store.hold("s", str(number), create=True) for number in range(300)]
        assert psutil.Process().num_fds() <= descriptors
        eventually(lambda: len(renewing_threads()) == 1)
        for hold in holds:
            hold.release()
        eventually(lambda: not renewing_threads())
    assert psutil.Process().num_fds() < descriptors


def test_closing_amid_appends_keeps_exactly_those_that_returned(store_target):
    store = open_store(store_target)
    holds = [store.hold("s", str(number), create=True) for number in range(6)]

    def write(hold):
        with contextlib.suppress(RunBusyError):
            while True:
                hold.append([b"entry"])

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        writers = threads.map(write, holds)
        try:
            eventually(lambda: all(len(hold.entries) > 5 for hold in holds))
        finally:
            store.close()
        list(writers)
    with open_store(store_target) as again:
        assert [again.hold("s", str(n), create=False).entries for n in range(6)] == [hold.entries for hold in holds]
