"""How to reach a server."""

import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import attrs

logger = logging.getLogger("dsh_sched.mcp")

DESCRIPTION_CHARS = 2048  # Claude Code cuts a tool's description here, and tells nobody.
NEEDS_EXTRA = 'needs the mcp extra: pip install ".[mcp]"'
OAUTH_KEYS = ("client_id", "client_secret", "issuer", "redirect_uri", "scopes")


class BadServerError(ValueError):
    """One server's entry or name is wrong. The command finds the entry's line by ``server``."""

    def __init__(self, server: str, problem: object) -> None:
        super().__init__(server, problem)
        self.server = server
        self.problem = problem

    def __str__(self) -> str:
        return f"MCP server {self.server!r}: {self.problem}"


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
        return _is_text(value) and urlsplit(value).scheme in ("http", "https") and bool(urlsplit(value).hostname)
    except ValueError:
        return False


def _is_oauth(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        _is_list(item) if key == "scopes" else key in OAUTH_KEYS and _is_text(item) for key, item in value.items()
    )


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
    the 2025 handshake, without first asking whether the server has the 2026 protocol. ``idempotent`` names the
    tools that a durable run may repeat after a crash without asking; ``idempotentHint`` grants nothing. ``oauth``
    has the scopes for `login` to ask for, and the client to sign in as where the issuer registers none by itself.
    """

    command: str | None = _field(None, _is_text, 'a program\'s name or path; its arguments go in "args"')
    args: Sequence[str] = _field((), _is_list, 'a list of strings, such as ["--port", "80"]')
    env: Mapping[str, str] = _field(attrs.Factory(dict), _is_table, "a table of strings", repr=False)
    cwd: str | None = _field(None, _is_text, "a folder's path, as a string")
    url: str | None = _field(None, _is_url, "an address that starts with http:// or https://")
    headers: Mapping[str, str] = _field(
        attrs.Factory(dict), _is_headers, "a table of header names and one-line ASCII strings", repr=False
    )
    oauth: Mapping[str, Any] = _field(
        attrs.Factory(dict),
        _is_oauth,
        f"a table of the strings {', '.join(OAUTH_KEYS[:-1])} and the list scopes",
        repr=False,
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
    idempotent: Sequence[str] = _field((), _is_list, _NAMES)

    def __attrs_post_init__(self) -> None:
        if (self.command is None) == (self.url is None):
            raise ValueError("give exactly one of 'command', to start a server, and 'url', to reach one")
        owner, foreign = (
            ("url", ("headers", "oauth", "sse")) if self.url is None else ("command", ("args", "env", "cwd"))
        )
        for key in foreign:
            if getattr(self, key):
                raise ValueError(f"{key!r} applies only to a server with a {owner!r}; remove it")


def check_names(servers: Mapping[str, object]) -> None:
    """A tool's name must say which server it belongs to, since permission rules go by it."""
    for name in servers:
        if not _is_text(name) or not name.isprintable():
            raise BadServerError(name, "its name must be printable text")
        for other in servers:
            if other != name and f"{name}__".startswith(f"{other}__"):
                raise BadServerError(name, f"its tools could be taken for those of {other!r}; rename one")
