"""The parameters that ``files=True`` adds, as a model may use them directly, and claims across agents."""

import base64
import hashlib

import anyio
import pytest

from dsh_sched import ToolCall, open_runtime
from dsh_sched.workspace import workspace_tools


@pytest.fixture
async def runtime(root):
    async with open_runtime() as runtime:
        for definition in workspace_tools(root, write=True, files=True):
            runtime.register(definition)
        yield runtime


def test_the_tools_gain_parameters_only_under_files(root):
    def parameters(**options):
        return {tool.name: list(tool.parameters["properties"]) for tool in workspace_tools(root, write=True, **options)}

    plain, extended = parameters(), parameters(files=True)
    assert [plain[name] for name in ("read_file", "glob", "write_file")] == [
        ["path", "offset", "limit"],
        ["pattern", "path"],
        ["path", "content"],
    ]
    assert all(extended[name][: len(plain[name])] == plain[name] for name in plain)


def test_only_the_readers_are_read_only(root):
    tools = workspace_tools(root, write=True, shell=True)
    assert [tool.name for tool in tools if tool.read_only] == ["read_file", "glob", "grep"]


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "shift_jis"])
async def test_text_is_written_and_read_in_a_codec(call, root, encoding):
    await call("write_file", path="a", content="one\r\n§ two\n", encoding=encoding)
    assert (root / "a").read_bytes() == "one\r\n§ two\n".encode(encoding)
    assert (await call("read_file", path="a")).error.info.code == "NOT_TEXT"
    result = await call("read_file", path="a", encoding=encoding, offset=2)
    assert (result.text, result.value["encoding"]) == ("2\t§ two", encoding)


async def test_bytes_cross_as_base64(call, root):
    content = base64.b64encode(b"\0\xff").decode()
    await call("write_file", path="a", content=content, encoding="base64")
    assert (root / "a").read_bytes() == b"\0\xff"
    assert (await call("read_file", path="a", encoding="base64")).value["text"] == content


async def test_parts_of_text_end_with_a_line(call, make):
    text = "a line of some length\n" * 400_000
    make({"a": text})
    parts = [(await call("read_file", path="a", encoding="base64", part=n)).value for n in range(3)]
    assert [part["next_part"] for part in parts] == [1, None, None]
    assert "".join(part["text"] for part in parts) == text
    assert parts[0]["text"].endswith("\n")


async def test_an_append_without_an_encoding_keeps_the_files_conventions(call, make, root):
    make({"a": "\ufeffone\r\n"})
    assert (await call("write_file", path="a", content="two\n", action="append")).text.startswith("Appended to a")
    assert (root / "a").read_bytes() == "\ufeffone\r\ntwo\r\n".encode()


@pytest.mark.parametrize(
    ("name", "arguments", "code"),
    [
        ("write_file", {}, "INVALID_ARGS"),
        ("write_file", {"action": "remove", "content": ""}, "INVALID_ARGS"),
        ("write_file", {"content": "!!", "encoding": "base64"}, "INVALID_ARGS"),
        ("write_file", {"content": "€", "encoding": "ascii"}, "INVALID_ARGS"),
        ("write_file", {"content": "x", "encoding": "zlib"}, "INVALID_ARGS"),
        ("write_file", {"content": "x", "mode": 0o4755}, "INVALID_ARGS"),
        ("write_file", {"content": "x", "expect": "absent"}, "EXISTS"),
        ("write_file", {"action": "remove", "expect": hashlib.sha256(b"other").hexdigest()}, "CHANGED"),
        ("write_file", {"action": "remove_folder", "path": "d"}, "NOT_EMPTY"),
        ("write_file", {"action": "remove_folder", "path": "."}, "IO_ERROR"),
        ("write_file", {"action": "remove", "path": "out/private.txt"}, "OUTSIDE_ROOT"),
        ("write_file", {"action": "remove_folder", "path": "../root-outside"}, "OUTSIDE_ROOT"),
        ("write_file", {"action": "set_details", "path": "out", "mode": 0}, "OUTSIDE_ROOT"),
        ("write_file", {"action": "make_folder", "path": "out/new"}, "OUTSIDE_ROOT"),
        ("read_file", {"encoding": "no such"}, "INVALID_ARGS"),
        ("read_file", {"encoding": "ascii"}, "NOT_TEXT"),
        ("read_file", {"encoding": "base64", "offset": 2}, "INVALID_ARGS"),
        ("read_file", {"encoding": "base64", "path": "out/private.txt"}, "OUTSIDE_ROOT"),
        ("glob", {"pattern": ".", "details": True, "path": "out/private.txt"}, "OUTSIDE_ROOT"),
    ],
)
async def test_a_bad_request_is_refused_and_changes_nothing(runtime, make, root, name, arguments, code):
    make({"d/a": b"\xe9"})
    (root / "out").symlink_to(root.parent / "root-outside")

    def state():
        return {path: (path.lstat().st_mode, path.lstat().st_mtime_ns) for path in root.parent.rglob("*")}

    before = state()
    result = await runtime.execute(ToolCall("", name, {"path": "d/a", **arguments}))
    assert result.error.info.code == code, result.text
    assert state() == before


async def test_a_card_says_what_is_done_and_shows_no_base64(runtime):
    present = runtime.get("write_file").present_call
    assert present({"path": "a", "action": "remove"}).title == "Remove a"
    assert "AAAA" not in repr(present({"path": "a", "content": "AAAA", "encoding": "base64"}))


async def test_agents_whose_workspaces_overlap_lose_no_edit_and_never_overlap_on_a_file(make, root):
    make({"src/list": "END\n"})
    (root.parent / "alias").symlink_to(root)
    (root / "link").symlink_to("src/list")
    views = [
        (root, "src/list"),
        (root / "src", "list"),
        (root.parent / "alias", "link"),
        (root.parent, "root/src/list"),
    ]
    running, most = set(), []

    def watch(activity):
        if activity.kind == "started":
            running.add(activity.uid)
            most.append(len(running))
        elif activity.kind == "ended":
            running.remove(activity.uid)

    async def edit(agent, path, number):
        for n in range(20):
            arguments = {"path": path, "old": "END", "new": f"{number}.{n}\nEND"}
            assert not (await agent.execute(ToolCall("", "edit_file", arguments))).is_error

    async with open_runtime() as runtime, anyio.create_task_group() as tasks:
        runtime.on("tools/activity", watch)
        for number, (folder, path) in enumerate(views):
            agent = runtime.agent(str(number))
            for definition in workspace_tools(folder, write=True):
                agent.register(definition)
            tasks.start_soon(edit, agent, path, number)
    assert len(set((root / "src/list").read_text().split())) == 81
    assert most == [1] * 80


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Привет", "utf-16-le"), ("\ufeff" + "Привет", "utf-16-le"), ("日本語", "iso2022_jp"), ("Ã©", "latin-1")],
)
async def test_a_codec_that_is_named_is_used_even_if_the_bytes_are_utf8_too(call, make, text, encoding):
    make({"a": text.encode(encoding)})
    value = (await call("read_file", path="a", encoding=encoding)).value
    assert (value["text"], value["encoding"]) == (text.lstrip("\ufeff"), encoding)
