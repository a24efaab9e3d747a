"""What the host can do with an agent's session."""

import contextlib
from collections.abc import Callable
from keyword import iskeyword
from typing import Any, Generic, TypeVar

from ..pipeline.execution import ToolCall
from ..ptc.large_reads import reading_through
from ..ptc.session import SessionState
from ..values.results import ToolExecutionResult

_Agent = TypeVar("_Agent")

_GIVEN_NAMES = ("tools", "ToolCallError", "asyncio", "print", "display", "show_image", "exit", "quit")


class Session(Generic[_Agent]):
    """The variables, functions and imports that an agent's programs share. Each method waits its turn among them.

    With an id, each raises `RunBusyError` while another agent holds the session, and `StoreError` if the store fails.
    """

    def __init__(
        self,
        agent: _Agent,
        state: SessionState,
        make_sibling: Callable[[str], tuple[_Agent, SessionState, Callable[[], None]]],
    ) -> None:
        self._agent: Any = agent
        self._state = state
        self._make_sibling = make_sibling

    async def set(self, /, **values: object) -> None:
        """Give the next programs these variables, as a copy. The values are JSON, and the model is not told."""
        for name in values:
            if not name.isidentifier() or iskeyword(name) or name.startswith("__"):
                raise ValueError(f"{name!r} cannot be the name of a program's variable")
            if name in _GIVEN_NAMES:
                raise ValueError(f"{name!r} is given to every program, and a variable of that name would hide it")
        await self._state.set(values)

    async def get(self, name: str) -> Any:
        """A copy of a variable, converted to JSON as a program's result is. The session stays as it was.

        Raises `KeyError` if there is no such variable, `TypeError` if it has no JSON form, `ValueError` if that is
        larger than ``max_frame_bytes``, and `RuntimeError` if the session cannot be rebuilt here.
        """
        if not isinstance(name, str):
            raise TypeError(f"a variable's name is a string, not {name!r}")
        with self._reading():
            return await self._state.get(name)

    async def reset(self) -> None:
        """Forget every variable, in the store too."""
        await self._state.reset()

    async def fork(self, name: str) -> _Agent:
        """A sibling agent with a copy of this session, and of the agent's own tools, restrictions and policy.

        No tool runs again. From here on the two share no variable, and draw different random numbers.
        A tool that is registered on the fork replaces the copied tool of that name.
        """
        sibling, state, close = self._make_sibling(name)
        try:
            with self._reading():
                await self._state.copy_to(state, name)
        except BaseException:
            close()
            raise
        return sibling

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        """A rebuild reads large files again. With no program to call from, an agent below this one makes the calls."""

        async def execute(call: ToolCall) -> ToolExecutionResult:
            with self._agent.agent("rebuild") as reader:
                reader.present_as("native")
                result: ToolExecutionResult = await reader.execute(call)
                return result

        return reading_through(self._agent, "session", execute)
