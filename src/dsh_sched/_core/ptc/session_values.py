"""The values that the host puts in a session and takes out of it. Large ones are converted off the loop."""

from typing import Any

from dsh_sandbox.lossless import LARGE, is_large
from dsh_sandbox.wire import encoded, utf8

from ..backends.interface import Backend
from ..backends.threads import off_loop
from ..values.json import NotJsonError, TooMuchWork, freeze, thaw
from ..values.large import freeze_large, to_json_text
from .frames import Done, Failed
from .program import NeverStarted
from .session_child import SessionChild
from .session_steps import SessionStep
from .slots import Slot

_IS_NOT_PLAIN = Failed("invalid-output", "")


async def step_of_values(backend: Backend, values: dict[str, object]) -> SessionStep:
    """Raises `TypeError` unless the values are JSON."""
    try:
        return SessionStep(encoded({"values": freeze(values, -1, limit=LARGE)}))
    except (TooMuchWork, NotJsonError):
        return SessionStep(await off_loop(backend, lambda: _head_in_short_steps(values)))


async def ask_for_value(name: str, child: SessionChild, slot: Slot) -> Done | Failed:
    """A value whose conversion could run the program's own code is taken from a process that is then killed."""
    ending = (await child.get(name, slot, may_run_code=False)).ending
    if ending != _IS_NOT_PLAIN:
        return ending
    disposable = await child.copy() or child
    if not disposable.is_alive:
        raise NeverStarted
    try:
        return (await disposable.get(name, slot, may_run_code=True)).ending
    finally:
        disposable.kill()


async def value_in(backend: Backend, name: str, answer: Done | Failed) -> Any:
    """The host's own copy of what `ask_for_value` gave. Raises as `Session.get` says."""
    if isinstance(answer, Done):
        result = answer.result
        return await off_loop(backend, lambda: thaw(result)) if is_large(result) else thaw(result)
    if answer.kind == "exception":
        raise KeyError(name)
    if answer.kind == "invalid-output":
        raise TypeError(f"the variable is not JSON: {answer.detail}")
    if answer.kind == "output-limit":
        raise ValueError(f"the variable is past max_frame_bytes: {answer.detail}")
    raise RuntimeError(f"the session's process failed ({answer.kind}) while it converted {name}")


def _head_in_short_steps(values: dict[str, object]) -> bytes:
    members = []
    for name, value in values.items():
        try:
            members.append(b"%b:%b" % (encoded(name), utf8(to_json_text(freeze_large(value)))))
        except NotJsonError as error:
            raise TypeError(f"a session takes JSON values, and {error.describe(name)}") from None
    return b'{"values":{%b}}' % b",".join(members)
