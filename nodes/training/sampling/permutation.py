"""The index at each place of a sampler's order. Stored positions rest on it, so it must never change.

It uses only arithmetic on 64-bit words, and none of numpy's generators, whose streams may change.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from ....protocol.batches import Shuffle, Stretch

Words = NDArray[np.uint64]

_BLOCK = 4096  # places that are worked out together
_ROUNDS = 6


def indices(shuffle: Shuffle, stretch: Stretch) -> list[int]:
    """The stretch lies within one epoch."""
    epoch, start = divmod(stretch[0], shuffle.size)
    stop = stretch[1] - epoch * shuffle.size
    found: list[int] = []
    for first in range(start - start % _BLOCK, stop, _BLOCK):
        found += _block(shuffle, epoch, first)[max(0, start - first) : stop - first].tolist()
    return found


@lru_cache(maxsize=4)
def _block(shuffle: Shuffle, epoch: int, first: int) -> Words:
    size = shuffle.size
    key = _mixed(_mixed(np.array([shuffle.seed], np.uint64)), epoch)
    places = np.arange(first, min(size, first + _BLOCK), dtype=np.uint64)
    if size <= _BLOCK:  # too few bits for a Feistel network to mix. No two of these words are equal
        return places[np.argsort(_mixed(places, key[0]))]
    keys = _mixed(np.arange(_ROUNDS, dtype=np.uint64), key[0])
    side = np.uint64(math.isqrt(size - 1) + 1)
    found = _feistel(places, side, keys)
    while (outside := found >= size).any():  # each follows its cycle until it is back inside
        found[outside] = _feistel(found[outside], side, keys)
    return found


def _feistel(values: Words, side: np.uint64, keys: Words) -> Words:
    """A permutation of the numbers below `side` squared."""
    left, right = np.divmod(values, side)
    for key in keys:
        left, right = right, (left + _mixed(right, key) % side) % side
    joined: Words = left * side + right
    return joined


def _mixed(words: Words, key: int | np.uint64 = 0) -> Words:
    """One step of SplitMix64, which maps no two words to the same."""
    words = words + np.uint64(key) + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
