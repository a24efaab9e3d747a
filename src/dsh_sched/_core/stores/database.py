"""What `LeasedStore` needs of a database, and the statements about records that both databases share.

A transaction is a list of statements that are sent together, so no client ever holds a lock while it decides. What must
decide as it goes, an append and an exchange of locks, each database does in its own way.
"""

import abc
import hashlib
import secrets
import time
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from .index import AgentPath, Item, StoredState, path_of
from .interface import StoreError
from .locks import Exchange, Ticket

FORMAT_VERSION = 2
MAX_PATH_DEPTH = 100  # PostgreSQL cannot index the place of a much deeper path.
LISTED: tuple[Literal["never", "unheld", "always"], ...] = ("never", "unheld", "always")  # As numbered in a row.

Statement: TypeAlias = tuple[str, Mapping[str, object]]  # SQL with :names, and their values.
Rows: TypeAlias = list[Any]
Mode: TypeAlias = Literal["read", "write", "sync"]  # A crash may undo a "write", but nothing before a later "sync".


def encode(text: str) -> bytes:
    """Names are stored as bytes, since no database's text holds both NUL and lone surrogates."""
    return text.encode("utf-8", "surrogatepass")


def key_of(data: bytes) -> bytes:
    """Indexes hold digests, so that a name may have any length."""
    return hashlib.sha256(data).digest()[:16]


def place_of(path: AgentPath) -> bytes:
    """The digests of a path's names, in a row. So all that is at or below an agent is one range of an index."""
    return b"".join(key_of(encode(name)) for name in path[:MAX_PATH_DEPTH])


def new_id() -> int:
    return secrets.randbits(63)


class Address(NamedTuple):
    key: bytes
    scope_key: bytes
    scope: bytes
    name: bytes
    place: bytes | None

    @classmethod
    def of(cls, scope: str, name: str) -> Self:
        scope_key, path = key_of(encode(scope)), path_of(scope)
        place = None if path is None else place_of(path)
        return cls(key_of(scope_key + encode(name)), scope_key, encode(scope), encode(name), place)


class Head(NamedTuple):
    """A record's row. ``checksum`` is that of its last entry."""

    id: int
    token: int | None
    holder: int | None
    length: int
    checksum: int


class Entry(NamedTuple):
    seq: int
    checksum: int
    data: bytes


class ItemRow(NamedTuple):
    id_key: bytes
    id: bytes
    shown: bytes
    asked_at: float
    expires_at: float | None
    listed: int

    @classmethod
    def of(cls, item: Item) -> Self:
        item_id, listed = encode(item.id), LISTED.index(item.listed)
        return cls(key_of(item_id), item_id, item.shown, item.asked_at, item.expires_at, listed)


class Append(NamedTuple):
    """It applies only if the record has this ``token`` and ``old_length``. ``settled`` has the keys of items' ids."""

    address: Address
    token: int
    old_length: int
    length: int
    checksum: int
    summary: bytes | None
    entries: list[Entry]
    updated: float
    state: StoredState | None
    opened: list[ItemRow]
    settled: list[bytes]


class Database(abc.ABC):
    """One connection, made again when needed, and used by one thread at a time. Faults are `StoreError`.

    Doing any of these twice is as doing it once, so that it may be tried again when its answer was lost.
    """

    exit_delay = 0.0
    """For how many seconds a holder may still seem live after its process has ended."""

    file_patterns: tuple[str, ...] = ()
    """Glob patterns for the files that the database has on this machine."""

    is_held: str
    """SQL for whether a record has a live holder."""

    expiry: str
    """SQL for the end of a lease of ``:lease`` seconds that begins now."""

    mode_of_holds: Mode
    """How a record is taken. That must be on the disk if a holder can outlive a crash of the database."""

    unless_locked = ""
    """What makes a ``SELECT`` within an ``UPDATE`` pass over the rows that another transaction is changing."""

    def __init__(self, label: str, lease: float) -> None:
        self.label = label
        self.lease = lease
        self.holder = new_id()
        self.is_closed = False

    @abc.abstractmethod
    def connect(self) -> None:
        """Make the tables, or check their format and bring it up to date."""

    @abc.abstractmethod
    def another(self, *, is_for_bulk: bool) -> "Database":
        """A further connection to a database that is connected. It holds nothing, and is made at its first use."""

    @abc.abstractmethod
    def transact(self, mode: Mode, statements: Sequence[Statement]) -> list[Rows]:
        """Run the statements in one transaction, and return the rows of each."""

    @abc.abstractmethod
    def show_life(self) -> None:
        """Let others see that this holder lives. This comes before it holds anything."""

    @abc.abstractmethod
    def append(self, appends: Sequence[Append]) -> set[int]:
        """Commit those that apply, in one transaction and to the disk. Returns their tokens."""

    @abc.abstractmethod
    def exchange(self, owner: int, turn: int, asking: Sequence[Ticket], leaving: Collection[int] | None) -> Exchange:
        """See `Locker.exchange`. An owner's turns rise. If ``leaving`` is `None`, all of its tickets leave."""

    @abc.abstractmethod
    def compact(self) -> None:
        """Make the bytes of what has been deleted leave the database's files, if that is ours to do."""

    @abc.abstractmethod
    def close(self) -> None:
        """Free everything. Unless ``is_closed`` is set, the next use connects again."""

    @abc.abstractmethod
    def before_fork(self) -> None:
        """Drop what a child must not inherit."""

    @abc.abstractmethod
    def after_fork_in_child(self) -> None:
        """Drop, without disturbing the parent, whatever would make it seem live after its death."""

    def select(self, query: str, **parameters: object) -> Rows:
        return self.transact("read", [(query, parameters)])[0]

    def head(self, key: bytes) -> Head | None:
        rows = self.select(
            "SELECT id, token, holder, length, checksum FROM dsh_sched_records WHERE key = :key", key=key
        )
        return Head(*rows[0]) if rows else None

    def take(self, address: Address, token: int, own_token: int, *, create: bool) -> tuple[Head, int | None] | None:
        """Hold the record under the token, unless it has a live holder. Returns its row and the size of its entries.

        A row that names this holder, but not its ``own_token``, is left from a release that failed.
        """
        self.show_life()
        values = {**address._asdict(), "token": token, "own_token": own_token, "holder": self.holder}
        values |= {"lease": self.lease, "now": time.time()}
        insert = f"""
            INSERT INTO dsh_sched_records (key, scope_key, scope, name, place, token, holder, expires, created, updated)
            SELECT :key, :scope_key, :scope, :name, :place, :token, :holder, {self.expiry}, :now, :now
            WHERE NOT EXISTS (SELECT 1 FROM dsh_sched_records WHERE key = :key) ON CONFLICT DO NOTHING"""
        update = f"""
            UPDATE dsh_sched_records SET token = :token, holder = :holder, expires = {self.expiry}
            WHERE key = :key AND CASE WHEN holder = :holder THEN token NOT IN (:token, :own_token)
                ELSE NOT {self.is_held} END"""
        select = """
            SELECT id, token, holder, length, checksum,
                (SELECT sum(length(data)) FROM dsh_sched_entries WHERE key = :key)
            FROM dsh_sched_records WHERE key = :key"""
        queries = [insert, update, select] if create else [update, select]
        rows = self.transact(self.mode_of_holds, [(query, values) for query in queries])[-1]
        return (Head(*rows[0][:-1]), rows[0][-1]) if rows else None

    def entries(self, key: bytes) -> list[Entry]:
        rows = self.select("SELECT seq, checksum, data FROM dsh_sched_entries WHERE key = :key ORDER BY seq", key=key)
        return [Entry(seq, checksum, self.checked_bytes(data)) for seq, checksum, data in rows]

    def renew(self, tokens: Collection[int]) -> None:
        """Extend the lease of each record that still has its token. One that is being appended to needs none of it."""
        query = f"""
            UPDATE dsh_sched_records SET expires = {self.expiry} WHERE key IN (
                SELECT key FROM dsh_sched_records
                WHERE holder = :holder AND token IN ({", ".join(map(str, tokens))}) {self.unless_locked})"""
        self.transact("write", [(query, {"holder": self.holder, "lease": self.lease})])

    def release(self, tokens: dict[bytes, int]) -> None:
        """Free each record that still has its token."""
        query = "UPDATE dsh_sched_records SET token = NULL, holder = NULL WHERE key = :key AND token = :token"
        self.transact("write", [(query, {"key": key, "token": token}) for key, token in tokens.items()])

    def delete(self, keys: Sequence[bytes], condition: str, **values: object) -> set[bytes]:
        """Remove those of the records that meet the condition, with all that is theirs. Returns those that remain."""
        listed, its_values = as_list(keys)
        remaining = f"SELECT key FROM dsh_sched_records WHERE key IN {listed}"
        queries = [
            f"DELETE FROM dsh_sched_records WHERE key IN {listed} AND {condition}",
            f"DELETE FROM dsh_sched_items WHERE key IN {listed} AND key NOT IN ({remaining})",
            f"DELETE FROM dsh_sched_entries WHERE key IN {listed} AND key NOT IN ({remaining})",
            remaining,
        ]
        return {key for (key,) in self.transact("sync", [(query, values | its_values) for query in queries])[-1]}

    def checked_bytes(self, value: object) -> bytes:
        """SQLite does not enforce a column's type."""
        if not isinstance(value, bytes):
            raise self.error(f"is damaged: it has a value of type {type(value).__name__} in place of bytes")
        return value

    def decode(self, name: object) -> str:
        try:
            return self.checked_bytes(name).decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            raise self.error(f"is damaged: {name!r} is no name") from None

    def checked_summary(self, name: str, stored: object) -> bytes:
        summary = self.checked_bytes(stored)[4:]
        if stored != with_checksum(summary):
            raise self.error(f"is damaged: the summary of {name!r} fails its checksum")
        return summary

    def error(self, cause: str) -> StoreError:
        return StoreError(f"the store {self.label} {cause}")

    def check_open(self) -> None:
        if self.is_closed:
            raise self.error("is closed")

    def check_version(self, version: int) -> None:
        if version > FORMAT_VERSION:
            raise self.error(f"has format {version}, which is newer than {FORMAT_VERSION}; upgrade dsh-sched")
        if version < 1:
            raise self.error("is damaged: it has no format version")


def as_list(keys: Sequence[bytes]) -> tuple[str, dict[str, object]]:
    """SQL for a list of a few hundred keys at most, and its values."""
    values: dict[str, object] = {f"k{number}": key for number, key in enumerate(keys)}
    return f"({', '.join(f':{name}' for name in values)})", values


def with_checksum(summary: bytes) -> bytes:
    """A summary as it is stored. That of a new record, four zero bytes, is the empty one."""
    return zlib.crc32(summary).to_bytes(4, "big") + summary
