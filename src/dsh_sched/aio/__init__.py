"""The runtime for asyncio applications, and its blocking form for plain scripts."""

from ._blocking import BlockingScope, open_blocking_runtime
from ._scopes import open_runtime

__all__ = ["BlockingScope", "open_blocking_runtime", "open_runtime"]
