"""A call's arguments, and all that follows from them: defaults, violations, and what may be shown."""

from typing import Any

from ..schema.validate import Violation
from ..tools.definition import ToolDefinition, argument_violations, arguments_for_body, defaults_for
from ..tools.registry import Layer
from ..values.json import FrozenDict, KeptText
from ..values.large import keep_text
from ..values.striking import MASK, secrets_in
from .execution import UnparsedArguments


class CallArguments:
    """``given`` is the frozen snapshot of what the caller sent, or ``None`` if that was ``malformed``.

    Policy sees ``whole``, which adds the ``defaults`` of the top-level parameters that the caller left out.
    """

    __slots__ = (
        *("given", "whole", "defaults", "malformed", "was_checked_off_loop", "_name", "_layer", "_above"),
        *("_secretive_tools", "_masked", "_shown_before", "_checked", "_secrets_below", "_kept_text"),
    )

    def __init__(self, snapshot: Any, name: str, layer: Layer, above: "CallArguments | None") -> None:
        self.malformed: UnparsedArguments | None = snapshot if type(snapshot) is UnparsedArguments else None
        self.given: Any = snapshot if self.malformed is None else None
        self.whole: Any = self.given
        self.defaults: Any = None
        self.was_checked_off_loop = False
        self._name = name
        self._layer = layer
        self._above = above
        # These are kept from the submission, since they may be gone when the call is logged.
        self._secretive_tools = layer.with_secrets(name) if layer.registry.has_secrets else ()
        self._masked: tuple[list[ToolDefinition], Any] | None = None
        self._shown_before: Any = None
        self._checked: tuple[ToolDefinition, list[Violation]] | None = None
        self._secrets_below: set[str] | None = None
        self._kept_text: KeptText | None = None  # The JSON of large arguments is found for as long as this lives.

    # Defaults.

    def take_defaults_of(self, definition: ToolDefinition) -> None:
        """Fix the defaults that policy sees and the body gets. Those that the call has already stay."""
        if defaults := defaults_for(definition, self.whole):
            self.keep_defaults(defaults)

    def keep_defaults(self, defaults: Any) -> None:
        self.defaults = FrozenDict({**(self.defaults or {}), **defaults})
        self.whole = type(self.given)({**self.given, **self.defaults})

    def for_body(self, definition: ToolDefinition) -> Any:
        return self.given if self.defaults is None else arguments_for_body(definition, self.given, self.defaults)

    # Checking.

    def violations(self, definition: ToolDefinition, *, promptly: bool = False) -> list[Violation]:
        """With ``promptly`` it may raise `TooMuchWork`, and then the check is for `check_off_loop`."""
        if self._checked is None or self._checked[0] is not definition:
            self._checked = (definition, argument_violations(definition, self.given, promptly=promptly))
        return self._checked[1]

    def check_off_loop(self, definition: ToolDefinition | None, *, is_logged: bool) -> None:
        """Work out, in a thread, all that admission and the log will ask of large arguments."""
        try:
            if definition is not None:
                self.violations(definition)
            masked = self.masked()
            self._kept_text = keep_text(masked) if is_logged else None
        finally:
            self.was_checked_off_loop = True

    def release(self) -> None:
        self._kept_text = None

    # Secrets.

    def secretive_tools(self) -> list[ToolDefinition]:
        """The tools with secrets that the model may have meant, whether or not it can call them."""
        if not self._layer.registry.has_secrets:
            return []
        return list(dict.fromkeys([*self._secretive_tools, *self._layer.with_secrets(self._name)]))

    def masked(self) -> Any:
        """What the caller gave, with a mask for each secret."""
        tools = self.secretive_tools()
        if not tools:
            return self._as_shown_before(self.given)
        if self._masked is None or self._masked[0] != tools:
            self._masked = (tools, self._as_shown_before(_masked_by(tools, self.given)))
        return self._masked[1]

    def masked_defaults(self) -> Any:
        return self.defaults and self._as_shown_before(_masked_by(self.secretive_tools(), self.defaults))

    def keep_shown(self, shown: Any) -> None:
        """What an earlier holder of the call's run masked stays masked."""
        self._shown_before, self._masked = shown, None

    def _as_shown_before(self, masked: Any) -> Any:
        before = self._shown_before
        if not (isinstance(before, dict) and isinstance(masked, dict)):
            return masked if before is None else MASK
        hidden = {name: before[name] for name in before.keys() & masked.keys() if before[name] != self.whole[name]}
        return FrozenDict({**masked, **hidden}) if hidden else masked

    def shown(self) -> Any:
        """What policy sees, with a mask for each secret."""
        masked, defaults = self.masked(), self.masked_defaults()
        return FrozenDict({**masked, **defaults}) if isinstance(masked, dict) and isinstance(defaults, dict) else masked

    def secrets(self) -> set[str]:
        """The spellings of the secrets that this call may quote: its own, and those of the calls above and below."""
        if not (self._layer.registry.has_secrets or self._secrets_below):
            return set()
        return {*self.secrets_here_and_above(), *(self._secrets_below or ())}

    def secrets_here_and_above(self) -> set[str]:
        return self._own_secrets().union(() if self._above is None else self._above.secrets_here_and_above())

    def hand_secrets_up(self) -> None:
        if self._above is not None:
            self._above.learn_secrets(self._own_secrets().union(self._secrets_below or ()))

    def learn_secrets(self, secrets: set[str]) -> None:
        if self._secrets_below is None:
            self._secrets_below = set()
        self._secrets_below |= secrets

    def _own_secrets(self) -> set[str]:
        return set(secrets_in(self.whole, self.shown()))


def _masked_by(tools: list[ToolDefinition], arguments: Any) -> Any:
    for definition in tools:
        arguments = definition.mask(arguments)
    return arguments
