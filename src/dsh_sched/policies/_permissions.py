"""Allow, ask and deny rules by tool name."""

import difflib
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal

from dsh_sched import Allow, Ask, Deny, PreToolDecision, Scope, ToolErrorInfo, ToolExecution

from ._names import NamePatterns, matches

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
        return Ask(f"the permission rules ask before tool {name!r} runs") if verdict == "ask" else None

    async def decide(execution: ToolExecution, proceed: Callable[[], Awaitable[PreToolDecision]]) -> PreToolDecision:
        verdict = judge(execution)
        if isinstance(verdict, str):
            return Deny(verdict, _DENIED)
        decision = await proceed()
        return verdict if verdict is not None and isinstance(decision, Allow) else decision

    # The listener denies before anyone is asked to approve. The guard holds if a listener ahead overrules it.
    remove_listener = scope.on("tools/pre-execute", decide, prepend=True)
    remove_guard = scope.guard(judge)

    def dispose() -> None:
        remove_listener()
        remove_guard()

    return dispose


def _warn_of_unknown_names(unchecked: list[str], *scopes: Scope) -> None:
    """A misspelt name leaves its tool unguarded. Tools may be added after the rules, so this waits for a call.

    A pattern with a wildcard may be meant for tools to come. It is misspelt if only its case keeps it from a tool.
    """
    tools = {schema.name for scope in scopes for schema in scope.schemas()}
    known = {*tools, *_RESERVED}
    while unchecked:
        name = unchecked.pop(0)
        if any(scope.get(name) for scope in scopes) or any(matches(tool, name) for tool in known):
            continue
        meant = [tool for tool in known if matches(tool.lower(), name.lower())]
        if meant or not set(name) & set("*?["):
            nearest = difflib.get_close_matches(name, meant or tools, n=1, cutoff=0)
            advice = f"; the nearest is {nearest[0]!r}" if nearest else ""
            logger.warning("the permission rules name %r, which is no tool%s", name, advice)
