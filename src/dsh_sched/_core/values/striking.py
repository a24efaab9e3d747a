"""Striking the values of secret arguments from an error's text. No I/O.

Code that fails quotes what it was given: as it is, as Python or JSON writes it, or in a URL, and often cut short.
So each spelling is struck, and so is any long piece that begins or ends one.
"""

import json
import os
import re
import urllib.parse
from collections.abc import Collection, Iterator
from typing import Any

import attrs

from .content import TextBlock, UserMessage, freeze_content
from .errors import ToolFailure
from .json import FrozenList, freeze
from .results import ToolExecutionFailure

MASK = "**********"
_WORD = 4  # A shorter secret is struck only where it stands alone, or little of any text would be left.
_PIECE = 8  # So many characters from either end of a secret are taken for a quotation of it.


def secrets_in(arguments: Any, masked: Any) -> Iterator[str]:
    """Each spelling of each string and number that is in ``arguments`` and not in their masked copy."""
    if arguments is masked or arguments is None or isinstance(arguments, bool):
        return
    if isinstance(arguments, (dict, list)):
        for key, item in arguments.items() if isinstance(arguments, dict) else enumerate(arguments):
            yield from secrets_in(item, MASK if masked == MASK else masked[key])
    elif masked == MASK:
        yield from _spellings(str(arguments))


def _spellings(text: str) -> set[str]:
    data = text.encode(errors="surrogatepass")
    quoted = (repr(text)[1:-1], json.dumps(text)[1:-1], repr(data)[2:-1])
    in_urls = (urllib.parse.quote(data), urllib.parse.quote(data, safe=""), urllib.parse.quote_plus(data))
    return {spelling for spelling in (text, text.strip(), *quoted, *in_urls) if spelling.strip()}


def struck(text: str, secrets: Collection[str]) -> str:
    """The text with a mask in the place of each of these secrets."""
    pieces: list[str] = []
    done = 0
    for start, end in sorted(span for secret in secrets for span in _places_of(secret, text)):
        if start > done or not pieces:
            pieces += (text[done:start], MASK)
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def _places_of(secret: str, text: str) -> Iterator[tuple[int, int]]:
    if len(secret) < _WORD:
        yield from (match.span() for match in re.finditer(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", text))
        return
    yield from _beginnings(secret, text)
    if len(secret) > _PIECE and secret[-_PIECE:] in text:
        yield from ((len(text) - end, len(text) - start) for start, end in _beginnings(secret[::-1], text[::-1]))


def _beginnings(secret: str, text: str) -> Iterator[tuple[int, int]]:
    """The stretches of the text that begin as the secret does, each for as far as the two agree."""
    end = 0
    while (start := text.find(secret[:_PIECE], end)) >= 0:
        end = start + len(os.path.commonprefix([secret, text[start : start + len(secret)]]))  # noqa: RUF071
        yield start, end


def struck_failure(result: ToolExecutionFailure, secrets: Collection[str]) -> ToolExecutionFailure:
    """The failure with no secret in any of its texts. One that has none is returned as it is."""

    def strike(text: str) -> str:
        return struck(text, secrets)

    def in_blocks(content: Any) -> Any:
        return freeze_content([TextBlock(strike(part.text)) if type(part) is TextBlock else part for part in content])

    info = result.error.info
    if info is not None and info.reason is not None:
        info = attrs.evolve(info, reason=strike(info.reason))
    contexts = FrozenList(UserMessage(in_blocks(each.content), each.source) for each in result.additional_contexts)
    error, meta = ToolFailure(strike(result.error.message), info), freeze(struck_json(result.meta, secrets))
    clean = ToolExecutionFailure(error, in_blocks(result.content), meta, contexts)
    return result if clean == result else clean


def struck_json(value: Any, secrets: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {name: struck_json(item, secrets) for name, item in value.items()}
    if isinstance(value, list):
        return [struck_json(item, secrets) for item in value]
    if isinstance(value, (int, float)) and len(str(value)) >= _WORD and str(value) in secrets:
        return MASK
    return struck(value, secrets) if isinstance(value, str) else value
