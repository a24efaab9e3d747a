"""The template's first steps, which must come before it imports anything else."""

import gc
import importlib
import sys
from typing import Any

from . import files, imports


def main(descriptor: int, settings: Any) -> None:
    gc.disable()  # Nearly all that it loads is kept, so one collection at the end will do.
    files.install()
    imports.watch_imports()
    # asyncio would load OpenSSL's TLS library, which no program can use and every fork would pay for.
    sys.modules["ssl"] = None  # type: ignore[assignment]
    importlib.import_module("asyncio")
    del sys.modules["ssl"]
    from . import template

    template.main(descriptor, settings)
