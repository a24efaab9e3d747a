"""The child's end of its socket: frames out, replies in, and the limits that the host would enforce."""

import asyncio
import collections
import gc
import os
import select
from collections.abc import Callable
from typing import Any, NoReturn

from . import clocks
from .tape import Tape
from .timers import Timer, Timers
from .wire import LENGTH, Settings, Step, encoded, host_message, utf8

_PRINT_CHUNK_CHARS = 8192
_FLUSH_BYTES = 1024  # Of many calls, the host starts on the first while the rest are still being made.
_POLLS_IN_A_WAIT = 2_000
_READ_BYTES = 2**16
_LONG_READ_BYTES = 2**18


class LimitExceeded(Exception):
    """Its arguments are a code and a message."""


class _Awaited:
    """As much of a future as the link uses, for a call that is waited for without a loop."""

    reply: tuple[bool, Any] | None = None

    def cancelled(self) -> bool:
        return False


class Link:
    """Writes block, which cannot deadlock because the host always reads."""

    def __init__(self, descriptor: int, settings: Settings) -> None:
        self._descriptor = descriptor
        self._settings = settings
        self._outbox = bytearray()
        self._inbox = bytearray()
        self.is_writing = False
        self.tape: Tape | None = None
        # What has been read and not yet taken.
        self._steps: collections.deque[Step] = collections.deque()
        self._replies: collections.deque[list[Any]] = collections.deque()
        self._answers: list[tuple[bool, Any]] = []
        self._text_of_part: bytearray | None = bytearray()  # It is None once a piece has found no room.
        self._has_notice = False
        self._activity = 0
        self.begin_program()

    def begin_program(self) -> None:
        """Each program of a session has limits and numbers of its own."""
        self._print_budget = self._settings["max_output_bytes"]
        self._last_printed = bytearray()
        self._activity += 1
        self._takes_calls = True
        self._calls_made = 0
        self._replies_taken = 0
        self._empty_polls = 0  # Since the last call.
        self._last_id = 0
        # Calls wait here while the host has as many, or as many bytes, as it takes at once.
        self._held: collections.OrderedDict[Any, bytes] = collections.OrderedDict()
        self._pending: dict[int, tuple[Any, int]] = {}
        self._ids: dict[Any, int] = {}
        self._pending_bytes = 0

    def end_program(self) -> None:
        """Take no more calls, and forget those under way, which the host aborts."""
        self._takes_calls = False
        self._held.clear()
        self._pending.clear()
        self._ids.clear()

    @property
    def unsent(self) -> int:
        return len(self._held)

    @property
    def activity(self) -> int:
        """Grows whenever the world may have changed, other than by a blocking call. A replay sees the same."""
        return self._activity + clocks.sleeps

    @property
    def takes_turns(self) -> bool:
        """Whether a loop must use `take_turn`, and not `exchange`."""
        return self.tape is not None and self.tape.old is None

    def send(self, *frame: object) -> None:
        self.send_payload(encoded(frame))

    def queue(self, *frame: object) -> None:
        payload = encoded(frame)
        self._outbox += LENGTH.pack(len(payload)) + payload

    def send_payload(self, payload: bytes) -> None:
        self._outbox += LENGTH.pack(len(payload)) + payload
        self.flush()

    def flush(self) -> None:
        self.is_writing = True
        while self._outbox:
            del self._outbox[: os.write(self._descriptor, self._outbox)]
        self.is_writing = False

    def print(self, text: str) -> None:
        """Sent at once, so that it survives whatever ends the program. Past the cap only the end is kept, for later."""
        half = self._settings["max_output_bytes"] // 2
        for start in range(0, len(text), _PRINT_CHUNK_CHARS):
            chunk = text[start : start + _PRINT_CHUNK_CHARS]
            if self._print_budget >= 0:
                self.send("print", chunk)
            data = utf8(chunk)
            self._print_budget -= len(data)
            if self._print_budget < half:
                self._last_printed += data
                del self._last_printed[: max(0, len(self._last_printed) - half)]

    def send_last_printed(self) -> None:
        """A program has ended. If it printed too much, the host makes room for the end by cutting the middle."""
        if self._print_budget < 0 and self._last_printed:
            text, self._last_printed = self._last_printed.decode("utf-8", "ignore"), bytearray()
            self.send("cut", -self._print_budget)
            for start in range(0, len(text), _PRINT_CHUNK_CHARS):
                self.send("print", text[start : start + _PRINT_CHUNK_CHARS])

    def call(self, name: str, arguments: object) -> asyncio.Future[Any]:
        """The future of ``(succeeded, outcome)``. A lone call goes out at once, others by the loop's next wait."""
        future = asyncio.get_running_loop().create_future()
        self._hold(future, name, arguments)
        self._activity += 1
        if len(self._pending) == 1 or len(self._outbox) >= _FLUSH_BYTES:
            self.flush()
        return future

    def call_blocking(self, name: str, arguments: object) -> tuple[bool, Any]:
        """``(succeeded, outcome)`` of a call like any other. Meanwhile no task or timer takes a step."""
        awaited = _Awaited()
        self._hold(awaited, name, arguments)
        while awaited.reply is None:
            if self.takes_turns:
                self._take_turn(True, Timers([]))
            else:
                self._exchange(None)
        return awaited.reply

    def request(self, *frame: object) -> tuple[bool, Any]:
        """Send a frame that the host answers itself. No tape sees it, and only one for a part counts as a call."""
        if frame[0] == "part":
            if self._calls_made >= (most := self._settings["max_sub_calls"]):
                return False, ("TOO_MANY_SUB_CALLS", f"a program may make at most {most:,} tool calls")
            self._calls_made += 1
        self.send(*frame)
        while not self._answers:
            self._read()
        answer, text, self._text_of_part = self._answers.pop(), self._text_of_part, bytearray()
        if text is None:
            raise MemoryError
        return (True, {**answer[1], "text": text}) if text else answer

    def cancel(self, future: asyncio.Future[Any]) -> None:
        """All that are cancelled by now go together, or the host would start one in the place of another."""
        self._held.pop(future, None)
        if future in self._ids:
            future.cancel()
            for cancelled in [other for other in self._ids if other.cancelled()]:
                if self.tape is not None:
                    self.tape.act()
                self.queue("cancel", self._ids.pop(cancelled))
            self.flush()

    def peek_step(self, on_notice: Callable[[], object] = lambda: None) -> Step:
        while not self._steps:
            self._has_notice = False
            self._read()
            if self._has_notice and not self._steps:
                on_notice()
        return self._steps[0]

    def take_step(self, on_notice: Callable[[], object] = lambda: None) -> Step:
        self.peek_step(on_notice)
        return self._steps.popleft()

    def exchange(self, timeout: float | None) -> None:
        """Send what is queued, and take the replies that come within ``timeout``."""
        if timeout != 0:
            self._activity += 1
        self._exchange(timeout)

    def take_turn(self, is_idle: bool, timers: Timers) -> list[Timer]:
        """The same for a recorded program. An idle one waits for a reply or a timer. Returns the timers to fire."""
        self._activity += is_idle
        return self._take_turn(is_idle, timers)

    def _exchange(self, timeout: float | None) -> None:
        if self._outbox:
            self.flush()
        if timeout == 0 and not self._pending:
            return
        count = self._wait_for_replies(timeout) if self.tape is None else self.tape.old_poll(timeout)
        if count:
            self._take_replies(count)

    def _take_turn(self, is_idle: bool, timers: Timers) -> list[Timer]:
        assert self.tape is not None
        if self._outbox:
            self.flush()
        if not (is_idle or self._pending or timers):
            return []
        count, due = self.tape.turn(is_idle, timers, self._wait_for_replies)
        if count:
            self._take_replies(count)
        return due

    def wait_for_death(self) -> NoReturn:
        """The host kills this process when that is out of its way; exiting now would compete with it."""
        while os.read(self._descriptor, 65536):
            pass
        os._exit(0)

    def _wait_for_replies(self, timeout: float | None) -> int:
        """How many are there. It is 0 only once the timeout has passed."""
        if timeout == 0 and not self._pending:
            return 0
        deadline = clocks.REAL["monotonic"]() + timeout if timeout else 0
        if self.tape is not None:  # A reply that is on record must not lose a race with a timer now.
            self._read_replies(self.tape.recorded_replies - self._replies_taken)
        while not self._replies:
            if self._has_notice and self.tape is not None:
                self._say_if_waiting(timeout)
            if self._outbox:
                self.flush()
            if timeout is not None and not select.select([self._descriptor], [], [], timeout)[0]:
                break
            self._read()
            if timeout:
                timeout = max(deadline - clocks.REAL["monotonic"](), 0)
        return len(self._replies)

    def _say_if_waiting(self, timeout: float | None) -> None:
        """A loop that keeps polling, as in ``while not task.done(): await asyncio.sleep(0)``, waits too."""
        self._empty_polls += 1
        if timeout != 0 or self._empty_polls % _POLLS_IN_A_WAIT == 0:
            self.queue("waiting", self._replies_taken)

    def _read_replies(self, count: int) -> None:
        """In a replay the host sends them all ahead."""
        while len(self._replies) < count:
            self._read()

    def _take_replies(self, count: int) -> None:
        if self.tape is not None and count > len(self._pending):
            self.tape.diverge()
        self._read_replies(count)
        # All at once, as a finalizer that runs in the loop below may itself wait for a reply.
        replies = [self._replies.popleft() for _ in range(count)]
        self._replies_taken += count
        for number, succeeded, outcome in replies:
            if self.tape is not None and number not in self._pending:
                self.tape.diverge()
            future, size = self._pending.pop(number)
            self._ids.pop(future, None)
            self._pending_bytes -= size
            if type(future) is _Awaited:
                future.reply = succeeded, outcome
                continue
            self._activity += 1
            if not future.done() and not future.get_loop().is_closed():
                future.set_result((succeeded, outcome))
        self._release()

    def _hold(self, future: object, name: str, arguments: object) -> None:
        most_calls, most_bytes = self._settings["max_sub_calls"], self._settings["max_frame_bytes"]
        if not self._takes_calls:
            raise LimitExceeded("ABORTED_BEFORE_DISPATCH", "the program has ended")
        if self._calls_made >= most_calls:
            raise LimitExceeded("TOO_MANY_SUB_CALLS", f"a program may make at most {most_calls:,} tool calls")
        body = encoded((name, arguments))
        if len(body) + 32 > most_bytes:
            raise LimitExceeded("INVALID_ARGS", f"the arguments are larger than the limit of {most_bytes:,} bytes")
        self._calls_made += 1
        self._empty_polls = 0
        self._held[future] = body
        self._release()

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
            if self.tape is not None:
                self.tape.act()
            self._outbox += LENGTH.pack(len(payload)) + payload

    def _read(self) -> None:
        inbox = self._inbox
        chunk = os.read(self._descriptor, _LONG_READ_BYTES if len(inbox) >= _READ_BYTES else _READ_BYTES)
        if not chunk:
            os._exit(0)
        inbox += chunk
        gc.disable()  # A large value would set off many collections, and has no cycles to find.
        while len(inbox) >= LENGTH.size and len(inbox) >= (end := LENGTH.size + LENGTH.unpack_from(inbox)[0]):
            self._file(host_message(memoryview(inbox)[LENGTH.size : end]))
            del inbox[:end]
        gc.enable()

    def _add_to_part(self, piece: str) -> None:
        """The rest must be read in any case, or it would pass for the answer to the next request."""
        try:
            if self._text_of_part is not None:
                self._text_of_part += utf8(piece)
        except MemoryError:
            self._text_of_part = None

    def _file(self, message: list[Any]) -> None:
        if len(message) == 3 and message[0]:
            self._replies.append(message)
        elif len(message) == 3:
            self._answers.append((message[1], message[2]))
        elif len(message) == 2:
            self._add_to_part(message[1])
        elif message:
            self._steps.append({"source": message[0]} if type(message[0]) is str else message[0])
            self._replies.clear()  # What came before a step was for a program that has ended.
            self._has_notice = False
        else:
            self._has_notice = True
