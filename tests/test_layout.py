"""Imports point one way, edges use the public API alone, privacy is kept, and the core needs no extra."""

import ast
import graphlib
import importlib.util
import pathlib
import subprocess
import sys

import pytest

import dsh_sched

ROOT = pathlib.Path(__file__).parent.parent
PACKAGE = ROOT / "src" / "dsh_sched"
EDGES = ["cli", "integrations", "mcp", "providers", "testing", "workspace", "policies"]
FRONTS = ["aio", "log", "store"]  # They export parts of the core.
CORE = ["runtime", "ptc", "durable", "scheduler", "pipeline", "log", "tools", "schema", "stores", "values", "backends"]
# The kit listens to the core's own events. Three policies do what no listener could, as `runtime/inherited.py` says.
# The workspace must know the runtime's own files, and what an agent was shown.
MAY_USE_THE_CORE = (
    "testing/",
    "policies/_errors.py",
    "policies/_limit.py",
    "policies/_redact.py",
    "workspace/_host.py",
)


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts[1:]).removesuffix(".__init__")


MODULES = {module_name(path): path for folder in ("src", "sandbox") for path in sorted((ROOT / folder).rglob("*.py"))}
TREES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in MODULES.values()}


def imports_of(path):
    """Each dotted name that the file imports, also lazily or for types alone."""
    package = ".".join(path.relative_to(ROOT).parts[1:-1])
    for node in ast.walk(TREES[path]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports_under(folder):
    return [(path, name) for path in TREES if path.is_relative_to(folder) for name in imports_of(path)]


def own_imports(layer):
    for path, name in imports_under(PACKAGE / layer):
        first, *rest = name.split(".")
        if first == "dsh_sched":
            yield path, rest


def test_every_package_has_a_place_in_the_order():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == {*EDGES, *FRONTS, "_core"}
    assert {path.parent.name for path in PACKAGE.glob("_core/*/__init__.py")} == set(CORE)


@pytest.mark.parametrize("layer", CORE)
def test_the_core_imports_only_downwards(layer):
    allowed = [["_core", below] for below in CORE[CORE.index(layer) :]]
    assert [(path.name, parts) for path, parts in own_imports(f"_core/{layer}") if parts[:2] not in allowed] == []


@pytest.mark.parametrize("layer", EDGES)
def test_an_edge_imports_only_public_names_from_below(layer):
    def is_allowed(path, parts):
        if not parts or parts[0] == layer or parts[0] in (*dsh_sched.__all__, "__version__"):
            return True
        if parts[0] == "_screening":  # Redaction must reach a file's bytes before a tool cuts them.
            return layer in ("policies", "workspace")
        if parts[0] == "_core":
            return path.relative_to(PACKAGE).as_posix().startswith(MAY_USE_THE_CORE)
        if (layer, parts[0]) == ("integrations", "providers"):  # What is sent to a model is written only there.
            return True
        if parts[0] not in [*EDGES[EDGES.index(layer) :], *FRONTS]:
            return False
        return len(parts) == 1 or parts[1] in importlib.import_module(f"dsh_sched.{parts[0]}").__all__

    assert [(path.name, parts) for path, parts in own_imports(layer) if not is_allowed(path, parts)] == []


def test_no_imports_form_a_circle():
    def module_of(name):
        return name if name in MODULES else name.rpartition(".")[0]

    graph = {name: {module_of(imported) for imported in imports_of(path)} for name, path in MODULES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("dsh_sched._core.pipeline.call") < order.index("dsh_sched._core.runtime.scopes")


def test_only_the_back_ends_know_of_an_event_loop():
    loops = {"trio", "asyncio", "anyio"}
    knowing = {path.parent.name for path, name in imports_under(PACKAGE / "_core") if name.partition(".")[0] in loops}
    assert knowing == {"backends"}


def private_names(tree):
    """Those that a module defines, and those that it reads from anything but ``self``."""
    defined, read = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            (defined if ast.unparse(node.value) == "self" else read).add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.level and node.module:
            read.update(alias.name for alias in node.names)
    return [{name for name in names if name.startswith("_") and not name.endswith("__")} for names in (defined, read)]


def test_no_module_reads_the_private_names_of_another():
    names = {path: private_names(tree) for path, tree in TREES.items()}
    ours = set().union(*(defined for defined, _ in names.values())) - {
        "_asdict",
        "_fields",
        "_replace",
    }  # Public in named tuples.
    patches_other_libraries = (PACKAGE / "testing", ROOT / "sandbox")
    trespasses = {
        path.relative_to(ROOT).as_posix(): sorted(read & ours - defined)
        for path, (defined, read) in names.items()
        if read & ours - defined and not any(map(path.is_relative_to, patches_other_libraries))
    }
    assert trespasses == {}


def test_the_child_imports_nothing_of_the_host():
    names = {name.partition(".")[0] for _, name in imports_under(ROOT / "sandbox" / "dsh_sandbox")}
    assert "RestrictedPython" in names
    assert not names & {"dsh_sched", "trio"}


def test_importing_the_package_loads_no_extra_and_no_slow_library():
    code = "import sys, dsh_sched; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "trio" in loaded
    slow = {"mcp", "openai", "anthropic", "pydantic", "rich", "jsonschema", "RestrictedPython", "sqlite3", "psycopg"}
    assert not loaded & slow
