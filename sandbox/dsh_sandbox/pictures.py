"""``show_image``, by which a program shows the model a picture, and what becomes of matplotlib's open figures."""

import binascii
import io
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

MAX_PICTURES = 20
MAX_PICTURE_BYTES = 3_750_000  # In base64 that is the 5 MB which the strictest provider takes.
_SIGNATURES = {b"\x89PNG\r\n\x1a\n": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif"}


def media_type(data: bytes) -> str | None:
    """Of the kinds that models can look at."""
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "image/webp"
    return next((kind for signature, kind in _SIGNATURES.items() if data.startswith(signature)), None)


_seen: weakref.WeakSet[Any] = weakref.WeakSet()  # The figures that have been shown.


class _Screen:
    send: Callable[..., None]
    shown = 0


def attach(send: Callable[..., None]) -> None:
    """Before each program, which may show `MAX_PICTURES` of its own."""
    _Screen.send = send
    _Screen.shown = 0


def show_image(data: Any) -> None:
    """Show a PNG, JPEG, GIF or WebP, given as bytes or by its path, or a matplotlib figure or a Pillow image."""
    picture = _bytes_of(data)
    if media_type(picture) is None:
        raise ValueError("show_image takes a PNG, JPEG, GIF or WebP, and this is none of them")
    if len(picture) > MAX_PICTURE_BYTES:
        raise ValueError(f"a picture may have {MAX_PICTURE_BYTES:,} bytes and this has {len(picture):,}; scale it down")
    if _Screen.shown >= MAX_PICTURES:
        raise RuntimeError(f"a program may show {MAX_PICTURES} pictures; combine them, as with subplots")
    _Screen.shown += 1
    _Screen.send("image", binascii.b2a_base64(picture, newline=False).decode())


def show_figures(*args: object, **options: object) -> None:
    """``pyplot.show``, as in a notebook: the open figures are shown, and closed.

    One that is blank, or that the model has already seen as it is now, is only closed.
    """
    pyplot = sys.modules["matplotlib.pyplot"]
    figures = [pyplot.figure(number) for number in pyplot.get_fignums()]
    pyplot.close("all")
    # Every figure has its background for a child.
    unseen = [each for each in figures if len(each.get_children()) > 1 and (each.stale or each not in _seen)]
    room = MAX_PICTURES - _Screen.shown
    for figure in unseen[:room]:
        show_image(figure)
    if unseen[room:]:
        print(f"[{len(unseen) - room} more figures were not shown: a program may show {MAX_PICTURES} pictures.]")


def show_what_is_open() -> None:
    """A program has ended. As after a notebook's cell, no figure is left for the next to draw on."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is not None and pyplot.get_fignums():
        try:
            show_figures()
        except Exception as error:  # The program did not ask for this, and is not failed by it.
            print(f"[A figure that was left open could not be shown: {type(error).__name__}: {error}]")


def _bytes_of(data: Any) -> bytes:
    if isinstance(data, (bytes, bytearray, memoryview)):
        return bytes(data)
    if isinstance(data, io.BytesIO):
        return data.getvalue()
    if isinstance(data, (str, os.PathLike)):
        with open(data, "rb") as file:
            return file.read()
    buffer = io.BytesIO()
    figure = getattr(data, "figure", data)  # DataFrame.plot gives axes.
    if hasattr(figure, "savefig"):
        figure.savefig(buffer, format="png", bbox_inches="tight")
        figure.stale = False  # matplotlib sets it at the next change.
        _seen.add(figure)
    elif hasattr(data, "save") and hasattr(data, "convert"):
        (data if data.mode in ("RGB", "L", "P") else data.convert("RGBA")).save(buffer, format="PNG")
    else:
        raise TypeError(f"show_image takes bytes, a path, a figure or a Pillow image, not {type(data).__name__}")
    return buffer.getvalue()
