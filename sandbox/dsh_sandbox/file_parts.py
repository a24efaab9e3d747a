"""Where the parts of a large file start, on which ``read_file`` and a program's files agree.

A part in fact starts at the start of a line soon after that place. A file that a program has open has a short first
part, as many a program wants only its beginning.
"""

PART_BYTES = 8 * 2**20
_FIRST_BYTES = 2**20


def start_of_open_part(number: int) -> int:
    return number * _FIRST_BYTES if number < 2 else (number - 1) * PART_BYTES


def open_part_at(position: int) -> int:
    return 0 if position < _FIRST_BYTES else position // PART_BYTES + 1
