import concurrent.futures
import contextlib
import functools
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback

import pytest
import trio

from dsh_sched import Claims, ToolCall, open_runtime, tool
from dsh_sched.store import IndexChange, Item, RunBusyError, StoreError, Ticket, Way, check_store, open_store
from postgres_server import Pooler, PostgresServer, find_pooler

psycopg = pytest.importorskip("psycopg")


class Relay:
    """Stands between a client and the server, and can lose an answer or turn clients away."""

    def __init__(self, server_port):
        self.loses_answer = False
        self.refuses = False
        self._server_port = server_port
        self._clients = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()

    def cut(self):
        """End every connection, and take no new one."""
        self.refuses = True
        for client in self._clients:
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def _serve(self):
        with concurrent.futures.ThreadPoolExecutor(8) as threads, contextlib.suppress(OSError):
            while True:
                self._clients.append(self._listener.accept()[0])
                threads.submit(self._take, self._clients[-1])

    def _take(self, client):
        with client, contextlib.suppress(ConnectionError):
            if not self.refuses:
                self._relay(client)

    def _relay(self, client):
        with socket.create_connection(("127.0.0.1", self._server_port)) as server:
            while True:
                source = select.select([client, server], [], [])[0][0]
                data = source.recv(65536)
                if not data:
                    return
                if source is server and self.loses_answer:
                    self.loses_answer = False
                    return
                (client if source is server else server).sendall(data)


@pytest.fixture
def relay(postgres):
    with contextlib.closing(Relay(postgres.port)) as relay:
        yield relay


@pytest.fixture
def relayed(relay, postgres, postgres_url):
    with open_store(postgres_url.replace(f":{postgres.port}/", f":{relay.port}/"), lease=3600) as store:
        yield store


def test_an_append_whose_answer_was_lost_is_stored_once(relay, relayed):
    hold = relayed.hold("s", "run", create=True)
    relay.loses_answer = True
    hold.append([b"once"])
    assert not relay.loses_answer
    hold.append([b"next"])
    hold.release()
    assert relayed.hold("s", "run", create=False).entries == [b"once", b"next"]


def test_after_an_append_that_only_seemed_to_fail_the_same_one_passes_and_no_other(relay, relayed):
    hold = relayed.hold("s", "run", create=True)
    relay.loses_answer = relay.refuses = True
    with pytest.raises(StoreError, match="is down"):
        hold.append([b"stored"])
    relay.refuses = False
    with pytest.raises(StoreError, match="seemed to fail"):
        hold.append([b"another"])
    hold.append([b"stored"])
    hold.release()
    assert relayed.hold("s", "run", create=False).entries == [b"stored"]


def test_a_store_that_was_down_works_again_and_its_holders_keep_their_runs(postgres, postgres_url):
    with open_store(postgres_url, lease=3600) as store, open_store(postgres_url) as other:
        hold = store.hold("s", "run", create=True)
        hold.append([b"before"])
        released = store.hold("s", "released", create=True)
        postgres.stop()
        try:
            for use in (lambda: hold.append([b"lost"]), store.scopes, lambda: open_store(postgres_url)):
                with pytest.raises(StoreError, match="is down") as caught:
                    use()
                assert postgres.password not in "".join(traceback.format_exception(caught.value))
            released.release()
        finally:
            postgres.start()
        with pytest.raises(RunBusyError):
            other.hold("s", "run", create=False)
        hold.append([b"after"])
        hold.release()
        assert other.hold("s", "run", create=False).entries == [b"before", b"after"]
        assert store.hold("s", "released", create=False).entries == []


@pytest.mark.parametrize(
    ("password", "cause"),
    [
        ("hunter2", "password authentication failed"),
        ("hunter2%zz", "malformed"),
        ("x@hunter2", "malformed"),
        ("x/hunter2", "malformed"),
        ("hunter2\ud800", "malformed"),
        ("hunter2%ff", "malformed"),
    ],
)
def test_no_error_has_the_password(postgres, password, cause):
    url = postgres.url().replace(postgres.password, password) + "?hostaddr=127.0.0.1"
    with pytest.raises(StoreError, match=cause) as caught:
        open_store(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


def test_another_programs_table_is_refused_and_nothing_is_made(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute("CREATE TABLE dsh_sched_entries (note text)")
        with pytest.raises(StoreError, match="is not a dsh-sched store"):
            open_store(postgres_url)
        tables = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
        assert tables.fetchall() == [("dsh_sched_entries",)]


def test_schemas_of_one_database_are_separate_stores(postgres):
    with open_store(postgres.new_url()) as store, open_store(postgres.new_url()) as other:
        store.hold("s", "run", create=True)
        assert other.hold("s", "run", create=False) is None


def test_a_delete_whose_answer_was_lost_succeeds(relay, relayed):
    hold = relayed.hold("s", "run", create=True)
    relay.loses_answer = True
    hold.delete()
    assert relayed.scopes() == []


def test_without_the_extra_the_error_says_what_to_install(postgres):
    code = "import sys; sys.modules['psycopg'] = None; import dsh_sched.store as s; s.open_store(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", code, postgres.url()], capture_output=True, text=True)
    assert done.stderr.endswith("StoreError: a PostgreSQL store needs psycopg: pip install 'dsh-sched[postgres]'\n")


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def ticket_for(key):
    return Ticket(secrets.randbits(63), time.time_ns(), [[Way([key], [key])]])


def sql(url, query):
    with psycopg.connect(url, autocommit=True) as connection:
        return connection.execute(query).fetchall()


def backends_of(url, name):
    return [pid for (pid,) in sql(url, f"SELECT pid FROM pg_stat_activity WHERE application_name = '{name}'")]


@pytest.fixture
def pooler(postgres):
    if find_pooler() is None:
        pytest.skip("PgBouncer is not installed: apt-get install pgbouncer")
    with Pooler(postgres, size=2) as pooler:
        yield pooler


SESSION = """
    SELECT name, setting FROM pg_settings
    WHERE source = 'session' AND name NOT IN ('application_name', 'client_encoding')
    UNION ALL SELECT name, statement FROM pg_prepared_statements
    UNION ALL SELECT locktype, mode FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
"""


def test_it_works_through_a_transaction_pooler_and_leaves_nothing_on_its_sessions(pooler):
    with open_store(pooler.url) as store, open_store(pooler.direct_url) as direct:
        store.hold("s", "held", create=True)
        check_store(functools.partial(open_store, pooler.url))
        with psycopg.connect(pooler.url) as one, psycopg.connect(pooler.url) as two:  # Their transactions take both.
            assert [client.execute(SESSION).fetchall() for client in (one, two)] == [[], []]
        with pytest.raises(RunBusyError):
            direct.hold("s", "held", create=False)


def test_through_a_pooler_a_silent_owner_keeps_its_locks_for_longer_than_it_was_told(pooler):
    with open_store(pooler.url, lease=1.5) as store, open_store(pooler.url) as other:
        silent, rival, ticket = store.locker(), other.locker(), ticket_for(1)
        began = time.monotonic()
        granted = silent.exchange([ticket_for(1)], [])
        eventually(lambda: not rival.exchange([ticket], []).refused)
        assert time.monotonic() > began + 1.5 > began + granted.sure_for
        assert silent.exchange([], []).term != granted.term


def test_a_holder_that_is_cut_off_fails_at_once_and_its_locks_go_only_after_a_second(relay, relayed, postgres_url):
    locker, ticket = relayed.locker(), ticket_for(1)
    with open_store(postgres_url) as other:
        rival, began = other.locker(), time.monotonic()
        locker.exchange([ticket_for(1)], [])
        relay.cut()
        with pytest.raises(StoreError, match="is down"):
            locker.exchange([], [])
        eventually(lambda: not rival.exchange([ticket], []).refused)
        assert time.monotonic() > began + 1


def test_a_url_with_two_hosts_stays_with_the_primary_and_follows_a_failover():
    with PostgresServer(fsync=False) as primary, PostgresServer(fsync=False, standby_of=primary) as standby:
        url = primary.url().replace("@", f"@127.0.0.1:{standby.port},")
        with open_store(url, lease=3600) as store, open_store(url) as other:
            hold = store.hold("s", "run", create=True)
            primary.stop()
            with pytest.raises(StoreError, match="is down"):
                hold.append([b"restart"])
            primary.start()
            hold.append([b"restart"])
            eventually(
                lambda: sql(primary.url(), "SELECT FROM pg_stat_replication WHERE replay_lsn >= pg_current_wal_lsn()")
            )
            primary.stop()
            sql(standby.url(), "SELECT pg_promote()")
            with pytest.raises(RunBusyError):
                other.hold("s", "run", create=False)
            hold.append([b"failover"])
            hold.release()
            assert other.hold("s", "run", create=False).entries == [b"restart", b"failover"]


@pytest.mark.parametrize(
    "form", ["dsh:{password}@{host}/postgres?", "{host}?dbname=postgres&user=dsh&password={password}&"]
)
def test_the_query_may_have_an_at_sign(postgres, postgres_url, form):
    start = form.format(password=postgres.password, host=f"127.0.0.1:{postgres.port}")
    with open_store(f"postgresql://{start}application_name=me@corp&{postgres_url.partition('?')[2]}"):
        assert len(backends_of(postgres_url, "me@corp")) == 1


def test_a_frozen_backend_fails_in_the_stated_time_and_its_late_work_does_no_harm(postgres_url):
    with open_store(f"{postgres_url}&application_name=frozen&connect_timeout=3", lease=3600) as store:
        hold, locker, ticket = store.hold("s", "run", create=True), store.locker(), ticket_for(1)
        locker.exchange([], [])
        [pid] = backends_of(postgres_url, "frozen")
        os.kill(pid, signal.SIGSTOP)
        try:
            with pytest.raises(StoreError, match="has not answered for 3 s"):
                locker.exchange([ticket], [])
            locker.exchange([], [ticket.id])
            hold.append([b"on a new connection"])
        finally:
            os.kill(pid, signal.SIGCONT)
        eventually(lambda: pid not in backends_of(postgres_url, "frozen"))
        assert locker.standings() == []


def test_a_live_holder_keeps_its_run_and_its_locks_when_the_server_recovers_from_a_crash():
    def has_recovered():
        with contextlib.suppress(psycopg.OperationalError):
            return not backends_of(server.url(), "holder")

    with (
        PostgresServer(fsync=False) as server,
        open_store(f"{server.url()}?application_name=holder", lease=3600) as store,
    ):
        hold, locker = store.hold("s", "run", create=True), store.locker()
        term = locker.exchange([ticket_for(1)], []).term
        time.sleep(1)  # From now on the owner counts as silent.
        [pid] = backends_of(server.url(), "holder")
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: "ready to accept" in server.log().partition("terminated by signal")[2] and has_recovered())
        with open_store(server.url()) as other:
            with pytest.raises(RunBusyError):
                other.hold("s", "run", create=False)
            assert other.locker().exchange([ticket_for(1)], []).refused
        hold.append([b"kept"])
        assert locker.exchange([], []).term == term


def test_a_large_write_that_is_under_way_holds_up_nobody(postgres_url):
    stall = """
        CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
        AS 'BEGIN PERFORM pg_advisory_xact_lock(7, 7); RETURN NEW; END';
        CREATE TRIGGER stall BEFORE INSERT ON dsh_sched_entries FOR EACH ROW WHEN (length(NEW.data) > 1000)
        EXECUTE FUNCTION stall();
        SELECT pg_advisory_lock(7, 7)
    """
    lease_of_small = "SELECT expires FROM dsh_sched_records WHERE name = 'small'"
    with open_store(postgres_url, lease=2) as store, concurrent.futures.ThreadPoolExecutor() as threads:
        large = store.hold('["run", "a"]', "large", create=True)
        with psycopg.connect(postgres_url, autocommit=True) as blocker:
            blocker.execute(stall)
            writing = threads.submit(large.append, [bytes(2**20)])
            eventually(lambda: sql(postgres_url, "SELECT FROM pg_locks WHERE NOT granted"))
            small = store.hold('["run", "b"]', "small", create=True)
            small.commit([b"entry"], None, IndexChange("suspended", [Item("id", b"", 1.0)]))
            assert store.answer(("b",), "id", b"yes")
            assert not store.locker().exchange([ticket_for(1)], []).refused
            before = sql(postgres_url, lease_of_small)
            eventually(lambda: sql(postgres_url, lease_of_small) > before)
            assert not writing.done()
        writing.result()
        large.release()
        assert store.hold('["run", "a"]', "large", create=False).entries == [bytes(2**20)]


def test_the_databases_own_default_of_isolation_changes_nothing(postgres_url):
    url = f"{postgres_url}%20-cdefault_transaction_isolation%3Dserializable"
    with (
        open_store(url) as store,
        psycopg.connect(postgres_url) as rival,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        hold = store.hold("s", "run", create=True)
        rival.execute("UPDATE dsh_sched_records SET updated = 0")
        append = threads.submit(hold.append, [b"entry"])
        eventually(lambda: sql(postgres_url, "SELECT FROM pg_locks WHERE NOT granted"))
        rival.commit()
        append.result()


async def test_a_cut_off_workers_body_is_cancelled_before_another_is_given_its_claim(relay, relayed, postgres_url):
    events, has_started = [], trio.Event()

    @tool(claims=lambda arguments: Claims(writes=["account"]))
    async def update(who: str) -> str:
        """Update the account."""
        events.append(f"{who} starts")
        try:
            if who == "first":
                has_started.set()
                await trio.sleep_forever()
        finally:
            events.append(f"{who} ends")
        return "updated"

    async def call(runtime, who):
        result = await runtime.execute(ToolCall("c", "update", {"who": who}))
        codes[who] = result.error and result.error.info.code

    codes = {}
    async with open_runtime(store=relayed) as cut_off, open_runtime(store=postgres_url) as other:
        cut_off.register(update)
        other.register(update)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(call, cut_off, "first")
            await has_started.wait()
            relay.cut()
            await call(other, "second")
        await call(cut_off, "third")
    assert events == ["first starts", "first ends", "second starts", "second ends"]
    assert codes == {"first": "CLAIM_LOST", "second": None, "third": "STORE_UNAVAILABLE"}
