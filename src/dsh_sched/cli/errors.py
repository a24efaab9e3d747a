"""The fault that is the user's to fix."""

import sys

from .escaping import escape


class InputError(Exception):
    """A file, flag or setting is wrong. The command prints the message, with no traceback, and exits with 2."""


def complain(message: str) -> None:
    print(f"dsh-sched: {escape(message)}", file=sys.stderr)
