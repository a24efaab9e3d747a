"""What two of the shipped policies put on a scope, and no listener could do."""

import json
from collections.abc import Callable, Iterable

from ..pipeline.budget import AnyRate, Budget, Rate
from ..pipeline.hooks import LIMIT, REDACT, SHOW
from ..pipeline.redaction import Redactor
from ..scheduler.coordination import SharedRate
from ..tools.registry import Disposer
from .scopes import Scope, coordinator_of, open_state_of


def add_limit(
    scope: Scope, tools: Iterable[str], covers: Callable[[str], bool], concurrent: int | None, per_second: float | None
) -> Disposer:
    """A limit is no wrapper, as its places and shared claims must be taken together or they could deadlock."""
    scope_state, coordinator = open_state_of(scope), coordinator_of(scope)
    name = json.dumps([scope_state.path, sorted(set(tools))])
    store_gate = None if coordinator is None else coordinator.check_locks()
    rate: AnyRate | None = None
    if per_second is not None:
        rate = Rate(scope_state.backend, per_second) if store_gate is None else SharedRate(store_gate, name, per_second)
    return scope_state.hooks.add(LIMIT, Budget(name, covers, concurrent, rate))


def add_shown_errors(scope: Scope, kinds: tuple[type[BaseException], ...]) -> Disposer:
    """Listeners are asked from the outermost scope inwards, while here the nearest scope decides."""
    return open_state_of(scope).hooks.add(SHOW, kinds)


def add_redactor(scope: Scope, redactor: Redactor) -> Disposer:
    """A listener can change neither an error's message nor ``meta``, and does not see every result."""
    return open_state_of(scope).hooks.add(REDACT, redactor)
