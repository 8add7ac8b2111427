"""One version of a state, as read-only arrays."""

from collections.abc import Iterator, Mapping

import numpy as np

from ..protocol.layout import Array, Layout
from .adapters.detect import load_into


class Snapshot(Mapping[str, Array]):
    """A mapping of name to read-only array. A tied tensor appears under each of its names."""

    def __init__(self, _arrays: dict[str, Array], _version: int, _weight: float) -> None:
        for array in _arrays.values():
            array.flags.writeable = False
        # A view of a read-only array cannot be made writable again.
        self._arrays = {name: array.view() for name, array in _arrays.items()}
        self._version = _version
        self._weight = _weight

    @property
    def version(self) -> int:
        return self._version

    @property
    def weight(self) -> float:
        """The total weight of all deltas so far."""
        return self._weight

    def load_into(self, model: object) -> None:
        """Copy the values into a dict of arrays, a `torch.nn.Module` or a scikit-learn estimator."""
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
    layout: Layout, aliases: Mapping[str, str], masters: list[Array], version: int, weight: float
) -> Snapshot:
    with np.errstate(over="ignore"):
        arrays = {
            tensor.name: master.reshape(tensor.shape).astype(tensor.dtype, copy=False)
            for tensor, master in zip(layout.tensors, masters, strict=True)
        }
    return Snapshot(arrays | {alias: arrays[name] for alias, name in aliases.items()}, version, weight)
