"""Which names below the root are hidden, and which are read-only.

A rule that matches a folder covers all below it. Names are compared folded, since some file systems ignore case
and Unicode form. `Root` asks about the name that a path leads to as well as the path as it was written, so a link
is no way round a rule. A move is a read, a write and a removal of each file, and only that can make a hard link,
between two names that may both be changed.
"""

import contextlib
import fnmatch
import functools
import glob
import os
import re
import site
import sys
import sysconfig
import time
import unicodedata
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from ._glob import GENERATED

HIDDEN = (
    ".env", ".env.*", ".env-*", ".env_*", ".env~", "*.env", ".envrc", ".dev.vars",
    "!.env*.example", "!.env*.sample", "!.env*.template", "!example.env", "!sample.env",
    ".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker/config.json", ".config/gcloud", ".config/gh",
    ".netrc", ".npmrc", ".pypirc", ".pgpass", ".my.cnf", ".git-credentials", ".htpasswd", ".vault-token",
    ".cargo/credentials*", "credentials.json", ".credentials.json", "client_secret*.json", "service[-_]account*.json",
    "secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml", "*.tfstate", "*.tfstate.*",
    "id_rsa", "id_dsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk",
    "*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.kdbx",
)  # fmt: skip
READ_ONLY = (".git", ".hg", ".svn", ".venv", "pyvenv.cfg", "conda-meta")

DRAFT = re.compile(r"(^|/)\.dsh-[0-9a-f]{16}\.tmp$")  # The name of a file while it is being written.
_DEFAULTS = "..."
# A folder that holds one of these is an environment, and is read-only if that is.
_MARKS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_PARTS_OF_AN_ENVIRONMENT = ("bin", "include", "lib", "lib64")

_IS_OWN = "belongs to the runtime that runs these tools, as its store, logs and settings do, so no file tool can use it"
_IS_CODE = "is read-only, as it belongs to code that the host runs: Python, or a preloaded or tool module"
_IS_HIDDEN = (
    "is hidden, as files that match {!r} may hold secrets; only the user can lift that, with the setting hidden"
)
_IS_READ_ONLY = "is read-only, as {}; only the user can lift that, with the setting read_only"

_Parts: TypeAlias = tuple[str, ...]


def folded(name: str) -> str:
    if name.isascii():
        return name.lower()
    visible = "".join(character for character in name if unicodedata.category(character) != "Cf")
    return unicodedata.normalize("NFD", visible).casefold()


class _Patterns:
    """A pattern matches at any depth unless it begins with a slash. One that begins with ``!`` is an exception."""

    def __init__(self, patterns: Iterable[str]) -> None:
        listed = list(patterns)
        exceptions = [pattern[1:] for pattern in listed if pattern.startswith("!")]
        self._exceptions = _Patterns(exceptions) if exceptions else None
        self._rules = [(pattern, _parts_of(pattern)) for pattern in listed if not pattern.startswith("!")]
        self._covering_folder = functools.lru_cache(maxsize=256)(self.covering)
        # Nearly every name matches no rule, and its last part tells so at once.
        leaves = {parts[-1] for _, parts in self._rules if parts}
        self._leaf = re.compile("|".join(["(?!)", *map(fnmatch.translate, {*leaves, *map(glob.escape, leaves)})]))

    def match(self, parts: _Parts) -> str | None:
        """The pattern that matches this very name, whatever the folders above it do."""
        if (parts and not self._leaf.match(parts[-1])) or (self._exceptions and self._exceptions.match(parts)):
            return None
        for pattern, wanted in self._rules:
            tail = parts if pattern.startswith("/") else parts[-len(wanted) :]
            if len(tail) == len(wanted) and _begins_with(tail, wanted):
                return pattern
        return None

    def covering(self, parts: _Parts) -> str | None:
        """The pattern that matches the name, or a folder above it."""
        if not self._rules:
            return None
        return (self._covering_folder(parts[:-1]) if parts else None) or self.match(parts)


class Protection:
    """The rules of one workspace. Its methods may be called from several threads."""

    def __init__(self, root: str, hidden: Iterable[str] | None, read_only: Iterable[str] | None) -> None:
        self.root = root
        self.hidden = _Patterns(_checked("hidden", hidden, HIDDEN))
        self.read_only = _Patterns(_checked("read_only", read_only, READ_ONLY))
        self.scan: tuple[int, object, dict[tuple[int, int], str]] = (0, None, {})  # See `Rules.hidden_twin`.
        self._links: tuple[int | None, list[str]] = (None, [])

    def links_at_the_top(self) -> list[str]:
        """The symbolic links in the root itself. The folder is listed again only when it may have changed."""
        with contextlib.suppress(OSError):
            changed = os.stat(self.root).st_ctime_ns
            if changed != self._links[0]:
                is_settled = _is_past(changed, time.time_ns())
                with os.scandir(self.root) as entries:
                    self._links = (
                        changed if is_settled else None,
                        [each.name for each in entries if each.is_symlink()],
                    )
        return self._links[1]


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
            (_parts_of(os.path.relpath(os.path.realpath(os.path.join(self._root, link)), self._root)), link)
            for link in protection.links_at_the_top()
            if protection.hidden.match(_parts_of(link)) or protection.read_only.match(_parts_of(link))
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
        return _IS_READ_ONLY.format("it is in a virtual environment") if self._is_in_an_environment(name) else None

    def hidden_twin(self, status: os.stat_result) -> str | None:
        """A hidden name of the same file, which a hard link gives it.

        The root is searched for these, and again only for a file that has gained a name since.
        """
        if status.st_nlink < 2:
            return None
        scanned, own, twins = self._protection.scan
        if own is not self._own or not _is_past(status.st_ctime_ns, scanned):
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

    def _spellings(self, name: str) -> list[_Parts]:
        parts = _parts_of(name)
        if not self._aliases:
            return [parts]
        aliases = [(target, link) for target, link in self._aliases if target and parts[: len(target)] == target]
        return [parts, *((folded(link), *parts[len(target) :]) for target, link in aliases)]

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


def _checked(option: str, patterns: Iterable[str] | None, defaults: tuple[str, ...]) -> list[str]:
    listed = [_DEFAULTS] if patterns is None else list(patterns)
    if isinstance(patterns, str) or not all(isinstance(pattern, str) for pattern in listed):
        raise TypeError(f"{option} must be a list of patterns, not {patterns!r}")
    checked: list[str] = []
    for pattern in listed:
        sign, rest = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
        rest = rest.removeprefix("**/").removesuffix("/**")
        rest = rest[1:] if rest.startswith("./") else rest
        if not _parts_of(rest) or ".." in _parts_of(rest) or "**" in rest or re.search(r"\{.*,.*\}", rest):
            raise ValueError(
                f"{option} cannot have {pattern!r}: a pattern is a name or a path below the root, with *, ? and [...]"
            )
        checked += defaults if pattern == _DEFAULTS else [sign + rest]
    return checked


def _parts_of(name: str) -> _Parts:
    return tuple([part for part in folded(name).split("/") if part not in ("", ".")])


def _begins_with(parts: _Parts, wanted: _Parts) -> bool:
    """Whether the two agree as far as both go. A part stands for itself too, as in ``[id].tsx``."""
    return all(part == each or fnmatch.fnmatchcase(part, each) for part, each in zip(parts, wanted, strict=False))


def _is_past(changed_ns: int, now_ns: int) -> bool:
    """A file system's clock is coarse, so a later change may bear the same time as a recent one."""
    return changed_ns < now_ns - 2 * 10**9


@functools.lru_cache(maxsize=64)
def _reserved_below(root: str, reserved: tuple[tuple[str, bool], ...]) -> tuple[_Patterns, _Patterns]:
    """The runtime's own files, and the code that it runs, as patterns that start at the root."""
    logins = glob.escape(os.path.realpath(os.path.expanduser("~/.dsh-sched")))
    top = _parts_of(root)
    own: list[str] = []
    code: list[str] = []
    for pattern, is_readable in (*reserved, (logins, False), *((path, True) for path in _python())):
        if _begins_with(top, _parts_of(pattern)):
            (code if is_readable else own).append("/" + "/".join(_parts_of(pattern)[len(top) :]))
    return _Patterns(own), _Patterns(code)


@functools.cache
def _python() -> list[str]:
    """Where this Python keeps its code. Its prefix will not do, as that may be ``/usr``, with projects below."""
    import dsh_sandbox
    import dsh_sched

    paths = [sysconfig.get_path(kind) for kind in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")]
    paths += [sys.executable, *site.getsitepackages(), site.getusersitepackages()]
    paths += [*dsh_sched.__path__, *dsh_sandbox.__path__]
    return [glob.escape(os.path.realpath(path)) for path in paths if path]
