"""Which tools a scope sees. `Layer.resolve` is the one answer for presentation, lookup and dispatch."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal, TypeAlias, get_args

import attrs

from ..schema.secrets import Masker
from .definition import ToolDefinition, has_secrets, masker_of

ToolPresentationMode: TypeAlias = Literal["native", "ptc", "both"]
Disposer: TypeAlias = Callable[[], None]

RUN_CODE = "run_code"
SEARCH_TOOL = "search_tool_docs"
RESERVED = (RUN_CODE, SEARCH_TOOL)


def _name_set(names: Iterable[str] | None) -> frozenset[str] | None:
    if isinstance(names, str):
        raise TypeError(f"allow and deny are lists of tool names; write [{names!r}]")
    return None if names is None else frozenset(names)


@attrs.frozen(eq=False)
class ToolRestriction:
    allow: frozenset[str] | None = attrs.field(converter=_name_set)
    deny: frozenset[str] | None = attrs.field(converter=_name_set)

    def admits(self, name: str) -> bool:
        return (self.allow is None or name in self.allow) and not (self.deny and name in self.deny)


@attrs.define(eq=False)
class Registry:
    """What all layers of one runtime share."""

    on_change: Callable[[], None]
    is_abridged: Callable[["Layer"], bool]  # Whether a prompt leaves tools out, which must then be searched for.
    transports: dict[str, ToolDefinition] = attrs.Factory(dict)
    changes: int = 0  # It rises with every change to any layer, so what was looked up before it rose may be stale.
    has_secrets: bool = False  # Whether any tool with secrets has ever been registered.
    maskers: dict[str, dict[str, Masker]] = attrs.Factory(dict)  # Of all such tools, by name and then by declaration.
    lock: threading.RLock = attrs.Factory(threading.RLock)  # Any thread may make a change. Readers take no lock.


def checked_mode(mode: ToolPresentationMode) -> ToolPresentationMode:
    if mode not in get_args(ToolPresentationMode):
        raise ValueError(f'mode must be "native", "ptc" or "both", not {mode!r}')
    return mode


def once(undo: Callable[[], None]) -> Disposer:
    """A disposer that is safe to call again, so that it never undoes a later registration."""
    pending = [undo]

    def dispose() -> None:
        try:
            action = pending.pop()  # In one step, as two threads may both dispose.
        except IndexError:
            return
        action()

    return dispose


class Layer:
    """One scope's own tools, and its filter over what it inherits. A parent keeps no link to its children."""

    def __init__(self, registry: Registry, parent: "Layer | None", mode: ToolPresentationMode | None) -> None:
        self.registry = registry
        self.transports = registry.transports  # A session has a run_code of its own, which no scope below inherits.
        self._parent = parent
        self._mode = mode
        self._tools: dict[str, ToolDefinition] = {}
        self._copied: Mapping[str, ToolDefinition] = {}  # What a fork began with.
        self._replaceable: frozenset[str] = frozenset()  # The names of those that it still has.
        self._restrictions: tuple[ToolRestriction, ...] = ()
        self._changes = 0
        self._looked_up: tuple[int, dict[str, tuple[ToolDefinition | None, bool]]] = (-1, {})
        self._visible: tuple[int, Mapping[str, ToolDefinition]] = (-1, {})

    @property
    def version(self) -> int:
        """Rises with every change to this layer or one above it."""
        return self._changes + self._parent.version if self._parent else self._changes

    @property
    def mode(self) -> ToolPresentationMode:
        layer = self
        while layer._mode is None and layer._parent is not None:
            layer = layer._parent
        return layer._mode or "native"

    @property
    def is_empty(self) -> bool:
        return not (self._tools or self._restrictions or self._mode)

    def resolve(self, name: str) -> ToolDefinition | None:
        layer: Layer | None = self
        if name in RESERVED:
            is_offered = self.mode != "native" and (name == RUN_CODE or self.registry.is_abridged(self))
            return self.transports[name] if is_offered else None
        while layer is not None:
            definition = layer._tools.get(name)
            if definition is not None:
                return definition
            for restriction in layer._restrictions:
                if not restriction.admits(name):
                    return None
            layer = layer._parent
        return None

    def look_up(self, name: str) -> tuple[ToolDefinition | None, bool]:
        """The tool of this name, and whether only programs may call it."""
        changes = self.registry.changes
        if self._looked_up[0] != changes:
            self._looked_up = (changes, {})
        known = self._looked_up[1]
        found = known.get(name) or (self.resolve(name), name not in RESERVED and self.mode == "ptc")
        if found[0] is not None:  # A model can make up names without end.
            known[name] = found
        return found

    def with_secrets(self, name: str) -> list[ToolDefinition]:
        """The tools with secrets that a call by this name may have been meant for, even if hidden or shadowed.

        A name that no tool has may be a misspelling of any.
        """
        if name == RUN_CODE:
            return [self.transports[name]] if self.registry.has_secrets else []
        layers = list(self._lineage())
        named = [tool for layer in layers if (tool := layer._tools.get(name)) is not None]
        if not named and name not in RESERVED:
            named = [tool for layer in layers for tool in list(layer._tools.values())]
        return [tool for tool in named if has_secrets(tool)]

    def visible(self) -> Mapping[str, ToolDefinition]:
        """A snapshot of the registered tools that this layer sees, outermost first."""
        if self._visible[0] != self.version:
            with self.registry.lock:
                resolved = {name: self.resolve(name) for name in self._names()}
                self._visible = (self.version, {name: found for name, found in resolved.items() if found})
        return self._visible[1]

    def register(self, definition: ToolDefinition) -> Disposer:
        if not isinstance(definition, ToolDefinition):
            raise TypeError(f"register takes a ToolDefinition, not {definition!r}; did you leave out @tool?")
        name = definition.name
        if name in RESERVED:
            raise ValueError(f"the tool name {name!r} is reserved")

        def add() -> None:
            if name in self._tools and name not in self._replaceable:
                raise ValueError(f"tool {name!r} is already registered in this scope")
            if has_secrets(definition):
                declaration = repr((definition.parameters, definition.secret))
                self.registry.maskers.setdefault(name, {})[declaration] = masker_of(definition)
                self.registry.has_secrets = True
            self._tools[name] = definition
            self._replaceable -= {name}

        def remove() -> None:
            if name in self._copied:
                self._tools[name] = self._copied[name]
                self._replaceable |= {name}
            else:
                del self._tools[name]

        return self._undoable(add, remove)

    def restrict(self, restriction: ToolRestriction) -> Disposer:
        if restriction.allow is None and not restriction.deny:
            raise ValueError("an empty restriction does nothing; give allow, deny or both")
        inherited = set(self._parent._names() if self._parent else ())
        for name in sorted({*(restriction.allow or ()), *(restriction.deny or ())} - inherited):
            if name in RESERVED:
                raise ValueError(f"{name!r} is reserved and cannot be restricted; use present_as")
            if name in self._tools:
                raise ValueError(f"tool {name!r} is this scope's own; restrictions filter inherited tools")
            raise ValueError(f"cannot restrict unknown tool {name!r}")

        def add() -> None:
            self._restrictions += (restriction,)

        def remove() -> None:
            self._restrictions = tuple(other for other in self._restrictions if other is not restriction)

        return self._undoable(add, remove)

    def present_as(self, mode: ToolPresentationMode) -> Disposer:
        def declare() -> None:
            if self._mode is not None:
                raise ValueError(f"this scope already presents its tools as {self._mode!r}; dispose of that first")
            self._mode = checked_mode(mode)

        return self._undoable(declare, lambda: setattr(self, "_mode", None))

    def copy_to(self, sibling: "Layer") -> None:
        """Give a new layer this one's own tools, restrictions and mode. It can replace those tools."""
        with self.registry.lock:
            sibling._tools, sibling._restrictions, sibling._mode = dict(self._tools), self._restrictions, self._mode
            sibling._copied, sibling._replaceable = dict(self._tools), frozenset(self._tools)
            sibling._changes += 1

    def _lineage(self) -> Iterator["Layer"]:
        if self._parent is not None:
            yield from self._parent._lineage()
        yield self

    def _names(self) -> list[str]:
        return [*(self._parent._names() if self._parent else ()), *self._tools]

    def _undoable(self, do: Callable[[], object], undo: Callable[[], object]) -> Disposer:
        self._change(do)
        return once(lambda: self._change(undo))

    def _change(self, action: Callable[[], object]) -> None:
        with self.registry.lock:
            action()
            self._changes += 1
            self.registry.changes += 1
        self.registry.on_change()
