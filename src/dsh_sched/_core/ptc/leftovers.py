"""What a program's sub-calls have left for its later ones, and which must go when it ends."""

import weakref
from collections.abc import Callable

from ..backends.interface import Backend
from ..backends.threads import off_loop
from ..pipeline.call import Call

_by_program: weakref.WeakKeyDictionary[Call, list[Callable[[], None]]] = weakref.WeakKeyDictionary()


def leave(program: Call, discard: Callable[[], None]) -> None:
    """From any thread. ``discard`` may block, and must not raise."""
    _by_program.setdefault(program, []).append(discard)


async def discard_all(backend: Backend, program: Call) -> None:
    """Not for a program that will be resumed. It is shielded from cancellation."""
    discards = _by_program.pop(program, None)
    if discards:
        with backend.cancel_scope(shield=True):
            await off_loop(backend, lambda: [discard() for discard in discards], shield=True)
