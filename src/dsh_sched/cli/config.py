"""``dsh.toml``, and other clients' files. Keys are the library's own arguments, and it judges their values."""

import contextlib
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import tomli

from dsh_sched import SandboxConfig, open_runtime, policies
from dsh_sched.mcp import ServerConfig, parse_servers

from .clients import project_of, server_entries
from .errors import InputError
from .reading import Source, read_source, suggestion

POLICIES: Mapping[str, Callable[..., Callable[[], None]]] = {
    "permissions": policies.permissions,
    "redact": policies.redact,
    "retry": policies.retry,
    "spill": policies.spill,
}
_TOP = ""
_LOG_OPTIONS = ("log_fsync", "log_max_bytes", "log_keep")
_TABLES = ("sandbox", "workspace", *POLICIES, "mcp")


def _arguments(function: Callable[..., object]) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name not in ("scope", *_TABLES)]


KEYS = {
    _TOP: [*_arguments(open_runtime), *_LOG_OPTIONS, *_TABLES],
    "sandbox": _arguments(SandboxConfig),
    "workspace": ["hidden", "read_only", "env"],
    **{name: _arguments(policy) for name, policy in POLICIES.items()},
}
# The library takes any iterable, path or truth value for these, so a wrong TOML type would pass for another.
_LISTS = ("allow", "ask", "deny", "hidden", "patterns", "preload", "read_only", "tools")
_PATHS = ("directory", "log", "store")
_SWITCHES = ("log_fsync", "ordered_sub_calls")
_LEAST = {"log_max_bytes": 1, "log_keep": 0}
_FLAGS = ("files", "root", "shell", "tools", "write")


@attrs.frozen
class Config:
    """``runtime`` has arguments of `open_runtime`, and ``policies`` those of each policy that is asked for."""

    source: Source = attrs.Factory(lambda: Source("", ""))
    runtime: Mapping[str, Any] = attrs.Factory(dict)
    log: str | None = None
    log_options: Mapping[str, Any] = attrs.Factory(dict)
    sandbox: SandboxConfig = attrs.Factory(SandboxConfig)
    policies: Mapping[str, Mapping[str, Any]] = attrs.Factory(dict)
    servers: Mapping[str, ServerConfig] = attrs.Factory(dict)
    store: str | None = None
    workspace: Mapping[str, Any] = attrs.Factory(dict)
    credential_files: Sequence[str] = ()  # The files that the servers' entries take values from.


def is_url(store: str) -> bool:
    return "://" in store


def read_config(path: str, root: str = ".") -> Config:
    source = read_source(path)
    document = _toml(source)
    folder = os.path.dirname(path)
    top = _checked(source, folder, _TOP, document)
    tables = {name: _checked(source, folder, name, top.pop(name)) for name in KEYS if name in top}
    if "retry" in tables and "tools" not in tables["retry"]:
        raise _error(source, _TOP, "retry", "[retry] needs tools, a list of the tools that are safe to run again")
    if "redact" in tables and "patterns" not in tables["redact"]:
        raise _error(source, _TOP, "redact", "[redact] needs patterns, a list of regular expressions")
    limits, workspace = tables.pop("sandbox", {}), tables.pop("workspace", {})
    limits["preload"] = [
        os.path.join(folder, os.path.expanduser(each)) if "/" in each else each for each in limits.get("preload", ())
    ]
    with blaming(source, "sandbox"):
        sandbox = SandboxConfig(**limits)
    credential_files: list[str] = []
    servers = _servers(source, top.pop("mcp", {}), os.path.abspath(folder), root, credential_files.append)
    if "log_keep" in top and "log_max_bytes" not in top:
        raise _error(source, _TOP, "log_keep", "log_keep counts rotated files, so it needs log_max_bytes")
    log, store = top.pop("log", None), top.pop("store", None)
    log_options = {key.removeprefix("log_"): top.pop(key) for key in _LOG_OPTIONS if key in top}
    return Config(source, top, log, log_options, sandbox, tables, servers, store, workspace, credential_files)


def read_mcp_config(
    path: str, root: str = ".", on_file: Callable[[str], object] | None = None
) -> dict[str, ServerConfig]:
    """The servers of another client's file, whose other settings are its own.

    In a project's file, paths mean what they mean to that client. For any other, ``root`` is the workspace.
    """
    source = read_source(path)
    document = _toml(source) if path.endswith(".toml") else source.commented_json()
    entries = server_entries(document, os.path.abspath(root))
    if entries is None:
        raise source.error('it must be one JSON object, with the servers under the key "mcpServers"')
    project = project_of(path)
    if project is None:
        return _servers(source, entries, os.path.dirname(os.path.abspath(path)), root, on_file)
    servers = _servers(source, entries, project, project, on_file)
    for name, server in servers.items():
        if server.command is not None and server.cwd is None and project != os.getcwd():
            servers[name] = attrs.evolve(server, cwd=project)
    return servers


def _toml(source: Source) -> dict[str, Any]:
    try:
        return tomli.loads(source.text)
    except tomli.TOMLDecodeError as error:
        raise source.syntax_error("TOML", error.msg, error.pos) from None
    except (RecursionError, ValueError) as error:
        raise source.error(f"not valid TOML: {error}") from None


@contextlib.contextmanager
def blaming(source: Source, table: str = _TOP) -> Iterator[None]:
    """Turn the library's refusal of a value into an error at the key that it names."""
    try:
        yield
    except (TypeError, ValueError) as error:
        key = next((word for word in re.findall(r"\w+", str(error)) if word in KEYS[table]), "")
        raise _error(source, table, key, f"[{table}] {error}" if table else str(error)) from None


def _checked(source: Source, folder: str, table: str, values: dict[str, Any]) -> dict[str, Any]:
    """The table's values, with paths made relative to the file's ``folder``."""
    for key, value in values.items():
        if key not in KEYS[table]:
            place = f" in [{table}]" if table else ""
            raise _error(source, table, key, f"unknown key {key!r}{place}; {_advice(table, key)}")
        if wanted := _wanted_type(key, value):
            raise _error(source, table, key, f"{key} must be {wanted}, not {value!r:.80}")
    paths = [key for key in _PATHS if key in values and not (key == "store" and is_url(values[key]))]
    return values | {key: os.path.join(folder, os.path.expanduser(values[key])) for key in paths}


def _wanted_type(key: str, value: object) -> str | None:
    if key in _TABLES and not isinstance(value, dict):
        return f"a table, written [{key}]"
    if key in _LISTS and not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        return 'a list of strings, such as ["a", "b"]'
    if key in _PATHS and not (isinstance(value, str) and value.strip() and "\0" not in value):
        return "a path, in quotes"
    if key in _SWITCHES and not isinstance(value, bool):
        return "true or false, without quotes"
    if key in _LEAST and not (type(value) is int and value >= _LEAST[key]):
        return f"a whole number of at least {_LEAST[key]}"
    return None


def _advice(table: str, key: str) -> str:
    if table == _TOP and key in _FLAGS:
        return f"use the flag --{key}"
    for other, keys in KEYS.items():
        if key in keys:
            return f"it belongs in [{other}]" if other else "it belongs at the top of the file, above every table"
    return suggestion(key, KEYS[table])


def _servers(
    source: Source, entries: Any, folder: str, workspace: str, on_file: Callable[[str], object] | None
) -> dict[str, ServerConfig]:
    try:
        return parse_servers(entries, folder=folder, workspace=workspace, on_file=on_file)
    except ValueError as error:
        server = re.escape(getattr(error, "server", ""))
        found = server and re.search(rf'"{server}"\s*:|\bmcp\."?{server}\b', source.text)
        raise source.error(str(error), found.start() if found else None) from None


def _error(source: Source, table: str, key: str, problem: str) -> InputError:
    """TOML parsers keep no positions, so the line is the first where the key is set after the table is named."""
    position = 0
    for name in filter(None, (table, key)):
        setting = re.compile(rf"""^[^#\n]*?(?<![\w-]){re.escape(name)}["']?[ \t]*[\].=]""", re.MULTILINE)
        if not (found := setting.search(source.text, position)):
            return source.error(problem)
        position = found.start()
    return source.error(problem, position)
