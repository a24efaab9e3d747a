"""The two reserved tools: ``run_code``, and the search over declarations that the prompt has no room for."""

import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from dsh_sandbox.wire import Step, utf8

from ..durable.programs import ProgramRecord
from ..durable.replay import ReplayDivergedError
from ..pipeline.call import call_of
from ..pipeline.execution import ToolExecution, ToolRunContext
from ..pipeline.output import Remarked
from ..stores.interface import RunBusyError, StoreError
from ..tools.cards import GenericCallView
from ..tools.definition import Arguments, ContentHook, ToolDefinition, ToolOutputDefinition, define_tool, masked_by
from ..tools.registry import RUN_CODE, SEARCH_TOOL, Layer, Registry
from ..values.content import ContentBlock, TextBlock, UserMessage
from ..values.errors import ToolArgsError, ToolError
from ..values.json import to_text
from ..values.results import ToolExecutionResult
from .catalogue import Catalogue
from .config import SandboxConfig
from .deployment import CannotReplay
from .durable import SUSPENDED, DurableProgram
from .environment import file_access
from .frames import Failed
from .large_reads import reading_through
from .outcome import Outcome
from .pool import SandboxUnavailable
from .process import Process
from .program import ATTEMPTS, Host, NeverStarted, Program, deployment_in
from .session import Sessions, SessionState
from .shown_source import SourceMasker
from .sub_calls import Attachments

_DESCRIPTION = (
    "Run a Python program that calls tools with `await tools.name(...)`. Only what it prints or returns "
    "comes back, so use it to loop over, filter and combine the results of many calls."
)
_PARAMETERS: dict[str, Any] = {
    "description": {"type": "string", "required": True, "description": "What the program does, in a few words."},
    "code": {
        "type": "string",
        "required": True,
        "description": "The body of an async Python function: `await` and `return` work at the top level.",
    },
}
_DIVERGED = (
    "the program was interrupted, and could not be resumed: run again on its record, it went another way. It has been "
    "stopped, and no call was repeated. Write a new program for what is left to do."
)
_START_ANEW = " The session is kept as it is. To give it up and start with no variables, pass fresh: true."
_FRESH = {"type": "boolean", "description": "True to forget all that earlier programs left, before this one runs."}
_VALUE: dict[str, Any] = {
    "type": "object",
    "additionalProperties": False,
    "properties": {
        "logs": {"type": "array", "items": {"type": "string"}, "required": True},
        "result": {"type": "json"},
    },
}


class CodeRunFailedError(ToolError):
    code = "CODE_RUN_FAILED"


class SessionBusyError(ToolError):
    code = "SESSION_BUSY"


class SessionUnavailableError(ToolError):
    code = "SESSION_UNAVAILABLE"


def run_code_tool(host: Host, registry: Registry) -> ToolDefinition:
    async def execute(arguments: Arguments, context: ToolRunContext) -> object:
        return await _execute(host, None, arguments, context)

    return _run_code_definition(registry, _DESCRIPTION, _PARAMETERS, execute, None)


def session_run_code_tool(sessions: Sessions, registry: Registry) -> ToolDefinition:
    """The ``run_code`` of an agent that has a session."""
    host = sessions.host

    async def execute(arguments: Arguments, context: ToolRunContext) -> object:
        batch_state = call_of(context.token).batch_state
        is_nested = batch_state.parent is not None or host.sandbox.is_inside_a_program
        return await _execute(
            host, None if is_nested else sessions.by_layer[batch_state.scope_state.layer], arguments, context
        )

    def tell_of_abort(execution: ToolExecution, result: ToolExecutionResult) -> list[ContentBlock] | None:
        """The pipeline words an abort, and knows nothing of sessions."""
        remark = sessions.cut_short.get(call_of(execution.token)) if result.is_error else None
        return None if remark is None else [*result.content, TextBlock(remark)]

    description = f"{_DESCRIPTION} Its variables, functions and imports are kept for the next program."
    return _run_code_definition(registry, description, {**_PARAMETERS, "fresh": _FRESH}, execute, tell_of_abort)


def search_tool(catalogue_of: Callable[[Layer], Catalogue]) -> ToolDefinition:
    async def execute(arguments: Arguments, context: ToolRunContext) -> str:
        return catalogue_of(call_of(context.token).scope_state.layer).search(arguments["query"])

    return define_tool(
        name=SEARCH_TOOL,
        description=f"Find tools by name or keywords, and get the declarations needed to call them from {RUN_CODE}.",
        parameters={"query": {"type": "string", "required": True, "description": "A tool's name, or a few keywords."}},
        output=ToolOutputDefinition({"type": "string"}),
        execute=execute,
        read_only=True,
    )


def _run_code_definition(
    registry: Registry,
    description: str,
    parameters: dict[str, Any],
    execute: Callable[[Arguments, ToolRunContext], Awaitable[object]],
    finalize_content: ContentHook | None,
) -> ToolDefinition:
    definition = define_tool(
        name=RUN_CODE,
        description=description,
        parameters=parameters,
        output=ToolOutputDefinition(_VALUE, _render),
        execute=execute,
        present_call=lambda arguments: GenericCallView(arguments["description"], "execute", arguments["code"]),
        finalize_content=finalize_content,
    )
    return masked_by(definition, SourceMasker(registry))


async def _execute(host: Host, session: SessionState | None, arguments: Arguments, context: ToolRunContext) -> Remarked:
    config, source = host.sandbox.config, arguments["code"]
    if not arguments["description"].strip():
        raise ToolArgsError("invalid arguments: description must not be blank")
    record = ProgramRecord.of(call_of(context.token))
    if len(source) > config.max_code_bytes or len(utf8(source)) > config.max_code_bytes:
        problem = f"code is longer than the limit of {config.max_code_bytes:,} bytes"
        if record is not None and (record.past or record.has_waited):
            raise record.blocked(f"its {problem} that the last worker had as max_code_bytes")
        raise ToolArgsError(f"invalid arguments: {problem}")
    durable = None
    try:
        durable = None if record is None else DurableProgram(context.call_id, record)
        if durable is not None and durable.outcome is not None:
            Attachments(context, durable).pass_on()
        execute = functools.partial(context.scope.execute, signal=context.signal, parent=context.token)
        with reading_through(context.scope, context.call_id, execute):
            if session is None:
                outcome = await _run_alone(host, source, context, durable)
            else:
                outcome = await session.run(source, context, durable, fresh=arguments.get("fresh", False))
    except (SandboxUnavailable, CannotReplay, RunBusyError, StoreError) as error:
        # A failure would end for good a program that is half done, or use up the approval that it has waited for.
        if record is not None and record.past and isinstance(error, (RunBusyError, StoreError)):
            raise record.suspension(error) from None
        if record is not None and (record.past or record.has_waited):
            ran = f"\n{durable.calls_that_ran()}" if durable is not None and durable.entries else ""
            raise record.blocked(f"the program could not be resumed: {error}{ran}") from None
        raise _refusal(config, error) from None
    if durable is not None and outcome.ending is SUSPENDED:
        raise durable.record.suspension()
    registry = call_of(context.token).scope_state.layer.registry
    if registry.has_secrets:
        outcome = _with_masked_lines(outcome, SourceMasker(registry), [source, *(session.sources if session else ())])
    ending = outcome.ending
    if outcome.pictures:
        context.defer_context(UserMessage(outcome.pictures, source=context.call_id))
    if isinstance(ending, Failed):
        raise _failure(config, outcome, durable)
    value = {"logs": outcome.logs} | ({} if ending.result is None else {"result": ending.result})
    text = "\n".join([*outcome.logs, ending.shown]) if ending.shown else None
    return Remarked(value, "\n".join(outcome.remarks), outcome.figures, text)


def _with_masked_lines(outcome: Outcome, masker: SourceMasker, sources: list[str]) -> Outcome:
    """A traceback quotes lines of source, also those of a session's earlier programs, and a program may print one."""
    ending = outcome.ending
    detail = ending.detail if isinstance(ending, Failed) else ""
    if not detail and not any("<program" in line for line in outcome.logs):
        return outcome
    detail, *logs = masker.mask_quotations([detail, *outcome.logs], sources)
    return outcome._replace(logs=logs, ending=ending._replace(detail=detail) if isinstance(ending, Failed) else ending)


async def _run_alone(host: Host, source: str, context: ToolRunContext, durable: DurableProgram | None) -> Outcome:
    if durable is not None and durable.outcome is not None:
        return durable.outcome
    if durable is not None and durable.base is not None:
        raise CannotReplay("it began in a session, and this agent has none")
    access: str = file_access(call_of(context.token).scope_state.layer.visible())
    access = access if durable is None else durable.access_or(access)
    async with host.sandbox.slot(context.scope.path) as slot:
        for _ in range(ATTEMPTS):
            process = await Process.start(host.sandbox, is_metered=durable is not None and bool(durable.entries))
            recording = None if durable is None else durable.recording(deployment_in(process, access))
            program = Program(host, slot, process, Step(source=source), access, recording, durable)
            with contextlib.suppress(NeverStarted):
                return await program.run(context)
    raise SandboxUnavailable("each process made for the program ended before it could read it")


def _refusal(config: SandboxConfig, error: Exception) -> ToolError:
    if isinstance(error, SandboxUnavailable):
        return _failure(config, Outcome(Failed("sandbox-unavailable", f"{error}.")), None)
    kind = SessionBusyError if isinstance(error, RunBusyError) else SessionUnavailableError
    return kind(f"none of the program ran: {error}{_START_ANEW if isinstance(error, CannotReplay) else ''}")


def _render(arguments: Arguments, value: Any) -> str:
    lines = list(value["logs"])
    if "result" in value:
        lines.append(value["result"] if isinstance(value["result"], str) else to_text(value["result"]))
    return "\n".join(lines) or "(the program printed and returned nothing)"


def _failure(config: SandboxConfig, outcome: Outcome, durable: DurableProgram | None) -> ToolError:
    ending = outcome.ending
    assert isinstance(ending, Failed)
    kind = "timeout" if ending.kind == "wall" else ending.kind
    meta = {"kind": kind, **(outcome.figures or {})}
    printed = "\n".join(["It had printed:", *outcome.logs]) if outcome.logs else ""
    if kind == "diverged" and durable is not None:
        parts = (_DIVERGED, ending.detail, durable.calls_that_ran(), printed, *outcome.remarks)
        return ReplayDivergedError("\n".join(filter(None, parts)), meta=meta)
    headline = {
        "exception": "",
        "timeout": f"It used up its CPU budget of {config.cpu_ms:g} ms.",
        "wall": f"It used up its wall-clock budget of {config.wall_ms:g} ms.",
        "memory": f"It used up its memory budget of {config.memory_mb} MB.",
        "invalid-output": "Its result is not JSON.",
        "output-limit": f"Its result is past the limit of {config.max_output_bytes:,} bytes; return a summary.",
        "session-limit": "It ran to its end, but the session cannot keep it.",
        "worker-exit": "Its process ended without a result.",
        "protocol": "Its process broke the sandbox's protocol:",
        "diverged": "Its process claimed that a replay had gone another way.",
        "sandbox-unavailable": "None of it ran.",
    }[ending.kind]
    parts = (f"the program failed ({kind}). {headline}".rstrip(), ending.detail, printed, *outcome.remarks)
    return CodeRunFailedError("\n".join(filter(None, parts)), meta=meta)
