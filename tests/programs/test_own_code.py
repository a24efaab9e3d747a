"""Preloading code that no installer recorded serves its modules, and nothing that lies beside them."""

import pytest

from dsh_sched import SandboxConfig
from programs.bench import kind_of, open_bench

PROJECT = {
    "myapp/__init__.py": "",
    "myapp/settings.py": "KEY = 'tweet'",
    "myapp/key.pem": "tweet",
    "myapp/units.py": "FACTOR = 2",
    "myapp/helpers/__init__.py": "import shared.used\nfrom myapp import units",
    "myapp/helpers/lazy.py": "from myapp.units import FACTOR\nvalue = 3 * FACTOR",
    "myapp/helpers/deep/more.py": "value = 4",
    "myapp/helpers/token.json": "tweet",
    "myapp/helpers/lazy.py.bak": "tweet",
    "myapp/helpers/old-copy/settings.py": "tweet",
    "myapp/rates.csv": "1,2",
    "myapp/pages/a.html": "<p>",
    "myapp/pages/.env": "tweet",
    "shared/used.py": "",
    "shared/unused.py": "KEY = 'tweet'",
    "config/__init__.py": "KEY = 'tweet'",
}
MODULES = {
    "myapp/__init__.py",
    "myapp/units.py",
    "myapp/helpers/__init__.py",
    "myapp/helpers/lazy.py",
    "myapp/helpers/deep/more.py",
    "shared/used.py",
}
EDITABLE = {"myapp.egg-info/PKG-INFO": "Name: myapp\nVersion: 1\n", "myapp.egg-info/top_level.txt": "myapp\nconfig\n"}
READ_ALL = """
    readable = []
    for path in {paths!r}:
        try:
            open({root!r} + "/" + path).read()
            readable.append(path)
        except FileNotFoundError:
            pass
    return readable
"""


def plant(root, files, monkeypatch):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    monkeypatch.syspath_prepend(root)


async def readable(bench, root):
    return set(await bench.value(READ_ALL.format(paths=list(PROJECT), root=str(root))))


@pytest.mark.parametrize("metadata", [{}, EDITABLE], ids=["on the path", "editable"])
async def test_only_the_named_modules_and_what_they_imported_are_served(tmp_path, monkeypatch, metadata):
    plant(tmp_path, PROJECT | metadata, monkeypatch)
    async with open_bench(sandbox=SandboxConfig(preload=["myapp.helpers"])) as bench:
        assert await readable(bench, tmp_path) <= MODULES
        code = "from myapp.helpers import lazy\nfrom myapp.helpers.deep import more\nreturn [lazy.value, more.value]"
        assert await bench.value(code) == [6, 4]
        for module in ("myapp.settings", "shared.unused", "config"):
            result = await bench.run(f"from {module} import KEY\nreturn KEY")
            assert result.is_error
            assert "tweet" not in result.text


async def test_a_path_in_preload_is_served_and_is_no_name_to_import(tmp_path, monkeypatch):
    plant(tmp_path, PROJECT, monkeypatch)
    monkeypatch.chdir(tmp_path)
    config = SandboxConfig(preload=["myapp.helpers", "myapp/rates.csv", tmp_path / "myapp/pages"])
    monkeypatch.chdir("/")
    async with open_bench(sandbox=config) as bench:
        assert await readable(bench, tmp_path) - MODULES == {"myapp/rates.csv", "myapp/pages/a.html"}
        assert "rates.csv" not in bench.scope.sdk_prompt()


async def test_a_missing_path_is_named(tmp_path):
    async with open_bench(sandbox=SandboxConfig(preload=[tmp_path / "gone.csv"])) as bench:
        result = await bench.run("return 1")
    assert kind_of(result) == "sandbox-unavailable"
    assert "gone.csv" in result.text


async def test_a_package_of_the_system_has_no_record_and_still_brings_its_data(tmp_path, monkeypatch):
    site = tmp_path / "dist-packages"
    files = {"plot/__init__.py": "", "plot/font.ttf": "glyphs", "plot-1.egg-info/PKG-INFO": "Name: plot\nVersion: 1\n"}
    plant(site, files, monkeypatch)
    async with open_bench(sandbox=SandboxConfig(preload=["plot"])) as bench:
        assert await bench.value(f"return open({str(site / 'plot/font.ttf')!r}).read()") == "glyphs"
