import json

import anyio
import pytest

from dsh_sched import AbortSignal, tool
from dsh_sched.providers import BrokenStreamError
from providers.wire_formats import ANTHROPIC, CHAT, RESPONSES, checked, codes

TWO = [("a", "echo", '{"text": "one"}'), ("b", "echo", '{"text": "two"}')]


async def stream_of(events):
    for event in events:
        yield event
        await anyio.lowlevel.checkpoint()


class Interrupted:
    """A reply whose first call hangs, and whose stream stops inside the second, once the first has started."""

    def __init__(self, api, scope):
        self.started, self.cleaned = anyio.Event(), False
        events = api.events([("a", "hang", "{}"), ("b", "echo", '{"text": "@@@@@@"}')])
        self.events = events[: next(index for index, event in enumerate(events) if "@" in json.dumps(event))]
        scope.register(tool(self.hang, read_only=True))

    async def hang(self) -> None:
        """Hang."""
        self.started.set()
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.01)
            self.cleaned = True

    async def stream(self, then):
        for event in self.events:
            yield event
        await self.started.wait()
        if event := await then():
            yield event


@pytest.mark.parametrize("how", ["raises", "ends", "reports"])
def test_a_broken_stream_aborts_drains_and_hands_over_the_answered_turn(api, in_runtime, ran, how):
    async def then():
        if how == "raises":
            raise ConnectionError("reset")
        return api.error_event if how == "reports" else None

    @in_runtime
    async def _(scope):
        reply = Interrupted(api, scope)
        cause = {"raises": "reset", "ends": "ended before", "reports": "overloaded"}[how]
        with pytest.raises(BrokenStreamError, match=cause) as caught:
            await api.provider.run_stream(scope, reply.stream(then))
        assert cause in str(caught.value.__cause__)
        assert len(checked(api, caught.value.turn)) == 1
        assert (codes(caught.value.turn), reply.cleaned, ran) == (["ABORTED"], True, [])


@pytest.mark.parametrize("how", ["signal", "cancellation"])
def test_a_stalled_stream_can_be_stopped(api, in_runtime, how):
    @in_runtime
    async def _(scope):
        reply, signal, turns = Interrupted(api, scope), AbortSignal(), []

        async def stall():
            signal.abort() if how == "signal" else outer.cancel()
            await anyio.sleep_forever()

        with anyio.CancelScope() as outer:
            turns.append(await api.provider.run_stream(scope, reply.stream(stall), signal=signal))
        assert reply.cleaned
        expected = [(1, ["ABORTED"])] if how == "signal" else []
        assert [(len(checked(api, turn)), codes(turn)) for turn in turns] == expected


def test_wherever_a_stream_breaks_only_whole_calls_run_and_the_turn_is_valid(api, in_runtime, ran):
    @in_runtime
    async def _(scope):
        events, sizes = api.events(TWO), set()
        for end in range(len(events) - (api is ANTHROPIC)):
            with pytest.raises(BrokenStreamError) as caught:
                await api.provider.run_stream(scope, stream_of(events[:end]))
            turn = caught.value.turn
            sizes.add(len(checked(api, turn)))
            if api is not CHAT:
                parts = turn.assistant["content"] if api is ANTHROPIC else turn.assistant
                assert [part["type"] for part in parts] not in (["reasoning"], ["thinking"])
        assert sizes == {0, 1, 2}
        assert set(ran) <= {"one", "two"}


def test_a_failure_after_the_end_of_the_reply_loses_nothing(api, in_runtime):
    def events():
        yield from api.events(TWO)
        raise ConnectionError

    @in_runtime
    async def _(scope):
        assert checked(api, await api.provider.run_stream(scope, events())) == ["one", "two"]


def test_streamed_text_that_is_not_json_is_answered_and_its_siblings_run(api, in_runtime):
    @in_runtime
    async def _(scope):
        turn = await api.provider.run_stream(scope, api.events([("x", "echo", "{text: 1"), *TWO]))
        assert checked(api, turn)[1:] == ["one", "two"]
        assert codes(turn)[0] == "INVALID_ARGS"


def fragment(arguments, name=None, **fields):
    return {**fields, "function": {"name": name, "arguments": arguments}}


QUIRKS = {
    "interleaved": [
        fragment('{"text"', "echo", index=0, id="a"),
        fragment('{"text": "two"}', "echo", index=1, id="b"),
        fragment(': "one"}', index=0),
    ],
    "one index": [fragment(arguments, name, index=0, id=id) for id, name, arguments in TWO],
    "no index or id": [fragment(arguments, name) for _, name, arguments in TWO],
    "objects": [fragment(json.loads(arguments), name, id=id) for id, name, arguments in TWO],
    "repeated labels": [
        fragment(piece, name, index=index, id=id, type="function")
        for index, (id, name, arguments) in enumerate(TWO)
        for piece in (arguments[:4], arguments[4:], "\n")
    ],
    "a new id and the name in each chunk": [
        fragment('{"text"', "echo", index=0, id="a"),
        fragment(': "one"}', "echo", index=0, id="a2"),
        fragment('{"text": "two"}', "echo", index=0, id="b"),
    ],
    "one id for two calls": [fragment(arguments, name, index=0, id="a") for _, name, arguments in TWO],
    "ids without an index": [
        fragment('{"text"', "echo", id="a"),
        fragment('{"text": "two"}', "echo", id="b"),
        fragment(': "one"}', id="a"),
    ],
    "the second call first": [fragment(TWO[index][2], "echo", index=index, id=TWO[index][0]) for index in (1, 0)],
    "announced under another index": [
        fragment("{}", "echo", index=0, id="a"),
        *(fragment(arguments, name, index=index, id=id) for index, (id, name, arguments) in enumerate(TWO, 1)),
    ],
    "beginnings that are closed": [
        fragment(text, "echo", index=index, id=id)
        for index, (id, _, arguments) in enumerate(TWO)
        for text in ("{}", arguments[:-3] + '"}', arguments)
    ],
    "a new id in each chunk": [
        fragment('{"text"', "echo", index=0, id="a"),
        fragment(': "one"}', "", index=0, id="a2"),
        fragment('{"text": "two"}', "echo", index=1, id="b"),
    ],
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_chat_streams_of_compatible_servers_are_understood(in_runtime, quirk):
    @in_runtime
    async def _(scope):
        chunks = [CHAT.chunk({"role": "assistant", "tool_calls": [part]}) for part in QUIRKS[quirk]]
        turn = await CHAT.provider.run_stream(scope, [*chunks, CHAT.chunk({}, "stop"), {"choices": [], "usage": {}}])
        assert checked(CHAT, turn) == ["one", "two"]


def test_chat_arguments_that_go_on_after_their_call_has_started_break_the_stream(in_runtime):
    @in_runtime
    async def _(scope):
        parts = [fragment(arguments, name, index=index, id=id) for index, (id, name, arguments) in enumerate(TWO)]
        parts.append(fragment('{"text": "x"}', index=0))
        chunks = [CHAT.chunk({"tool_calls": [part]}) for part in parts]
        with pytest.raises(BrokenStreamError, match="went on"):
            await CHAT.provider.run_stream(scope, [*chunks, CHAT.chunk({}, "stop")], eager=True)


def test_blank_refusals_withdraw_nothing(in_runtime):
    @in_runtime
    async def _(scope):
        chunks = [CHAT.chunk({"refusal": ""})] * 3
        assert checked(CHAT, await CHAT.provider.run_stream(scope, [*chunks, *CHAT.events(TWO)])) == ["one", "two"]


def test_a_final_output_that_is_numbered_anew_gives_no_call_the_arguments_of_another(in_runtime):
    *events, end = RESPONSES.events([TWO[0], ("b", "echo", "{}")])
    shifted = [{**event, "output_index": event["output_index"] + 1} for event in events[1:]]

    @in_runtime
    async def _(scope):
        assert checked(RESPONSES, await RESPONSES.provider.run_stream(scope, [*shifted, end])) == ["one", "default"]


def test_streamed_reasoning_of_other_vendors_is_kept(in_runtime):
    @in_runtime
    async def _(scope):
        chunks = [CHAT.chunk({"content": None, "reasoning_content": piece}) for piece in ("a", "a", "b")]
        turn = await CHAT.provider.run_stream(scope, [*chunks, *CHAT.events(TWO)])
        assert turn.assistant["reasoning_content"] == "aab"


def test_anthropic_server_tools_and_citations_are_kept_and_an_incomplete_block_is_dropped(in_runtime, ran):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    citation = {
        "type": "web_search_result_location",
        "cited_text": "c",
        "encrypted_index": "e",
        "title": "t",
        "url": "u",
    }
    deltas = [{"type": "citations_delta", "citation": citation}, {"type": "text_delta", "text": "So."}]
    use = {"type": "tool_use", "id": "a", "name": "echo", "input": {}}
    start, *_, end, stop = ANTHROPIC.events([])
    events = [
        start,
        *ANTHROPIC.block(0, search, ANTHROPIC.input_deltas('{"query": "q"}')),
        *ANTHROPIC.block(1, found),
        *ANTHROPIC.block(2, {"type": "text", "text": ""}, deltas),
        *ANTHROPIC.block(3, {"type": "text", "text": ""}),
        *ANTHROPIC.block(4, use, ANTHROPIC.input_deltas('{"text": "x"}')),
    ]
    events[-1]["incomplete"] = True

    @in_runtime
    async def _(scope):
        turn = await ANTHROPIC.provider.run_stream(scope, [*events, end, stop])
        assert checked(ANTHROPIC, turn) == ran == []
        text = {"type": "text", "text": "So.", "citations": [citation]}
        assert turn.assistant["content"] == [{**search, "input": {"query": "q"}}, found, text]


@pytest.mark.parametrize("quirk", ["numbered from one", "only the final response", "no final output", "out of order"])
def test_responses_streams_of_compatible_servers_run_each_call_once(in_runtime, ran, quirk):
    *events, end = RESPONSES.events(TWO)
    done = [event for event in events if event["type"] == "response.output_item.done"]
    streams = {
        "numbered from one": [*({**event, "output_index": event["output_index"] + 1} for event in done), end],
        "only the final response": [end],
        "no final output": [*done, {**end, "response": {"output": []}}],
        "out of order": [*reversed(done), end],
    }

    @in_runtime
    async def _(scope):
        assert checked(RESPONSES, await RESPONSES.provider.run_stream(scope, streams[quirk])) == ran == ["one", "two"]
        with pytest.raises(BrokenStreamError, match="came twice"):
            await RESPONSES.provider.run_stream(scope, [*done, {**done[-1], "item": done[-2]["item"]}, end])


@pytest.mark.parametrize("form", ['{ "text": "%s" }', '{\n  "text": "%s"\n}', ' {"text": "%s"}'])
def test_chat_arguments_restated_with_white_space_run_once(in_runtime, ran, form):
    @in_runtime
    async def _(scope):
        parts = [fragment(form % text, "echo", index=0, id="a") for text in ("t", "tm", "tmp")]
        chunks = [CHAT.chunk({"tool_calls": [part]}) for part in parts]
        turn = await CHAT.provider.run_stream(scope, [*chunks, CHAT.chunk({}, "tool_calls")])
        assert checked(CHAT, turn) == ran == ["tmp"]
