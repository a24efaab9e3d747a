"""``shell``. However a command ends, its whole process group ends with it."""

import contextlib
import os
import selectors
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypedDict

from msgspec import Meta

from dsh_sched import (
    TerminalCallView,
    TerminalResultView,
    ToolArgsError,
    ToolDefinition,
    ToolResult,
    ToolRunContext,
    tool,
)

from ._files import WorkspaceError
from ._listing import MAX_SHOWN_CHARS, listing
from ._root import Root

_KEPT_BYTES = 2**19  # Of each end of each stream.
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 0.5
# All that a command gets of the host's environment. The MCP SDK gives the same to the servers that it starts.
_INHERITED = ("HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER")


class CommandOutput(TypedDict):
    exit_code: Annotated[int, Meta(description="0 for success. If a signal ended the shell, minus its number.")]
    stdout: str
    stderr: str
    truncated: Annotated[bool, Meta(description="Whether the middle of stdout or stderr was left out.")]


class _Capture:
    """The two ends of a stream."""

    def __init__(self) -> None:
        self._kept = bytearray()
        self.dropped = 0

    def add(self, data: bytes) -> None:
        self._kept += data
        excess = max(0, len(self._kept) - 2 * _KEPT_BYTES)
        del self._kept[_KEPT_BYTES : _KEPT_BYTES + excess]
        self.dropped += excess

    def text(self) -> str:
        gap = f"\n[Truncated: {self.dropped:,} bytes left out.]\n" if self.dropped else ""
        return (self._kept[:_KEPT_BYTES] + gap.encode() + self._kept[_KEPT_BYTES:]).decode(errors="replace")


def shell_tool(root: Root, env: Mapping[str, str]) -> ToolDefinition:
    added = _checked(env)

    @tool(
        render=lambda args, value: listing(_shown(value), [f"Exit code {value['exit_code']}."]),
        presentation_meta=lambda args, value: {"exitCode": value["exit_code"]},
        present_call=lambda args: TerminalCallView(args["command"]),
        present_result=_card,
    )
    def shell(
        context: ToolRunContext, command: str, timeout_ms: Annotated[int, Meta(ge=1, le=86_400_000)] = 120_000
    ) -> CommandOutput:
        """Run a command in a new shell at the workspace root, with no input, and give its output and exit code.

        Whatever it leaves running in the background is killed when it ends.

        Args:
            command: For bash, or sh where there is no bash.
            timeout_ms: How long it may run before it is killed.
        """
        deadline = time.monotonic() + timeout_ms / 1000
        variables = {name: os.environ[name] for name in _INHERITED if name in os.environ} | added
        output, finished = _run(
            command, root.path, variables, lambda: context.signal.aborted or time.monotonic() > deadline
        )
        if not finished and not context.signal.aborted:
            message = "\n".join([f"the command timed out after {timeout_ms} ms and was killed", *_shown(output)])
            raise WorkspaceError(message, code="TOOL_TIMEOUT")
        return output

    return shell


def _checked(env: Mapping[str, str]) -> dict[str, str]:
    """A copy of ``env``. No error quotes a value, which may be a key."""
    if not isinstance(env, Mapping):
        raise TypeError(f"env maps the names of variables to their values, and is not a {type(env).__name__}")
    for name, value in env.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"env holds strings, but {name!r} is set to a {type(value).__name__}")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env cannot set {name.partition('=')[0]!r}: a name has no '=', and nothing has a NUL")
    return dict(env)


def _run(
    command: str, folder: str, variables: Mapping[str, str], must_stop: Callable[[], bool]
) -> tuple[CommandOutput, bool]:
    """The output, and whether the command ended by itself."""
    try:
        process = subprocess.Popen(
            [shutil.which("bash") or "/bin/sh", "-c", "--", command],
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except ValueError as error:
        raise ToolArgsError(f"invalid arguments: command cannot be passed to a shell: {error}") from None
    except OSError as error:
        raise WorkspaceError(f"the shell could not start: {error}", code="IO_ERROR") from None
    stdout, stderr = _Capture(), _Capture()
    with process, selectors.PollSelector() as pipes:
        try:
            for pipe, capture in ((process.stdout, stdout), (process.stderr, stderr)):
                assert pipe is not None
                pipes.register(pipe, selectors.EVENT_READ, capture)
            while process.poll() is None and not must_stop():
                if pipes.get_map():
                    _read(pipes)
                else:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_SECONDS)
            finished = process.returncode is not None
            # A chance to remove lock files. A process that has left the group may hold the pipes for ever.
            _signal_group(process, signal.SIGTERM)
            deadline = time.monotonic() + _GRACE_SECONDS
            while pipes.get_map() and time.monotonic() < deadline:
                _read(pipes)
        finally:
            _signal_group(process, signal.SIGKILL)
    truncated = bool(stdout.dropped or stderr.dropped)
    output = CommandOutput(exit_code=process.wait(), stdout=stdout.text(), stderr=stderr.text(), truncated=truncated)
    return output, finished


def _read(pipes: selectors.BaseSelector) -> None:
    for pipe, _ in pipes.select(_POLL_SECONDS):
        if data := os.read(pipe.fd, 2**16):
            pipe.data.add(data)
        else:
            pipes.unregister(pipe.fd)


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def _shown(output: CommandOutput) -> list[str]:
    streams = [(label, text) for label, text in (("", output["stdout"]), ("[stderr]\n", output["stderr"])) if text]
    rows = []
    for label, text in streams:
        end = MAX_SHOWN_CHARS // len(streams) // 2
        if len(text) > 2 * end:
            text = f"{text[:end]}\n[Truncated: the middle of the output is left out.]\n{text[-end:]}"
        rows.append(label + text.removesuffix("\n"))
    return rows


def _card(args: Mapping[str, Any], result: ToolResult) -> TerminalResultView | None:
    if result.is_error:
        return None
    code = result.meta["exitCode"]
    output = result.text.removesuffix(f"[Exit code {code}.]").removesuffix("\n")
    if code < 0:
        return TerminalResultView(output=output, signal=signal.Signals(-code).name)
    return TerminalResultView(output=output, exit_code=code)
