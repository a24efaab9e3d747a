"""Stores, which keep the records of durable runs, and what a store of your own is written with."""

from .._core.stores.checks.running import check_store
from .._core.stores.index import FoundItem, IndexChange, Item, ListedRun, StoredAnswer
from .._core.stores.interface import (
    AnswerConflictError,
    RunBusyError,
    RunFencedError,
    RunHold,
    RunStore,
    RunSummary,
    StoreError,
)
from .._core.stores.locks import Exchange, Locker, Standing, Ticket, Way
from .._core.stores.memory import MemoryStore
from .._core.stores.opening import open_store

__all__ = [
    "AnswerConflictError",
    "Exchange",
    "FoundItem",
    "IndexChange",
    "Item",
    "ListedRun",
    "Locker",
    "MemoryStore",
    "RunBusyError",
    "RunFencedError",
    "RunHold",
    "RunStore",
    "RunSummary",
    "Standing",
    "StoreError",
    "StoredAnswer",
    "Ticket",
    "Way",
    "check_store",
    "open_store",
]
