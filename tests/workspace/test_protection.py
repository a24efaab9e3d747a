"""Hidden and read-only paths, and the runtime's own files, by every way to a file."""

import os
import shutil
import sys
import sysconfig

import pytest

import dsh_sched
from dsh_sched import SandboxConfig, ToolCall, open_runtime, policies, tool
from dsh_sched.log import FileLog
from dsh_sched.store import open_store
from dsh_sched.workspace import workspace_tools

FILES = {
    ".env": "KEY=canary",
    ".env.example": "KEY=",
    "app/.env.local": "KEY=canary",
    "app/main.py": "",
    ".aws/credentials": "canary",
    "deploy/server.pem": "canary",
    ".git/hooks/pre-commit": "#!/bin/sh",
    "env/pyvenv.cfg": "",
    "env/lib/site.pth": "",
}


def equip(scope, root, **options):
    for definition in workspace_tools(root, write=True, files=True, **options):
        scope.register(definition)
    return lambda name, **arguments: scope.execute(ToolCall("", name, arguments))


def code_of(result):
    return result.error and result.error.info.code


def state(root):
    return {path: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in root.rglob("*")}


@pytest.fixture
async def call(root, make):
    make(FILES)
    async with open_runtime(mode="both") as runtime:
        yield equip(runtime, root)


async def reads(call, path):
    results = [
        await call("read_file", path=path),
        await call("read_file", path=path, encoding="base64"),
        await call("grep", pattern=".", path=path),
    ]
    return set(map(code_of, results))


async def changes(call, path):
    results = [
        await call("write_file", path=path, content="x"),
        await call("write_file", path=path, content="x", action="append"),
        await call("write_file", path=path, action="set_details", mode=0o777),
        await call("edit_file", path=path, old="a", new="b"),
    ]
    return set(map(code_of, results))


@pytest.mark.parametrize(
    "path", [".env", "app/.env.local", ".aws/credentials", "deploy/server.pem", "new/id_rsa", ".ENV", ".e\u200cnv"]
)
async def test_a_file_of_secrets_is_refused_and_the_refusal_says_why(call, root, path):
    before = state(root)
    assert await reads(call, path) == await changes(call, path) == {"PROTECTED"}
    assert "may hold secrets" in (await call("write_file", path=path, action="remove")).text
    assert state(root) == before


async def test_searches_leave_hidden_files_out(call):
    paths = (await call("glob", pattern="**/*")).value["paths"]
    assert paths == [".env.example", "app/main.py", "env/lib/site.pth", "env/pyvenv.cfg"]
    assert (await call("grep", pattern="KEY|canary")).text == ".env.example:1:KEY="
    assert code_of(await call("glob", pattern=".aws/*")) == "PROTECTED"


@pytest.mark.parametrize(
    "path",
    [".git/hooks/pre-commit", ".GIT/hooks/new", "sub/.git", ".venv/lib/a.pth", "env/lib/site.pth", "env/bin/new"],
)
async def test_what_the_host_may_run_is_read_only(call, root, path):
    before = state(root)
    assert await changes(call, path) == {"PROTECTED"}
    assert "is read-only" in (await call("write_file", path=path, action="remove")).text
    assert code_of(await call("write_file", path=f"{path}/more", action="make_folder")) == "PROTECTED"
    assert state(root) == before
    assert "PROTECTED" not in await reads(call, path)


async def test_a_link_is_no_way_round_in_either_direction(call, root, make):
    make({"settings/live": "canary", "history/config": "a", "elsewhere/plain": "canary"})
    links = {"plain": ".env", "cloud": ".aws", "hooks": ".git/hooks", ".env.prod": "settings/live", ".hg": "history"}
    for name, target in {**links, "app/.env": "../elsewhere/plain"}.items():
        (root / name).symlink_to(target)
    before = state(root)
    for path in ("plain", "cloud/credentials", ".env.prod", "settings/live", "app/.env"):
        assert await reads(call, path) == {"PROTECTED"}, path
    for path in ("plain", "hooks/pre-commit", "hooks/new", ".hg/config", "history/config"):
        assert await changes(call, path) == {"PROTECTED"}, path
    assert "plain" not in (await call("glob", pattern="*")).value["paths"]
    assert state(root) == before


async def test_a_hard_link_neither_shows_a_hidden_file_nor_changes_a_read_only_one(call, root):
    os.link(root / "app/main.py", root / "harmless")
    assert not (await call("read_file", path="harmless")).is_error
    os.link(root / ".env", root / "twin")
    assert await reads(call, "twin") == {"PROTECTED"}
    assert "canary" not in (await call("grep", pattern="KEY")).text

    hook = root / ".git/hooks/pre-commit"
    before = state(root)[hook]
    for arguments in ({"content": "x", "action": "append"}, {"action": "set_details", "mode": 0o777}, {"content": ""}):
        (root / "hook").unlink(missing_ok=True)
        os.link(hook, root / "hook")
        await call("write_file", path="hook", **arguments)
        assert state(root)[hook] == before


async def test_a_program_is_refused_too_and_moves_no_part_of_a_folder_that_holds_such_a_file(call, root, make):
    make({"vendor/lib/a.py": "", "vendor/lib/.git/HEAD": "", "app/a.txt": ""})
    before = state(root)
    code = """
import os, shutil
said = []
for attempt in (
    lambda: open(".env").read(),
    lambda: shutil.copy(".env", "/tmp/x"),
    lambda: open(".git/hooks/post-commit", "w").close(),
    lambda: os.rename("app/main.py", ".git/hooks/post-commit"),
    lambda: os.rename("app", "moved"),
    lambda: shutil.move("vendor", "moved"),
    lambda: os.rename(".git", "moved"),
    lambda: os.rename("env", "moved"),
    lambda: os.rmdir("deploy"),
):
    try:
        attempt()
    except PermissionError as error:
        said.append("hidden" in str(error) or "read-only" in str(error))
return [said, os.listdir("app")]
"""
    result = await call("run_code", description="Try", code=code)
    assert result.value["result"] == [[True] * 9, ["a.txt", "main.py"]]
    assert state(root) == before


@pytest.mark.parametrize(
    ("options", "readable", "writable"),
    [
        ({}, ["app/main.py", ".git/hooks/pre-commit", "env/lib/site.pth"], ["app/main.py"]),
        ({"hidden": [], "read_only": []}, None, None),
        ({"hidden": ["app/*.py"]}, [".env", ".git/hooks/pre-commit", "env/lib/site.pth"], [".env"]),
        (
            {"hidden": ["...", "!.env", "/lib", "hooks/**"], "read_only": ["/app"]},
            [".env", "app/main.py", "env/lib/site.pth"],
            [".env", "env/lib/site.pth"],
        ),
    ],
)
async def test_the_user_can_replace_extend_or_lift_the_patterns(root, make, options, readable, writable):
    make(FILES)
    paths = [".env", "app/main.py", ".git/hooks/pre-commit", "env/lib/site.pth"]
    async with open_runtime() as runtime:
        call = equip(runtime, root, **options)
        assert [path for path in paths if not (await call("read_file", path=path)).is_error] == (readable or paths)
        written = [path for path in paths if not (await call("write_file", path=path, content="")).is_error]
        assert written == (writable or paths)


@pytest.mark.parametrize("patterns", [".env", [1], [""], ["../a"], ["a/**/b"], ["*.{a,b}"]])
def test_a_pattern_that_would_match_nothing_is_refused(root, patterns):
    with pytest.raises((TypeError, ValueError), match="hidden"):
        workspace_tools(root, hidden=patterns)


@pytest.mark.parametrize("as_objects", [False, True])
async def test_the_runtimes_own_files_are_refused_whatever_the_patterns(root, make, monkeypatch, as_objects):
    monkeypatch.chdir(root)
    monkeypatch.setenv("HOME", str(root))
    make({"calls-1.jsonl": "", "calls-1.jsonl.3": "", "calls-to-make.txt": "", "spilled/mine.txt": ""})
    make({".dsh-sched/tokens": "", "runs.db.md": ""})
    (root / "alias").symlink_to("runs.db")

    @tool
    async def long() -> str:
        return "canary " * 1000

    with open_store("runs.db") as store, FileLog("calls-{pid}.jsonl") as other:
        if not as_objects:
            other.close()
        given = {"store": store, "log": other} if as_objects else {"store": "runs.db", "log": "calls-{pid}.jsonl"}
        async with open_runtime(**given) as runtime:
            call = equip(runtime, ".", hidden=[], read_only=[])
            with runtime.agent("other", log="other.jsonl") as agent:
                agent.register(long)
                policies.spill(agent, max_chars=1000, directory="spilled")
                await agent.run_batch([ToolCall("", "long")], run_id="r")
            plain = ["calls-to-make.txt", "runs.db.md", "spilled/mine.txt"]
            own = {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()} - set(plain)
            assert {"runs.db-wal", "runs.db-shm", f"calls-{os.getpid()}.jsonl", "other.jsonl"} < own
            assert len(own) >= 11
            for path in (*own, "runs.db-journal", "RUNS.DB"):
                assert await reads(call, path) == await changes(call, path) == {"PROTECTED"}, path
            assert "belongs to the runtime" in (await call("read_file", path="runs.db")).text
            assert (await call("glob", pattern="**/*")).value["paths"] == plain
            assert (await call("grep", pattern="canary")).value["matches"] == []


async def test_a_host_can_reserve_files_of_its_own(root, make):
    make({"data [1]/users.db": "", "plugins/a.py": ""})
    async with open_runtime() as runtime:
        call = equip(runtime, root)
        runtime.reserve(root / "data [1]/users.db")
        runtime.reserve(root / "plugins", readable=True)
        assert await reads(call, "data [1]/users.db") == await changes(call, "plugins/a.py") == {"PROTECTED"}
        assert await reads(call, "plugins/a.py") == {None}


async def test_python_and_preloaded_code_are_read_only_whatever_the_patterns(root, make, monkeypatch):
    make({"own_package/__init__.py": "", "own_module.py": "", "tables/a.csv": ""})
    make({"own_package/helpers.py": "import imported", "imported.py": ""})
    monkeypatch.syspath_prepend(root)
    sandbox = SandboxConfig(preload=["own_package.helpers", "own_module", root / "tables"])
    async with open_runtime(mode="both", sandbox=sandbox) as runtime:
        call = equip(runtime, root, read_only=[])
        assert not (await call("run_code", description="Start", code="pass")).is_error
        others = ["imported.py", "own_module/__init__.py", f"__pycache__/own_module.{sys.implementation.cache_tag}.pyc"]
        for path in ("own_package/helpers.py", "own_package/__init__.py", "own_module.py", "tables/a.csv", *others):
            assert await changes(call, path) == {"PROTECTED"}, path
        assert not (await call("write_file", path="own_module.txt", content="")).is_error
        for folder in (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), *dsh_sched.__path__):
            call = equip(runtime.agent("elsewhere"), folder, read_only=[])
            assert code_of(await call("write_file", path="absent.pth", action="remove")) == "PROTECTED"


async def test_server_lists_remote_urls_and_copies_of_secrets_are_hidden(call, make, root):
    secrets = [
        ".mcp.json",
        ".cursor/mcp.json",
        ".flaskenv",
        ".git/config",
        ".git/modules/a/b/config",
        "#.env#",
        ".env~",
    ]
    secrets += ["..env.swp", "k.pem.bak", "k.key.~2~", "id_rsa.old.1", "secrets copy.json", ".ssh_backup/config"]
    plain = ["notes.txt.bak", "#notes#", "id_rsa.pub", "config", "report-2024", ".git/HEAD"]
    make(dict.fromkeys(secrets + plain, "text"))
    assert [name for name in secrets + plain if await reads(call, name) != {"PROTECTED"}] == plain


async def test_a_protected_link_at_any_depth_protects_its_target(call, make, root):
    make(dict.fromkeys(["conf/real.txt", "conf/d/config.json", "conf/d/plain", "conf/hook", "a/b/c"], "text"))
    assert await reads(call, "conf/real.txt") == {None}
    links = {"a/b/.env": "../../conf/real.txt", "a/.docker": "../conf/d", ".git/hooks/pre-push": "../../conf/hook"}
    for link, target in links.items():
        (root / link).symlink_to(target)
    assert await reads(call, "conf/real.txt") == await reads(call, "conf/d/config.json") == {"PROTECTED"}
    assert await changes(call, "conf/hook") == {"PROTECTED"}
    assert await reads(call, "conf/hook") == await reads(call, "conf/d/plain") == {None}


async def test_what_python_runs_at_its_start_cannot_be_made(call, root, monkeypatch):
    monkeypatch.syspath_prepend(root)
    for path in ("sitecustomize.py", "src/usercustomize.py", "sitecustomize/__init__.py", "start.pth"):
        assert await changes(call, path) == {"PROTECTED"}, path
    assert not (await call("write_file", path="models/weights.pth", content="")).is_error


async def test_a_preloaded_folder_comes_without_its_secrets_unless_they_are_named(root, make):
    make(dict.fromkeys([".env", "data/.env", "data/prod.env", "data/k.pem", "data/ca.pem", "data/r.csv"], "text"))
    (root / "data/settings").symlink_to("../.env")
    async with open_runtime(
        mode="both", sandbox=SandboxConfig(preload=[root / "data", root / "data/ca.pem"])
    ) as runtime:
        code = f"import os\nreturn sorted(os.listdir({str(root / 'data')!r}))"
        result = await equip(runtime, root)("run_code", description="List", code=code)
    assert result.value["result"] == ["ca.pem", "r.csv"]


async def test_copytree_reports_the_hidden_files_that_it_left_out(call, root):
    result = await call("run_code", description="Copy", code="import shutil\nshutil.copytree('app', 'a')")
    assert result.is_error and "'app/.env.local', 'a/.env.local', 'It is hidden" in result.text
    code = "import shutil\nshutil.copytree('app', 'b', ignore=shutil.ignore_patterns('.env*'))"
    assert not (await call("run_code", description="Copy", code=code)).is_error
    assert os.listdir(root / "a") == os.listdir(root / "b") == ["main.py"]


@pytest.mark.parametrize(
    "code",
    [
        "shutil.make_archive('out', 'zip', 'app')",
        "shutil.make_archive('out', 'gztar', 'app')",
        "with tarfile.open('out.tar', 'w') as archive: archive.add('app')",
    ],
)
async def test_the_model_is_told_of_the_hidden_files_that_an_archive_lacks(call, code):
    result = await call("run_code", description="Pack", code=f"import os, shutil, tarfile\n{code}\nos.listdir('app')")
    assert result.value["logs"] == ["[/workspace/app/.env.local is hidden, and is not in the archive.]"]


async def test_a_tar_archive_is_written_and_read_as_a_stream(call, root):
    code = "import shutil, tarfile\nreturn tarfile.open(shutil.make_archive('out', 'gztar', 'app'), 'r|gz').getnames()"
    assert (await call("run_code", description="Pack", code=code)).value["result"] == [".", "./main.py"]
    shutil.unpack_archive(root / "out.tar.gz", root / "out", filter="data")
    assert (root / "out/main.py").read_bytes() == (root / "app/main.py").read_bytes()


@pytest.mark.slow
async def test_a_protected_link_protects_its_target_in_a_tree_of_any_size(call, make, root):
    make({"conf/real.txt": "text"})
    for number in range(20_001):
        (root / "many" / str(number)).mkdir(parents=True)
    (root / "many/0/a").mkdir()
    (root / "many/0/a/.env").symlink_to("../../../conf/real.txt")
    assert await reads(call, "conf/real.txt") == {"PROTECTED"}


async def test_the_store_of_another_runtime_is_protected_under_any_name(root):
    with open_store(root / "notes.txt") as store:
        store.hold("s", "r", create=True).append([b"a made-up secret"])
        async with open_runtime() as runtime:
            for definition in workspace_tools(root, write=True, files=True):
                runtime.register(definition)
            for path in ("notes.txt", "notes.txt-wal"):
                calls = [
                    ToolCall("", "read_file", {"path": path, "encoding": "base64"}),
                    ToolCall("", "write_file", {"path": path, "content": ""}),
                    ToolCall("", "write_file", {"path": path, "action": "remove"}),
                ]
                results = (await runtime.run_batch(calls)).results
                assert [result.error and result.error.info.code for result in results] == ["PROTECTED"] * 3


def test_a_pattern_with_a_line_ending_is_refused(root):
    with pytest.raises(ValueError, match="hidden cannot have"):
        workspace_tools(root, hidden=["secrets\r"])
