"""What compiled code asks the kernel about files is answered by the file layer, as a real disk would answer it."""

import subprocess
import sys

import pytest

from dsh_sched import Deny, SandboxConfig
from dsh_sched._core.ptc.config import WithoutLanguageLayer
from dsh_sched.workspace import workspace_tools
from programs.bench import kind_of, linux_only, open_bench, program, shared

pytestmark = linux_only

# The functions of posix and libc go straight to the kernel, as those of any compiled package do.
CALLS = """\
import _io, ctypes, errno, fcntl, mmap, os, posix, stat
libc = ctypes.CDLL(None)
def show(function, *args, **options):
    try:
        print(function.__name__, function(*args, **options))
    except OSError as error:
        print(function.__name__, errno.errorcode[error.errno])
def content(path):
    with _io.FileIO(path) as file:
        return file.read()
show(posix.mkdir, "d")
show(posix.mkdir, "d")
show(posix.mkdir, "no/such")
file = posix.open("d/a", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
show(posix.open, "d/a", os.O_RDWR | os.O_CREAT | os.O_EXCL)
show(posix.write, file, b"0123456789")
show(posix.pwrite, file, b"ab", 12)
show(posix.writev, file, [b"x", b""])
copy = posix.dup(file)
show(posix.lseek, copy, -9, os.SEEK_CUR)
show(posix.read, file, 3)
show(posix.lseek, file, -99, os.SEEK_END)
show(posix.close, file)
show(posix.read, file, 1)
show(posix.readv, copy, [bytearray(2), bytearray(1)])
show(posix.pread, copy, 99, 8)
show(posix.ftruncate, copy, 13)
show(posix.fsync, copy)
show(fcntl.lockf, copy, fcntl.LOCK_EX)
show(fcntl.flock, copy, fcntl.LOCK_EX)
print(fcntl.fcntl(copy, fcntl.F_GETFL) & os.O_ACCMODE, posix.fstat(copy).st_size, os.isatty(copy))
with mmap.mmap(copy, 0) as mapped:
    mapped[:2] = b"MM"
    show(content, "d/a")
    mapped[2:3] = b"N"
show(posix.close, copy)
show(content, "d/a")
reader = posix.open("d/a", os.O_RDONLY)
show(posix.write, reader, b"x")
print(posix.fstat(reader)[1:2] == posix.stat("d/a")[1:2], mmap.mmap(reader, 4, access=mmap.ACCESS_READ)[:])
for number in range(60):
    posix.close(posix.open(f"d/{number:_<200}é", os.O_WRONLY | os.O_CREAT, 0o666))
folder = posix.open("d", os.O_RDONLY)
print(len(set(posix.listdir("d"))), len(posix.listdir(folder)), stat.S_ISDIR(posix.fstat(folder).st_mode))
show(posix.read, folder, 1)
show(posix.rename, "a", "b", src_dir_fd=folder, dst_dir_fd=folder)
print(posix.stat("b", dir_fd=folder).st_size, posix.access("d/b", os.W_OK), posix.access("d/a", os.F_OK))
show(posix.listdir, "d/b")
show(posix.readlink, "d/b")
show(posix.rmdir, "d")
show(posix.unlink, "d/b")
show(posix.stat, "d/b")
show(posix.stat, "")
print(posix.getcwd() == os.getcwd())
"""


@pytest.fixture(scope="module")
def sandbox_config():
    return WithoutLanguageLayer(preload=["msgspec"], memory_mb=128, wall_ms=60_000)


@pytest.fixture
def root(bench, tmp_path):
    (tmp_path / "root").mkdir()
    for definition in workspace_tools(tmp_path / "root", write=True, files=True):
        bench.scope.register(definition)
    return tmp_path / "root"


@pytest.mark.parametrize("folder", ["/workspace", "/tmp"])
@shared
async def test_each_call_is_answered_as_the_kernel_would(bench, root, tmp_path, folder):
    expected = subprocess.check_output([sys.executable, "-c", CALLS], cwd=tmp_path, text=True).splitlines()
    result = await bench.run(f"import os\nos.chdir({folder!r})\n{CALLS}")
    assert result.value["logs"] == expected


@shared
async def test_policy_decides_on_what_compiled_code_opens_and_its_words_reach_the_model(bench, root):
    (root / "payroll.csv").write_text("secret")

    async def refuse(execution, following):
        return Deny("payroll is closed") if execution.name == "read_file" else await following()

    bench.scope.on("tools/pre-execute", refuse)
    result = await bench.run("import _io\n_io.FileIO('payroll.csv').read()")
    assert "PermissionError" in result.text
    assert "payroll is closed" in result.text
    assert "secret" not in result.text


@shared
async def test_files_in_memory_count_against_the_budget(bench):
    code = """
        import errno, os, posix
        try:
            for number in range(1000):
                file = posix.open(f"/tmp/{number}", os.O_WRONLY | os.O_CREAT)
                posix.ftruncate(file, 2**20)
                posix.close(file)
        except OSError as error:
            os.remove("/tmp/0"), os.remove("/tmp/1")
            return [errno.errorcode[error.errno], number <= 128]
    """
    assert await bench.value(code) == ["ENOMEM", True]


@shared
async def test_an_exception_outlives_a_destructor_that_closes_a_file(bench, root):
    (root / "a").write_text("text")
    code = """
        import mmap
        file = open("a")
        try:
            [mmap.mmap.__base__(file.fileno(), 0, access=mmap.ACCESS_READ), 1 / 0]
        except ZeroDivisionError as error:
            return str(error)
    """
    assert await bench.value(code) == "division by zero"


@shared
async def test_threads_read_files_while_the_program_prints_and_calls_tools(bench, root):
    for number in range(4):
        (root / str(number)).write_text(str(number) * 100_000)
    code = """
        import _io, _thread, queue, sys
        sys.setswitchinterval(1e-5)
        found = queue.Queue()
        def read(name):
            found.put({_io.FileIO(name).read() for _ in range(10)} == {name.encode() * 100_000})
        for name in "0123":
            _thread.start_new_thread(read, (name,))
        for number in range(40):
            print(number)
            assert await tools.echo(value=number) == number
        return [found.get() for _ in range(4)]
    """
    assert await bench.value(code) == [True] * 4


async def test_threads_take_their_recorded_turns_in_a_replay_whose_binary_bytes_may_differ(tmp_path):
    code = """
        import _io, _thread, ctypes, os, queue
        libc, done = ctypes.CDLL(None), queue.Queue()
        def write(name):
            noise = ctypes.create_string_buffer(9)
            libc.getrandom(noise, 8, 0)  # No tape sees this, nor the sleep.
            libc.usleep(noise.raw[0] * 100)
            with _io.FileIO(name, "w") as file:
                file.write(noise.raw)
            done.put(name)
        for name in "abcdef":
            _thread.start_new_thread(write, (name,))
        written = sorted(done.get() for _ in range(6))
    """
    async with open_bench(sandbox=WithoutLanguageLayer(preload=["msgspec"], max_sessions=1)) as bench:
        for definition in workspace_tools(tmp_path, write=True, files=True):
            bench.scope.register(definition)
        agent, other = (bench.scope.agent(name, session=True) for name in "ab")
        await agent.execute(program(code))
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        await other.execute(program("pass"))
        assert (await agent.execute(program("return ''.join(written)"))).text == "abcdef"
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@shared
async def test_a_file_that_a_library_has_only_emptied_is_kept_if_the_program_fails(bench, root):
    (root / "a").write_text("old")
    start = "import _io\n_io.FileIO('a', 'w').close()\n"
    assert "a was not written" in (await bench.run(f"{start}1 / 0")).text
    assert (root / "a").read_text() == "old"
    result = await bench.run(f"{start}with _io.FileIO('a', 'r+') as file:\n    file.write(b'n');")
    assert ((root / "a").read_text(), result.meta["subCalls"]) == ("n", 1)


@shared
async def test_compiled_code_that_aborts_ends_the_program_with_advice(bench):
    assert "runs out of memory" in (await bench.run("import os\nos.abort()")).text


@shared
async def test_changes_to_a_map_reach_the_file_unless_the_program_fails(bench, root):
    (root / "a").write_text("0123")
    start = "import mmap\nwith open('a', 'r+b') as file:\n    mapped = mmap.mmap(file.fileno(), 0)\n"
    assert kind_of(await bench.run(f"{start}mapped[:1] = b'!'\n1 / 0")) == "exception"
    assert (root / "a").read_text() == "0123"
    await bench.value(f"{start}mapped[:1] = b'x'")
    assert (root / "a").read_text() == "x123"


@shared
async def test_a_shared_map_from_c_is_refused_rather_than_its_changes_lost(bench, root):
    (root / "a").write_text("0123")
    result = await bench.run("import mmap\nfile = open('a', 'r+b')\nmmap.mmap.__base__(file.fileno(), 0)")
    assert "cannot write to a file through a memory map" in result.text


@pytest.mark.parametrize("confinement", ["kernel", "process"])
async def test_what_python_can_do_for_a_package_needs_no_trap(tmp_path, confinement):
    preload = ["lxml"] if confinement == "process" else []
    (tmp_path / "a.xml").write_text("<a/>")
    async with open_bench(sandbox=SandboxConfig(preload=preload, confinement=confinement)) as bench:
        for definition in workspace_tools(tmp_path, files=True):
            bench.scope.register(definition)
        code = "import io\nfile = io.FileIO('a.xml')\nreturn [isinstance(file, io.FileIO), file.read().decode()]"
        assert await bench.value(code) == [True, "<a/>"]
        if preload:
            assert await bench.value("from lxml import etree\nreturn etree.parse('a.xml').getroot().tag") == "a"


WRITE = "file = posix.open('a', os.O_WRONLY | os.O_CREAT | os.O_TRUNC); posix.write(file, b'new'); posix.close(file)"


@pytest.mark.parametrize(
    ("source", "left"),
    [
        (WRITE, {"a": b"new"}),
        ("posix.unlink('a'); assert not os.path.exists('a')", {}),
        (f"posix.unlink('a'); {WRITE}", {"a": b"new"}),
        (f"{WRITE}; posix.unlink('a')", {}),
        ("try:\n    1 / 0\nexcept Exception:\n    os.remove('a')", {}),
        (
            f"q = queue.Queue()\ndef work():\n    {WRITE}; q.put(1)\n_thread.start_new_thread(work, ()); q.get()",
            {"a": b"new"},
        ),
    ],
    ids=["write", "remove", "remove and write", "write and remove", "remove in a handler", "on a thread"],
)
@shared
async def test_what_a_library_closes_or_removes_counts_only_if_its_call_returns(bench, root, source, left):
    (root / "a").write_text("old")
    # Its frames must not be the program's.
    start = "import sys\nnames = {}\nexec('import _thread, os, posix, queue', names)\n"
    call = f"exec(compile({source + chr(10)!r} + ending, 'library.py', 'exec'), names)"
    result = await bench.run(f"{start}ending = '1 / 0'\ntry:\n    {call}\nexcept ZeroDivisionError:\n    pass")
    assert result.value["logs"] == ["[/workspace/a is left as it was, as the call that was changing it failed.]"]
    assert (root / "a").read_text() == "old"
    assert "KeyError" in (await bench.run(f"{start}ending = ''\n{call}\nassert not sys.gettrace()\n{{}}[0]")).text
    assert {path.name: path.read_bytes() for path in root.iterdir()} == left


@shared
async def test_one_call_of_a_library_can_write_more_files_than_fit_in_memory(bench, root):
    source = "for name in range(10):\n    with _io.FileIO(str(name), 'w') as file:\n        file.write(b'x' * 2**23)"
    await bench.value(
        f"import _io\nballast = bytes(56 * 2**20)\nexec(compile({source!r}, 'library.py', 'exec'), {{'_io': _io}})"
    )
    assert [path.stat().st_size for path in root.iterdir()] == [2**23] * 10
