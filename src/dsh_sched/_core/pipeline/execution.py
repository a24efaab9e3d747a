"""A call as its caller writes it, and as listeners and bodies see it."""

import inspect
import json
import math
import numbers
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self

import attrs

from ..tools.definition import InjectedContext, ToolSchema
from ..values.content import ContentBlock, UserMessage, freeze_contexts
from ..values.errors import message_of
from ..values.json import CheckedDict, NotJsonError, TooMuchWork, thaw
from ..values.large import HostFreezer
from ..values.pending import checked_json
from .signal import AbortSignal

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Deps = TypeVar("Deps", default=Any, covariant=True)
else:
    from typing import TypeVar

    Deps = TypeVar("Deps", covariant=True)


@attrs.frozen
class UnparsedArguments:
    """Stands in for a model's arguments that are not JSON."""

    text: str
    problem: str


def snapshot_of(arguments: object, freezer: HostFreezer | None = None) -> Any:
    """Frozen arguments, or `UnparsedArguments` if they are not JSON. Raises `TooMuchWork` past a freezer's limit."""
    if isinstance(arguments, (UnparsedArguments, CheckedDict)):
        return arguments
    try:
        return (freezer or HostFreezer()).freeze(arguments)
    except TooMuchWork:
        raise
    except NotJsonError as error:
        return UnparsedArguments("", error.describe("arguments"))
    except Exception as error:
        return UnparsedArguments("", message_of(error))


def _id_or_blank(call_id: str | None) -> str:
    return "" if call_id is None else call_id


@attrs.frozen
class ToolCall:
    """A request to run one tool. A blank ``call_id`` is replaced by a fresh one."""

    call_id: str = attrs.field(converter=_id_or_blank, validator=attrs.validators.instance_of(str))
    name: str = attrs.field(validator=attrs.validators.instance_of(str))
    arguments: Any = attrs.Factory(dict)

    @classmethod
    def from_json(cls, call_id: str | None, name: str, text: str | None) -> Self:
        """From a model's raw text. Blank or ``null`` means ``{}``.

        Text that does not parse is never repaired and never runs: the call's result is ``INVALID_ARGS``.
        """
        if text is None or not text.strip():
            return cls(call_id, name, {})
        try:
            arguments = json.loads(text)
        except (ValueError, RecursionError) as error:
            arguments = UnparsedArguments(text, message_of(error))
        return cls(call_id, name, {} if arguments is None else arguments)

    @classmethod
    def malformed(cls, call_id: str | None, name: str, problem: str) -> Self:
        """A call that never runs and is answered ``INVALID_ARGS``, as when its arguments were cut off."""
        return cls(call_id, name, UnparsedArguments("", problem))

    def snapshot(self) -> Self:
        """This call with its arguments frozen now, so that submitting it copies nothing. Works in any thread."""
        return attrs.evolve(self, arguments=HostFreezer.sealed(snapshot_of(self.arguments)))


class Steps(Protocol):
    """The record of a resumable tool's steps."""

    async def step(self, name: str, compute: Callable[[], Awaitable[Any]]) -> Any:
        """The frozen value of this step, from the record or else from ``compute``."""


class _ShownArguments(Protocol):
    def shown(self) -> Any: ...


class _Requests(Protocol):
    def defer_contexts(self, contexts: Sequence[UserMessage]) -> None: ...
    def conclude_turn(self) -> None: ...


class LiveCall(Protocol):
    """What an execution may ask of the call that it shows."""

    @property
    def uid(self) -> str: ...
    @property
    def deps(self) -> Any: ...
    @property
    def idempotency_key(self) -> str: ...
    @property
    def arguments(self) -> _ShownArguments: ...
    @property
    def attempts(self) -> _Requests: ...
    async def off_loop(self, function: Callable[[], Any], *, shield: bool) -> Any: ...
    def steps(self) -> Steps | None: ...
    def report_progress(self, message: str | None, done: float | None, total: float | None) -> None: ...


class ToolExecutionToken:
    """The identity of one execution. Compare it, or pass it as a nested call's ``parent``."""

    __slots__ = ("_call",)

    def __init__(self, call: LiveCall) -> None:
        self._call = call


def owner_of(token: ToolExecutionToken) -> LiveCall:
    return token._call


@attrs.frozen(eq=False)
class ToolExecution:
    """One call inside the pipeline. ``arguments`` is frozen, and ``None`` if what was sent is not JSON."""

    call_id: str
    root_call_id: str
    name: str
    arguments: Any
    token: ToolExecutionToken = attrs.field(repr=False)
    parent: ToolExecutionToken | None = attrs.field(repr=False)
    signal: AbortSignal = attrs.field(repr=False)
    scope: Any = attrs.field(repr=False)  # Scopes are built on this module; `runtime.scopes` gives both their types.
    agent: Any
    schema: ToolSchema | None = attrs.field(repr=False)

    @property
    def uid(self) -> str:
        """This call's id in the log and in activity."""
        return owner_of(self.token).uid

    @property
    def deps(self) -> Any:
        """What the host gave to the nearest agent as ``deps``, or ``None``."""
        return owner_of(self.token).deps

    @property
    def masked_arguments(self) -> Any:
        """The arguments as they may be shown, with a mask for each secret, even if the tool is hidden or gone."""
        return owner_of(self.token).arguments.shown()


@attrs.frozen(eq=False)
class ToolRunContext(ToolExecution, InjectedContext, Generic[Deps]):
    """What a body gets. Its ``signal`` reflects every cancellation round the body, timeouts too."""

    _call: LiveCall = attrs.field(repr=False, alias="deferred")

    @property
    def deps(self) -> Deps:
        """What the host gave to the nearest agent as ``deps``, or ``None``."""
        deps: Deps = self._call.deps
        return deps

    @property
    def idempotency_key(self) -> str:
        """Unique to this call, and the same in every attempt and resumption."""
        return self._call.idempotency_key

    async def _off_loop(self, function: Callable[[], Any], *, shield: bool) -> Any:
        return await self._call.off_loop(function, shield=shield)

    def defer_context(self, context: UserMessage) -> None:
        """Attach a message to this call's result, for the loop to add after the batch's results."""
        self._call.attempts.defer_contexts(freeze_contexts([context]))

    def conclude_turn(self) -> None:
        """Ask the loop to stop after this batch, if this call succeeds."""
        self._call.attempts.conclude_turn()

    async def step(self, name: str, function: Callable[[], Any]) -> Any:
        """In a ``resumable`` tool, record the JSON value of ``function()``, and give it back on resuming.

        What the function returns is awaited if it can be. One task may use a name many times, as in a loop.
        """
        if not isinstance(name, str) or not callable(function):
            raise TypeError("ctx.step takes a name and a function, as in ctx.step('reply', lambda: ask(model))")

        async def compute() -> Any:
            value = function()
            return checked_json(await value if inspect.isawaitable(value) else value, f"the value of step {name!r}")

        steps = self._call.steps()
        return thaw(await (compute() if steps is None else steps.step(name, compute)))

    def progress(self, message: str | None = None, *, done: float | None = None, total: float | None = None) -> None:
        """Tell activity listeners how far the body has come. Works from any thread."""
        if message is not None and not isinstance(message, str):
            raise TypeError(f"a progress message must be a string, not {type(message).__name__}")
        self._call.report_progress(message, _amount("done", done), _amount("total", total))


class BareContext(InjectedContext):
    """For the body of a ``@tool`` whose function takes no context, to which a whole one would add a tenth."""

    __slots__ = ("_call",)

    def __init__(self, call: LiveCall) -> None:
        self._call = call

    async def _off_loop(self, function: Callable[[], Any], *, shield: bool) -> Any:
        return await self._call.off_loop(function, shield=shield)


def _amount(name: str, number: float | None) -> float | None:
    if number is None or type(number) is int:
        return number
    if not isinstance(number, numbers.Real) or not math.isfinite(number):
        raise TypeError(f"{name} must be a finite number, not {number!r}")
    return float(number)


@attrs.frozen(eq=False)
class PtcDispatchLog:
    """A settled sub-call whose content is about to be logged. ``exec`` is the outer call."""

    exec: ToolExecution
    agent: Any
    sub_call_id: str
    name: str
    is_error: bool
    content: Sequence[ContentBlock]
