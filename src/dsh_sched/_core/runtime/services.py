"""What all scopes of one runtime share."""

import functools
import glob
import os
import threading
import weakref
from collections.abc import Iterable
from typing import TypeAlias

import attrs

from ..durable.runs import Runs
from ..log.events import LogSink
from ..log.file import FileLog, file_patterns
from ..log.journal import Journal
from ..pipeline.stamps import Stamps
from ..ptc.catalogue import Catalogue
from ..ptc.pool import Sandbox
from ..ptc.preload import code_patterns
from ..ptc.session import Sessions, SessionState
from ..ptc.transports import session_run_code_tool
from ..scheduler.lifetime import Drivers
from ..scheduler.rules import Rules
from ..stores.leased import LeasedStore
from ..tools.definition import ToolDefinition, is_async
from ..tools.registry import RUN_CODE, Layer
from .notes import Notebook

LogTarget: TypeAlias = str | os.PathLike[str] | LogSink


@attrs.define(eq=False)
class Services:
    drivers: Drivers
    runs: Runs
    sandbox: Sandbox
    stamps: Stamps
    batch_rules: Rules
    max_prompt_chars: int
    sessions: Sessions
    lock: threading.RLock = attrs.Factory(threading.RLock)  # For making and closing agents, from any thread.
    notebook: Notebook = attrs.Factory(Notebook)
    # Glob patterns, each with whether its files may be read. None is ever removed, as the files outlive their use.
    _reserved: dict[tuple[str, bool], None] = attrs.Factory(dict)
    _closed: bool = False
    _session_run_code: ToolDefinition | None = None
    # By real path or by the sink's identity, so that scopes that name one log share its writer.
    _journals: dict[str | int, Journal] = attrs.Factory(dict)
    _catalogues: weakref.WeakKeyDictionary[Layer, Catalogue] = attrs.Factory(weakref.WeakKeyDictionary)

    def catalogue(self, layer: Layer) -> Catalogue:
        tools, known = layer.visible(), self._catalogues.get(layer)
        if known is None or known.tools != tools:
            in_session = layer in self.sessions.by_layer
            known = Catalogue(tools, self.max_prompt_chars, self.sandbox.config, in_session=in_session)
            self._catalogues[layer] = known
        return known

    def add_session(self, layer: Layer, path: tuple[str, ...], session_id: str | None) -> SessionState:
        """Give the agent of this layer a session. With an id it is kept in the store."""
        if self._session_run_code is None:
            self._session_run_code = session_run_code_tool(self.sessions, layer.registry)
        layer.transports = {**layer.transports, RUN_CODE: self._session_run_code}
        state = self.sessions.by_layer[layer] = SessionState(self.sessions, layer, path, session_id)
        return state

    def reserve(self, patterns: Iterable[str], *, readable: bool = False) -> None:
        with self.lock:
            self._reserved.update(dict.fromkeys((pattern, readable) for pattern in patterns))

    def reserved_files(self) -> tuple[tuple[str, bool], ...]:
        """The glob pattern of each file that the file tools must keep from, and whether they may read it."""
        with self.lock:
            reserved = tuple(self._reserved)
        store = self.runs.store
        of_store = store.file_patterns if isinstance(store, LeasedStore) else ()
        imported = ((glob.escape(path), True) for path in self.sandbox.loose_modules)
        return (*reserved, *((pattern, False) for pattern in of_store), *self._preloaded_code, *imported)

    @functools.cached_property
    def _preloaded_code(self) -> list[tuple[str, bool]]:
        patterns = code_patterns(self.sandbox.config.preload)
        return [(each, True) for pattern in patterns for each in (pattern, os.path.realpath(pattern))]

    def hold_journal(self, log: LogTarget) -> Journal:
        key = os.path.realpath(log) if isinstance(log, (str, os.PathLike)) else id(log)
        with self.lock:
            if self._closed:
                raise RuntimeError("the runtime is closed; make agents inside its `async with` block")
            if key not in self._journals:
                self._journals[key] = self._open_journal(key, log)
            journal = self._journals[key]
            journal.hold()
        return journal

    def close_journals(self) -> None:
        self._closed = True
        for journal in list(self._journals.values()):
            journal.close()

    def _open_journal(self, key: str | int, log: LogTarget) -> Journal:
        if isinstance(log, (str, os.PathLike)):
            file = FileLog(log)
            self.reserve(file_patterns(file))
            return Journal(file, self.stamps.now, lambda: self._forget(key, file))
        append = getattr(log, "append", None)
        if not callable(append) or is_async(append):
            raise TypeError(f"log must be a path, or an object with a plain append(event), not {log!r}")
        if isinstance(log, FileLog):
            self.reserve(file_patterns(log))
        return Journal(log, self.stamps.now, lambda: self._forget(key, None))

    def _forget(self, key: str | int, file: FileLog | None) -> None:
        with self.lock:
            self._journals.pop(key, None)
            if file is not None:
                file.close()
