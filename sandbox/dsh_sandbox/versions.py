"""Which code the template has loaded, so that the host can say why a record does not replay."""

import contextlib
import sys
import zlib


def of_loaded_packages() -> dict[str, str]:
    """For each package, its version and a checksum of its loaded source, which may change under one version."""
    checksums: dict[str, int] = {}
    for name, module in sorted(sys.modules.items()):
        package, path = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        is_pythons = package in sys.stdlib_module_names or package.startswith("_sysconfigdata")
        if not is_pythons and isinstance(path, str) and path.endswith(".py"):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                checksums[package] = zlib.crc32(file.read(), checksums.get(package, 0))
    versions = {}
    for package, checksum in checksums.items():
        version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
        versions[package] = f"{version} ({checksum:08x})" if isinstance(version, str) else f"{checksum:08x}"
    return versions
