"""How a call may overlap with others."""

from ..backends.threads import finish_off_loop
from ..tools.definition import ToolDefinition, claims_take_execution, trusting
from ..tools.modes import EXCLUSIVE, PARALLEL, Claims, ToolExecutionMode
from ..values.errors import ToolError, is_a
from ..values.json import NEVER_LARGE, TooMuchWork, is_large
from ..values.results import failure
from .call import Call
from .failures import fail

CLAIMS_FAILED = "CLAIMS_FAILED"


def classify(call: Call, promptly: bool = False) -> ToolExecutionMode:
    """Exclusive, unless the tool clearly says otherwise of these very arguments. Notes the call's shared claims.

    With ``promptly`` it raises `TooMuchWork` for arguments that must first go through `check_off_loop`.
    """
    arguments, binding = call.arguments, call.binding
    definition = binding.look_up()
    is_unchecked = promptly and not arguments.was_checked_off_loop
    if is_unchecked and type(arguments.given) not in NEVER_LARGE and is_large(arguments.given):
        raise TooMuchWork
    if binding.shared_claims is not None or binding.claims_error is not None:
        binding.note_claims(None)
    if definition is None:
        return EXCLUSIVE
    violations = arguments.violations(definition, promptly=promptly)
    if binding.definition is None:  # Once policy has seen the defaults, no others are taken.
        arguments.take_defaults_of(definition)
    safe = definition.read_only if definition.is_concurrency_safe is None else definition.is_concurrency_safe
    if violations:
        return EXCLUSIVE
    if definition.claims is not None:
        return _claimed(call, definition)
    try:
        answer = trusting(definition, safe)(arguments.whole) if callable(safe) else safe
    except BaseException as error:
        fail(call, error, "classifier")
        return EXCLUSIVE
    return PARALLEL if answer is True else EXCLUSIVE


async def check_off_loop(call: Call) -> None:
    definition, is_logged = call.binding.look_up(), call.batch_state.log is not None
    backend = call.scope_state.backend
    await finish_off_loop(backend, lambda: call.arguments.check_off_loop(definition, is_logged=is_logged))


def _claimed(call: Call, definition: ToolDefinition) -> ToolExecutionMode:
    """A call whose claims are unknown does not run, since being alone in its batch would protect nothing."""
    assert definition.claims is not None
    more = (call.execution,) if claims_take_execution(definition) else ()
    try:
        claims = trusting(definition, definition.claims)(call.arguments.whole, *more)
        if not isinstance(claims, Claims):
            raise TypeError(f"a claims function returned {type(claims).__name__}; it must return Claims")
    except BaseException as error:
        failed = fail(call, error, "claims function")
        message = f"tool {definition.name!r} could not work out what these arguments touch, so it was not run"
        own_words = failed if is_a(error, ToolError) else None
        call.binding.note_claims(None, own_words or failure(message, "ClaimError", CLAIMS_FAILED))
        return EXCLUSIVE
    call.binding.note_claims(claims if claims.shared else None)
    return ToolExecutionMode("claimed", claims)
