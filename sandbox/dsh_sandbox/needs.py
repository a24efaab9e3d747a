"""All that is particular to a package: what it needs to work with one processor, no real files and no screen."""

import io
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from . import notebook, pictures

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
# The budget counts addresses, so what is freed must be unmapped. And no thread of the template's survives a fork.
_LEAN_JEMALLOC = "retain:false,background_thread:false,narenas:1,dirty_decay_ms:0,muzzy_decay_ms:0"


class Needs(NamedTuple):
    environment: Mapping[str, str] = {}
    imports: Sequence[str] = ()  # Too slow for each program to import, or in need of the real system.
    changes: Mapping[str, Callable[[Any], object]] = {}  # To these modules, once they are imported.


def _set(path: str, value: object) -> Callable[[Any], None]:
    def change(owner: Any) -> None:
        *names, last = path.split(".")
        for name in names:
            owner = getattr(owner, name)
        setattr(owner, last, value)

    return change


def _show(picture: object, *args: object, **options: object) -> None:
    pictures.show_image(picture)


def _opening(name: str, place: int, mode: str) -> Callable[[Any], None]:
    """Have a function be given an open file, where it is given a path as the argument in that place."""

    def change(module: Any) -> None:
        real = getattr(module, name)

        def with_open_file(*args: Any, **options: Any) -> Any:
            if len(args) <= place or not isinstance(args[place], (str, os.PathLike)):
                return real(*args, **options)
            with open(args[place], mode) as file:
                return real(*args[:place], file, *args[place + 1 :], **options)

        setattr(module, name, with_open_file)

    return change


def _close_workbook_at_failure(excel: Any) -> None:
    """Left to a finalizer, half a workbook would pass for a whole one, should the program catch the exception."""
    save = excel.ExcelWriter.save

    def save_and_close(writer: Any) -> None:
        with writer._archive:
            save(writer)

    excel.ExcelWriter.save = save_and_close


def _parse_metrics_when_used(afm: Any) -> None:
    """Listing matplotlib's fonts needs only the headers of its sixty AFM files, and the rest is slow to parse."""
    parse_all, parse_header = afm.AFM.__init__, afm._parse_header

    def begin(font: Any, file: Any) -> None:
        font._unparsed = file.read()
        font._header = parse_header(io.BytesIO(font._unparsed))

    def finish(font: Any, name: str) -> Any:
        if "_unparsed" in vars(font):
            parse_all(font, io.BytesIO(vars(font).pop("_unparsed")))
        return object.__getattribute__(font, name)

    afm.AFM.__init__, afm.AFM.__getattr__ = begin, finish


# With confinement="process" no filter traps what compiled code opens, and these are what pandas calls with a path.
UNTRAPPED_CHANGES = [
    ("lxml.etree", _opening("parse", 0, "rb")),
    ("pyarrow.parquet", _opening("read_table", 0, "rb")),
    ("pyarrow.parquet", _opening("write_table", 1, "wb")),
]

NEEDS = {
    "duckdb": Needs({"DUCKDB_JE_MALLOC_CONF": _LEAN_JEMALLOC}, changes={"duckdb": notebook.widen_duckdb}),
    "joblib": Needs(
        {"JOBLIB_MULTIPROCESSING": "0"},
        changes={"joblib._parallel_backends": _set("ThreadingBackend.effective_n_jobs", lambda self, n_jobs: 1)},
    ),
    "matplotlib": Needs(
        {"MPLBACKEND": "agg", "MPL_IGNORE_SYSTEM_FONTS": "1"},
        ["matplotlib.pyplot", "matplotlib.backends.backend_agg"],
        {
            "matplotlib.pyplot": _set("show", pictures.show_figures),
            "matplotlib.figure": _set("Figure.show", _show),
            "matplotlib._afm": _parse_metrics_when_used,
            "matplotlib.font_manager": notebook.tell_of_fonts_once,
            "matplotlib._text_helpers": _set("warn_on_missing_glyph", notebook.tell_of_glyphs_once),
        },
    ),
    "openpyxl": Needs(
        {"OPENPYXL_LXML": "False"},  # lxml would open its temporary files from C, which is not always trapped.
        changes={"openpyxl.writer.excel": _close_workbook_at_failure},
    ),
    "pandas": Needs(changes={"pandas": notebook.widen_pandas}),
    # Its fonts look for the system's FriBiDi when they are first imported, and without it lay text out otherwise.
    "PIL": Needs(imports=["PIL._imagingft"], changes={"PIL.Image": _set("Image.show", _show)}),
    "plotly": Needs(changes={"plotly.io._renderers": _set("show", notebook.tell_of_plotly)}),
    "polars": Needs(
        {
            "POLARS_MAX_THREADS": "1",
            "_RJEM_MALLOC_CONF": _LEAN_JEMALLOC,
            "POLARS_FMT_MAX_COLS": str(notebook.MAX_COLUMNS),
            "POLARS_TABLE_WIDTH": "-1",
        }
    ),
    # Its other pools reserve more than a program's budget.
    "pyarrow": Needs(
        {"ARROW_DEFAULT_MEMORY_POOL": "system", "ARROW_IO_THREADS": "1", "JE_ARROW_MALLOC_CONF": _LEAN_JEMALLOC}
    ),
    # Output has no descriptor to be captured, and a cache would be the first thing that it wrote in the workspace.
    "pytest": Needs({"PYTEST_ADDOPTS": "--capture=sys -p no:faulthandler -p no:cacheprovider"}),
    # It looks in /proc/self/maps for thread pools to limit, and there are none.
    "threadpoolctl": Needs(changes={"threadpoolctl": _set("ThreadpoolController._load_libraries", lambda self: None)}),
}
VARIABLES = frozenset(ONE_THREAD).union(*(needs.environment for needs in NEEDS.values()))
