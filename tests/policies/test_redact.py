"""Nothing that matches gets past `redact`, in whichever part of a result, or piece of a file, it is."""

import base64
import gzip
import json
import re
from typing import Any

import pytest

from dsh_sched import Accept, Deny, ImageBlock, ToolCall, ToolError, ToolRunContext, UserMessage, tool
from dsh_sched.policies import redact, show_errors, spill
from dsh_sched.workspace import workspace_tools
from loops import open_runtime

KEY = "sk-Zq81Vb7TnX44"
STARS = "*" * len(KEY)
PEM = "-----BEGIN KEY-----\nZq81Vb7T\nnX44nX44\n-----END KEY-----"
PATTERNS = [r"\bsk-[A-Za-z0-9]{12}", r"(?s)-----BEGIN KEY-----.*?-----END KEY-----", re.compile(r"\b\d{16}\b")]
ENCODINGS = "utf-8 utf-8-sig latin-1 cp850 utf-16 utf-16-le utf-16-be utf-32 utf-32-be cp037 gb18030"
PICTURE = ImageBlock("image/png", b"pixels")


@tool
async def echo(value: Any) -> Any:
    return value


def giving(value, **options):
    async def give() -> Any:
        return value

    return tool(give, **options)


async def result_of(definition, **options):
    async with open_runtime() as runtime:
        runtime.register(definition)
        redact(runtime, PATTERNS, **options)
        return await runtime.execute(ToolCall("c", definition.name))


def program(code):
    return ToolCall("p", "run_code", {"description": "A test", "code": code})


@pytest.mark.loops
async def test_a_value_is_redacted_in_strings_keys_and_numbers_and_its_text_follows():
    value = {
        "note": f"line\n{KEY}",
        KEY: 1,
        KEY[:-1] + "5": 2,
        "card": 4242424242424242,
        "pem": PEM.split("\n"),
        "n": 7,
    }
    result = await result_of(giving(value))
    blank_pem = re.sub(".", "*", PEM).split("\n")
    expected = {"note": f"line\n{STARS}", STARS: 1, f"{STARS} (3)": 2, "card": "*" * 16, "pem": blank_pem, "n": 7}
    assert result.value == json.loads(result.text) == expected


@pytest.mark.loops
async def test_a_large_value_is_redacted():
    result = await result_of(giving([{"n": n, "key": KEY} for n in range(20_000)]))
    assert result.value[-1] == {"n": 19_999, "key": STARS}
    assert "Zq81" not in result.text


async def test_a_tool_that_cuts_or_rewrites_its_value_renders_the_redacted_one():
    options = {"render": lambda args, value: value[:10], "presentation_meta": lambda args, value: value[::-1]}
    result = await result_of(giving(KEY, **options))
    assert (result.text, result.meta) == ("*" * 10, STARS)
    result = await result_of(giving(4242424242424242, render=lambda args, value: f"{value:,d}"))
    assert (result.is_error, result.text) == (False, "*" * 16)


@pytest.mark.loops
async def test_errors_meta_contexts_progress_and_refusals_are_redacted_for_all_who_look():
    @tool
    async def fail(ctx: ToolRunContext) -> None:
        ctx.progress(f"using {KEY}")
        ctx.defer_context(UserMessage(f"it was {KEY}", source={"key": KEY}))
        raise ToolError(f"bad {KEY}", code="BAD_KEY", reason=KEY, meta={"key": KEY})

    @tool
    async def crash() -> None:
        raise OSError(KEY)

    async def refuse(execution, next):
        return Deny(f"not with {KEY}") if execution.name == "echo" else await next()

    async def review(execution, result, next):
        seen.append(result)
        return await next()

    log, seen = [], []
    async with open_runtime(mode="both") as runtime:
        for definition in (fail, crash, echo):
            runtime.register(definition)
        show_errors(runtime, OSError)
        redact(runtime, PATTERNS)
        runtime.on("tools/pre-execute", refuse)
        runtime.on("tools/post-execute", review, prepend=True)
        runtime.on("tools/activity", seen.append)
        catching = "try:\n    await tools.fail()\nexcept ToolCallError as e:\n    return [e.code, list(e.message)]"
        calls = [ToolCall("", "fail"), ToolCall("", "crash"), ToolCall("", "echo", {"value": 1}), program(catching)]
        results = (await runtime.agent("a", log=log).run_batch(calls)).results
    assert "Zq81" not in repr([results, log, seen])
    assert all(STARS in result.text for result in results[:3])
    assert results[3].value["result"] == ["BAD_KEY", list(f"bad {STARS}")]
    assert f"using {STARS}" in repr(seen)


async def test_what_a_listener_or_a_hook_adds_is_redacted_too():
    async def add(execution, result, next):
        return Accept(value=[KEY], additional_contexts=[UserMessage(KEY)])

    async with open_runtime() as runtime:
        runtime.register(giving("", finalize_content=lambda execution, result: f"{result.text} {KEY}"))
        runtime.on("tools/post-execute", add)
        agent = runtime.agent("a")
        dispose = redact(agent, PATTERNS)
        result = await agent.execute(ToolCall("", "give"))
        assert (result.value, "Zq81" in repr(result)) == ([STARS], False)
        assert (await runtime.execute(ToolCall("", "give"))).value == [KEY]
        dispose()
        assert (await agent.execute(ToolCall("", "give"))).value == [KEY]


async def test_what_a_program_prints_shows_or_raises_is_redacted():
    async with open_runtime(mode="ptc") as runtime:
        redact(runtime, PATTERNS)
        for code in ("print(key)", "key", "return {'k': 'a\\n' + key}", "raise ValueError(key)"):
            result = await runtime.execute(program(f"key = 'sk-' + {KEY[3:][::-1]!r}[::-1]\n{code}"))
            assert (STARS in result.text, "Zq81" in repr(result)) == (True, False), code


async def test_spill_stores_and_pages_only_what_is_redacted(tmp_path):
    async with open_runtime() as runtime:
        runtime.register(giving("", project_content=lambda execution, result: f"{KEY} " * 500))
        spill(runtime, max_chars=1000, directory=tmp_path)
        redact(runtime.agent("other"), ["unused"])
        agent = runtime.agent("a")
        redact(agent, PATTERNS)
        assert "Zq8" not in (await agent.execute(ToolCall("", "give"))).text
    assert [path.read_text() for path in tmp_path.iterdir()] == [f"{STARS} " * 500]


async def test_an_image_is_withheld_unless_it_is_allowed():
    definition = giving("", render=lambda args, value: [PICTURE])
    assert "image was withheld" in (await result_of(definition)).text
    assert list((await result_of(definition, allow=["image"])).content) == [PICTURE]


async def test_declared_base64_is_searched_as_bytes_and_withheld_if_they_are_binary():
    def file(data):
        return {"encoding": "base64", "content": base64.b64encode(data).decode(), "name": "a"}

    assert (await result_of(giving(file(f"é {KEY}".encode())))).value == file(f"é {STARS}".encode())
    packed = file(gzip.compress(KEY.encode()))
    assert (await result_of(giving(packed))).error.info.code == "WITHHELD"
    assert (await result_of(giving(packed), allow=["binary"])).value == packed


@pytest.mark.parametrize(
    ("patterns", "allow", "error"),
    [
        (KEY, (), TypeError),
        ([], (), ValueError),
        ([f"{KEY}("], (), ValueError),
        ([KEY.encode()], (), TypeError),
        ([re.compile(KEY.encode())], (), TypeError),
        ([KEY], "image", ValueError),
        ([KEY], ["pdf"], ValueError),
    ],
)
async def test_bad_options_are_refused_without_quoting_a_pattern(patterns, allow, error):
    async with open_runtime() as runtime:
        with pytest.raises(error) as caught:
            redact(runtime, patterns, allow=allow)
    assert KEY not in str(caught.value)


# Files.


@pytest.fixture
async def runtime(tmp_path):
    async with open_runtime(mode="both") as runtime:
        for definition in workspace_tools(tmp_path, write=True, files=True):
            runtime.register(definition)
        yield runtime


async def call(scope, name, **arguments):
    return await scope.execute(ToolCall("", name, arguments))


async def bytes_read(scope, name):
    """Hexadecimal gets past the patterns, so this is what the program itself had."""
    result = await scope.execute(program(f"return open({name!r}, 'rb').read().hex(' ')"))
    return result.text if result.is_error else bytes.fromhex(result.value["result"])


async def test_a_program_reads_a_file_redacted_and_otherwise_whole_in_any_encoding(runtime, tmp_path):
    redact(runtime, PATTERNS)
    text = f"name|ville\r\nZoé|Orléans\r\nkey = {KEY}\r\n"
    for codec in ENCODINGS.split():
        for end in ("", "\0"):
            (tmp_path / "a.txt").write_bytes((text + end).encode(codec))
            assert await bytes_read(runtime, "a.txt") == (text.replace(KEY, STARS) + end).encode(codec), codec


@pytest.mark.parametrize(
    ("secret", "codecs"),
    [("пароль", "utf-8 cp1251 koi8-r cp866 utf-16 utf-16-le"), ("秘密鍵", "shift_jis euc_jp gb18030")],
)
async def test_a_pattern_in_another_script_holds_in_its_encodings(runtime, tmp_path, secret, codecs):
    redact(runtime, [secret])
    for codec in codecs.split():
        (tmp_path / "a.txt").write_bytes(f"a {secret} b\n".encode(codec))
        data = await bytes_read(runtime, "a.txt")
        assert re.fullmatch(r"a \*+ b\n", data.decode(codec)), codec


async def test_a_file_is_withheld_if_a_match_has_no_bytes_of_its_own(runtime, tmp_path):
    redact(runtime, ["秘密"])
    (tmp_path / "a.txt").write_bytes("この秘密鍵".encode("iso2022_jp"))
    assert "withheld" in await bytes_read(runtime, "a.txt")


async def test_no_page_window_or_codec_gives_a_piece_of_a_match(runtime, tmp_path):
    redact(runtime, PATTERNS)
    (tmp_path / "a.txt").write_text(f"first\n{PEM}\n{KEY} {'.' * 90} needle {'.' * 900}\n")
    results = [
        await call(runtime, "read_file", path="a.txt", offset=3, limit=1),
        await call(runtime, "grep", pattern="needle"),
        await call(runtime, "grep", pattern="^Zq81|sk-Z"),
        await call(runtime, "edit_file", path="a.txt", old="Zq81Vb7X\nnX44nX44", new=""),
    ]
    assert (results[0].value["text"], len(results[1].value["matches"])) == ("********\n", 1)
    assert results[2].value["matches"] == []
    assert not re.search("Zq81|nX44", repr(results))
    scrambled = await call(runtime, "read_file", path="a.txt", encoding="cp037")
    assert b"Zq81" not in scrambled.value["text"].encode("cp037")


async def test_a_match_across_the_parts_of_a_large_file_is_redacted(runtime, tmp_path):
    redact(runtime, PATTERNS)
    before = 8 * 2**20 - 6
    (tmp_path / "a.txt").write_text(f"{'.' * before}{KEY}{'.' * 100_000}")
    result = await runtime.execute(program("return open('a.txt').read().strip('.')"))
    assert result.value["result"] == STARS


async def test_a_binary_file_is_withheld_unless_it_is_allowed(runtime, tmp_path):
    packed = gzip.compress(KEY.encode() * 9)
    for name, data in {"a.gz": packed, "b.gz": b"text\n" * 99 + packed, "c.pdf": b"%PDF-1.4\n9jqo^"}.items():
        (tmp_path / name).write_bytes(data)
        strict, lenient = runtime.agent(f"strict {name}"), runtime.agent(f"lenient {name}")
        redact(strict, PATTERNS)
        redact(lenient, PATTERNS, allow=["binary"])
        assert re.search("PermissionError.*withheld", await bytes_read(strict, name))
        assert await bytes_read(lenient, name) == data


async def test_the_real_text_is_never_overwritten_or_moved_as_asterisks(runtime, tmp_path):
    redact(runtime, PATTERNS)
    text = f"port = 1\nkey = {KEY}\n"
    (tmp_path / "a.txt").write_text(text)
    rewrite = "text = open('a.txt').read()\nopen('a.txt', 'w').write(text.replace('1', '2'))"
    assert (await runtime.execute(program(rewrite))).is_error
    read = await call(runtime, "read_file", path="a.txt")
    assert (await call(runtime, "write_file", path="a.txt", content=read.value["text"])).is_error
    assert (await call(runtime, "edit_file", path="a.txt", old="sk-", new="xx-")).is_error
    assert (await call(runtime, "edit_file", path="a.txt", old="key = ", new="key = x")).is_error
    assert (tmp_path / "a.txt").read_text() == text
    assert not (await call(runtime, "edit_file", path="a.txt", old="port = 1", new="port = 22")).is_error
    await runtime.execute(program("import os\nos.rename('a.txt', 'b.txt')"))
    assert text.replace("= 1", "= 22") in [path.read_text() for path in tmp_path.iterdir()]


@pytest.mark.parametrize("pattern", [r"^PW=\w+$", r"(?m)^PW=.*", r"\APW=\w+\Z", re.compile(r"^pw=\w+$", re.I)])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
async def test_anchors_stand_for_the_ends_of_a_line_wherever_a_pattern_is_applied(tmp_path, pattern, ending):
    text = ending.join(["PW=hunter1", "a PW=shown", "", "PW=hunter2", "PW=hunter3"])
    async with open_runtime() as runtime:
        for definition in (echo, *workspace_tools(tmp_path, files=True)):
            runtime.register(definition)
        redact(runtime, [pattern])
        values = [(await runtime.execute(ToolCall("", "echo", {"value": text}))).value]
        for codec in ("utf-8", "utf-8-sig", "utf-16"):
            (tmp_path / "f").write_bytes(text.encode(codec))
            read = await runtime.execute(ToolCall("", "read_file", {"path": "f", "encoding": codec}))
            values.append(read.value["text"])
    for value in values:
        assert "hunter" not in value
        assert value == re.sub(r"PW=hunter\d", "*" * 10, text) or (ending, pattern) == ("\r", r"(?m)^PW=.*")


async def test_what_a_listener_adds_is_redacted_before_it_is_spilled_or_logged(tmp_path):
    added = f"{KEY} " * 200

    async def add_to_result(execution, result, proceed):
        return Accept(content=added)

    async def add_to_log(dispatch, proceed):
        return added

    async with open_runtime(mode="both", log=tmp_path / "log.jsonl") as runtime:
        runtime.register(echo)
        runtime.on("tools/post-execute", add_to_result)
        runtime.on("tools/ptc-dispatch-log", add_to_log)
        redact(runtime, PATTERNS)
        spill(runtime, max_chars=1000, directory=tmp_path)
        assert "sk-" not in (await runtime.execute(program("await tools.echo(value=1)"))).text
    assert [path.read_text() for path in tmp_path.glob("*.txt")] == [f"{STARS} " * 200] * 2
    assert "sk-Z" not in (tmp_path / "log.jsonl").read_text()


@pytest.mark.parametrize(("pattern", "cause"), [("\bsk-[a-z]+", "backspace"), ("sk-[a-z]+\r", "carriage return")])
async def test_a_pattern_that_a_slip_would_keep_from_matching_is_refused(pattern, cause):
    async with open_runtime() as runtime:
        with pytest.raises(ValueError, match=cause):
            redact(runtime, [pattern])
