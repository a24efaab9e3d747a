"""What a program ran on. It is stored with a record, so that a worker that cannot replay it can say what differs."""

import re
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

from .config import SandboxConfig
from .frames import Failed

Deployment: TypeAlias = Mapping[str, Any]

FILE_ACCESS = "access to files"
_LIMITS = (
    "cpu_ms",
    "wall_ms",
    "memory_mb",
    "max_output_bytes",
    "max_frame_bytes",
    "max_pending_sub_calls",
    "max_sub_calls",
    "confinement",
)
# A program can catch an overrun of these, and go on with other variables and the same recorded calls.
_CATCHABLE_LIMITS = ("memory_mb", "max_sub_calls")
# The ways to survive a lack of memory. A failed write of a file reports one as an OSError.
_CATCHES_MEMORY_ERROR = re.compile(r"except\s*:|[Ee]xception|(Memory|OS|IO)Error|finally|exit__")
_MAX_DIFFERENCES = 12
_FAILURES = {
    "diverged": "went another way",
    "exception": "raised an exception",
    "timeout": "used up its CPU budget",
    "wall": "used up its wall-clock budget",
    "memory": "used up its memory budget",
}


class CannotReplay(RuntimeError):
    """This worker cannot replay a record. Nothing has run, and the record is whole for a worker that can."""


def deployment_of(config: SandboxConfig, packages: Mapping[str, str]) -> Deployment:
    return {
        "Python": sys.version.partition(" ")[0],
        **{name: getattr(config, name) for name in _LIMITS},
        **{f"the package {name}": version for name, version in packages.items()},
    }


def may_catch_memory_error(source: str) -> bool:
    """Judged by its words, so it is also true of many a program that cannot."""
    return _CATCHES_MEMORY_ERROR.search(source) is not None


def why_limits_forbid_replay(then: Deployment, now: Deployment, *, may_have_caught: bool) -> str | None:
    """Why a replay could leave other variables unnoticed, as the rest of a sentence whose subject is the program.

    Under a lower limit it may catch an overrun that it never met. With more memory it may miss one that it caught.
    """
    for name in _CATCHABLE_LIMITS:
        was = then.get(name)
        if isinstance(was, int) and (now[name] < was or (now[name] > was and name == "memory_mb" and may_have_caught)):
            return f"could leave other variables under this worker's limits: {name} was {was} and is {now[name]}."
    return None


def why_not_replayed(failure: Failed, then: Deployment | None, now: Deployment) -> str:
    """How the replay ended and what differs, as the rest of a sentence whose subject is the program."""
    ending = f"{_FAILURES.get(failure.kind, 'lost its process')} when it was replayed"
    if failure.kind == "diverged" and failure.detail:  # A large file has changed, which says enough.
        return f"{ending}: {failure.detail}"
    if then is None:
        return f"{ending}. Its record is from dsh-sched 0.1.0, and needs the Python and the packages that it ran on."
    differences = [
        f"{name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}"
        for name in {**then, **now}
        if then.get(name) != now.get(name) and name != FILE_ACCESS  # A replay is given the access that it had.
    ]
    if len(differences) > _MAX_DIFFERENCES:
        differences[_MAX_DIFFERENCES:] = [f"and {len(differences) - _MAX_DIFFERENCES} more"]
    if not differences:
        return f"{ending}, on the same Python, packages and limits."
    return f"{ending}. What differs here: {'; '.join(differences)}."
