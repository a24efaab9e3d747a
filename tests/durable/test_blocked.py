"""A deployment uses up no answer: a call goes on if it can, and otherwise stays pending with a reason."""

import contextlib
import os
import subprocess
import sys

import pytest

from dsh_sched import Reject, Resolve, SandboxConfig, ToolCall, ToolRunContext, Wait, policies, tool
from dsh_sched.store import MemoryStore
from durable.durable_kit import allow, codes
from loops import open_runtime

pytestmark = pytest.mark.loops

REFUND = [ToolCall("c", "refund", {"order": 7})]


class Shop:
    def __init__(self):
        self.store, self.refunded = MemoryStore(), []

    def refund_tool(self, version):
        async def first(order: int) -> str:
            self.refunded.append(order)
            return "done"

        async def with_a_note(order: int, note: str = "") -> str:
            return await first(order)

        async def with_a_reason(order: int, reason: str) -> str:
            return await first(order)

        return tool({"optional": with_a_note, "required": with_a_reason}.get(version, first), name="refund")

    @contextlib.asynccontextmanager
    async def worker(self, version="first", **options):
        async def down(*args):
            raise ConnectionError("the policy service is down")

        async with open_runtime(store=self.store, **options) as runtime:
            if version != "missing":
                runtime.register(self.refund_tool(version))
            policies.permissions(runtime, ask=["refun?"])
            if version.startswith("tools/"):
                runtime.on(version, down)
            yield runtime

    async def approved_on(self, version):
        async with self.worker() as runtime:
            waiting = await runtime.run_batch(REFUND, run_id="r")
        async with self.worker(version) as runtime:
            return waiting.pending[0], await runtime.resume("r", allow(waiting))


async def test_a_call_goes_on_when_its_tool_has_gained_an_optional_parameter():
    shop = Shop()
    assert (codes((await shop.approved_on("optional"))[1]), shop.refunded) == (["ok"], [7])


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        ("missing", "no tool 'refund'"),
        ("required", "'reason' is a required"),
        ("tools/pre-execute", "policy failed"),
        ("tools/post-execute", "post-execute listener failed"),
    ],
)
async def test_a_call_that_a_worker_cannot_take_stays_pending_and_ready_for_one_that_can(version, reason):
    shop = Shop()
    _, batch = await shop.approved_on(version)
    (item,) = batch.pending
    assert (codes(batch), item.kind, reason in item.reason) == (["SUSPENDED"], "blocked", True)
    assert "policy service" not in item.reason
    async with shop.worker(version) as runtime:
        assert [each.id for each in (await runtime.resume("r")).pending + await runtime.inbox()] == [item.id] * 2
        assert [run.state for run in await runtime.runs()] == ["ready"]
    async with shop.worker() as runtime:
        assert (codes(await runtime.resume("r")), shop.refunded, await runtime.inbox()) == (["ok"], [7], [])


@pytest.mark.parametrize("under", ["its own id", "the approval's id", "the inbox"])
async def test_a_person_can_reject_a_blocked_call_even_if_the_next_worker_could_run_it(under):
    shop = Shop()
    approval, batch = await shop.approved_on("missing")
    answers = {(approval if under == "the approval's id" else batch.pending[0]).id: Reject("never mind")}
    async with shop.worker() as runtime:
        if under == "the inbox":
            await runtime.answer(*answers.popitem())
        batch = await runtime.resume("r", answers)
    assert (codes(batch), "never mind" in batch.results[0].text, shop.refunded) == (["NOT_APPROVED"], True, [])


async def test_arguments_that_never_fitted_and_a_tool_that_never_was_still_fail():
    shop = Shop()
    async with shop.worker() as runtime:
        waiting = await runtime.run_batch([*REFUND, ToolCall("d", "refund"), ToolCall("e", "other")], run_id="r")
        assert codes(await runtime.resume("r", allow(waiting))) == ["ok", "INVALID_ARGS", "UNKNOWN_TOOL"]


async def test_an_early_value_that_could_not_be_checked_can_be_given_again():
    @tool
    async def export(ctx: ToolRunContext) -> int:
        async with open_runtime(store=ctx.scope.store) as webhook:
            await webhook.answer(ctx.idempotency_key, Resolve("not a number"))
        raise Wait("running")

    async with open_runtime(store=MemoryStore()) as runtime:
        runtime.register(export)
        (item,) = (await runtime.run_batch([ToolCall("c", "export")], run_id="r")).pending
        assert (item.kind, "does not fit its tool" in item.reason) == ("blocked", True)
        assert (await runtime.resume("r", {item.id: Resolve(3)})).results[0].value == 3


async def test_a_suspended_program_outlasts_a_lower_limit_on_its_length():
    shop, code = Shop(), "await tools.refund(order=7)  # " + "x" * 100
    async with shop.worker(mode="both") as runtime:
        waiting = await runtime.run_batch([ToolCall("p", "run_code", {"description": "Go", "code": code})], run_id="r")
    async with shop.worker(mode="both", sandbox=SandboxConfig(max_code_bytes=50)) as runtime:
        (item,) = (await runtime.resume("r", allow(waiting))).pending
        assert (item.kind, "max_code_bytes" in item.reason) == ("blocked", True)
    async with shop.worker(mode="both") as runtime:
        assert (codes(await runtime.resume("r")), shop.refunded) == (["ok"], [7])


TAGS = """
import sys
from dsh_sched import ToolCall, policies, tool
from dsh_sched.aio import open_blocking_runtime

@tool
def tag(names: frozenset[str] = frozenset("abcdefgh")) -> int:
    return len(names)

with open_blocking_runtime(store=sys.argv[1]) as runtime:
    runtime.register(tag)
    policies.permissions(runtime.scope, ask=["tag"])
    waiting = [item for run in runtime.runs() for item in run.pending]
    batch = runtime.run_batch([ToolCall("c", "tag")], run_id="r", answers={i.id: "allowed-once" for i in waiting})
    print(tag.parameters["properties"]["names"]["default"], batch.results[0].value)
"""


def test_a_default_that_is_a_set_is_the_same_in_every_process(tmp_path):
    command = [sys.executable, "-c", TAGS, str(tmp_path / "runs.db")]
    lines = [subprocess.check_output(command, text=True, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"]
    assert lines == [f"{list('abcdefgh')} None\n", f"{list('abcdefgh')} 8\n"]


async def test_a_call_that_was_shown_with_a_default_does_not_run_without_it():
    @tool(name="remove")
    async def careful(path: str, dry_run: bool = True) -> bool:
        return dry_run

    @tool(name="remove")
    async def careless(path: str) -> bool:
        return False

    async def turn(definition, answers=None):
        async with open_runtime(store=store) as runtime:
            runtime.register(definition)
            policies.permissions(runtime, ask=["remove"])
            return await runtime.run_batch([ToolCall("a", "remove", {"path": "x"})], run_id="r", answers=answers)

    store = MemoryStore()
    (item,) = (await turn(careless, allow(await turn(careful)))).pending
    assert item.kind == "blocked" and "'dry_run'" in item.reason
    assert (await turn(careful)).results[0].value is True
