"""What two of the shipped policies put on a scope, and no listener could do."""

from collections.abc import Callable

from ..pipeline.budget import Budget, Rate
from ..pipeline.hooks import LIMIT, REDACT, SHOW
from ..pipeline.redaction import Redactor
from ..tools.registry import Disposer
from .scopes import Scope, open_site_of


def add_limit(
    scope: Scope, covers: Callable[[str], bool], concurrent: int | None, per_second: float | None
) -> Disposer:
    """A limit is no wrapper, as its places and shared claims must be taken together or they could deadlock."""
    site = open_site_of(scope)
    rate = None if per_second is None else Rate(site.backend, per_second)
    return site.hooks.add(LIMIT, Budget(covers, concurrent, rate))


def add_shown_errors(scope: Scope, kinds: tuple[type[BaseException], ...]) -> Disposer:
    """Listeners are asked from the outermost scope inwards, while here the nearest scope decides."""
    return open_site_of(scope).hooks.add(SHOW, kinds)


def add_redactor(scope: Scope, redactor: Redactor) -> Disposer:
    """A listener can change neither an error's message nor ``meta``, and does not see every result."""
    return open_site_of(scope).hooks.add(REDACT, redactor)
