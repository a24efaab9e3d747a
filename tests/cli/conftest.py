import contextlib
import fcntl
import json
import os
import pathlib
import re
import select
import subprocess
import sys
import termios
import textwrap
import time

import pytest

import warm

PATIENCE = 120


@pytest.fixture
def examples():
    return pathlib.Path(__file__).parents[2] / "examples"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Makes a file in the current folder, which is a fresh one, from bytes, indented text or a JSON value."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        if not isinstance(content, bytes):
            content = (textwrap.dedent(content) if isinstance(content, str) else json.dumps(content)).encode()
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
        return name

    return write


@pytest.fixture
def dsh(write):
    """Runs the command with no terminal."""

    def dsh(*args, stdin="", **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "timeout": PATIENCE, **options}
        done = subprocess.run([*warm.dsh_sched(), *args], input=stdin, encoding="utf-8", **options)
        assert "Traceback" not in done.stderr or "--verbose" in args, done.stderr
        return done

    return dsh


class Terminal:
    """The command on a pseudo-terminal that is its controlling one."""

    def __init__(self, args, streams):
        self._keyboard, device = os.openpty()
        termios.tcsetwinsize(device, (50, 160))
        self.raw = b""
        self.process = subprocess.Popen(
            [sys.executable, "-m", "dsh_sched.cli", *args],
            **{"stdin": device, "stdout": device, "stderr": device, **streams},
            env={**os.environ, "TERM": "xterm", "PYTHONUTF8": "1"},
            start_new_session=True,
            pass_fds=[device],
            preexec_fn=lambda: fcntl.ioctl(device, termios.TIOCSCTTY, 0),
        )
        os.close(device)

    @property
    def text(self):
        return re.sub(r"\x1b\[[\d;?]*[A-Za-z]|\r", "", self.raw.decode(errors="replace"))

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def expect(self, pattern):
        deadline = time.monotonic() + PATIENCE
        while not re.search(pattern, self.text):
            assert self._read(deadline), f"{pattern!r} is not in:\n{self.text[-3000:]}"

    def finish(self):
        deadline = time.monotonic() + PATIENCE
        while self._read(deadline):
            pass
        return self.process.wait(PATIENCE)

    def close(self):
        with self.process:
            self.process.kill()
        os.close(self._keyboard)

    def _read(self, deadline):
        data = b""
        if time.monotonic() < deadline and select.select([self._keyboard], [], [], PATIENCE)[0]:
            with contextlib.suppress(OSError):  # The other side has closed.
                data = os.read(self._keyboard, 65536)
        self.raw += data
        return data


@pytest.fixture
def on_terminal(write):
    with contextlib.ExitStack() as stack:
        yield lambda *args, **streams: stack.enter_context(contextlib.closing(Terminal(args, streams)))
