"""The exception of a failed step as JSON, and back, so that a resumed body handles it as it did the first time.

What comes back is of the same class, and has the same message, and the arguments and attributes that were JSON. No
module is imported and no constructor is run, so a record cannot make the host run code. A class of an extension
module may not allow that, and the nearest base that does then stands in for it.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

from ..values.errors import message_of
from ..values.json import NotJsonError, freeze, thaw
from .results import Entry

_OF_OS_ERRORS = ("errno", "strerror", "filename")


def error_to_json(error: Exception) -> Entry:
    kind = type(error)
    attributes = {name: getattr(error, name) for name in _OF_OS_ERRORS if isinstance(error, OSError)} | vars(error)
    message = "" if not error.args and message_of(error) == kind.__name__ else message_of(error)
    entry: Entry = {"class": [kind.__module__, kind.__qualname__], "message": message, "attributes": {}}
    for name, value in {"args": list(error.args), **attributes}.items():
        with contextlib.suppress(NotJsonError):
            entry["attributes"][name] = freeze(value)
    if isinstance(error, ExceptionGroup):
        entry |= {"title": error.message, "members": [error_to_json(member) for member in error.exceptions]}
    return entry


def error_from_json(entry: Entry) -> Exception:
    # A class that a function makes is made anew each time, and the latest is the one that the body knows.
    found = [each for each in _classes(Exception) if [each.__module__, each.__qualname__] == entry["class"]]
    kind = next((each for each in reversed(found) if "_is_replayed" not in vars(each)), RuntimeError)
    for base in kind.__mro__:
        if issubclass(base, Exception):
            with contextlib.suppress(TypeError):
                return _instance_of(base, entry)
    raise AssertionError("Exception itself can be rebuilt")


def _instance_of(base: type[Exception], entry: Entry) -> Exception:
    message = entry["message"]
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "_is_replayed": True}
    kind: Any = types.new_class(
        base.__name__, (base,), exec_body=lambda space: space.update(names, __str__=lambda self: message)
    )
    built_in = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    group = (entry["title"], [error_from_json(each) for each in entry["members"]]) if "members" in entry else ()
    error: Exception = built_in.__new__(kind, *group)
    for name, value in {"args": [message], **thaw(entry["attributes"])}.items():
        with contextlib.suppress(AttributeError):
            setattr(error, name, value)
    return error


def _classes(base: type[Exception]) -> Iterator[type[Exception]]:
    yield base
    for each in type.__subclasses__(base):
        yield from _classes(each)
