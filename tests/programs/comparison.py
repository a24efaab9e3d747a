"""Runs the model-written programs of samples/files.txt and samples/packages.txt in the sandbox and in plain CPython.

They agree if they print the same and leave the same files. The tests run a part; for all of them:

    PYTHONPATH=tests python -m programs.comparison [WORDS OF A TITLE]
"""

import bz2
import contextlib
import gzip
import lzma
import os
import sqlite3
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import trio

from dsh_sched import SandboxConfig, open_runtime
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
}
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
    if path.suffix in (".zip", ".xlsx", ".npz"):
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist() if name != "docProps/core.xml"}
    if path.suffix == ".db":
        with contextlib.closing(sqlite3.connect(path)) as connection:
            return list(connection.iterdump())
    packer = {".gz": gzip, ".bz2": bz2, ".xz": lzma}.get(path.suffix)
    return packer.decompress(path.read_bytes()) if packer else path.read_bytes()


def _files(root):
    paths = [path for path in root.rglob("*") if not path.name.endswith(("-wal", "-shm"))]
    return {str(path.relative_to(root)): (oct(path.lstat().st_mode), _content(path)) for path in paths}


async def differences(runtime, source, folder):
    """Nothing, if the two agree."""
    ours, theirs = folder / "ours", folder / "theirs"
    for root in (ours, theirs):
        fill(root)
    with runtime.agent("compared") as agent:
        for definition in workspace_tools(ours, write=True, files=True):
            agent.register(definition)
        result = await agent.execute(program(source))
    command = [sys.executable, "-s", "-P", "-X", "utf8", "-c", source]
    environment = {**_ENVIRONMENT, "MPLCONFIGDIR": str(folder.parent / "matplotlib")}
    plain = await trio.run_process(command, capture_stdout=True, cwd=theirs, env=environment)
    if result.is_error:
        return [result.text]
    expected = plain.stdout.decode().removesuffix("\n").split("\n") if plain.stdout else []
    found = [] if result.value["logs"] == expected else [f"printed {result.value['logs']}, not {expected}"]
    left, wanted = _files(ours), _files(theirs)
    names = sorted(name for name in left.keys() | wanted.keys() if left.get(name) != wanted.get(name))
    return found + [f"{name} is {left.get(name)!r:.200}, not {wanted.get(name)!r:.200}" for name in names]


async def main(words):
    programs = samples("files.txt") | samples("packages.txt")
    programs = {title: source for title, source in programs.items() if not words or any(w in title for w in words)}
    agreeing = 0
    with tempfile.TemporaryDirectory() as folder:
        async with open_runtime(mode="ptc", sandbox=SandboxConfig(preload=PACKAGES)) as runtime:
            for number, (title, source) in enumerate(programs.items()):
                found = await differences(runtime, source, Path(folder, str(number)))
                agreeing += not found
                print("DIFFERS" if found else "agrees ", title, *found, sep="\n    " if found else " ", flush=True)
    print(f"{agreeing} of {len(programs)} agree")


if __name__ == "__main__":
    trio.run(main, sys.argv[1:])
