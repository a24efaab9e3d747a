"""What `preload` brings, and how a template starts. Each test has a runtime of its own."""

import os
import sys
from importlib.machinery import PathFinder

import pytest

from dsh_sched import SandboxConfig
from programs.bench import kind_of, open_bench


def install(site, name, files, requires=()):
    record = {**files, f"{name}-1.dist-info/METADATA": "".join([f"Name: {name}\nVersion: 1\n", *requires])}
    record[f"{name}-1.dist-info/direct_url.json"] = "{}"
    for path, text in {**record, f"{name}-1.dist-info/RECORD": "".join(f"{path},,\n" for path in record)}.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)


async def test_a_package_brings_its_data_its_requirements_and_its_extras_and_nothing_else(tmp_path, monkeypatch):
    requires = [f"Requires-Dist: {line}\n" for line in ("needed>=1", 'wanted; extra == "x"', 'tester; extra == "test"')]
    lazy = "import importlib.metadata as m, importlib.resources as r\n"
    lazy += "value = [r.files('main').joinpath('d.txt').read_text(), m.version('the-main')]"
    install(tmp_path, "the_main", {"main/__init__.py": "", "main/lazy.py": lazy, "main/d.txt": "data"}, requires)
    for name in ("needed", "wanted", "tester", "unrelated"):
        install(tmp_path, name, {f"{name}.py": ""})
    install(tmp_path, "needed", {"needed.py": "", "notes/x.pth": ""})  # The user too has a folder of that name.
    for path in ("main/stray.txt", "own/__init__.py", "own/table.csv", "own/.env", "beside.txt", "notes/__init__.py"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    async with open_bench(sandbox=SandboxConfig(preload=["the-main", "own"], max_sub_calls=1)) as bench:
        assert await bench.value("import needed, wanted\nfrom main import lazy\nreturn lazy.value") == ["data", "1"]
        for name in ("tester", "unrelated"):
            assert "was refused" in (await bench.run(f"import {name}")).text
        code = f"import os\nreturn [n for *_, names in os.walk({str(tmp_path)!r}) for n in names if '.pyc' not in n]"
        expected = [
            "needed.py",
            "wanted.py",
            "__init__.py",
            "lazy.py",
            "d.txt",
            "__init__.py",
            *["METADATA"] * 3,
        ]
        assert sorted(await bench.value(code)) == sorted(expected)


async def test_a_package_that_only_an_import_hook_finds_can_be_preloaded(tmp_path, monkeypatch):
    """As after an editable install by setuptools."""
    (tmp_path / "hooked").mkdir()
    (tmp_path / "hooked/__init__.py").write_text("")
    (tmp_path / "hooked/lazy.py").write_text("value = 3")

    class Hook:
        def find_spec(self, name, path, target=None):
            return PathFinder.find_spec(name, [str(tmp_path)]) if name == "hooked" else None

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, Hook()])
    async with open_bench(sandbox=SandboxConfig(preload=["hooked"])) as bench:
        assert await bench.value("import hooked.lazy\nreturn hooked.lazy.value") == 3


async def test_an_import_between_the_fork_and_the_program_works(tmp_path, monkeypatch):
    """No host answers yet, and some versions of Python import as they seed a generator."""
    (tmp_path / "eager.py").write_text("import os\nos.register_at_fork(after_in_child=lambda: __import__('this'))")
    monkeypatch.syspath_prepend(tmp_path)
    async with open_bench(sandbox=SandboxConfig(preload=["eager"])) as bench:
        assert await bench.value("return 1") == 1


@pytest.fixture
def python_that_needs_a_library(tmp_path, monkeypatch):
    """Stands for a build whose libpython the loader finds only by the variable."""
    script = tmp_path / "python"
    script.write_text(
        f'#!/bin/sh\ncase "$LD_LIBRARY_PATH" in *{tmp_path}) exec "{sys.executable}" "$@";; esac\n'
        "echo 'libpython.so: cannot open shared object file' >&2\nexit 127\n"
    )
    script.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(script))


async def test_a_python_that_needs_its_library_path_starts(python_that_needs_a_library, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{os.environ.get('LD_LIBRARY_PATH', tmp_path)}:{tmp_path}")
    async with open_bench() as bench:
        assert await bench.value("return 1") == 1


@pytest.mark.loops
async def test_a_failed_start_quotes_its_cause(python_that_needs_a_library):
    async with open_bench() as bench:
        result = await bench.run("return 1")
    assert kind_of(result) == "sandbox-unavailable"
    assert "code 127: libpython.so: cannot open shared object file" in result.text
