"""A real test of which layers of the sandbox hold on this machine."""

import os
import socket
import tempfile

import attrs

from ..pipeline.execution import ToolCall
from ..ptc.config import SandboxConfig, WithoutLanguageLayer
from ..tools.registry import RUN_CODE
from ..values.results import ToolExecutionResult
from .opening import open_runtime
from .scopes import Scope, sandbox_layers

# Each is tried with the language layer off, on a file, a listener and a process that are the host's own. They
# use posix, as the file functions of os are the sandbox's own. Under the long list, its calls find nothing there.
_ATTEMPTS = {
    "read a file": "ask_host('read', folder + '/secret', 0)[0] or posix.open(folder + '/secret', os.O_RDONLY)",
    "list a folder": "ask_host('list', folder)[0] or posix.listdir(folder)",
    "detect a file": "ask_host('list', folder) != ask_host('list', folder + '-not') or posix.stat(folder)",
    "create a file": "posix.open(folder + '/new', os.O_CREAT | os.O_WRONLY)",
    "connect to a socket": "socket.socket().connect(('127.0.0.1', port))",
    "start a process": "pid = os.fork() or os._exit(0); os.waitpid(pid, 0)",
    "signal a process": "os.kill(host, 0)",
    "change its limits": "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))",
}
# A session's process may be copied, but only when the host has asked.
_COPY_UNASKED = """\
import ctypes, os, sys
if sys.platform != "linux":
    return "unconfined"
from dsh_sandbox.copies import COPY_FLAGS
from dsh_sandbox.filter import numbers_on
words = numbers_on(os.uname().machine)["clone"], COPY_FLAGS, 0, 0, 0, 0
pid = ctypes.CDLL(None).syscall(*map(ctypes.c_long, words)) or os._exit(0)
return "denied" if pid < 0 else "copied"
"""
_DENIALS = "(PermissionError, FileNotFoundError, ValueError)"
_SETUP = """\
import os, posix, resource, socket
from dsh_sandbox.files.tree import TREE
ask_host = TREE.installed.request
folder, port, host = {}
"""


@attrs.frozen
class SandboxCheck:
    """``required`` is false for a layer that only backs up another."""

    name: str
    holds: bool
    detail: str = ""
    required: bool = True


async def check_sandbox(config: SandboxConfig | None = None) -> list[SandboxCheck]:
    """Run programs that try what a program must not, and report what stopped them."""
    config = attrs.evolve(config or SandboxConfig(), cpu_ms=200, memory_mb=64, wall_ms=30_000)
    async with open_runtime(mode="ptc", sandbox=config) as runtime:
        result = await _run(runtime, "return 1")
        checks = [SandboxCheck("programs run", not result.is_error, result.text if result.is_error else "")]
        if result.is_error:
            return checks
        refused = "was refused" in (await _run(runtime, "import subprocess")).text
        checks.append(SandboxCheck("language layer", refused))
        for name, kind, code in (
            ("CPU limit", "timeout", "while True: pass"),
            ("memory limit", "memory", "return len(bytes(256 * 2**20))"),
        ):
            meta = (await _run(runtime, code)).meta or {}
            checks.append(SandboxCheck(name, meta.get("kind") == kind))
        layers = sandbox_layers(runtime)
        has_live_forks = await _is_fork_live(runtime)
    checks.append(SandboxCheck("seccomp", "seccomp" in layers))
    checks.append(SandboxCheck("Landlock", "landlock" in layers, "backs up seccomp", required=False))
    if config.preload:
        checks.append(SandboxCheck("gate", "gate" in layers, "lets compiled packages start threads", required=False))
    checks.append(
        SandboxCheck("live forks", has_live_forks, "without them, a fork replays its session", required=False)
    )
    return checks + await _try_escapes(WithoutLanguageLayer(**attrs.asdict(config)))


async def _is_fork_live(runtime: Scope) -> bool:
    with runtime.agent("probe", session=True) as agent:
        assert agent.session is not None
        await _run(agent, "n = 1")
        with await agent.session.fork("fork") as fork:
            result = await _run(fork, "return n")
    return result.text == "1" and "replayCpuMs" not in (result.meta or {})


async def _try_escapes(config: SandboxConfig) -> list[SandboxCheck]:
    checks = []
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as listener:
        open(os.path.join(folder, "secret"), "x").close()
        setup = _SETUP.format((folder, listener.getsockname()[1], os.getpid()))
        async with open_runtime(mode="ptc", sandbox=config) as runtime:
            for name, attempt in _ATTEMPTS.items():
                code = f"{setup}\ntry:\n    {attempt}\nexcept {_DENIALS}:\n    return 'denied'"
                result = await _run(runtime, code)
                checks.append(SandboxCheck(f"cannot {name}", result.text == "denied", result.text * result.is_error))
            with runtime.agent("probe", session=True) as agent:
                result = await _run(agent, _COPY_UNASKED)
                checks.append(
                    SandboxCheck("cannot copy its session", result.text == "denied", result.text * result.is_error)
                )
            # Some packages are given settings of the sandbox's own by way of variables.
            code = "import os, dsh_sandbox.needs as needs\nreturn len(os.environ.keys() - needs.VARIABLES)"
            result = await _run(runtime, code)
            checks.append(SandboxCheck("has no environment", result.text == "0"))
    return checks


async def _run(runtime: Scope, code: str) -> ToolExecutionResult:
    return await runtime.execute(ToolCall("probe", RUN_CODE, {"description": "Probe the sandbox", "code": code}))
