"""A bench for order and time: tools whose behaviour is in their arguments, and a record of what they did."""

import contextlib

import anyio
import pytest

from dsh_sched import AbortSignal, Claims, ToolCall, ToolDefinition, ToolOutputDefinition
from loops import open_runtime


def plain_tool(name, execute, **options):
    return ToolDefinition(name, "", {"type": "object"}, ToolOutputDefinition({}), execute, **options)


def seeds(count):
    """Gives a test each ``seed``. The quick tests take the first, and only the thorough ones more than a third."""
    rest = [pytest.param(n, marks=pytest.mark.slow if n < count / 3 else pytest.mark.thorough) for n in range(1, count)]
    return pytest.mark.parametrize("seed", [0, *rest])


def par(call_id, seconds=0, **arguments):
    return ToolCall(call_id, "parallel", {"seconds": seconds, **arguments})


def exc(call_id, seconds=0, **arguments):
    return ToolCall(call_id, "exclusive", {"seconds": seconds, **arguments})


def claim(call_id, seconds=0, reads=(), writes=(), **arguments):
    return ToolCall(call_id, "claimed", {"seconds": seconds, "reads": reads, "writes": writes, **arguments})


def shared(call_id, seconds=0, reads=(), writes=(), **arguments):
    return ToolCall(call_id, "shared", {"seconds": seconds, "reads": reads, "writes": writes, **arguments})


def inside(*calls):
    """For the argument ``nested``: calls that the body runs as one batch, after its ``seconds``."""
    return [[call.call_id, call.name, call.arguments] for call in calls]


def outcomes(results):
    return [(r.error.info.code if r.error.info else "error") if r.is_error else "ok" for r in results]


class Bench:
    def __init__(self, runtime):
        self.runtime = runtime
        self.starts, self.ends, self.commits, self.results = {}, {}, {}, {}
        self.running, self.peak = set(), 0
        self._began = anyio.current_time()
        runtime.register(plain_tool("parallel", self.body, is_concurrency_safe=True))
        runtime.register(plain_tool("exclusive", self.body))
        runtime.register(
            plain_tool("claimed", self.body, claims=lambda a: Claims(a["reads"], a["writes"], shared=False))
        )
        runtime.register(plain_tool("shared", self.body, claims=lambda a: Claims(a["reads"], a["writes"], shared=True)))
        runtime.on("tools/result", self._on_result)

    def now(self):
        return anyio.current_time() - self._began

    async def body(self, args, ctx):
        assert ctx.call_id not in self.starts
        self.starts[ctx.call_id] = self.now()
        self.running.add(ctx.call_id)
        self.peak = max(self.peak, len(self.running))
        try:
            if args.get("seconds"):
                with anyio.CancelScope(shield=args.get("shield", False)):
                    await anyio.sleep(args["seconds"])
            if args.get("nested"):
                parent = None if args.get("without_token") else ctx.token
                await ctx.scope.run_batch([ToolCall(*call) for call in args["nested"]], parent=parent)
            if args.get("fails"):
                raise RuntimeError("failed")
            return ctx.call_id
        finally:
            self.running.remove(ctx.call_id)
            self.ends[ctx.call_id] = self.now()

    async def apart(self, *calls):
        """Run each call for an agent of its own, once its argument ``at`` has come. ``abort_at`` aborts it."""

        async def run(call):
            signal, at = AbortSignal(), call.arguments.get("at", 0)
            await anyio.sleep(at)
            work = self.runtime.agent(call.call_id).execute(call, signal=signal)
            await abort_after(call.arguments.get("abort_at", 10**9) - at, signal, work)

        with anyio.fail_after(10**8):
            async with anyio.create_task_group() as group:
                for call in calls:
                    group.start_soon(run, call)

    def outcomes_of(self, *call_ids):
        return outcomes([self.results[call_id] for call_id in call_ids])

    def _on_result(self, execution, result):
        self.results[execution.call_id] = result
        self.commits[execution.call_id] = None if execution.call_id in self.commits else self.now()


@contextlib.asynccontextmanager
async def open_bench(**options):
    async with open_runtime(**options) as runtime:
        yield Bench(runtime)


async def abort_after(seconds, signal, work):
    """Await ``work`` and abort ``signal`` in the middle of it."""

    async def abort():
        await anyio.sleep(seconds)
        signal.abort("stop")

    async with anyio.create_task_group() as group:
        group.start_soon(abort)
        result = await work
        group.cancel_scope.cancel()
    return result
