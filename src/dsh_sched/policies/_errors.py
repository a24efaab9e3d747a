"""Which exceptions' messages may be shown. By default only a `ToolError`'s are."""

from collections.abc import Callable

from dsh_sched import Scope

from .._core.runtime.inherited import add_shown_errors


def show_errors(scope: Scope, *types: type[BaseException]) -> Callable[[], None]:
    """Show the messages of these exceptions, in place of a reference, here and below. Returns its disposer."""
    if not types or not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in types):
        raise TypeError(f"show_errors takes one or more exception classes, such as Exception, not {types!r}")
    return add_shown_errors(scope, types)


def mask_errors(scope: Scope) -> Callable[[], None]:
    """Mask again, here and below, all that `show_errors` has shown so far. Returns its disposer."""
    return add_shown_errors(scope, ())
