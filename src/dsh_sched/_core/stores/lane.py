"""A lane is one connection that many threads share, and their appends share a commit.

There is no writer thread, so a lone append pays for no switch of threads. A caller that finds the database idle does
all the work that is waiting, its own included. Those who arrive meanwhile wait, and make up the next group.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import attrs

from .database import Append, Database
from .interface import StoreError

T = TypeVar("T")


@attrs.define(eq=False)
class _Request:
    work: Append | Callable[[Database], Any]
    is_done: bool = False
    value: Any = None
    error: Exception | None = None

    def finish(self, value: Any = None, error: Exception | None = None) -> None:
        self.value = value
        self.error = error
        self.is_done = True


class Lane:
    def __init__(self, database: Database, after_fork_in_child: Callable[[], None] = lambda: None) -> None:
        self.database = database
        self._after_fork_in_child = after_fork_in_child
        self._reset()
        with _lanes_lock:
            _lanes.add(self)

    def append(self, append: Append) -> bool:
        """Whether it applied."""
        return cast(bool, self._submit(append))

    def run(self, function: Callable[[Database], T]) -> T:
        """Call it, perhaps on another caller's thread, with the database to itself."""
        return cast(T, self._submit(function))

    def before_fork(self) -> None:
        self._in_use.acquire()
        self.database.before_fork()

    def after_fork_in_parent(self) -> None:
        self._in_use.release()

    def after_fork_in_child(self) -> None:
        self.database.after_fork_in_child()
        self._reset()
        self._after_fork_in_child()

    def _reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._waiting: list[_Request] = []
        self._serving: _Request | None = None
        self._in_use = threading.Lock()  # Held while the database is used, so that a fork can wait for that to end.

    def _submit(self, work: Append | Callable[[Database], Any]) -> Any:
        request = _Request(work)
        try:
            group = self._wait_for_turn(request)
            if group:
                with self._in_use:
                    self._serve(group)
        finally:
            # After a KeyboardInterrupt the others' unfinished requests stay, and the next caller serves them.
            with self._changed:
                if request in self._waiting:
                    self._waiting.remove(request)
                if self._serving is request:
                    self._serving = None
                    self._waiting = [other for other in self._waiting if not other.is_done]
                    self._changed.notify_all()
        if request.error is not None:
            raise request.error
        return request.value

    def _wait_for_turn(self, request: _Request) -> list[_Request]:
        """The group that this caller must serve; none if another has served it."""
        with self._changed:
            self._waiting.append(request)
            while self._serving is not None and not request.is_done:
                self._changed.wait()
            if request.is_done:
                return []
            self._serving = request
            return list(self._waiting)

    def _serve(self, group: list[_Request]) -> None:
        appends = {request: request.work for request in group if isinstance(request.work, Append)}
        try:
            if appends:
                applied = self.database.append(list(appends.values()))
                for request, append in appends.items():
                    request.finish(append.token in applied)
            for request in group:
                if not isinstance(request.work, Append):
                    _call(request, request.work, self.database)
        except StoreError as error:
            # The rest fail too. Otherwise each would wait for its own timeout, one after another.
            for request in group:
                if not request.is_done:
                    request.finish(error=StoreError(*error.args))


def _call(request: _Request, function: Callable[[Database], Any], database: Database) -> None:
    try:
        request.finish(function(database))
    except StoreError:
        raise
    except Exception as error:
        request.finish(error=error)  # It belongs to the one who asked, not to the one who serves.


# The lock is held across a fork, so that the three hooks see the same lanes.
_lanes_lock = threading.Lock()
_lanes: weakref.WeakSet[Lane] = weakref.WeakSet()
_forking: list[Lane] = []


def _before_fork() -> None:
    _lanes_lock.acquire()
    for lane in list(_lanes):
        lane.before_fork()
        _forking.append(lane)


def _after_fork_in_parent() -> None:
    while _forking:
        _forking.pop().after_fork_in_parent()
    _lanes_lock.release()


def _after_fork_in_child() -> None:
    while _forking:
        _forking.pop().after_fork_in_child()
    _lanes_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
