"""The poll for a program's next call takes one whole call, and nothing else."""

import socket

import pytest

from dsh_sandbox.wire import LENGTH
from dsh_sched._core.ptc.polling import Poller


def frame(text):
    return LENGTH.pack(len(text)) + text


CALL = frame(b'["call",1,"t",{}]')
NOTES = frame(b'["notes",[]]')


@pytest.fixture
def sockets():
    host, child = socket.socketpair()
    host.setblocking(False)
    with host, child:
        yield host, child


@pytest.mark.parametrize("data", [CALL, NOTES + CALL])
def test_a_whole_call_is_taken(sockets, data):
    host, child = sockets
    child.send(data)
    assert Poller(host).catch_call() == data
    with pytest.raises(BlockingIOError):
        host.recv(1)


@pytest.mark.parametrize(
    "data", [CALL[:-1], CALL + CALL, CALL[:2], frame(b'["print","x"]'), b"", NOTES, NOTES + CALL[:-1], CALL + NOTES]
)
def test_anything_else_is_left_for_the_reader(sockets, data):
    host, child = sockets
    child.send(data)
    child.shutdown(socket.SHUT_WR)
    assert (Poller(host).catch_call(), host.recv(100)) == (None, data)


def test_after_a_poll_in_vain_the_next_is_skipped(sockets):
    host, child = sockets
    poller = Poller(host)
    assert poller.catch_call() is None
    child.send(CALL)
    assert [poller.catch_call(), poller.catch_call()] == [None, CALL]
