import pytest

from dsh_sched.aio import open_runtime
from dsh_sched.store import MemoryStore
from temporal_server import TemporalServer, why_unavailable


@pytest.fixture(scope="session")
def temporal():
    """A private dev server, one to each test process."""
    if why_unavailable():
        pytest.skip(why_unavailable())
    with TemporalServer() as server:
        yield server


@pytest.fixture
async def service(temporal):
    from temporal_kit import Service

    async with open_runtime(mode="both", store=MemoryStore()) as runtime:
        yield Service(await temporal.connect(identity="test"), runtime)
