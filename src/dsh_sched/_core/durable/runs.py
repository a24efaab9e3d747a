"""The durable runs of one runtime: taking hold of one, giving it its answers, and running its batches."""

import contextlib
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, TypeAlias

import attrs

from ..backends.interface import Backend, Tasks, protected_from_ctrl_c
from ..pipeline.call import call_of
from ..pipeline.execution import ToolCall, ToolExecutionToken
from ..pipeline.outcomes import Parking
from ..pipeline.scope_state import ScopeState
from ..pipeline.signal import AbortSignal
from ..scheduler.batch import Batch
from ..scheduler.lifetime import Drivers
from ..scheduler.rules import Rules
from ..scheduler.snapshots import paired, take_snapshots
from ..scheduler.suspending import SuspendingCollector
from ..stores.index import StoredAnswer, store_scope
from ..stores.interface import RunBusyError, RunHold, RunStore, has_method
from ..values.json import KeptText
from ..values.pending import Pending
from .answers import Answer, Answers, Resolve, WrongAnswerError, answer_to_bytes, check_answer, check_value, is_refusal
from .fingerprints import digest_of
from .history import History, Question
from .ledgers import NestedLedger, RunLedger
from .listing import info_in_summary
from .replay import BodyReplay
from .run import Run, answered_otherwise, conflict

StoreTarget: TypeAlias = str | os.PathLike[str] | RunStore


class Runs:
    def __init__(self, backend: Backend, tasks: Tasks, drivers: Drivers) -> None:
        self.store: RunStore | None = None
        self.has_index = False
        self._backend = backend
        self._tasks = tasks
        self._drivers = drivers
        self._held: dict[Run, None] = {}
        self._owns_store = False

    async def open_store(self, target: StoreTarget | None) -> None:
        if target is not None and not isinstance(target, (RunStore, str, os.PathLike)):
            raise TypeError(f"store must be a path, a postgresql:// URL or a RunStore, not {type(target).__name__}")

        def connect(target: str | os.PathLike[str]) -> None:
            from ..stores.opening import open_store  # Most runtimes have no store, and need not load one.

            self.store, self._owns_store = open_store(target), True

        if target is None or isinstance(target, RunStore):
            self.store = target
        else:
            await self._backend.wait_for_store(lambda: connect(target))
        self.has_index = self.store is not None and has_method(self.store, "runs")

    async def close_store(self) -> None:
        """A store that the caller gave stays open."""
        if self.store is not None and self._owns_store:
            await self._backend.wait_for_store(self.store.close, shield=True)

    async def shut_down(self) -> BaseException | None:
        """Let go of every run, once their drivers have drained. Returns the cancellation that came meanwhile."""
        cancellation = None
        for run in list(self._held):
            cancellation = await run.close() or cancellation
        return cancellation

    def usable_store(self) -> RunStore:
        self._drivers.check_usable()
        if self.store is None:
            raise ValueError('durable runs need a store; open the runtime with one, such as store="runs.db"')
        return self.store

    async def has_ended(self, path: tuple[str, ...], run_id: str) -> bool:
        """This is also true of a run that the store does not have."""
        store = self.usable_store()

        def read() -> bool:
            found = [each for each in store.summaries(store_scope("run", path)) if each.name == run_id]
            return all(each.summary and info_in_summary(each, path).state in ("finished", "aborted") for each in found)

        return await self._backend.wait_for_store(read)

    # A run's own batch.

    @protected_from_ctrl_c
    async def run_batch(
        self,
        scope_state: ScopeState,
        rules: Rules,
        calls: Iterable[ToolCall] | None,
        signal: AbortSignal | None,
        run_id: str,
        answers: Answers | None,
    ) -> Batch:
        """Without ``calls``, it runs those of the record. It goes on for as long as answers are stored meanwhile."""
        kept_texts: list[KeptText | None] = []
        given = None if calls is None else await take_snapshots(scope_state.backend, calls, paired, kept_texts)
        batch = None
        while True:
            run = None
            try:
                async with self._holding(
                    scope_state, run_id, create=given is not None and not (answers or batch)
                ) as run:
                    ledger = RunLedger(run)
                    if given is None:
                        ledger.trust_recorded_calls()
                    else:
                        ledger.check_all(given)
                    taken = (
                        await take_snapshots(scope_state.backend, ledger.recorded_calls(), paired)
                        if given is None
                        else given
                    )
                    collector = _begin(scope_state, rules, signal, ledger, answers)
                    states = collector.take_all(taken)
                    ledger.close()
                    await self._drivers.run(collector.driver, states)
            except RunBusyError:
                if batch is None or run is not None:
                    raise
                return batch  # Another has taken the run up first.
            batch, answers = collector.batch, None
            if not run.has_new_answers or scope_state.closed or self._drivers.is_closed:
                return batch

    @contextlib.asynccontextmanager
    @protected_from_ctrl_c
    async def open_batch(
        self, scope_state: ScopeState, rules: Rules, signal: AbortSignal | None, run_id: str, answers: Answers | None
    ) -> AsyncIterator[Batch]:
        async with self._holding(scope_state, run_id, create=not answers) as run:
            ledger = RunLedger(run)
            collector = _begin(scope_state, rules, signal, ledger, answers)
            record = collector.batch.record = _OpenRecord(scope_state, ledger)
            async with self._drivers.open(collector.driver):
                yield collector.batch
                if not record.is_kept_open:
                    ledger.close()

    # The batches of a resumable tool.

    @protected_from_ctrl_c
    async def run_nested(
        self,
        scope_state: ScopeState,
        rules: Rules,
        calls: Iterable[ToolCall],
        signal: AbortSignal | None,
        parent: ToolExecutionToken,
    ) -> Batch:
        replay = _replay_of(parent)
        with replay.working():
            kept_texts: list[KeptText | None] = []
            taken = await take_snapshots(scope_state.backend, calls, paired, kept_texts)
            ledger = NestedLedger(replay, scope_state.path)
            collector = SuspendingCollector(scope_state, rules, parent, signal, ledger, keeps_results=True)
            await self._drivers.run(collector.driver, collector.take_all(taken))
            if collector.batch.suspended:
                await replay.suspend()
        return collector.batch

    @contextlib.asynccontextmanager
    @protected_from_ctrl_c
    async def open_nested(
        self, scope_state: ScopeState, rules: Rules, signal: AbortSignal | None, parent: ToolExecutionToken
    ) -> AsyncIterator[Batch]:
        replay, is_parking = _replay_of(parent), False
        with replay.working():
            ledger = NestedLedger(replay, scope_state.path)
            collector = SuspendingCollector(scope_state, rules, parent, signal, ledger, keeps_results=rules.ordered)
            async with self._drivers.open(collector.driver):
                try:
                    yield collector.batch
                except* Parking:  # If it left the block, the calls that can still go on would be aborted.
                    is_parking = True
            if is_parking or collector.batch.suspended:
                await replay.suspend()

    # Holding.

    @contextlib.asynccontextmanager
    @protected_from_ctrl_c
    async def _holding(self, scope_state: ScopeState, run_id: str, *, create: bool) -> AsyncIterator[Run]:
        """On leaving, a failure of the store comes first, then what a parked call raised, then a cancellation."""
        run = await self._hold(scope_state, run_id, create)
        self._held[run] = None
        try:
            yield run
        finally:
            cancellation = await run.close()
            del self._held[run]
        exception, run.exception = run.error or run.exception or cancellation, None
        if exception is not None:
            raise exception

    async def _hold(self, scope_state: ScopeState, run_id: str, create: bool) -> Run:
        store = self.usable_store()
        check_run_id(run_id)
        if scope_state.closed:  # Else its calls would be refused, and the run with them, for good.
            raise RuntimeError(f"{scope_state.scope!r} is closed")
        holds: list[RunHold] = []

        def read() -> tuple[History, list[StoredAnswer]]:
            hold = store.hold(store_scope("run", scope_state.path), run_id, create=create)
            holds.extend([] if hold is None else [hold])
            if hold is None or not (hold.entries or create):
                raise no_such_run(scope_state.path, run_id)
            history = History.read(run_id, scope_state.path, hold.entries)
            return history, hold.answers() if history.questions and not history.has_ended else []

        try:
            history, stored = await self._backend.wait_for_store(read)
            if self._drivers.is_closed:
                self._drivers.check_usable()
        except BaseException:
            if holds:
                await self._backend.wait_for_store(holds[0].release, shield=True)
            raise
        run = Run(holds[0], history, self._backend, self._tasks, scope_state.stamps.wall_time, self.has_index)
        run.found_answers = stored
        return run


class _OpenRecord:
    """The `BatchRecord` of a run that this runtime holds."""

    def __init__(self, scope_state: ScopeState, ledger: RunLedger) -> None:
        self.calls = ledger.recorded_calls()
        self.takes_more = not ledger.run.history.is_closed
        self.is_kept_open = False
        self._scope_state = scope_state
        self._run = ledger.run

    def pending(self) -> dict[str, list[Pending]]:
        history = self._run.history
        items: dict[str, list[Pending]] = {}
        for item in self._run.pending():
            *_, root = history.questions[item.id].past.lineage()
            items.setdefault(root.entry["callId"], []).append(item)
        return items

    def answer(self, answers: Answers) -> None:
        _take_answers(self._scope_state, self._run, answers, passing_over_late=True)

    def ask_ahead(self) -> None:
        self._run.asks_ahead = True

    def keep_open(self) -> None:
        self.is_kept_open = True


def is_replayed(parent: ToolExecutionToken | None) -> bool:
    """Whether the calls that are made under this token are those of a resumable tool in a durable run."""
    record = call_of(parent).record if isinstance(parent, ToolExecutionToken) else None
    return record is not None and record.replay is not None


def check_run_id(run_id: object) -> None:
    if not isinstance(run_id, str):
        raise TypeError(f"run_id must be a string, not {run_id!r}")
    if not run_id.strip():
        raise ValueError("run_id must not be blank")


def no_such_run(path: tuple[str, ...], run_id: str) -> LookupError:
    owner = f"agent {'/'.join(path)!r}" if path else "the root scope"
    return LookupError(f"{owner} has no run {run_id!r}; a run belongs to the agent, by name, that began it")


def _replay_of(parent: ToolExecutionToken) -> BodyReplay:
    record = call_of(parent).record
    assert record is not None and isinstance(record.replay, BodyReplay)
    return record.replay


def _begin(
    scope_state: ScopeState, rules: Rules, signal: AbortSignal | None, ledger: RunLedger, answers: Answers | None
) -> SuspendingCollector:
    run = ledger.run
    try:
        run.take_stored_answers(run.found_answers)
        _take_answers(scope_state, run, answers, passing_over_late=False)
    except BaseException:
        run.leave_as_it_was()
        raise
    run.begin(ordered=rules.ordered, stop_on_error=rules.stop_on_error)
    run.take_expiries()
    if run.history.is_aborted:
        signal = AbortSignal()
        signal.abort("the run was aborted")
    header = run.history.header
    as_recorded = attrs.evolve(rules, ordered=header["ordered"], stop_on_error=header["stopOnError"])
    return SuspendingCollector(scope_state, as_recorded, None, signal, ledger, keeps_results=rules.ordered)


def _take_answers(scope_state: ScopeState, run: Run, answers: Answers | None, *, passing_over_late: bool) -> None:
    """All are checked before any is taken. The same answer again changes nothing."""
    if answers is not None and not isinstance(answers, Mapping):
        raise TypeError(f"answers must be a dict by pending id, not {type(answers).__name__}")
    new: dict[Question, Answer] = {}
    for pending_id, answer in (answers or {}).items():
        question = run.history.questions.get(pending_id)
        if question is None:
            raise WrongAnswerError(f"run {run.run_id!r} never had the pending id {pending_id!r}", pending_id)
        check_answer(pending_id, question.kind, answer, has_run=question.past.start is not None)
        block = question.past.block
        if is_refusal(answer) and block is not None and block is run.history.open_questions.get(question.past):
            question = block  # Its earlier answer has not been used, so the call can still be rejected.
        if question.takes_an_answer and not run.has_expired(question):
            if isinstance(answer, Resolve):
                _check_value(scope_state, question, answer.value)
            new[question] = answer
        elif not passing_over_late:
            _check_repeat(run, question, answer)
    for question, answer in new.items():
        run.take_own_answer(question, answer)


def _check_value(scope_state: ScopeState, question: Question, value: Any) -> None:
    """The tool may be a sub-agent's, which this scope lacks, so a `Wait` keeps the schema of its value."""
    entry = question.past.entry
    definition = scope_state.layer.resolve(entry["name"])
    if tuple(entry.get("agent", scope_state.path)) != scope_state.path and entry["tool"] != digest_of(definition):
        definition = None
    check_value(question.id, value, definition, question.entry.get("schema"))


def _check_repeat(run: Run, question: Question, answer: Answer) -> None:
    if run.has_expired(question):
        raise conflict(question.id, "has expired")
    if question.answer is None or question.answer_entry is None:
        raise conflict(question.id, "no longer waits for an answer")
    is_same = answer_to_bytes(question.answer) == answer_to_bytes(answer)
    if not is_same and not (is_refusal(answer) and question.past.block and is_refusal(question.past.block.answer)):
        raise answered_otherwise(question.id, question.answer_entry.get("by"))
