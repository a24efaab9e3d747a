"""A literal that a program passes as a secret is masked wherever its source is shown, and no code is."""

import json

import pytest
from pydantic import BaseModel, SecretStr

from dsh_sched import call_view, tool
from dsh_sched.policies import permissions
from dsh_sched.store import MemoryStore
from programs.bench import open_bench, program

M = '"**********"'


class Login(BaseModel):
    user: str
    password: SecretStr


@tool(secret=["card"])
async def pay(card: str | int, amount: int = 1) -> int:
    return len(str(card))


@tool(name="log-in")
async def log_in(logins: list[Login]) -> None: ...


async def shown(code, description="A test"):
    async with open_bench() as bench:
        bench.root.register(pay)
        bench.scope.register(log_in)
        return bench.scope.get("run_code").mask({"description": description, "code": code})


# Each has {} where a secret stands.
@pytest.mark.parametrize(
    "template",
    [
        "await tools.pay(card={}, amount=5)",
        "é = 'é'; await tools['pay']({{'amount': 5, 'card': {}}})",
        "await tools.pay(**{{'card': {}}})\r\nawait tools.pay(dict(card={}))\rawait tools.pay(cards={})",
        "await tools.pay({})",
        "from tools import pay\nawait pay(card={} if row['kind'] == 'a' else {} + row['card'])",
        "await tools['log-in'](logins=[{{'user': 'ann', 'password': {}}}])",
        "number: str = {}\nargs = {{'card': number, 'amount': 5}}\nawait tools.pay(args)",
        "card = {}\ncard = card + card\nawait tools.pay(card=card)",
        "n, (m, c) = 5, ('x', {})\nawait tools.pay(card=c, amount=n)",
        "for n, c in [(5, {}), (6, {})]: await tools.pay(card=c, amount=n)",
        "rows = [{{'n': 5, 'c': {}}}]\n[await tools.pay(card=row['c'], amount=row['n']) for row in rows]",
        "async def f(n, c={}): await tools.pay(card=c, amount=n)\nawait f(5, {})\nawait f(6, c={})",
        "c = {}\nc += {}\nawait tools.pay(card=(d := c))",
        "\ufeffawait tools.pay(card={})",
        "```python\n    x = '\\d'\n    await tools.pay(card={})\n```",
        'print(f"""paid {{await tools.pay(card={})}}""")',
    ],
)
@pytest.mark.parametrize("literal", ["'tweet'", "4242", "'tw' 'eet'"])
async def test_a_secret_literal_is_masked_and_nothing_else_is(template, literal):
    count = 9  # More than any template takes.
    assert (await shown(template.format(*[literal] * count)))["code"] == template.format(*[M] * count)


@pytest.mark.parametrize(
    "code",
    [
        '# tools.pay(card="""\nawait tools.destroy()\n# """)',
        """a = 'tools.pay(card="'; await tools.destroy(); b = '")'""",
        "await tools.pay(card=f'{await tools.destroy()}')",
        "await tools.pay(card=await tools.look_up(name='ann'))",
        "await tools.echo(card='no secret of this tool')",
        "this does not parse, and names no tool with secrets",
    ],
)
async def test_code_is_never_hidden_from_an_approver(code):
    assert (await shown(code))["code"] == code


async def test_lines_keep_their_numbers_and_the_description_loses_the_secret():
    masked = await shown("await tools.pay(card='''tw\neet''')\nawait tools.pay(card=f'tweet{n}')\n1 / 0")
    assert masked["code"] == f"await tools.pay(card={M}\n)\nawait tools.pay(card={M})\n1 / 0"
    assert (await shown("await tools.pay(card='')", "Pay, now"))["description"] == "Pay, now"
    assert (await shown("await tools.pay(card='tweet')", "Pay by tweet"))["description"] == "Pay by **********"


@pytest.mark.parametrize("rest", ["", "))", ")\0", ")\n" + "-" * 100_000 + "1", ")\n" + "#" * 2**20], ids=len)
async def test_a_source_that_cannot_be_searched_is_masked_whole(rest):
    assert (await shown(f"await tools.pay(card='tweet'{rest}"))["code"] == "**********"


@pytest.mark.parametrize(
    "code",
    [
        "await tools.pay(card='tweet', amount=1 // 0)",
        "await tools.pay(\n    card='tweet' + 1,\n)",
        "await tools.pay(card='tweet'",
        "tools.pay(card='tweet')",
        "card = 'tweet'\nint(card)\nawait tools.pay(card=card)",
        "import traceback\ntry:\n    await tools.pay(card='tweet', amount=1 // 0)\n"
        "except Exception:\n    traceback.print_exc()",
        "async def f():\n    await tools.pay(card='tweet', amount=1 // 0)\n"
        "async with asyncio.TaskGroup() as group:\n    group.create_task(f())",
    ],
)
async def test_a_traceback_quotes_the_masked_line(code):
    async with open_bench() as bench:
        bench.root.register(pay)
        result = await bench.run(code)
    assert "**********" in result.text
    assert "tweet" not in repr(result) + json.dumps(bench.events)


async def test_a_traceback_masks_the_lines_of_a_sessions_earlier_programs():
    async with open_bench() as bench:
        bench.root.register(pay)
        agent = bench.root.agent("chat", session=True)
        await agent.execute(program("async def f(n):\n    return await tools.pay(card='tweet', amount=1 // n)"))
        result = await agent.execute(program("await f(0)"))
    assert f"tools.pay(card={M}, amount=1 // n)" in result.text


@pytest.mark.loops
async def test_the_log_a_pending_item_and_a_card_have_the_mask_and_the_tool_gets_the_value():
    call = program("return await tools.pay(card='tweet')")
    async with open_bench(store=MemoryStore()) as bench:
        bench.root.register(pay)
        permissions(bench.scope, ask=["run_code"])
        (pending,) = (await bench.scope.run_batch([call], run_id="r")).pending
        (result,) = (await bench.scope.resume("r", {pending.id: "allowed-once"})).results
        card = call_view(bench.scope.get("run_code"), "run_code", call.arguments)
    assert result.value["result"] == len("tweet")
    assert pending.arguments["code"] == card.raw_input == f"return await tools.pay(card={M})"
    assert "tweet" not in json.dumps(bench.events)
