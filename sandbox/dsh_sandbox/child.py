"""The life of a child: get ready, be confined, run one program or a session's, report, and wait to be killed."""

import dataclasses
import math
import mmap
import os
import select
import signal
import socket
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from . import clocks, entropy, files, limits, loop, report
from .kernel import Kernel, Unavailable
from .library import Library
from .link import Link
from .run import Run
from .tape import Tape
from .wire import EXIT_MEMORY, EXIT_TIMEOUT, METER_INTERVAL_MS, Settings, Step, encoded

_REHEARSALS = (
    "total = 0\nfor n in [1, 2]:\n    total += await asyncio.sleep(0, n)\nreturn {'total': [total]}",
    "return len([0])",
)
_QUIET_SECONDS = 0.02  # A spare that is wanted sooner than this would only be held up by a rehearsal.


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


class Unused:
    """A link and a namespace that no program has used. Making them in each child would copy hundreds of pages.

    Only the one made last is of use, and only until a rehearsal, as a `Run` takes over the interpreter's streams.
    """

    def __init__(self, inheritance: Inheritance, descriptor: int) -> None:
        self.descriptor = descriptor
        self.link = Link(descriptor, inheritance.settings)
        self.run = Run(self.link, inheritance.library, inheritance.settings)


def main(descriptor: int, outbox: socket.socket, inheritance: Inheritance, unused: Unused, *, spare: bool) -> NoReturn:
    """Never returns to the template's code, whatever is raised. ``outbox`` leads to the gate."""
    code = 1
    try:
        _live(descriptor, outbox, inheritance, unused, spare)
    except MemoryError:
        code = EXIT_MEMORY
    finally:
        os._exit(code)


def _live(descriptor: int, outbox: socket.socket, inheritance: Inheritance, unused: Unused, spare: bool) -> None:
    settings = inheritance.settings
    inheritance.kernel.die_with(inheritance.template_pid)
    os.dup2(descriptor, unused.descriptor)
    os.close(descriptor)
    if spare and not select.select([unused.descriptor], [], [], _QUIET_SECONDS)[0]:
        rehearse(inheritance)
        unused = Unused(inheritance, unused.descriptor)
    entropy.seed_generators(entropy.new_seed())
    link = unused.link
    child = _Child(link, unused.run, settings, inheritance.kernel)
    reserve = limits.limit_memory(inheritance.address_space, settings["memory_mb"])
    # Timers are set for good before confinement, so a spare has settled on a single budget.
    may_be_copied = False
    if not spare and "is_metered" in link.peek_step():
        may_be_copied = link.take_step()["is_of_session"]
        child.meter.start()
    else:
        limits.limit_cpu(settings["cpu_ms"], child.on_cpu_spent)
    if settings["language_layer"] or settings["confinement"] == "kernel":  # With neither, the real files are in reach.
        files.activate()
    kernel = inheritance.kernel
    if kernel.is_native:
        limits.limit_descriptors()
    try:
        with outbox:
            layers = kernel.confine(outbox, may_be_copied=may_be_copied) if settings["confinement"] == "kernel" else []
    except Unavailable as error:
        child.end(encoded(("unavailable", str(error))))
    link.send("ready", layers, os.getpid(), clocks.REAL["process_time_ns"]())
    child.serve(reserve)


class _Meter:
    """A CPU budget that can be renewed. It only lets Python say where it was; the host enforces the budget."""

    def __init__(self, budget_ms: float, on_spent: Callable[[FrameType | None], None]) -> None:
        self._budget_ms = budget_ms
        self._on_spent = on_spent
        self._allowance_ms = math.inf
        self._began: float | None = None

    def start(self) -> None:
        signal.signal(signal.SIGPROF, self._check)
        self.set_ticking(True)

    def set_ticking(self, is_ticking: bool) -> None:
        interval = min(self._budget_ms / 4, METER_INTERVAL_MS) / 1000 * is_ticking
        signal.setitimer(signal.ITIMER_PROF, interval, interval)

    def renew(self, budget_ms: float = 0) -> None:
        """It counts from the next tick, as reading the CPU clock is slow beside a short program."""
        self._allowance_ms, self._began = budget_ms or self._budget_ms, None

    def pause(self) -> None:
        self.renew(math.inf)

    def _check(self, number: int, frame: FrameType | None) -> None:
        now = clocks.REAL["process_time"]()
        if self._began is None:
            self._began = now
        elif (now - self._began) * 1000 > self._allowance_ms:
            self._on_spent(frame)


class _Child:
    def __init__(self, link: Link, run: Run, settings: Settings, kernel: Kernel) -> None:
        self._kernel = kernel
        self._link = link
        self._run = run
        self._seed = settings["seed"]
        self._has_ended = False
        self.meter = _Meter(settings["cpu_ms"], self.on_cpu_spent)

    def serve(self, reserve: mmap.mmap) -> NoReturn:
        try:
            while True:
                self._take(self._link.take_step(self._run.warm_up))
        except BaseException as error:
            reserve.close()
            if report.is_out_of_memory(error):  # Which is no sign that a replay has gone astray.
                self.end(self._run.failure(error))
            self._end_program(self._run.failure(error))

    def end(self, payload: bytes) -> NoReturn:
        self._link.send_payload(payload)
        self._has_ended = True
        self._link.wait_for_death()

    def on_cpu_spent(self, frame: FrameType | None) -> None:
        if self._run.is_showing:  # The program itself is done.
            self._run.is_showing = False
            raise TimeoutError
        try:
            if not (self._link.is_writing or self._has_ended):
                self._link.send_last_printed()
                self.end(encoded(("fail", "timeout", report.describe_position(frame))))
        finally:
            os._exit(EXIT_TIMEOUT)

    def _take(self, step: Step) -> None:
        if "values" in step:
            self._run.set_values(step["values"])
        elif "seed" in step:
            self._tape().seed(step["seed"])
            if "is_for_numpy_too" in step:
                entropy.seed_numpy_generators(step["seed"])
        elif "copy" in step:
            self.meter.set_ticking(False)  # A signal would restart the clone, and the gate lets only one through.
            if self._kernel.copy_process():
                self._tape().forget_process()
            self.meter.set_ticking(True)
        elif "get" in step:
            self.meter.renew()
            payload = self._run.get_value(step["get"], may_run_code=step["may_run_code"])
            self.meter.pause()
            self._link.send_payload(payload)
        elif "place" in step:
            self._begin_program(step)
            payload = self._execute_in_session(step)
            self.meter.pause()
            self._tape().end()
            self._link.send_payload(payload)
        else:
            self._begin_program(step)
            self._run.execute(step["source"], self._end_program)

    def _execute_in_session(self, step: Step) -> bytes:
        try:
            return self._run.execute_in_session(step["source"], step["place"])
        except BaseException as error:
            if report.is_out_of_memory(error):
                raise
            # The clean-up itself has failed. Told of an exception, the host would send this process the next program.
            os._exit(1)

    def _begin_program(self, step: Step) -> None:
        if "recorded" in step:
            self.meter.renew(step.get("replay_cpu_ms", 0))
            self._tape().begin(step.get("past"))
        elif self._seed is not None:
            self._run.pin_identities()
            entropy.pin_stream(str(self._seed))
            entropy.seed_generators(str(self._seed))

    def _end_program(self, payload: bytes) -> NoReturn:
        if self._link.tape is not None:
            self._link.tape.end()
        self.end(payload)

    def _tape(self) -> Tape:
        if self._link.tape is None:
            self._run.pin_identities()
            loop.pin()
            self._link.tape = Tape(self._seed, self._link.queue, self.meter.renew, self._diverge)
        return self._link.tape

    def _diverge(self) -> NoReturn:
        """Raises nothing, as the program could catch it."""
        self.end(encoded(("fail", "diverged", "")))
