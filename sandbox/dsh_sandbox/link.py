"""The child's end of its socket: frames out, replies in, and the limits that the host would enforce."""

import asyncio
import collections
import gc
import os
import select
from collections.abc import Callable
from typing import Any

from .wire import LENGTH, Settings, encoded, host_message, utf8

_PRINT_CHUNK_CHARS = 8192
_FLUSH_BYTES = 1024  # Of many calls, the host starts on the first while the rest are still being made.


class LimitExceeded(Exception):
    """Its arguments are a code and a message."""


class Link:
    """Writes block, which cannot deadlock because the host always reads."""

    def __init__(self, descriptor: int, settings: Settings) -> None:
        self._descriptor = descriptor
        self._settings = settings
        self._outbox = bytearray()
        self._inbox = bytearray()
        self.is_writing = False
        self._print_budget = settings["max_output_bytes"]
        self._calls_made = 0
        self._last_id = 0
        # Calls wait here while the host has as many, or as many bytes, as it takes at once.
        self._held: collections.OrderedDict[asyncio.Future[Any], bytes] = collections.OrderedDict()
        self._pending: dict[int, tuple[asyncio.Future[Any], int]] = {}
        self._ids: dict[asyncio.Future[Any], int] = {}
        self._pending_bytes = 0

    @property
    def unsent(self) -> int:
        return len(self._held)

    def send(self, *frame: object) -> None:
        self.send_payload(encoded(frame))

    def send_payload(self, payload: bytes) -> None:
        self._outbox += LENGTH.pack(len(payload)) + payload
        self.flush()

    def flush(self) -> None:
        self.is_writing = True
        while self._outbox:
            del self._outbox[: os.write(self._descriptor, self._outbox)]
        self.is_writing = False

    def print(self, text: str) -> None:
        """Sent at once, so that it survives whatever ends the program. The host cuts what is past the cap."""
        for start in range(0, len(text), _PRINT_CHUNK_CHARS):
            if self._print_budget < 0:
                return
            chunk = text[start : start + _PRINT_CHUNK_CHARS]
            self._print_budget -= len(utf8(chunk))
            self.send("print", chunk)

    def call(self, name: str, arguments: object) -> asyncio.Future[Any]:
        """The future of ``(succeeded, outcome)``. A lone call goes out at once, others by the loop's next wait."""
        most_calls, most_bytes = self._settings["max_sub_calls"], self._settings["max_frame_bytes"]
        if self._calls_made >= most_calls:
            raise LimitExceeded("TOO_MANY_SUB_CALLS", f"a program may make at most {most_calls:,} tool calls")
        body = encoded((name, arguments))
        if len(body) + 32 > most_bytes:
            raise LimitExceeded("INVALID_ARGS", f"the arguments are larger than the limit of {most_bytes:,} bytes")
        self._calls_made += 1
        future = asyncio.get_running_loop().create_future()
        self._held[future] = body
        self._release()
        if len(self._pending) == 1 or len(self._outbox) >= _FLUSH_BYTES:
            self.flush()
        return future

    def cancel(self, future: asyncio.Future[Any]) -> None:
        """All that are cancelled by now go together, or the host would start one in the place of another."""
        self._held.pop(future, None)
        if future in self._ids:
            future.cancel()
            for cancelled in [other for other in self._ids if other.cancelled()]:
                payload = encoded(("cancel", self._ids.pop(cancelled)))
                self._outbox += LENGTH.pack(len(payload)) + payload
            self.flush()

    def receive_source(self, on_notice: Callable[[], object]) -> str:
        while True:
            match self._read():
                case [*_, [str(source)]]:
                    return source
                case [_, *_]:
                    on_notice()

    def exchange(self, timeout: float | None) -> None:
        """Send what is queued, and take the replies that come within ``timeout``."""
        if self._outbox:
            self.flush()
        if timeout == 0 and not self._pending:
            return
        if timeout is None or select.select([self._descriptor], [], [], timeout)[0]:
            for number, succeeded, outcome in self._read():
                future, size = self._pending.pop(number)
                self._ids.pop(future, None)
                self._pending_bytes -= size
                if not future.done() and not future.get_loop().is_closed():
                    future.set_result((succeeded, outcome))
            self._release()

    def wait_for_death(self) -> None:
        """The host kills this process when that is out of its way; exiting now would compete with it."""
        while os.read(self._descriptor, 65536):
            pass

    def _release(self) -> None:
        while self._held and len(self._pending) < self._settings["max_pending_sub_calls"]:
            future = next(iter(self._held))
            if future.cancelled():
                del self._held[future]
                continue
            payload = b'["call",%d,%b' % (self._last_id + 1, self._held[future][1:])
            if self._pending_bytes + len(payload) > self._settings["max_frame_bytes"]:
                return
            del self._held[future]
            self._last_id = self._ids[future] = self._last_id + 1
            self._pending[self._last_id] = future, len(payload)
            self._pending_bytes += len(payload)
            self._outbox += LENGTH.pack(len(payload)) + payload

    def _read(self) -> list[Any]:
        inbox, frames = self._inbox, []
        chunk = os.read(self._descriptor, 65536)
        if not chunk:
            os._exit(0)
        inbox += chunk
        gc.disable()  # A large value would set off many collections, and has no cycles to find.
        while len(inbox) >= LENGTH.size and len(inbox) >= (end := LENGTH.size + LENGTH.unpack_from(inbox)[0]):
            frames.append(host_message(memoryview(inbox)[LENGTH.size : end]))
            del inbox[:end]
        gc.enable()
        return frames
