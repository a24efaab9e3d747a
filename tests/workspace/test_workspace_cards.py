import json

import pytest

from dsh_sched import (
    Accept,
    DiffResultView,
    FileDiff,
    GenericResultView,
    ReadFileLine,
    ReadResultView,
    SearchFileMatches,
    SearchLineMatch,
    SearchMatchesResultView,
    SearchPathsResultView,
    TerminalResultView,
    ToolResult,
    call_view,
    content_from_json,
    result_view,
)

CASES = [
    ("read_file", {"path": "a.py", "offset": 2, "limit": 1}, "generic",
     ReadResultView("a.py", 2, [ReadFileLine(2, "\ttwo:2:")], 3, lang="py")),
    ("read_file", {"path": "a.py", "offset": 9}, "generic", ReadResultView("a.py", 9, [], 3, lang="py")),
    ("glob", {"pattern": "*"}, "generic", SearchPathsResultView(["a.py"], False, 1)),
    ("glob", {"pattern": "none"}, "generic", SearchPathsResultView([], False, 0)),
    ("grep", {"pattern": "o"}, "generic", SearchMatchesResultView(
        [SearchFileMatches("a.py", [SearchLineMatch(1, "one"), SearchLineMatch(2, "\ttwo:2:")])], False, 2)),
    ("write_file", {"path": "b", "content": "x"}, "diff", DiffResultView([FileDiff("b", None, "x")], "Created b")),
    ("edit_file", {"path": "a.py", "old": "one", "new": "1"}, "diff",
     DiffResultView([FileDiff("a.py", "one", "1")], "Edited a.py")),
    ("shell", {"command": "echo hi; exit 2"}, "terminal", TerminalResultView(output="hi", exit_code=2)),
    ("shell", {"command": "kill -TERM $$"}, "terminal", TerminalResultView(output="", signal="SIGTERM")),
]  # fmt: skip


@pytest.mark.parametrize(("name", "arguments", "pending", "card"), CASES)
async def test_a_card_is_the_same_from_what_a_log_keeps(root, runtime, call, make, name, arguments, pending, card):
    make({"a.py": "one\n\ttwo:2:\nthree\n"})
    result, definition = await call(name, **arguments), runtime.get(name)
    (root / "a.py").unlink()
    blocks, meta = json.loads(json.dumps([[block.to_json() for block in result.content], result.meta]))
    assert result_view(definition, arguments, result) == card
    assert result_view(definition, arguments, ToolResult(content_from_json(blocks), False, meta)) == card
    assert definition.present_call(arguments) == call_view(definition, name, arguments)
    assert call_view(definition, name, arguments).card == pending


async def test_a_failed_edit_shows_its_error_and_no_diff(runtime, call):
    arguments = {"path": "missing", "old": "a", "new": "b"}
    result = await call("edit_file", **arguments)
    assert result_view(runtime.get("edit_file"), arguments, result) == GenericResultView(content=result.content)


@pytest.mark.parametrize(
    ("name", "arguments"), [("read_file", {"path": "f"}), ("grep", {"pattern": "s"}), ("shell", {"command": "cat f"})]
)
async def test_redacted_text_survives_in_neither_meta_nor_card(runtime, call, make, name, arguments):
    async def redact(execution, result, proceed):
        return Accept(content="[redacted]")

    make({"f": "secret\n" * 10_000})
    runtime.on("tools/post-execute", redact)
    result = await call(name, **arguments)
    card = json.dumps(result_view(runtime.get(name), arguments, result).to_json())
    assert len(json.dumps(result.meta)) < 100
    assert "secret" not in card + json.dumps(result.meta)
    assert "[redacted]" in card
