"""The cap on programs that run at once, which the top-level agents share fairly."""

import collections
from collections.abc import Hashable

from ..backends.interface import Backend, Event


class Slots:
    """A free slot goes to the tenant that holds fewest, and among those, to whoever has waited longest."""

    def __init__(self, backend: Backend, count: int) -> None:
        self._backend = backend
        self._free = count
        self._arrivals = 0
        self._held: dict[Hashable, int] = {}  # No count is 0.
        self._lines: dict[Hashable, collections.OrderedDict[Slot, tuple[int, Event]]] = {}  # None is empty.

    async def take(self, tenant: Hashable = ()) -> "Slot":
        slot = Slot(self, tenant)
        if self._free > 0:
            slot.take_back()
            return slot
        self._arrivals += 1
        is_served = self._backend.event()
        self._lines.setdefault(tenant, collections.OrderedDict())[slot] = (self._arrivals, is_served)
        try:
            await is_served.wait()
        except BaseException:
            self._leave_line(slot)
            slot.give_up()
            raise
        return slot

    def count(self, tenant: Hashable, change: int) -> None:
        """The tenant holds so many slots more."""
        self._free -= change
        if held := self._held.pop(tenant, 0) + change:
            self._held[tenant] = held
        if self._free > 0 and self._lines:
            heads = (next(iter(line.items())) for line in self._lines.values())
            slot, (_, is_served) = min(heads, key=lambda head: (self._held.get(head[0].tenant, 0), head[1][0]))
            self._leave_line(slot)
            slot.take_back()
            is_served.set()

    def _leave_line(self, slot: "Slot") -> None:
        line = self._lines.get(slot.tenant)
        if line is not None and line.pop(slot, None) is not None and not line:
            del self._lines[slot.tenant]


class Slot:
    def __init__(self, slots: Slots, tenant: Hashable) -> None:
        self.tenant = tenant
        self._slots = slots
        self._is_held = False

    def give_up(self) -> None:
        if self._is_held:
            self._is_held = False
            self._slots.count(self.tenant, -1)

    def take_back(self) -> None:
        """Take it at once, even past the cap: a program that has begun may hold what the others are waiting for."""
        if not self._is_held:
            self._is_held = True
            self._slots.count(self.tenant, +1)
