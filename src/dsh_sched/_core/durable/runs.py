"""The durable runs of one runtime: holding, running, listing and forgetting them."""

import contextlib
import json
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import TypeAlias

import attrs

from ..backends.interface import Backend, Tasks, protected_from_ctrl_c
from ..pipeline.arguments import Snapshots
from ..pipeline.call import Site
from ..pipeline.execution import ToolCall
from ..pipeline.signal import AbortSignal
from ..scheduler.batch import Batch, checked_call, checked_signal
from ..scheduler.lifetime import Drivers
from ..scheduler.rules import Rules
from ..stores.interface import RunHold, RunStore
from ..tools.definition import value_violations
from ..values.json import TooMuchWork
from ..values.large import HostFreezer
from ..values.pending import Pending
from .answers import Answer, Answers, Resolve, answer_to_json, check_answer
from .collector import DurableCollector, check_calls, recorded_calls
from .history import History, Question
from .run import Run
from .summary import RunInfo, read_summary

StoreTarget: TypeAlias = str | os.PathLike[str] | RunStore


def store_scope(kind: str, path: tuple[str, ...]) -> str:
    """The scope, in a store, of an agent's records of one kind."""
    return json.dumps([kind, *path])


class Runs:
    def __init__(self, backend: Backend, tasks: Tasks, drivers: Drivers) -> None:
        self.store: RunStore | None = None
        self._backend = backend
        self._tasks = tasks
        self._drivers = drivers
        self._held: dict[Run, None] = {}
        self._owns_store = False

    async def open_store(self, target: StoreTarget | None) -> None:
        if target is None or isinstance(target, RunStore):
            self.store = target
            return
        if not isinstance(target, (str, os.PathLike)):
            raise TypeError(f"store must be a path, a postgresql:// URL or a RunStore, not {type(target).__name__}")

        def connect() -> None:
            from ..stores.opening import open_store  # Most runtimes have no store, and need not load one.

            self.store, self._owns_store = open_store(target), True

        await self._backend.run_thread(connect, "dsh-sched store")

    async def close_store(self) -> None:
        """A store that the caller gave stays open."""
        if self.store is not None and self._owns_store:
            await self._backend.run_thread(self.store.close, "dsh-sched store", shield=True)

    @protected_from_ctrl_c
    async def run_batch(
        self,
        site: Site,
        rules: Rules,
        calls: Iterable[ToolCall] | None,
        signal: AbortSignal | None,
        run_id: str,
        answers: Answers | None,
    ) -> Batch:
        """Without ``calls``, those of the record."""
        checked_signal(signal)
        snapshots = Snapshots(site.backend, are_stored=True)
        given = None if calls is None else await _snapshotted(calls, snapshots)
        async with self._holding(site, run_id, create=given is not None and not answers) as run:
            if given is not None:
                check_calls(run, given)
            collector = self._begin(site, rules, signal, run, answers)
            states = await collector.prepare(recorded_calls(run) if given is None else given)
            await self._drivers.run(collector.driver, states)
        return collector.batch

    @contextlib.asynccontextmanager
    @protected_from_ctrl_c
    async def open_batch(
        self, site: Site, rules: Rules, signal: AbortSignal | None, run_id: str, answers: Answers | None
    ) -> AsyncIterator[Batch]:
        checked_signal(signal)
        async with self._holding(site, run_id, create=not answers) as run:
            collector = self._begin(site, rules, signal, run, answers)
            record = collector.batch.record = _OpenRecord(site, run)
            async with self._drivers.open(collector.driver):
                yield collector.batch
                if not record.is_kept_open:
                    collector.end_list()

    async def listing(self, site: Site) -> list[RunInfo]:
        store, scope = self._usable_store(), store_scope("run", site.path)

        def read() -> list[RunInfo]:
            return [read_summary(stored) for stored in store.summaries(scope) if stored.summary]

        return await self._backend.run_thread(read, "dsh-sched store")

    async def has_ended(self, path: tuple[str, ...], run_id: str) -> bool:
        """True also of a run that the store does not have."""
        store = self._usable_store()

        def read() -> bool:
            found = [stored for stored in store.summaries(store_scope("run", path)) if stored.name == run_id]
            return all(stored.summary and read_summary(stored).state in ("finished", "aborted") for stored in found)

        return await self._backend.run_thread(read, "dsh-sched store")

    async def discard(self, site: Site, run_id: str) -> None:
        store, scope = self._usable_store(), store_scope("run", site.path)
        _check_run_id(run_id)

        def delete() -> None:
            hold = store.hold(scope, run_id, create=False)
            if hold is None:
                raise _no_such_run(site, run_id)
            try:
                if hold.entries and not History.read(run_id, hold.entries).has_ended:
                    raise ValueError(f"run {run_id!r} has not ended; resume it, or end it with abort_run")
                hold.delete()
            finally:
                hold.release()

        await self._backend.run_thread(delete, "dsh-sched store")

    async def shut_down(self) -> BaseException | None:
        """Once their drivers have drained. Returns the cancellation that came meanwhile."""
        cancellation = None
        for run in list(self._held):
            cancellation = await run.close() or cancellation
        return cancellation

    def _usable_store(self) -> RunStore:
        self._drivers.check_usable()
        if self.store is None:
            raise ValueError('durable runs need a store; open the runtime with one, such as store="runs.db"')
        return self.store

    @contextlib.asynccontextmanager
    @protected_from_ctrl_c
    async def _holding(self, site: Site, run_id: str, *, create: bool) -> AsyncIterator[Run]:
        """On leaving, a failure of the store comes first, then what a parked call raised, then a cancellation."""
        run = await self._hold(site, run_id, create)
        self._held[run] = None
        try:
            yield run
        finally:
            cancellation = await run.close()
            del self._held[run]
        exception, run.exception = run.error or run.exception or cancellation, None
        if exception is not None:
            raise exception

    async def _hold(self, site: Site, run_id: str, create: bool) -> Run:
        store = self._usable_store()
        _check_run_id(run_id)
        if site.closed:  # Else its calls would be refused, and the run with them, for good.
            raise RuntimeError(f"{site.scope!r} is closed")
        holds: list[RunHold] = []

        def read() -> History:
            hold = store.hold(store_scope("run", site.path), run_id, create=create)
            holds.extend([] if hold is None else [hold])
            if hold is None or not (hold.entries or create):
                raise _no_such_run(site, run_id)
            return History.read(run_id, hold.entries)

        try:
            history = await self._backend.run_thread(read, "dsh-sched store")
            self._drivers.check_usable()
        except BaseException:
            if holds:
                await self._backend.run_thread(holds[0].release, "dsh-sched store", shield=True)
            raise
        return Run(run_id, holds[0], history, self._backend, self._tasks)

    def _begin(
        self, site: Site, rules: Rules, signal: AbortSignal | None, run: Run, answers: Answers | None
    ) -> DurableCollector:
        _take_answers(site, run, answers)
        run.begin(ordered=rules.ordered, stop_on_error=rules.stop_on_error)
        return DurableCollector(site, rules, signal, run)


class _OpenRecord:
    """The `BatchRecord` of a run that this runtime holds."""

    def __init__(self, site: Site, run: Run) -> None:
        self.calls = recorded_calls(run)
        self.takes_more = not run.history.is_closed
        self.is_kept_open = False
        self._site = site
        self._run = run

    def pending(self) -> dict[str, list[Pending]]:
        history = self._run.history
        items: dict[str, list[Pending]] = {}
        for question in history.needed_questions():
            root = history.calls[question.call.entry["key"].partition(".")[0]]
            items.setdefault(root.entry["callId"], []).append(question.pending())
        return items

    def answer(self, answers: Answers) -> None:
        _take_answers(self._site, self._run, answers)

    def keep_open(self) -> None:
        self.is_kept_open = True


def _take_answers(site: Site, run: Run, answers: Answers | None) -> None:
    for question, answer in _new_answers(site, run, answers):
        run.note({"type": "answer", "id": question.id, "answer": answer_to_json(answer)})


def _check_run_id(run_id: object) -> None:
    if not isinstance(run_id, str):
        raise TypeError(f"run_id must be a string, not {run_id!r}")
    if not run_id.strip():
        raise ValueError("run_id must not be blank")


def _no_such_run(site: Site, run_id: str) -> LookupError:
    owner = f"agent {'/'.join(site.path)!r}" if site.path else "the root scope"
    return LookupError(f"{owner} has no run {run_id!r}; a run belongs to the agent, by name, that began it")


def _new_answers(site: Site, run: Run, answers: Answers | None) -> list[tuple[Question, Answer]]:
    """All are checked before any is taken. One that comes too late to matter is passed over."""
    if answers is not None and not isinstance(answers, Mapping):
        raise TypeError(f"answers must be a dict by pending id, not {type(answers).__name__}")
    history, new = run.history, []
    for pending_id, answer in (answers or {}).items():
        question = history.questions.get(pending_id)
        if question is None:
            raise ValueError(f"run {run.run_id!r} never had the pending id {pending_id!r}")
        check_answer(question.pending(), answer)
        if history.open_questions.get(question.call.entry["key"]) is question:
            if isinstance(answer, Resolve):
                _check_value(site, question, answer)
            new.append((question, answer))
    return new


def _check_value(site: Site, question: Question, answer: Resolve) -> None:
    definition = site.layer.resolve(question.call.entry["name"])
    violations = [] if definition is None else value_violations(definition, answer.value)
    if violations:
        raise ValueError(f"the value that resolves {question.id!r} is not one of its tool's: {'; '.join(violations)}")


async def _snapshotted(calls: Iterable[ToolCall], snapshots: Snapshots) -> list[ToolCall]:
    taken = []
    for call in map(checked_call, calls):
        try:
            arguments = snapshots.take_now(call.arguments)
        except TooMuchWork:
            arguments = await snapshots.take_later(call.arguments)
        taken.append(attrs.evolve(call, arguments=HostFreezer.sealed(arguments)))
    return taken
