"""The warm process that children are forked from. It sees no program and no tool's data.

It alone kills and reaps its children, and only on request, so that no pid is ever used after its release.
Meanwhile it keeps the gate. When the host's socket closes, it ends them all and exits.
"""

import contextlib
import gc
import json
import os
import signal
import socket
import sys
import time
import traceback
import warnings

from . import child, clocks, entropy, files, limits, loop, packages, sqlite, stalls, threads, versions
from .copies import Copies, reap
from .gate import Gate
from .kernel import Kernel
from .library import MODULES, Library
from .wire import (
    COPIED,
    COPY,
    EXIT_STUCK,
    FORK_SPARE,
    HELLO,
    INDEX,
    MAX_THREADS,
    REAP,
    REPLY,
    REQUEST,
    VERSIONS,
    Settings,
)


def main(descriptor: int, settings: Settings) -> None:
    control = socket.socket(fileno=descriptor)
    os.dup2(1, 2)  # Until now it led to the host, for the cause of a failed start. Standard output is the null device.
    children: dict[int, int] = {}
    has_started = False
    try:
        try:
            inheritance, unused = _prepare(control, settings)
        except BaseException as error:
            why = "".join(traceback.format_exception_only(error)).strip()[:2000].encode(errors="replace")
            control.sendall(REPLY.pack(HELLO, 0, len(why)) + why)
            return
        control.sendall(REPLY.pack(HELLO, 0, 0))
        has_started = True
        _serve(control, inheritance, unused, children)
    finally:
        for pid in children.values():
            reap(pid)
        if has_started:  # A copy that is under way has no number yet, but cannot leave this process group.
            os.killpg(0, signal.SIGKILL)
        os._exit(0)


def _prepare(control: socket.socket, settings: Settings) -> tuple[child.Inheritance, child.Unused]:
    # Dispositions and masks survive exec, and the host's would disable the budgets or the reaping.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGVTALRM, signal.SIGXCPU):
        signal.signal(number, signal.SIG_DFL)
    limits.forbid_core_dumps()
    clocks.install()
    entropy.install()
    threads.install()
    library, is_native = _load(control, settings)
    if settings["preload"] and settings["confinement"] == "kernel":
        limits.forbid_shared_memory()
    threads.forbid()
    loop.install()
    sqlite.install()
    sys.orig_argv.clear()
    warnings.filterwarnings("ignore", "coroutine 'tools", RuntimeWarning)
    kernel = Kernel(is_native=is_native and settings["confinement"] == "kernel")
    if kernel.is_native:
        from . import native  # Only for 64-bit Linux.

        native.install(settings["memory_mb"])
    inheritance = child.Inheritance(settings, library, kernel, os.getpid(), limits.address_space())
    _freeze()  # The end of each rehearsal looks at every object that is not frozen.
    for _ in range(20):  # Lets the interpreter specialise the code that every child runs.
        child.rehearse(inheritance)
    unused = child.Unused(inheritance, os.dup(1))  # Each child puts its socket in that descriptor's place.
    sys.path_importer_cache.clear()  # It lists what else is installed.
    _freeze()  # Else a child's first collection would copy every page.
    return inheritance, unused


def _freeze() -> None:
    gc.collect()
    gc.enable()
    gc.freeze()


def _load(control: socket.socket, settings: Settings) -> tuple[Library, bool]:
    """Load the modules, and tell the host which files it may serve. Also says whether a package has compiled code."""
    index = packages.load(settings["preload"], settings["preload_paths"], MODULES)
    tree = json.dumps(index.as_tree()).encode()
    control.sendall(REPLY.pack(INDEX, 0, len(tree)) + tree)
    loaded = json.dumps(versions.of_loaded_packages()).encode()
    control.sendall(REPLY.pack(VERSIONS, 0, len(loaded)) + loaded)
    # A child could not read the zone file again, so its local time is UTC from the start.
    os.environ["TZ"] = "UTC0"
    time.tzset()
    del os.environ["TZ"]
    if settings["confinement"] == "kernel":
        packages.describe_one_processor()
    else:
        packages.do_without_traps()
    files.prepare(index.folders)
    return Library([*settings["preload"], *index.packages]), packages.has_compiled_code(index)


def _serve(
    control: socket.socket, inheritance: child.Inheritance, unused: child.Unused, children: dict[int, int]
) -> None:
    copies = Copies(children, unused.descriptor, lambda number, pid: control.sendall(REPLY.pack(COPIED, number, pid)))
    gate = Gate(control, MAX_THREADS if inheritance.kernel.is_native else 1, copies)
    watch = stalls.Stalls() if inheritance.kernel.is_native else None
    stuck: set[int] = set()
    while True:
        has_request = gate.wait(stalls.INTERVAL_SECONDS if watch else None)
        for pid in watch.find(list(children.values())) if watch else ():
            stuck.add(pid)
            os.kill(pid, signal.SIGKILL)
        if not has_request:
            continue
        request, descriptors, _, _ = socket.recv_fds(control, REQUEST.size, 1)
        if not request:
            return
        operation, number, original = REQUEST.unpack(request)
        answer = 0
        if operation == REAP and number in children:
            pid = children.pop(number)
            answer = reap(pid)
            copies.fail(pid)
            if pid in stuck:
                stuck.remove(pid)
                answer = EXIT_STUCK
        elif operation == COPY and descriptors:
            answer = original in children
            if answer:
                copies.order(children[original], number, descriptors[0])
            else:
                os.close(descriptors[0])
        elif descriptors:
            with contextlib.suppress(OSError):  # Out of processes: the host finds the child's socket closed.
                answer = children[number] = os.fork()
                if answer == 0:
                    try:
                        control.close()
                        child.main(descriptors[0], gate.leave(), inheritance, unused, spare=operation == FORK_SPARE)
                    finally:
                        os._exit(1)
            os.close(descriptors[0])
        control.sendall(REPLY.pack(operation, number, answer))
