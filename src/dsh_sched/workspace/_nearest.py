"""Why ``old`` is not in a file, or a name in a folder: what is most like it, and a character in which the two differ.

Each place where a piece of ``old`` occurs is a candidate, and the rarest pieces are tried first. A candidate is
scored by the characters round it, without white space, since indentation is what a model most often gets wrong.
The difference is found by going outwards from the piece. The work is bounded, whatever the two texts are.
"""

import itertools
import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator

_WORD = re.compile(r"\w{1,24}")
_MAX_WORDS = 16
_COMPARED_CHARS = 1_000  # On each side of a piece.
_BUDGET_CHARS = 400_000
_MIN_LIKENESS = 0.5
_QUOTED_CHARS = 60  # On each side of the difference.
_CONTROLS = {"\n": "line break", "\t": "tab", "\r": "carriage return"}


def describe_nearest(text: str, old: str) -> str | None:
    """A clause for an error message, or ``None`` if nothing is much like ``old``. Both texts end lines in LF."""
    anchor = _best_anchor(text, old)
    if anchor is None:
        return None
    in_text, in_old = _difference(text, old, *anchor)
    at = min(max(in_text, 0), len(text) - 1)
    line_start = text.rfind("\n", 0, at) + 1
    line = text.count("\n", 0, at) + 1
    first_line = max(1, text.count("\n", 0, anchor[0]) - old.count("\n", 0, anchor[1]) + 1)
    wanted = _named(old[in_old])
    if in_text < 0:
        difference = f"the file starts where old has {wanted}"
    elif in_text == len(text):
        difference = f"the file ends where old has {wanted}"
    else:
        difference = f"line {line}, column {at - line_start + 1} has {_named(text[at])} where old has {wanted}"
    quoted = text[max(line_start, at - _QUOTED_CHARS) : at + _QUOTED_CHARS].partition("\n")[0]
    return f"the nearest match is at line {first_line}, but {difference}: {quoted!r}"


def describe_lookalike(name: str, names: Iterable[str]) -> str | None:
    """A clause about one of ``names`` that a reader could not tell from ``name``, if there is one."""
    wanted = _as_it_looks(name)
    found = next((each for each in names if each != name and _look_alike(wanted, _as_it_looks(each))), None)
    if found is None:
        return None
    at = _shared_start(name, found)
    has, given = (_named(text[at]) if at < len(text) else "its end" for text in (found, name))
    return f"{found!a} is there, which has {has} where the name given has {given}"


def _as_it_looks(name: str) -> str:
    visible = (each for each in unicodedata.normalize("NFKC", name) if unicodedata.category(each) not in ("Cf", "Cc"))
    return " ".join("".join(visible).casefold().split())


def _look_alike(one: str, other: str) -> bool:
    """Names may differ in a few places where one has ASCII and the other does not, as with a curly quote."""
    if len(one) != len(other):
        return False
    differences = [pair for pair in zip(one, other, strict=True) if pair[0] != pair[1]]
    return len(differences) <= len(one) // 3 and all(ours.isascii() != theirs.isascii() for ours, theirs in differences)


def _best_anchor(text: str, old: str) -> tuple[int, int] | None:
    """A position in the text, and the position in ``old`` that stands for it."""
    best, best_rank = None, (_MIN_LIKENESS, -len(old))
    budget = _BUDGET_CHARS
    for in_text, in_old in _anchors(_lowered(text), _lowered(old)):
        before = _squeezed(old[max(0, in_old - _COMPARED_CHARS) : in_old])
        after = _squeezed(old[in_old : in_old + _COMPARED_CHARS])
        reach = 3 * min(len(old), _COMPARED_CHARS) + 20  # The file may have more white space than old has.
        left = _squeezed(text[max(0, in_text - reach) : in_text])
        right = _squeezed(text[in_text : in_text + reach])
        found = left[max(0, len(left) - len(before)) :] + right[: len(after)]
        # Of equal candidates, the earliest piece leads to the first difference.
        rank = (_likeness(before + after, found), -in_old)
        if rank > best_rank:
            best, best_rank = (in_text, in_old), rank
        budget -= reach
        if budget < 0:
            break
    return best


def _anchors(text: str, old: str) -> Iterator[tuple[int, int]]:
    """One wrong character leaves a half of ``old`` whole, and wrong spacing or punctuation leaves its words."""
    middle = len(old) // 2
    words = [(word.start(), word[0]) for word in _WORD.finditer(old, 0, 20 * _COMPARED_CHARS)]
    longest = sorted(words, key=lambda word: -len(word[1]))[:_MAX_WORDS]
    pieces = {(0, old[:middle]), (middle, old[middle:]), *words[:1], *longest}
    counted = sorted((text.count(piece), offset, piece) for offset, piece in pieces if piece.strip())
    for count, offset, piece in counted:
        position = -len(piece)
        for _ in range(count):
            position = text.find(piece, position + len(piece))
            yield position, offset


def _difference(text: str, old: str, in_text: int, in_old: int) -> tuple[int, int]:
    """Where they part, before the anchor or else after it. The first position is outside the text if it runs out."""
    same = _shared_start(text[max(0, in_text - in_old) : in_text][::-1], old[:in_old][::-1])
    if same < in_old:
        return in_text - same - 1, in_old - same - 1
    same = _shared_start(text[in_text : in_text + len(old)], old[in_old:])
    return in_text + same, in_old + same


def _shared_start(one: str, other: str) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, one, other)))


def _likeness(wanted: str, found: str) -> float:
    """The share of the characters of ``wanted``, and of its pairs of neighbours, that ``found`` has too."""
    ours, theirs = (Counter(part) + Counter(map(str.__add__, part, part[1:])) for part in (wanted, found))
    return (ours & theirs).total() / max(1, ours.total())


def _squeezed(text: str) -> str:
    return "".join(text.lower().split())


def _lowered(text: str) -> str:
    """In lower case, with every character where it was. U+0130 is the one that would become two."""
    return text.replace("\u0130", "i").lower()


def _named(character: str) -> str:
    name = _CONTROLS.get(character) or unicodedata.name(character, "no name")
    return f"{character!r} (U+{ord(character):04X} {name.upper()})"
