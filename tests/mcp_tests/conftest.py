import gc

import pytest

from mcp_tests.rig import WIRES, Remote


@pytest.fixture(params=WIRES)
def remote(request, tmp_path):
    server = Remote(tmp_path, request.param)
    yield server
    server.stop()
    gc.collect()  # A leak is then blamed on the test that made it.
