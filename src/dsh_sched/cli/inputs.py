"""The FILE of ``run``: a program, a list of calls, or a provider's assistant message."""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs

from dsh_sched import Scope, ToolCall
from dsh_sched.providers import anthropic, openai_chat, openai_responses

from .reading import STDIN, Source, read_source, suggestion

_KEYS = ("id", "name", "arguments")
_MESSAGE_KEYS = {"role", "choices", "output", "tool_calls"}
_FORM = '{"id": ..., "name": ..., "arguments": {...}}'
# Comments are passed over, since calls below one would otherwise run as a program that does nothing.
_STARTS_AS_JSON = re.compile(r"(?:\s|(?:#|//)[^\n]*+)*+[\[{]")


@attrs.frozen
class Work:
    """``calls`` needs the scope because a provider's message has the names that the scope gave to the provider."""

    calls: Callable[[Scope], list[ToolCall]]
    is_program: bool = False


def read_work(path: str) -> Work:
    source = read_source(path)
    if not source.text.strip():
        raise source.error("it is empty; give a program, or calls as JSON")
    suffix = Path(path).suffix.lower()
    if suffix == ".py" or (suffix not in (".json", ".jsonl", ".ndjson") and not _STARTS_AS_JSON.match(source.text)):
        description = "A program from standard input" if path == STDIN else Path(path).name
        call = ToolCall("program", "run_code", {"description": description, "code": source.text})
        return Work(lambda scope: [call], is_program=True)

    entries: list[tuple[int, Any]] = []
    for position, value in source.json_values():
        entries += source.json_items(position, len(value)) if isinstance(value, list) else [(position, value)]
    for position, entry in entries:
        if not isinstance(entry, dict):
            raise source.error(f"a call is an object, {_FORM}, not {json.dumps(entry):.40}", position)
    if found := _as_message(source, [entry for _, entry in entries]):
        return Work(functools.partial(_calls_of_message, source, *found))
    calls = [_call(source, position, entry, number) for number, (position, entry) in enumerate(entries, 1)]
    return Work(lambda scope: calls)


def _call(source: Source, position: int, entry: dict[str, Any], number: int) -> ToolCall:
    for key in entry:
        if key not in _KEYS:
            raise source.error(f"unknown key {key!r} in a call; {suggestion(key, _KEYS)}", position)
    call_id, name, arguments = map(entry.get, _KEYS)
    if not (isinstance(name, str) and name.strip()):
        raise source.error('a call needs a "name": the tool to run, as a string', position)
    if type(call_id) not in (str, int, type(None)):
        raise source.error(f'a call\'s "id" must be a string, not {json.dumps(call_id):.40}', position)
    call_id = f"call_{number}" if call_id is None else str(call_id)
    if arguments is None or isinstance(arguments, str):
        return ToolCall.from_json(call_id, name, arguments)
    return ToolCall(call_id, name, arguments)


def _as_message(source: Source, entries: list[dict[str, Any]]) -> tuple[ModuleType, object] | None:
    """The provider that reads these entries, and the message that they are, or that they are the parts of."""
    kinds = {str(entry.get("type", "")) for entry in entries}
    if calling := kinds & {"function_call", "tool_use"}:
        # A provider passes over what it does not know, so a call in another form would be lost.
        if len(calling) > 1 or kinds & {"", "function"}:
            raise source.error(f"it mixes {min(calling)} items with entries of another form")
        if "tool_use" in calling:
            return anthropic, {"role": "assistant", "content": entries}
        return openai_responses, entries
    if entries and all("function" in entry for entry in entries):
        return openai_chat, {"role": "assistant", "tool_calls": entries}
    if not any("name" not in entry or "role" in entry for entry in entries if entry.keys() & _MESSAGE_KEYS):
        return None
    message, *others = entries
    if others:
        raise source.error("it holds several messages; give the one assistant message whose calls are to run")
    if "output" in message:
        return openai_responses, message
    if message.keys() & {"choices", "function_call"} or message.get("tool_calls"):
        return openai_chat, {"role": "assistant", **message}
    return anthropic, message


def _calls_of_message(source: Source, provider: ModuleType, message: object, scope: Scope) -> list[ToolCall]:
    try:
        calls: list[ToolCall] = provider.calls(scope, message)
    except ValueError as error:
        raise source.error(str(error)) from None
    if not calls:
        raise source.error("the message has no tool calls")
    return calls
