"""Arrays that another thread writes to a file while their owner goes on changing them."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ..protocol.scratch import Array

Recall = Callable[[], Array]  # gives bytes back, as uint8
SetAside = Callable[[Array], Recall]  # keeps bytes as they are now. It never fails

BLOCK_BYTES = 4 << 20


def in_memory(data: Array) -> Recall:
    copy = data.copy()
    return lambda: copy


class Loan:
    """The borrower reads each array once, and sees it as it was. Neither side ever waits for the other.

    The owner calls `release` before it changes an array, which sets aside the blocks that are still due. So
    a block that has not been set aside by the end of its reading was read before any change.
    """

    def __init__(self, arrays: Mapping[int, Array], set_aside: SetAside) -> None:
        self._set_aside = set_aside
        self._counts = {key: -(-array.nbytes // BLOCK_BYTES) for key, array in arrays.items()}
        self._due = {key: array.view(np.uint8) for key, array in arrays.items()}  # and not released
        self._read = dict.fromkeys(arrays, 0)  # in blocks
        self._aside: dict[tuple[int, int], Recall] = {}

    def is_due(self, key: int) -> bool:
        return key in self._due

    @property
    def is_over(self) -> bool:
        return not self._due

    def release(self, key: int) -> None:
        if (data := self._due.get(key)) is None:
            return
        for block in reversed(range(self._counts[key])):  # towards the borrower
            if block < self._read[key]:
                break
            self._aside[key, block] = self._set_aside(_block_of(data, block))
        self._due.pop(key, None)

    def __iter__(self) -> Iterator[Array]:
        """Each array's blocks, as uint8."""
        for key, count in self._counts.items():
            for block in range(count):
                data = self._due.get(key)
                copy = None if data is None or (key, block) in self._aside else _block_of(data, block).copy()
                if recall := self._aside.pop((key, block), None):
                    copy = recall()
                assert copy is not None
                self._read[key] = block + 1
                yield copy
            self._due.pop(key, None)

    def end(self) -> None:
        self._due.clear()
        self._aside.clear()


def _block_of(data: Array, block: int) -> Array:
    return data[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES]
