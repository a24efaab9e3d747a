"""Servers' configs from the tables that users have."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs

from ._config import BadServerError, ServerConfig, check_names, logger
from ._dialects import ALIASES, translate
from ._text import printable
from ._variables import NeedsItsClient, Variables

_KEYS = [*(key for key in attrs.fields_dict(ServerConfig) if key != "sse"), "env_file", "type"]
_EXPANDED = ("command", "args", "env", "env_file", "cwd", "url", "headers", "oauth")
_TYPES: dict[str, Literal["command", "url"]] = {
    "stdio": "command",
    "local": "command",
    "http": "url",
    "streamablehttp": "url",
    "remote": "url",
    "sse": "url",
}


def parse_servers(
    mapping: Mapping[str, Any],
    *,
    folder: str | os.PathLike[str] = "",
    workspace: str | os.PathLike[str] = ".",
    on_file: Callable[[str], object] | None = None,
) -> dict[str, ServerConfig]:
    """Read the ``[mcp]`` table of dsh.toml, or the ``mcpServers`` object of another client's JSON.

    Placeholders are filled in, ``${workspaceFolder}`` with ``workspace``, and the paths of ``cwd`` and ``env_file``
    start from ``folder``. An entry that cannot be used is left out, with a warning on the ``dsh_sched.mcp`` logger.
    ``on_file`` is given the path of each file that an entry takes values from, even an entry that is off or left out.
    Raises `ValueError` if a mistake leaves no server at all, or if names clash.
    """
    if not isinstance(mapping, Mapping):
        raise ValueError(f"the MCP servers must be a table of servers by name, not {type(mapping).__name__}")
    variables = Variables(os.fspath(folder), os.path.abspath(workspace))
    if on_file is not None:
        for path in variables.files_named(mapping):
            on_file(path)
    servers = {}
    faults = {}
    for name, entry in mapping.items():
        try:
            if _is_enabled(entry):
                servers[name] = _parse_server(name, entry, variables)
        except NeedsItsClient as error:
            _warn(name, f"it is left out: {error}")
        except ValueError as error:
            faults[name] = error
    for name, fault in faults.items():
        if not servers:
            raise BadServerError(name, fault)
        _warn(name, f"it is left out: {fault}")
    check_names(servers)
    return servers


def _warn(name: str, problem: str) -> None:
    logger.warning("%s", printable(f"MCP server {name!r}: {problem}"))


def _is_enabled(entry: object) -> bool:
    if not isinstance(entry, Mapping):
        raise ValueError("it must be a table with a 'command' or a 'url', under the server's name")
    for key in ("disabled", "enabled"):
        if not isinstance(entry.get(key), bool | None):
            raise ValueError(f"{key!r} must be true or false, without quotes")
    return entry.get("disabled") is not True and entry.get("enabled") is not False


def _parse_server(name: str, entry: Mapping[str, Any], variables: Variables) -> ServerConfig:
    fields: dict[str, Any] = {}
    for written, value in translate(entry, lambda problem: _warn(name, problem)).items():
        key = ALIASES.get(written, written)
        if key not in _KEYS:
            close = difflib.get_close_matches(str(key).lower(), [*_KEYS, "disabled"], n=1)
            advice = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(_KEYS)}"
            raise ValueError(f"unknown key {written!r}; {advice}")
        if key in _EXPANDED:
            value = variables.expand(value, key)
        elif key.endswith("_ms") and isinstance(value, str) and value.isdecimal():
            value = int(value)
        if key in fields and fields[key] != value:
            raise ValueError(f"{written!r} and another key both give the {key!r}; keep one")
        fields[key] = value
    if "type" in fields:
        fields["sse"] = _checked_type(fields.pop("type"), fields) == "sse"
    env_file = fields.pop("env_file", None)
    return _with_files(ServerConfig(**fields), env_file, variables)


def _checked_type(written: object, fields: Mapping[str, Any]) -> str:
    kind = re.sub(r"[-_\s]", "", str(written).lower())
    if kind not in _TYPES:
        raise ValueError(f"'type' must be 'stdio', 'http' or 'sse', not {written!r}")
    if _TYPES[kind] not in fields:
        raise ValueError(f"'type' is {written!r}, so it needs a {_TYPES[kind]!r}")
    return kind


def _with_files(server: ServerConfig, env_file: object, variables: Variables) -> ServerConfig:
    if env_file is not None:
        if not isinstance(env_file, str) or server.command is None:
            raise ValueError("'env_file' must be a file's path, for a server with a 'command'")
        server = attrs.evolve(server, env={**variables.read_env_file(env_file), **server.env})
    if server.cwd and variables.folder:
        server = attrs.evolve(server, cwd=variables.path(server.cwd))
    return server
