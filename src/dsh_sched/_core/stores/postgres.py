"""Records in PostgreSQL, which many machines may share.

Every operation is one transaction that is sent whole, and those that write have short answers. So a client that is
frozen holds no lock. Each transaction brings its own settings, so that it works through a pooler and leaves nothing on
the session. Leases are on the server's clock.

A holder that is connected to the server itself also shows a sign of life, which `postgres_schema` describes. Through a
pooler no session is its own, so there the lease alone decides.
"""

import json
import math
import time
from collections.abc import Collection, Mapping, Sequence

import psycopg

from .database import FORMAT_VERSION, Append, Database, Mode, Rows, Statement
from .interface import StoreError
from .locks import Exchange, Ticket
from .migration import migrate, statements_of
from .postgres_connection import Connection, SilenceError, options_of
from .postgres_schema import FORMAT_1, FORMAT_2, LOCK_TIMEOUT, SYNCHRONOUS

_BULK_PATIENCE = 6  # Times that of the other connections.
_MIGRATION_SECONDS = 600.0
_LONGEST_KEEPALIVE = 32_767  # The seconds that Linux allows.
_REST_SECONDS = 1.0  # After a connection has timed out, so that those who are in line do not each wait as long.


def _settings(**values: str) -> Statement:
    return "SELECT " + ", ".join(f"set_config('{name}', {value}, true)" for name, value in values.items()), {}


# The statements are written for certain indexes, which must be used even if the tables have no statistics yet.
_OFF = "'off'"
_PLANS = {"jit": _OFF, "enable_seqscan": _OFF, "enable_bitmapscan": _OFF}
_SETTINGS: dict[Mode, Statement] = {
    "read": _settings(**_PLANS, enable_sort=_OFF, enable_hashjoin=_OFF, enable_mergejoin=_OFF),
    "write": _settings(**_PLANS, lock_timeout=LOCK_TIMEOUT, synchronous_commit=_OFF),
    "sync": _settings(**_PLANS, lock_timeout=LOCK_TIMEOUT, synchronous_commit=SYNCHRONOUS),
}
_BEGIN: Statement = ("BEGIN ISOLATION LEVEL READ COMMITTED", {})
_COMMIT: Statement = ("COMMIT", {})
_DEAD = "(SELECT dsh_sched_holders(false))::bigint[]"

# The lock is shared, since the server may not yet have noticed the end of this holder's last connection. The server is
# to end the session of a machine that is lost, but not before its lease is over.
_SHOW_LIFE = f"""
    SELECT pg_advisory_lock_shared(:holder), set_config('tcp_keepalives_idle', :seconds, false),
        set_config('tcp_keepalives_interval', '1', false), set_config('tcp_keepalives_count', '3', false),
        set_config('tcp_user_timeout', :milliseconds, false);
    DELETE FROM dsh_sched_signs WHERE holder IN (
        SELECT holder FROM dsh_sched_signs AS sign
        WHERE started <> pg_postmaster_start_time() OR holder = ANY({_DEAD})
            AND NOT EXISTS (SELECT FROM dsh_sched_records WHERE holder = sign.holder AND expires > now())
            AND NOT EXISTS (SELECT FROM dsh_sched_owners WHERE holder = sign.holder)
        FOR UPDATE SKIP LOCKED);
    INSERT INTO dsh_sched_signs VALUES (:holder, pg_postmaster_start_time())
    ON CONFLICT (holder) DO UPDATE SET started = excluded.started"""


class PostgresDatabase(Database):
    exit_delay = 0.1  # The server must notice that the connection has ended.
    is_held = f"(holder IS NOT NULL AND expires > now() AND holder <> ALL({_DEAD}))"
    expiry = "now() + make_interval(secs => :lease)"
    mode_of_holds = "sync"
    unless_locked = "FOR UPDATE SKIP LOCKED"

    def __init__(self, url: str, lease: float, *, holds: bool = True, patience: float = 1) -> None:
        self._url = url
        self._options = options_of(url)
        place = ":".join(self._options[part] for part in ("host", "port") if part in self._options)
        super().__init__(f"postgresql://{place}/{self._options.get('dbname', '')}", lease)
        self._holds = holds
        self._patience = patience
        self._connection: Connection | None = None
        self._resting_until = -math.inf

    def connect(self) -> None:
        self.transact("read", [])

    def another(self, *, is_for_bulk: bool) -> Database:
        return PostgresDatabase(self._url, self.lease, holds=False, patience=_BULK_PATIENCE if is_for_bulk else 1)

    def transact(self, mode: Mode, statements: Sequence[Statement]) -> list[Rows]:
        return self._transact([_SETTINGS[mode], *statements])[1:]

    def show_life(self) -> None:
        """The connection has done so since it was made."""

    def append(self, appends: Sequence[Append]) -> set[int]:
        blob = bytearray()

        def part(data: bytes | None) -> tuple[int, int] | None:
            if data is None:
                return None
            blob.extend(data)
            return len(blob) - len(data), len(data)

        described = [
            {
                "key": part(one.address.key),
                "place": part(one.address.place),
                "token": one.token,
                "old_length": one.old_length,
                "length": one.length,
                "checksum": one.checksum,
                "summary": part(one.summary),
                "state": one.state,
                "updated": one.updated,
                "entries": [(row.seq, row.checksum, part(row.data)) for row in one.entries],
                # One statement cannot change a row twice, so only the last item of an id is sent.
                "opened": [(*map(part, row[:3]), *row[3:]) for row in {row.id: row for row in one.opened}.values()],
                "settled": [part(id_key) for id_key in one.settled],
            }
            for one in appends
        ]
        values = {"appends": json.dumps(described), "blob": blob, "lease": self.lease}
        return {token for (token,) in self._call("SELECT dsh_sched_append(:appends, :blob, :lease)", values)}

    def exchange(self, owner: int, turn: int, asking: Sequence[Ticket], leaving: Collection[int] | None) -> Exchange:
        values = {"owner": owner, "holder": self.holder, "turn": turn, "lease": self.lease}
        lists = {"asking": json.dumps(asking), "leaving": json.dumps(None if leaving is None else list(leaving))}
        query = "SELECT * FROM dsh_sched_exchange(:owner, :holder, :turn, :lease, :asking, :leaving)"
        [(term, needs)] = self._call(query, values | lists)
        refused = {ticket.id: need for ticket, need in zip(asking, needs, strict=True) if need is not None}
        return Exchange(refused, term, 0.75 * min(self.lease, _LONGEST_KEEPALIVE))

    def compact(self) -> None:
        """The server's own vacuum reuses the space, and its log and backups are beyond our reach."""

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def before_fork(self) -> None:
        """The connection stays, since its end would say that this holder is dead."""

    def after_fork_in_child(self) -> None:
        if self._connection is not None:
            self._connection.abandon()
            self._connection = None

    def _call(self, query: str, values: Mapping[str, object]) -> Rows:
        return self._transact([(query, values)])[0]

    def _transact(self, statements: Sequence[Statement]) -> list[Rows]:
        self.check_open()
        if time.monotonic() < self._resting_until:
            raise self.error("is down or unavailable: a connection to it has just timed out")
        # A connection may have ended unnoticed, as at a restart of the server, so an old one gets a second try.
        may_retry = self._connection is not None
        while True:
            try:
                if self._connection is None:
                    self._connection = self._open()
                whole = [_BEGIN, *statements, _COMMIT]
                return self._connection.execute(whole, self._connection.patience * self._patience)[1:-1]
            except psycopg.Error as error:
                failure = self._explain(error)
                may_retry = may_retry and not isinstance(error, SilenceError)
                if isinstance(error, psycopg.errors.ConnectionTimeout):
                    self._resting_until = time.monotonic() + _REST_SECONDS
                # The server may no longer be the primary.
                is_broken = isinstance(error, psycopg.errors.ReadOnlySqlTransaction)
            if is_broken or self._connection is None or self._connection.is_closed:
                self.close()
            else:
                may_retry = False
            if not may_retry:
                raise failure  # Outside the handler, since psycopg's error holds the connection and its password.
            may_retry = False

    def _explain(self, error: psycopg.Error) -> StoreError:
        detail = " ".join((error.diag.message_primary or str(error)).split())
        if isinstance(error, (psycopg.errors.DuplicateTable, psycopg.errors.DuplicateFunction)):
            return self.error(f"is not a dsh-sched store: {detail}")
        damage = (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn, psycopg.errors.DataCorrupted)
        if isinstance(error, (*damage, psycopg.errors.UndefinedFunction, psycopg.IntegrityError)):
            return self.error(f"is damaged: {detail}")
        if isinstance(error, psycopg.OperationalError):
            return self.error(f"is down or unavailable: {detail}")
        return self.error(f"cannot be used: {detail}")

    def _open(self) -> Connection:
        connection = Connection(self._options)
        try:
            if self._version(connection, connection.patience) < FORMAT_VERSION:
                self._migrate(connection)
            if self._holds:
                self._show_life_if_direct(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _version(self, connection: Connection, patience: float) -> int:
        """The store's format, which is 0 if there is no store yet."""
        # Unlike to_regclass, a query of the catalogue sees a table that was made while this transaction waited.
        exists = (
            "SELECT FROM pg_tables WHERE tablename = 'dsh_sched_format' AND schemaname = ANY(current_schemas(false))"
        )
        if connection.execute([(exists, {})], patience) == [[]]:
            return 0
        [[(version,)]] = connection.execute([("SELECT coalesce(max(version), 0) FROM dsh_sched_format", {})], patience)
        self.check_version(version)
        return int(version)

    def _migrate(self, connection: Connection) -> None:
        """One transaction, which others wait for. The server undoes it if this process dies or freezes midway."""

        def execute(statements: Sequence[Statement]) -> list[Rows]:
            return connection.execute(statements, _MIGRATION_SECONDS)

        limits = _settings(
            lock_timeout="'0'",
            statement_timeout="'0'",
            idle_in_transaction_session_timeout="'60s'",
            synchronous_commit=SYNCHRONOUS,
        )
        execute([_BEGIN, limits, (f"SELECT pg_advisory_xact_lock({int.from_bytes(b'dshSetup')})", {})])
        version = self._version(connection, _MIGRATION_SECONDS)
        if version < 1:
            execute(statements_of(FORMAT_1))
        if version < 2:
            migrate(execute, "bytea")
            execute([(statement, {}) for statement in FORMAT_2])
        execute([_COMMIT])

    def _show_life_if_direct(self, connection: Connection) -> None:
        [[(pid,)]] = connection.execute([("SELECT pg_backend_pid()", {})], connection.patience)
        script = _SHOW_LIFE if pid == connection.announced_pid else "DELETE FROM dsh_sched_signs WHERE holder = :holder"
        seconds = min(math.ceil(self.lease), _LONGEST_KEEPALIVE)
        values = {"holder": self.holder, "seconds": str(seconds), "milliseconds": str(1000 * (seconds + 3))}
        statements = [(query, values) for query, _ in statements_of(script)]
        connection.execute([_BEGIN, _SETTINGS["write"], *statements, _COMMIT], connection.patience)
