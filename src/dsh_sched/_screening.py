"""How `policies.redact` reaches the bytes that the workspace's tools read.

A result may hold any piece of a file: some lines, a part, a window round a match, or the bytes under another codec.
No pattern matches what is left of a secret that has been cut so. Therefore the policy names a screen for as long as
a body runs, and a tool passes a file's bytes through `screened` before it looks at them.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import TypeAlias

Screen: TypeAlias = Callable[[bytes], bytes]

MARGIN_BYTES = 2**16  # Whoever reads a part of a file screens so much more on each side, for the matches that it cuts.

_screens: contextvars.ContextVar[tuple[Screen, ...]] = contextvars.ContextVar("dsh_sched.screens", default=())


@contextlib.contextmanager
def screening(screen: Screen) -> Iterator[None]:
    token = _screens.set(tuple(dict.fromkeys((*_screens.get(), screen))))
    try:
        yield
    finally:
        _screens.reset(token)


def is_screening() -> bool:
    return bool(_screens.get())


def screened(data: bytes) -> bytes:
    """The bytes that this call may see, as many as there were. Raises a `ToolError` if it may see none."""
    for screen in _screens.get():
        data = screen(data)
    return data
