"""The user's callbacks, each wrapped so that the core can call it on Trio and it runs where it belongs.

What the core would refuse is handed over unwrapped, so that the core refuses it in its own words.
"""

import asyncio
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import attrs

from .. import ApprovalRequest, ToolDefinition, ToolExecution, ToolRunContext
from ._bridge import Bridge
from ._relay import Relay, context_of, copy_of_context

_PLAIN_EVENTS = ("tools/result", "tools/change")


class Callbacks:
    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._originals: weakref.WeakKeyDictionary[ToolDefinition, ToolDefinition] = weakref.WeakKeyDictionary()
        # Scopes that name one sink share its numbering, which the core decides by identity.
        self._sinks: weakref.WeakValueDictionary[int, _Sink] = weakref.WeakValueDictionary()

    def tool(self, definition: ToolDefinition) -> ToolDefinition:
        if not isinstance(definition, ToolDefinition):
            return definition
        output = definition.output
        wrapped = attrs.evolve(
            definition,
            execute=self._body(definition.execute),
            output=attrs.evolve(
                output, render=_in_context(output.render), presentation_meta=_in_context(output.presentation_meta)
            ),
            is_concurrency_safe=_in_context(definition.is_concurrency_safe),
            claims=_in_context(definition.claims),
            project_content=self.plain(definition.project_content),
            finalize_content=self.plain(definition.finalize_content),
        )
        self._originals[wrapped] = definition
        return wrapped

    def original(self, definition: ToolDefinition | None) -> ToolDefinition | None:
        return definition and self._originals.get(definition, definition)

    def plain(self, function: Any) -> Any:
        if not callable(function) or _is_async(function):
            return function

        def on_loop(*args: object) -> object:
            context = context_of(args[0].token) if args and isinstance(args[0], ToolExecution) else copy_of_context()
            return self._bridge.ask_loop(lambda: context.run(function, *args))

        return on_loop

    def listener(self, event: str, listener: Any) -> Any:
        if event in _PLAIN_EVENTS or not callable(listener):
            return self.plain(listener)

        async def on_loop(subject: object, *args: Any) -> object:
            context = context_of(subject.token if isinstance(subject, ToolExecution) else subject)
            return await Relay(self._bridge, listener, subject, *args[:-1], next=args[-1]).run(context)

        return on_loop

    def approver(self, approver: Any) -> Any:
        async def on_loop(request: ApprovalRequest) -> object:
            return await Relay(self._bridge, approver, request).run(context_of(request.execution.token))

        return on_loop if callable(approver) else approver

    def log(self, log: Any) -> Any:
        append = getattr(log, "append", None)
        if not callable(append) or _is_async(append):
            return log
        return self._sinks.setdefault(id(log), _Sink(log, self._bridge))

    def _body(self, execute: Callable[..., Any]) -> Callable[..., Any]:
        def unless_aborted(arguments: object, ctx: ToolRunContext) -> object:
            if ctx.signal.aborted:  # While it was on its way to the loop.
                raise asyncio.CancelledError
            return execute(arguments, ctx)

        async def on_loop(arguments: object, ctx: ToolRunContext) -> object:
            return await Relay(self._bridge, unless_aborted, arguments, ctx).run(context_of(ctx.token))

        def in_thread(arguments: object, ctx: ToolRunContext) -> object:
            context = copy_of_context()
            value = context.run(execute, arguments, ctx)
            return Relay(self._bridge, lambda: value).run(context) if inspect.isawaitable(value) else value

        return on_loop if _is_async(execute) else in_thread


@attrs.frozen(eq=False)
class _Sink:
    sink: Any
    bridge: Bridge

    def append(self, event: object) -> None:
        context = copy_of_context()
        self.bridge.ask_loop(lambda: context.run(self.sink.append, event))


def _in_context(function: Any) -> Any:
    """For a function of data alone, which stays on Trio's thread."""
    return (lambda *args: copy_of_context().run(function, *args)) if callable(function) else function


def _is_async(function: object) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
