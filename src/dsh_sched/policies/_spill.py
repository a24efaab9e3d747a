"""Keeping oversized results out of the model's context and out of the log."""

import logging
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Any, TypedDict

import anyio.to_thread
import attrs
from msgspec import Meta

from dsh_sched import (
    Accept,
    Block,
    Claims,
    ContentBlock,
    PostToolDecision,
    PtcDispatchLog,
    Scope,
    TextBlock,
    ToolDefinition,
    ToolExecution,
    ToolExecutionResult,
    ToolResult,
    tool,
)

from ._store import SpillStore

logger = logging.getLogger("dsh_sched")

_READER = "read_spill"
_MIN_CHARS = 1_000
_MAX_END_CHARS = 2_000
_MAX_READ_CHARS = 8_000_000
_UNCHANGED = Accept().value


class SpillPage(TypedDict):
    text: str
    next_offset: Annotated[int | None, Meta(description="Where to go on from, or null at the end.")]


def spill(
    scope: Scope, *, max_chars: int = 50_000, directory: str | os.PathLike[str] | None = None
) -> Callable[[], None]:
    """Store text longer than ``max_chars``, show its head and tail, and add ``read_spill`` to read the rest.

    Values are never touched, and of a sub-call only the log's copy is cut. Files in ``directory`` are the
    caller's to remove. Without one they go in a temporary folder, which is removed on disposal or at exit.
    """
    if type(max_chars) is not int or max_chars < _MIN_CHARS:
        raise ValueError(f"max_chars must be a whole number of at least {_MIN_CHARS}, not {max_chars!r}")
    policy = _Spill(SpillStore(directory), max_chars)
    scope.reserve(policy.store.pattern)
    # First in line, so as to cut and store what the other listeners have made of the content.
    disposers = [
        scope.register(policy.reader),
        scope.on("tools/post-execute", policy.cut_result, prepend=True),
        scope.on("tools/ptc-dispatch-log", policy.cut_log_copy, prepend=True),
        policy.store.close,
    ]

    def dispose() -> None:
        for disposer in disposers:
            disposer()

    return dispose


class _Spill:
    def __init__(self, store: SpillStore, max_chars: int) -> None:
        self.store = store
        self._max_chars = max_chars
        # Well under the limit, so that a program can return a page, even as JSON, and not be cut in turn.
        self._page_chars = min(max_chars * 2 // 5, _MAX_READ_CHARS)
        self.reader = _reader(store, self._page_chars)

    async def cut_result(
        self, execution: ToolExecution, result: ToolExecutionResult, proceed: Callable[[], Awaitable[PostToolDecision]]
    ) -> PostToolDecision:
        decision = await proceed()
        reader = execution.scope.get(_READER)
        # Where an agent has a spill policy of its own, its reader knows only its own store.
        if execution.parent is not None or execution.name == _READER or reader not in (None, self.reader):
            return decision
        mode = execution.scope.mode if reader else None
        if isinstance(decision, Block):
            cut = await self._cut(decision.feedback, mode)
            return decision if cut is None else attrs.evolve(decision, feedback=cut)
        if isinstance(decision, Accept) and decision.value is _UNCHANGED:
            cut = await self._cut(result.content if decision.content is None else decision.content, mode)
            return decision if cut is None else attrs.evolve(decision, content=cut)
        return decision

    async def cut_log_copy(
        self, dispatch: PtcDispatchLog, proceed: Callable[[], Awaitable[Sequence[ContentBlock]]]
    ) -> Sequence[ContentBlock]:
        content = await proceed()
        return content if dispatch.name == _READER else await self._cut(content, None) or content

    async def _cut(self, content: Sequence[ContentBlock], mode: str | None) -> list[ContentBlock] | None:
        """The preview, or ``None`` to leave the content be. Without a ``mode`` to read in, it names the file."""
        text = content if isinstance(content, str) else ToolResult(content).text
        if len(text) <= self._max_chars:
            return None
        try:
            path = await anyio.to_thread.run_sync(self.store.save, text)
        except OSError as error:
            logger.warning("a result of %d characters stays whole, as it could not be stored: %s", len(text), error)
            return None
        end = min(self._max_chars // 5, _MAX_END_CHARS)
        call = f'{_READER}(id="{path.stem}", offset={end})'
        if mode is None:
            way = f"The whole text is in {path}"
        elif mode == "ptc":
            way = f'For the next {self._page_chars:,}, pass this to run_code: return (await tools.{call})["text"]'
        else:
            way = f"For the next {self._page_chars:,}, call {call}"
        locator = f"[Truncated: {len(text) - 2 * end:,} of {len(text):,} characters are left out here. {way} ]"
        images = [] if isinstance(content, str) else [block for block in content if not isinstance(block, TextBlock)]
        return [TextBlock(f"{text[:end]}\n{locator}\n{text[-end:]}"), *images]


def _reader(store: SpillStore, page_chars: int) -> ToolDefinition:
    def render(args: Mapping[str, Any], page: SpillPage) -> str:
        shown = page["text"][:page_chars]
        if page["next_offset"] is None and shown == page["text"]:
            return f"{shown}\n[The end.]"
        return f"{shown}\n[Go on with offset={int(args['offset']) + len(shown)}.]"

    # A stored result never changes, so reading one conflicts with nothing.
    @tool(name=_READER, claims=lambda args: Claims(), read_only=True, render=render)
    def read_spill(
        id: str,
        offset: Annotated[int, Meta(ge=0)] = 0,
        limit: Annotated[int, Meta(ge=1, le=_MAX_READ_CHARS)] = page_chars,
    ) -> SpillPage:
        """Read part of a result that was too long to show.

        Args:
            id: From the note in the truncated result.
            offset: How many characters to pass over.
            limit: How many characters to read. Only a program gets more than the default.
        """
        text, more = store.read(id, offset, limit)
        return SpillPage(text=text, next_offset=offset + len(text) if more else None)

    return read_spill
