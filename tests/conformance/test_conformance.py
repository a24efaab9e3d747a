"""The quick part of the conformance suite. ``python -m benchmarks.conformance`` runs the whole."""

import os
import pathlib
import random
import subprocess
import sys

import pytest

pytest.register_assert_rewrite("conformance")

from conformance import scenarios  # noqa: E402
from conformance.temporal_way import stop_server  # noqa: E402
from conformance.ways import WAYS, WHY_NO_TEMPORAL  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def costing_little():
    """Noting where each future was made would take a third of the time, and an idle Temporal server is busy too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("asyncio.constants.DEBUG_STACK_DEPTH", 0)
        yield
    stop_server()


def cells():
    """Each scenario on each way in, in one seeded form of the four: direct calls or a program, streamed or not."""
    rng = random.Random(0)
    if WHY_NO_TEMPORAL:
        yield pytest.param(None, None, None, id="Temporal", marks=pytest.mark.skip(reason=WHY_NO_TEMPORAL))
    for way in WAYS:
        for scenario in scenarios.SCENARIOS:
            if scenario.feature in (None, *way.features):
                form = rng.choice(["direct", "program"]) if way.asks_in_programs else "direct"
                options = {"as_program": form == "program", "streamed": rng.random() < 0.5}
                yield pytest.param(way, scenario, options, id=f"{way.__name__}-{scenario.__name__}-{form}")


def documented(way, scenario):
    """The manual's cell: what comes of direct calls, and then of a program if that differs."""
    page = (pathlib.Path(__file__).parents[2] / "docs" / "frameworks.md").read_text()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in page.splitlines() if line.startswith("|")]
    by_title = {row[0]: row for row in rows}
    return by_title[scenario.title][by_title[""].index(way.name)].split(" / ")


@pytest.mark.loops("asyncio")
@pytest.mark.parametrize(("way", "scenario", "options"), list(cells()))
async def test_no_effect_is_repeated_and_none_is_unapproved(way, scenario, options, tmp_path):
    outcome = await scenarios.run(scenario, way, tmp_path, **options)
    assert (outcome or "-") == documented(way, scenario)[-1 if options["as_program"] else 0]


@pytest.mark.slow
def test_no_effect_is_repeated_after_a_kill():
    env = {**os.environ, "PYTHONPATH": str(pathlib.Path(__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, "-m", "conformance.kills", "2", "4"], env=env, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.count("'kills': 2")) == (0, len(WAYS)), done.stderr
