"""Loads the tools that a Python file defines."""

import importlib.machinery
import importlib.util
import sys
import traceback
from pathlib import Path

from dsh_sched import ToolDefinition

from .errors import InputError


def load_tools(path: str) -> list[ToolDefinition]:
    """Run the file as a module, and return each tool at its top level, alone or in a list or tuple.

    As for a script, the file can import the modules beside it.
    """
    file = Path(path).absolute()
    if not file.is_file():
        raise InputError(f"{path}: there is no such file")
    name = f"dsh_tools_{len(sys.modules)}"
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(_describe(path, str(file), error)) from None
    values = (item for value in vars(module).values() for item in (value if type(value) in (list, tuple) else [value]))
    tools = list(dict.fromkeys(value for value in values if isinstance(value, ToolDefinition)))
    if not tools:
        raise InputError(f"{path}: it defines no tools; put @tool, from dsh_sched, on a top-level function")
    return tools


def _describe(path: str, filename: str, error: BaseException) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
    message = str(error)
    if isinstance(error, SyntaxError) and error.filename == filename:
        lines, message = [error.lineno], error.msg
    return f"{path}{f', line {lines[-1]}' if lines and lines[-1] else ''}: {type(error).__name__}: {message}"
