"""A run with a job, a question that expires and an approval, two sub-agents deep, for `check_resumption`.

The second process is another deployment. Its first worker has a tool that the call no longer fits, or lacks it, or has
a policy that fails, and its next worker has that tool with one more optional parameter.
"""

import itertools

import anyio

from dsh_sched import Resolve, ToolCall, ToolRunContext, Wait, policies, tool
from dsh_sched.testing import invariant

FAULTS = ("missing", "misfit", "policy")


def waits_and_sub_agents(fault):
    def set_up():
        effects, replies, finals, approved, processes = [], [], [], [], itertools.count()
        invariant("each effect happens once", lambda: sorted(effects) == ["export", "mail", "pay"])
        # A step runs again only if it was not recorded, so the run holds the value of its last execution.
        invariant("no recorded step runs again", lambda: all(last_of(name) == value for name, value in finals[-1]))

        def last_of(name):
            return max(number for number, each in enumerate(replies) if each == name)

        async def reply(name):
            replies.append(name)
            number = len(replies) - 1
            await anyio.sleep(0.002)
            return number

        async def do(effect):
            await anyio.sleep(0.002)
            effects.append(effect)
            await anyio.sleep(0.002)

        @tool(is_concurrency_safe=True)
        async def mail() -> str:
            await do("mail")
            return "ok"

        @tool(is_concurrency_safe=True)
        async def export(ctx: ToolRunContext) -> str:
            await do("export")
            raise Wait("the export is running")

        @tool(is_concurrency_safe=True)
        async def survey() -> str:
            raise Wait("how did we do?", expires_in=5)

        async def pay(amount: int) -> str:
            await do("pay")
            return "ok"

        async def pay_with_a_memo(amount: int, memo: str = "") -> str:
            return await pay(amount)

        async def pay_to_an_account(amount: int, account: str) -> str:
            raise AssertionError("the call does not fit this tool")

        async def fails(execution, proceed):
            if execution.name == "pay" and approved:
                raise ConnectionError("the policy service is down")
            return await proceed()

        @tool(resumable=True)
        async def inner(ctx: ToolRunContext) -> list:
            first = await ctx.step("inner", lambda: reply("inner"))
            calls = [ToolCall("", "export"), ToolCall("", "survey"), ToolCall("", "pay", {"amount": 5})]
            exported, surveyed, paid = (await ctx.scope.run_batch(calls, parent=ctx.token)).results
            assert (exported.value, surveyed.error.info.code, paid.value) == ("ok", "EXPIRED", "ok")
            return [["inner", first], ["last", await ctx.step("last", lambda: reply("last"))]]

        @tool(resumable=True)
        async def outer(ctx: ToolRunContext) -> list:
            first = await ctx.step("outer", lambda: reply("outer"))
            with ctx.scope.agent("helper") as helper:
                batch = await helper.run_batch([ToolCall("", "mail"), ToolCall("", "inner")], parent=ctx.token)
            return [["outer", first], *batch.results[1].value]

        async def answer(runtime, item):
            if item.kind == "approval":
                await runtime.answer(item.id, "allowed-once", by="ann")
                approved.append(item.id)
            elif item.kind == "unknown":
                await runtime.answer(item.id, Resolve("ok") if item.name in effects else "retry")
            elif item.name == "export":
                await runtime.answer(item.id, Resolve("ok"), by="the job")
            elif item.name == "survey":
                await anyio.sleep(6)

        def worker(runtime, version):
            agent = runtime.agent("shop")
            for definition in (mail, export, survey, inner, outer):
                agent.register(definition)
            if version != "missing":
                agent.register(
                    tool({"first": pay, "misfit": pay_to_an_account}.get(version, pay_with_a_memo), name="pay")
                )
            if version == "policy":
                agent.on("tools/pre-execute", fails)
            policies.permissions(agent, ask=["pa?"])
            return agent

        async def scenario(runtime):
            calls, is_second = [ToolCall("c", "outer")], next(processes) > 0
            # A worker that has never had the tool would rightly fail a call that is made for the first time.
            if is_second and (approved or any(item.name == "pay" for item in await runtime.inbox())):
                await worker(runtime, fault).run_batch(calls, run_id="r")
            agent = worker(runtime, "next" if is_second else "first")
            while (batch := await agent.run_batch(calls, run_id="r")).suspended:
                for item in batch.pending:
                    await answer(runtime, item)
            assert not batch.results[0].is_error, batch.results[0].text
            finals.append(batch.results[0].value)

        return scenario

    return set_up
