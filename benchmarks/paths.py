"""How much of the core one call passes through: ``python -m benchmarks.paths [--list]``.

A hop is a call of a function of one core package from another, on the loop's thread. The back ends stand for the
loop, and do not count. A coroutine counts when it starts, and not each time that it goes on.
 The batch has one call, and follows one of the same kind.
"""

import asyncio
import collections
import dis
import pathlib
import sys
import tempfile

import dsh_sched
from dsh_sched import ToolCall, tool
from dsh_sched.aio import open_runtime

CORE = pathlib.Path(dsh_sched.__file__).parent / "_core"
RESUME = dis.opmap["RESUME"]


@tool
async def add(a: int, b: int) -> int:
    return a + b


def package_of(frame) -> str | None:
    path = pathlib.Path(frame.f_code.co_filename)
    return path.relative_to(CORE).parts[0] if path.is_relative_to(CORE) else None


class Path:
    def __init__(self) -> None:
        self.functions: set[object] = set()
        self.hops: collections.Counter[str] = collections.Counter()

    def note(self, frame, event, argument) -> None:
        code = frame.f_code
        if event != "call" or (here := package_of(frame)) is None:
            return
        if code.co_code[frame.f_lasti] != RESUME or code.co_code[frame.f_lasti + 1] & 3:
            return
        self.functions.add(code)
        caller = frame.f_back
        if caller is not None and here != "backends" and package_of(caller) not in (None, here, "backends"):
            self.hops[f"{package_of(caller)} {caller.f_code.co_qualname} -> {here} {code.co_qualname}"] += 1


async def trace(store: str | None) -> Path:
    async with open_runtime(store=store) as runtime:
        runtime.register(add)
        for run_id in ("first", "second"):
            path = Path()
            sys.setprofile(path.note)
            try:
                await runtime.run_batch([ToolCall("c", "add", {"a": 1, "b": 2})], run_id=store and run_id)
            finally:
                sys.setprofile(None)
    return path


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, store in (("One call", None), ("A durable call", f"{folder}/runs.db")):
            path = asyncio.run(trace(store))
            files = {code.co_filename for code in path.functions}
            print(f"{name}: {len(path.functions)} functions, {len(files)} files, {path.hops.total()} hops")
            for hop, count in path.hops.items() if "--list" in sys.argv else ():
                print(f"  {count} {hop}")


if __name__ == "__main__":
    main()
