"""The service's own data, which all its worker processes share: conversations, and customers' credit."""

import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiosqlite

SCHEMA = """
CREATE TABLE IF NOT EXISTS conversations (
    id TEXT PRIMARY KEY, shop TEXT, clerk TEXT, history TEXT DEFAULT '[]', version INT DEFAULT 0,
    stop INT DEFAULT 0, activity TEXT DEFAULT '{}', busy_until REAL DEFAULT 0
);
CREATE TABLE IF NOT EXISTS ledger (
    line INTEGER PRIMARY KEY, shop TEXT, account TEXT, balance INT, clerk TEXT, key TEXT UNIQUE
);
CREATE INDEX IF NOT EXISTS accounts ON ledger (shop, account);
"""
BUSY_SECONDS = 5  # For so long after a worker's last report, the page says that the turn is under way.


class ConflictError(Exception):
    """Someone else has saved the conversation since this writer read it."""


@dataclass
class Conversation:
    id: str
    shop: str
    clerk: str
    history: list[dict[str, Any]]  # As OpenAI's Chat Completions API has it.
    version: int
    stop: bool
    activity: dict[str, dict[str, Any]]  # For a run's id, where each of its calls stands.
    is_busy: bool

    @property
    def is_answered(self) -> bool:
        return not self.history or (self.history[-1]["role"] == "assistant" and not self.history[-1].get("tool_calls"))

    @property
    def run_id(self) -> str:
        """The id of the run for the calls of the last message."""
        return f"step-{len(self.history)}"


class Database:
    def __init__(self, connection: aiosqlite.Connection) -> None:
        self._rows = connection.execute_fetchall

    async def new_conversation(self, shop: str, clerk: str) -> str:
        id = secrets.token_hex(16)
        await self._rows("INSERT INTO conversations (id, shop, clerk) VALUES (?, ?, ?)", [id, shop, clerk])
        return id

    async def conversation(self, id: str) -> Conversation | None:
        query = "SELECT shop, clerk, history, version, stop, activity, busy_until > ? FROM conversations WHERE id = ?"
        for shop, clerk, history, version, stop, activity, is_busy in await self._rows(query, [time.time(), id]):
            return Conversation(id, shop, clerk, json.loads(history), version, stop, json.loads(activity), is_busy)
        return None

    async def save(self, conversation: Conversation) -> None:
        """Save the history over the version that was read. A Stop lasts until the next message of the user's."""
        is_new_turn = conversation.history[-1]["role"] == "user"
        saved = await self._rows(
            """UPDATE conversations
            SET history = ?, version = version + 1, stop = stop AND NOT ?, activity = '{}', busy_until = ?
            WHERE id = ? AND version = ? RETURNING stop""",
            [
                json.dumps(conversation.history),
                is_new_turn,
                time.time() + BUSY_SECONDS,
                conversation.id,
                conversation.version,
            ],
        )
        if not saved:
            raise ConflictError
        [(conversation.stop,)] = saved
        conversation.version += 1

    async def request_stop(self, conversation: Conversation) -> None:
        await self._rows("UPDATE conversations SET stop = 1 WHERE id = ?", [conversation.id])
        conversation.stop = True

    async def report(self, news: dict[str, Any], *, is_busy: bool) -> set[str]:
        """Merge its news into each conversation's activity. Returns the ids of those that are asked to stop."""
        rows = await self._rows(
            """UPDATE conversations SET activity = json_patch(activity, news.value), busy_until = ?
            FROM json_each(?) AS news WHERE conversations.id = news.key RETURNING conversations.id, stop""",
            [time.time() + BUSY_SECONDS if is_busy else 0, json.dumps(news)],
        )
        return {id for id, stop in rows if stop}

    async def balance(self, shop: str, account: str) -> int:
        query = "SELECT balance FROM ledger WHERE shop = ? AND account = ? ORDER BY line DESC LIMIT 1"
        return next((balance for (balance,) in await self._rows(query, [shop, account])), 0)

    async def set_balance(self, shop: str, account: str, balance: int, clerk: str, key: str) -> int:
        """Add a line, unless there is one with this key. Returns the balance of the line with this key."""
        query = """INSERT INTO ledger VALUES (NULL, ?, ?, ?, ?, ?)
            ON CONFLICT (key) DO UPDATE SET key = key RETURNING balance"""
        [(balance,)] = await self._rows(query, [shop, account, balance, clerk, key])
        return balance


@contextlib.asynccontextmanager
async def open_database(path: Path) -> AsyncIterator[Database]:
    async with aiosqlite.connect(path, isolation_level=None, timeout=30) as connection:
        await connection.executescript(SCHEMA)
        yield Database(connection)
