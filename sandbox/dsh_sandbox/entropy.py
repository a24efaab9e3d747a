"""Where a program's randomness comes from.

All of it starts at `os.urandom`: `secrets`, `uuid4`, and each generator that is made without a seed. Once
pinned, that is a SHAKE stream. A generator that the template made would give every child the same numbers, so
each child seeds those again.
"""

import functools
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
# The bit generators of `numpy.random.default_rng()`, which have no weak references.
_unseeded_in_numpy: dict[int, Any] = {}
_numpy_serials = itertools.count()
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
    """For a fork, which must not draw what its original does from a generator that nobody gave a seed."""
    for serial, generator in _unseeded_in_numpy.items():
        digest = hashlib.sha256(f"{seed} numpy {serial}".encode()).digest()
        generator.state = type(generator)(int.from_bytes(digest)).state


def _watch_numpy(numpy: Any) -> None:
    make = numpy.default_rng

    @functools.wraps(make)
    def default_rng(seed: Any = None) -> Any:
        generator = make(seed)
        if seed is None:
            serial = next(_numpy_serials)
            if serial % _PRUNE_EVERY == 0:
                for other in list(_unseeded_in_numpy):
                    if sys.getrefcount(_unseeded_in_numpy[other]) == 2:  # The table's, and the argument.
                        del _unseeded_in_numpy[other]
            _unseeded_in_numpy[serial] = generator.bit_generator
        return generator

    default_rng.__module__ = numpy.__name__  # Where pickle looks for it.
    numpy.default_rng = default_rng


def _seed(self: random.Random, a: Any = None, version: int = 2) -> None:
    """`Random.seed`, whose C code would ask the kernel itself."""
    state = vars(self)
    _unseeded.pop(state.pop("_serial", -1), None)
    if a is None:
        a = int.from_bytes(_urandom(32))
        state["_serial"] = next(_serials)
        _unseeded[state["_serial"]] = self
    _real_seed(self, a, version)
