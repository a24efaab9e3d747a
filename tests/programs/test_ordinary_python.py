"""A program gives CPython's result, or a refusal that names the line and what to write instead."""

import json
import re
import sys
import textwrap

import pytest
import trio

from dsh_sched import SandboxConfig
from programs.bench import corpus, kind_of, open_bench, samples, shared

SCRIPTS = samples("language.txt") | samples("modules.txt")
BODIES = samples("asyncio.txt")
if sys.version_info >= (3, 14):
    del SCRIPTS["the default event loop"]  # CPython itself has none any more.
if sys.version_info >= (3, 12):
    SCRIPTS["type parameters"] = (
        "type Pair[T] = tuple[T, T]\nclass Box[T]: ...\ndef first[T](x: T) -> T: return x\n"
        "print(Pair[int], Pair.__value__, Box[int], first(1), first.__qualname__)"
    )


async def cpython(source):
    command = [sys.executable, "-I", "-S", "-X", "utf8", "-c", source]
    process = await trio.run_process(command, capture_stdout=True, env={"TZ": "UTC0"})
    assert process.stdout
    return process.stdout.decode().removesuffix("\n").split("\n")


async def printed(bench, source):
    result = await bench.run(source)
    assert not result.is_error, result.text
    return result.value["logs"]


@pytest.mark.parametrize("title", SCRIPTS)
@shared
async def test_a_script_prints_what_cpython_prints(bench, title):
    assert await printed(bench, SCRIPTS[title]) == await cpython(SCRIPTS[title])


@pytest.mark.parametrize("title", BODIES)
@shared
async def test_asyncio_behaves_as_in_cpython_at_the_top_level_and_under_run(bench, title):
    script = f"import asyncio\nasync def main():\n{textwrap.indent(BODIES[title], '    ')}\nasyncio.run(main())"
    assert await printed(bench, BODIES[title]) == await printed(bench, script) == await cpython(script)


@shared
async def test_a_refused_import_lists_the_modules_and_each_has_a_sample(bench):
    listed = re.search(r"imported: (.*)", (await bench.run("import socket")).text)[1].split(", ")
    assert set(listed) == {"asyncio", *" ".join(samples("modules.txt")).split()}
    assert await bench.value("".join(f"import {name}\n" for name in listed) + "return 1") == 1


@shared
async def test_mbpp_programs_pass_their_own_assertions(bench):
    problems = json.loads((corpus("mbpp") / "sanitized-mbpp.json").read_text())
    failures = {}
    for problem in problems:
        source = "\n".join(["pass", *problem["test_imports"], problem["code"], *problem["test_list"], "return 'ok'"])
        result = await bench.run(source)
        if result.is_error or result.value.get("result") != "ok":
            failures[problem["task_id"]] = result.text
    assert (len(problems), failures) == (427, {})


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("import subprocess", "use tools"),
        ("import numpy as np", "json"),
        ("from urllib.request import urlopen", "urllib.parse"),
        ("from urllib import request", "urllib.parse"),
        ("from pricing import discount", "These can be imported"),
        ("from . import sibling", "These can be imported"),
        ("from pathlib import Path; Path('x').exists()", "use tools"),
        ("import os; os.listdir('.')", "use tools"),
        ("import os; os.path.exists('x')", "use tools"),
        ("import os; os.environ", "use tools"),
        ("import sys; sys.stdin.read()", "use tools"),
        ("import io; io.open('x')", "use tools"),
        ("import sys; sys.stdout.buffer", "use print"),
        ("import os; os.path.relpath('a', '..')", "no working directory"),
        ("from tools import *", "await tools.name"),
        ("open('x')", "with tools"),
        ("input()", "put the data in the program"),
        ("eval('1')", "literal_eval"),
        ("exec('x = 1')", "write the code out"),
        ("globals()['x'] = 1", "dict"),
        ("locals()", "dict"),
        ("vars()", "dict"),
        ("object.__subclasses__()", "public attributes"),
        ("(lambda: 0).__globals__", "public attributes"),
        ("getattr(lambda: 0, '__glo' + 'bals__')", "public attributes"),
        ("__import__('json')", "write `import"),
        ("yield 1", "return"),
        ("import threading; threading.Thread().start()", "use ThreadPoolExecutor"),
        ("from concurrent.futures import ProcessPoolExecutor as P; P()", "use ThreadPoolExecutor"),
        ("import json; json.loads(await tools.echo(value={}))", "drop json.loads"),
        ("(await tools.echo(value={'a': 1})).a", '["key"]'),
        ("tools.echo(value=1)", "await tools.echo"),
        ("print(tools.echo(value=1))", "await tools.echo"),
        ("tools.echo(value={})['a']", "await tools."),
        ("await tools.echo(value={})['a']", "(await tools."),
        ("for row in tools.echo(value=[]): pass", "await tools."),
        ("await tools.ecko()", "echo"),
        ("await echo(value=1)", "tools."),
        ("await tools.echo(1)", "key=value"),
        ("await tools.run_code(description='d', code='1')", "write the code in this program"),
    ],
)
@shared
async def test_a_refusal_names_the_line_and_what_to_write_instead(bench, line, advice):
    result = await bench.run(f"first = 1\n{line}\nlast = 3")
    assert kind_of(result) == "exception"
    assert re.search(r"[Ll]ine 2\b", result.text), result.text
    assert advice in result.text.replace(line, ""), result.text


@shared
async def test_nothing_of_a_program_runs_if_the_check_refuses_it(bench):
    result = await bench.run("await tools.echo()\nimport socket\neval('1')")
    assert re.findall(r"Line (\d)", result.text) == ["2", "3"]
    assert bench.logged("tool/ptc-dispatch-start") == []


@pytest.mark.parametrize(
    "source", ["x = 1\ndef f(:", "x = 1\n  y = 2", "x = 1\nbreak", "x = 1\nfrom __future__ import annotations"]
)
@shared
async def test_a_syntax_error_shows_its_line(bench, source):
    result = await bench.run(source)
    assert kind_of(result) == "exception"
    assert "line 2" in result.text
    assert source.splitlines()[1].strip() in result.text


@pytest.mark.parametrize(
    "source",
    [
        "\ufeffs = '''a\nb'''\nreturn s",
        "s = '''a\r\nb'''\r\n\r\nreturn s\r\n",
        "#!/usr/bin/env python\n# coding: latin-1\nreturn 'a\\nb'",
        "    s = 'a\\nb'\n    return s",
        "if True:\n\treturn 'a\\nb'\n  \n",
    ],
)
@shared
async def test_the_way_a_body_is_saved_or_indented_does_not_change_its_result(bench, source):
    assert await bench.value(source) == "a\nb"


@pytest.mark.parametrize("source", ["return '\0'", "return '\ud800'", "(" * 5000, "-" * 100_000 + "1"], ids=len)
@shared
async def test_source_that_cpython_cannot_compile_is_an_exception(bench, source):
    assert kind_of(await bench.run(source)) == "exception"


@shared
async def test_a_long_expression_that_cpython_compiles_runs(bench):
    source = f"print({' + '.join(['1'] * 900)})"
    assert await printed(bench, source) == await cpython(source)


@shared
async def test_nonlocal_reaches_the_top_level_as_in_a_function_body(bench):
    assert await bench.value("n = 0\ndef bump():\n    nonlocal n\n    n += 1\nbump()\nreturn n") == 1


@shared
async def test_tools_can_be_called_under_asyncio_run_beside_a_top_level_task(bench):
    code = """
        outer = asyncio.create_task(tools.hold(key="a"))
        await tools.started(key="a")
        async def main():
            await tools.release(key="a")
            return await asyncio.gather(tools.echo(value=1), tools.echo(value=2))
        return [asyncio.run(main()), await outer, await tools.echo(value=3)]
    """
    assert await bench.value(code) == [[1, 2], "a", 3]


@shared
async def test_a_main_that_was_never_awaited_is_pointed_out(bench):
    result = await bench.run("async def main():\n    await tools.echo()\nmain()")
    assert "never awaited" in result.text


@shared
async def test_each_run_has_random_numbers_of_its_own(bench):
    code = "import random, uuid\nreturn [random.random(), str(uuid.uuid4())]"
    draws = [draw for _ in range(4) for draw in await bench.value(code)]
    assert len(set(draws)) == 8


async def test_preload_adds_modules():
    async with open_bench(sandbox=SandboxConfig(preload=["attrs", "email.utils"])) as bench:
        code = """
            import attrs
            from email.utils import parseaddr
            return [repr(attrs.make_class("P", ["x"])(1)), parseaddr("A <a@b.example>")]
        """
        assert await bench.value(code) == ["P(x=1)", ["A", "a@b.example"]]
        assert "attrs" in bench.scope.sdk_prompt()
        assert "attrs" in (await bench.run("import socket")).text


async def test_a_preload_that_does_not_import_is_named():
    async with open_bench(sandbox=SandboxConfig(preload=["no_such_module"])) as bench:
        result = await bench.run("return 1")
    assert kind_of(result) == "sandbox-unavailable"
    assert "no_such_module" in result.text


@shared
async def test_a_name_that_is_both_global_and_nonlocal_is_refused(bench):
    result = await bench.run("n = 0\ndef f():\n    nonlocal n\ndef g():\n    global n")
    assert "line 5" in result.text
    assert "write global everywhere" in result.text


@shared
async def test_tasks_that_each_run_the_loop_all_finish(bench):
    code = """
        async def one(n):
            return asyncio.get_event_loop().run_until_complete(tools.echo(value=n))
        return await asyncio.gather(one(1), one(2), one(3))
    """
    assert await bench.value(code) == [1, 2, 3]


@shared
async def test_relpath_keeps_the_steps_above_the_working_directory(bench):
    source = "from os.path import relpath as r\nprint(r('../a'), r('../x/y', 'docs'), r(b'../../a', b'../b'))"
    assert await printed(bench, source) == ["../a ../../x/y b'../../a'"]
