"""Runs model-written programs of samples/ in the sandbox and in plain CPython.

They agree if they print the same and leave the same files. In a session, the program must also come out the same when
the session is rebuilt. In a durable run it is suspended at its end, and resumed by a replay. The tests run a part; for
all of them:

    PYTHONPATH=tests python -m programs.comparison [--samples notebooks.txt] [WORDS OF A TITLE]
"""

import argparse
import bz2
import collections
import contextlib
import gzip
import lzma
import os
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import trio

from dsh_sched import SandboxConfig, open_runtime, tool
from dsh_sched.policies import permissions
from dsh_sched.store import MemoryStore
from dsh_sched.workspace import workspace_tools
from programs.bench import program, samples

PACKAGES = [
    *("numpy", "pandas", "matplotlib", "scipy", "sympy", "scikit-learn", "openpyxl", "Pillow", "PyYAML"),
    *("pydantic", "beautifulsoup4", "networkx", "duckdb", "polars", "pyarrow", "statsmodels", "seaborn", "plotly"),
    *("h5py", "pypdf", "python-docx", "reportlab", "pytest"),
]
_ENVIRONMENT = {
    "TZ": "UTC0",
    "PYTHONHASHSEED": "0",
    "MPLBACKEND": "agg",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENPYXL_LXML": "False",  # It spells the same XML otherwise.
    "PYTEST_ADDOPTS": "-p no:cacheprovider",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}
WAYS = ("alone", "session", "durable")
_SALES = "day,region,item,units,price\n" + "".join(
    f"2024-{1 + n // 28:02}-{1 + n % 28:02},{('north', 'south', 'east')[n % 3]},{('fig', 'pear')[n % 2]},"
    f"{n * 7 % 23},{1 + n % 5 / 4}\n"
    for n in range(70)
)
_FILES = {
    "sales.csv": _SALES,
    "latin.csv": "ville;prix\nOrléans;1,5\nNîmes;2,25\n".encode("latin-1"),
    "bom.csv": "\ufeffname,city\r\nZoë,Köln\r\n",
    "notes.txt": "first line\nsecond line\nno ending",
    "blob.bin": bytes(range(256)),
    "config.json": '{"port": 80, "name": "app"}',
    "setup.ini": "[server]\nport = 80\n",
    "project.toml": '[project]\nname = "app"\n',
    "deploy.yaml": "name: app\nreplicas: 2\nports: [80, 443]\n",
    "feed.xml": "<feed><entry><title>One</title></entry><entry><title>Two</title></entry></feed>",
    "page.html": '<title>T</title><p><a class="out" href="/a">A</a></p>'
    "<table><tr><th>n</th></tr><tr><td>1</td></tr></table>",
    "run.sh": "#!/bin/sh\n",
    "src/app.py": "def main():\n    return 1\n",
    "src/README.md": "# App\n",
    "src/pkg/util.py": "# A comment\nx = 1\n",
    ".git/HEAD": "ref: refs/heads/main\n",
    "logs/app.log": "10:00 INFO up\n10:01 ERROR down\n",
    "logs/old.log.gz": gzip.compress(b"09:00 INFO up\n", mtime=0),
    "odd [1] {a,b}/naïve *.txt": "odd",
}


def fill(root):
    for name, content in _FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
        os.utime(root / name, (1.7e9, 1.7e9))
    (root / "empty").mkdir()
    (root / "run.sh").chmod(0o755)
    (root / "link.txt").symlink_to("notes.txt")
    with zipfile.ZipFile(root / "a.zip", "w") as archive:
        archive.writestr("in/t.csv", "a,b\n1,2\n")
    scripts = {
        "app.db": "create table users(name, age); insert into users values ('Ann', 30), ('Bo', 25);",
        "wal.db": "pragma page_size=8192; pragma journal_mode=wal; create table t(x); insert into t values (1);",
    }
    for name, script in scripts.items():
        with contextlib.closing(sqlite3.connect(root / name)) as connection:
            connection.executescript(f"pragma synchronous=off; {script}")


def _content(path):
    """What a file means, less the times and counters that its format records."""
    if path.is_symlink():
        return os.readlink(path)
    if path.is_dir():
        return None
    if path.name.endswith(".tar.gz"):
        with tarfile.open(path) as archive:
            return {each.name: each.isfile() and archive.extractfile(each).read() for each in archive}
    if path.suffix in (".zip", ".xlsx", ".docx", ".npz"):
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist() if name != "docProps/core.xml"}
    if path.suffix == ".db":
        with contextlib.closing(sqlite3.connect(path)) as connection:
            return list(connection.iterdump())
    if path.suffix == ".pdf":
        import pypdf

        return [
            (page.mediabox, page.rotation, page.get_contents() and page.get_contents().get_data())
            for page in pypdf.PdfReader(path).pages
        ]
    if path.suffix == ".duckdb":
        import duckdb

        with duckdb.connect(path, read_only=True) as connection:
            return [connection.table(name).fetchall() for (name,) in connection.sql("show tables").fetchall()]
    packer = {".gz": gzip, ".bz2": bz2, ".xz": lzma}.get(path.suffix)
    return packer.decompress(path.read_bytes()) if packer else path.read_bytes()


def _files(root):
    paths = [path for path in root.rglob("*") if not path.name.endswith(("-wal", "-shm"))]
    return {str(path.relative_to(root)): (oct(path.lstat().st_mode), _content(path)) for path in paths}


@tool
async def last_step() -> None:
    """Its approval suspends a durable program."""


async def _later(request):
    return "deferred"


async def _run(runtime, source, root, way):
    """The program's result, or that of the step at which it went wrong."""
    with runtime.agent(f"{root.parent.name}-{way}", session=way == "session", approver=_later) as agent:
        for definition in workspace_tools(root, write=True, files=True):
            agent.register(definition)
        if way == "durable":
            agent.register(last_step)
            permissions(agent, ask=["last_step"])
            batch = await agent.run_batch([program(f"{source}\nawait tools.last_step()")], run_id="r")
            answers = dict.fromkeys((item.id for item in batch.pending), "allowed-once")
            batch = await agent.resume("r", answers) if batch.suspended else batch
            return batch.results[0] if batch.results else batch.pending[0].reason
        result = await agent.execute(program(source))
        if way == "session" and not result.is_error:
            with runtime.agent("usurper", session=True) as other:  # There is room for one session's process.
                await other.execute(program("pass"))
            rebuilt = await agent.execute(program("return 'same'"))
            return result if rebuilt.text == "same" else rebuilt.text
        return result


async def differences(runtime, source, folder, ways=("alone",)):
    """Nothing, if all agree. Each line begins with what differs, and ends with the way."""
    fill(folder / "theirs")
    command = [sys.executable, "-s", "-B", "-X", "utf8", "-c", source]
    environment = {**_ENVIRONMENT, "MPLCONFIGDIR": str(folder.parent / "matplotlib")}
    plain = await trio.run_process(command, capture_stdout=True, cwd=folder / "theirs", env=environment)
    expected = plain.stdout.decode().removesuffix("\n").split("\n") if plain.stdout else []
    wanted, found = _files(folder / "theirs"), []
    for way in ways:
        fill(folder / way)
        result = await _run(runtime, source, folder / way, way)
        if isinstance(result, str) or result.is_error:
            found.append(f"{getattr(result, 'text', result)} ({way})")
            continue
        if result.value["logs"] != expected:
            found.append(f"printed {result.value['logs']}, not {expected} ({way})")
        left = _files(folder / way)
        names = sorted(name for name in left.keys() | wanted.keys() if left.get(name) != wanted.get(name))
        found += [f"{name} is {left.get(name)!r:.200}, not {wanted.get(name)!r:.200} ({way})" for name in names]
    return found


async def main(files, words):
    programs = {title: source for name in files for title, source in samples(name).items()}
    programs = {title: source for title, source in programs.items() if not words or any(w in title for w in words)}
    agreeing = collections.Counter()
    config = SandboxConfig(preload=PACKAGES, max_sessions=1)
    with tempfile.TemporaryDirectory() as folder:
        async with open_runtime(mode="ptc", sandbox=config, store=MemoryStore()) as runtime:
            for number, (title, source) in enumerate(programs.items()):
                try:
                    found = await differences(runtime, source, Path(folder, str(number)), WAYS)
                except subprocess.CalledProcessError:
                    found = [f"it fails in CPython ({way})" for way in WAYS]
                agreeing.update(way for way in WAYS if not any(line.endswith(f"({way})") for line in found))
                print("DIFFERS" if found else "agrees ", title, *found, sep="\n    " if found else " ", flush=True)
    print(f"Of {len(programs)} programs, these agree:", ", ".join(f"{agreeing[way]} {way}" for way in WAYS))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", action="append")
    parser.add_argument("words", nargs="*")
    options = parser.parse_args()
    trio.run(main, options.samples or ["files.txt", "packages.txt", "notebooks.txt"], options.words)
