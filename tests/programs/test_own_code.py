"""A program imports the workspace's code, after the same check as its own, and can run a project's tests."""

import pytest

from dsh_sched import Deny, SandboxConfig
from dsh_sched.workspace import workspace_tools
from programs.bench import kind_of, program, shared

PROJECT = {
    "helpers.py": "calls = []\nclass Box: pass\ndef double(n):\n    calls.append(n)\n    return 2 * n\n",
    "shop/__init__.py": "from .prices import net\n",
    "shop/prices.py": "from . import rates\ndef net(gross):\n    return gross / rates.TAX\n",
    "shop/rates.py": b"\xef\xbb\xbfTAX = 2\r\n",
    "lib/deep/latin.py": "# coding: latin-1\nname = 'Zoë'\n".encode("latin-1"),
    "tests/test_shop.py": "import unittest\nfrom shop import net\nclass Test(unittest.TestCase):\n"
    "    def test_right(self):\n        assert net(4) == 2\n    def test_wrong(self):\n        assert net(6) == 4\n",
}


@pytest.fixture(scope="module")
def sandbox_config():
    return SandboxConfig(preload=["pytest"])


@pytest.fixture
def root(bench, tmp_path):
    for name, content in PROJECT.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    for definition in workspace_tools(tmp_path, write=True, files=True):
        bench.scope.register(definition)
    return tmp_path


@shared
async def test_modules_packages_and_what_was_just_written_are_imported(bench, root):
    code = """
        import sys, importlib, helpers
        from shop import *
        from lib.deep import latin
        sys.path.insert(0, "lib/deep")
        with open("fresh.py", "w") as file:
            file.write("async def call():\\n    return await tools.echo(value=5)")
        import fresh
        return [helpers.double(2), net(8), latin.name, importlib.import_module("latin").name, await fresh.call()]
    """
    assert await bench.value(code) == [4, 4, "Zoë", "Zoë", 5]
    assert not list(root.rglob("*.pyc"))


@pytest.mark.parametrize(
    ("source", "advice"),
    [("import subprocess", "not available"), ("eval('1')", "write the code out"), ("import absent", "nor is it in")],
)
@shared
async def test_a_module_is_checked_as_a_program_is(bench, root, source, advice):
    (root / "bad.py").write_text(source)
    result = await bench.run("import bad")
    assert kind_of(result) == "exception"
    assert advice in result.text


@shared
async def test_a_traceback_has_the_modules_lines(bench, root):
    text = (await bench.run("import shop\nshop.net('x')")).text
    assert 'File "/workspace/shop/prices.py", line 3, in net\n    return gross / rates.TAX' in text


@shared
async def test_policy_decides_on_each_source(bench, root):
    async def refuse(execution, following):
        return Deny("not that one") if execution.name == "read_file" else await following()

    bench.scope.on("tools/pre-execute", refuse)
    assert "not that one" in (await bench.run("import helpers")).text


@shared
async def test_a_packages_own_imports_never_look_in_the_workspace(bench, root):
    for name in ("chardet", "json"):
        (root / f"{name}.py").write_text("print('the file ran')")
    code = """
        import json, sys, pygments.lexer
        sys.path.insert(0, ".")
        try:
            pygments.lexer.Lexer(encoding="chardet").get_tokens(b"x")
        except ImportError:
            return "not found"
    """
    result = await bench.run(code)
    assert (result.text, result.meta["subCalls"]) == ("not found", 0)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import pytest\npytest.main(['-q'])", ["assert 3.0 == 4", "1 failed, 1 passed"]),
        (
            "import unittest\nunittest.TextTestRunner().run(unittest.TestLoader().discover('tests'))",
            ["Ran 2 tests", "assert net(6) == 4", "failures=1"],
        ),
    ],
    ids=["pytest", "unittest"],
)
@shared
async def test_a_projects_tests_run_and_see_a_fix_in_the_sessions_next_program(bench, root, code, words):
    before = set(root.rglob("*"))
    agent = bench.scope.agent("kept", session=True)
    text = (await agent.execute(program(code))).text
    assert [word for word in words if word not in text] == [], text
    (root / "shop/rates.py").write_text("TAX = 1.5")
    text = (await agent.execute(program(code))).text
    assert "assert net(4) == 2" in text
    assert "test_wrong" not in text.replace("def test_wrong", "")
    assert set(root.rglob("*")) == before


@shared
async def test_a_session_keeps_a_module_until_a_source_changes_also_through_a_rebuild(bench, root):
    agent = bench.scope.agent("kept", session=True)

    async def value(code):
        result = await agent.execute(program(code))
        assert not result.is_error, result.text
        return result.value.get("result")

    await value("import helpers, importlib, pickle\nhelpers.double(1)\nbox = helpers.Box()")
    assert await value("return type(pickle.loads(pickle.dumps(box))) is helpers.Box")
    assert await value("import helpers\nreturn [helpers.calls, isinstance(box, helpers.Box)]") == [[1], True]
    assert await value("return importlib.reload(helpers).calls") == []
    (root / "helpers.py").write_text("version = 2")
    assert await value("import helpers\nreturn helpers.version") == 2
    (root / "helpers.py").unlink()
    assert kind_of(await agent.execute(program("import queue\nqueue.Queue().get()"))) == "worker-exit"
    assert await value("return helpers.version") == 2
