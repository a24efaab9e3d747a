"""The real SDK clients, against a server on loopback."""

import asyncio
import subprocess
from pathlib import Path

import anthropic
import openai
import pytest

import warm
from dsh_sched import aio
from dsh_sched.providers import BrokenStreamError
from providers.api_server import serving
from providers.wire_formats import ANTHROPIC, CHAT, RESPONSES, assert_fits, checked

SDKS = ("anthropic", "openai", "dsh_sched.aio")
EXAMPLES = Path(__file__).parents[2] / "examples"
TWO = [("a", "echo", '{"text": "one"}'), ("b", "echo", '{"text": "two"}')]


@pytest.fixture
def server(api, monkeypatch):
    with serving(api, monkeypatch) as server:
        yield server


def endpoint(api, client):
    """The SDK's resource, and the arguments of a request to it."""
    messages = [{"role": "user", "content": "Hello"}]
    if api is RESPONSES:
        return client.responses, {"model": "m", "input": messages}
    resource = client.chat.completions if api is CHAT else client.messages
    return resource, {"model": "m", "messages": messages, "max_tokens": 9}


def async_client(api, server):
    return (anthropic.AsyncAnthropic if api is ANTHROPIC else openai.AsyncOpenAI)(base_url=server.url)


@pytest.mark.parametrize("flags", [[], ["--stream"]])
def test_the_example_loop_answers_from_a_file(api, server, tmp_path, flags):
    (tmp_path / "notes.txt").write_text("The key is under the mat.\n")
    server.script = [([("a", "read_file", '{"path": "notes.txt"}'), ("a", "nothing", "{}")], "Hm."), ([], "The mat.")]
    command = [*warm.python(SDKS), EXAMPLES / api.example, "--model=m", f"--base-url={server.url}", *flags, "Where?"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True, stderr=subprocess.STDOUT) == "The mat.\n"
    request = server.requests[1]
    history = request.get("messages") or request["input"]
    assert_fits(list[api.history_type], history)
    assert_fits(list[api.tool_type], request["tools"])
    (first, read), (second, unknown) = api.answered(history)
    assert api.asked(history) == [first, second] != ["a", "a"]
    assert "under the mat" in read
    assert "unknown tool" in unknown


@pytest.mark.parametrize("api", [ANTHROPIC])
def test_the_example_loop_goes_on_after_a_pause(api, server, tmp_path):
    server.script = [([], "Searching. ", "pause_turn"), ([], "Found.")]
    command = [*warm.python(SDKS), EXAMPLES / api.example, "--model=m", f"--base-url={server.url}", "Where?"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True, stderr=subprocess.STDOUT) == "Found.\n"
    assert server.requests[1]["messages"][-1]["content"][-1] == {"type": "text", "text": "Searching."}


def test_the_sdks_stream_helpers_and_their_final_objects_are_understood(api, server, in_runtime):
    server.script = [(TWO, "Looking.")]

    async def record():
        async with async_client(api, server) as client:
            resource, request = endpoint(api, client)
            async with resource.stream(**request) as stream, aio.open_runtime() as scope:
                turn = await api.provider.run_stream(scope, stream)
                final = {CHAT: "get_final_completion", RESPONSES: "get_final_response", ANTHROPIC: "get_final_message"}
                return turn, await getattr(stream, final[api])()

    streamed, final = asyncio.run(record())
    assert len(checked(api, streamed)) == 2

    @in_runtime
    async def _(scope):
        assert checked(api, await api.provider.run(scope, final)) == ["one", "two"]


def test_a_blocking_clients_stream_is_read(api, server, in_runtime):
    server.script = [(TWO, "Looking.")]

    @in_runtime
    async def _(scope):
        with (anthropic.Anthropic if api is ANTHROPIC else openai.OpenAI)(base_url=server.url) as client:
            resource, request = endpoint(api, client)
            with resource.create(**request, stream=True) as stream:
                assert checked(api, await api.provider.run_stream(scope, stream)) == ["one", "two"]


def test_a_dropped_connection_gives_the_answered_turn(api, server, in_runtime):
    server.script = [([TWO[0], ("b", "echo", '{"text": "@"}')], "Looking.")]

    @in_runtime
    async def _(scope):
        async with async_client(api, server) as client:
            resource, request = endpoint(api, client)
            with pytest.raises(BrokenStreamError) as caught:
                await api.provider.run_stream(scope, await resource.create(**request, stream=True))
        assert len(checked(api, caught.value.turn)) == 1
