"""What the records of runs and of sessions have in common: their versions and their size."""

from collections.abc import Iterable

from ..stores.interface import StoreError

MAX_RECORD_BYTES = 256 * 2**20
_MAX_JOINED_BYTES = 2**17


def joined(entries: list[bytes]) -> list[bytes]:
    """The entries of one write as one, a line each, unless they are large. A store's cost is mostly for each row."""
    return [b"\n".join(entries)] if 0 < sum(map(len, entries)) <= _MAX_JOINED_BYTES else entries


def lines_of(stored: Iterable[bytes]) -> list[bytes]:
    """The entries that were `joined`."""
    return [line for data in stored for line in data.split(b"\n")]


def check_version(owner: str, version: object, newest: int) -> None:
    """Every earlier version can be read. ``owner`` is as in ``"run 'r'"``."""
    if type(version) is not int or version < 1:
        raise damaged(owner, "in its version")
    if version > newest:
        raise StoreError(
            f"the record of {owner} has format version {version}, and this dsh-sched reads up to version {newest}; "
            "a newer record needs a newer dsh-sched"
        )


def damaged(owner: str, where: str) -> StoreError:
    return StoreError(f"the record of {owner} is damaged {where}")
