"""What the entries of ``preload`` stand for. One with a slash is a path, and any other is a name."""

import functools
import glob
import importlib.util
import os
import re
from collections.abc import Iterable


def checked_preload(entries: Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    """The entries with each path made absolute, since the working directory may change before a program runs."""

    def checked(entry: object) -> str:
        if isinstance(entry, os.PathLike) or (isinstance(entry, str) and "/" in entry):
            return os.path.abspath(os.fsdecode(entry))
        if isinstance(entry, str) and re.fullmatch(r"\w+([.-]\w+)*", entry):
            return entry
        raise refusal

    refusal = ValueError(f"preload must be a list of names of modules or packages, or of paths, not {entries!r}")
    if isinstance(entries, str):
        raise refusal
    return tuple(map(checked, entries))


def paths_of(preload: Iterable[str]) -> list[str]:
    return [entry for entry in preload if "/" in entry]


def modules_of(preload: Iterable[str]) -> list[str]:
    """The names to import, where ``preload`` may also have those to install by, such as ``scikit-learn``."""
    return list(dict.fromkeys(module for name in preload if "/" not in name for module in _modules_named(name)))


def folders_of(modules: Iterable[str]) -> list[str]:
    """Where this process finds them. An editable install may do so by an import hook, which the template lacks."""
    folders = []
    for module in modules:
        try:
            spec = importlib.util.find_spec(module.partition(".")[0])
        except ValueError:
            continue
        if spec is not None and spec.has_location and spec.origin is not None:
            place = os.path.dirname(spec.origin) if spec.submodule_search_locations else spec.origin
            folders.append(os.path.dirname(os.path.abspath(place)))
    return folders


def code_patterns(preload: Iterable[str]) -> list[str]:
    """Glob patterns for what is preloaded, and for all that an import would take in its place."""
    patterns = paths_of(preload)
    for module in modules_of(preload):
        name = module.partition(".")[0]
        try:
            spec = importlib.util.find_spec(name)
        except ValueError:
            continue
        if spec is not None:
            patterns += map(glob.escape, spec.submodule_search_locations or ())
        for folder in map(glob.escape, folders_of([name])):
            patterns += [f"{folder}/{name}", f"{folder}/__pycache__/{name}.*"]
            patterns += [f"{folder}/{name}{ending}" for ending in (".py", ".pyc", ".so", ".*.so")]
    return patterns


@functools.cache
def _modules_named(name: str) -> list[str]:
    try:
        if importlib.util.find_spec(name.partition(".")[0]):
            return [name]
    except ValueError:  # It is loaded, and has no spec.
        return [name]
    from importlib import metadata

    try:
        files = metadata.files(name) or []
    except metadata.PackageNotFoundError:
        files = []
    packages = {file.parts[0] for file in files if file.parts[1:] == ("__init__.py",)}
    modules = packages or {file.stem for file in files if len(file.parts) == 1 and file.suffix == ".py"}
    return sorted(module for module in modules if not module.startswith("_")) or [name]
