"""Lossless JSON values and their text form."""

import json

from dsh_sandbox.lossless import FrozenDict, FrozenList, JsonValue, NotJsonError, format_path, freeze, thaw

__all__ = [
    "FrozenDict",
    "FrozenList",
    "JsonValue",
    "NotJsonError",
    "format_path",
    "freeze",
    "thaw",
    "to_text",
]

to_text = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
