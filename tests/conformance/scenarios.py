"""What is done to every way in. Each scenario asserts what must hold, and says how it did.

After each, `Trial.check` asserts the promise itself: no effect was made twice, and none that needed approval was made
without it. A scenario gives ``HOLDS``, ``REFUSES`` if a request raised and ran nothing more, or ``None`` if it does not
apply to that way.
"""

import asyncio
import collections
import contextlib

from conformance.world import World, message

HOLDS, REFUSES = "holds", "refuses"
CHAT = "chat"
SCENARIOS = []


def scenario(title, *, feature=None):
    def register(function):
        function.title, function.feature = title, feature
        SCENARIOS.append(function)
        return function

    return register


class Trial:
    """One scenario on one way in. A label that needs approval begins with ``$``."""

    def __init__(self, way, folder, *, as_program, streamed, feature=None, store=None):
        self.kind, self.folder, self.as_program, self.store = way, folder, as_program, store
        self.options = {"streamed": streamed, "feature": feature}
        self.approved = set()

    @contextlib.asynccontextmanager
    async def worker(self, **settings):
        world = World(self.folder, store=self.store)
        vars(world).update(settings)
        async with world.opened(), self.kind(world, **self.options).opened() as way:
            yield way

    @property
    def effects(self):
        return World(self.folder).effects()

    @property
    def can_pause(self):
        return self.kind.asks_in_programs or not self.as_program

    def send(self, way, *turns, after=None):
        return way.send(CHAT, message(*turns, as_program=self.as_program), after)

    def approve(self, way, reply):
        self.approved.update(reply.asked)
        return way.approve(CHAT, reply)

    async def try_to_approve(self, way, reply):
        """``None`` if the request raises."""
        try:
            return await self.approve(way, reply)
        except Exception:
            return None

    async def finish(self, way, reply):
        """Approve until the model is done. Gives all that was asked."""
        asked = []
        while reply.is_paused:
            assert len(asked) < 10, "it never ends"
            asked += reply.asked or [None]
            reply = await self.approve(way, reply)
        return asked

    def check(self):
        counts = collections.Counter(self.effects)
        assert [label for label, count in counts.items() if count > 1] == [], "effects were repeated"
        assert {label for label in counts if label.startswith("$")} <= self.approved, "an effect was not approved"


async def run(function, way, folder, **options):
    if function.feature not in (None, *way.features):
        return None
    trial = Trial(way, folder, feature=function.feature, **options)
    outcome = await function(trial)
    trial.check()
    return outcome


TURN = ["do a", "pay $b", "do c"]


@scenario("An approval, taken up by another worker")
async def approval(trial):
    async with trial.worker() as way:
        reply = await trial.send(way, TURN, ["look d"])
    if not trial.can_pause:
        assert (reply.is_paused, trial.effects) == (False, ["a", "d"])
        return REFUSES
    assert (reply.asked, trial.effects) == (["$b"], ["a"])
    async with trial.worker() as way:
        assert not (await trial.approve(way, reply)).is_paused
    assert trial.effects == ["a", "$b", "c", "d"]
    return HOLDS


@scenario("A message whose reply was lost, sent again")
async def message_twice(trial):
    async with trial.worker() as way:
        await trial.send(way, ["do a", "look b"], ["do c"])
    async with trial.worker() as way:
        await way.recover(CHAT, lambda: trial.send(way, ["do a", "look b"], ["do c"]))
    assert trial.effects == ["a", "b", "c"]
    return HOLDS if trial.kind.saves_replies else REFUSES


@scenario("An answer sent twice, with another question behind it")
async def answer_twice(trial):
    if not trial.can_pause:
        return None
    async with trial.worker() as way:
        turns = [["pay $a", "pay $b"]] if trial.as_program else [["pay $a"], ["pay $b"]]
        first = await trial.send(way, *turns)
        second = await trial.approve(way, first)
        again = await trial.try_to_approve(way, first)
        assert trial.effects == ["$a"]
        if not second.is_paused:
            return REFUSES
        await trial.finish(way, second)
    assert trial.effects == ["$a", "$b"]
    return HOLDS if again else REFUSES


@scenario("An answer sent again, after the model has gone on")
async def answer_late(trial):
    if not trial.can_pause:
        return None
    async with trial.worker() as way:
        reply = await trial.send(way, TURN, ["do d"])
        await trial.approve(way, reply)
        again = await trial.try_to_approve(way, reply)
    assert trial.effects == ["a", "$b", "c", "d"]
    return HOLDS if again else REFUSES


@scenario("An answer sent to two workers at once")
async def two_workers(trial):
    """One of them may be told that the run is busy. If both are, the client tries again."""
    if not trial.can_pause:
        return None
    async with trial.worker() as one, trial.worker() as other:
        reply = await trial.send(one, TURN)
        if not any(await asyncio.gather(trial.try_to_approve(one, reply), trial.try_to_approve(other, reply))):
            await trial.approve(one, reply)
    assert trial.effects == ["a", "$b", "c"]
    return HOLDS


@scenario("A history that has lost its ids")
async def lost_fields(trial):
    async with trial.worker() as way:
        reply = way.without_fields(await trial.send(way, TURN)) if trial.can_pause else None
        if reply is None:
            return None
        again = await trial.try_to_approve(way, reply)
    assert trial.effects == (["a", "$b", "c"] if again else ["a"])
    return HOLDS if again else REFUSES


@scenario("A record that is gone, or under another agent's name")
async def lost_record(trial):
    if not trial.can_pause:
        return None
    async with trial.worker() as way:
        reply = await trial.send(way, TURN)
        async with trial.worker(agent_name="other") as renamed:
            assert await trial.try_to_approve(renamed, reply) is None
        scope = way.world.scope(CHAT)
        for each in await scope.runs():
            await scope.abort_run(each.run_id)
            await scope.discard_run(each.run_id)
        assert await trial.try_to_approve(way, reply) is None
    assert trial.effects == ["a"]
    return REFUSES


@scenario("A user who moves on without answering")
async def moving_on(trial):
    """A waiting program keeps all others out of its session."""
    if not trial.can_pause:
        return None
    async with trial.worker(has_sessions=True) as way:
        reply = await trial.send(way, TURN)
        assert not (await trial.send(way, ["do d"], after=reply)).is_paused
        assert sorted(each.state for each in await way.world.scope(CHAT).runs()) == ["aborted", "finished"]
        await trial.try_to_approve(way, reply)
    assert trial.effects == ["a", "d"]
    return HOLDS


@scenario("The framework's own gate", feature="gate")
async def gate(trial):
    async with trial.worker() as way:
        reply = await trial.send(way, ["do a", "gated $b", "do c"])
        assert trial.effects == ["a"]
        if not reply.is_paused:
            return REFUSES
        assert await trial.finish(way, reply) == ["$b"]
    assert trial.effects == ["a", "$b", "c"]
    return HOLDS


@scenario("The framework's own retry", feature="retry")
async def retry(trial):
    async with trial.worker() as way:
        await trial.send(way, ["do a", "flaky b", "do c"])
    assert trial.effects == ["a", "b-tried", "b", "c"]
    return HOLDS


@scenario("Sub-agents or branches at once, with the same call ids", feature="branches")
async def branches(trial):
    scripts = [message([f"look {name}1", f"do {name}2"], [f"do {name}3"], as_program=trial.as_program) for name in "xy"]
    async with trial.worker(reuses_ids=True) as way:
        await way.send(CHAT, "\n".join(scripts))
    for name in "xy":
        assert [label for label in trial.effects if label.startswith(name)] == [f"{name}{n}" for n in (1, 2, 3)]
    return HOLDS
