"""What Keras's `fit` takes as training data, as a source of batches."""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import chain, count
from typing import Any

import keras
import numpy as np

from ...protocol.errors import UsageError
from .sources import BatchSource, IndexedSource, StreamSource, seeded


def is_in_memory(x: Any) -> bool:
    return all(hasattr(leaf, "shape") for leaf in keras.tree.flatten(x))


def as_arrays(data: Any) -> Any:
    """Of any framework's tensors, or of pandas, as Keras reads them."""

    def convert(leaf: Any) -> Any:
        if leaf is None:
            return None
        array = np.asarray(leaf.detach().cpu() if hasattr(leaf, "detach") else leaf)
        array = array[:, None] if type(leaf).__name__ == "Series" else array
        return array.astype(keras.config.floatx()) if array.dtype == np.float64 else array

    return keras.tree.map_structure(convert, data)


def rows(data: Any, which: Any) -> Any:
    return keras.tree.map_structure(lambda leaf: None if leaf is None else leaf[which], data)


def length_of(arrays: Any) -> int:
    lengths = {len(leaf) for leaf in keras.tree.flatten(arrays) if leaf is not None}
    if len(lengths) != 1:
        raise UsageError(f"The training arrays have different lengths: {sorted(lengths)}. Give them one.")
    return lengths.pop()


def source_of_arrays(arrays: Any, batch_size: int, shuffle: bool) -> tuple[BatchSource, Any]:
    """With a batch, from which Keras learns the shapes."""
    size = length_of(arrays)

    def fetch(wanted: Iterator[list[int]]) -> Iterator[Any]:
        return (rows(arrays, indices) for indices in wanted)

    source = IndexedSource(partial(_order, size, shuffle), fetch, rows(arrays, slice(2)), batch_size)
    return source, rows(arrays, slice(batch_size))


def source_of_batches(data: Any, shuffle: bool) -> tuple[BatchSource, Any]:
    if isinstance(data, keras.utils.PyDataset):
        if data.num_batches is None:
            return StreamSource(map(data.__getitem__, count())), data[0]
        batches = _Reshuffled(data, shuffle)
        with seeded(0):
            first = data[0]
        return IndexedSource(batches.order, batches.fetch, first, 1), first
    with seeded(0):
        first = next(iter(data))
    if isinstance(data, getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())):
        from .torch_sources import source_of

        return source_of(data), first
    return StreamSource(chain([first], data) if isinstance(data, Iterator) else data), first


def _order(size: int, shuffle: bool, seed: int, epoch: int) -> Any:
    # The legacy generator, whose stream numpy promises never to change.
    return np.random.RandomState([seed, epoch]).permutation(size) if shuffle else range(size)


class _Reshuffled:
    """A `PyDataset` may reshuffle itself after each epoch. A restarted worker does so for those it missed."""

    def __init__(self, data: Any, shuffle: bool) -> None:
        self._data = data
        self._shuffle = shuffle
        self._epoch = 0

    def order(self, seed: int, epoch: int) -> Any:
        while self._epoch < epoch:
            with seeded(seed + self._epoch):
                self._data.on_epoch_end()
            self._epoch += 1
        return _order(self._data.num_batches, self._shuffle, seed, epoch)

    def fetch(self, wanted: Iterator[list[int]]) -> Iterator[Any]:
        return (self._data[index] for (index,) in wanted)
