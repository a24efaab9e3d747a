"""One connection to PostgreSQL, which sends a list of statements at once and never waits past a deadline.

psycopg's own ``execute`` waits for ever for a server that is frozen. So this module uses its wrapper of libpq, in
pipeline mode, and does the waiting itself. It prepares nothing, since a pooler may give each transaction another
session.
"""

import contextlib
import functools
import os
import re
import selectors
from collections.abc import Mapping, Sequence

import psycopg
from psycopg import pq
from psycopg.adapt import PyFormat, Transformer
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from .database import Rows, Statement
from .interface import StoreError

# The URL may say otherwise. With the first of these, a URL of several hosts finds the primary among them.
_DEFAULTS = {
    "target_session_attrs": "read-write",
    "connect_timeout": "10",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "fallback_application_name": "dsh-sched",
}
_PARAMETER = re.compile(r"(?<![:\w]):([a-z]\w*)")
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # Neither has a descriptor of its own.


class SilenceError(psycopg.OperationalError):
    """The server has neither taken nor sent a byte for too long."""


class Connection:
    """Raises psycopg's errors. ``patience`` is for how many seconds the server may be silent."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self._connection = psycopg.connect(make_conninfo("", **options), autocommit=True)
        self._pgconn = self._connection.pgconn
        self._transformer = Transformer(self._connection)
        self._selector = _Selector()
        self._selector.register(self._pgconn.socket, selectors.EVENT_READ)
        self._pgconn.enter_pipeline_mode()
        self.patience = max(float(options["connect_timeout"]), 0.0) or float(_DEFAULTS["connect_timeout"])

    @property
    def is_closed(self) -> bool:
        return self._connection.closed

    @property
    def announced_pid(self) -> int:
        """The process that the server said it would use. A pooler makes one up."""
        return self._pgconn.backend_pid

    def execute(self, statements: Sequence[Statement], patience: float) -> list[Rows]:
        """Returns the rows of each statement. After an error no transaction is left open."""
        try:
            results = self._send_and_receive(statements, patience)
            if self._pgconn.transaction_status == pq.TransactionStatus.INERROR:
                self._send_and_receive([("ROLLBACK", {})], patience)
        except BaseException:
            self.close()
            raise
        rows = []
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
            rows.append(self._rows_of(result) if result.ntuples else [])
        return rows

    def close(self) -> None:
        self._connection.close()

    def abandon(self) -> None:
        """Close it in a forked child, without the goodbye to the server that would end the parent's session."""
        if not self.is_closed:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._connection.fileno())
        self.close()

    def _send_and_receive(self, statements: Sequence[Statement], patience: float) -> list[pq.abc.PGresult]:
        pgconn, transformer = self._pgconn, self._transformer
        for query, values in statements:
            if not values:
                pgconn.send_query_params(query.encode(), None, result_format=pq.Format.BINARY)
                continue
            text, names = _numbered(query)
            dumped = transformer.dump_sequence([values[name] for name in names], [PyFormat.AUTO] * len(names))
            pgconn.send_query_params(text, dumped, transformer.types, transformer.formats, pq.Format.BINARY)
        pgconn.pipeline_sync()
        while pgconn.flush():
            self._wait(selectors.EVENT_READ | selectors.EVENT_WRITE, patience)
        results: list[pq.abc.PGresult] = []
        while True:
            while pgconn.is_busy():
                self._wait(selectors.EVENT_READ, patience)
            result = pgconn.get_result()
            if result is not None and result.status == pq.ExecStatus.PIPELINE_SYNC:
                return results
            if result is not None:
                results.append(result)
            elif pgconn.status == pq.ConnStatus.BAD:
                raise psycopg.OperationalError("the server closed the connection")

    def _wait(self, events: int, patience: float) -> None:
        self._selector.modify(self._pgconn.socket, events)
        # The second look is for a process that was itself paused during the first.
        if not (self._selector.select(patience) or self._selector.select(0)):
            raise SilenceError(f"it has not answered for {patience:g} s")
        self._pgconn.consume_input()

    def _rows_of(self, result: pq.abc.PGresult) -> Rows:
        self._transformer.set_pgresult(result)
        try:
            return self._transformer.load_rows(0, result.ntuples, tuple)
        finally:
            self._transformer.set_pgresult(None)


@functools.lru_cache(maxsize=128)
def _numbered(query: str) -> tuple[bytes, list[str]]:
    """The query with libpq's numbered parameters, and the name of each."""
    numbers: dict[str, int] = {}
    text = _PARAMETER.sub(lambda found: f"${numbers.setdefault(found[1], len(numbers) + 1)}", query)
    return text.encode(), list(numbers)


def options_of(url: str) -> dict[str, str]:
    """The URL's options. Its faults are not quoted, since any part of a malformed one may be the password."""
    scheme, _, rest = url.partition("://")
    # With no slash before the query, libpq would take an @ in the query for the end of the password.
    keywords = "|".join(option.keyword.decode() for option in pq.Conninfo.get_defaults())
    rest = re.sub(rf"^([^/]*?)\?(?=(?:{keywords})=)", r"\1/?", rest)
    host_and_database = re.sub("^[^/@]*@", "", rest).partition("?")[0]
    options: Mapping[str, object] | None = None
    # After a stray @ or /, the rest of a password would pass for the host or the database, which messages name.
    if "@" not in host_and_database and "\0" not in url:
        with contextlib.suppress(psycopg.Error, UnicodeError):
            options = conninfo_to_dict(f"{scheme}://{rest}")
    if options is None:
        raise StoreError(
            "the store's URL is malformed; write postgresql://user:password@host:port/database,"
            " with any @, / or % within a part as %40, %2F or %25"
        )
    return _DEFAULTS | {name: str(value) for name, value in options.items()}
