"""Run the whole conformance suite, and print the table of docs/frameworks.md.

    python -m benchmarks.conformance --kills 100 [--postgres] [WAY ...]

Each scenario runs with direct calls and with a program, streamed and not. Then each way in is killed, with 30
conversations at once. With ``--postgres``, the store and LangGraph's checkpointer are on a private PostgreSQL server.
"""

import argparse
import asyncio
import contextlib
import logging
import pathlib
import sys
import tempfile

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests"))

from conformance import kills, scenarios
from conformance.ways import WAYS
from postgres_server import PostgresServer


def outcome(scenario, way, store, **options):
    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(scenarios.run(scenario, way, pathlib.Path(folder), store=store and store(), **options))


def cell(scenario, way, store):
    """The outcome with direct calls, and that with a program if it is another."""
    outcomes = []
    for as_program in (False, True):
        (same,) = {outcome(scenario, way, store, as_program=as_program, streamed=each) for each in (False, True)}
        outcomes.append(same or "-")
    return " / ".join(dict.fromkeys(outcomes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", help=", ".join(way.__name__ for way in WAYS))
    parser.add_argument("--kills", type=int, default=100, help="for each way in")
    parser.add_argument("--only-kills", action="store_true")
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    ways = [way for way in WAYS if way.__name__ in options.ways or not options.ways]
    if len(ways) < len(options.ways):
        parser.error("no such way in")
    logging.getLogger("dsh_sched").disabled = True  # Some tools are meant to fail.
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(PostgresServer()).new_url if options.postgres else None
        # The kills come first, as they fork this process, which must not have started threads.
        for way in ways if options.kills else ():
            totals = kills.soak(way, options.kills, 30, seed=options.seed, store=store)
            print(f"{way.name}: {', '.join(f'{count} {what}' for what, count in totals.items())}", flush=True)
        if not options.only_kills:
            print(f"| | {' | '.join(way.name for way in ways)} |\n|---{'|---' * len(ways)}|")
            for scenario in scenarios.SCENARIOS:
                print(f"| {scenario.title} | {' | '.join(cell(scenario, way, store) for way in ways)} |", flush=True)


if __name__ == "__main__":
    main()
