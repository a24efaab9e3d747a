import pytest

from dsh_sched import ToolCall, open_runtime
from dsh_sched.workspace import workspace_tools


@pytest.fixture
def root(tmp_path):
    """A workspace, beside a folder that is not part of it."""
    (tmp_path / "root-outside").mkdir()
    (tmp_path / "root-outside" / "private.txt").write_text("private\n")
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def make(root):
    def make(files):
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)

    return make


@pytest.fixture
async def runtime(root):
    async with open_runtime() as runtime:
        for definition in workspace_tools(root, write=True, shell=True):
            runtime.register(definition)
        yield runtime


@pytest.fixture
def call(runtime):
    return lambda name, **arguments: runtime.execute(ToolCall("", name, arguments))
