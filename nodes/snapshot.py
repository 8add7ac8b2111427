"""One version of a state, as read-only arrays."""

from collections.abc import Iterator, Mapping

import numpy as np

from ..protocol.layout import Array, Layout
from ..protocol.messages import Definition
from .adapters.detect import load_into


class Snapshot(Mapping[str, Array]):
    """A mapping of name to read-only array. A tied tensor appears under each of its names."""

    def __init__(
        self, _arrays: dict[str, Array], _version: int, _weight: float, _definition: Definition | None = None
    ) -> None:
        for array in _arrays.values():
            array.flags.writeable = False
        # A view of a read-only array cannot be made writable again.
        self._arrays = {name: array.view() for name, array in _arrays.items()}
        self._version = _version
        self._weight = _weight
        self._definition = _definition  # for `export`

    @property
    def version(self) -> int:
        return self._version

    @property
    def weight(self) -> float:
        """The total weight of all deltas so far."""
        return self._weight

    def load_into(self, model: object) -> None:
        """Copy the values into a model of any kind that `join` takes."""
        load_into(self, model)

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"Snapshot(version={self.version}, weight={self.weight:g}, tensors={len(self)})"


def snapshot_of(
    layout: Layout, definition: Definition, masters: list[Array], version: int, weight: float
) -> Snapshot:
    with np.errstate(over="ignore"):
        arrays = {
            tensor.name: master.reshape(tensor.shape).astype(tensor.dtype, copy=False)
            for tensor, master in zip(layout.tensors, masters, strict=True)
        }
    arrays = with_complex(arrays, definition)
    tied = {alias: arrays[name] for alias, name in definition.aliases.items()}
    return Snapshot(arrays | tied, version, weight, definition)


def with_complex(arrays: dict[str, Array], definition: Definition) -> dict[str, Array]:
    """The arrays, with the pairs of reals that stand for complex numbers as those numbers again."""
    numbers = {}
    for name in arrays.keys() & definition.complex:
        if (pairs := arrays[name]).shape[-1:] == (2,):
            wide = pairs.dtype == np.float64
            pairs = np.ascontiguousarray(pairs, np.float64 if wide else np.float32)
            pairs.flags.writeable = False
            numbers[name] = pairs.view(np.complex128 if wide else np.complex64)[..., 0]
    return arrays | numbers
