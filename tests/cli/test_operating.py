"""``runs``, ``answer`` and ``purge`` on the store of a service with tenants."""

import json
import pathlib
import time

import pytest
import trio

from dsh_sched import ToolCall, open_runtime, policies, tool
from dsh_sched.cli import main
from dsh_sched.store import open_store

TENANTS = ["acme", "acme/eu", "100%"]


@tool
def refund(order: str) -> str:
    """Give the money back."""
    return f"refunded {order}"


def serve(work, log=None):
    """Call ``work`` with each tenant's agent, as the service would, and give what it returns."""

    async def run():
        async with open_runtime(store="runs.db", log=log) as runtime:
            runtime.register(refund)
            policies.permissions(runtime, ask=["refund"])
            return [await work(runtime.agent(tenant).agent("chat"), tenant) for tenant in TENANTS]

    return trio.run(run)


async def ask_for_refund(agent, tenant):
    return await agent.run_batch([ToolCall("c1", "refund", {"order": f"order of {tenant}"})], run_id="r")


@pytest.fixture
def ids(write):
    return [batch.pending[0].id for batch in serve(ask_for_refund)]


@pytest.fixture
def command(capsys):
    def command(*arguments, code=0):
        try:
            assert main([*arguments, "--store", "runs.db"]) == code
        except SystemExit as refusal:
            assert refusal.code == code
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + err

    return command


def states(command, *flags):
    return [(run["path"][0], run["state"]) for run in command("runs", "--json", *flags)["runs"]]


def test_runs_lists_every_agent_under_a_path_that_the_flag_takes(ids, command):
    headings = [line for line in command("runs").splitlines() if line.startswith("r ")]
    assert headings == [f"r  suspended  agent {path}/chat" for path in ("acme", "acme%2Feu", "100%25")]
    assert "dsh-sched resume" not in command("runs")
    for heading, pending_id in zip(headings, ids, strict=True):
        (run,) = command("runs", "--json", "--agent", heading.split()[-1])["runs"]
        assert [item["id"] for item in run["pending"]] == [pending_id]
        assert run["created"] <= run["updated"] <= time.time()


def test_an_answer_makes_its_run_ready_and_the_service_logs_its_author(ids, command):
    report = command("answer", "--allow", ids[0], "--reject", ids[1], "--message", "late", "--by", "kim", "--json")
    assert report == {"answered": ids[:2], "refused": []}
    assert sorted(states(command, "--state", "ready")) == [("acme", "ready"), ("acme/eu", "ready")]
    approved, rejected, waiting = serve(ask_for_refund, log := [])
    assert approved.results[0].text == "refunded order of acme"
    assert rejected.results[0].text.endswith("late") and waiting.suspended
    assert [event["data"]["by"] for event in log if event["type"] == "pending/answered"] == ["kim", "kim"]
    assert states(command) == [("100%", "suspended")]
    command("runs", "--discard", "r", "--agent", "acme/chat")
    assert states(command, "--all") == [("acme/eu", "finished"), ("100%", "suspended")]


def test_a_refused_answer_names_its_cause_and_stops_no_other(ids, command):
    assert command("answer", "--allow", ids[0]) == command("answer", "--allow", ids[0]) == f"Answered {ids[0]}.\n"
    report = command("answer", "--reject", ids[0], "--reject", ids[1], "--retry", ids[2], "--json", code=2)
    assert report["answered"] == [ids[1]]
    conflict, wrong_kind = (refusal["message"] for refusal in report["refused"])
    assert "another answer" in conflict and "'approval'" in wrong_kind
    assert "no run of agent 'acme'" in command("answer", "--allow", ids[2], "--agent", "acme", code=2)
    assert "give an answer" in command("answer", code=2)
    assert states(command, "--state", "suspended") == [("100%", "suspended")]


def test_purge_takes_one_tenant_out_of_the_file_and_keeps_what_is_recent(ids, command):
    assert command("purge", "--before", "1h", "--json") == {"erased": 0}
    assert command("purge", "--agent", "acme%2Feu") == "Erased 1 record.\n"
    assert states(command) == [("acme", "suspended"), ("100%", "suspended")]
    stored = b"".join(file.read_bytes() for file in pathlib.Path().glob("runs.db*"))
    assert b"order of 100%" in stored and b"order of acme/eu" not in stored
    assert command("purge", "--before", "0d", "--json") == {"erased": 2}


def test_a_purge_that_is_unclear_or_meets_a_held_run_erases_nothing(ids, command):
    for flags, cause in [
        ([], "say what to erase"),
        (["--agent", ""], "none of them empty"),
        (["--agent", "acme/"], "none of them empty"),
        (["--agent", "acme", "--agent", "100%"], "give it once"),
        (["--before", "30"], "such as 30d"),
        (["--before", "2999-01-01"], "in the future"),
    ]:
        assert cause in command("purge", *flags, code=2)
    with open_store("runs.db") as store:
        store.hold(next(scope for scope in store.scopes() if '"acme"' in scope), "r", create=False)
        assert "'r' of agent 'acme/chat'" in command("purge", "--agent", "acme", code=2)
    assert len(states(command)) == 3
