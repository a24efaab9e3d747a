"""The processes and descriptors that this process holds."""

import contextlib
import os

import attrs
import psutil

from .rules import Breaches


@attrs.frozen
class Holdings:
    processes: set[psutil.Process] = attrs.field(factory=lambda: _descendants())
    descriptors: set[int] = attrs.field(factory=lambda: _descriptors())

    def leaks(self) -> Breaches:
        """What is held now, and was not when this was made."""
        for process in _descendants() - self.processes:
            yield "no process left", str(process)
        for number in _descriptors() - self.descriptors:
            target = ""
            with contextlib.suppress(OSError):
                target = f" ({os.readlink(f'/dev/fd/{number}')})"
            yield "no descriptor left", f"descriptor {number}{target} is still open"


def _descendants() -> set[psutil.Process]:
    if hasattr(os, "waitid"):  # Listing takes longer than a whole run, and most runs have no child to list.
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return set()
    return set(psutil.Process().children(recursive=True))


def _descriptors() -> set[int]:
    held = set()
    with contextlib.suppress(FileNotFoundError):  # Windows has no such list.
        for number in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):  # The listing's own descriptor is in it, and closed by now.
                os.fstat(number)
                held.add(number)
    return held
