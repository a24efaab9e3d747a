import gc
import subprocess
import sys
import tempfile

import pytest

from mcp_tests.rig import HERE, WIRES, Remote


@pytest.fixture(scope="session")
def launcher():
    """Arguments of ``python`` that run a script with the SDK already imported."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [str(HERE / "prefork.py"), f"{folder}/socket"]
        with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as parent:
            assert parent.stdout.readline() == b"ready\n"
            yield ["-S", *arguments]
            parent.kill()


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home folder, in which sign-ins are kept."""
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(params=WIRES)
def remote(request, tmp_path, launcher):
    server = Remote(tmp_path, request.param, launcher)
    yield server
    server.stop()
    gc.collect()  # A leak is then blamed on the test that made it.
