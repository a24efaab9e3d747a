"""What has come of running a call's body."""

import collections
import hashlib
import json
import threading
from collections.abc import Sequence
from typing import Any

import attrs

from ..values.content import UserMessage
from ..values.json import FrozenList, KeptText
from ..values.results import (
    ABORTED,
    ABORTED_AFTER_SUCCESS,
    ABORTED_BEFORE_DISPATCH,
    ToolExecutionFailure,
    ToolExecutionResult,
)
from .outcomes import Parked

_contexts_lock = threading.Lock()


@attrs.define(eq=False)
class Attempts:
    """A wrapper may run the body many times. Contexts add up over the attempts, and the rest is of the last one."""

    count: int = 0  # Of the attempts that this runtime has made.
    was_invoked: bool = False  # In a durable run, this is also true if an earlier holder started the body.
    has_returned: bool = False  # Whether the body gave a value, valid or not.
    was_cut_short: bool = False  # Whether the body had been told to stop when it ended.
    result: ToolExecutionResult | None = None  # It is None unless the body ended by itself.
    has_parked: bool = False  # Whether what the body raised has parked the call.
    is_unwrapped: bool = False  # Whether the call's wrappers were cancelled before they had given a result.
    concludes_turn: bool = False
    contexts: Sequence[UserMessage] = ()
    _nested_calls: collections.Counter[str] | None = None
    _kept_texts: tuple[KeptText | None, ...] = ()  # The JSON of a large value is found for as long as these live.

    def begin(self) -> None:
        if self.count:
            self.has_returned, self.result, self.concludes_turn, self._nested_calls = False, None, False, None
        self.count += 1
        self.was_invoked = True

    def end(self, ending: ToolExecutionResult | Parked | None, has_returned: bool, was_cut_short: bool) -> None:
        self.has_returned, self.was_cut_short = has_returned, was_cut_short
        if isinstance(ending, Parked):
            self.has_parked = True
        else:
            self.result = ending

    def note_result(self, result: ToolExecutionResult | None) -> None:
        self.result = result

    def note_unwrapped(self) -> None:
        self.is_unwrapped = True

    def repeat_from_record(self, result: ToolExecutionResult) -> ToolExecutionResult:
        """Take an earlier holder's last attempt for one of this call's, and give what its body gave."""
        self.begin()
        self.defer_contexts(result.additional_contexts)
        self.concludes_turn, self.has_returned = result.concludes_turn, not result.is_error
        self.result = attrs.evolve(result, additional_contexts=FrozenList())
        return self.result

    def note_earlier_start(self) -> None:
        self.was_invoked = True

    def keep(self, text: KeptText | None) -> None:
        self._kept_texts += (text,)

    def release(self) -> None:
        self.result, self._kept_texts = None, ()

    def aborted_result(self) -> ToolExecutionFailure:
        """The result that tells the model how far an aborted call had come."""
        if not self.was_invoked:
            return ABORTED_BEFORE_DISPATCH
        return ABORTED if self.result is None or self.result.is_error else ABORTED_AFTER_SUCCESS

    def key_for_nested(self, own_key: str, name: str, arguments: Any) -> str:
        """A composite tool that runs again and makes the same call gets the same idempotency key for it."""
        if self._nested_calls is None:
            self._nested_calls = collections.Counter()
        request = json.dumps([name, arguments], sort_keys=True)
        self._nested_calls[request] += 1
        return hashlib.sha256(f"{own_key} {self._nested_calls[request]} {request}".encode()).hexdigest()[:32]

    # A body asks for these two, from any thread.

    def defer_contexts(self, contexts: Sequence[UserMessage]) -> None:
        with _contexts_lock:
            if not isinstance(self.contexts, list):
                self.contexts = []
            self.contexts.extend(contexts)

    def conclude_turn(self) -> None:
        self.concludes_turn = True
