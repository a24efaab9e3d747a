"""Keeping whatever matches a pattern from the model, from programs and from the log."""

import base64
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Literal, get_args

from dsh_sched import ContentBlock, Scope, TextBlock, ToolError, ToolExecution, ToolExecutionResult

from .._core.runtime.inherited import add_redactor
from .._screening import screening
from ._patterns import Patterns, is_text

_Kind = Literal["image", "binary"]
_BASE64_KEYS = ("text", "content", "data")  # Where an object with ``"encoding": "base64"`` has its bytes.
_NO_IMAGE = TextBlock("[An image was withheld, since policy cannot inspect it.]")


class WithheldError(ToolError):
    code = "WITHHELD"


def redact(
    scope: Scope, patterns: Iterable[str | re.Pattern[str]], *, allow: Iterable[Literal["image", "binary"]] = ()
) -> Callable[[], None]:
    """Blank each match of these regular expressions in all that a call gives. Returns its disposer.

    Images and binary files cannot be inspected, so they are withheld unless ``allow`` names their kind.
    """
    kinds = () if isinstance(allow, str) else tuple(allow)
    if isinstance(allow, str) or not all(kind in get_args(_Kind) for kind in kinds):
        raise ValueError(f'allow is a list that may have "image" and "binary", not {allow!r}')
    redactor = _Redactor(patterns, kinds)
    disposers = [add_redactor(scope, redactor), scope.on("tools/execute", redactor.screen_files)]

    def dispose() -> None:
        for disposer in disposers:
            disposer()

    return dispose


class _Redactor(Patterns):
    def __init__(self, patterns: Iterable[str | re.Pattern[str]], allowed: tuple[_Kind, ...]) -> None:
        super().__init__(patterns)
        self._allowed = allowed

    def in_block(self, block: ContentBlock) -> ContentBlock:
        if isinstance(block, TextBlock):
            return TextBlock(self.in_text(block.text))
        return block if "image" in self._allowed else _NO_IMAGE

    def in_json(self, value: Any) -> Any:
        """Base64 that is declared as such is searched as the bytes that it stands for."""
        if not isinstance(value, dict) or value.get("encoding") != "base64":
            return super().in_json(value)
        encoded = {key: self._in_base64(value[key]) for key in _BASE64_KEYS if isinstance(value.get(key), str)}
        clean = super().in_json({**value, **dict.fromkeys(encoded)}) | encoded
        return value if clean == value else clean

    async def screen_files(
        self, execution: ToolExecution, proceed: Callable[[], Awaitable[ToolExecutionResult]]
    ) -> ToolExecutionResult:
        with screening(self._in_file):
            return await proceed()

    def _in_base64(self, text: str) -> str:
        try:
            data = base64.b64decode("".join(text.split()), validate=True)
        except ValueError:
            return self.in_text(text)
        clean = self._in_file(data)
        return text if clean is data else base64.b64encode(clean).decode()

    def _in_file(self, data: bytes) -> bytes:
        if "binary" not in self._allowed and not is_text(data):
            raise WithheldError("the call ran, but its data is withheld: it is binary, so policy cannot inspect it")
        clean = self.in_bytes(data)
        if clean is None:
            raise WithheldError("the call ran, but its data is withheld: policy cannot hide a part of it")
        return clean
