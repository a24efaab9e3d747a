"""Watching processes without a race.

Any process may end between two questions about it, and pids wrap round within one run of the tests, so their order
means nothing.
"""

import contextlib

import psutil


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != "zombie"
    return False


def kill(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()


def templates():
    """This process's sandbox templates."""
    found = []
    for process in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * ("dsh_sandbox.boot" in " ".join(process.cmdline()))
    return found


def sandboxed():
    """All that those templates have forked: spares, programs, sessions and copies."""
    found = []
    for template in templates():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += template.children(recursive=True)
    return found
