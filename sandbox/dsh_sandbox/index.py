"""The index: the only real files that a program can read, by asking the host. The template makes it.

It has the standard library, the time zones, and for each preloaded package the files of its distribution and of
those that it needs. Code that no installer has recorded, such as a project's own, lies among settings and keys. Of
that it has only modules: those at and below a preloaded name, and those that they imported. Any other file is there
because the user has named its path.
"""

import csv
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

# Other people's packages, and large parts that no program can use.
_NOT_STANDARD = re.compile(
    r"(site|dist)-packages|config-.*|(site|user)customize\.py|test|idlelib|tkinter|turtledemo|ensurepip|lib2to3"
)
_NOT_ZONES = re.compile(r"posix|right")  # Copies of the rest.
_DEVELOPMENT_EXTRA = re.compile(r"(test|dev|doc|lint|typ|bench|build|release|example|check|cover).*")
_SITE_FOLDERS = ("site-packages", "dist-packages")
_NOT_SERVED = ("direct_url.json", ".pth")  # They tell where the host got a package, and may hold a password.


class Index:
    def __init__(self) -> None:
        self.files: set[str] = set()
        self.folders: set[str] = set()  # Each holds nothing but installed files.
        self.packages: set[str] = set()  # The top-level modules that are not Python's own.
        self._installed: dict[str, _Distribution] = {}

    def add_standard_library(self) -> None:
        import zoneinfo

        library = os.path.dirname(os.__file__)
        for folder in {library, *(path for path in sys.path if path.endswith("/lib-dynload"))}:
            self._add_folder(folder, _NOT_STANDARD)
        for folder in zoneinfo.TZPATH:
            self._add_folder(folder, _NOT_ZONES)
        fallback = importlib.util.find_spec("tzdata")
        for folder in (fallback and fallback.submodule_search_locations) or ():
            self._add_folder(folder)

    def add_packages(self, names: Iterable[str], *, extras: bool) -> None:
        """Add the distributions of top-level modules, all that they require, and their installed ``extras``."""
        wanted = set(names) - sys.stdlib_module_names - self.packages
        if not wanted:
            return
        installed = self._installed = self._installed or _distributions()
        owners = [each for each in installed.values() if (each.modules | each.unrecorded_modules) & wanted]
        pending = owners + [installed.get(name) for each in owners if extras for name in each.extras()]
        seen = set()
        while pending:
            distribution = pending.pop()
            if distribution is not None and distribution not in seen:
                seen.add(distribution)
                pending += map(installed.get, distribution.requirements())
                self.files.update(distribution.files())
                if distribution.has_record:
                    self.folders.add(distribution.folder)
                # These are not looked up by name, as one such as "tests" might lead to a folder of the user's.
                self.packages |= distribution.modules
                for name in distribution.unrecorded_modules:
                    self._add_system_package(distribution.folder, name)
        self.packages |= set(filter(_spec_of, wanted))

    def add_modules(self, named: Iterable[str], imported: Iterable[str]) -> None:
        """Add the modules that no distribution has brought. All of ``named`` and ``imported`` are loaded."""
        for spec in filter(None, map(_spec_of, named)):
            if spec.origin not in self.files:
                for folder in spec.submodule_search_locations or ():
                    # Distributions can share a namespace package, and each has brought its own files.
                    if spec.has_location or not any(file.startswith(f"{folder}/") for file in self.files):
                        self.files.update(_modules_in(folder))
                        self.folders.add(folder)
        for spec in filter(None, map(_spec_of, imported)):
            if spec.has_location and spec.origin and spec.origin not in self.files:
                self.files.add(spec.origin)
                self.folders.update(spec.submodule_search_locations or ())

    def add_path(self, path: str) -> None:
        """Add a file, or a folder less its dot files and files of secrets. Raises if it is not there."""
        from .file_names import HIDDEN, Patterns, parts_of  # Few templates need it.

        os.stat(path)
        hidden = Patterns(HIDDEN, with_copies=True)
        self.folders.add(path)
        for file in _files_at(path):
            names = os.path.relpath(file, path), os.path.relpath(os.path.realpath(file), os.path.realpath(path))
            if not any(hidden.covering(parts_of(name)) for name in names):
                self.files.add(file)

    def as_tree(self) -> dict[str, list[str]]:
        """The names in each folder, from ``/`` down. Bytecode counts as a part of its source."""
        tree: dict[str, list[str]] = {"/": []}

        def add(path: str) -> None:
            folder, _, name = path.rpartition("/")
            folder = folder or "/"
            if folder not in tree:
                add(folder)
                tree[folder] = []
            tree[folder].append(name)

        ending = importlib.util.cache_from_source("x.py").rpartition("/x")[2]
        sources = (path[:-3].rpartition("/") for path in self.files if path.endswith(".py"))
        bytecode = {f"{folder}/__pycache__/{stem}{ending}" for folder, _, stem in sources}
        for path in self.files | bytecode:
            add(path)
        return tree

    def _add_system_package(self, site: str, name: str) -> None:
        """A system's package manager installs a package whole and leaves no record. An editable one lies elsewhere."""
        spec = os.path.basename(site) in _SITE_FOLDERS and importlib.machinery.PathFinder.find_spec(name, [site])
        if spec:
            self.packages.add(name)
            for path in spec.submodule_search_locations or [str(spec.origin)]:
                self._add_folder(path)

    def _add_folder(self, top: str, excluded: re.Pattern[str] | None = None) -> None:
        self.folders.add(top)
        self.files.update(_files_at(top, excluded))


class _Distribution:
    def __init__(self, name: str, metadata: Any, headers: str) -> None:
        self._metadata = metadata
        self._headers = headers
        self.folder = os.path.abspath(metadata.locate_file(""))
        self._record = metadata.read_text("RECORD") or ""
        self.has_record = bool(self._record)
        tops = set(re.findall(r"\n([^\n,/]+)", f"\n{self._record}"))
        names = {top.partition(".")[0] for top in tops if "." not in top or top.endswith((".py", ".so"))}
        self.modules = {top for top in names if top.isidentifier() and not top.startswith(("__", "_editable"))}
        self.unrecorded_modules: set[str] = set()
        if not self.modules:  # An editable install records none, and a system's packages often have no record.
            self.unrecorded_modules.update((metadata.read_text("top_level.txt") or name).split())

    def files(self) -> Iterator[str]:
        for name, *_ in filter(None, csv.reader(self._record.splitlines())):
            if not name.startswith("/") and ".." not in name.split("/") and not name.endswith(_NOT_SERVED):
                yield f"{self.folder}/{name}"

    def requirements(self) -> set[str]:
        """Whatever their markers say: one that is for another platform is seldom installed."""
        return {name for name, extra in self._requires() if extra is None}

    def extras(self) -> set[str]:
        """The packages that its extras name, less those for its own development."""
        useful, developers, all_ = set[str](), set[str](), set[str]()
        for name, extra in self._requires():
            if extra is not None:
                (developers if _DEVELOPMENT_EXTRA.fullmatch(extra) else all_ if extra == "all" else useful).add(name)
        return useful | (all_ - developers)

    def _requires(self) -> Iterator[tuple[str, str | None]]:
        lines = re.findall(r"^Requires-Dist: *(.*(?:\n[ \t].*)*)", self._headers, re.MULTILINE | re.IGNORECASE)
        for line in lines or (not self.has_record and self._metadata.requires) or ():  # An egg has them in a file.
            extra = re.search(r"""extra\s*==\s*["']([^"']+)""", line)
            yield _normalised(re.split(r"[^\w.-]", line)[0]), extra[1] if extra else None


def _spec_of(name: str) -> importlib.machinery.ModuleSpec | None:
    """Python's own modules give none, and nor does one that was made in memory."""
    if name.partition(".")[0] in sys.stdlib_module_names:
        return None
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:
        return None
    return spec if isinstance(spec, importlib.machinery.ModuleSpec) else None


def _files_at(top: str, excluded: re.Pattern[str] | None = None) -> Iterator[str]:
    """The file itself, or those below a folder, less the names that begin with a dot."""
    if os.path.isfile(top):
        yield top
    for folder, below, names in os.walk(top):
        for found in (below, names):
            found[:] = [name for name in found if not name.startswith((".", "__pycache__"))]
            if folder == top and excluded:
                found[:] = [name for name in found if not excluded.fullmatch(name)]
        yield from (f"{folder}/{name}" for name in names)


def _modules_in(top: str) -> Iterator[str]:
    """The files in and below a package's folder that an import could name."""
    suffixes = {".py", *importlib.machinery.EXTENSION_SUFFIXES}
    for folder, below, names in os.walk(top):
        below[:] = [name for name in below if name.isidentifier() and name != "__pycache__"]
        for name in names:
            stem, dot, suffix = name.partition(".")
            if re.fullmatch(r"\w+", stem) and dot + suffix in suffixes:
                yield f"{folder}/{name}"


def _distributions() -> dict[str, _Distribution]:
    import importlib.metadata

    found: dict[str, _Distribution] = {}
    for each in importlib.metadata.distributions():
        # To parse the metadata of all that is installed would take several times as long.
        headers = (each.read_text("METADATA") or each.read_text("PKG-INFO") or "").partition("\n\n")[0]
        name = re.search(r"^Name: *(\S+)", headers, re.MULTILINE)
        if name and _normalised(name[1]) not in found:  # The first on the path is the one that is imported.
            found[_normalised(name[1])] = _Distribution(_normalised(name[1]), each, headers)
    return found


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()
