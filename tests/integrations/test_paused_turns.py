"""Turns that release 0.1.0 left paused go on, and repeat nothing."""

import contextlib
import pathlib
import zipfile

import pytest

from dsh_sched.aio import open_runtime
from integrations.framework_kit import CreateAgent, Graph, Ledger
from integrations.paused_turns import SCRIPTS, TURNS, ask

# isort: split
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command

from dsh_sched.integrations.langchain import from_langchain

pytestmark = pytest.mark.loops("asyncio")


@contextlib.asynccontextmanager
async def paused(framework, form, tmp_path):
    with zipfile.ZipFile(pathlib.Path(__file__).with_name("paused-by-0.1.zip")) as archive:
        archive.extractall(tmp_path)
    folder = tmp_path / f"{framework.__name__}-{form}"
    async with open_runtime(store=folder / "runs.db", mode="both") as runtime:
        ledger = Ledger().install(runtime)
        runtime.register(from_langchain(ask))
        yield framework(runtime, SCRIPTS[form], folder), ledger
        assert [run.state for run in await runtime.runs()] == ["finished"]


@pytest.mark.parametrize(("framework", "form"), TURNS)
async def test_a_turn_goes_on(framework, form, tmp_path):
    async with paused(framework, form, tmp_path) as (driver, ledger):
        if form == "question":
            outcome = await driver.go(Command(resume="two"), None)
            assert (outcome.answers, ledger.effects) == ({"a": "1", "x": "one, two"}, [])
        else:
            assert ((await driver.resume({"p": True})).output, ledger.effects) == ("done", ["pay 2", "add 3"])


@pytest.mark.parametrize("framework", [Graph, CreateAgent])
async def test_a_turn_goes_on_after_its_thread_has_forked(framework, tmp_path):
    async with paused(framework, "direct", tmp_path) as (driver, ledger):
        async with AsyncSqliteSaver.from_conn_string(str(driver.folder / "checkpoints.db")) as saver:
            await driver.build(saver).aupdate_state({"configurable": {"thread_id": "t"}}, {"messages": []})
        assert ((await driver.resume({"p": True})).output, ledger.effects) == ("done", ["pay 2", "add 3"])
