"""The outcome of work on the Trio thread, as an asyncio task waits for it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import anyio
import outcome
import trio

Outcome: TypeAlias = outcome.Value[Any] | outcome.Error


def is_cancellation(result: Outcome) -> bool:
    return isinstance(result, outcome.Error) and isinstance(result.error, asyncio.CancelledError)


async def capture_in(scope: trio.CancelScope, function: Callable[[], Awaitable[object]]) -> Outcome:
    """Run a Trio function, and give its cancellation in asyncio's terms."""
    with scope:
        result = await outcome.acapture(function)
    if isinstance(result, outcome.Error) and isinstance(result.error, trio.Cancelled):
        return outcome.Error(asyncio.CancelledError())
    return result


class Promise:
    """Use it on the loop's thread."""

    _result: Outcome

    def __init__(self) -> None:
        self.settled = asyncio.Event()

    def settle(self, result: Outcome) -> None:
        if not self.settled.is_set():
            self._result = result
            self.settled.set()

    def result(self) -> Any:
        if isinstance(self._result, outcome.Error):
            raise self._result.error
        return self._result.value

    def raise_failure(self) -> None:
        if not is_cancellation(self._result):
            self.result()

    async def drain(self, on_cancel: Callable[[], object] = lambda: None) -> None:
        """Wait until settled, however often the task is cancelled, and only then let the cancellation go on."""
        try:
            await self.settled.wait()
            return
        except asyncio.CancelledError as error:
            cancellation = error
        on_cancel()
        with anyio.CancelScope(shield=True):  # An AnyIO scope would cancel again at every turn of the loop.
            while not self.settled.is_set():
                try:
                    await self.settled.wait()
                except asyncio.CancelledError as error:
                    cancellation = error
        raise cancellation

    async def finish(self, on_cancel: Callable[[], object]) -> Any:
        """Drain, and give the result. A failure of the work wins over a cancellation of the wait."""
        try:
            await self.drain(on_cancel)
        except asyncio.CancelledError:
            self.raise_failure()
            raise
        return self.result()
