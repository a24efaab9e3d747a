"""Agents, sessions and an outside writer change the same files, in a seeded order, by every way that there is.

Each writer reads a file, and at some later step writes back what it read with a new mark. No writer ever means to drop
a mark, so all that were reported as written must be there at the end. Two runtimes on one store stand for two workers.
"""

import contextlib
import random
import sqlite3

import pytest

from dsh_sched import ToolCall, open_runtime
from dsh_sched.store import MemoryStore
from dsh_sched.workspace import workspace_tools

IMPORTS = "import os, shutil, sqlite3\nfrom pathlib import Path\n"
SPELLINGS = {"a": ["a", "link-to-a", "/workspace/a"], "d/b": ["d/b", "link-to-d/b", "d/../d/b"]}
READS = [
    "text = open({path!r}).read() if os.path.exists({path!r}) else ''",
    "try:\n    text = Path({path!r}).read_bytes().decode()\nexcept FileNotFoundError:\n    text = ''",
]
WRITES = [
    "Path({path!r}).write_text({text})",
    "await tools.write_file(path={path!r}, content={text})",
    "shutil.copy2({path!r}, '/tmp/backup')\nPath({path!r}).write_text({text})",
    "os.replace({real!r}, {spare!r})\nPath({real!r}).write_text({text})",
    "os.remove({real!r})\nPath({real!r}).write_text({text})",
    "Path({spare!r}).write_text({text})\nos.replace({spare!r}, {real!r})",
    "Path('/tmp/new').write_text({text})\nshutil.copyfile('/tmp/new', {path!r})",
]


class Writer:
    """``get`` gives its agent, which may be a new one each time. A session keeps what it read in a variable."""

    def __init__(self, name, get, rng, *, is_session=False):
        self.name, self.get, self.rng, self.is_session = name, get, rng, is_session
        self.memory = {}

    def call(self, name, **arguments):
        return self.get().execute(ToolCall("", name, arguments))

    def run(self, code):
        return self.call("run_code", description="A step", code=IMPORTS + code)

    async def read(self, real, path):
        if self.is_session:
            variable = f"text_{real[-1]}"
            result = await self.run(self.rng.choice(READS).format(path=path) + f"\n{variable} = text")
            self.memory[real] = variable
        elif self.rng.random() < 0.5:
            result = await self.run(self.rng.choice(READS).format(path=path) + "\nreturn text")
            self.memory[real] = repr(result.value["result"])
        else:
            result = await self.call("read_file", path=path)
            self.memory[real] = repr("" if result.is_error else result.value["text"])
            return
        assert not result.is_error, result.text

    async def write_back(self, real, path, mark):
        text = f"{self.memory.pop(real)} + {mark!r}"
        return await self.run(
            self.rng.choice(WRITES).format(path=path, real=real, spare=f"{self.name}.spare", text=text)
        )

    async def add(self, path, mark):
        if self.rng.random() < 0.5:
            return await self.call("edit_file", path=path, old="start ", new=f"start {mark}")
        return await self.run(f"with open({path!r}, 'a') as file:\n    file.write({mark!r})")

    async def insert(self, mark):
        """A session's connection may be on a copy that it made many steps ago."""
        connect = "c = sqlite3.connect('app.db')\n"
        if self.is_session and "connection" in self.memory and self.rng.random() < 0.6:
            connect = ""
        self.memory["connection"] = True
        return await self.run(f"{connect}with c:\n    c.execute('insert into marks values (?)', [{mark!r}])")


@pytest.mark.parametrize("seed", range(3))
async def test_every_write_that_reported_success_is_in_the_outcome(root, make, seed):
    rng, store = random.Random(seed), MemoryStore()
    make({"a": "start "})
    (root / "d").mkdir()
    (root / "link-to-a").symlink_to("a")
    (root / "link-to-d").symlink_to("d")
    written, refusals = {"a": {"start"}, "d/b": set(), "app.db": set()}, 0

    async with contextlib.AsyncExitStack() as stack:
        outsider = stack.enter_context(contextlib.closing(sqlite3.connect(root / "app.db", isolation_level=None)))
        outsider.execute("create table marks (mark)")
        workers = [await stack.enter_async_context(open_runtime(mode="both", store=store)) for _ in range(2)]
        for worker in workers:
            for definition in workspace_tools(root, write=True, files=True):
                worker.register(definition)
        twins = [workers[0].agent("twin") for _ in range(2)]
        sessions = [worker.agent(f"session {n}", session=True) for n, worker in enumerate(workers)]
        writers = [
            Writer("roaming", lambda: rng.choice(workers).agent("roaming"), rng),
            *(Writer(f"twin-{n}", lambda agent=agent: agent, rng) for n, agent in enumerate(twins)),
            *(Writer(f"s{n}", lambda agent=agent: agent, rng, is_session=True) for n, agent in enumerate(sessions)),
        ]
        for step in range(150):
            writer, real, mark, chance = rng.choice(writers), rng.choice(list(SPELLINGS)), f"m{step} ", rng.random()
            path, result = rng.choice(SPELLINGS[real]), None
            if chance < 0.05:
                with open(root / real, "a") as file:
                    file.write(mark)
            elif chance < 0.1:
                real = "app.db"
                outsider.execute("insert into marks values (?)", [mark])
            elif chance < 0.25:
                real, result = "app.db", await writer.insert(mark)
            elif chance < 0.35:
                writer.memory.pop(real, None)  # What it read lacks its own addition, which it would knowingly drop.
                result = await writer.add(path, mark)
            elif real in writer.memory:
                result = await writer.write_back(real, path, mark)
            else:
                await writer.read(real, path)
                continue
            if result is not None and result.is_error:
                refusals += 1
            else:
                written[real].add(mark.strip())
        rows = {mark.strip() for (mark,) in outsider.execute("select mark from marks")}

    assert {**{real: set((root / real).read_text().split()) for real in SPELLINGS}, "app.db": rows} == written
    assert refusals > 5
    assert min(map(len, written.values())) > 5
