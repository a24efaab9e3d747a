import gc

import pytest

from mcp_tests.rig import WIRES, Remote


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home folder, in which sign-ins are kept."""
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(params=WIRES)
def remote(request, tmp_path):
    server = Remote(tmp_path, request.param)
    yield server
    server.stop()
    gc.collect()  # A leak is then blamed on the test that made it.
