"""An MCP server that needs a sign-in and is its own issuer, on the SDK's routes. Its user consents to everything."""

import contextlib
import secrets
import socket
import threading
import time

import mcp_types as types
import uvicorn
from mcp.server import Server
from mcp.server.auth.provider import AccessToken, AuthorizationCode, ProviderTokenVerifier, RefreshToken
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.shared.auth import OAuthToken
from starlette.datastructures import URL, Headers
from starlette.responses import Response

from mcp_tests.rig import spec


class Issuer:
    """A refresh token works once. ``ran`` has the tools that were called, and ``granted`` each token's scopes."""

    def __init__(self, address):
        self.address, self.url = address, f"{address}/mcp"
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}
        self.ran, self.granted, self.shown = [], [], []
        self.consents = True

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        code = secrets.token_hex()
        self.codes[code] = AuthorizationCode(
            code=code, client_id=client.client_id, expires_at=time.time() + 600, **params.model_dump(exclude={"state"})
        )
        answer = {"code": code} if self.consents else {"error": "access_denied"}
        return str(URL(str(params.redirect_uri)).include_query_params(state=params.state, **answer))

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def exchange_authorization_code(self, client, code):
        return self.issue(client.client_id, code.scopes)

    async def load_refresh_token(self, client, token):
        return self.refresh.get(token)

    async def exchange_refresh_token(self, client, token, scopes):
        del self.refresh[token.token]
        return self.issue(client.client_id, token.scopes)

    async def load_access_token(self, token):
        self.shown.append(token)
        return self.access.get(token)

    async def revoke_token(self, token):
        self.access.clear()
        self.refresh.clear()

    def issue(self, client_id, scopes):
        access, refresh = secrets.token_hex(), secrets.token_hex()
        self.access[access] = AccessToken(token=access, client_id=client_id, scopes=scopes, resource=self.url)
        self.refresh[refresh] = RefreshToken(token=refresh, client_id=client_id, scopes=scopes)
        self.granted.append(sorted(scopes))
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600, scope=" ".join(scopes))

    def app(self, registers):
        async def list_tools(ctx, params):
            return types.ListToolsResult.model_validate({"tools": [spec("read"), spec("erase")]})

        async def call_tool(ctx, params):
            self.ran.append(params.name)
            return types.CallToolResult(content=[types.TextContent(text="done")])

        settings = AuthSettings(
            issuer_url=self.address,
            resource_server_url=self.url,
            validate_token_resource=True,
            required_scopes=["read"],
            client_registration_options=ClientRegistrationOptions(enabled=registers),
            revocation_options=RevocationOptions(enabled=True),
        )
        inner = Server("guarded", on_list_tools=list_tools, on_call_tool=call_tool).streamable_http_app(
            auth=settings, auth_server_provider=self, token_verifier=ProviderTokenVerifier(self), json_response=True
        )

        async def erasing_needs_more(scope, receive, send):
            headers = Headers(raw=scope.get("headers", []))
            token = self.access.get(headers.get("authorization", "").removeprefix("Bearer "))
            if token and headers.get("mcp-name") == "erase" and "write" not in token.scopes:
                challenge = {"WWW-Authenticate": 'Bearer error="insufficient_scope", scope="write"'}
                return await Response(status_code=403, headers=challenge)(scope, receive, send)
            await inner(scope, receive, send)

        return erasing_needs_more


@contextlib.contextmanager
def oauth_server(registers=True):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        issuer = Issuer(f"http://127.0.0.1:{listener.getsockname()[1]}")
        server = uvicorn.Server(
            uvicorn.Config(lambda: issuer.app(registers), factory=True, log_config=None, ws="none", loop="asyncio")
        )
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield issuer
        finally:
            server.should_exit = True
            thread.join()
