"""What `LeasedStore` needs of a database: a few statements, with no decisions in them."""

import abc
import hashlib
import secrets
from collections.abc import Sequence
from typing import NamedTuple, Self

from .interface import StoreError

FORMAT_VERSION = 1


def encode(text: str) -> bytes:
    """Names are stored as bytes, since no database's text holds both NUL and lone surrogates."""
    return text.encode("utf-8", "surrogatepass")


def decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def key_of(data: bytes) -> bytes:
    """Indexes hold digests, so that a name may have any length."""
    return hashlib.sha256(data).digest()[:16]


def new_id() -> int:
    return secrets.randbits(63)


class Address(NamedTuple):
    key: bytes
    scope_key: bytes
    scope: bytes
    name: bytes

    @classmethod
    def of(cls, scope: str, name: str) -> Self:
        scope_key = key_of(encode(scope))
        return cls(key_of(scope_key + encode(name)), scope_key, encode(scope), encode(name))


class Head(NamedTuple):
    """A record's row. ``checksum`` is that of its last entry, and ``is_held`` says that its holder is live."""

    id: int
    token: int | None
    holder: int | None
    length: int
    checksum: int
    is_held: bool


class Entry(NamedTuple):
    key: bytes
    seq: int
    checksum: int
    data: bytes


class Append(NamedTuple):
    """It applies only if the record has this ``token`` and ``old_length``."""

    key: bytes
    token: int
    old_length: int
    length: int
    checksum: int
    summary: bytes | None
    entries: list[Entry]


class Database(abc.ABC):
    """One connection, made again when needed, and used by one thread at a time. Faults are `StoreError`.

    Doing any of these twice is as doing it once, so that it may be tried again when its answer was lost.
    """

    exit_delay = 0.0
    """For how many seconds a holder may still seem live after its process has ended."""

    file_patterns: tuple[str, ...] = ()
    """Glob patterns for the files that the database has on this machine."""

    def __init__(self, label: str, lease: float) -> None:
        self.label = label
        self.lease = lease
        self.holder = new_id()
        self.is_closed = False

    @abc.abstractmethod
    def connect(self) -> None:
        """Make the tables, or check their format."""

    @abc.abstractmethod
    def head(self, key: bytes) -> Head | None: ...

    @abc.abstractmethod
    def create(self, address: Address, token: int) -> None:
        """Add a record that is held under the token, unless there is one."""

    @abc.abstractmethod
    def take(self, key: bytes, old_token: int | None, token: int) -> None:
        """Hold the record under the token, if it still has the old one."""

    @abc.abstractmethod
    def entries(self, key: bytes) -> list[Entry]: ...

    @abc.abstractmethod
    def append(self, appends: Sequence[Append]) -> set[int]:
        """Commit those that apply, in one transaction and to the disk. Returns their tokens."""

    @abc.abstractmethod
    def renew(self, tokens: dict[bytes, int]) -> None:
        """Extend the lease of each record that still has its token."""

    @abc.abstractmethod
    def release(self, tokens: dict[bytes, int]) -> None:
        """Free each record that still has its token."""

    @abc.abstractmethod
    def delete(self, key: bytes, token: int) -> bool:
        """Remove the record, if it has the token. Returns whether it had."""

    @abc.abstractmethod
    def summaries(self, scope_key: bytes) -> list[tuple[bytes, bytes, bool]]:
        """The name, the summary and whether its holder is live, of each record, oldest first."""

    @abc.abstractmethod
    def scopes(self) -> list[bytes]: ...

    @abc.abstractmethod
    def close(self) -> None:
        """Free everything. Unless ``is_closed`` is set, the next use connects again."""

    @abc.abstractmethod
    def before_fork(self) -> None:
        """Drop what a child must not inherit."""

    @abc.abstractmethod
    def after_fork_in_child(self) -> None:
        """Drop, without disturbing the parent, whatever would make it seem live after its death."""

    def error(self, cause: str) -> StoreError:
        return StoreError(f"the store {self.label} {cause}")

    def check_open(self) -> None:
        if self.is_closed:
            raise self.error("is closed")

    def check_version(self, version: int) -> None:
        if version > FORMAT_VERSION:
            raise self.error(f"has format {version}, which is newer than {FORMAT_VERSION}; upgrade dsh-sched")
        if version != FORMAT_VERSION:
            raise self.error("is damaged: it has no format version")
