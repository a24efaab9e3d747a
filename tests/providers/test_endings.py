"""How a reply ends decides which of its calls the provider meant to run."""

import anyio
import pytest

from dsh_sched import open_runtime, tool
from dsh_sched.providers import BrokenStreamError
from providers.wire_formats import ANTHROPIC, CHAT, RESPONSES, checked, codes

TWO = [("a", "echo", '{"text": "one"}'), ("b", "echo", '{"text": "two"}')]
FALLBACK = {"type": "fallback", "from": {"model": "m"}, "to": {"model": "n"}}


def ending(api, reason, calls=TWO):
    """A whole reply and a stream that end for this reason."""
    reply, events = api.reply(calls), api.events(calls)
    if api is ANTHROPIC:
        reply["stop_reason"] = events[-2]["delta"]["stop_reason"] = reason
    elif api is CHAT:
        reply["choices"][0]["finish_reason"] = events[-1]["choices"][0]["finish_reason"] = reason
    else:
        reply |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        events[-1] |= {"type": "response.incomplete", "response": reply}
    return reply, events


def use(id, text):
    return {"type": "tool_use", "id": id, "name": "echo", "input": {"text": text}}


def anthropic_forms(blocks, reason):
    reply, (start, *_, end, stop) = ending(ANTHROPIC, reason)
    streamed = [event for index, block in enumerate(blocks) for event in ANTHROPIC.block(index, block)]
    return {**reply, "content": blocks}, [start, *streamed, end, stop]


NOT_MEANT = [
    *(
        (ANTHROPIC, reason)
        for reason in [
            *("refusal", "schema_enforcement_failed", "model_context_window_exceeded", "server_timeout"),
            *("stop_sequence", "pause_turn", "compaction", "a_new_reason"),
        ]
    ),
    (CHAT, "content_filter"),
    (RESPONSES, "content_filter"),
]


async def slowly(events):
    for event in events:
        yield event
        await anyio.sleep(0.001)


@pytest.mark.parametrize(("api", "reason"), NOT_MEANT)
def test_no_call_of_a_withdrawn_reply_runs(api, reason, in_runtime, ran):
    @in_runtime
    async def _(scope):
        reply, events = ending(api, reason)
        turns = [
            await api.provider.run(scope, reply),
            await api.provider.run(scope, api.reply_type.model_construct(**reply)),
            await api.provider.run_stream(scope, events, eager=False),
            await api.provider.run_stream(scope, slowly(events)),
        ]
        for turn in turns:
            assert turn.stop_reason == reason
            # OpenAI may have stored the calls, and then wants answers to them.
            assert len(checked(api, turn)) == (0 if api is ANTHROPIC else 2)
        assert ran == []


@pytest.mark.parametrize(("api", "reason"), [(ANTHROPIC, "refusal"), (CHAT, "content_filter")])
def test_an_eager_stream_that_is_withdrawn_aborts_what_it_began_and_starts_no_more(api, reason, in_runtime, ran):
    @in_runtime
    async def _(scope):
        started = anyio.Event()

        @tool
        async def hang() -> None:
            """Hang."""
            started.set()
            await anyio.sleep_forever()

        async def stream():
            for event in ending(api, reason, [("a", "hang", "{}"), TWO[1]])[1]:
                if reason in str(event):
                    await started.wait()
                yield event

        scope.register(hang)
        turn = await api.provider.run_stream(scope, stream(), eager=True)
        checked(api, turn)
        assert (codes(turn)[0], turn.stop_reason, ran) == ("ABORTED", reason, [])


@pytest.mark.parametrize(("api", "reason"), [(ANTHROPIC, "max_tokens"), (CHAT, "length")])
def test_the_last_call_before_the_token_limit_does_not_run_even_if_it_looks_whole(api, reason, in_runtime, ran):
    @in_runtime
    async def _(scope):
        reply, events = ending(api, reason)
        for turn in [await api.provider.run(scope, reply), await api.provider.run_stream(scope, events)]:
            assert (codes(turn), turn.stop_reason) == (["ok", "INVALID_ARGS"], reason)
        assert ran == ["one", "one"]


def test_the_calls_beside_a_refusal_in_a_chat_message_do_not_run(in_runtime, ran):
    @in_runtime
    async def _(scope):
        message = {**CHAT.reply(TWO)["choices"][0]["message"], "refusal": "No."}
        assert (len(checked(CHAT, await CHAT.provider.run(scope, message))), ran) == (2, [])


def test_what_a_model_asked_before_a_fallback_is_void(in_runtime, ran):
    thought, text = {"type": "thinking", "thinking": "Hm.", "signature": "s"}, {"type": "text", "text": "So."}
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    reply, events = anthropic_forms([thought, text, search, use("a", "void"), FALLBACK, use("b", "two")], "tool_use")

    @in_runtime
    async def _(scope):
        for turn in [await ANTHROPIC.provider.run(scope, reply), await ANTHROPIC.provider.run_stream(scope, events)]:
            assert turn.assistant["content"] == [text, FALLBACK, use("b", "two")]
            assert ANTHROPIC.answered(turn.messages) == [("b", "two")]
        assert ran == ["two", "two"]


def test_a_call_that_began_before_a_fallback_is_answered_and_not_run_again(in_runtime, ran):
    blocks = [use("a", "one"), use("b", "void"), FALLBACK, use("c", "one"), use("d", "two")]

    @in_runtime
    async def _(scope):
        turn = await ANTHROPIC.provider.run_stream(scope, anthropic_forms(blocks, "tool_use")[1], eager=True)
        assert turn.assistant["content"] == [FALLBACK, use("a", "one"), use("d", "two")]
        assert (ANTHROPIC.answered(turn.messages), ran) == ([("a", "one"), ("d", "two")], ["one", "two"])
        turn = await ANTHROPIC.provider.run_stream(scope, anthropic_forms(blocks, "tool_use")[1])
        assert turn.assistant["content"] == [FALLBACK, use("c", "one"), use("d", "two")]


def test_a_paused_turn_says_so_and_keeps_the_server_call_that_is_to_go_on(in_runtime):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}}
    reply, events = anthropic_forms([search], "pause_turn")

    @in_runtime
    async def _(scope):
        for turn in [await ANTHROPIC.provider.run(scope, reply), await ANTHROPIC.provider.run_stream(scope, events)]:
            assert (turn.stop_reason, turn.assistant["content"], turn.messages) == ("pause_turn", [search], [])


@pytest.mark.parametrize(
    ("api", "change"),
    [
        (RESPONSES, {"status": "failed", "error": {"message": "overloaded"}}),
        (RESPONSES, {"status": "failed"}),
        (RESPONSES, {"status": "cancelled"}),
        (CHAT, {"error": {"message": "overloaded"}}),
        (CHAT, {"choices": [{**CHAT.reply(TWO)["choices"][0], "finish_reason": "error"}]}),
    ],
)
def test_a_reply_that_failed_raises_and_nothing_runs(api, change, in_runtime, ran):
    @in_runtime
    async def _(scope):
        failed = {**api.reply(TWO), **change}
        with pytest.raises(ValueError, match="the server reported"):
            await api.provider.run(scope, failed)
        *events, _ = api.events(TWO)
        end = failed if api is CHAT else {"type": "response.completed", "response": failed}
        with pytest.raises(BrokenStreamError, match="the server reported") as caught:
            await api.provider.run_stream(scope, [*events, end], eager=False)
        checked(api, caught.value.turn)
        assert (codes(caught.value.turn), ran) == (["ABORTED_BEFORE_DISPATCH"] * 2, [])


@pytest.mark.parametrize("streamed", [False, True])
def test_a_call_of_another_namespace_or_toolset_is_left_for_the_caller(in_runtime, ran, streamed):
    response = RESPONSES.reply(TWO)
    response["output"][-2]["namespace"], response["output"][-1]["namespace"] = "crm", "echo"
    done = [
        {"type": "response.output_item.done", "output_index": i, "item": x} for i, x in enumerate(response["output"])
    ]
    blocks = [{**use("a", "one"), "toolset_name": "browser"}, use("b", "two")]
    forms = {
        RESPONSES: (response, [*done, {"type": "response.completed", "response": response}]),
        ANTHROPIC: anthropic_forms(blocks, "tool_use"),
    }

    @in_runtime
    async def _(scope):
        for api, (reply, events) in forms.items():
            turn = await (api.provider.run_stream(scope, events) if streamed else api.provider.run(scope, reply))
            assert (api.asked(api.history(turn)), api.answered(turn.messages)) == (["a", "b"], [("b", "two")])
        assert ran == ["two", "two"]


@pytest.mark.parametrize("option", [{"ordered": False}, {"ordered": True}, {"stop_on_eror": True}])
def test_an_option_that_a_turn_cannot_take_is_refused_before_anything_runs(api, run, in_runtime, ran, option):
    @in_runtime
    async def _(scope):
        with pytest.raises(TypeError, match=next(iter(option))):
            await run(scope, TWO, **option)
        assert ran == []


@pytest.mark.parametrize(
    ("eager", "read_only", "early"),
    [(True, False, ["one"]), (False, True, []), (None, True, ["one"]), (None, False, [])],
)
async def test_which_calls_start_while_the_next_arrives(api, eager, read_only, early, ran, autojump_clock):
    @tool(read_only=read_only)
    async def echo(text: str) -> None:
        """Note the text."""
        ran.append(text)

    async def stream():
        for event in api.events([TWO[0], ("b", "echo", '{"text": "@"}')]):
            if "@" in str(event) and not seen:
                await anyio.sleep(1)
                seen.append(list(ran))
            yield event

    seen = []
    async with open_runtime() as runtime:
        runtime.register(echo)
        await api.provider.run_stream(runtime, stream(), eager=eager)
    assert (seen, ran) == ([early], ["one", "@"])
