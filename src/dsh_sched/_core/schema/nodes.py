"""A schema as a graph of nodes that judge values, in time that is linear in the value.

Unions and references can bring one part of a value to one node many times, and more often at each level of
nesting. So a `Run` counts the steps of each verdict, and remembers those that took many. A remembered verdict
then counts as one step, which keeps the table small: at most one entry for every `_WORTH_REMEMBERING` steps.

A node builds its checks when it first meets a value of some type, from the keywords that apply to that type.
Two threads may do so at once; they build the same thing.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from ..values.json import TooMuchWork
from .dialects import LATEST, draft_at
from .faults import VALUE, Cause, Faults, fault, quote
from .references import root_resolver, specification_of

Check: TypeAlias = Callable[[Any, "Run"], Faults]

_WORTH_REMEMBERING = 32
_NODES_TO_UNWIND = 40
_MAX_STACKS = 8
_PROMPT_STEPS = 20_000
_PROMPT_PATTERN_SECONDS = 0.005
# All the patterns of a run share one allowance, which grows with the text that they are given.
_PATTERN_SECONDS = 1.0
_SECONDS_PER_SEARCH = 2e-5
_SECONDS_PER_CHAR = 5e-7

_ANNOTATIONS = {"title", "description", "default", "examples", "format", "writeOnly", "$comment", "$defs"}
_NOTHING_FITS = fault(f"False schema does not allow {VALUE}", Cause.TYPE)


class Uncheckable(ValueError):
    """No verdict can be reached, and so the value is refused."""


class Run:
    """One judging of one value, which must outlive it. A check stops once it has found ``limit`` faults.

    If it is to end ``promptly``, it raises `TooMuchWork` after a few milliseconds.
    """

    __slots__ = ("_pattern_seconds", "_promptly", "_settled_steps", "_stacks", "_unwound", "known", "limit", "steps")

    def __init__(self, limit: int = 1, promptly: bool = False) -> None:
        self.limit = limit
        self.steps = 0
        self.known: dict[int, Any] = {}
        self._promptly = promptly
        self._settled_steps = self._stacks = self._unwound = 0
        self._pattern_seconds = _PROMPT_PATTERN_SECONDS if promptly else _PATTERN_SECONDS

    def settle(self, key: int, outcome: object, start: int) -> None:
        """Remember an outcome if it has taken many steps since ``start``."""
        if self.steps - start > _WORTH_REMEMBERING:
            self.known[key] = outcome
            self._settled_steps += self.steps - start
            self.steps = start + 1
            if self._promptly and self._settled_steps > _PROMPT_STEPS:
                raise TooMuchWork

    def has_unwound_enough(self) -> bool:
        """Count one more node that a `RecursionError` has left."""
        self._unwound += 1
        return self._unwound > _NODES_TO_UNWIND

    def on_a_new_stack(self, check: Check, value: Any) -> Faults:
        """A deep value under an involved schema needs more frames than Python allows to one thread."""
        from concurrent.futures import ThreadPoolExecutor

        if self._stacks == _MAX_STACKS:
            raise Uncheckable("its references go too deep")
        self._unwound = 0
        self._stacks += 1
        with ThreadPoolExecutor(1) as executor:
            faults = executor.submit(check, value, self).result()
        self._stacks -= 1
        return faults

    def search(self, pattern: Any, source: str, text: str) -> bool:
        self.steps += 1 + len(text) // 64
        if not self._promptly:
            self._pattern_seconds += _SECONDS_PER_SEARCH + _SECONDS_PER_CHAR * len(text)
        start = time.thread_time()
        try:
            if self._pattern_seconds <= 0:
                raise TimeoutError
            try:
                # It keeps the GIL at first, as taking it back costs far more than most searches.
                return pattern.search(text, concurrent=False, timeout=_PROMPT_PATTERN_SECONDS) is not None
            except TimeoutError:
                if self._promptly:
                    raise
                return pattern.search(text, concurrent=True, timeout=self._pattern_seconds) is not None
        except TimeoutError:
            if self._promptly:
                raise TooMuchWork from None
            raise Uncheckable(f"the pattern {quote(source)} takes too long") from None
        finally:
            self._pattern_seconds -= time.thread_time() - start


class Graph:
    """The nodes of one schema document. ``build`` gives a node's checks for the values of one type."""

    def __init__(self, document: Mapping[str, Any], build: Callable[["Node", type], list[Check]]) -> None:
        self.build = build
        self._nodes: dict[object, Node] = {}
        draft = draft_at(document.get("$schema"), LATEST)
        self.root = self.node(document, draft, _Resolver(document, draft))

    def node(self, schema: Any, draft: int, resolver: Any) -> "Node":
        # What a dynamic reference leads to depends on the order in which resources were first entered.
        entered = [uri for uri, _ in resolver.dynamic_scope()]
        key = (id(schema), draft, *dict.fromkeys(reversed(entered)))
        return self._nodes.setdefault(key, Node(self, schema, draft, resolver))


class _Resolver:
    """This stands for the resolver at a document's root, so that a schema without references needs no import."""

    def __init__(self, document: Mapping[str, Any], draft: int) -> None:
        self._document = document
        self._draft = draft

    def dynamic_scope(self) -> tuple[()]:
        return ()

    def __getattr__(self, name: str) -> Any:
        return getattr(root_resolver(self._document, self._draft), name)


class Node:
    __slots__ = ("_checks", "_graph", "_key", "_resolver", "draft", "schema")

    def __init__(self, graph: Graph, schema: Any, draft: int, resolver: Any) -> None:
        self.schema = schema
        self.draft = draft_at(schema.get("$schema"), draft) if isinstance(schema, dict) else draft
        self._graph = graph
        self._resolver = resolver
        self._checks: dict[type, list[Check]] = {}
        self._key = id(self) << 64

    def check(self, value: Any, run: Run) -> Faults:
        checks = self._checks.get(type(value))
        if checks is None:
            checks = self._checks_for(type(value))
        if not checks:
            return ()
        key = self._key + id(value)
        if key in run.known:
            return run.known[key]  # type: ignore[no-any-return]
        faults: Faults = ()
        start = run.steps
        run.steps = start + 1
        try:
            for check in checks:
                faults += check(value, run)
                if faults and len(faults) >= run.limit:
                    break
        except RecursionError:
            if not run.has_unwound_enough():
                raise
            faults = run.on_a_new_stack(self.check, value)
        if len(faults) > 1:  # Two keywords that lead to one node would double the faults at every level.
            faults = tuple({(each.path, each.message, each.key): each for each in faults}.values())[: run.limit]
        if run.steps - start > _WORTH_REMEMBERING:
            run.settle(key, faults, start)
        return faults

    def passes_all(self, kind: type) -> bool:
        """Whether every value of this type fits."""
        return not self._checks_for(kind)

    def child(self, schema: Any) -> "Node":
        """The node of a schema that stands within this one's."""
        resolver = self._resolver
        if isinstance(schema, dict) and ("$id" in schema or "id" in schema):
            resolver = resolver.in_subresource(specification_of(self.draft).create_resource(schema))
        node = self._graph.node(schema, self.draft, resolver)
        only_refers = isinstance(schema, dict) and schema.keys() - _ANNOTATIONS == {"$ref"}
        return node.target("$ref") if only_refers else node

    def target(self, keyword: str) -> "Node":
        """The node that one of this schema's references leads to."""
        if keyword == "$recursiveRef":
            from referencing.jsonschema import lookup_recursive_ref

            found = lookup_recursive_ref(self._resolver)
        else:
            found = self._resolver.lookup(self.schema[keyword])
        return self._graph.node(found.contents, self.draft, found.resolver)

    def _checks_for(self, kind: type) -> list[Check]:
        if kind not in self._checks:
            if isinstance(self.schema, bool):
                self._checks[kind] = [] if self.schema else [lambda value, run: _NOTHING_FITS]
            else:
                self._checks[kind] = self._graph.build(self, kind)
        return self._checks[kind]
