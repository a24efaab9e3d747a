import concurrent.futures

import pytest
import trio

from dsh_sched import open_runtime
from programs.bench import Bench


@pytest.fixture(scope="module")
def sandbox_config():
    return None


@pytest.fixture(scope="module")
def shared_runtime(sandbox_config):
    """One runtime for a module, on a thread of its own, since a template takes a while to start."""
    opened = concurrent.futures.Future()

    async def serve():
        async with open_runtime(mode="both", sandbox=sandbox_config) as root:
            finished = trio.Event()
            opened.set_result((root, finished, trio.lowlevel.current_trio_token()))
            await finished.wait()

    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        serving = threads.submit(trio.run, serve)
        next(concurrent.futures.as_completed([opened, serving])).result()
        root, finished, token = opened.result()
        yield root, token
        token.run_sync_soon(finished.set)
        serving.result()


@pytest.fixture
def bench(shared_runtime):
    root, token = shared_runtime
    bench = trio.from_thread.run_sync(Bench, root, trio_token=token)
    yield bench
    trio.from_thread.run_sync(bench.scope.close, trio_token=token)
