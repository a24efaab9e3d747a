import copy
import json
import re
import subprocess
import sys
import threading

import attrs
import pytest

from dsh_sched import (
    AbortSignal,
    Ask,
    FullSchema,
    ImageBlock,
    TextBlock,
    ToolRunContext,
    UserMessage,
    aio,
    open_runtime,
    providers,
    tool,
)
from dsh_sched.store import MemoryStore
from providers.wire_formats import (
    ANTHROPIC,
    APIS,
    CHAT,
    GIF,
    PNG,
    RESPONSES,
    adapter_for,
    assert_fits,
    checked,
    codes,
    defined,
)

TWO = [("a", "echo", '{"text": "one"}'), ("b", "echo", '{"text": "two"}')]


def test_the_modules_export_little_and_import_no_sdk():
    assert providers.__all__ == ["BrokenStreamError", "Turn", "anthropic", "openai_chat", "openai_responses"]
    assert [api.provider.__all__ for api in APIS.values()] == [["calls", "run", "run_stream", "tools"]] * 3
    code = "import sys, dsh_sched.providers; print({'openai', 'anthropic', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_dicts_sdk_objects_and_streams_of_either_give_one_valid_turn(api, in_runtime):
    @in_runtime
    async def _(scope):
        reply, events = api.reply(TWO), api.events(TWO)
        turns = [
            await api.provider.run(scope, reply),
            await api.provider.run(scope, api.reply_type.model_validate(reply)),
            await api.provider.run_stream(scope, events),
            await api.provider.run_stream(scope, adapter_for(list[api.event_type]).validate_python(events)),
        ]
        assert checked(api, turns[0]) == ["one", "two"]
        assert [api.history(turn) for turn in turns] == [api.history(turns[0])] * 4
        assert (reply, events) == (api.reply(TWO), api.events(TWO))
        sent = reply.get("output") or reply.get("content") or reply["choices"][0]["message"]
        assert (turns[0].assistant["content"] if api is ANTHROPIC else turns[0].assistant) == sent
        assert api.provider.calls(scope, turns[0].assistant) == turns[0].batch.calls


def test_the_blocking_form_runs_a_reply_and_a_stream(api):
    with aio.open_blocking_runtime() as runtime:
        runtime.register(defined("echo", {}))
        assert api.names(api.provider.tools(runtime)) == ["echo"]
        for function, reply in [(api.provider.run, api.reply(TWO)), (api.provider.run_stream, api.events(TWO))]:
            assert checked(api, runtime.call(function, reply)) == ['{"text":"one"}', '{"text":"two"}']


def test_a_reply_without_calls_has_no_messages(api, run, in_runtime):
    @in_runtime
    async def _(scope):
        turn = await run(scope, [])
        assert (checked(api, turn), turn.messages) == ([], [])


@pytest.mark.parametrize("id", ["same", ""])
def test_calls_that_share_an_id_each_run_once_under_new_ids(api, run, in_runtime, ran, id):
    @in_runtime
    async def _(scope):
        turn = await run(scope, [(id, *call[1:]) for call in TWO])
        assert checked(api, turn) == ran == ["one", "two"]


def test_a_stringified_object_is_decoded_before_policy_sees_it(api, run, in_runtime):
    schema = {
        "$defs": {"Box": {"type": "object", "properties": {"w": {"type": "integer"}}}},
        "properties": {"box": {"$ref": "#/$defs/Box"}, "label": {"type": ["string", "object"]}},
    }
    seen = []

    @in_runtime
    async def _(scope):
        scope.register(defined("draw", FullSchema(schema)))
        scope.guard(lambda execution: seen.append(execution.arguments))
        assert codes(await run(scope, [("a", "draw", json.dumps({"box": '{"w": 2}', "label": '{"w": 2}'}))])) == ["ok"]

    assert seen == [{"box": {"w": 2}, "label": '{"w": 2}'}]


@pytest.mark.parametrize("last", ["", '{"text": "tw', '{"text": "two"'])
def test_arguments_cut_off_by_the_token_limit_never_run(api, run, in_runtime, ran, last):
    @in_runtime
    async def _(scope):
        turn = await run(scope, [TWO[0], ("b", "echo", last)], cut=True)
        assert "cut off" in checked(api, turn)[1]
        assert (codes(turn), ran) == (["ok", "INVALID_ARGS"], ["one"])


def test_blank_arguments_run_when_the_reply_was_not_cut_off(api, run, in_runtime):
    @in_runtime
    async def _(scope):
        turn = await run(scope, [("a", "echo", ""), TWO[1], ("c", "echo", "")])
        assert checked(api, turn) == ["default", "two", "default"]


def test_a_last_call_that_only_looks_whole_does_not_run(in_runtime, ran):
    @in_runtime
    async def _(scope):
        assert codes(await ANTHROPIC.provider.run(scope, ANTHROPIC.reply(TWO, cut=True))) == ["ok", "INVALID_ARGS"]
        output = RESPONSES.reply(TWO)["output"]
        output[-1]["status"] = "incomplete"
        assert codes(await RESPONSES.provider.run(scope, output)) == ["ok", "INVALID_ARGS"]
        assert ran == ["one", "one"]


def test_errors_and_skipped_calls_are_answered(api, run, in_runtime):
    @in_runtime
    async def _(scope):
        turn = await run(scope, [("x", "nothing", "{}"), TWO[0]], stop_on_error=True)
        assert codes(turn) == ["UNKNOWN_TOOL", "SKIPPED"]
        assert checked(api, turn) == [result.text for result in turn.batch.results]


def test_every_call_is_answered_after_an_abort(api, in_runtime, ran):
    @in_runtime
    async def _(scope):
        signal = AbortSignal()
        signal.abort()
        turn = await api.provider.run(scope, api.reply(TWO), signal=signal)
        assert (len(checked(api, turn)), codes(turn), ran) == (2, ["ABORTED_BEFORE_DISPATCH"] * 2, [])


def test_forbidden_names_are_mapped_stably_both_ways(api, in_runtime):
    names = ["get-item", "get.item", "get_item", "get item", "größe", "x" * 70, "x" * 71]

    @in_runtime
    async def _(scope):
        for name in names:
            scope.register(defined(name, {}))
        tools = api.provider.tools(scope)
        assert_fits(list[api.tool_type], tools)
        sent = api.names(tools)[1:]
        assert all(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) for name in sent)
        assert (sent[0], sent[2]) == ("get-item", "get_item")
        calls = api.provider.calls(scope, api.reply([(name, name, "{}") for name in sent]))
        assert [call.name for call in calls] == names
        agent = scope.agent("a")
        agent.restrict(allow=["get.item"])
        assert api.names(api.provider.tools(agent)) == [sent[1]]
        scope.register(defined(sent[1], {}))
        with pytest.raises(ValueError, match="rename one"):
            api.provider.tools(scope)


def test_images_and_contexts_follow_the_answers_and_all_of_it_encodes(api, run, in_runtime):
    content = [TextBlock("bad \ud800"), PNG, ImageBlock("image/svg+xml", b"svg")]

    @tool(render=lambda args, value: content)
    async def shot(ctx: ToolRunContext) -> None:
        """Take a picture."""
        ctx.defer_context(UserMessage([TextBlock(" "), TextBlock("note"), GIF]))
        ctx.defer_context(UserMessage(""))

    @in_runtime
    async def _(scope):
        scope.register(attrs.evolve(shot, description="\udc00"))
        assert_fits(list[api.tool_type], api.provider.tools(scope))
        calls = [("a", "shot", "{}"), ("b", "echo", '{"text": ""}'), ("c", "echo", '{"text": "\udfff", "n": NaN}')]
        turn = await run(scope, calls)
        assert checked(api, turn)[1] == "(no output)"
        text = json.dumps(turn.messages, ensure_ascii=False)
        marks = ["bad \ufffd", "cannot be shown", "(no output)", "note", GIF.data]
        assert sorted(marks, key=text.index) == marks
        assert (text.count(PNG.data), "c3Zn" in text, '" "' in text) == (1, False, False)


def test_parts_that_are_not_function_calls_are_kept_and_not_answered(in_runtime):
    @in_runtime
    async def _(scope):
        message = CHAT.reply(TWO[:1])["choices"][0]["message"]
        message["reasoning_content"] = "so"
        message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "sig"}}
        message["tool_calls"].append({"id": "c", "type": "custom", "custom": {"name": "echo", "input": "x"}})
        output = [{"type": "web_search_call", "id": "w"}, *RESPONSES.reply(TWO[:1])["output"]]
        blocks = [
            {"type": "redacted_thinking", "data": "opaque"},
            {"type": "server_tool_use", "id": "s", "name": "echo", "input": {}},
            *ANTHROPIC.reply(TWO[:1])["content"],
        ]
        for api, reply in [(CHAT, message), (RESPONSES, output), (ANTHROPIC, {"role": "assistant", "content": blocks})]:
            turn = await api.provider.run(scope, copy.deepcopy(reply))
            assert (turn.assistant, api.answered(turn.messages)) == (reply, [("a", "one")])


def test_a_message_of_another_shape_is_refused(api, in_runtime):
    @in_runtime
    async def _(scope):
        others = [other for other in APIS.values() if other is not api]
        wrong = [other.reply(TWO) for other in others]
        wrong += [(await other.provider.run(scope, other.reply(TWO))).assistant for other in others]
        wrong += [None, "text", {}, [3], {"role": "user", "content": "hi"}, api.reply([("a", None, "{}")])]
        for message in wrong:
            with pytest.raises(ValueError, match=r"must be|expected|pass it to"):
                api.provider.calls(scope, message)
        with pytest.raises(TypeError, match="run takes a whole reply"):
            await api.provider.run_stream(scope, api.reply(TWO))


@pytest.mark.parametrize("has_threads", [True, False])
def test_a_large_reply_is_read_in_a_thread_if_there_is_one(api, in_runtime, ran, monkeypatch, has_threads):
    text, readers = "line\n" * 30_000, set()

    def refuse(*arguments, **options):
        raise RuntimeError("can't start new thread")

    def plain(message):
        readers.add(threading.current_thread())
        return copy.deepcopy(message)

    monkeypatch.setattr("dsh_sched.providers._turn.plain", plain)
    if not has_threads:
        monkeypatch.setattr("anyio.to_thread.run_sync", refuse)

    @in_runtime
    async def _(scope):
        turn = await api.provider.run(scope, api.reply([("a", "echo", json.dumps({"text": text}))]))
        assert checked(api, turn) == ran == [text]
        assert [reader is not threading.current_thread() for reader in readers] == [has_threads]


@pytest.mark.parametrize(
    ("odd", "cut"),
    [
        (("c", "echo", '{"text":'), False),
        (("c", "echo", "[1]"), False),
        (("c", "echo", '{"text": "cut short"}'), True),
        (("c", "no such tool!", "{}"), False),
        (("", "echo", '{"text": "two"}'), False),
        (("a", "echo", '{"text": "two"}'), False),
    ],
)
async def test_a_suspended_turn_goes_on_from_its_assistant_message_as_from_the_reply(api, odd, cut):
    async def answers_when_resumed(from_assistant):
        ran = []

        @tool
        async def echo(text: str = "default") -> str:
            ran.append(text)
            return text

        async with open_runtime(store=MemoryStore()) as runtime:
            runtime.register(echo)
            runtime.guard(lambda execution: Ask() if execution.arguments == {"text": "one"} else None)
            events = api.events([TWO[0], odd], cut=cut)
            turn = await api.provider.run_stream(runtime, events, run_id="r")
            options = {"run_id": "r", "answers": {item.id: "allowed-once" for item in turn.batch.pending}}
            if from_assistant:
                turn = await api.provider.run(runtime, turn.assistant, **options)
            else:
                turn = await api.provider.run_stream(runtime, events, **options)
        return checked(api, turn), ran

    texts, ran = await answers_when_resumed(from_assistant=True)
    assert (texts, ran) == await answers_when_resumed(from_assistant=False)
    assert texts[0] == "one" and "default" not in ran


async def test_the_calls_of_another_api_are_not_taken_for_output_items():
    async with open_runtime() as runtime:
        for other in (CHAT.reply(TWO)["choices"][0]["message"]["tool_calls"], ANTHROPIC.reply(TWO)["content"]):
            with pytest.raises(ValueError, match="not output items"):
                await RESPONSES.provider.run(runtime, other)
