"""What a program has besides tools: packages, files and budgets, and the prompt's words for them."""

from collections.abc import Mapping
from typing import Literal

from ..tools.definition import ToolDefinition
from .config import SandboxConfig
from .preload import modules_of

_NO_FILES = "/tmp is private. Other files, the network and processes are out of reach, except through tools."
_FILES = (
    "The working directory is /workspace{}: open, pathlib, shutil, sqlite3 and packages work there as usual, and its "
    ".py files can be imported. /tmp is private. There are no other files, network or processes, except through tools."
)


def file_access(tools: Mapping[str, ToolDefinition]) -> Literal["none", "read", "write"]:
    """What a program's ``open`` can do. The tools of ``workspace_tools(files=True)`` are known by their parameters."""

    def has(name: str, *parameters: str) -> bool:
        return name in tools and all(each in tools[name].parameters.get("properties", ()) for each in parameters)

    if has("write_file", "encoding", "action", "expect"):
        return "write"
    return "read" if has("read_file", "encoding", "part") else "none"


def describe_environment(tools: Mapping[str, ToolDefinition], config: SandboxConfig) -> list[str]:
    """The prompt's points, each on one line."""
    modules = modules_of(config.preload)
    packages = f", and {', '.join(modules)} and their dependencies" if modules else ""
    access = file_access(tools)
    has_charts = any(name.partition(".")[0] in ("matplotlib", "seaborn") for name in modules)
    charts = "`plt.show()` shows you the open figures, as does a program's end, and " if has_charts else ""
    tests = " Run tests with `pytest.main([...])`." if "pytest" in modules and access != "none" else ""
    return [
        f"You can import most of the standard library{packages}; no other package.{tests} "
        "There is no eval, exec or compile (ast.parse checks syntax), and no globals, locals or os.environ. "
        "Thread pools run their work in turn.",
        _NO_FILES if access == "none" else _FILES.format(" (read-only)" * (access == "read")),
        f"{charts}`show_image(bytes_or_path)` shows you a picture.",
        f"A program has {config.cpu_ms / 1000:g} s of CPU time, {config.wall_ms / 1000:g} s in all, "
        f"and {config.memory_mb} MB of memory. Local time is UTC.",
    ]
