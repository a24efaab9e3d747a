"""A small bank for durable runs. Its effects outlive the runtimes that a test opens, as a real one's would."""

import contextlib

import anyio

import dsh_sched
from dsh_sched import Ask, Claims, ToolCall, ToolDefinition, ToolOutputDefinition
from dsh_sched._core.durable.records import lines_of
from dsh_sched.store import MemoryStore, RunHold, RunStore
from loops import open_runtime


def call(call_id, name="parallel", **arguments):
    return ToolCall(call_id, name, arguments)


def codes(batch):
    return [(r.error.info.code if r.error.info else "error") if r.is_error else "ok" for r in batch.results]


def allow(batch):
    return {pending.id: "allowed-once" for pending in batch.pending}


async def ask_if_marked(execution, next):
    return Ask("marked") if execution.arguments.get("ask") else await next()


class Bank:
    """Tools that do what their arguments say. A call with ``hang`` never ends until ``hanging`` is false."""

    def __init__(self, store=None):
        self.store = MemoryStore() if store is None else store
        self.effects, self.commits, self.keys, self.log = [], [], [], []
        self.hanging = True
        self.has_hung = anyio.Event()

    def tool(self, name, body=None, parameters=None, output=None, **options):
        schemas = parameters or {"type": "object"}, ToolOutputDefinition(output or {"type": "string"})
        return ToolDefinition(name, "", *schemas, body or self.body, **options)

    async def body(self, args, ctx):
        self.effects.append(ctx.call_id)
        self.keys.append(ctx.idempotency_key)
        if args.get("hang") and self.hanging:
            self.has_hung.set()
            await anyio.sleep_forever()
        if args.get("fails"):
            raise dsh_sched.ToolError("no", code="MINE", reason="why", meta={"n": 1})
        return f"did {ctx.call_id}"

    @contextlib.asynccontextmanager
    async def clerk(self, approver=None, **options):
        options = {"coordinate": not isinstance(self.store, SpiedStore), **options}
        async with open_runtime(store=self.store, log=self.log, **options) as runtime:
            runtime.register(self.tool("parallel", is_concurrency_safe=True))
            runtime.register(self.tool("exclusive"))
            runtime.register(self.tool("claimed", claims=lambda args: Claims(writes=[args["key"]])))
            runtime.register(self.tool("repeatable", is_concurrency_safe=True, idempotent=True))
            runtime.on("tools/pre-execute", ask_if_marked)
            runtime.on("tools/result", lambda execution, result: self.commits.append(execution.call_id))
            yield runtime.agent("clerk", approver=approver)

    async def run(self, calls, run_id="r", **options):
        async with self.clerk() as clerk:
            return await clerk.run_batch(calls, run_id=run_id, **options)

    async def resume(self, answers=None, run_id="r"):
        async with self.clerk() as clerk:
            return await clerk.resume(run_id, answers)

    async def runs(self):
        async with self.clerk() as clerk:
            return await clerk.runs()

    async def interrupt(self, work):
        """Cancel ``work`` from outside, once a body hangs."""
        async with anyio.create_task_group() as group:
            group.start_soon(work)
            await self.has_hung.wait()
            group.cancel_scope.cancel()
        self.hanging = False

    def is_log_balanced(self):
        requested = [c["uid"] for e in self.log if e["type"] == "tool/requested" for c in e["data"]["calls"]]
        begun, ended = ([e["data"]["uid"] for e in self.log if e["type"] == t] for t in ("tool/call", "tool/result"))
        return sorted(requested) == sorted(begun) == sorted(ended)


class SpiedStore(RunStore):
    """Calls ``before_append(entries)``, which may raise, and remembers the store as each append left it."""

    def __init__(self, before_append=lambda entries: None):
        self.inner, self.before_append, self.appends = MemoryStore(), before_append, []

    def hold(self, scope, name, *, create):
        hold = self.inner.hold(scope, name, create=create)
        return hold and _SpiedHold(self, hold)

    def summaries(self, scope):
        return self.inner.summaries(scope)

    def scopes(self):
        return self.inner.scopes()

    def close(self):
        self.inner.close()


class _SpiedHold(RunHold):
    def __init__(self, store, hold):
        self._store, self._hold, self.entries = store, hold, hold.entries

    def append(self, entries, summary=None):
        self._store.before_append(lines_of(entries))
        self._hold.append(entries, summary)
        self._store.appends.append((lines_of(entries), summary))

    def release(self):
        self._hold.release()

    def delete(self):
        self._hold.delete()


CLERKS_RUNS = '["run", "clerk"]'


def entries_of(store, run_id="r"):
    hold = store.hold(CLERKS_RUNS, run_id, create=False)
    hold.release()
    return lines_of(hold.entries)


def store_with(entries, summary=None, run_id="r"):
    store = MemoryStore()
    hold = store.hold(CLERKS_RUNS, run_id, create=True)
    hold.append(entries, summary)
    hold.release()
    return store
