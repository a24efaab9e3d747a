"""Every way in which a program can read the time, and how to make them all read one `Clock`."""

import ctypes
import datetime
import gc
import time
from collections.abc import Callable
from typing import Any, Protocol

from . import redirect

_NAMES = """
    asctime clock_gettime clock_gettime_ns ctime gmtime localtime monotonic monotonic_ns perf_counter
    perf_counter_ns process_time process_time_ns sleep strftime thread_time thread_time_ns time time_ns
""".split()  # noqa: SIM905
_FUNCTIONS = {name: redirect.Redirectable(getattr(time, name)) for name in _NAMES}
REAL = {name: function.real for name, function in _FUNCTIONS.items()}
sleeps = 0
sqlite_time_ns: Callable[[], int] = REAL["time_ns"]


class Clock(Protocol):
    def monotonic_ns(self) -> int: ...
    def time_ns(self) -> int: ...
    def process_time_ns(self) -> int: ...
    def sqlite_time_ns(self) -> int: ...
    def sleep(self, seconds: float) -> None: ...


def install() -> None:
    """For the template, before it loads any package. Nothing changes until `pin`."""
    redirect.install(_FUNCTIONS.values())
    _FUNCTIONS["sleep"].point_to(_counted(REAL["sleep"]))


def pin(clock: Clock) -> None:
    global sqlite_time_ns
    sqlite_time_ns = clock.sqlite_time_ns
    for name, function in _time_functions(clock).items():
        _FUNCTIONS[name].point_to(function)

    def now(cls: type[datetime.datetime], tz: datetime.tzinfo | None = None) -> datetime.datetime:
        return cls.fromtimestamp(time.time(), tz)

    def utcnow(cls: type[datetime.datetime]) -> datetime.datetime:
        return now(cls, datetime.UTC).replace(tzinfo=None)

    def today(cls: type[datetime.date]) -> datetime.date:
        return cls.fromtimestamp(time.time())

    _replace_class_methods(datetime.datetime, now, utcnow)
    _replace_class_methods(datetime.date, today)


def _counted(sleep: Callable[[float], None]) -> Callable[[float], None]:
    def counted(seconds: float, /) -> None:
        global sleeps
        sleeps += 1
        sleep(seconds)

    return counted


def _time_functions(clock: Clock) -> dict[str, Callable[..., Any]]:
    def clock_gettime_ns(which: int, /) -> int:
        if which == time.CLOCK_REALTIME:
            return clock.time_ns()
        if which in (time.CLOCK_PROCESS_CPUTIME_ID, time.CLOCK_THREAD_CPUTIME_ID):
            return clock.process_time_ns()
        return clock.monotonic_ns()

    def in_seconds(read: Callable[..., int]) -> Callable[..., float]:
        return lambda *args: read(*args) / 1e9

    def of_now_by_default(name: str) -> Callable[..., Any]:
        return lambda seconds=None, /: REAL[name](time.time() if seconds is None else seconds)

    counters: dict[str, Callable[..., int]] = {
        "clock_gettime": clock_gettime_ns,
        "monotonic": clock.monotonic_ns,
        "perf_counter": clock.monotonic_ns,
        "process_time": clock.process_time_ns,
        "thread_time": clock.process_time_ns,
        "time": clock.time_ns,
    }
    return {
        **{f"{name}_ns": read for name, read in counters.items()},
        **{name: in_seconds(read) for name, read in counters.items()},
        **{name: of_now_by_default(name) for name in ("ctime", "gmtime", "localtime")},
        "asctime": lambda *when: REAL["asctime"](*(when or [time.localtime()])),
        "strftime": lambda form, *when: REAL["strftime"](form, *(when or [time.localtime()])),
        "sleep": _counted(clock.sleep),
    }


def _replace_class_methods(owner: type, *functions: Callable[..., Any]) -> None:
    """These read the clock in C. A subclass in the type's place would break `type(x) is`, and pickling."""
    (attributes,) = gc.get_referents(vars(owner))
    attributes.update({function.__name__: classmethod(function) for function in functions})
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
