"""The host's handle on a template process, and on the children that it forks."""

import collections
import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable

from dsh_sandbox.wire import COPIED, COPY, FORK, FORK_SPARE, HELLO, INDEX, REAP, REPLY, REQUEST, VERSIONS, host_frame

from ..backends.interface import Backend
from .config import SandboxConfig, settings_of
from .connection import NO_SIGPIPE
from .deployment import Deployment, deployment_of
from .installed import InstalledFiles
from .preload import folders_of

_BOOT = """\
import json, sys
descriptor, path, settings = json.loads(sys.argv[1])
sys.path += path
from dsh_sandbox.boot import main
main(descriptor, settings)
"""
# All that the template gets of the host's environment: some Pythons cannot start without these.
_LOADER_VARIABLES = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "DYLD_FALLBACK_LIBRARY_PATH", "PYTHONHOME")
_NOTICE = host_frame()
PATIENCE_SECONDS = 10.0  # How long a template may take to answer before it is killed.


class Child:
    """The process of one program, or of one session. ``socket`` does not block."""

    def __init__(self, template: "Template", number: int, connection: socket.socket) -> None:
        self.socket = connection
        self.template = template
        self.number = number
        self.gone = template.backend.event()
        self.may_be_made = template.backend.event()  # For a copy: the original may now be told to clone itself.
        self.is_settled = template.backend.event()  # For a copy: it has a pid, or will never have one.
        self.pid = 0
        self._has_notice = False
        self.is_stopped = False
        self.exit_code: int | None = None  # Stays None if the template died first, and took the child along.

    def give_notice(self) -> None:
        if not self._has_notice:  # Once, so that the socket has room for it.
            self._has_notice = True
            with contextlib.suppress(OSError):  # It has died, as its program will find.
                self.socket.send(_NOTICE, NO_SIGPIPE)

    def stop(self) -> None:
        """Kill it, and leave the socket open for whoever is reading."""
        if not self.is_stopped:
            self.is_stopped = True
            self.template.request(REAP, self.number)

    def kill(self) -> None:
        self.stop()
        if self.socket.fileno() >= 0:
            self.template.backend.close_socket(self.socket)

    async def reap(self) -> None:
        """Kill it and wait until it is gone. Shielded, and bounded by `PATIENCE_SECONDS`."""
        self.kill()
        backend = self.template.backend
        with backend.cancel_scope(deadline=backend.now() + PATIENCE_SECONDS, shield=True) as patience:
            await self.gone.wait()
        if patience.cancelled_caught:
            self.template.kill()


class Template:
    """Starts the process. `serve` must then run, until the process has ended."""

    def __init__(self, config: SandboxConfig, backend: Backend) -> None:
        self.backend = backend
        self.started = backend.event()
        self.error: str | None = None
        self.alive = True
        self.installed = InstalledFiles(b"{}")
        self.deployment: Deployment = {}
        self._config = config
        self._children: dict[int, Child] = {}
        self._forks = 0
        self._unsent: collections.deque[tuple[bytes, socket.socket | None]] = collections.deque()
        self._lifetime = backend.cancel_scope(shield=True)
        self._control, theirs = socket.socketpair()
        settings = settings_of(config)
        path = [*map(os.path.abspath, sys.path), *folders_of(["dsh_sandbox", *settings["preload"]])]
        boot_arguments = json.dumps([theirs.fileno(), path, settings])
        loader = {name: os.environ[name] for name in _LOADER_VARIABLES if name in os.environ}
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-s", "-P", "-S", "-X", "utf8", "-c", _BOOT, boot_arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    env={**loader, "PYTHONHASHSEED": "0"},  # Sets have one order in every process. -I would ignore it.
                    cwd="/",
                    start_new_session=True,  # Ctrl-C is for the host, which drains.
                )
            except BaseException:
                self._control.close()
                raise
        self._control.setblocking(False)

    def fork(self, *, spare: bool) -> Child:
        """Ask for a child. Its socket can be written to at once, before the child exists."""
        return self._ask_for_child(FORK_SPARE if spare else FORK, 0)

    def order_copy(self, original: Child) -> Child:
        """Do the host's first part of `dsh_sandbox.copies`."""
        return self._ask_for_child(COPY, original.number)

    def _ask_for_child(self, operation: bytes, original: int) -> Child:
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self._forks = (self._forks + 1) % 2**32
        child = self._children[self._forks] = Child(self, self._forks, ours)
        self.request(operation, child.number, theirs, original)
        return child

    def request(
        self, operation: bytes, number: int, attachment: socket.socket | None = None, original: int = 0
    ) -> None:
        if self.alive:
            self._unsent.append((REQUEST.pack(operation, number, original), attachment))
            self._send()

    def close(self) -> None:
        """Have it end its children and exit. One that is still loading has none, and is not waited for."""
        if not self.started.is_set():
            self.kill()
        elif self.alive:
            self._lifetime.deadline = self.backend.now() + PATIENCE_SECONDS
            with contextlib.suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        self._lifetime.cancel()

    async def serve(self, on_started: Callable[[], None]) -> None:
        """Read replies. Shielded, since cancelled programs still need their children reaped."""
        buffer = b""
        try:
            with self._lifetime, contextlib.suppress(ConnectionError):
                while True:
                    await self.backend.wait_readable(self._control)
                    try:
                        data = self._control.recv(65536)
                    except BlockingIOError:
                        continue
                    if not data:
                        break
                    buffer = self._take_replies(buffer + data, on_started)
                    self._send()  # Each reply means that a request has left the socket's buffer.
        finally:
            self._bury()

    def _take_replies(self, buffer: bytes, on_started: Callable[[], None]) -> bytes:
        while len(buffer) >= REPLY.size:
            operation, number, answer = REPLY.unpack_from(buffer)
            end = REPLY.size + (answer if operation in (HELLO, INDEX, VERSIONS) else 0)
            if len(buffer) < end:
                break
            attached, buffer = buffer[REPLY.size : end], buffer[end:]
            if operation == INDEX:
                self.installed = InstalledFiles(attached)
            elif operation == VERSIONS:
                self.deployment = deployment_of(self._config, json.loads(attached))
            elif operation == HELLO and attached:
                self.error = attached.decode(errors="replace")
            elif operation == HELLO:
                self._take_complaint()
                self.started.set()
                on_started()
            elif operation in (COPY, COPIED):
                child = self._children[number]
                child.may_be_made.set()
                if operation == COPIED or not answer:
                    child.pid = answer
                    child.is_settled.set()
            elif operation == REAP:
                child = self._children.pop(number)
                child.exit_code = answer
                child.gone.set()
        return buffer

    def _send(self) -> None:
        with contextlib.suppress(OSError):  # The buffer is full, or `serve` is about to see the end.
            while self._unsent:
                request, attachment = self._unsent[0]
                if attachment is None:
                    self._control.send(request, NO_SIGPIPE)
                else:  # Not with `socket.send_fds`, which drops its flags.
                    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", attachment.fileno()))
                    self._control.sendmsg([request], [rights], NO_SIGPIPE)
                    attachment.close()
                self._unsent.popleft()

    def _take_complaint(self) -> str:
        """What the loader or the interpreter wrote before our own code could speak. Closes the pipe."""
        assert self._process.stderr is not None
        with self._process.stderr as pipe:
            os.set_blocking(pipe.fileno(), False)
            return (pipe.read() or b"")[-2000:].decode(errors="replace").strip()

    def _bury(self) -> None:
        self.alive = False
        self.backend.close_socket(self._control)
        with contextlib.suppress(OSError):  # With its group, as a copy that is under way would outlive it.
            os.killpg(self._process.pid, signal.SIGKILL)
        code = self._process.wait()
        if not self.started.is_set():
            complaint = self._take_complaint()
            self.error = self.error or f"its process ended with code {code}{complaint and f': {complaint}'}"
            self.started.set()
        for _, attachment in self._unsent:
            if attachment is not None:
                attachment.close()
        for child in self._children.values():
            for event in (child.gone, child.may_be_made, child.is_settled):
                event.set()
        self._children.clear()
