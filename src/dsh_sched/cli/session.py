"""The flags that commands share, and the scope that they describe."""

import argparse
import contextlib
import functools
import logging
import os
import signal
import sys
import traceback
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

import attrs

from dsh_sched import (
    Agent,
    Approver,
    SandboxConfig,
    Scope,
    ToolExecution,
    ToolExecutionResult,
    ToolPresentationMode,
    open_runtime,
)
from dsh_sched._core.stores.index import COMMAND_AGENT
from dsh_sched._tool_names import misspelling
from dsh_sched.log import FileLog
from dsh_sched.mcp import ServerConfig, mount
from dsh_sched.store import RunStore

from .config import POLICIES, Config, blaming, is_url, read_config, read_mcp_config
from .errors import InputError, complain
from .user_tools import open_tools

STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
SWITCHES = ("write", "shell", "files")  # The flags without a value that change what a call can do.
_FLAG_OF_TOOL = {"write_file": "--write", "edit_file": "--write", "shell": "--shell"}
# Whether these are there depends on the flags and the command, so a config that serves several may name them.
_OPTIONAL_TOOLS = (*_FLAG_OF_TOOL, "read_file", "glob", "grep", "read_spill", "run_code", "search_tool_docs")


def add_session_flags(parser: argparse.ArgumentParser, default_root: str | None = ".") -> None:
    """Add every flag that `open_session` reads, ``--mode`` among them."""
    add = parser.add_argument
    otherwise = "default: here" if default_root else "without it there are none"
    add("--root", metavar="DIR", default=default_root, help=f"the folder that the file tools keep to ({otherwise})")
    add("--write", action="store_true", help="add write_file and edit_file")
    add("--shell", action="store_true", help="add shell, which is not confined to the root")
    add("--files", action="store_true", help="let programs open the root's files, by way of the file tools")
    add("--preload", metavar="NAME", action="append", default=[], help="let programs import this package; repeatable")
    add("--tools", metavar="FILE.py", action="append", default=[], help="add this file's @tool functions; repeatable")
    add("--config", metavar="dsh.toml", action=_Once, help="read limits, policies and MCP servers from this file")
    add("--mcp-config", metavar="FILE", action="append", default=[], help="mount this mcpServers JSON; repeatable")
    add("--log", metavar="PATH", help="append every call and result to this event log")
    add("--mode", choices=("native", "ptc", "both"), help="offer tools directly, only through run_code, or both ways")
    add("--verbose", action="store_true", help="print the traceback when a tool raises")


class _Once(argparse.Action):
    """A second config must not take the place of the first, and so drop its rules, unseen."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: object, *_: object) -> None:
        if getattr(args, self.dest) is not None:
            parser.error(f"{self.option_strings[0]} can be given only once")
        setattr(args, self.dest, value)


@contextlib.asynccontextmanager
async def open_session(
    args: argparse.Namespace,
    *,
    mode: ToolPresentationMode,
    approver: Approver | None,
    max_prompt_chars: int | None = None,
    store: RunStore | None = None,
    spills: bool = False,
) -> AsyncIterator[Agent]:
    """Yield a scope with the tools, policies, MCP servers and log that the flags and the config ask for.

    ``mode`` is the command's default: ``--mode``, and then the config's ``mode``, come before it. The config can
    only lower ``max_prompt_chars``. With ``spills``, long results are spilled even if the config does not ask for it.
    Raises `InputError` for a bad flag or file. A user's tool may print, so a command whose standard output is
    spoken for enters `streams.reserved_stdout` first.
    """
    from dsh_sched.workspace import workspace_tools

    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(_showing_warnings(args.verbose))
        root = "." if args.root is None else args.root
        if not os.path.isdir(root):
            raise InputError(f"--root {args.root}: there is no such folder")
        config = Config() if args.config is None else read_config(args.config, root)
        credential_files = list(config.credential_files)
        servers = _all_servers(config, args.mcp_config, root, credential_files.append)
        sandbox = _with_preload(config.sandbox, args.preload)
        loaded_before = set(sys.modules)
        tools = [(path, tool) for path in args.tools for tool in stack.enter_context(open_tools(path))]

        log_path = config.log if args.log is None else args.log
        log = None if log_path is None else stack.enter_context(FileLog(log_path, **config.log_options))
        options = {**config.runtime, "mode": args.mode or config.runtime.get("mode", mode)}
        if max_prompt_chars is not None:
            configured = options.setdefault("max_prompt_chars", max_prompt_chars)
            if type(configured) is int:  # The runtime refuses any other.
                options["max_prompt_chars"] = min(configured, max_prompt_chars)
        with blaming(config.source):
            runtime = await stack.enter_async_context(open_runtime(**options, log=log, sandbox=sandbox, store=store))
        if args.root is not None:
            _reserve_own_files(runtime, args, config, loaded_before)
            for path in credential_files:
                runtime.reserve(path)
            with blaming(config.source, "workspace"):
                switches = {switch: getattr(args, switch) for switch in SWITCHES}
                for tool in workspace_tools(args.root, **switches, **config.workspace):
                    runtime.register(tool)

        # One scope down, so that a user's tool can take the place of a workspace tool.
        scope = runtime.agent(COMMAND_AGENT, approver=approver)
        absent = {name for name in _FLAG_OF_TOOL if scope.get(name) is None} - {tool.name for _, tool in tools}
        for name, arguments in _policies(config, spills, absent).items():
            with blaming(config.source, name):
                stack.callback(POLICIES[name](scope, **arguments))
        for path, tool in tools:
            try:
                scope.register(tool)
            except ValueError as error:
                raise InputError(f"{path}: {error}") from None
        try:
            await stack.enter_async_context(mount(scope, servers))
        except (ModuleNotFoundError, ValueError) as error:
            raise InputError(str(error)) from None
        _check_rules(config, scope, servers)
        _advise_once(scope)
        yield scope


def _policies(config: Config, spills: bool, absent: set[str]) -> Mapping[str, Mapping[str, Any]]:
    """The arguments of each policy. Rules for tools whose flag is off are left out, or the library would warn."""
    policies = dict(config.policies)
    if "permissions" in policies:
        policies["permissions"] = {
            key: value if key == "default" else [name for name in value if name not in absent]
            for key, value in policies["permissions"].items()
        }
    if spills:
        policies.setdefault("spill", {})
    return policies


def _reserve_own_files(runtime: Scope, args: argparse.Namespace, config: Config, loaded_before: set[str]) -> None:
    """The config's store and log count even if this command does not open them, since another one does."""
    for path in filter(None, (args.config, *args.tools, *args.mcp_config)):
        runtime.reserve(path)
    if config.log is not None:
        for ending in ("", ".[0-9]*", ".next"):
            runtime.reserve(config.log.replace("{pid}", "[0-9]*") + ending)
    for store in (config.store, getattr(args, "store", None)):
        if store is not None and not is_url(store):
            for ending in ("", "-wal", "-shm", "-holder-*"):
                runtime.reserve(store + ending)
    # The tools' own modules run unconfined at the next start. Installed ones are read-only already.
    folders = tuple(os.path.join(os.path.dirname(os.path.abspath(path)), "") for path in args.tools)
    for name in sys.modules.keys() - loaded_before:
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec is not None and spec.has_location and spec.origin.startswith(folders):
            for path in filter(None, (spec.origin, spec.cached, os.path.splitext(spec.origin)[0])):
                runtime.reserve(path, readable=True)


def _with_preload(sandbox: SandboxConfig, flags: list[str]) -> SandboxConfig:
    names = [name.strip() for flag in flags for name in flag.split(",")]
    try:
        return attrs.evolve(sandbox, preload=[*sandbox.preload, *names])
    except ValueError:
        raise InputError(f"--preload {' '.join(flags)}: give the name of a module or a package") from None


def _all_servers(
    config: Config, paths: list[str], root: str, on_file: Callable[[str], object]
) -> Mapping[str, ServerConfig]:
    servers = dict(config.servers)
    for path in paths:
        for name, server in read_mcp_config(path, root, on_file).items():
            if servers.setdefault(name, server) != server:
                raise InputError(f"{path}: another file sets up MCP server {name!r} differently; rename or remove one")
    return servers


def _check_rules(config: Config, scope: Scope, servers: Mapping[str, ServerConfig]) -> None:
    """A tool may rightly be absent if its flag is off, or if its server has no tools, as when that is down."""
    names = [schema.name for schema in scope.schemas()]
    down = tuple(f"{server}__" for server in servers if not any(name.startswith(f"{server}__") for name in names))
    for kind in ("deny", "ask", "allow"):
        for name in config.policies.get("permissions", {}).get(kind, ()):
            if not name.startswith(down) and (fault := misspelling(name, names, [*_OPTIONAL_TOOLS, *down])):
                with blaming(config.source, "permissions"):
                    raise ValueError(f"{kind} names {fault}")


def _advise_once(scope: Scope) -> None:
    """Tell of the failures that the command's user can mend, and the model cannot."""
    complain_once = functools.cache(complain)

    def on_result(execution: ToolExecution, result: ToolExecutionResult) -> None:
        if execution.name in _FLAG_OF_TOOL and execution.scope.get(execution.name) is None:
            complain_once(f"{execution.name} needs the flag {_FLAG_OF_TOOL[execution.name]}")

    def on_error(execution: ToolExecution, error: BaseException) -> None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if type(error) is RuntimeError and frames and "get_running_loop" in frames[-1].f_code.co_names:
            complain_once(f"tool {execution.name!r} needs asyncio; put `import asyncio` at the top of its --tools file")

    scope.on("tools/result", on_result)
    scope.on("tools/error", on_error)


class _Complaints(logging.Handler):
    def __init__(self, verbose: bool) -> None:
        super().__init__(logging.WARNING)
        self._verbose = verbose

    def emit(self, record: logging.LogRecord) -> None:
        if self._verbose:
            complain(self.format(record))
        else:
            cause = record.exc_info and record.exc_info[1]
            said = "".join(traceback.format_exception_only(cause)).strip() if cause else ""
            complain(record.getMessage() + (f" {said:.500}; --verbose shows where" if cause else ""))


@contextlib.contextmanager
def _showing_warnings(verbose: bool) -> Iterator[None]:
    """Python's own last-resort handler would print tracebacks, and a tool's text unescaped."""
    previous, logging.lastResort = logging.lastResort, _Complaints(verbose)
    try:
        yield
    finally:
        logging.lastResort = previous
