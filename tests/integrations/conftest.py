import pytest

from dsh_sched.aio import open_runtime
from dsh_sched.store import MemoryStore
from temporal_server import TemporalServer, why_unavailable


@pytest.fixture(autouse=True)
def debugging_without_stacks(monkeypatch):
    """Frameworks make so many futures that noting where each was made would take a third of these tests' time."""
    monkeypatch.setattr("asyncio.constants.DEBUG_STACK_DEPTH", 0)


@pytest.fixture(scope="module")
def temporal():
    """A private dev server. It is busy even when idle, so it does not outlast the tests that use it."""
    if why_unavailable():
        pytest.skip(why_unavailable())
    with TemporalServer() as server:
        yield server


@pytest.fixture
async def service(temporal):
    from temporal_kit import Service

    async with open_runtime(mode="both", store=MemoryStore()) as runtime:
        yield Service(await temporal.connect(identity="test"), runtime)
