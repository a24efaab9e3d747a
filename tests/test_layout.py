"""Imports point one way, edges use the public API alone, privacy is kept, and the core needs no extra."""

import ast
import graphlib
import importlib.util
import pathlib
import re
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
# Retry must know the attempts of earlier resumptions, and permissions must not add a second question to another's.
# The workspace must know the runtime's own files, and what an agent was shown.
MAY_USE_THE_CORE = (
    "testing/",
    "policies/_errors.py",
    "policies/_limit.py",
    "policies/_permissions.py",
    "policies/_redact.py",
    "policies/_retry.py",
    "workspace/_host.py",
)
# These modules of the core are formats and plumbing, which an edge would otherwise have to write a second time.
SHARED_WITH_EDGES = ("durable.answers", "schema.references", "stores.holding", "stores.index")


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
        if parts[0] == "_tool_names":
            return layer in ("policies", "cli")
        if parts[0] == "_core":
            is_shared = ".".join(parts[1:3]) in SHARED_WITH_EDGES
            return is_shared or path.relative_to(PACKAGE).as_posix().startswith(MAY_USE_THE_CORE)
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


PARTS = {"call", "arguments", "binding", "stop", "attempts"}


def holds_a_call(node):
    """Whether an expression is a call or one of its parts, going by the names that the core gives them."""
    name = node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""
    return name.lstrip("_") in {*PARTS, "sub_call", "parent", "above", "state"}


def test_a_call_and_its_parts_change_only_through_their_own_methods():
    from dsh_sched._core.pipeline import attempts, binding, call, call_arguments, stop

    fields = set()
    for module in (attempts, binding, call, call_arguments, stop):
        for node in ast.walk(TREES[pathlib.Path(module.__file__)]):
            if isinstance(node, ast.ClassDef) and node.name in ("Attempts", "Binding", "Call", "CallArguments", "Stop"):
                stored = (each for each in ast.walk(node) if isinstance(getattr(each, "ctx", None), ast.Store))
                fields |= {each.attr for each in stored if isinstance(each, ast.Attribute)}
    assert {"phase", "result", "definition", "scope", "count", "defaults"} <= fields
    writes = [
        f"{path.name}: {ast.unparse(node)}"
        for path, tree in TREES.items()
        if any("._core." in name for name in imports_of(path))
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
        if node.attr in fields and holds_a_call(node.value)
    ]
    assert writes == []


def test_only_the_scheduler_settles_or_parks_a_call():
    def callers_of(*names):
        return {
            path.name
            for path, tree in TREES.items()
            if path.is_relative_to(PACKAGE / "_core")
            for node in ast.walk(tree)
            if isinstance(node, ast.Call) and ast.unparse(node.func) in names
        }

    assert callers_of("call.settle", "call.finish", "life.BecameParked") == {"jobs.py"}


def test_the_diagram_of_a_calls_life_is_its_state_machine():
    from dsh_sched._core.pipeline.life import STEPS, Step

    page = (ROOT / "docs" / "design.md").read_text(encoding="utf-8")
    drawn = set(re.findall(r"^ +(\w+) --> (\w+)", page, re.MULTILINE))
    assert {step.__name__ for step in STEPS} == {step.__name__ for step in Step.__subclasses__()}
    assert drawn == {(before.name.lower(), step.phase.name.lower()) for step in STEPS for before in step.after}
