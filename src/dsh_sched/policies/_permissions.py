"""Allow, ask and deny rules by tool name."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal

from dsh_sched import Allow, Ask, Deny, PreToolDecision, Scope, ToolErrorInfo, ToolExecution

from .._core.pipeline.decisions import AnyApproval
from .._tool_names import NamePatterns, misspelling

logger = logging.getLogger("dsh_sched")

_RESERVED = ("run_code", "search_tool_docs")
_DENIED = ToolErrorInfo("PermissionError", "PERMISSION_DENIED")


def permissions(
    scope: Scope,
    *,
    allow: Iterable[str] = (),
    deny: Iterable[str] = (),
    ask: Iterable[str] = (),
    default: Literal["allow", "ask", "deny"] = "allow",
) -> Callable[[], None]:
    """Decide calls by patterns such as ``"github_*"``. Deny beats ask, ask beats allow, and all beat ``default``.

    Other listeners still judge a call that is allowed or asked about, but none can overrule ``deny`` or ``ask``.
    """
    rules = {"deny": NamePatterns("deny", deny), "ask": NamePatterns("ask", ask), "allow": NamePatterns("allow", allow)}
    if default not in tuple(rules):
        raise ValueError(f'default must be "allow", "ask" or "deny", not {default!r}')

    unchecked = [pattern for rule in rules.values() for pattern in rule.patterns]

    def judge(execution: ToolExecution) -> str | Ask | None:
        if unchecked:
            _warn_of_unknown_names(unchecked, scope, execution.scope)
        name = execution.name
        verdict = next((kind for kind, patterns in rules.items() if name in patterns), default)
        if verdict == "deny":
            return f"the permission rules deny tool {name!r}"
        return AnyApproval(f"the permission rules ask before tool {name!r} runs") if verdict == "ask" else None

    async def decide(execution: ToolExecution, proceed: Callable[[], Awaitable[PreToolDecision]]) -> PreToolDecision:
        verdict = judge(execution)
        if isinstance(verdict, str):
            return Deny(verdict, _DENIED)
        decision = await proceed()
        return Ask(verdict.reason) if verdict is not None and isinstance(decision, Allow) else decision

    # The listener denies before anyone is asked to approve. The guard holds if a listener ahead overrules it.
    remove_listener = scope.on("tools/pre-execute", decide, prepend=True)
    remove_guard = scope.guard(judge)

    def dispose() -> None:
        remove_listener()
        remove_guard()

    return dispose


def _warn_of_unknown_names(unchecked: list[str], *scopes: Scope) -> None:
    """Tools may be added after the rules, so this waits for a call."""
    tools = {schema.name for scope in scopes for schema in scope.schemas()}
    while unchecked:
        name = unchecked.pop(0)
        if not any(scope.get(name) for scope in scopes) and (fault := misspelling(name, tools, _RESERVED)):
            logger.warning("the permission rules name %s", fault)
