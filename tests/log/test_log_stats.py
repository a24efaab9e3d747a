"""``dsh-sched log stats``."""

import json

import pytest

from dsh_sched.cli import main
from dsh_sched.log import FileLog, repair_log
from log.log_kit import call, crash_after, run, write_delegation, write_suspended_run

NESTED = call("b", "compose", calls=[{"id": "n", "name": "echo", "arguments": {"text": "inner", "seconds": 2}}])


@pytest.fixture
def stats(capsys):
    def stats(*arguments):
        assert main(["log", "stats", *map(str, arguments)]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return stats


def test_figures_by_tool_tell_what_the_model_was_shown_from_what_sub_calls_gave(path, stats):
    run(path, [call("a", text="héllo", seconds=1), NESTED, call("c", text="!", seconds=9)], [call("f", "fail")])
    figures = stats(path, "--json")
    assert [tool["name"] for tool in figures["tools"]] == ["echo", "compose", "fail"]
    assert figures["tools"][0] == {
        "name": "echo",
        "calls": 3,
        "sub_calls": 1,
        "failures": 0,
        "suspended": 0,
        "open": 0,
        "characters": 11,
        "characters_shown": 6,
        "errors": {},
        "seconds": pytest.approx(
            {"running": 12, "median": 2, "p95": 9, "max": 9, "queued": 0, "approval": 0, "suspended": 0}, abs=1e-4
        ),
    }
    assert (figures["total"]["calls"], figures["total"]["errors"]) == (5, {"BROKEN": 1})
    assert figures["agents"] == [{"name": "main", **figures["total"]}]


def test_the_table_lines_up_and_keeps_names_from_acting_on_a_terminal(path, stats):
    run(path, [call("a", text="x" * 1_200, seconds=0.25), call("b", "工具\x1b"), call("g", "gated", answer="rejected")])
    lines = stats(path).splitlines()
    assert lines[:2] == [
        "Tool      Calls  Failed  Suspended  Open  Running  Median     p95     Max  Characters shown",
        "echo          1       0          0     0   250 ms  250 ms  250 ms  250 ms             1,200",
    ]
    assert lines[2].startswith("gated         1       1          0     0     0 ms       -       -       -")
    assert lines[3].startswith("工具\\x1b      1       1")
    assert lines[-1] == "Failures: 1 UNKNOWN_TOOL, 1 NOT_APPROVED"


async def test_a_sub_agents_calls_count_as_its_own(path, stats, autojump_clock):
    await write_delegation(path)
    agents = stats(path, "--json")["agents"]
    assert [(agent["name"], agent["calls"]) for agent in agents] == [
        ("main", 1),
        ("main/reader", 1),
        ("main/writer", 1),
    ]


def test_suspended_and_open_calls_are_not_failures(path, stats):
    def counts():
        total = stats(path, "--json")["total"]
        return [total[name] for name in ("calls", "failures", "suspended", "open", "characters_shown")]

    write_suspended_run(path)
    assert counts() == [2, 0, 0, 0, 8]
    crash_after(path, "approval/asked", None)
    assert counts() == [2, 0, 0, 2, 0]
    repair_log(path)
    assert counts() == [2, 2, 0, 0, 0]


def test_the_logs_of_several_workers_add_up_with_each_rotated_file_counted_once(tmp_path, stats):
    for worker in "12":
        with FileLog(tmp_path / f"calls-{worker}.jsonl", max_bytes=1_000) as log:
            run(log, [NESTED], [NESTED])
    files = list(tmp_path.iterdir())
    assert len(files) > 4
    total = stats(*files, "--json")["total"]
    assert (total["calls"], total["open"]) == (8, 0)


def test_an_empty_log_has_no_figures(path, stats):
    run(path)
    assert stats(path) == "The log has no calls.\n"
    assert stats(path, "--json")["tools"] == []
