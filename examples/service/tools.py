"""What the model can do, and the policy that every conversation is under."""

import asyncio
import zlib
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from dsh_sched import Allow, Ask, Claims, Scope, ToolExecution, ToolRunContext, tool
from dsh_sched.policies import limit

from .database import Database

CARRIER_LIMIT = 4  # Requests at once, from all workers together.
CREDIT_WITHOUT_APPROVAL = 100
APPROVAL_SECONDS = 24 * 3600

Account = Annotated[str, Field(pattern="^[a-z]+$")]  # One spelling, so that equal accounts have equal claims.


@dataclass(frozen=True)
class Desk:
    """What a tool needs, and the model must neither see nor choose."""

    database: Database
    shop: str
    clerk: str


def account_of(args: dict, execution: ToolExecution) -> list[str]:
    return [f"{execution.deps.shop}/{args['account']}"]


@tool(claims=lambda args, execution: Claims(reads=account_of(args, execution)), read_only=True)
async def balance(account: Account, ctx: ToolRunContext[Desk]) -> int:
    """How much store credit a customer has."""
    return await ctx.deps.database.balance(ctx.deps.shop, account)


@tool(
    claims=lambda args, execution: Claims(writes=account_of(args, execution)),
    cancellable=False,  # After a Stop, the user still learns whether the money moved.
    idempotent=True,
)
async def credit(account: Account, amount: Annotated[int, Field(gt=0, le=10_000)], ctx: ToolRunContext[Desk]) -> int:
    """Give a customer store credit. Returns the new balance."""
    desk = ctx.deps
    before = await desk.database.balance(desk.shop, account)  # The claim keeps out the calls of every worker.
    return await desk.database.set_balance(desk.shop, account, before + amount, desk.clerk, ctx.idempotency_key)


@tool(read_only=True, timeout_ms=10_000)
async def track(parcel: int, ctx: ToolRunContext[Desk]) -> str:
    """Ask the carrier where a parcel is."""
    if parcel == 13:
        raise ConnectionError("https://desk:hunter2@carrier.example/v1 hung up")
    depots = ["Leeds", "Ghent", "Turin", "Porto"]
    for done, depot in enumerate(depots):  # This stands in for a slow API.
        ctx.progress(f"asking {depot}", done=done, total=len(depots))
        await asyncio.sleep(0.25)
    return f"parcel {parcel} is in {depots[zlib.crc32(str(parcel).encode()) % len(depots)]}"


async def ask_about_large_credit(execution, next):
    decision = await next()
    if execution.name == "credit" and isinstance(decision, Allow):
        # Policy comes before validation, so the arguments may have any shape.
        amount = execution.arguments.get("amount") if isinstance(execution.arguments, dict) else None
        if not (isinstance(amount, int | float) and amount <= CREDIT_WITHOUT_APPROVAL):
            return Ask(f"credit above {CREDIT_WITHOUT_APPROVAL} needs a second look", expires_in=APPROVAL_SECONDS)
    return decision


def set_up(runtime: Scope) -> None:
    for definition in (balance, credit, track):
        runtime.register(definition)
    runtime.on("tools/pre-execute", ask_about_large_credit)
    limit(runtime, ["track"], concurrent=CARRIER_LIMIT)
