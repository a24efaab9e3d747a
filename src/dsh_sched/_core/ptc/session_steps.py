"""The steps of a session, which are all that has changed its variables. No I/O.

A step is kept as JSON text, which takes a tenth of the memory of its values, gives the collector nothing to do, and
can go to a store or a child as it is. Its *head* is one of

    {"code": source, "ending": kind, "output": digest, "on": deployment}    a program
    {"values": {...}}                                                       variables that the host has set
    {"seed": text}                                                          new randomness, at a fork

``"on"`` is left out if it is that of the program before. Ahead of a program's head come its *chunks*, which have the
entries of `recording`, one to a line. Version 0.1.0 stored a program as ``{"code", "entries", "ending"}``, where the
ending was a digest of the result, or the kind of failure.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dsh_sandbox.wire import decoded, encoded

from .deployment import Deployment
from .frames import Done
from .outcome import Outcome
from .recording import Entry, digest_of, is_entry

DONE = "done"
_CHUNK_BYTES = 2**18
_REPLY = re.compile(rb'\["reply",(\d+),')
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_OLD_FAILURES = ("exception", "invalid-output", "output-limit")


class SessionStep(NamedTuple):
    head: bytes
    chunks: Sequence[bytes] = ()
    deployment: Deployment | None = None  # What a program ran on, if that is known.

    @property
    def is_program(self) -> bool:
        return self.head.startswith(b'{"code"')

    @property
    def size(self) -> int:
        return len(self.head) + sum(map(len, self.chunks))

    def entries(self) -> Iterator[Entry]:
        """A reply stays text, in the form of the message that takes it to a child. Raises `ValueError` at damage."""
        for chunk in self.chunks:
            for line in chunk.split(b"\n"):
                reply = _REPLY.match(line)
                entry = ("reply", int(reply[1]), b"[" + line[reply.start(1) :]) if reply else decoded(line)
                if not (reply or is_entry(entry)):
                    raise ValueError("an entry is damaged")
                yield entry


class Draft:
    """The step of a program that is under way. It keeps no entries once they would not fit in ``room`` bytes."""

    def __init__(self, source: str, room: int, *, is_fresh: bool = False) -> None:
        self.is_fresh = is_fresh  # Whether the session was erased for this program.
        self._source = source
        self._room = room - len(source)
        self._chunks: list[bytes] = []
        self._lines: list[bytes] = []
        self._bytes_in_lines = 0

    @property
    def is_too_large(self) -> bool:
        return self._room < 0

    def append(self, entry: Entry) -> None:
        if self.is_too_large:
            return self._chunks.clear()
        line = encoded(entry)
        self._room -= len(line) + 1
        self._lines.append(line)
        self._bytes_in_lines += len(line)
        if self._bytes_in_lines >= _CHUNK_BYTES:
            self._end_chunk()

    def extend(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self.append(entry)

    def step(self, outcome: Outcome, deployment: Deployment | None, *, is_new_deployment: bool) -> SessionStep:
        head = {"ending": kind_of(outcome), "output": output_of(outcome)}
        return self.step_with({**head, "on": deployment} if is_new_deployment else head, deployment)

    def step_with(self, head: dict[str, Any], deployment: Deployment | None) -> SessionStep:
        self._end_chunk()
        return SessionStep(encoded({"code": self._source, **head}), self._chunks, deployment)

    def _end_chunk(self) -> None:
        if self._lines:
            self._chunks.append(b"\n".join(self._lines))
            self._lines, self._bytes_in_lines = [], 0


def kind_of(outcome: Outcome) -> str:
    return DONE if isinstance(outcome.ending, Done) else outcome.ending.kind


def output_of(outcome: Outcome) -> str:
    """A digest of what a program printed, showed, returned and raised, but for the addresses in a ``repr``."""
    ending = outcome.ending
    result, text = (ending.result, ending.shown) if isinstance(ending, Done) else (None, ending.detail)
    texts = _ADDRESS.sub("", "\n".join([*outcome.logs, text]))
    return digest_of((texts, result, [picture.data for picture in outcome.pictures]))


def has_same_output(head: dict[str, Any], outcome: Outcome) -> bool:
    if "output" in head:
        return bool(head["output"] == output_of(outcome))
    if isinstance(outcome.ending, Done):  # Version 0.1.0 kept no more than this.
        return head.get("result") == digest_of(outcome.ending.result)
    return bool(head["ending"] == outcome.ending.kind)


def read_steps(entries: Sequence[bytes]) -> tuple[list[SessionStep], str | None]:
    """The steps in a store's entries, and the run that is suspended in the session. Raises `ValueError` at damage."""
    steps: list[SessionStep] = []
    chunks: list[bytes] = []
    deployment: Any = None
    suspended_run = None
    for entry in entries:
        suspended_run = None
        if entry.startswith(b"["):
            chunks.append(entry)
            continue
        match {"values": {}} if entry.startswith(b'{"values":{') else decoded(entry):  # Values may be large.
            case {"code": str(source), "entries": list(old), "ending": str(ending)} if all(map(is_entry, old)):
                steps.append(_from_first_version(source, old, ending))
            case {"code": str(), "ending": str(), **rest} if isinstance(rest.get("on", {}), dict):
                deployment = rest.get("on", deployment)
                steps.append(SessionStep(entry, chunks, deployment))
                chunks = []
            case {"values": dict()} | {"seed": str()}:
                steps.append(SessionStep(entry))
            case {"suspended": None | str() as run_id}:
                suspended_run = run_id
            case _:
                raise ValueError("an entry is of no known form")
        if chunks:
            raise ValueError("a program's entries have no head")
    if chunks:
        raise ValueError("a program's entries have no head")
    return steps, suspended_run


def first_version_base(steps: Sequence[SessionStep]) -> str | None:
    """How version 0.1.0 named this state of a session, in a program that it suspended.

    That name covers only the last step, so it is not given for a record that could not be from that version.
    """
    if not steps:
        return f"0 {digest_of(None)}"
    if any(step.deployment is not None for step in steps):
        return None
    head = decoded(steps[-1].head)
    if "code" in head:
        head = {"code": head["code"], "entries": None, "ending": head.get("result", head["ending"])}
    return f"{len(steps)} {digest_of({**head, 'entries': None})}"


def _from_first_version(source: str, entries: list[Entry], ending: str) -> SessionStep:
    draft = Draft(source, 2**63)
    draft.extend(entries)
    return draft.step_with({"ending": ending} if ending in _OLD_FAILURES else {"ending": DONE, "result": ending}, None)
