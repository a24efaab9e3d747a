import itertools

import pytest

from dsh_sched import Allow, Ask, Deny, ToolCall, tool
from dsh_sched.policies import permissions
from dsh_sched.store import MemoryStore
from loops import open_runtime

pytestmark = pytest.mark.loops

RULE = "the permission rules ask before tool 'refund' runs"


async def outcome(rules, *, name="git_push", answer="allowed-once", before=None, after=None):
    """What happened, in order: "asked", then "ran" or the error's text."""
    trace = []

    async def approver(request):
        trace.append("asked")
        return answer

    @tool(name=name)
    async def body() -> None:
        trace.append("ran")

    async with open_runtime() as runtime:
        runtime.register(body)
        if before:
            runtime.on("tools/pre-execute", before)
        permissions(runtime, **rules)
        if after:
            runtime.on("tools/pre-execute", after, prepend=True)
        result = await runtime.agent("agent", approver=approver).execute(ToolCall("", name))
    return trace + [result.text] * result.is_error


def always(decision):
    async def listener(execution, proceed):
        return decision

    return listener


DENIED = ["Error: the permission rules deny tool 'git_push'"]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, ["ran"]),
        ({"default": "deny"}, DENIED),
        ({"default": "ask"}, ["asked", "ran"]),
        ({"default": "deny", "allow": ["git_*"]}, ["ran"]),
        ({"allow": ["git_push"], "ask": ["git_*"]}, ["asked", "ran"]),
        ({"allow": ["git_push"], "ask": ["git_push"], "deny": ["*"]}, DENIED),
        ({"deny": ["git", "push", "GIT_*"]}, ["ran"]),
    ],
)
async def test_deny_beats_ask_beats_allow_beats_the_default(rules, expected):
    assert await outcome(rules) == expected


async def test_a_name_with_pattern_characters_matches_itself():
    assert "deny" in (await outcome({"deny": ["rows[0]"]}, name="rows[0]"))[0]


async def test_a_rejected_call_does_not_run():
    assert "ran" not in await outcome({"ask": ["*"]}, answer="rejected")


@pytest.mark.parametrize("rule", ["allow", "ask"])
async def test_other_listeners_still_judge_a_call(rule):
    assert await outcome({rule: ["*"]}, before=always(Deny("no"))) == ["Error: no"]
    assert await outcome({rule: ["*"]}, before=always(Ask())) == ["asked", "ran"]


async def test_an_earlier_listener_that_allows_does_not_skip_the_question():
    assert await outcome({"ask": ["*"]}, before=always(Allow())) == ["asked", "ran"]


async def test_no_listener_or_approver_undoes_a_deny():
    assert await outcome({"deny": ["*"]}, before=always(Ask())) == DENIED
    assert await outcome({"deny": ["*"]}, after=always(Allow())) == DENIED
    assert await outcome({"deny": ["*"]}, after=always(Ask())) == ["asked", *DENIED]


async def test_rules_reach_a_programs_calls_until_disposed_of():
    @tool
    async def send() -> str:
        return "sent"

    code = "try:\n    return await tools.send()\nexcept ToolCallError as error:\n    return error.code"
    program = ToolCall("", "run_code", {"description": "Send", "code": code})
    async with open_runtime(mode="ptc") as runtime:
        runtime.register(send)
        dispose = permissions(runtime, deny=["send"])
        assert (await runtime.execute(program)).text == "PERMISSION_DENIED"
        dispose()
        assert (await runtime.execute(program)).text == "sent"


@pytest.mark.parametrize("rules", [{"deny": "shell"}, {"ask": [1]}, {"default": "never"}])
async def test_malformed_rules_are_refused_at_once(rules):
    async with open_runtime() as runtime:
        with pytest.raises((TypeError, ValueError), match=next(iter(rules))):
            permissions(runtime, **rules)


async def test_no_listener_undoes_an_ask():
    assert await outcome({"ask": ["*"]}, after=always(Allow())) == ["asked", "ran"]
    assert "ran" not in await outcome({"ask": ["*"]}, after=always(Allow()), answer="rejected")
    assert await outcome({"ask": ["*"]}, after=always(Ask("mine"))) == ["asked", "ran"]


async def test_an_agents_ask_holds_against_a_listener_on_the_runtime():
    @tool
    async def refund() -> None:
        raise AssertionError("it ran")

    async with open_runtime(store=MemoryStore()) as runtime:
        runtime.register(refund)
        runtime.on("tools/pre-execute", always(Allow()))
        agent = runtime.agent("clerk")
        permissions(agent, ask=["refund"])
        batch = await agent.run_batch([ToolCall("", "refund")], run_id="r")
    assert [(item.kind, item.name) for item in batch.pending] == [("approval", "refund")]


async def test_a_name_that_is_no_tool_is_logged_once_with_the_nearest(caplog):
    assert await outcome({"ask": ["git_psuh", "other_*", "run_code"], "allow": ["git_push"]}) == ["ran"]
    assert caplog.messages == ["the permission rules name 'git_psuh', which is no tool; the nearest is 'git_push'"]


async def test_a_pattern_that_only_its_case_keeps_from_a_tool_is_logged(caplog):
    assert await outcome({"ask": ["Git_p*h", "Other_*"], "allow": ["git_*"]}) == ["ran"]
    assert caplog.messages == ["the permission rules name 'Git_p*h', which is no tool; the nearest is 'git_push'"]


async def test_a_pattern_with_two_letters_swapped_is_logged(caplog):
    assert await outcome({"ask": ["gti_*", "gitlab_*"]}) == ["ran"]
    assert caplog.messages == ["the permission rules name 'gti_*', which is no tool; the nearest is 'git_push'"]


@pytest.mark.parametrize("name", ["git_push\r", "git_push\n", "\ufeffgit_push", " git_*"])
async def test_a_name_as_a_files_line_has_it_is_refused(name):
    with pytest.raises(ValueError, match="would match no tool"):
        await outcome({"deny": [name]})


@pytest.mark.parametrize("is_durable", [False, True])
@pytest.mark.parametrize(
    ("listeners", "guards", "asked"),
    [
        ([], ["sanctioned"], [RULE, "sanctioned"]),
        (["large"], [], ["large"]),
        (["large"], ["large", "new payee", "sanctioned"], ["large", "new payee", "sanctioned"]),
    ],
)
async def test_each_guards_question_is_asked_and_the_rule_adds_none_to_another(listeners, guards, asked, is_durable):
    @tool
    async def refund() -> None:
        reasons.append("ran")

    async def approver(request):
        reasons.append(request.reason)
        return "allowed-once"

    reasons = []
    async with open_runtime(store=MemoryStore()) as runtime:
        runtime.register(refund)
        for reason in listeners:

            async def listener(execution, next, reason=reason):
                return Ask(reason)

            runtime.on("tools/pre-execute", listener)
        agent = runtime.agent("a", approver=None if is_durable else approver)
        permissions(agent, ask=["refund"])
        for reason in guards:
            agent.guard(lambda execution, reason=reason: Ask(reason))
        batch = await agent.run_batch([ToolCall("", "refund")], run_id="r" if is_durable else None)
        while batch.pending:
            batch = await agent.resume("r", {item.id: await approver(item) for item in batch.pending})
    assert reasons == [*asked, "ran"]


async def test_a_guard_whose_reason_never_settles_fails_its_call(caplog):
    async def approver(request):
        return "allowed-once"

    counter = itertools.count()
    async with open_runtime() as runtime:
        runtime.guard(lambda execution: Ask(f"question {next(counter)}"))
        assert (await runtime.agent("a", approver=approver).execute(ToolCall("", "any"))).is_error
    assert "keep its reason the same" in caplog.text
