"""A long list of rows is frozen in bulk. The outcome must be that of freezing one row at a time."""

import enum

import pytest

from dsh_sandbox.lossless import LARGE, MAX_DEPTH, Freezer, FrozenDict, NotJsonError, TooMuchWork, is_large
from dsh_sched._core.values.large import HostFreezer


class Name(str):
    __slots__ = ()


class Level(enum.IntEnum):
    LOW = 1


class RowByRow(HostFreezer):
    freeze_in_bulk = Freezer.freeze_in_bulk


def table(count=700):
    return [{"id": i, "name": f"row {i}", "score": i / 2 if i % 3 else None, "kept": True} for i in range(count)]


def outcome_of(freezer, value, depth=0):
    try:
        frozen = freezer.freeze(value, depth)
    except NotJsonError as error:
        return str(error)
    return frozen, [(isinstance(row, FrozenDict), is_large(row)) for row in frozen]


CELLS = [float("nan"), float("-inf"), 1e308, 2**64, Level.LOW, Name("x"), b"x", [1], {"a": (1,)}, "x" * LARGE * 70]
ROWS = [{}, {1: 2}, {Name("id"): 1}, [1], None, dict.fromkeys(map(str, range(LARGE + 1))), {"id": 10**4300}]
ROWS += [{**table(1)[0], column: cell} for cell in CELLS for column in ("id", "score", "extra")]


@pytest.mark.parametrize("place", [0, 300, 699])
def test_an_odd_row_fares_as_it_would_alone(place):
    for row in ROWS:
        rows = table()
        rows[place] = row
        assert outcome_of(HostFreezer(), rows) == outcome_of(RowByRow(), rows)


def test_rows_are_copied():
    rows = table()
    frozen = HostFreezer().freeze(rows)
    rows[5]["id"] = "changed"
    assert frozen == table()


def test_limits_hold():
    assert "nested more than" in outcome_of(HostFreezer(), table(), MAX_DEPTH - 1)
    with pytest.raises(TooMuchWork):
        HostFreezer(LARGE).freeze(table(2_000))
