"""Where a program's randomness comes from.

All of it starts at `os.urandom`: `secrets`, `uuid4`, and each generator that is made without a seed. Once
pinned, that is a SHAKE stream. A generator that the template made would give every child the same numbers, so
each child seeds those again.
"""

import gc
import hashlib
import itertools
import os
import random
import sys
import weakref
from collections.abc import Callable
from typing import Any

from . import redirect
from .imports import after_import

_urandom = redirect.Redirectable(os.urandom)
_real_seed = random.Random.seed
_serials = itertools.count()
_unseeded: weakref.WeakValueDictionary[int, random.Random] = weakref.WeakValueDictionary()
# The very integers that numpy has drawn for the seed sequences that nobody gave a seed.
_numpy_entropies: list[int] = []
_PRUNE_EVERY = 1_000
_stream_seed: str | None = None
_to_forget: dict[str, Callable[[], object]] = {}


def install() -> None:
    """For the template, before it loads any package."""
    redirect.install([_urandom])
    random.Random.seed = _seed  # type: ignore[method-assign]
    random.seed = vars(random)["_inst"].seed
    random.seed()
    after_import("numpy.random", _watch_numpy)


def new_seed() -> str:
    """Unpredictable, even once the stream is pinned."""
    drawn: bytes = _urandom.real(32)
    return drawn.hex()


def seed_for(name: str, size: int, forget: Callable[[], object]) -> bytes:
    """A seed for a generator in C. ``forget`` is called when the stream changes, and must make it ask again."""
    _to_forget[name] = forget
    return hashlib.shake_256(f"{_stream_seed or new_seed()} {name}".encode()).digest(size)


def pin_stream(seed: str) -> None:
    global _stream_seed
    _stream_seed = seed
    while _to_forget:
        _to_forget.popitem()[1]()
    draws = itertools.count()

    def urandom(size: int, /) -> bytes:
        if size < 0:
            raise ValueError("negative argument not allowed")
        return hashlib.shake_256(f"{seed} draw {next(draws)}".encode()).digest(size)

    _urandom.point_to(urandom)


def seed_generators(seed: str) -> None:
    """Seed all that nobody gave a seed. Each gets its own, which does not depend on which others are alive."""
    for serial, generator in list(_unseeded.items()):
        _real_seed(generator, f"{seed} generator {serial}")
    numpy: Any = sys.modules.get("numpy.random")
    # numpy.random.seed() leaves its generator without a seed sequence.
    if numpy is not None and numpy.get_bit_generator().seed_seq is not None:
        digest = hashlib.sha256(f"{seed} numpy".encode()).digest()
        numpy.set_bit_generator(numpy.MT19937(int.from_bytes(digest)))


def seed_numpy_generators(seed: str) -> None:
    """For a fork, which must not draw what its original does from a generator that nobody gave a seed.

    Such a generator holds a seed sequence, and that holds one of `_numpy_entropies`, as do all that it has spawned.
    Asking who refers to them writes to no other object, so the fork goes on sharing their memory.
    """
    _forget_unused_entropies()
    if not _numpy_entropies:
        return
    numpy: Any = sys.modules["numpy.random"]
    sequences = [each for each in gc.get_referrers(*_numpy_entropies) if isinstance(each, numpy.SeedSequence)]
    renewed = {old: int.from_bytes(hashlib.sha256(f"{seed} {old}".encode()).digest()) for old in _numpy_entropies}
    for sequence in sequences:
        sequence.__init__(**{**sequence.state, "entropy": renewed[sequence.entropy]})
    _numpy_entropies[:] = renewed.values()
    for generator in gc.get_referrers(*sequences):
        if isinstance(generator, numpy.BitGenerator):
            generator.state = type(generator)(generator.seed_seq).state


def _watch_numpy(numpy: Any) -> None:
    draw, draws = numpy.bit_generator.randbits, itertools.count(1)

    def randbits(size: int) -> int:
        if next(draws) % _PRUNE_EVERY == 0:
            _forget_unused_entropies()
        _numpy_entropies.append(draw(size))
        return _numpy_entropies[-1]

    numpy.bit_generator.randbits = randbits


def _forget_unused_entropies() -> None:
    _numpy_entropies.append(int.from_bytes(bytes(range(1, 17))))  # Its count is that of one which only the list holds.
    counts = list(map(sys.getrefcount, _numpy_entropies))
    _numpy_entropies[:] = [each for each, count in zip(_numpy_entropies, counts, strict=True) if count > counts[-1]]


def _seed(self: random.Random, a: Any = None, version: int = 2) -> None:
    """`Random.seed`, whose C code would ask the kernel itself."""
    state = vars(self)
    _unseeded.pop(state.pop("_serial", -1), None)
    if a is None:
        a = int.from_bytes(_urandom(32))
        state["_serial"] = next(_serials)
        _unseeded[state["_serial"]] = self
    _real_seed(self, a, version)
