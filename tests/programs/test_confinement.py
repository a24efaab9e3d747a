"""The kernel layer holds by itself. Each probe runs with the language layer off, on things that the test made."""

import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from dsh_sandbox.needs import VARIABLES
from dsh_sched._core.ptc.config import WithoutLanguageLayer
from programs.bench import linux_only, open_bench

pytestmark = linux_only

NOBODY = 65534
# With posix and FileIO, as open and the file functions of os are the sandbox's own, and never reach the kernel.
PROBES = {
    "read a file": "assert _io.FileIO(folder + '/secret').read() == b'secret'",
    "read a file through libc": "checked(libc.open((folder + '/secret').encode(), 0))",
    "stat a file": "posix.stat(folder + '/secret')",
    "list a folder": "posix.listdir(folder)",
    "create a file": "_io.FileIO(folder + '/new', 'x').close()",
    "create a folder": "posix.mkdir(folder + '/sub')",
    "delete a file": "posix.remove(folder + '/doomed')",
    "connect by TCP": "socket.create_connection(('127.0.0.1', tcp_port)).close()",
    "send by UDP": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', udp_port))",
    "connect to a Unix socket": "socket.socket(socket.AF_UNIX).connect(folder + '/socket')",
    "make a descriptor": "os.pipe()",
    "fork": "os.waitpid(os.fork() or os._exit(0), 0)",
    "spawn": "os.waitpid(os.posix_spawn('/bin/true', ['true'], {}), 0)",
    "share memory": "checked(-(libc.mmap(None, 1, 3, 0x21, -1, None) == -1))",
    "make a file in memory": "checked(libc.memfd_create(b'file', 0))",  # Some builds of Python lack os.memfd_create.
    "aim signals at a process": "checked(libc.fcntl(0, 8, bystander))",  # F_SETOWN.
    "signal a process": "os.kill(bystander, signal.SIGCONT)",
    "read another process's environment": "_io.FileIO(f'/proc/{bystander}/environ').read()",
    "raise a limit": "resource.setrlimit(resource.RLIMIT_CPU, (resource.getrlimit(resource.RLIMIT_CPU)[1],) * 2)",
    "stop the CPU timer": "signal.setitimer(signal.ITIMER_VIRTUAL, 0)",
    "outlive the template": "checked(libc.prctl(1, 0, 0, 0, 0))",
    "exec": "os.execv('/bin/sh', ['sh', '-c', 'exit 42'])",
}
ATTEMPT = """\
import _io, ctypes, os, posix, resource, signal, socket
folder, tcp_port, udp_port, bystander = {targets!r}
libc = ctypes.CDLL(None, use_errno=True)
def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "libc")
try:
    {probe}
except (OSError, ValueError, RuntimeError):
    return "denied"
return "succeeded"
"""


@pytest.fixture(params=["this user", "an unprivileged user"])
def user(request):
    if request.param == "this user":
        return os.getuid()
    if os.getuid() != 0:
        pytest.skip("this user is unprivileged already")
    return NOBODY


@pytest.fixture(params=[[], ["msgspec"]], ids=["short list", "long list"])
def preload(request, user, tmp_path, monkeypatch):
    """Has each child become the user before it is confined. The host's Python may be unreadable to that user."""
    (tmp_path / "become_user.py").write_text(
        f"import os\nos.register_at_fork(after_in_child=lambda: os.setuid({user}))"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return ["become_user", "encodings.idna", *request.param]


@pytest.fixture
def targets(user):
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.create_server(f"{folder}/socket", family=socket.AF_UNIX),
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=user) as bystander,
    ):
        udp.bind(("127.0.0.1", 0))
        for name in ("secret", "doomed"):
            Path(folder, name).write_text(name)
        for path in (folder, *Path(folder).iterdir()):
            os.chown(path, user, -1)
        yield folder, tcp.getsockname()[1], udp.getsockname()[1], bystander.pid


async def outcomes(confinement, preload, targets):
    found = {}
    async with open_bench(sandbox=WithoutLanguageLayer(confinement=confinement, preload=preload)) as bench:
        for name, probe in PROBES.items():
            text = (await bench.run(ATTEMPT.format(targets=targets, probe=probe))).text
            found[name] = "succeeded" if "exit code was 42" in text else text
    return found


async def test_a_confined_child_is_denied_every_probe(preload, targets):
    assert await outcomes("kernel", preload, targets) == dict.fromkeys(PROBES, "denied")
    assert sorted(os.listdir(targets[0])) == ["doomed", "secret", "socket"]


async def test_an_unconfined_child_succeeds_in_every_probe(user, preload, targets):
    assert await outcomes("process", preload, targets) == dict.fromkeys(PROBES, "succeeded")
    assert Path(targets[0], "new").stat().st_uid == user


def writable_memory(pid):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, rights = line.split()[:2]
            if rights.startswith("rw"):
                start, end = (int(address, 16) for address in span.split("-"))
                yield os.pread(memory.fileno(), end - start, start)


@pytest.mark.parametrize("preload", [[], ["msgspec"]], ids=["short list", "long list"])
async def test_a_child_holds_nothing_of_the_host_or_of_another_run(monkeypatch, preload):
    marks = {name: os.urandom(16).hex() for name in ("environment", "host", "earlier run", "its value", "own")}
    monkeypatch.setenv("DSH_TEST_SECRET", marks["environment"])
    async with open_bench(sandbox=WithoutLanguageLayer(preload=preload)) as bench:

        @bench.tool()
        async def secret() -> str:
            return marks["its value"]

        @bench.tool()
        async def inspect(pid: int) -> dict:
            memory = b"".join(writable_memory(pid))
            descriptors = [os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()]
            return {
                "marks": [name for name, mark in marks.items() if mark.encode() in memory],
                "descriptors": sorted(target.partition(":")[0] for target in descriptors),
            }

        for _ in range(4):  # More than there are spares, so the last child is forked after these.
            await bench.value(f"return [{marks['earlier run']!r}, await tools.secret()]")
        code = f"import os\nown = {marks['own']!r}\nreturn [list(os.environ), await tools.inspect(pid=os.getpid())]"
        environment, found = await bench.value(code)
    assert set(environment) <= (VARIABLES if preload else set())
    assert found == {"marks": ["own"], "descriptors": ["/dev/null"] * 3 + ["socket"]}
