"""Which tensors travel together when a state syncs in parts. Every worker and the leader deal them alike."""

import numpy as np

from .layout import Array, Kind, Layout
from .messages import Fragment

MOST_FRAGMENTS = 64


class Fragments:
    """Deals whole tensors into parts that are alike on every shard, so that each keeps all links busy."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        trained = sum(tensor.kind is Kind.PARAMETER and tensor.size > 0 for tensor in layout.tensors)
        self.most = max(1, min(MOST_FRAGMENTS, trained))
        self._dealt: dict[int, tuple[list[frozenset[int]], Array]] = {}

    def tensors(self, fragment: Fragment) -> frozenset[int]:
        return self._deal(fragment.count)[0][fragment.index]

    def loads(self, count: int) -> Array:
        """The elements of each of `count` parts, by shard."""
        return self._deal(count)[1]

    def _deal(self, count: int) -> tuple[list[frozenset[int]], Array]:
        if count not in self._dealt:
            layout = self._layout
            parts: list[set[int]] = [set() for _ in range(count)]
            loads = np.zeros((count, len(layout.spans)), object)  # whole numbers of any size, so exact
            for tensor in sorted(layout.tensors, key=lambda t: (t.kind is not Kind.PARAMETER, -t.size)):
                spans = (layout.spans[shard].get(tensor.index, (0, 0)) for shard in sorted(layout.spans))
                own = np.array([stop - start for start, stop in spans], object)
                _, _, part = min(zip(loads @ own, loads.sum(axis=1), range(count), strict=True))
                parts[part].add(tensor.index)
                loads[part] += own
            self._dealt[count] = [frozenset(part) for part in parts], loads.astype(float)
        return self._dealt[count]
