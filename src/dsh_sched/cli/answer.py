"""``dsh-sched answer``: store answers for any agent's runs. ``resume`` takes its answers by the same flags."""

import argparse
import getpass
import json
from typing import Any

import trio

from dsh_sched import Answers, Reject, Resolve

from .agents import add_agent_flag, open_scope
from .errors import InputError, complain
from .escaping import one_line
from .stored import Runs, add_store_flags, open_runs


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "answer",
        help="answer what a durable run waits for, and run nothing",
        description="Store answers, which each run's holder or next resumption takes. It needs no tools. "
        "Exits with 0 if every answer was stored, and with 2 if one was refused.",
    )
    add_store_flags(parser)
    add_agent_flag(parser, "answer only for this agent and those below it")
    parser.add_argument("--by", metavar="NAME", help="who answers, for the record and the log (default: your login)")
    parser.add_argument("--json", action="store_true", help="print what became of each answer as one JSON object")
    add_answer_flags(parser)
    parser.set_defaults(handler=_handle)


def add_answer_flags(parser: argparse.ArgumentParser) -> None:
    answers = parser.add_argument_group("answers", "PENDING is an id that `dsh-sched runs` shows. Each is repeatable.")
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    for flag, meaning in {
        "--allow": "approve this one call",
        "--reject": "refuse this call",
        "--retry": "run again this call, whose outcome is unknown",
        "--fail": "fail this call, whose outcome is unknown",
    }.items():
        answers.add_argument(flag, metavar="PENDING", help=meaning, **repeatable)
    answers.add_argument(
        "--resolve",
        nargs=2,
        metavar=("PENDING", "JSON"),
        help="give the value of this call, which waits for input or whose outcome is unknown",
        **repeatable,
    )
    answers.add_argument("--message", metavar="TEXT", help="words for the model, with each --reject")


def answers_of(args: argparse.Namespace) -> Answers:
    if args.message is not None and not (args.reject and args.message.strip()):
        raise InputError("--message needs some words, and a --reject to go with")
    rejection = "rejected" if args.message is None else Reject(args.message)
    given: list[tuple[str, Any]] = [
        *((pending_id, "allowed-once") for pending_id in args.allow),
        *((pending_id, rejection) for pending_id in args.reject),
        *((pending_id, "retry") for pending_id in args.retry),
        *((pending_id, "fail") for pending_id in args.fail),
        *((pending_id, _resolution(text)) for pending_id, text in args.resolve),
    ]
    answers: dict[str, Any] = {}
    for pending_id, answer in given:
        if answers.setdefault(pending_id, answer) != answer:
            raise InputError(f"{pending_id} is given two different answers")
    return answers


def _resolution(text: str) -> Resolve:
    try:
        return Resolve(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise InputError(f"--resolve takes the call's value as JSON, so a string needs its quotes: {error}") from None


def _handle(args: argparse.Namespace) -> int:
    answers = answers_of(args)
    if not answers:
        raise InputError("give an answer: --allow, --reject, --resolve, --retry or --fail, with a pending id")
    with open_runs(args, create=False) as runs:
        refusals = trio.run(_store, runs, args.agent, answers, _author(args.by))
    stored = [pending_id for pending_id in answers if pending_id not in refusals]
    if args.json:
        refused = [{"id": pending_id, "message": message} for pending_id, message in refusals.items()]
        print(json.dumps({"answered": stored, "refused": refused}))
    else:
        for pending_id in stored:
            print(f"Answered {one_line(pending_id)}.")
    for message in refusals.values():
        complain(message)
    return 2 if refusals else 0


def _author(given: str | None) -> str | None:
    try:
        return given or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return None


async def _store(runs: Runs, path: tuple[str, ...], answers: Answers, by: str | None) -> dict[str, str]:
    """Each answer stands or falls by itself. Returns the cause of each refusal, by the pending id."""
    refusals = {}
    async with open_scope(runs.store, path) as scope:
        for pending_id, answer in answers.items():
            try:
                await scope.answer(pending_id, answer, by=by)
            except (LookupError, ValueError) as error:
                refusals[pending_id] = str(error)
    return refusals
