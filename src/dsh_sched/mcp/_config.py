"""How to reach a server, and the reading of that from the files that users have."""

import difflib
import logging
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal
from urllib.parse import urlsplit

import attrs

logger = logging.getLogger("dsh_sched.mcp")


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_list(value: object) -> bool:
    return isinstance(value, (list, tuple)) and all(isinstance(item, str) for item in value)


def _is_table(value: object, of: type = str) -> bool:
    return isinstance(value, Mapping) and all(isinstance(k, str) and isinstance(v, of) for k, v in value.items())


def _is_headers(value: Any) -> bool:
    return _is_table(value) and all(
        re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) and re.fullmatch(r"[\t -~]*", text)
        for name, text in value.items()
    )


def _is_url(value: Any) -> bool:
    try:
        return _is_text(value) and (parts := urlsplit(value)).scheme in ("http", "https") and bool(parts.hostname)
    except ValueError:
        return False


def _is_duration(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _field(default: Any, is_sound: Callable[[Any], bool], wanted: str, *, repr: bool = True) -> Any:
    def check(owner: object, field: "attrs.Attribute[Any]", value: object) -> None:
        # The value stays out of the message, as it may be a secret.
        if not (value is default is None or is_sound(value)):
            raise ValueError(f"{field.name!r} must be {wanted}")

    return attrs.field(default=default, validator=check, repr=repr)


_NAMES = 'a list of the server\'s own tool names, such as ["git_log"]'
_DURATION = "a positive number of milliseconds, without quotes"


@attrs.frozen(kw_only=True)
class ServerConfig:
    """A server to start (``command``) or to reach over HTTP (``url``).

    ``parallel`` overrides ``readOnlyHint``, for all tools or by the server's own tool names. ``legacy`` opens with
    the 2025 handshake, without first asking whether the server has the 2026 protocol.
    """

    command: str | None = _field(None, _is_text, 'a program\'s name or path; its arguments go in "args"')
    args: Sequence[str] = _field((), _is_list, 'a list of strings, such as ["--port", "80"]')
    env: Mapping[str, str] = _field(attrs.Factory(dict), _is_table, "a table of strings", repr=False)
    cwd: str | None = _field(None, _is_text, "a folder's path, as a string")
    url: str | None = _field(None, _is_url, "an address that starts with http:// or https://")
    headers: Mapping[str, str] = _field(
        attrs.Factory(dict), _is_headers, "a table of header names and one-line ASCII strings", repr=False
    )
    sse: bool = _field(False, lambda value: isinstance(value, bool), "true or false")
    legacy: bool = _field(False, lambda value: isinstance(value, bool), "true or false")
    timeout_ms: float = _field(120_000, _is_duration, _DURATION)
    connect_timeout_ms: float = _field(20_000, _is_duration, _DURATION)
    parallel: bool | Mapping[str, bool] | None = _field(
        None,
        lambda value: isinstance(value, bool) or _is_table(value, bool),
        "true, false, or a table such as {git_log = false}",
    )
    include_tools: Sequence[str] | None = _field(None, _is_list, _NAMES)
    exclude_tools: Sequence[str] = _field((), _is_list, _NAMES)

    def __attrs_post_init__(self) -> None:
        if (self.command is None) == (self.url is None):
            raise ValueError("give exactly one of 'command', to start a server, and 'url', to reach one")
        owner, foreign = ("url", ("headers", "sse")) if self.url is None else ("command", ("args", "env", "cwd"))
        for key in foreign:
            if getattr(self, key):
                raise ValueError(f"{key!r} applies only to a server with a {owner!r}; remove it")


_ALIASES = {
    "serverUrl": "url",
    "httpUrl": "url",
    "http_headers": "headers",
    "transport": "type",
    "transportType": "type",
    "includeTools": "include_tools",
    "enabled_tools": "include_tools",
    "excludeTools": "exclude_tools",
    "disabledTools": "exclude_tools",
    "disabled_tools": "exclude_tools",
}
# What other clients keep for themselves. None of it restricts a server, and their grants are not ours.
_PASSED_OVER = {
    "alwaysAllow", "autoApprove", "trust", "description", "name", "icon", "gallery", "version", "source", "dev",
    "watchPaths", "timeout", "disabled", "enabled",
}  # fmt: skip
_KEYS = [*(key for key in attrs.fields_dict(ServerConfig) if key != "sse"), "type"]
_TYPES: dict[str, Literal["command", "url"]] = {
    "stdio": "command",
    "local": "command",
    "http": "url",
    "streamablehttp": "url",
    "sse": "url",
}


def parse_servers(mapping: Mapping[str, Any]) -> dict[str, ServerConfig]:
    """Read the ``[mcp]`` table of dsh.toml, or the ``mcpServers`` object of another client's JSON.

    Disabled servers are left out, and ``${VARIABLE}`` is replaced from the environment. Raises `ValueError`.
    """
    if not isinstance(mapping, Mapping):
        raise ValueError(f"the MCP servers must be a table of servers by name, not {type(mapping).__name__}")
    servers = {}
    for name, entry in mapping.items():
        try:
            if not isinstance(entry, Mapping):
                raise ValueError("it must be a table with a 'command' or a 'url', under the server's name")
            if _is_enabled(entry):
                servers[name] = _parse_server(entry)
                if entry.get("timeout") is not None:
                    logger.warning(
                        "MCP server %r: 'timeout' is ignored, as clients differ on its unit; write 'timeout_ms'", name
                    )
        except ValueError as error:
            raise ValueError(f"MCP server {name!r}: {error}") from None
    check_names(servers)
    return servers


def check_names(servers: Mapping[str, object]) -> None:
    """A tool's name must say which server it belongs to, since permission rules go by it."""
    for name in servers:
        if not _is_text(name) or not name.isprintable():
            raise ValueError(f"MCP server {name!r}: its name must be printable text")
        for other in servers:
            if other != name and f"{name}__".startswith(f"{other}__"):
                raise ValueError(f"MCP server {name!r}: its tools could be taken for those of {other!r}; rename one")


def _is_enabled(entry: Mapping[str, Any]) -> bool:
    for key in ("disabled", "enabled"):
        if not isinstance(entry.get(key), bool | None):
            raise ValueError(f"{key!r} must be true or false, without quotes")
    return entry.get("disabled") is not True and entry.get("enabled") is not False


def _parse_server(entry: Mapping[str, Any]) -> ServerConfig:
    fields: dict[str, Any] = {}
    for written, value in entry.items():
        key = _ALIASES.get(written, written)
        if value is None or key in _PASSED_OVER:
            continue
        if key not in _KEYS:
            close = difflib.get_close_matches(str(key).lower(), [*_KEYS, "disabled"], n=1)
            advice = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(_KEYS)}"
            raise ValueError(f"unknown key {written!r}; {advice}")
        if key in ("command", "args", "env", "cwd", "url", "headers"):
            value = _expanded(value, written)
        if key in fields and fields[key] != value:
            raise ValueError(f"{written!r} and another key both give the {key!r}; keep one")
        fields[key] = value
    if "type" in fields:
        written = fields.pop("type")
        kind = re.sub("[-_]", "", str(written).lower())
        if kind not in _TYPES:
            raise ValueError(f"'type' must be 'stdio', 'http' or 'sse', not {written!r}")
        if _TYPES[kind] not in fields:
            raise ValueError(f"'type' is {written!r}, so it needs a {_TYPES[kind]!r}")
        fields["sse"] = kind == "sse"
    return ServerConfig(**fields)


def _expanded(value: Any, key: str, nested: bool = False) -> Any:
    def variable(match: re.Match[str]) -> str:
        name, has_default, default = match[1].removeprefix("env:").partition(":-")
        if not has_default and name not in os.environ:
            raise ValueError(
                f"{key!r} uses the variable {name!r}, which is not set; set it, or write ${{NAME:-default}}"
            )
        return os.environ.get(name) or default

    if isinstance(value, str):
        return re.sub(r"\$\{([^{}]+)\}", variable, value)
    if nested:
        return str(value).lower() if isinstance(value, int) else value
    if isinstance(value, Mapping):
        return {name: _expanded(item, key, True) for name, item in value.items()}
    return tuple(_expanded(item, key, True) for item in value) if isinstance(value, list) else value
