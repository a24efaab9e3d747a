"""What a program has done to files, gathered from the ``meta["files"]`` of its sub-calls. No I/O."""

import json
from collections.abc import Mapping

KINDS = ("made", "changed", "removed")
_MAX_LISTED = 1_000  # Of each kind, in ``meta``.
_MAX_TOLD = 20  # Of each kind, in the text.
# What two changes of one file come to. A file that was made and removed again is not listed.
_TOGETHER = {("made", "changed"): "made", ("made", "removed"): None, ("removed", "made"): "changed"}


class ChangedFiles:
    def __init__(self) -> None:
        self._kinds: dict[str, str] = {}  # By path.

    def add(self, meta: object) -> None:
        files = meta.get("files") if isinstance(meta, Mapping) else None
        for kind in KINDS if isinstance(files, Mapping) else ():
            paths = files.get(kind) if isinstance(files, Mapping) else None
            for path in paths if isinstance(paths, list) else ():
                if isinstance(path, str):
                    together = _TOGETHER.get((self._kinds.pop(path, ""), kind), kind)
                    if together is not None:
                        self._kinds[path] = together

    def as_meta(self) -> dict[str, object]:
        if not self._kinds:
            return {}
        return {"files": {kind: self._paths(kind)[:_MAX_LISTED] for kind in KINDS}}

    def as_remarks(self) -> list[str]:
        if not self._kinds:
            return []
        sentences = []
        for kind in KINDS:
            paths = self._paths(kind)
            names = [json.dumps(path, ensure_ascii=not path.isprintable()) for path in paths[:_MAX_TOLD]]
            if len(paths) > _MAX_TOLD:
                names.append(f"and {len(paths) - _MAX_TOLD:,} more")
            if names:
                sentences.append(f"{kind} {', '.join(names)}")
        return [f"[Files: {'; '.join(sentences)}.]"]

    def _paths(self, kind: str) -> list[str]:
        return sorted(path for path, each in self._kinds.items() if each == kind)
