"""A runtime's supply of children: one template, a few spares, and a cap on programs at once."""

import collections
import contextlib
import contextvars
import os
from collections.abc import AsyncIterator

from ..backends.interface import Backend, Tasks, Undo
from ..scheduler.gate import holders_above_program
from .config import SandboxConfig
from .slots import Slot, Slots
from .template import Child, Template

SPARES = 2
MAX_NESTING = 8
START_SECONDS = 60.0
_SECONDS_FOR_A_PRELOAD = 10.0  # Added for each, as a score of packages can take minutes on a busy machine.
_TIDY_DELAY_SECONDS = 0.002  # Long enough for a result to reach its caller first.

_nesting = contextvars.ContextVar("dsh_sched.program_nesting", default=0)


class SandboxUnavailable(Exception):
    pass


class Sandbox:
    def __init__(self, config: SandboxConfig, backend: Backend, tasks: Tasks) -> None:
        self.backend = backend
        self.config = config
        self.layers: list[str] = []  # As the last child reported them.
        self._tasks = tasks
        self._template: Template | None = None
        self._spares: collections.deque[Child] = collections.deque()
        self._spent: list[Child] = []
        self._cancel_tidying: Undo | None = None
        self._closed = False
        # One for each depth of nesting. A program only ever waits for a deeper one, so none deadlocks. Those
        # beneath a holder of shared claims or places count apart, as all the others may be waiting for that holder.
        self._slots: dict[tuple[int, int], Slots] = {}

    def warm_up(self) -> None:
        """Start the template now. If that fails, the first program will try again and report it."""
        if not self.backend.is_current():
            self.backend.call_soon(self.warm_up)
            return
        with contextlib.suppress(SandboxUnavailable):
            self._live_template()

    @property
    def loose_modules(self) -> list[str]:
        """The files of a project that preloading has imported. They are known once the template has started."""
        template = self._template
        return template.installed.loose_modules if template is not None and self.config.preload else []

    def give_notice(self) -> None:
        """Wake the next spare while a program is being admitted. It is told nothing of the program."""
        if self._spares and self.backend.is_current():
            self._spares[0].give_notice()

    @property
    def is_inside_a_program(self) -> bool:
        """Whether the calling code is part of a call that a program made."""
        return _nesting.get() > 0

    @contextlib.asynccontextmanager
    async def slot(self, path: tuple[str, ...]) -> AsyncIterator[Slot]:
        """A place under ``max_programs``, for the agent with this path."""
        depth = _nesting.get()
        if depth >= MAX_NESTING:
            raise SandboxUnavailable(f"programs are nested more than {MAX_NESTING} deep")
        level = depth, holders_above_program()
        if level not in self._slots:
            self._slots[level] = Slots(self.backend, self.config.max_programs)
        slot = await self._slots[level].take(path[:1])
        token = _nesting.set(depth + 1)
        try:
            yield slot
        finally:
            _nesting.reset(token)
            slot.give_up()

    async def take(self, *, may_be_spare: bool) -> Child:
        """A child that has run nothing. The caller must `retire` it."""
        template = self._live_template()
        if not template.started.is_set():
            seconds = START_SECONDS + _SECONDS_FOR_A_PRELOAD * len(self.config.preload)
            with self.backend.cancel_scope(deadline=self.backend.now() + seconds) as patience:
                await template.started.wait()
            if patience.cancelled_caught:
                template.kill()
                raise SandboxUnavailable(f"the sandbox did not start within {seconds:g} s")
        if not template.alive:
            raise SandboxUnavailable(f"the sandbox did not start: {template.error or 'its process ended'}")
        try:
            child = self._spares.popleft() if may_be_spare and self._spares else template.fork(spare=False)
        except OSError as error:
            raise SandboxUnavailable(f"no process could be made for the program: {error}") from None
        if not self._spares:  # Programs are coming faster than they are tidied up after.
            self._make_spares()
        return child

    def retire(self, child: Child) -> None:
        """Kill a child, if that is still to do, and replace it, both off the result's path."""
        self._spent.append(child)
        if self._closed:
            self._kill_idle()
        elif self._cancel_tidying is None:
            self._cancel_tidying = self.backend.call_at(self.backend.now() + _TIDY_DELAY_SECONDS, self._tidy)

    def close(self) -> None:
        self._closed = True
        if self._cancel_tidying is not None:
            self._cancel_tidying()
        self._kill_idle()
        if self._template is not None:
            self._template.close()

    def _live_template(self) -> Template:
        if self._closed:
            raise SandboxUnavailable("the runtime is closed")
        if not hasattr(os, "fork"):
            raise SandboxUnavailable('programs need fork, which this platform lacks, even with confinement="process"')
        if self._template is None or not self._template.alive:
            self._kill_idle()
            try:
                self._template = Template(self.config, self.backend)
            except OSError as error:
                raise SandboxUnavailable(f"the sandbox did not start: {error}") from None
            # In a context of its own, or it would keep a call's context variables alive.
            contextvars.Context().run(
                self._tasks.spawn, self._template.serve, self._make_spares, name="dsh-sched sandbox"
            )
        return self._template

    def _tidy(self) -> None:
        self._cancel_tidying = None
        self._make_spares()  # First, as the template does nothing else while it waits for a child to die.
        while self._spent:
            self._spent.pop().kill()

    def _make_spares(self) -> None:
        template = self._template
        if self._closed or template is None or not template.started.is_set():
            return
        with contextlib.suppress(OSError):  # Out of descriptors; `take` will say so if it lasts.
            while template.alive and len(self._spares) < SPARES:
                self._spares.append(template.fork(spare=True))

    def _kill_idle(self) -> None:
        for child in (*self._spares, *self._spent):
            child.kill()
        self._spares.clear()
        self._spent.clear()
