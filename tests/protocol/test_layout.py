"""How a tiled layout cuts tensors and deals them to shards."""

from itertools import pairwise

import numpy as np
import pytest
from support.shapes import gpt_shapes

from syncline.protocol import layout
from syncline.protocol.layout import Layout, TensorSpec

ODD_SHAPES = [
    *[(), (0,), (0, 7), (7, 0), (1, 1), (1, 3_000_000), (3_000_000, 1), (2, 5_000_000), (6_250_000,)],
    *[(256, 500_000), (1_000_000, 16), (513, 513), (64, 3, 7, 7), (512, 512, 3, 3), (50_257, 768)],
    *[(2048, 8192), (20_000, 10_000)],
]


def tiled(shapes, shards):
    return Layout([TensorSpec(f"t{n}", "float32", shape) for n, shape in enumerate(shapes)], shards, True)


def loads(dealt, tensors):
    return [
        sum(stop - start for index, (start, stop) in spans.items() if index in tensors)
        for spans in dealt.spans.values()
    ]


@pytest.mark.parametrize("shards", [1, 3, 4, 9])
def test_every_element_has_one_owner_and_its_chunk_does_not_depend_on_the_shards(shards):
    dealt = tiled(ODD_SHAPES, shards)
    for tensor in dealt.tensors:
        spans = [own[tensor.index] for own in dealt.spans.values() if tensor.index in own]
        assert all(start < stop and start % tensor.band_size == 0 for start, stop in spans)
        chunks = [chunk for span in spans for chunk in tensor.chunks(*span)]
        assert chunks == list(tensor.chunks()) == list(tiled([tensor.shape], 1).tensors[0].chunks())
        assert chunks == list(pairwise([*(start for start, _ in chunks), tensor.size]))
        assert sum(stop - start for start, stop in chunks) == tensor.size
        for start, stop in chunks:
            assert stop - start <= layout.CHUNK_ELEMENTS
            assert start // tensor.band_size == (stop - 1) // tensor.band_size
            assert tensor.chunk_start(np.array([start, stop - 1])).tolist() == [start, start]


@pytest.mark.parametrize("shape", [shape for shape in ODD_SHAPES if np.prod(shape) > 2_000_000], ids=str)
def test_a_large_tensor_of_any_shape_has_bounded_bands_on_every_shard(shape):
    dealt = tiled([shape], 4)
    assert dealt.tensors[0].band_size <= layout.BAND_ELEMENTS
    assert min(dealt.tensors[0].tile or [0]) <= layout.TILE_SIDE
    assert max(loads(dealt, {0})) < 1.1 * np.prod(shape) / 4


@pytest.mark.parametrize(
    "shape", [(2, 2), (64, 256), (256, 64), (512, 512), (512, 3), (1536, 384), (512, 2048)]
)
def test_a_small_matrix_is_one_tile(shape):
    assert tiled([shape], 4).tensors[0].tile == shape


def test_a_model_of_400_kb_loads_four_shards_alike():
    shapes = gpt_shapes(width=64, layers=2, vocabulary=65, context=64)
    held = loads(tiled(shapes, 4), range(len(shapes)))
    assert len(held) == 4
    assert max(held) < 1.1 * np.mean(held)


def test_any_three_layers_of_gpt_2_load_four_shards_alike():
    dealt = tiled(gpt_shapes(), 4)
    for first in range(2, 2 + 12 * 10, 12):
        held = loads(dealt, range(first, first + 3 * 12))
        assert max(held) < 1.15 * np.mean(held)


def test_a_tiny_state_stays_on_the_leader():
    assert tiled([(10, 10), (10,)], 4).spans == {0: {0: (0, 100), 1: (0, 10)}}
