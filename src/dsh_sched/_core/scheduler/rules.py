"""What a driver is given: the rules of its batch or program, and someone to take the results."""

import attrs

from ..pipeline.call import Call
from .coordination import Coordinator
from .gate import Gate


@attrs.frozen(kw_only=True)
class Rules:
    cap: int
    grace_seconds: float
    gate: Gate | Coordinator
    ordered: bool = True
    stop_on_error: bool = False
    drop_unstarted: bool = False  # A program's queued calls vanish on abort; a batch's are answered.


class Owner:
    """Whoever added the calls, and takes their results."""

    def on_commit(self, call: Call) -> None:
        pass

    def on_settle(self, call: Call) -> None:
        """This is said only of the calls of a durable run."""

    def on_park(self, call: Call) -> None:
        pass

    def on_stall(self) -> None:
        """Calls are open, none is at work, and none can be until the run is resumed. This may be said again."""

    def on_suspend(self, call: Call) -> None:
        """The driver is ending, and this call is still open."""
