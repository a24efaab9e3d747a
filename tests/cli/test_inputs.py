import json

import pytest

from dsh_sched import ToolCall, open_runtime, tool
from dsh_sched.cli.errors import InputError
from dsh_sched.cli.inputs import read_work

ENTRIES = [{"id": "a", "name": "echo", "arguments": {"text": "café"}}, {"id": "b", "name": "echo", "arguments": {}}]
CALLS = [ToolCall("a", "echo", {"text": "café"}), ToolCall("b", "echo", {})]
LINES = "\n".join(json.dumps(entry, ensure_ascii=False) for entry in ENTRIES)

FUNCTIONS = [
    {"id": e["id"], "type": "function", "function": {"name": e["name"], "arguments": json.dumps(e["arguments"])}}
    for e in ENTRIES
]
CHAT = {"role": "assistant", "content": None, "tool_calls": FUNCTIONS}
ITEMS = [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in FUNCTIONS]
OUTPUT = [{"type": "reasoning", "id": "r", "summary": []}, *ITEMS]
BLOCKS = [
    {"type": "text", "text": "Let me look."},
    *({"type": "tool_use", "id": e["id"], "name": e["name"], "input": e["arguments"]} for e in ENTRIES),
]


@tool
def echo(text: str = "") -> str:
    """Give the text back."""
    return text


async def calls_in(path):
    async with open_runtime() as runtime:
        runtime.register(echo)
        return read_work(path).calls(runtime)


FORMS = {
    "array": ENTRIES,
    "lines": LINES,
    "indented objects": "".join(json.dumps(entry, indent=2) for entry in ENTRIES),
    "BOM, CRLF and blank lines": ("\ufeff\n" + LINES.replace("\n", "\n\n") + "\n \n").replace("\n", "\r\n").encode(),
    "arguments as text": [{**entry, "arguments": json.dumps(entry["arguments"])} for entry in ENTRIES],
    "arguments left out": [ENTRIES[0], {"id": "b", "name": "echo"}],
    "chat message": CHAT,
    "chat completion": {"object": "chat.completion", "choices": [{"message": CHAT, "finish_reason": "tool_calls"}]},
    "chat tool_calls": FUNCTIONS,
    "response": {"object": "response", "status": "completed", "output": OUTPUT},
    "response output": OUTPUT,
    "response items as lines": "\n".join(map(json.dumps, ITEMS)),
    "anthropic message": {"type": "message", "role": "assistant", "content": BLOCKS, "stop_reason": "tool_use"},
    "anthropic content": BLOCKS,
}


@pytest.mark.parametrize("name", ["calls.json", "calls.txt"])
@pytest.mark.parametrize("form", FORMS)
async def test_every_form_gives_the_same_calls(write, form, name):
    assert await calls_in(write(name, FORMS[form])) == CALLS


async def test_a_missing_id_is_the_calls_number_and_a_numeric_one_is_kept(write):
    calls = await calls_in(write("c.json", [{"name": "echo", "id": 7}, {"name": "echo"}]))
    assert [call.call_id for call in calls] == ["7", "call_2"]


@pytest.mark.parametrize("name", ["p.py", "P.PY", "program"])
async def test_a_program_saved_on_windows_is_the_same_program(write, name):
    (call,) = await calls_in(write(name, b'\xef\xbb\xbf# note\r\nreturn """a\r\nb"""\r\n'))
    assert (call.name, call.arguments["code"]) == ("run_code", '# note\nreturn """a\nb"""\n')


async def test_a_py_file_is_a_program_even_if_it_starts_as_json_does(write):
    (call,) = await calls_in(write("p.py", "[print(n) for n in range(3)]"))
    assert call.name == "run_code"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "calls: it is empty"),
        ('{"name": "a"}\n{"name": oops}', "calls, line 2: not valid JSON: Expecting value at 'oops}'"),
        ('{"name": "a"}\n{"name": "b"\n', "line 2: not valid JSON: Expecting ',' delimiter at the end of the line"),
        ('[\n{"name": "a"},\n]', "line 2: JSON allows no comma before ]"),
        ('# mine\n{"name": "a"}', "line 1: JSON has no comments"),
        ('[\n{"name": "a"},\n\n{"name": "b", "args": {}}]', "line 4: unknown key 'args' in a call; did you mean 'argu"),
        ('[{"name": "a", "call_id": "x"}]', "did you mean 'id'"),
        ('[\n{"name": "a"},\n"b"]', "line 3: a call is an object"),
        ('{"name": "a"}\n{"id": "b"}', 'line 2: a call needs a "name"'),
        ('{"name": "a", "id": true}', '"id" must be a string, not true'),
        ('{"name": "a"}\n{"name": "a", "name": "b"}', "line 2: the key 'name' appears twice"),
        ("[" * 100_000, "nested too deeply"),
        ('{"name": "a"}\n{"name": "é"}'.encode("latin-1"), "line 2: this is not UTF-8"),
        (LINES.encode("utf-16"), "not UTF-8"),
        ('{"name": "a"}'.encode("utf-16-le"), "not UTF-8"),
        ({"role": "assistant", "content": "Done."}, "the message has no tool calls"),
        ({"role": "user", "content": "Hello"}, 'role "assistant"'),
        ([{"role": "user", "content": "Hello"}, CHAT], "several messages"),
        ([*ITEMS, ENTRIES[0]], "mixes function_call items"),
        ([*BLOCKS, *FUNCTIONS], "mixes tool_use items"),
        ({**CHAT, "tool_calls": [{"id": "a", "function": 5}]}, "calls: .*function"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_bad_input_is_refused_with_its_place_and_cause(write, content, message):
    with pytest.raises(InputError, match=message):
        await calls_in(write("calls", content))
