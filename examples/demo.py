"""Runs a batch, a program, and a program that waits for approval, over a copy of Python's own asyncio package."""

import asyncio
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from dsh_sched.log import read_log

EXAMPLES = Path(__file__).resolve().parent
COMMAND = [sys.executable, "-m", "dsh_sched.cli"]


def dsh(story, *arguments, expect=0):
    """Each command is a process of its own. It has no terminal to ask on, as in a cron job."""
    shown = [f"examples/{word.name}" if word.parent == EXAMPLES else word.name for word in map(Path, arguments)]
    print(f"\n{story}\n$ dsh-sched", *shown, flush=True)
    code = subprocess.run([*COMMAND, *arguments], start_new_session=True).returncode
    if code != expect:
        sys.exit(code or 1)


def logged(log, kind):
    return [event["data"] for event in read_log(log) if event["type"] == kind]


def text_bytes(results):
    return sum(len(block["text"].encode()) for result in results for block in result["content"])


def show_batch(flags):
    story = "1. A batch. c1 and c2 overlap. c3 is a barrier and runs alone, so c4 and c5 find the file it makes."
    dsh(story, "run", EXAMPLES / "barrier.jsonl", *flags, "--shell")


def show_program(flags, log):
    story = "2. A program, in the sandbox. It reads every module through gathered sub-calls."
    dsh(story, "run", EXAMPLES / "survey.py", *flags)
    sub_calls, program = logged(log, "tool/ptc-dispatch"), logged(log, "tool/result")[-1]
    print(f"\nThe program's {len(sub_calls)} sub-calls produced {text_bytes(sub_calls):,} bytes of text.")
    print(f"Of that, a model would be sent only the report: {text_bytes([program]):,} bytes.")


def show_approval(flags, log, store):
    flags = [*flags, "--write", "--config", EXAMPLES / "dsh.toml", "--store", store]
    story = "3. A program that must wait for approval. Nobody is there to ask, so its process exits."
    dsh(story, "run", EXAMPLES / "publish.py", "--run-id", "demo", *flags, expect=3)
    before = len(logged(log, "tool/ptc-dispatch"))
    (run,) = json.loads(subprocess.check_output([*COMMAND, "runs", "--store", store, "--json"]))["runs"]
    story = "A second process approves the write. The program goes on, with the random id that it had drawn."
    dsh(story, "resume", "demo", "--allow", run["pending"][0]["id"], *flags)
    names = [call["name"] for call in logged(log, "tool/ptc-dispatch")[before:]]
    print(f"\nThe second process ran only: {', '.join(names)}. The earlier calls were answered from the record.")


def main():
    root = Path(tempfile.mkdtemp(prefix="dsh-demo-")) / "asyncio"
    shutil.copytree(Path(asyncio.__file__).parent, root, ignore=shutil.ignore_patterns("__pycache__"))
    log = root / "calls.jsonl"  # The file tools keep away from it, and from the store.
    flags = ["--root", root, "--log", log]
    show_batch(flags)
    show_program(flags, log)
    show_approval(flags, log, root / "runs.db")
    print(f"The log has every call and sub-call:\n$ dsh-sched log show {log}")


if __name__ == "__main__":
    main()
