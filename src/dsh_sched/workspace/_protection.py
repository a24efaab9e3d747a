"""Which names below the root are hidden, and which are read-only.

A rule that matches a folder covers all below it. Names are compared folded, since some file systems ignore case
and Unicode form. `Root` asks about the name that a path leads to as well as the path as it was written, so a link
is no way round a rule. A move is a read, a write and a removal of each file, and only that can make a hard link,
between two names that may both be changed.
"""

import contextlib
import functools
import glob
import os
import re
import site
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator

from dsh_sandbox.file_names import HIDDEN, Parts, Patterns, begins_with, folded, parts_of

from ._glob import GENERATED
from ._links import ProtectedLinks, is_past

READ_ONLY = (
    ".git", ".hg", ".svn", ".venv", "pyvenv.cfg", "conda-meta",
    "sitecustomize", "sitecustomize.*", "usercustomize", "usercustomize.*",
)  # fmt: skip

DRAFT = re.compile(r"(^|/)\.dsh-[0-9a-f]{16}\.tmp$")  # The name of a file while it is being written.
_DEFAULTS = "..."
# A folder that holds one of these is an environment, and is read-only if that is.
_MARKS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_PARTS_OF_AN_ENVIRONMENT = ("bin", "include", "lib", "lib64")

_IS_OWN = "belongs to the runtime that runs these tools, as its store, logs and settings do, so no file tool can use it"
_IS_CODE = "is read-only, as it belongs to code that the host runs: Python, or a preloaded or tool module"
_IS_PATH_FILE = "is read-only, as Python may run a .pth file in a folder on its path; choose another folder or ending"
_IS_HIDDEN = (
    "is hidden, as files that match {!r} may hold secrets; only the user can lift that, with the setting hidden"
)
_IS_READ_ONLY = "is read-only, as {}; only the user can lift that, with the setting read_only"


class Protection:
    """The rules of one workspace. Its methods may be called from several threads."""

    def __init__(self, root: str, hidden: Iterable[str] | None, read_only: Iterable[str] | None) -> None:
        self.root = root
        self.hidden = Patterns(_checked("hidden", hidden, HIDDEN), with_copies=True)
        self.read_only = Patterns(_checked("read_only", read_only, READ_ONLY))
        self.scan: tuple[int, object, dict[tuple[int, int], str]] = (0, None, {})  # See `Rules.hidden_twin`.
        self.links = ProtectedLinks(
            root, lambda name: self.hidden.concerns(parts_of(name)) or self.read_only.concerns(parts_of(name))
        )


class Rules:
    """A workspace's rules together with the runtime's ``reserved`` files, for the length of one call."""

    def __init__(self, protection: Protection, reserved: tuple[tuple[str, bool], ...]) -> None:
        self._protection = protection
        self._root = protection.root
        self._environments: dict[str, bool] = {}  # By folder.
        self._latest: tuple[str | None, str | None] = None, None  # A search asks about each name several times.
        self._own, self._code = _reserved_below(self._root, reserved)
        # Where ``.env`` or ``.git`` is a link, what it leads to is the thing to protect.
        self._aliases = [
            (parts_of(os.path.relpath(os.path.realpath(os.path.join(self._root, link)), self._root)), link)
            for link in protection.links.names()
        ]

    def why_hidden(self, name: str) -> str | None:
        """The rest of a sentence that begins with the name, or ``None`` if it may be read."""
        if self._latest[0] != name:
            self._latest = name, self._why_hidden(name)
        return self._latest[1]

    def _why_hidden(self, name: str) -> str | None:
        if DRAFT.search(folded(name)):
            return "is a file that a tool has yet to finish"
        for parts in self._spellings(name):
            if self._own.covering(parts):
                return _IS_OWN
            if pattern := self._protection.hidden.covering(parts):
                return _IS_HIDDEN.format(pattern)
        return None

    def why_unchangeable(self, name: str) -> str | None:
        """As `why_hidden`, with ``None`` if it may be changed."""
        if reason := self.why_hidden(name):
            return reason
        for parts in self._spellings(name):
            if pattern := self._protection.read_only.covering(parts):
                return _IS_READ_ONLY.format(f"what matches {pattern!r} may be run by the host")
            if self._code.covering(parts):
                return _IS_CODE
        if folded(name).endswith(".pth") and _is_on_the_path(os.path.join(self._root, os.path.dirname(name))):
            return _IS_PATH_FILE
        return _IS_READ_ONLY.format("it is in a virtual environment") if self._is_in_an_environment(name) else None

    def hidden_twin(self, status: os.stat_result) -> str | None:
        """A hidden name of the same file, which a hard link gives it.

        The root is searched for these, and again only for a file that has gained a name since.
        """
        if status.st_nlink < 2:
            return None
        scanned, own, twins = self._protection.scan
        if own is not self._own or not is_past(status.st_ctime_ns, scanned):
            scanned, twins = time.time_ns(), dict(self._hidden_files())
            self._protection.scan = scanned, self._own, twins
        return twins.get((status.st_dev, status.st_ino))

    def _hidden_files(self) -> Iterator[tuple[tuple[int, int], str]]:
        for folder, below, leaves in os.walk(self._root):
            below[:] = [leaf for leaf in below if leaf not in GENERATED]
            above = os.path.relpath(folder, self._root)
            for name in filter(self.why_hidden, (os.path.normpath(f"{above}/{leaf}") for leaf in leaves)):
                with contextlib.suppress(OSError):
                    status = os.lstat(os.path.join(self._root, name))
                    yield (status.st_dev, status.st_ino), name

    def _spellings(self, name: str) -> list[Parts]:
        parts = parts_of(name)
        if not self._aliases:
            return [parts]
        aliases = [(target, link) for target, link in self._aliases if target and parts[: len(target)] == target]
        return [parts, *((*parts_of(link), *parts[len(target) :]) for target, link in aliases)]

    def _is_in_an_environment(self, name: str) -> bool:
        """Of a root that is an environment itself, as ``python -m venv .`` makes it, only Python's folders count."""
        folder = name.rpartition("/")[0]
        if not folder:
            return folded(name) in _PARTS_OF_AN_ENVIRONMENT and self._is_an_environment(".")
        if folder not in self._environments:
            self._environments[folder] = self._is_an_environment(folder) or self._is_in_an_environment(folder)
        return self._environments[folder]

    def _is_an_environment(self, folder: str) -> bool:
        marks = (mark for mark in _MARKS_OF_AN_ENVIRONMENT if self._protection.read_only.match((mark,)))
        return any(os.path.lexists(os.path.join(self._root, folder, mark)) for mark in marks)


def _is_on_the_path(folder: str) -> bool:
    """Elsewhere a ``.pth`` file is harmless, and is most often a model's weights."""
    return parts_of(folder) in [parts_of(os.path.realpath(entry)) for entry in sys.path]


def _checked(option: str, patterns: Iterable[str] | None, defaults: tuple[str, ...]) -> list[str]:
    listed = [_DEFAULTS] if patterns is None else list(patterns)
    if isinstance(patterns, str) or not all(isinstance(pattern, str) for pattern in listed):
        raise TypeError(f"{option} must be a list of patterns, not {patterns!r}")
    checked: list[str] = []
    for pattern in listed:
        sign, rest = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
        rest = rest.removeprefix("**/").removesuffix("/**")
        rest = rest[1:] if rest.startswith("./") else rest
        if not parts_of(rest) or ".." in parts_of(rest) or re.search(r"\*\*|\{.*,.*\}|[\r\n]", rest):
            raise ValueError(
                f"{option} cannot have {pattern!r}: a pattern is a name or a path below the root, with *, ? and [...]"
            )
        checked += defaults if pattern == _DEFAULTS else [sign + rest]
    return checked


@functools.lru_cache(maxsize=64)
def _reserved_below(root: str, reserved: tuple[tuple[str, bool], ...]) -> tuple[Patterns, Patterns]:
    """The runtime's own files, and the code that it runs, as patterns that start at the root."""
    logins = glob.escape(os.path.realpath(os.path.expanduser("~/.dsh-sched")))
    top = parts_of(root)
    own: list[str] = []
    code: list[str] = []
    for pattern, is_readable in (*reserved, (logins, False), *((path, True) for path in _python())):
        if begins_with(top, parts_of(pattern)):
            (code if is_readable else own).append("/" + "/".join(parts_of(pattern)[len(top) :]))
    return Patterns(own, with_copies=True), Patterns(code)


@functools.cache
def _python() -> list[str]:
    """Where this Python keeps its code. Its prefix will not do, as that may be ``/usr``, with projects below."""
    import dsh_sandbox
    import dsh_sched

    paths = [sysconfig.get_path(kind) for kind in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")]
    paths += [sys.executable, *site.getsitepackages(), site.getusersitepackages()]
    paths += [*dsh_sched.__path__, *dsh_sandbox.__path__]
    return [glob.escape(os.path.realpath(path)) for path in paths if path]
