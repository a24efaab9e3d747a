"""Kill a worker with SIGKILL while it serves many conversations at once, and check every effect afterwards.

    PYTHONPATH=tests python -m conformance.kills KILLS CONVERSATIONS [WAY ...]

Each worker is forked from this process, which has done the imports. It kills itself at a seeded point: round an effect,
at any step of a call, in the model, or as the client saves a request. The next worker recovers every conversation as
the framework's users would. Rounds of conversations take turns at direct calls and programs, streamed and not.
"""

import asyncio
import collections
import gc
import importlib
import itertools
import os
import pathlib
import random
import signal
import sys
import tempfile
import traceback

import attrs

from conformance.ways import WAYS
from conformance.world import Reply, World, message

# These are imported at their first use, which each worker would have to do again.
_LOADED_ON_USE = ["anyio.to_thread", "docstring_parser", "genai_prices.data", "jsonschema_rs", "portalocker"]


def _script(way, chat, as_program):
    first = [f"do {chat}.a", f"pay ${chat}.b", f"do {chat}.c", f"look {chat}.d"]
    if (
        not way.saves_replies and int(chat[-1]) % 2
    ):  # A message that has had an effect ends early when it is sent again.
        first[:2] = first[1::-1]
    if as_program and not way.asks_in_programs:
        return message(first[:1]), message(first[1:], as_program=True)
    return message(first, as_program=as_program), message([f"do {chat}.e"], as_program=as_program)


def _joined(*scripts):
    return f"[{', '.join(script[1:-1] for script in scripts)}]"


async def _converse(way, chat, as_program):
    """The client saves each request before it sends it. What it approves goes in the ledger, marked with ``+``."""
    world, client = way.world, f"{chat}.client"
    saved = world.load(client)
    if saved in ("done", "refused"):
        return

    def request(reply):
        if reply is None:
            return way.send(chat, _joined(*_script(way, chat, as_program)))
        for label in reply.asked:
            world.note(f"+{label}")
        return way.approve(chat, reply)

    reply = Reply(**saved["reply"]) if saved and saved["reply"] else None
    for number in range(10):
        world.save(client, {"reply": reply and attrs.asdict(reply)})
        world.at_point()
        try:
            is_recovery = number == 0 and saved is not None
            reply = await (way.recover(chat, lambda reply=reply: request(reply)) if is_recovery else request(reply))
        except Exception as error:
            if way.saves_replies or not is_recovery or "this answer was sent before" not in str(error):
                raise
            return world.save(client, "refused")
        world.at_point()
        if not reply.is_paused:
            return world.save(client, "done")
    raise AssertionError(f"{chat} never ends")


def _serve(way, folder, store, chats, number, points):
    """Whether the worker was killed."""
    pid = os.fork()
    if pid == 0:
        gc.disable()  # A collection would copy every page of the parent's, and a worker does not live long.
        count = itertools.count(1)

        def at_point():
            if next(count) == points:
                os.kill(os.getpid(), signal.SIGKILL)

        async def serve():
            world = World(folder, store=store, at_point=at_point)
            async with world.opened(), way(world, streamed=number % 4 > 1).opened() as worker:
                await asyncio.gather(*(_converse(worker, chat, as_program=number % 2 == 1) for chat in chats))

        try:
            asyncio.run(serve())
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL), "the worker failed"
    return status != 0


def soak(way, kills, conversations, *, seed=0, store=None):
    """Gives the counts of kills, conversations, effects, and conversations whose recovery was refused."""
    for name in _LOADED_ON_USE:
        importlib.import_module(name)
    rng, totals = random.Random(f"{seed}{way.name}"), collections.Counter()
    way.prepare()
    for number in itertools.count(seed):
        if totals["kills"] >= kills:
            return totals
        chats = [f"chat{number}-{n}" for n in range(conversations)]
        with tempfile.TemporaryDirectory() as path:
            folder, target = pathlib.Path(path), store and store()
            while True:
                points = rng.randint(1, conversations * way.points_per_conversation) if totals["kills"] < kills else 0
                if not _serve(way, folder, target, chats, number, points):
                    break
                totals["kills"] += 1
            totals += _checked(way, World(folder), chats)


def _checked(way, world, chats):
    ledger = world.effects()
    effects = [label for label in ledger if not label.startswith("+")]
    repeated = [label for label, count in collections.Counter(effects).items() if count > 1]
    assert not repeated, f"repeated: {repeated}"
    unasked = [label for label in effects if label.startswith("$") and f"+{label}" not in ledger[: ledger.index(label)]]
    assert not unasked, f"not approved: {unasked}"
    for chat in chats if way.asks_about_unknown else ():
        own = [label[-1] for label in effects if label.lstrip("$").startswith(f"{chat}.")]
        assert own == list("abcde"), f"{chat} made {own}"
    refused = sum(world.load(f"{chat}.client") == "refused" for chat in chats)
    return collections.Counter(conversations=len(chats), effects=len(effects), refused=refused)


if __name__ == "__main__":
    for seed, way in enumerate(WAYS):
        if way.__name__ in sys.argv[3:] or not sys.argv[3:]:
            print(way.name, dict(soak(way, int(sys.argv[1]), int(sys.argv[2]), seed=seed)), flush=True)
