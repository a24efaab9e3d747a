"""Loads the tools that a Python file defines."""

import contextlib
import inspect
import math
import sys
import traceback
import types
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import trio

from dsh_sched import ToolDefinition, ToolRunContext

from .errors import InputError


def load_tools(path: str) -> list[ToolDefinition]:
    """Run the file as a module, and return each tool at its top level, alone or in a list or tuple."""
    return _tools_of(path, _run_file(path))


@contextlib.contextmanager
def open_tools(path: str) -> Iterator[list[ToolDefinition]]:
    """As `load_tools`, for running them. A file that imports asyncio, and not Trio, gets a loop of its own."""
    names = _run_file(path)
    tools = _tools_of(path, names)
    modules = [inspect.getmodule(value) for value in names.values()]
    packages = {module.__name__.partition(".")[0] for module in modules if module}
    if "asyncio" not in packages or "trio" in packages:
        yield tools
        return
    from anyio.from_thread import start_blocking_portal

    with start_blocking_portal("asyncio") as portal:
        yield [_on_asyncio(tool, portal.call) if inspect.iscoroutinefunction(tool.execute) else tool for tool in tools]


def _run_file(path: str) -> dict[str, Any]:
    """As for a script, the file can import the modules beside it."""
    file = Path(path).absolute()
    if not file.is_file():
        raise InputError(f"{path}: there is no such file")
    name = f"dsh_tools_{len(sys.modules)}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(file)
    sys.path.append(str(file.parent))
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        message = str(error)
        if isinstance(error, SyntaxError) and error.filename == str(file):
            lines, message = [error.lineno], error.msg
        place = f", line {lines[-1]}" if lines and lines[-1] else ""
        raise InputError(f"{path}{place}: {type(error).__name__}: {message}") from None
    return vars(module)


def _tools_of(path: str, names: dict[str, Any]) -> list[ToolDefinition]:
    values = (item for value in names.values() for item in (value if type(value) in (list, tuple) else [value]))
    tools = list(dict.fromkeys(value for value in values if isinstance(value, ToolDefinition)))
    if not tools:
        raise InputError(f"{path}: it defines no tools; put @tool, from dsh_sched, on a top-level function")
    return tools


def _on_asyncio(tool: ToolDefinition, call_on_loop: Callable[[Callable[[], Awaitable[None]]], None]) -> ToolDefinition:
    """A cancellation reaches the body as its task's, and waits for its clean-up."""
    import asyncio

    async def execute(arguments: Any, context: ToolRunContext) -> object:
        value, error = None, None

        async def body() -> None:
            nonlocal value, error
            try:
                value = await tool.execute(arguments, context)
            except BaseException as raised:  # A SystemExit would end the loop.
                error = raised

        async def until_aborted() -> None:
            task, aborted = asyncio.create_task(body()), asyncio.create_task(context.signal.wait())
            aborted.add_done_callback(lambda _: task.cancel())
            await task
            aborted.cancel()

        await trio.to_thread.run_sync(call_on_loop, until_aborted, limiter=trio.CapacityLimiter(math.inf))
        if isinstance(error, asyncio.CancelledError):
            await trio.lowlevel.checkpoint_if_cancelled()
            raise RuntimeError("the tool's asyncio task was cancelled")
        if error is not None:
            raise error
        return value

    return attrs.evolve(tool, execute=execute)
