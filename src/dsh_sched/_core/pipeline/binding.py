"""The tool that a call is bound to, and how that tool lets the call be scheduled."""

import attrs

from ..tools.definition import ContentHook, ToolDefinition
from ..tools.modes import Claims
from ..tools.registry import Layer
from ..values.results import ToolExecutionFailure


@attrs.define(eq=False)
class Binding:
    """A scope's tools may change while a call waits, so `look_up` tells what the call's name means now."""

    _name: str
    _layer: Layer
    definition: ToolDefinition | None = None  # The tool that the call was admitted with.
    project_content: ContentHook | None = None
    finalize_content: ContentHook | None = None
    shared_claims: Claims | None = None
    claims_error: ToolExecutionFailure | None = None  # Why the call's claims are unknown, if they are.
    is_for_programs: bool = False  # Whether the scope offers the tool of the last `look_up` to programs alone.
    _found: ToolDefinition | None = None
    _found_at: int = -1

    def look_up(self) -> ToolDefinition | None:
        changes = self._layer.registry.changes
        if changes != self._found_at:
            self._found, self.is_for_programs = self._layer.look_up(self._name)
            self._found_at = changes
        return self._found

    def bind(self, definition: ToolDefinition) -> None:
        """Take this as the tool to run. Content hooks that the call has already stay."""
        self.definition = definition
        if definition.project_content is not None:
            self.project_content = self.project_content or definition.project_content
        if definition.finalize_content is not None:
            self.finalize_content = self.finalize_content or definition.finalize_content

    def note_claims(self, shared: Claims | None, error: ToolExecutionFailure | None = None) -> None:
        self.shared_claims, self.claims_error = shared, error
