import os

import pytest

from dsh_sched import ToolCall, open_runtime
from dsh_sched.workspace import workspace_tools


@pytest.fixture
def outside(root):
    outside = root.with_name("root-outside")
    (root / "folder").symlink_to(outside)
    (root / "file").symlink_to(outside / "private.txt")
    (root / "dangling").symlink_to(outside / "new.txt")
    (root / "chain").symlink_to("file")
    (root / "loop").symlink_to("loop")
    yield outside
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"private.txt": "private\n"}


@pytest.mark.parametrize(
    "path",
    [
        "..", "../root-outside/private.txt", "new/../../root-outside/private.txt", "{outside}/private.txt",
        "file", "chain", "dangling", "folder/private.txt", "folder/new/new.txt", "folder/../root-outside",
    ],
)  # fmt: skip
async def test_no_file_tool_leaves_the_root(call, outside, path):
    path = path.format(outside=outside)
    for name, arguments in {
        "read_file": {},
        "write_file": {"content": "changed"},
        "edit_file": {"old": "private", "new": "changed"},
        "glob": {"pattern": "*"},
        "grep": {"pattern": "private"},
    }.items():
        assert (await call(name, path=path, **arguments)).error.info.code == "OUTSIDE_ROOT"


@pytest.mark.parametrize("path", ["loop/../file", "loop/../folder/private.txt"])
async def test_a_link_behind_a_loop_is_not_followed_out(call, outside, path):
    assert (await call("read_file", path=path)).is_error
    assert (await call("write_file", path=path, content="changed")).is_error


@pytest.mark.parametrize(
    "pattern", ["../*/*", "{outside}/*", "folder/*", "*/../../*/*", "{{..,a}}/*", "{{{outside},a}}/*"]
)
async def test_a_pattern_that_points_out_is_refused(call, outside, pattern):
    result = await call("glob", pattern=pattern.format(outside=outside))
    assert result.error.info.code in ("OUTSIDE_ROOT", "INVALID_ARGS")


async def test_searches_find_nothing_through_links_that_lead_out(call, outside):
    assert set((await call("glob", pattern="**/*")).value["paths"]) <= {"loop"}
    assert (await call("glob", pattern="*/*")).value["paths"] == []
    assert (await call("grep", pattern="private")).value["matches"] == []
    assert (await call("grep", pattern="private", glob="../*/*")).is_error


async def test_paths_that_stay_inside_work_however_they_are_spelt(root, call, make):
    make({"a/f": "text"})
    (root / "link").symlink_to(root / "a")
    for path in ("./a//f", "a/../a/f", "link/f", str(root / "a/f"), "../root/a/f"):
        assert (await call("read_file", path=path)).value["path"] == "a/f"


async def test_the_root_may_be_a_link_and_outlasts_a_change_of_folder(root, make, monkeypatch):
    make({"f": "text"})
    root.with_name("alias").symlink_to(root)
    monkeypatch.chdir(root.parent)
    read_file = workspace_tools("alias")[0]
    os.chdir("root-outside")
    async with open_runtime() as runtime:
        runtime.register(read_file)
        assert (await runtime.execute(ToolCall("", "read_file", {"path": "f"}))).value["text"] == "text"


async def test_the_root_may_be_called_as_programs_call_it(root, call, make):
    make({"a/f": "text"})
    assert (await call("read_file", path="/workspace/a/f")).value["path"] == "a/f"
    assert (await call("glob", pattern="/workspace/a/*")).value["paths"] == ["a/f"]
    assert (await call("grep", pattern="text", path="/workspace")).text == "a/f:1:text"
    assert (await call("write_file", path="/workspace/b", content="")).value["path"] == "b"
    for path in ("/workspace/../root-outside/private.txt", "/workspace-2/a/f", "../root-outside/private.txt"):
        assert (await call("read_file", path=path)).error.info.code == "OUTSIDE_ROOT"
