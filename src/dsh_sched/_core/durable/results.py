"""A call's result, as the record of a run keeps it."""

from typing import Any, TypeAlias

from ..values.content import UserMessage, content_from_json, freeze_content
from ..values.errors import ToolErrorInfo, ToolFailure
from ..values.json import FrozenList, freeze
from ..values.results import ToolExecutionFailure, ToolExecutionResult, ToolExecutionSuccess

Entry: TypeAlias = dict[str, Any]


def result_to_json(result: ToolExecutionResult) -> Entry:
    data: Entry = {"content": [block.to_json() for block in result.content]}
    if result.error is None:
        data["value"] = result.value
    else:
        data["error"] = {"message": result.error.message, "info": result.error.info and result.error.info.to_json()}
    if result.meta is not None:
        data["meta"] = result.meta
    if result.concludes_turn:
        data["concludesTurn"] = True
    if result.additional_contexts:
        data["contexts"] = [
            {"content": [block.to_json() for block in message.content], "source": message.source}
            for message in result.additional_contexts
        ]
    return data


def result_of(entry: Entry) -> ToolExecutionResult:
    """An entry that was read from a store has its result rebuilt already."""
    result: Entry | ToolExecutionResult = entry["result"]
    return result_from_json(result) if isinstance(result, dict) else result


def result_from_json(data: Entry) -> ToolExecutionResult:
    content, meta = freeze_content(content_from_json(data["content"])), freeze(data.get("meta"))
    contexts = FrozenList(
        UserMessage(content_from_json(message["content"]), message["source"]) for message in data.get("contexts", ())
    )
    if "error" not in data:
        return ToolExecutionSuccess(freeze(data["value"]), content, meta, contexts, data.get("concludesTurn", False))
    info = data["error"]["info"]
    error = ToolFailure(data["error"]["message"], info and ToolErrorInfo(**info))
    return ToolExecutionFailure(error, content, meta, contexts)
