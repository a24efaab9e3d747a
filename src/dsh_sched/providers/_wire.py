"""Plain JSON out of what an SDK gives, and back into what it can send."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from .. import ContentBlock, ImageBlock, TextBlock

Json: TypeAlias = dict[str, Any]
_T = TypeVar("_T")

_IMAGE_TYPES = ("image/gif", "image/jpeg", "image/png", "image/webp")
NO_OUTPUT = "(no output)"


def plain(value: object) -> Any:
    """A copy as dicts and lists. An SDK's object gives the fields that the server sent."""
    try:
        return json.loads(json.dumps(value, default=_fields))
    except RecursionError:
        raise ValueError("the message is nested too deeply") from None


def _fields(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if not hasattr(value, "model_fields_set"):
        raise TypeError(f"expected a dict or an SDK's object, not {type(value).__name__}")
    # The SDKs' helpers add these, and the APIs refuse them.
    added = ("parsed", "parsed_arguments", "parsed_output")
    declared = type(value).model_fields
    return {
        (declared[name].alias or name) if name in declared else name: item
        for name, item in value
        if name not in added and (name in value.model_fields_set or name not in declared)
    }


def sendable(value: _T) -> _T:
    """A copy that encodes as JSON in UTF-8: a lone surrogate becomes U+FFFD, and NaN becomes null."""
    text = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    copy: _T = json.loads(text, parse_constant=lambda _: None)
    return copy


def expect(value: object, kind: type[_T], what: str) -> _T:
    if not isinstance(value, kind):
        raise ValueError(f"{what} must be a {kind.__name__}, not {value!r:.80}")
    return value


def objects(value: object, what: str) -> list[Json]:
    """A list of dicts, which may be absent."""
    return [expect(item, dict, f"each of {what}") for item in expect([] if value is None else value, list, what)]


def whole_object(text: str) -> Json | None:
    """The object that the text spells. No such text is the beginning of a longer one."""
    try:
        value = json.loads(text) if text.rstrip().endswith("}") else None
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def argument_text(holder: Json) -> str:
    """OpenAI's ``arguments``. Where a compatible server sent an object or nothing, it is made text in place."""
    arguments = holder.get("arguments")
    text = arguments if isinstance(arguments, str) else "" if arguments is None else json.dumps(arguments)
    holder["arguments"] = text
    return text


def showable(content: Sequence[ContentBlock]) -> list[ContentBlock]:
    """Content without blank text, and with a note in place of each image of a type that the APIs refuse."""
    return [
        TextBlock(f"[an image of type {block.media_type}, which cannot be shown]")
        if isinstance(block, ImageBlock) and block.media_type not in _IMAGE_TYPES
        else block
        for block in content
        if isinstance(block, ImageBlock) or block.text.strip()
    ]


def data_url(image: ImageBlock) -> str:
    return f"data:{image.media_type};base64,{image.data}"
