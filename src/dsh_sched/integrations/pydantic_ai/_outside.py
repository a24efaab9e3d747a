"""Results that come from outside the run, in ``DeferredToolResults.calls``.

pydantic-ai hands such a result straight to the model, past the tool's schema and past policy, and tells a toolset
nothing of it. So it is taken out of the results, and its call is approved in its place. The call then comes again, and
the result answers its `Wait`. Where no store has kept that, it stands in for the body. The body never runs.

A handler's results pass through the step's `ToolManager`. Those that a new run was given are only in the node that
resumes the turn, which is on the stack when the step's manager has been made.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from pydantic_ai import CallToolsNode, ToolApproved, ToolReturn, UserPromptNode
from pydantic_ai.exceptions import ModelRetry, ToolFailed, UserError
from pydantic_ai.tool_manager import ToolManager
from pydantic_core import to_jsonable_python

from ... import Reject, Resolve

# Takes the step's manager and the results by call id, and gives the ids of those that it has taken.
Taker = Callable[[ToolManager[Any], Mapping[str, Any]], list[str]]

_TOO_EARLY = (
    "the result of a deferred call cannot pass the scope's policy in a run that unloads a capability as it begins. "
    "Give the result to scope.answer, and approve the call"
)


def answer_in(result: object) -> Resolve | Reject | None:
    """``None`` for an approval or a denial."""
    if isinstance(result, ToolReturn):
        return Resolve(to_jsonable_python(result.return_value))
    return Reject(result.message) if isinstance(result, (ModelRetry, ToolFailed)) else None


def offer_resumed_results(last_manager: ToolManager[Any], take: Taker) -> None:
    """Call this while ``last_manager`` makes the manager of the step that resumes a turn."""
    release = last_manager._release_context  # noqa: SLF001

    def on_made() -> None:
        vars(last_manager).pop("_release_context", None)
        release()
        frame = inspect.currentframe()
        while frame is not None and "new_tm" not in frame.f_code.co_varnames:
            frame = frame.f_back
        assert frame is not None
        manager = frame.f_locals["new_tm"]
        while frame is not None and not isinstance(frame.f_locals.get("self"), (CallToolsNode, UserPromptNode)):
            frame = frame.f_back
        match frame and frame.f_locals["self"]:
            case CallToolsNode(tool_call_results=dict(results)):
                results.update(dict.fromkeys(take(manager, results), ToolApproved()))
            case UserPromptNode(deferred_tool_results=given) if given and take(manager, given.to_tool_call_results()):
                raise UserError(_TOO_EARLY)

    vars(last_manager)["_release_context"] = on_made
