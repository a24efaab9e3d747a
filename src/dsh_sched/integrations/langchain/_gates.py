"""The other middleware of an agent, as far as it stands between the model and a tool.

Middleware sees the model's calls, and never those that a program makes. A reviewer says which tools it reviews, so
programs are kept from those. Of other middleware that can hide, refuse or change a call, nothing can be known.
"""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

from langchain.agents import middleware as theirs
from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware

from ._pregel import Task

_HOOKS = ("wrap_tool_call", "wrap_model_call", "after_model")
# These have such hooks, but keep no tool from being called. A subclass might.
_NO_GATES = frozenset(
    getattr(theirs, name, None)
    for name in (
        "ContextEditingMiddleware",
        "LLMToolSelectorMiddleware",
        "ModelCallLimitMiddleware",
        "ModelFallbackMiddleware",
        "ModelRefusalMiddleware",
        "ModelRetryMiddleware",
        "TodoListMiddleware",
        "ToolErrorMiddleware",
        "ToolRetryMiddleware",
    )
)


class Gates:
    """``reviewed`` has the names of the tools under a reviewer, and ``unknown`` those of what may be a gate."""

    def __init__(self, task: Task, ours: object) -> None:
        found = middleware_in(task.nodes())
        others = [each for each in found if not isinstance(each, type(ours))]
        reviewers = [each for each in others if isinstance(each, HumanInTheLoopMiddleware)]
        self.reviewed = {name for reviewer in reviewers for name in reviewer.interrupt_on}
        self.unknown = sorted(each.name for each in others if _may_be_gate(type(each)))
        if not any(each is ours for each in found):
            self.unknown.append("a graph whose middleware cannot be listed")


def _may_be_gate(kind: type) -> bool:
    if kind in _NO_GATES or kind is HumanInTheLoopMiddleware:
        return False
    hooks = [getattr(kind, name) for hook in _HOOKS for name in (hook, f"a{hook}")]
    return not all(
        getattr(hook, "__qualname__", "").startswith(("AgentMiddleware.", "dynamic_prompt.")) for hook in hooks
    )


def middleware_in(nodes: Iterable[object]) -> list[AgentMiddleware[Any, Any, Any]]:
    """An agent keeps no list of its middleware, so this follows each node's functions to the methods that they call."""
    names = ("func", "afunc", "_wrap_tool_call", "_awrap_tool_call")
    ahead = [getattr(node, name, None) for node in nodes for name in names]
    seen: dict[int, object] = {}
    while ahead:
        thing = ahead.pop()
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if inspect.ismethod(thing):
            ahead.append(thing.__self__)
        elif isinstance(thing, functools.partial):
            ahead.append(thing.func)
        elif inspect.isfunction(thing):
            ahead += [getattr(thing, "__wrapped__", None), *map(_contents, thing.__closure__ or ())]
    return [thing for thing in seen.values() if isinstance(thing, AgentMiddleware)]


def _contents(cell: object) -> object:
    try:
        return cell.cell_contents  # type: ignore[attr-defined]
    except ValueError:  # The variable was never set.
        return None
