import argparse
import importlib.metadata
import platform

from . import race, scaling


def chosen(rows):
    return [row for row in rows if arguments.work in f"{row.work} {row.peer}"]


SECTIONS = {
    "main": lambda: race.race(chosen(race.MAIN), cores=2),
    "others": lambda: race.race(chosen(race.OTHERS), cores=2),
    "one-core": lambda: race.race(chosen(race.MAIN), cores=1),
    "scaling": lambda: scaling.measure(arguments.work),
}
PACKAGES = ["trio", "langgraph", "langgraph-prebuilt", "pydantic-ai-slim", "pydantic-ai-harness", "pydantic-monty"]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Compare dsh-sched with its peers.")
parser.add_argument("--only", choices=SECTIONS, action="append", help="run this section alone")
parser.add_argument(
    "--work", default="", help="only the rows whose work or peer, or measures whose name, has this text"
)
arguments = parser.parse_args()
versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
print(f"CPython {platform.python_version()} on {platform.system()} {platform.machine()}; {versions}")
for section in arguments.only or SECTIONS:
    print(f"\n## {section}\n", flush=True)
    SECTIONS[section]()
