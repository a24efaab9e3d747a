"""How a call may overlap with others."""

from ..tools.definition import ToolDefinition, claims_take_execution, trusting
from ..tools.modes import EXCLUSIVE, PARALLEL, Claims, ToolExecutionMode
from ..values.errors import ToolError, is_a
from ..values.results import failure
from .call import Call
from .failures import fail


def classify(call: Call, definition: ToolDefinition | None) -> ToolExecutionMode:
    """Exclusive, unless the tool clearly says otherwise of these very arguments. Notes the call's shared claims."""
    if call.shared_claims is not None or call.claims_error is not None:
        call.shared_claims = call.claims_error = None
    if definition is None:
        return EXCLUSIVE
    safe = definition.read_only if definition.is_concurrency_safe is None else definition.is_concurrency_safe
    if (definition.claims is None and safe is False) or call.violations(definition):
        return EXCLUSIVE
    if definition.claims is not None:
        return _claimed(call, definition)
    try:
        answer = trusting(definition, safe)(call.with_defaults(call.arguments)) if callable(safe) else safe
    except BaseException as error:
        fail(call, error, "classifier", can_park=False)
        return EXCLUSIVE
    return PARALLEL if answer is True else EXCLUSIVE


def _claimed(call: Call, definition: ToolDefinition) -> ToolExecutionMode:
    """A call whose claims are unknown does not run, since being alone in its batch would protect nothing."""
    assert definition.claims is not None
    more = (call.execution,) if claims_take_execution(definition) else ()
    try:
        claims = trusting(definition, definition.claims)(call.with_defaults(call.arguments), *more)
        if not isinstance(claims, Claims):
            raise TypeError(f"a claims function returned {type(claims).__name__}; it must return Claims")
    except BaseException as error:
        failed = fail(call, error, "claims function", can_park=False)
        message = f"tool {definition.name!r} could not work out what these arguments touch, so it was not run"
        own_words = failed if is_a(error, ToolError) else None
        call.claims_error = own_words or failure(message, "ClaimError", "CLAIMS_FAILED")
        return EXCLUSIVE
    if claims.shared:
        call.shared_claims = claims
    return ToolExecutionMode("claimed", claims)
