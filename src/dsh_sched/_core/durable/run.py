"""One durable run, for as long as this runtime holds it.

Anyone may store an answer for the run meanwhile, and the store keeps the first for each item. So an answer that the
holder is given, or an expiry that it finds, goes to the store ahead of the write that records it. If another has got
there first, that write fails, and since bodies wait for their writes, nothing has run on the answer that lost.
"""

import os
from collections.abc import Callable

from ..backends.interface import Backend, Tasks
from ..backends.latch import Latch
from ..stores.index import StoredAnswer, StoredState
from ..stores.interface import AnswerConflictError, RunBusyError, RunHold, StoreError
from ..values.json import to_ascii
from ..values.pending import Pending
from . import records
from .answers import StandingAnswer, answer_from_bytes, answer_to_bytes, answer_to_json
from .history import VERSION, CallPast, History, Question
from .listing import Listing
from .results import Entry
from .writer import RecordWriter, Write


class Run:
    """Each new entry goes both to the store and into ``history``, so a live run and a resumed one agree."""

    def __init__(
        self, hold: RunHold, history: History, backend: Backend, tasks: Tasks, now: Callable[[], float], has_index: bool
    ) -> None:
        self.run_id = history.run_id
        self.history = history
        self.now = now
        self.is_resumed = bool(history.header)
        self.is_interrupted = False
        self.is_closing = False
        self.asks_ahead = False
        self.error: BaseException | None = None  # The error that the store raised, if it has failed.
        self.exception: BaseException | None = None  # The first that a parked call has left for the batch to raise.
        self.has_new_answers = False  # Whether any was stored while the run was held, which `close` finds out.
        self.found_answers: list[StoredAnswer] = []  # The store had these when the run was taken.
        self.in_flight: set[CallPast] = set()  # These calls' bodies are running, so their outcomes are in no doubt.
        self.listing = Listing(history, self.in_flight)
        self._hold = hold
        self._backend = backend
        self._has_index = has_index
        self._writer = RecordWriter(backend, tasks, hold, self._next_write, self._fail)
        self._closed = Latch(backend)
        self._has_changed = False
        self._own_answers: dict[str, bytes | None] = {}  # The store has yet to hear of these.

    @property
    def is_full(self) -> bool:
        return self._writer.size > records.MAX_RECORD_BYTES

    def begin(self, *, ordered: bool, stop_on_error: bool) -> None:
        if not self.is_resumed:
            nonce = os.urandom(16).hex()
            header = {"version": VERSION, "nonce": nonce, "ordered": ordered, "stopOnError": bool(stop_on_error)}
            self.note({"type": "run", **header})
        elif self.history.header["version"] < VERSION and not self.history.has_ended:
            self.note({"type": "upgraded", "version": VERSION, "time": self.now()})

    def pending(self) -> list[Pending]:
        history = self.history
        return [history.pending(each) for each in history.needed_questions() if each.past not in self.in_flight]

    # Entries.

    def note(self, entry: Entry) -> None:
        self.history.apply(entry)
        self.store(entry)

    def note_call(self, entry: Entry, arguments: Entry) -> None:
        """Arguments that would take the record past its limit are left out, and their call never starts."""
        whole = {**entry, **arguments}
        data = None if self.is_full else to_ascii(whole)
        if data is None or self._writer.size + len(data) > records.MAX_RECORD_BYTES:
            return self.note({**entry, "tooLarge": True})
        self.history.apply(whole)
        self.store(data)

    def store(self, entry: Entry | bytes) -> None:
        """Store an entry that only a later holder needs to know of."""
        self._has_changed = True
        self._writer.append(entry)

    def land(self, past: CallPast) -> None:
        """The call's body has ended, or will not start."""
        if past in self.in_flight:
            self.in_flight.remove(past)
            self.history.touched[past] = None

    async def flush(self) -> BaseException | None:
        """Wait for the disk. Returns the cancellation that came meanwhile."""
        return await self._writer.flush()

    # Answers.

    def take_stored_answers(self, stored: list[StoredAnswer]) -> None:
        for each in stored:
            question = self.history.questions.get(each.id)
            if question is not None:
                self.listing.note_stored_answer(question)
                self._has_changed = True
                if question.answer is None:
                    self._note_answer(question, answer_from_bytes(each.answer), each.by, each.at)

    def take_own_answer(self, question: Question, answer: StandingAnswer) -> None:
        self._own_answers[question.id] = answer_to_bytes(answer)
        self._note_answer(question, answer, None, self.now())

    def has_expired(self, question: Question) -> bool:
        return question.answer == "expired" or (question.answer is None and self._is_past(question))

    def take_expiries(self) -> None:
        for question in [each for each in self.history.open_questions.values() if self._is_past(each)]:
            self.take_own_answer(question, "expired")

    def withdraw_blocks(self, past: CallPast) -> None:
        """The call is about to have an effect, so it is too late to reject it or a call above it as blocked."""
        for each in past.lineage():
            if each.block is not None and each.block.answer is None:
                self.take_own_answer(each.block, "retry")

    async def look_for_answer(self, question: Question) -> bool:
        """Whether the question has an answer, which may have been stored before the question was asked."""
        found: list[StoredAnswer] = []
        if question.answer is None and self._has_index and not self.is_interrupted:
            try:
                await self._backend.wait_for_store(lambda: found.extend(self._hold.answers()), shield=True)
            except (Exception, self._backend.Cancelled):  # The answer stays in the store for the next holder.
                return False
            self.take_stored_answers([each for each in found if each.id == question.id])
        return question.answer is not None

    def _is_past(self, question: Question) -> bool:
        return "expiresAt" in question.entry and bool(question.entry["expiresAt"] <= self.now())

    def _note_answer(self, question: Question, answer: StandingAnswer, by: str | None, time: float) -> None:
        self.note({"type": "answer", "id": question.id, "answer": answer_to_json(answer), "by": by, "time": time})

    # Stopping.

    def leave_as_it_was(self) -> None:
        """Store nothing of what has been noted. This is for a refusal that comes before the first wait."""
        self._has_changed = False
        self._writer.forget_unwritten()

    def interrupt(self) -> None:
        if not self.history.is_aborted:
            self.is_interrupted = True

    def abort(self) -> None:
        if not (self.is_interrupted or self.history.is_aborted or self.history.has_ended):
            self.note({"type": "aborted"})

    async def close(self) -> BaseException | None:
        """Write the rest and let go of the run. Its caller and a closing runtime may both ask for this."""
        if self.is_closing:
            return await self._closed.wait()
        self.is_closing = True
        is_waiting = self._has_index and self.history.open_questions and not self.is_interrupted
        try:
            return await self._writer.close(self._has_changed, self._look_for_new_answers if is_waiting else None)
        finally:
            self._closed.set()

    def _look_for_new_answers(self) -> None:
        questions = self.history.questions
        self.has_new_answers = any(
            each.id in questions and questions[each.id].answer is None for each in self._hold.answers()
        )

    def _fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.interrupt()

    def _state(self) -> StoredState:
        if self.history.has_ended:
            return "aborted" if self.history.is_aborted else "finished"
        if isinstance(self.exception, (RunBusyError, StoreError)):  # No answer would mend that, and time may.
            return "interrupted"
        return "suspended" if self.history.open_questions or self.exception is not None else "interrupted"

    def _next_write(self) -> Write:
        """All is as it should read if this were the last write, since it may be."""
        state, hold, own = self._state(), self._hold, self._own_answers
        self._own_answers = {}
        summary = self.listing.summary(state, with_items=not self._has_index, is_last=self.is_closing)
        change = self.listing.change(state) if self._has_index else None

        def write(entries: list[bytes]) -> None:
            for standing in hold.answers(own) if own else ():
                if own.get(standing.id, standing.answer) != standing.answer:
                    raise answered_otherwise(standing.id, standing.by)
            if change is None:
                hold.append(records.joined(entries), summary)
            else:
                hold.commit(records.joined(entries), summary, change)

        return write


def answered_otherwise(pending_id: str, by: str | None) -> AnswerConflictError:
    return conflict(pending_id, "has another answer already" + ("" if by is None else f", by {by!r}"))


def conflict(pending_id: str, cause: str) -> AnswerConflictError:
    error = AnswerConflictError(f"the pending item {pending_id!r} {cause}")
    error.pending_id = pending_id
    return error
