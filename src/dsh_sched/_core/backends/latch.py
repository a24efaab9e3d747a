"""Something that happens once, and whose wait no cancellation cuts short."""

from collections.abc import Callable

from .interface import Backend, Waiter


class Latch:
    def __init__(self, backend: Backend) -> None:
        self.is_set = False
        self._backend = backend
        self._waiters: list[Waiter] = []

    def set(self) -> None:
        self.is_set = True
        for waiter in self._waiters:
            waiter.wake()

    async def wait(self, on_cancel: Callable[[], object] | None = None) -> BaseException | None:
        """Returns the cancellation that came meanwhile, for the caller to raise."""
        if self.is_set:
            return None
        waiter = self._backend.waiter()
        self._waiters.append(waiter)
        return await waiter.wait(on_cancel)
