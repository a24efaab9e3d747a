"""The life of a child: get ready, be confined, run one program, report, and wait to be killed."""

import dataclasses
import os
from types import FrameType
from typing import NoReturn

from . import limits, report
from .kernel import Kernel, Unavailable
from .library import Library
from .link import Link
from .run import Run
from .wire import EXIT_MEMORY, EXIT_TIMEOUT, Settings, encoded

_REHEARSALS = (
    "total = 0\nfor n in [1, 2]:\n    total += await asyncio.sleep(0, n)\nreturn {'total': [total]}",
    "return len([0])",
)


@dataclasses.dataclass(frozen=True)
class Inheritance:
    """What the template prepares once for all of its children."""

    settings: Settings
    library: Library
    kernel: Kernel
    template_pid: int
    address_space: int | None


def rehearse(inheritance: Inheritance) -> None:
    """Run trivial programs. A fresh child takes a page fault for each page it writes; this takes them early."""
    link = Link(1, inheritance.settings)  # Standard output is the null device.
    for source in _REHEARSALS:
        Run(link, inheritance.library, inheritance.settings).execute(source, link.send_payload)


def main(descriptor: int, inheritance: Inheritance, *, spare: bool) -> NoReturn:
    """Never returns to the template's code, whatever is raised."""
    code = 1
    try:
        _live(descriptor, inheritance, spare)
    except MemoryError:
        code = EXIT_MEMORY
    finally:
        os._exit(code)


def _live(descriptor: int, inheritance: Inheritance, spare: bool) -> None:
    settings = inheritance.settings
    inheritance.kernel.die_with(inheritance.template_pid)
    if spare:
        rehearse(inheritance)
    link = Link(descriptor, settings)
    run = Run(link, inheritance.library, settings)
    ended = False

    def end(payload: bytes) -> NoReturn:
        nonlocal ended
        link.send_payload(payload)
        ended = True
        link.wait_for_death()
        os._exit(0)

    def on_cpu_spent(frame: FrameType | None) -> None:
        try:
            if not (link.is_writing or ended):
                end(encoded(("fail", "timeout", report.describe_position(frame))))
        finally:
            os._exit(EXIT_TIMEOUT)

    reserve = limits.limit_memory(inheritance.address_space, settings["memory_mb"])
    limits.limit_cpu(settings["cpu_ms"], on_cpu_spent)
    try:
        layers = inheritance.kernel.confine() if settings["confinement"] == "kernel" else []
    except Unavailable as error:
        end(encoded(("unavailable", str(error))))
    link.send("ready", layers)
    try:
        run.execute(link.receive_source(run.warm_up), end)
    except BaseException as error:
        reserve.close()
        if isinstance(error, SystemExit) and error.code in (None, 0):  # Raised in a task.
            end(encoded(("done", 0)))
        kind = "memory" if report.is_out_of_memory(error) else "exception"
        end(encoded(("fail", kind, report.describe(error))))
