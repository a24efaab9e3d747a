"""Runs a batch and a program over a copy of Python's own asyncio package, and reads what happened from the log."""

import asyncio
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from dsh_sched.log import read_log

EXAMPLES = Path(__file__).resolve().parent


def run(story, file, root, log, *flags):
    print(f"\n{story}\n$ dsh-sched run examples/{file} --root {root.name} --log {log.name}", *flags, flush=True)
    command = [sys.executable, "-m", "dsh_sched.cli", "run", EXAMPLES / file, "--root", root, "--log", log, *flags]
    if code := subprocess.run(command).returncode:
        sys.exit(code)


def text_bytes(results):
    return sum(len(block["text"].encode()) for result in results for block in result["content"])


def main():
    log = Path(tempfile.mkdtemp(prefix="dsh-demo-")) / "calls.jsonl"
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder) / "asyncio"
        shutil.copytree(Path(asyncio.__file__).parent, root, ignore=shutil.ignore_patterns("__pycache__"))
        story = "1. A batch. c1 and c2 overlap. c3 is a barrier and runs alone, so c4 and c5 find the file it makes."
        run(story, "barrier.jsonl", root, log, "--shell")
        run("2. A program, in the sandbox. It reads every module through gathered sub-calls.", "survey.py", root, log)

    events = list(read_log(log))
    sub_calls = [event["data"] for event in events if event["type"] == "tool/ptc-dispatch"]
    program = [event["data"] for event in events if event["type"] == "tool/result"][-1]
    print(f"\nThe program's {len(sub_calls)} sub-calls produced {text_bytes(sub_calls):,} bytes of text.")
    print(f"Of that, a model would be sent only the report: {text_bytes([program]):,} bytes.")
    print(f"The log has every call and sub-call:\n$ dsh-sched log show {log}")


if __name__ == "__main__":
    main()
