"""What a package shows, as a notebook would have it. The reader is a model, which no terminal's width limits."""

import contextlib
import io
import logging
import sys
from typing import Any

from . import pictures

MAX_COLUMNS = 100  # Of a table. Past it the middle ones are left out, and the table says so.
_WIDTH = 10_000
_told: set[str] = set()


def begin_program() -> None:
    _told.clear()


def display(*values: object, **options: object) -> None:
    """Show each value: a figure or an image as a picture, and any other by its ``repr``."""
    for value in values:
        if not show_if_picture(value):
            print(repr(value))


def show_if_picture(value: object) -> bool:
    def is_a(module: str, name: str) -> bool:
        return isinstance(value, getattr(sys.modules.get(module), name, ()))

    if is_a("plotly.basedatatypes", "BaseFigure"):
        tell_of_plotly()
    elif is_a("matplotlib.figure", "Figure") or is_a("PIL.Image", "Image"):
        pictures.show_image(value)
    else:
        return False
    return True


def tell_of_plotly(*args: object, **options: object) -> None:
    _tell_once(
        "A Plotly figure needs a browser, so it cannot be shown here. fig.write_html(path) saves it for a person; "
        "to look at a chart yourself, draw it with matplotlib."
    )


def widen_pandas(pandas: Any) -> None:
    pandas.options.display.max_columns = MAX_COLUMNS
    pandas.options.display.width = _WIDTH


def widen_duckdb(duckdb: Any) -> None:
    relation = duckdb.DuckDBPyRelation
    real_show = relation.show

    def show(self: object, *, max_width: int | None = None, **options: object) -> None:
        real_show(self, max_width=max_width or _WIDTH, **options)

    def as_text(self: object) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as text:
            show(self)
        return text.getvalue().removesuffix("\n")

    relation.show, relation.__repr__, relation.__str__ = show, as_text, as_text


def tell_of_fonts_once(font_manager: Any) -> None:
    """matplotlib logs a missing font for each piece of text that it measures."""

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            _tell_once(f"{record.getMessage()} Only matplotlib's own fonts are here; addfont(path) adds one.")
        return record.levelno < logging.WARNING

    logging.getLogger(font_manager.__name__).addFilter(is_new)


def tell_of_glyphs_once(*args: object) -> None:
    _tell_once("The chart's font lacks some of its characters, which are drawn as boxes; addfont(path) adds a font.")


def _tell_once(note: str) -> None:
    if note not in _told:
        _told.add(note)
        print(f"[{note}]", file=sys.stderr)
