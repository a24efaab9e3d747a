"""Temporal's dev server, on loopback and in memory: ``with TemporalServer() as server``, then ``server.connect()``."""

import asyncio
import importlib.util
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time

_SETTINGS = [
    "frontend.enableServerVersionCheck=false",  # It would ask the internet.
    'history.timerProcessorMaxTimeShift="10ms"',  # Else no timer is shorter than a second.
]


def why_unavailable():
    if importlib.util.find_spec("temporalio") is None:
        return "temporalio is not installed: pip install 'dsh-sched[temporal]'"
    if shutil.which("temporal") is None:
        return "Temporal's command is not on the path: micromamba install -c conda-forge temporalio-cli"
    return None


async def until(probe):
    """Poll the real server, or the real worker."""
    async with asyncio.timeout(60):
        while True:
            value = probe()
            value = await value if asyncio.iscoroutine(value) else value
            if value:
                return value
            await asyncio.sleep(0.02)


class TemporalServer:
    def __enter__(self):
        if why_unavailable():
            raise RuntimeError(why_unavailable())
        self.namespace = f"test-{secrets.token_hex(6)}"  # Tells this server from any other that has taken its port.
        with tempfile.TemporaryFile() as log:
            for _ in range(3):
                self._spawn(log)
                try:
                    if asyncio.run(self._wait_until_ready()):
                        return self
                except BaseException:
                    self.__exit__()
                    raise
                self.__exit__()
            log.seek(0)
            raise RuntimeError(log.read().decode(errors="replace"))

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.wait()

    async def connect(self, **options):
        from temporalio.client import Client

        return await Client.connect(self.address, namespace=self.namespace, **options)

    def _spawn(self, log):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.address = f"127.0.0.1:{port}"
        command = ["temporal", "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={port}"]
        command += [f"--namespace={self.namespace}", *(f"--dynamic-config-value={setting}" for setting in _SETTINGS)]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    async def _wait_until_ready(self):
        from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
        from temporalio.service import RPCError

        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                client = await self.connect()
                await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=self.namespace))
            except (RuntimeError, RPCError):
                await asyncio.sleep(0.05)
            else:
                return True
        return False


if __name__ == "__main__":  # It serves until its input ends.
    with TemporalServer() as server:
        print(server.address, server.namespace, flush=True)
        sys.stdin.read()
