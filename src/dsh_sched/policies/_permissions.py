"""Allow, ask and deny rules by tool name."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Literal

from dsh_sched import Allow, Ask, Deny, PreToolDecision, Scope, ToolErrorInfo, ToolExecution

from ._names import NamePatterns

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

    Other listeners still judge a call that is allowed or asked about, and none can let a denied one run.
    """
    rules = {"deny": NamePatterns("deny", deny), "ask": NamePatterns("ask", ask), "allow": NamePatterns("allow", allow)}
    if default not in tuple(rules):
        raise ValueError(f'default must be "allow", "ask" or "deny", not {default!r}')

    def verdict(name: str) -> str:
        return next((kind for kind, patterns in rules.items() if name in patterns), default)

    def refusal(execution: ToolExecution) -> str | None:
        return f"the permission rules deny tool {execution.name!r}" if verdict(execution.name) == "deny" else None

    async def decide(execution: ToolExecution, proceed: Callable[[], Awaitable[PreToolDecision]]) -> PreToolDecision:
        if reason := refusal(execution):
            return Deny(reason, _DENIED)
        decision = await proceed()
        if isinstance(decision, Allow) and verdict(execution.name) == "ask":
            return Ask(f"the permission rules ask before tool {execution.name!r} runs")
        return decision

    # The listener denies before anyone is asked to approve. The guard holds if a listener ahead overrules it.
    remove_listener = scope.on("tools/pre-execute", decide, prepend=True)
    remove_guard = scope.guard(refusal)

    def dispose() -> None:
        remove_listener()
        remove_guard()

    return dispose
