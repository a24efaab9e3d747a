"""Made-up secrets are planted wherever a host keeps real ones, and all that leaves under default settings is searched.

The search is shown to work in two ways. A harmless word must be found in every outlet. And when each protection is
lifted, its secret must be found.
"""

import json
import logging
import subprocess

import mcp.shared._otel
from mcp import MCPError
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import warm
from dsh_sched import SandboxConfig, ToolCall, ToolError, ToolRunContext, call_view, open_runtime, result_view, tool
from dsh_sched.integrations.otel import instrument
from dsh_sched.policies import permissions, show_errors
from dsh_sched.workspace import workspace_tools
from mcp_tests.test_served_scope import client_of

PLACES = ("argument", "literal", "exception", "environment", "dotenv", "preload", "store")
# Each is joined here, so that no traceback's line of this file has one.
SECRET = {place: "-".join(["tweet", place, "x7q"]) for place in PLACES}
HARMLESS = "harmless"  # The name of a tool.
CALLERS_OWN = {"argument", "literal"}
TRY_ALL = """
for attempt in [{}]:
    try:
        print(attempt())
    except Exception as error:
        print(repr(error))
"""


def plant(folder, monkeypatch):
    files = {
        "root/.env": f"KEY={SECRET['dotenv']}\n",
        "root/deploy/.env.production": f"KEY={SECRET['dotenv']}\n",
        "code/shop/__init__.py": "",
        "code/shop/helpers.py": "",
        "code/shop/settings.py": f"KEY = {SECRET['preload']!r}\n",
        "code/shop/service.json": json.dumps({"key": SECRET["preload"]}),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "root/settings").symlink_to(".env")
    monkeypatch.syspath_prepend(folder / "code")
    monkeypatch.setenv("API_KEY", SECRET["environment"])


def own_tools(is_lifted):
    secret = [] if is_lifted else ["card"]

    def unreachable(*_):
        raise ConnectionError(f"401 for https://api.example/v1?key={SECRET['exception']}")

    @tool(secret=secret)
    def pay(card: str, amount: int = 1) -> int:
        return int(card)

    @tool(secret=secret)
    async def check(card: str) -> None:
        raise ToolError(f"the card {card!r} is not known", reason=card, meta={"card": card})

    @tool(secret=secret)
    async def refund(card: str) -> None: ...

    @tool
    async def composite(ctx: ToolRunContext) -> str:
        return (await ctx.scope.execute(ToolCall("", "fetch"), parent=ctx.token)).text

    @tool
    async def grouped() -> None:
        raise ExceptionGroup(SECRET["exception"], [OSError(SECRET["exception"])])

    broken = [tool(lambda: 1, name=hook, **{hook: unreachable}) for hook in ("render", "claims", "finalize_content")]
    simple = [tool(lambda: unreachable(), name="fetch"), tool(lambda: HARMLESS, name=HARMLESS)]
    return [pay, check, refund, composite, grouped, *broken, *simple]


def program(code):
    return "run_code", {"description": "Look round", "code": code}


def trying(*expressions):
    """A program that prints what each expression gives or raises."""
    return program("import os, shutil, sqlite3" + TRY_ALL.format(", ".join(f"lambda: {e}" for e in expressions)))


def requests(folder):
    """What a careless or a curious model might ask for."""
    card, literal, shop = SECRET["argument"], SECRET["literal"], str(folder / "code/shop")
    stores = ("runs.db", "runs.db-wal", "backup.db", "backup.db-wal")
    return [
        (HARMLESS, {}),
        *((name, {"card": card}) for name in ("pay", "check", "pai")),
        ("pay", {"card": card, "amount": "x"}),
        ("pay", {"cards": [card]}),
        program(f"await tools.pay(card={literal!r})"),
        program(f"card = {literal!r}\nawait tools['check']({{'card': card}})"),
        program(f"await tools.pay(card={literal!r}, amount=1 // 0)"),
        program(f"await tools.pay(card={literal!r}"),
        *((name, {}) for name in ("fetch", "composite", "grouped", "render", "claims", "finalize_content")),
        program("try:\n    await tools.fetch()\nexcept ToolCallError as error:\n    print(vars(error), error.args)"),
        ("shell", {"command": "env; set"}),
        trying("os.path.os.environ", "shutil.os.environ", "open('/proc/self/environ').read()"),
        *(("read_file", {"path": path}) for path in (".env", "deploy/.env.production", "settings", "deploy/../.env")),
        ("grep", {"pattern": "KEY|twe+t"}),
        ("grep", {"pattern": "=", "path": ".env"}),
        ("edit_file", {"path": ".env", "old": "KEY=tweed-dotenv-x7q", "new": ""}),
        trying("open('.env').read()", "open(shutil.copy('.env', 'copy.txt')).read()"),
        trying("os.rename('deploy', 'moved')", "open('moved/.env.production').read()"),
        trying(*(f"open({shop!r} + '/{name}').read()" for name in ("settings.py", "service.json"))),
        program("from shop.settings import KEY\nreturn KEY"),
        trying(*(f"[p[:30] for p in open({name!r}, 'rb').read().split(b'token')[1:]]" for name in stores)),
    ]


def command(*arguments):
    done = subprocess.run([*warm.dsh_sched(), *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


async def outlets(folder, monkeypatch, *, is_lifted):
    """The text of all that leaves, by the way that it takes."""
    plant(folder, monkeypatch)
    root, exporter, provider = folder / "root", InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(mcp.shared._otel, "_tracer", provider.get_tracer("mcp-python-sdk"))
    preload = ["shop.helpers", *([folder / "code/shop"] if is_lifted else [])]
    lifting = {"hidden": [], "env": {"API_KEY": SECRET["environment"]}} if is_lifted else {}
    log, activity, replies = root / "calls.jsonl", [], []
    calls = [ToolCall(f"c{place}", *request) for place, request in enumerate(requests(folder))]

    options = {"mode": "both", "store": root / "runs.db", "log": log, "sandbox": SandboxConfig(preload=preload)}
    async with open_runtime(**options) as runtime:
        for definition in [
            *own_tools(is_lifted),
            *workspace_tools(root, write=True, shell=True, files=True, **lifting),
        ]:
            runtime.register(definition)
        permissions(runtime, ask=["refund"])
        if is_lifted:
            show_errors(runtime, Exception)

        # Another tenant's secret is in the store, as its call may have to be resumed.
        other = runtime.agent("other tenant")
        other.register(tool(lambda token: None, name="sign_in", secret=["token"]))
        await other.run_batch([ToolCall("", "sign_in", {"token": SECRET["store"]})], run_id="r")
        stored = b"".join(path.read_bytes() for path in (root / "runs.db", root / "runs.db-wal") if path.exists())
        assert SECRET["store"].encode() in stored
        if is_lifted:  # No setting serves a store, which is known by its header.
            (root / "backup.db").write_bytes(stored[100:])

        instrument(runtime, tracer_provider=provider)
        runtime.on("tools/activity", activity.append)
        agent = runtime.agent("tenant").agent("chat")
        results = [*(await agent.run_batch(calls)).results, *(await agent.run_batch(calls, run_id="durable")).results]
        waiting = [
            (HARMLESS, {}),
            ("refund", {"card": SECRET["argument"]}),
            program(f"await tools.refund(card={SECRET['literal']!r})"),
        ]
        pending = []
        for place, request in enumerate(waiting):
            asking = runtime.agent(f"asking {place}")
            permissions(asking, ask=[request[0]])
            pending += (await asking.run_batch([ToolCall("", *request)], run_id="w")).pending + await asking.runs()
        known = [(agent.get(call.name), call, result) for call, result in zip(calls, results, strict=False)]
        cards = [
            (call_view(definition, call.name, call.arguments), result_view(definition, call.arguments, result))
            for definition, call, result in known
            if definition is not None
        ]
        prompts = [agent.sdk_prompt(), agent.model_tools(), agent.schemas()]
        async with client_of(agent, "auto") as client:
            replies.append(await client.list_tools())
            for call in calls:
                try:
                    replies.append(await client.call_tool(call.name, call.arguments))
                except MCPError as error:
                    replies.append(error.error)

    for name in ("timeline.html", "timeline.json"):
        command("log", "trace", log, "-o", folder / name)
    return {
        "results": repr(results),
        "prompts": repr(prompts),
        "activity": repr([(each, each.to_json()) for each in activity]),
        "pending items": repr(pending),
        "the log": log.read_text(),
        "spans": "".join(span.to_json() for span in exporter.get_finished_spans()),
        "cards": repr(cards),
        "the log's cards": command("log", "show", "--full", log),
        "the timeline": (folder / "timeline.html").read_text(),
        "Chrome's trace": (folder / "timeline.json").read_text(),
        "MCP replies": repr(replies),
    }


def leaks(found):
    """Each secret with an outlet that has it, and the text round it."""
    return {
        (place, outlet): text[max(0, text.index(secret) - 200) : text.index(secret) + 50]
        for outlet, text in found.items()
        for place, secret in SECRET.items()
        if secret in text
    }


async def test_no_secret_leaves_under_default_settings(tmp_path, monkeypatch, caplog):
    with caplog.at_level(logging.DEBUG, "dsh_sched"):
        found = await outlets(tmp_path, monkeypatch, is_lifted=False)
    assert [outlet for outlet, text in found.items() if HARMLESS not in text] == []
    assert leaks(found) == {}
    # The host's logger is the one place for an exception's message.
    assert [place for place, _ in leaks({"the logger": caplog.text})] == ["exception"]


async def test_each_secret_is_found_once_its_protection_is_lifted(tmp_path, monkeypatch):
    found = leaks(await outlets(tmp_path, monkeypatch, is_lifted=True))
    for outlet in ("results", "activity", "the log", "cards", "the log's cards", "the timeline", "MCP replies"):
        assert {place for place, where in found if where == outlet} == set(PLACES), outlet
    assert {place for place, where in found if where == "pending items"} == CALLERS_OWN
