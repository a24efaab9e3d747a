"""The socket to one child. The host never blocks on it, so it always goes on reading."""

import socket
from collections.abc import Callable

import trio

_HIGH_WATER_BYTES = 8 * 2**20


class Connection:
    """``on_pressure`` is told whether the child has left too much unread."""

    def __init__(self, sock: socket.socket, nursery: trio.Nursery, on_pressure: Callable[[bool], None]) -> None:
        self._socket = sock
        self._nursery = nursery
        self._on_pressure = on_pressure
        self._outbox = bytearray()
        self._writer: trio.CancelScope | None = None
        self._closed = False
        self.left_unread = False  # Whether the child died before it had read all that was sent.

    async def receive(self) -> bytes:
        """The next bytes, or none at the end."""
        await trio.lowlevel.wait_readable(self._socket)
        try:
            return self._socket.recv(65536)
        except ConnectionError:
            self.left_unread = True
            return b""

    def send(self, data: bytes, *, more_coming: bool = False) -> None:
        """Queue bytes. With ``more_coming`` they wait a step, to go out together with the rest."""
        if self._closed:
            return
        self._outbox += data
        if not more_coming:
            self._write()
        self._on_pressure(len(self._outbox) > _HIGH_WATER_BYTES)
        if self._outbox and self._writer is None:
            self._writer = trio.CancelScope()
            self._nursery.start_soon(self._write_all, self._writer)

    def close(self) -> None:
        """Stop writing. The socket belongs to the child's handle."""
        self._closed = True
        self._outbox.clear()
        if self._writer is not None:
            self._writer.cancel()

    async def _write_all(self, scope: trio.CancelScope) -> None:
        with scope:
            while self._write():
                self._on_pressure(len(self._outbox) > _HIGH_WATER_BYTES)
                try:
                    await trio.lowlevel.wait_writable(self._socket)
                except trio.ClosedResourceError:
                    break
            self._on_pressure(False)
        self._writer = None

    def _write(self) -> bool:
        """Returns whether bytes are left."""
        try:
            if self._outbox:
                del self._outbox[: self._socket.send(self._outbox)]
        except BlockingIOError:
            pass
        except OSError:
            self._closed = self.left_unread = True
            self._outbox.clear()
        return bool(self._outbox)
