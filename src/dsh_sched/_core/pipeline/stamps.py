"""The ids and times that one runtime puts on what it reports."""

import itertools
import os
import time
from collections.abc import Callable


class Stamps:
    def __init__(self, clock: Callable[[], float]) -> None:
        prefix = f"{os.urandom(8).hex()}-"
        self.new_id: Callable[[], str] = map(prefix.__add__, map(str, itertools.count(1))).__next__
        self._clock = clock
        self._epoch = time.time() - clock()

    def wall_time(self) -> float:
        """Unix time for deadlines that other processes read. It is `now`, unless the machine's clock is ahead."""
        return max(self.now(), time.time())

    def now(self) -> float:
        """Unix time that follows the loop's clock, so it never steps back and a virtual clock shows in the log."""
        return int((self._epoch + self._clock()) * 1e6 + 0.5) / 1e6  # Several times as fast as round.
