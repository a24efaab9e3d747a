"""Other clients' ways to write a server's entry, turned into ours.

A key is translated, or passed over, only if we know that it does not restrict the server. Any other is left as it is,
to be refused: a server must never run with less restraint than its user wrote.
"""

import contextlib
import os
import shlex
import shutil
from collections.abc import Callable, Mapping
from typing import Any

from ._config import OAUTH_KEYS
from ._variables import NeedsItsClient

ALIASES = {
    "serverUrl": "url",
    "httpUrl": "url",
    "http_headers": "headers",
    "environment": "env",
    "envFile": "env_file",
    "transport": "type",
    "transportType": "type",
    "includeTools": "include_tools",
    "enabled_tools": "include_tools",
    "excludeTools": "exclude_tools",
    "disabledTools": "exclude_tools",
    "disabled_tools": "exclude_tools",
    "startup_timeout_ms": "connect_timeout_ms",
}
_SECONDS = {"startup_timeout_sec": "connect_timeout_ms", "tool_timeout_sec": "timeout_ms"}
# What other clients keep for themselves. Their grants are not ours.
_PASSED_OVER = {
    "alwaysAllow", "autoApprove", "trust", "description", "name", "title", "icon", "gallery", "registry", "version",
    "source", "dev", "watchPaths", "alwaysLoad", "remote", "remoteConfigured", "required", "comment", "disabled",
    "enabled", "sandboxEnabled", "supports_parallel_tool_calls",
}  # fmt: skip
_COMMENT_PREFIXES = ("_", "$", "//", "#")
# Ways to get credentials that we lack. Without them the server refuses us, so they restrict nothing.
_OTHER_CREDENTIALS = ("oauth_resource", "authProviderType", "targetAudience", "targetServiceAccount", "headersHelper")
_OAUTH_ALIASES = {key.replace("_", ""): key for key in OAUTH_KEYS} | {"scope": "scopes"}
_FOR_A_PROCESS = ("args", "env", "environment", "envFile", "cwd")


def translate(written: Mapping[str, Any], warn: Callable[[str], None]) -> dict[str, Any]:
    """The entry, with no keys but ours, their `ALIASES`, and unknown ones. Raises `NeedsItsClient`."""
    _refuse_what_we_cannot_do(written)
    entry = {
        key: value
        for key, value in _flattened(written).items()
        if value is not None and key not in _PASSED_OVER and not str(key).startswith(_COMMENT_PREFIXES)
    }
    for key in ("command", "url", "cwd", "envFile"):  # A form in a client's settings saves its blank fields.
        if entry.get(key) == "":
            del entry[key]
    if written.get("sandboxEnabled") is False:
        entry.pop("sandbox", None)
    if entry.pop("timeout", None) is not None:
        warn("'timeout' is ignored, as clients differ on its unit; write 'timeout_ms'")
    for key, ours in _SECONDS.items():
        if type(entry.get(key)) in (int, float):
            entry.setdefault(ours, entry.pop(key) * 1000)
    if isinstance(entry.get("tools"), list) and "include_tools" not in entry:  # Copilot's.
        tools = entry.pop("tools")
        if "*" not in tools:
            entry["include_tools"] = tools
    _translate_named_variables(entry)
    if "command" in entry:
        _split_command(entry)
    elif any(ALIASES.get(key, key) == "url" for key in entry):
        _translate_oauth(entry, warn)
        _drop_what_a_url_cannot_use(entry, warn)
    return entry


def _refuse_what_we_cannot_do(entry: Mapping[str, Any]) -> None:
    if entry.get("sandboxEnabled") not in (None, False):
        raise NeedsItsClient("it asks for a sandbox, and mounted servers get none; to run it so, drop 'sandboxEnabled'")
    if "settings" in entry and not entry.get("command"):
        raise NeedsItsClient("an editor's extension starts it; in place of 'settings', give its 'command' or 'url'")


def _flattened(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    rest = dict(entry)
    if isinstance(entry.get("transport"), Mapping):
        transport = rest.pop("transport")
        return {**transport, **rest}
    if isinstance(entry.get("command"), Mapping) and "path" in entry["command"]:  # Zed's older form.
        command = dict(rest.pop("command"))
        command["command"] = command.pop("path")
        rest.pop("settings", None)
        return {**command, **rest}
    return rest


def _translate_named_variables(entry: dict[str, Any]) -> None:
    """Codex has no placeholders. It has keys that name the variables to pass on."""
    env, headers = {}, {}
    if isinstance(entry.get("env_vars"), list) and all(isinstance(name, str) for name in entry["env_vars"]):
        env = {name: f"${{env:{name}}}" for name in entry.pop("env_vars") if name in os.environ}
    if isinstance(entry.get("env_http_headers"), Mapping):
        named = entry.pop("env_http_headers").items()
        headers = {header: f"${{env:{name}}}" for header, name in named if os.environ.get(str(name))}
    if "bearer_token_env_var" in entry:
        headers["Authorization"] = f"Bearer ${{env:{entry.pop('bearer_token_env_var')}}}"
    for key, added in (("env", env), ("http_headers", headers)):
        if added and isinstance(entry.get(key, {}), Mapping):
            entry[key] = {**added, **entry.get(key, {})}


def _split_command(entry: dict[str, Any]) -> None:
    """OpenCode writes a command and its arguments as one list, and Cursor takes them as one line."""
    command = entry["command"]
    words = []
    if isinstance(command, list) and entry.get("type") == "local":
        words = command
    elif isinstance(command, str) and " " in command and not shutil.which(command):
        with contextlib.suppress(ValueError):
            words = shlex.split(command)
        if not (words and shutil.which(words[0])):
            return
    if words and not entry.get("args"):
        entry["command"], entry["args"] = words[0], words[1:]


def _translate_oauth(entry: dict[str, Any], warn: Callable[[str], None]) -> None:
    """Cursor calls the table ``auth``, and Codex and Copilot put the scopes beside it."""
    scopes = entry.pop("scopes", entry.pop("oauthScopes", None))
    written = {} if scopes is None else {"scopes": scopes}
    for key in ("auth", "oauth"):
        table = entry.pop(key, False)
        if isinstance(table, Mapping):
            written.update(table)
        elif not isinstance(table, bool) and table != "oauth":
            warn(f"{key!r} is ignored, as it is not a table")
    oauth = {}
    for key, value in written.items():
        ours = _OAUTH_ALIASES.get(str(key).lower().replace("_", ""))
        if ours is not None:
            oauth[ours] = value.split() if ours == "scopes" and isinstance(value, str) else value
        elif key == "callbackPort":  # Claude Code's.
            oauth.setdefault("redirect_uri", f"http://localhost:{value}/callback")
        elif key != "enabled":
            warn(f"{key!r} is ignored; the keys of 'oauth' are {', '.join(OAUTH_KEYS)}")
    if oauth:
        entry["oauth"] = oauth


def _drop_what_a_url_cannot_use(entry: dict[str, Any], warn: Callable[[str], None]) -> None:
    for key in _OTHER_CREDENTIALS:
        if entry.pop(key, False) is not False:
            warn(f"{key!r} is ignored; use dsh-sched login, or put a token in 'headers'")
    for key in _FOR_A_PROCESS:
        if entry.pop(key, None):
            warn(f"{key!r} is ignored, as it applies only to a server with a 'command'")
