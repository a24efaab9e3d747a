"""Keeps standard output for the command's own answer."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TextIO


@contextlib.contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Yield the only way to standard output. What a tool or its subprocess prints goes to standard error.

    That lasts until the process ends, since a thread or an ``atexit`` hook of a user's tool can print late.
    """
    sys.stdout.flush()
    with open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as output:
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        yield output
