"""What every way in has in common: the tools, the model, the ledger of effects, and the interface of a way.

The user's message is the script, as JSON: a list of turns, each a list of calls. So the model needs no memory, and like
a real one it gives its calls new ids each time that it is asked.
"""

import abc
import contextlib
import json
import os

import anyio
import attrs

from dsh_sched import policies, tool
from dsh_sched.aio import open_runtime


def message(*turns, as_program=False):
    """Each turn is a list of steps such as ``"pay b"``: a tool, and the label of its effect."""

    def calls(turn):
        steps = [step.split() for step in turn]
        if not as_program:
            return [[name, {"label": label}] for name, label in steps]
        code = "\n".join(f"await tools.{name}(label={label!r})" for name, label in steps)
        return [["run_code", {"description": "Do it all", "code": code}]]

    return json.dumps([calls(turn) for turn in turns])


class World:
    """One worker's view of a folder that all workers share. ``at_point`` is called wherever a kill may come."""

    def __init__(self, folder, *, store=None, at_point=lambda: None):
        self.folder, self.store, self.at_point = folder, store or folder / "runs.db", at_point
        self.agent_name = "clerk"
        self.has_sessions = False
        self.reuses_ids = False
        self._agents = {}
        (folder / "ledger").touch()

    @contextlib.asynccontextmanager
    async def opened(self):
        async with open_runtime(store=self.store, mode="both") as self.runtime:
            self.install(self.runtime)
            yield self

    def install(self, scope):
        """``do`` and ``pay`` are exclusive, ``pay`` needs approval, and ``flaky`` fails at its first try."""

        async def effect(label: str) -> str:
            await anyio.sleep(0)
            self.at_point()
            self.note(label)
            self.at_point()
            await anyio.sleep(0)
            return f"did {label}"

        async def flaky(label: str) -> str:
            if f"{label}-tried" in self.effects():
                return await effect(label)
            self.note(f"{label}-tried")
            raise ConnectionError

        for name in ("do", "pay", "gated"):
            scope.register(tool(effect, name=name))
        scope.register(tool(effect, name="look", is_concurrency_safe=True))
        scope.register(tool(flaky))
        policies.permissions(scope, ask=["pay"])
        scope.on("tools/activity", lambda activity: self.at_point())

    def scope(self, chat):
        key = (self.agent_name, chat)
        if key not in self._agents:
            self._agents[key] = self.runtime.agent(self.agent_name).agent(chat, session=self.has_sessions and chat)
        return self._agents[key]

    def reply(self, script, turns_done):
        """The model's next calls, as ``id``, ``name`` and ``args``."""
        self.at_point()
        turns = json.loads(script)
        calls = turns[turns_done] if turns_done < len(turns) else []
        ids = [
            f"call_{turns_done}_{n}" if self.reuses_ids else f"call_{os.urandom(6).hex()}" for n in range(len(calls))
        ]
        return [{"id": id, "name": name, "args": args} for id, (name, args) in zip(ids, calls, strict=True)]

    def note(self, label):
        with (self.folder / "ledger").open("a") as ledger:
            ledger.write(f"{label}\n")

    def effects(self):
        return (self.folder / "ledger").read_text().split()

    def save(self, name, value):
        """As a service would keep a conversation: whole or not at all."""
        draft = self.folder / f"{name}.{os.getpid()}.draft"
        draft.write_text(json.dumps(value))
        draft.replace(self.folder / name)

    def load(self, name):
        path = self.folder / name
        return json.loads(path.read_text()) if path.exists() else None

    def answer_to(self, item):
        """A careful person's answer to a pending item, in JSON. An unknown outcome is looked up in the ledger."""
        label = item["arguments"]["label"]
        if item["kind"] == "approval":
            return "allowed-once"
        return {"resolve": f"did {label}"} if label in self.effects() else "retry"


@attrs.frozen
class Reply:
    """What a client gets. ``asked`` has the labels that it is asked to approve, and ``state`` is JSON to send back."""

    is_paused: bool = False
    asked: list = attrs.Factory(list)
    state: object = None


def labels_of(items):
    return [item["arguments"]["label"] for item in items if item["kind"] == "approval"]


class Way(abc.ABC):
    """One worker of a service that is built on a framework. It keeps nothing in memory between requests.

    ``feature`` turns on one of the framework's own: ``"gate"`` wants approval for the tool ``gated``, and ``"retry"``
    retries a call that raises ``ConnectionError``. ``"branches"`` takes a message of two scripts, one to a line, and
    gives each to a sub-agent or a branch, both at once.
    """

    name: str
    features = ()  # Those that the framework has.
    asks_in_programs = True  # Whether it can pause for a call that a program makes.
    asks_about_unknown = True  # If not, a call that a kill cut short fails.
    saves_replies = True  # If not, a request that is sent again asks the model again, and may be refused.
    points_per_conversation = 15  # A worker lives for about a third of them at most, so a round sees several kills.

    @classmethod  # noqa: B027
    def prepare(cls):
        """Start what outlives the workers, before they are forked."""

    def __init__(self, world, *, streamed=False, feature=None):
        self.world, self.streamed, self.feature = world, streamed, feature

    @contextlib.asynccontextmanager
    async def opened(self):
        """The world's runtime is open by now."""
        yield self

    @abc.abstractmethod
    async def send(self, chat, script, after=None):
        """The `Reply` to a user's message. ``after`` is the reply that the user has left unanswered, if any."""

    @abc.abstractmethod
    async def approve(self, chat, reply):
        """Grant all that ``reply`` asks, in the framework's simplest way that a careful client can use."""

    async def recover(self, chat, again):
        """Go on after a kill. ``again`` sends the client's last request once more."""
        return await again()

    def without_fields(self, reply):
        """The reply as it is after a round trip that keeps only what a model needs, or ``None`` if there is none."""
        return None
