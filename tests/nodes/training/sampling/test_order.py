"""The order of a sampler, and the arithmetic of its parts."""

import itertools
import math
import random

import numpy as np
import pytest

from syncline.nodes.training.sampling.permutation import indices
from syncline.protocol.batches import END, Shuffle, common, samples_in, union, without

WORD = 2**64


def mixed(word):
    word = (word + 0x9E3779B97F4A7C15) % WORD
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % WORD
    word = (word ^ word >> 27) * 0x94D049BB133111EB % WORD
    return word ^ word >> 31


def index_at(size, seed, place):
    """The stored format, in Python's own integers."""
    epoch, number = divmod(place, size)
    key = mixed(mixed(seed) + epoch)
    if size <= 4096:
        return sorted(range(size), key=lambda index: mixed(index + key))[number]
    side = math.isqrt(size - 1) + 1
    while True:
        left, right = divmod(number, side)
        for turn in range(6):
            left, right = right, (left + mixed(right + mixed(key + turn))) % side
        if (number := left * side + right) < size:
            return number


@pytest.mark.parametrize("size", [1, 2, 100, 4096, 4097, 10**9, 2**60 + 1])
@pytest.mark.parametrize("seed", [0, 2**63 - 1])
def test_the_order_depends_on_neither_numpy_nor_the_machine(size, seed):
    for start in (0, size // 2, 3 * size - 1):
        stop = min(start + 3, (start // size + 1) * size)
        expected = [index_at(size, seed, place) for place in range(start, stop)]
        assert indices(Shuffle(size, seed), (start, stop)) == expected


@pytest.mark.parametrize("size", [50, 4096, 4097, 12_345, 65_536])
def test_each_epoch_and_seed_is_another_permutation(size):
    orders = [indices(Shuffle(size, seed), (e * size, (e + 1) * size)) for seed in (0, 1) for e in (0, 1)]
    assert all(sorted(order) == list(range(size)) for order in orders)
    for one, other in itertools.combinations([*orders, list(range(size))], 2):
        assert abs(np.corrcoef(one, other)[0, 1]) < 4 / math.sqrt(size)


def test_the_first_indices_of_a_billion_are_spread_evenly_and_neighbours_are_unrelated():
    drawn = np.array(indices(Shuffle(10**9, 0), (0, 40_000)))
    for cells in (drawn // 10**7, drawn % 100, drawn[1:] // 10**8 * 10 + drawn[:-1] // 10**8):
        counts = np.bincount(cells, minlength=100)
        assert 60 < ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 150  # chi-squared, 99 degrees


def test_stretches_behave_as_sets():
    chance = random.Random(0)

    def places(stretches):
        assert stretches == union(stretches)
        return {place for stretch in stretches for place in range(*stretch)}

    for _ in range(500):
        a, b = (union((n, n + chance.randrange(-1, 6)) for n in chance.sample(range(30), 4)) for _ in "ab")
        assert places(union(a, b)) == places(a) | places(b)
        assert places(common(a, b)) == places(a) & places(b)
        assert places(without(a, b)) == places(a) - places(b)
        assert samples_in(without(((0, END),), a)) == END - len(places(a))


@pytest.mark.parametrize(("size", "batch_size"), [(10, 3), (9, 3), (2, 5), (1, 1)])
def test_many_batches_end_where_as_many_single_ones_do(size, batch_size):
    shuffle = Shuffle(size, 0)
    for start in range(2 * size):
        place = start
        for batches in range(1, 12):
            place = min(place + batch_size, (place // size + 1) * size)
            assert shuffle.after(start, batches, batch_size) == place
            assert shuffle.batches_in((start, place), batch_size) == batches
