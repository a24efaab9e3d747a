"""Claims and limits as the tickets of a store, and which of those tickets could never be served. No I/O.

Claims become one need, with the multi-granularity locks of `claims`. A limit becomes a need that is met by the place
of an ancestor, which is a lock of its own with room for one, or else by one of the limit's places. Keys are digests,
as they must mean the same in every process. Names that collide would only wait needlessly.
"""

import collections
import hashlib
import itertools
import posixpath
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..stores.locks import Standing, Ticket, Way
from ..tools.modes import Claims
from .claims import CLASHES, READ, READ_BELOW, WRITE, WRITE_BELOW

# The four locks on a name are the two lowest bits of its key. Workers of every release must agree on all of this.
_MAX_DEPTH = 32  # A deeper name counts as its ancestor at this depth, which covers it.
_MAX_ROOM = 2**31 - 1


class Places(NamedTuple):
    """A limit of ``size`` calls at once. Limits of one ``name`` are one limit, in every runtime."""

    name: str
    size: int


class Starts(NamedTuple):
    """A limit of ``per_second`` starts. Limits of one ``name`` are one limit, in every runtime."""

    name: str
    per_second: float


class Lender(NamedTuple):
    """What an ancestor holds, under the id of its ticket."""

    id: int
    claims: Claims | None
    places: Sequence[Places]


def needs_of(claims: Claims | None, places: Sequence[Places], ancestors: Sequence[Lender]) -> list[tuple[Way, ...]]:
    """The claims come first, and the limits in an order that all workers share."""
    needs: list[tuple[Way, ...]] = []
    if claims is not None and (claims.reads or claims.writes):
        needs.append((_way_of_claims(claims, ancestors),))
    for name, size in _strictest(places).items():
        lenders = [ancestor for ancestor in ancestors if any(place.name == name for place in ancestor.places)]
        loans = [_way_of_place(_key("loan", f"{lender.id} {name}"), 1) for lender in lenders]
        needs.append((*loans, _way_of_place(_key("places", name), size)))
    return needs


def needs_of_rates(rates: Sequence[Starts]) -> list[tuple[Way, ...]]:
    """A rate is a limit whose places come free a second after they are left, or later for less than one a second."""
    return [
        (_way_of_place(_key("starts", name), max(1, int(per_second)))._replace(linger=max(1.0, 1 / per_second)),)
        for name, per_second in _strictest(rates).items()
    ]


def overtaking(ticket: Ticket) -> Ticket:
    """The same ticket, giving way to nobody who only waits."""
    return ticket._replace(needs=[tuple(way._replace(yields=False) for way in ways) for ways in ticket.needs])


def never_served(standings: Sequence[Standing], *, with_order: bool) -> set[int]:
    """The waiting tickets that would wait for ever, if each gives way to earlier ones or if none does.

    This plays the future through: a holder with nobody waiting beneath it will leave, and whoever can then be served
    will leave too.
    """
    waiting = sorted(((one.waiting, one.keys) for one in standings if one.waiting), key=lambda pair: pair[0].rank)
    waits_for = collections.Counter(holder for ticket, _ in waiting for holder in ticket.enclosing)
    held: dict[int, list[int]] = {}
    for standing in standings:
        if standing.waiting is None and waits_for[standing.id]:
            for key in standing.keys:
                held.setdefault(key, []).append(standing.id)
    wanted: collections.Counter[int] = collections.Counter()

    def will_be_free(way: Way) -> bool:
        holders = (holder for key in way.clashes for holder in held.get(key, ()))
        staying = (1 for holder in holders if waits_for[holder] and holder not in way.ignores)
        ahead = sum(wanted[key] for key in way.clashes) if with_order and way.yields else 0
        return sum(itertools.islice(staying, way.room)) + ahead < way.room

    while True:
        left = []
        wanted.clear()
        for ticket, keys in waiting:
            if all(any(map(will_be_free, ways)) for ways in ticket.needs):
                waits_for.subtract(ticket.enclosing)
            else:
                left.append((ticket, keys))
                wanted.update(keys)
        if len(left) == len(waiting):
            return {ticket.id for ticket, _ in left}
        waiting = left


def closes_a_circle(standings: Sequence[Standing]) -> int | None:
    """The nested ticket whose arrival made a deadlock, if there is one. Every worker finds the same one."""
    stuck = never_served(standings, with_order=False)
    held = [one for one in standings if one.waiting is None]
    waiting = [one.waiting for one in standings if one.waiting and one.id in stuck]
    arrived: list[Standing] = []
    for ticket in sorted(waiting, key=lambda ticket: (ticket.rank, ticket.id)):
        if ticket.enclosing:
            arrived.append(Standing(ticket.id, (), ticket))
            if never_served(held + arrived, with_order=False):
                return ticket.id
    return None


def _strictest(limits: Iterable[tuple[str, float]]) -> dict[str, float]:
    """The lowest figure of each name, in the order of the names."""
    return dict(sorted(dict(sorted(limits, reverse=True)).items()))


def _way_of_place(key: int, room: float) -> Way:
    return Way((key,), (key,), int(min(room, _MAX_ROOM)))


def _way_of_claims(claims: Claims, ancestors: Sequence[Lender]) -> Way:
    keys: set[int] = set()
    for names, here, below in ((claims.reads, READ, READ_BELOW), (claims.writes, WRITE, WRITE_BELOW)):
        for name in names:
            *above, own = _keys_from_the_root(name)
            keys.update(key | below for key in above)
            keys.add(own | here)
    clashes = {key & ~3 | clash for key in keys for clash in CLASHES[key & 3]}
    ignores = tuple(ancestor.id for ancestor in ancestors)
    # Whoever waits for what an ancestor covers is waiting for that ancestor, and so for this call.
    return Way(tuple(sorted(keys)), tuple(sorted(clashes)), 1, ignores, yields=not _is_covered(claims, ancestors))


def _is_covered(claims: Claims, ancestors: Sequence[Lender]) -> bool:
    lent = [ancestor.claims for ancestor in ancestors if ancestor.claims is not None]
    if not lent:
        return False
    written = {_keys_from_the_root(name)[-1] for one in lent for name in one.writes}
    read = written | {_keys_from_the_root(name)[-1] for one in lent for name in one.reads}
    wanted = [(name, read) for name in claims.reads] + [(name, written) for name in claims.writes]
    return not any(covering.isdisjoint(_keys_from_the_root(name)) for name, covering in wanted)


def _keys_from_the_root(name: str) -> list[int]:
    """The keys of the root, of each name above this one, and of the name itself."""
    path = posixpath.normpath("/" + name.lstrip("/")).rstrip("/")
    segments = path.split("/", _MAX_DEPTH + 1)[: _MAX_DEPTH + 1]
    return [_key("claim", prefix) for prefix in itertools.accumulate(segments, "{}/{}".format)]


def _key(kind: str, name: str) -> int:
    digest = hashlib.blake2b(f"{kind} {name}".encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 3 << 2
