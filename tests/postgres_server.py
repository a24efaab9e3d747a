"""A private PostgreSQL server on loopback.

A script uses ``with PostgresServer() as server``, and ``server.new_url()`` for each store.
Tests take the fixture ``postgres_url``, an empty schema, or ``postgres``, the server that their process shares.
`PostgresServer` also makes a standby of another, and `Pooler` puts PgBouncer in front of one.
"""

import contextlib
import glob
import importlib.util
import itertools
import os
import pathlib
import secrets
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import time


def find_programs():
    """The folder of the server's programs, which Debian keeps off the path."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return found and pathlib.Path(found).resolve().parent


def why_unavailable():
    if importlib.util.find_spec("psycopg") is None:
        return "psycopg is not installed: pip install 'dsh-sched[postgres]'"
    if find_programs() is None:
        return "PostgreSQL is not installed: apt-get install postgresql"
    return None


def find_pooler():
    return shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


# Neither PostgreSQL nor PgBouncer will run as root.
_USER = {"user": "nobody", "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


class _Detached:
    """A process that is no descendant of this one, since tests count those.

    An orphaned shell waits for it, and holds a pipe open meanwhile.
    """

    def __init__(self, command, log, **options):
        script = '("$@" >&2 & echo $!; wait) &'
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": log}
        starter = subprocess.Popen(["sh", "-c", script, "sh", *command], **streams, **options)
        starter.wait()
        self._pipe = starter.stdout
        self.pid = int(self._pipe.readline())

    def has_ended(self):
        watch = select.poll()
        watch.register(self._pipe)
        return bool(watch.poll(0))

    def stop(self, number):
        with self._pipe:
            if not self.has_ended():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.pid, number)
            self._pipe.read()


class PostgresServer:
    """``fsync=False`` makes tests quick. It still survives `stop`, since the machine keeps running."""

    def __init__(self, *, fsync=True, standby_of=None):
        self.password = standby_of.password if standby_of else secrets.token_hex(12)
        self._primary = standby_of
        self.port = None
        self._fsync = fsync
        self._process = None
        self._numbers = itertools.count()

    def __enter__(self):
        if why_unavailable():
            raise RuntimeError(why_unavailable())
        # Not under pytest's folder, which only its owner can enter.
        self._folder = pathlib.Path(tempfile.mkdtemp(prefix="dsh-postgres-"))
        try:
            (self._folder / "password").write_text(self.password)
            if _USER:
                shutil.chown(self._folder, "nobody")
                shutil.chown(self._folder / "password", "nobody")
            options = [
                "-U",
                "dsh",
                "-A",
                "scram-sha-256",
                "--pwfile=password",
                "-E",
                "UTF8",
                "--no-locale",
                "--no-sync",
            ]
            if self._primary:
                options = ["-d", self._primary.url(), "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
            command = [find_programs() / ("pg_basebackup" if self._primary else "initdb"), "-D", "data", *options]
            subprocess.run(command, cwd=self._folder, stdout=subprocess.DEVNULL, check=True, **_USER)
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self._folder)

    @property
    def pid(self):
        return self._process.pid

    def log(self):
        return (self._folder / "log").read_text()

    def url(self):
        return f"postgresql://dsh:{self.password}@127.0.0.1:{self.port}/postgres"

    def new_url(self):
        """The URL of an empty schema, which is far quicker to make and remove than a database."""
        import psycopg

        name = f"test_{next(self._numbers)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{self.url()}?options=-csearch_path%3D{name}"

    def start(self):
        """Start, or start again on the same port."""
        is_first = self.port is None
        for _ in range(5):  # Another process may take the port first.
            if is_first:
                self.port = free_port()
            settings = ["--unix_socket_directories=", "--shared_buffers=32MB", f"--fsync={self._fsync}"]
            command = [find_programs() / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), *settings]
            with open(self._folder / "log", "ab") as log:
                self._process = _Detached([*command, "--autovacuum=off"], log, cwd=self._folder, **_USER)
            if self._wait_until_ready():
                return
            self.stop()
        raise RuntimeError(self.log())

    def stop(self):
        """Stop at once, as in a crash."""
        if self._process is not None:
            self._process.stop(signal.SIGQUIT)
            self._process = None

    def _wait_until_ready(self):
        """By the server's own file, since whatever answers on the port may be another's."""
        deadline = time.monotonic() + 60
        while not self._process.has_ended() and time.monotonic() < deadline:
            try:
                words = (self._folder / "data" / "postmaster.pid").read_text().split()
            except FileNotFoundError:
                words = []
            if words[:1] == [str(self._process.pid)] and words[-1] in ("ready", "standby"):
                return True
            time.sleep(0.02)
        return False


class Pooler:
    """PgBouncer in transaction mode, with ``size`` sessions of an empty database, which ``url`` leads to."""

    def __init__(self, server, *, size=2):
        self._server = server
        self._size = size

    def __enter__(self):
        import psycopg

        server, database, port = self._server, f"pooled_{secrets.token_hex(4)}", free_port()
        with psycopg.connect(server.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {database}")
        self.url = f"postgresql://dsh:{server.password}@127.0.0.1:{port}/{database}"
        self.direct_url = self.url.replace(f":{port}/", f":{server.port}/")
        self._folder = pathlib.Path(tempfile.mkdtemp(prefix="dsh-pooler-"))
        (self._folder / "users").write_text(f'"dsh" "{server.password}"\n')
        (self._folder / "pooler.ini").write_text(
            f"[databases]\n{database} = host=127.0.0.1 port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nlogfile = log\n"
            f"auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\ndefault_pool_size = {self._size}\n"
        )
        if _USER:
            shutil.chown(self._folder, "nobody")
        self._process = subprocess.Popen([find_pooler(), "-q", "pooler.ini"], cwd=self._folder, **_USER)
        log, deadline = self._folder / "log", time.monotonic() + 60
        while not (log.exists() and "process up" in log.read_text()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                said = log.read_text() if log.exists() else "PgBouncer did not start"
                self.__exit__()
                raise RuntimeError(said)
            time.sleep(0.02)
        return self

    def __exit__(self, *exc_info):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)
