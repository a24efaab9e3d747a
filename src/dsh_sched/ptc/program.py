"""One run, from the host's side: frames become sub-calls, and commits become replies."""

import math
import signal
from typing import Any

import trio

from dsh_sandbox.wire import EXIT_MEMORY, EXIT_TIMEOUT, host_frame

from ..pipeline.call import Call
from ..pipeline.execution import ToolRunContext
from ..scheduler.driver import Driver, Rules
from ..scheduler.lifetime import Drivers
from ..scheduler.order import Turn
from ..tools.registry import RUN_CODE
from ..values.content import ImageBlock, UserMessage
from .connection import Connection
from .frames import (
    Called,
    Cancelled,
    Done,
    Failed,
    Frame,
    FrameParser,
    Printed,
    ProtocolError,
    Ready,
)
from .pool import START_SECONDS, Sandbox
from .template import Child


class NeverStarted(Exception):
    """The child died before it had read the program, so another may run it."""


class WallClock:
    """A budget of real time that stands still while any sub-call waits for approval."""

    def __init__(self, seconds: float) -> None:
        self.scope = trio.CancelScope(deadline=trio.current_time() + START_SECONDS)
        self._remaining = seconds
        self._approvals = 0

    def start(self) -> None:
        self.scope.deadline = trio.current_time() + self._remaining

    def on_approval(self, change: int) -> None:
        if not self._approvals:
            self._remaining = self.scope.deadline - trio.current_time()
            self.scope.deadline = math.inf
        self._approvals += change
        if not self._approvals:
            self.start()


class Program:
    def __init__(self, sandbox: Sandbox, drivers: Drivers, rules: Rules, context: ToolRunContext) -> None:
        self._sandbox = sandbox
        self._drivers = drivers
        self._context = context
        site = context.token._site
        self._layer = site.layer
        self._bindings = site.layer.visible()
        self._driver = Driver(site, rules, context.token, None, self._on_commit)
        self._parser = FrameParser(sandbox.config)
        self._clock = WallClock(sandbox.config.wall_ms / 1000)
        self._turns: dict[int, Turn[Call]] = {}
        self._numbers: dict[Call, int] = {}
        self._contexts: dict[int, list[UserMessage]] = {}
        self._printed: list[str] = []
        self.aborted_calls = 0
        self.dropped_calls = 0

    @property
    def logs(self) -> list[str]:
        text = "".join(self._printed)
        lines = text.removesuffix("\n").split("\n") if text else []
        if self._parser.print_budget < 0:
            lines.append(f"[output truncated: the limit is {self._sandbox.config.max_output_bytes:,} bytes]")
        return lines

    async def run(self, source: str, child: Child) -> Done | Failed:
        """However this ends, the child is dead or about to be, and every sub-call has drained."""
        ending: Done | Failed | None = None
        self._context.token._on_approval = self._clock.on_approval
        try:
            async with self._drivers.open(self._driver) as nursery:
                self._connection = Connection(child.socket, nursery, self._driver.hold)
                try:
                    self._connection.send(host_frame(source))
                    ending = await self._converse()
                finally:
                    self._connection.close()
                    if not isinstance(ending, Done):
                        child.kill()
                    self._abandon_sub_calls()
        finally:
            self._context.token._on_approval = None
            for number in sorted(self._contexts):
                for message in self._contexts[number]:
                    self._context.defer_context(message)
            if not isinstance(ending, Done):
                await child.reap()
            self._sandbox.retire(child)
        if isinstance(ending, Done):
            self.dropped_calls += ending.unsent
        return ending or self._cause_of_death(child.exit_code)

    async def _converse(self) -> Done | Failed | None:
        """The last frame, or ``None`` if the child died without one."""
        origin = self._driver.origin
        with self._clock.scope:
            try:
                while data := await self._connection.receive():
                    if origin.journal is not None and origin.journal.error is not None:
                        return Failed("worker-exit", "The program was stopped, as the log cannot be written.")
                    for frame in self._parser.feed(data):
                        if isinstance(frame, (Done, Failed)):
                            return frame
                        self._handle(frame)
            except ProtocolError as error:
                return Failed("protocol", f"{error}.")
            return None
        if not self._parser.is_ready:
            return Failed("sandbox-unavailable", f"No process was ready within {START_SECONDS:g} s.")
        return Failed("wall", "")

    def _handle(self, frame: Frame) -> None:
        if isinstance(frame, Called):
            self._submit(frame)
        elif isinstance(frame, Printed):
            self._printed.append(frame.text)
        elif isinstance(frame, Cancelled) and frame.number in self._turns:
            self._driver.abort_one(self._turns[frame.number], "the program cancelled the call")
        elif isinstance(frame, Ready):
            self._sandbox.layers = frame.layers
            self._clock.start()

    def _submit(self, frame: Called) -> None:
        number, name, arguments = frame
        if name == RUN_CODE:
            message = f"{RUN_CODE} cannot be called from a program; write the code in this program"
            return self._reply(number, False, ("UNKNOWN_TOOL", message))
        definition = self._bindings.get(name) or self._layer.resolve(name)
        call_id = f"{self._context.call_id}:ptc:{number}"
        call = Call(self._driver.origin, call_id, name, arguments, definition._schema if definition else None)
        self._numbers[call] = number
        (self._turns[number],) = self._driver.add([call])

    def _on_commit(self, call: Call) -> None:
        number, result = self._numbers.pop(call), call.result
        del self._turns[number]
        if result.error is None:
            self._reply(number, True, result.value)
        else:
            self._reply(number, False, (result.error.info and result.error.info.code, result.error.message))
        images = [block for block in result.content if type(block) is ImageBlock] if not result.is_error else []
        if images or result.additional_contexts:
            shown = [UserMessage(images, source=call.execution.call_id)] if images else []
            self._contexts[number] = [*shown, *result.additional_contexts]
        if result.concludes_turn:
            self._context.conclude_turn()

    def _reply(self, number: int, succeeded: bool, outcome: Any) -> None:
        self._parser.answered(number)
        self._connection.send(host_frame(number, succeeded, outcome), more_coming=bool(self._turns))

    def _abandon_sub_calls(self) -> None:
        for turn in self._turns.values():
            if not turn.item.signal.aborted:
                self.aborted_calls += turn.has_started
                self.dropped_calls += not turn.has_started
        if self._turns:
            self._driver.abort("the program ended")

    def _cause_of_death(self, code: int | None) -> Failed:
        if not self._parser.has_spoken and (self._connection.left_unread or not self._parser.is_ready):
            raise NeverStarted
        if code in (EXIT_TIMEOUT, -signal.SIGVTALRM, -signal.SIGXCPU):
            return Failed("timeout", "")
        if code == EXIT_MEMORY:
            return Failed("memory", "")
        try:
            self._parser.end()
        except ProtocolError as error:
            return Failed("protocol", f"{error}.")
        if code is None:
            return Failed("worker-exit", "The sandbox's template process was killed.")
        return Failed("worker-exit", f"Signal {-code} ended it." if code < 0 else f"Its exit code was {code}.")
