"""A scope, as the pipeline sees it."""

from typing import Any

import attrs

from ..backends.interface import Backend
from ..log.journal import Journal
from ..tools.registry import Layer
from .hooks import Hooks, Listener
from .interceptor import Interceptor
from .stamps import Stamps


@attrs.define(eq=False, kw_only=True)
class ScopeState:
    """The tools, listeners and logs of one scope. ``scope`` and ``agent`` are the objects that user code gets."""

    scope: Any = None
    agent: Any = None
    path: tuple[str, ...] = ()  # The names of the agents, from the root down to this one.
    backend: Backend
    stamps: Stamps
    layer: Layer
    hooks: Hooks
    interceptor: Interceptor = attrs.Factory(Interceptor)
    approver: Listener | None = None
    deps: Any = None
    journals: tuple[Journal, ...] = ()  # The scope's own log and those that it inherits, nearest first.
    closed: bool = False
