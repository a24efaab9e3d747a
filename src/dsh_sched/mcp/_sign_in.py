"""Sign-ins to HTTP servers. The SDK's OAuth client gets, stores and refreshes the tokens, by the server's URL.

A mounted server never opens a browser. When it needs a sign-in, it leaves a note of its name beside the tokens, and
fails with the command to run. The note lets ``dsh-sched login NAME`` work in any terminal, without the config file or
the variables that a client gave to ``serve``, and it says which scopes the server found missing.
"""

import contextlib
import functools
import json
import os
import shlex
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import anyio
from mcp.client.oauth import (
    AuthorizationRequiredError,
    Challenge,
    FileOAuthStore,
    OAuthApp,
    OAuthError,
    PreRegistrationRequiredError,
    RegisteredClient,
    ServerSettings,
    StoreKey,
    UserAuth,
    authorize_in_browser,
)

from ._config import ServerConfig
from ._text import printable

_POLL_SECONDS = 1
_IN_THE_TABLE = "in the server's 'oauth' table, and log in with --config or --mcp-config"


class _Store(FileOAuthStore):
    """The SDK's file, which only its owner can read. Reading does not make it, as most servers need no sign-in."""

    def __init__(self) -> None:
        # Clients start `serve` with HOME and few other variables, so no XDG variable may move this folder.
        self.folder = Path(os.path.expanduser("~/.dsh-sched"))
        super().__init__(self.folder, encryption_key=None)

    async def get(self, key: StoreKey) -> str | None:
        return await super().get(key) if os.path.exists(self.folder) else None

    async def compare_and_set(self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None) -> bool:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self.folder.chmod(0o700)  # The folder may have come back from a backup with wider rights.
        return await super().compare_and_set(key, expected, value, ttl)


class SignIn:
    """The stored sign-in to one server, which may not have been made yet."""

    def __init__(self, name: str, config: ServerConfig, challenge: Challenge | None = None) -> None:
        assert config.url is not None
        self._name = name
        self._url = config.url
        self._oauth = config.oauth
        self._challenge = challenge
        self._store = _Store()
        self.host = urlsplit(self._url).netloc.rpartition("@")[2]  # The rest of a URL may hold a key.

    @classmethod
    async def find(cls, name: str, config: ServerConfig | None) -> "SignIn":
        """The sign-in to the server of ``config``, or else to the one that last asked for one by this name."""
        with _explained(name):
            note = json.loads(await _Store().get(_key_of(name)) or "{}")
        if config is None and not note:
            raise ValueError(f"no MCP server named {name!r} has asked for a sign-in; give --config or --mcp-config")
        config = config or ServerConfig(url=note["url"], oauth=note["oauth"])
        if not can_sign_in(config):
            raise ValueError(f"MCP server {name!r} takes no sign-in, as it has a 'command' or its own credentials")
        params = note["challenge"] if note.get("url") == config.url else None
        return cls(name, config, None if params is None else Challenge(server_url=note["url"], params=params))

    async def login(self) -> None:
        with _explained(self._name):
            if self._oauth.keys() - {"scopes"} and "issuer" not in self._oauth:
                issuer = (await self.auth.discover()).authorization_server.issuer
                advice = f"if that is where your application is registered, put it as 'issuer' {_IN_THE_TABLE}"
                raise OAuthError(f"it names the issuer {issuer}; {advice}")
            await authorize_in_browser(self.auth, self._challenge)
            await self._keep_note(None)

    async def logout(self) -> None:
        with _explained(self._name):
            await self.auth.delete_tokens()
            if note := await self._store.get(_key_of(self._name)):
                await self._store.compare_and_set(_key_of(self._name), note, None, None)

    async def wait_for_login(self) -> None:
        """Returns when the stored tokens have changed, as by a login in another process."""
        try:
            before = await self.auth.get_tokens()
            while await self.auth.get_tokens() == before:
                await anyio.sleep(_POLL_SECONDS)
        except (OAuthError, ValueError):  # The next attempt to connect reports it.
            await anyio.sleep_forever()

    @functools.cached_property
    def auth(self) -> UserAuth:
        """What the server's requests are sent with."""
        # A client's secret and its fixed redirect URI are safe only with an issuer that the user has named.
        oauth: Mapping[str, Any] = self._oauth if "issuer" in self._oauth else {"scopes": self._oauth.get("scopes")}
        client = None
        if "client_id" in oauth:
            client = RegisteredClient(
                issuer=oauth["issuer"], client_id=oauth["client_id"], client_secret=oauth.get("client_secret")
            )
        settings = ServerSettings(
            client=client,
            issuer=oauth.get("issuer"),
            scopes=oauth.get("scopes"),
            redirect_uri=oauth.get("redirect_uri"),
            allow_fixed_redirect_uri="redirect_uri" in oauth,
        )
        app = OAuthApp(
            "dsh-sched",
            store=self._store,
            authorization_handler=self._ask_for_login,
            server_settings={self._url: settings},
        )
        return app.auth(self._url, user_id="local")

    async def _ask_for_login(self, auth: UserAuth, challenge: Challenge | None) -> None:
        with contextlib.suppress(OSError, sqlite3.Error):  # The command then meets the same fault, and names it.
            await self._keep_note(challenge)
        need = "a sign-in with more rights" if challenge and challenge.insufficient_scope else "a sign-in"
        raise AuthorizationRequiredError(f"it needs {need}; run: dsh-sched login {shlex.quote(self._name)}")

    async def _keep_note(self, challenge: Challenge | None) -> None:
        key = _key_of(self._name)
        note = {"url": self._url, "oauth": dict(self._oauth), "challenge": challenge and challenge.params}
        await self._store.compare_and_set(key, await self._store.get(key), json.dumps(note), None)


def can_sign_in(config: ServerConfig) -> bool:
    """Credentials in a config are the user's choice, and a stored token must not take their place."""
    has_header = "authorization" in map(str.lower, config.headers)
    return config.url is not None and not has_header and urlsplit(config.url).username is None


def _key_of(name: str) -> StoreKey:
    return StoreKey(kind="dsh_sched_server", id=name)


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turns the SDK's errors into a `ConnectionError`, which callers can name without importing the SDK."""
    try:
        yield
    except PreRegistrationRequiredError as error:
        problem = (
            f"register an application with {error.issuer}, and put its 'client_id', 'client_secret', 'issuer' and "
            f"'redirect_uri', such as http://127.0.0.1:8123/callback, {_IN_THE_TABLE}"
        )
        raise ConnectionError(printable(f"MCP server {name!r}: {problem}")) from error
    except (OAuthError, sqlite3.Error) as error:
        cause = error if isinstance(error, sqlite3.Error) else error.__cause__
        place = f" (in {_Store().folder})" if isinstance(cause, sqlite3.Error) else ""
        raise ConnectionError(printable(f"MCP server {name!r}: {error}{place}")) from error
