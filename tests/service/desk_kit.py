"""A client of the example service."""

import json
import time

import httpx


def request(method, url, **body):
    headers = {"Content-Type": "application/json"}
    options = {"timeout": 120, "trust_env": False, "verify": False}  # There is no TLS, so load no certificates.
    return httpx.request(method, url, content=json.dumps(body), headers=headers, **options)


def begin(url, text, shop="acme"):
    """Start a conversation with this message, and give its path."""
    path = "/conversations/" + request("POST", f"{url}/conversations", shop=shop, clerk="kim").json()["id"]
    request("PUT", f"{url}{path}/messages/0", text=text).raise_for_status()
    return path


def state_when(conversation, is_due=lambda state: state["is_answered"]):
    deadline = time.monotonic() + 120
    while not is_due(state := request("GET", conversation).json()):
        assert time.monotonic() < deadline, state
        time.sleep(0.1)
    return state
