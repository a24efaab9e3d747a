"""What the records of runs and of sessions have in common: their versions and their size."""

from ..stores.interface import StoreError

MAX_RECORD_BYTES = 256 * 2**20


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
