"""A script's training data, as batches that any worker can make from the places that it was dealt."""

import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from typing import Any

import numpy as np
import xxhash

from ...protocol.errors import UsageError

_DIGESTED = 4096  # of an order's first items
_ENDED = object()


class BatchSource(ABC):
    """Place `n` is item `n % size` of pass `n // size`. An item is a sample, or else a whole batch."""

    batch_size = 1  # in items
    size: int | None = None
    seed = 0
    is_one_pass = False
    is_split = False  # each process of a group has items of its own already

    @abstractmethod
    def digest(self) -> int:
        """Workers whose places would mean different items differ in it, as far as that can be told."""

    @abstractmethod
    def sample(self) -> int:
        """A digest of the first items. Augmentation may make it differ between workers with the same data."""

    @abstractmethod
    def load(self, batches: Iterator[range]) -> Iterator[Any]:
        """It may fetch ahead."""

    def find_end(self, places: range) -> int | None:
        """While `size` is unknown: the size, if the data ends among these places or before them."""
        return None


class IndexedSource(BatchSource):
    """Every worker works out the script's own order, from the same seed."""

    size: int

    def __init__(
        self,
        order: Callable[[int, int], Any],
        fetch: Callable[[Iterator[list[Any]]], Iterator[Any]],
        first_items: Any,
        batch_size: int,
        whole: int = 1,
    ) -> None:
        """`order` takes a seed and the pass. A pass is cut to a multiple of `whole` items."""
        self._order = order
        self._fetch = fetch
        self._sample = digest_of(first_items)
        self.batch_size = batch_size
        first = order(0, 0)
        self._length = len(first)
        self._digest = xxhash.xxh3_64_intdigest(ascii([len(first), _plain(first[:_DIGESTED])]).encode())
        self._current: tuple[int, Sequence[Any]] = -1, ()
        self.size = self._length // whole * whole
        if not self.size:
            raise UsageError(f"The training data gives no batch: it has {self._length} items. Use more data.")

    def digest(self) -> int:
        return self._digest

    def sample(self) -> int:
        return self._sample

    def load(self, batches: Iterator[range]) -> Iterator[Any]:
        return self._fetch(map(self._items, batches))

    def _items(self, places: range) -> list[Any]:
        number, start = divmod(places.start, self.size)
        if number != self._current[0]:
            self._current = number, self._order(self.seed, number)
            if len(self._current[1]) != self._length:
                raise UsageError(
                    f"The sampler gave {self._length} items at first, and now {len(self._current[1])}. "
                    "Workers share an epoch by position. Use a sampler of a fixed length."
                )
        items = _plain(self._current[1][start : min(self.size, start + len(places))])
        return items + self._items(places[len(items) :]) if len(items) < len(places) else items


class StreamSource(BatchSource):
    """Every worker reads the whole stream, and trains the batches at its places."""

    def __init__(self, stream: Iterable[Any], kind: object = None, most: int | None = None) -> None:
        """Workers of another `kind` cut the stream differently. A pass has at `most` so many batches."""
        self._stream = stream
        self.is_one_pass = isinstance(stream, Iterator)
        self._kind = kind
        self._most = most
        self._reader: Iterator[Any] = iter(())
        self._next = -1, 0  # the pass, and the place in it
        self._last: Any = _ENDED
        self._probed: dict[int, Any] = {}

    def digest(self) -> int:
        return xxhash.xxh3_64_intdigest(ascii(["stream", self._kind]).encode())

    def sample(self) -> int:
        if self.is_one_pass:
            return 0
        first = self._read(0, 0)
        self._next = -1, 0  # the workers' common seed is not known yet
        return digest_of(first)

    def find_end(self, places: range) -> int | None:
        for place in places:
            if (batch := self._read(0, place)) is _ENDED:
                if not self._next[1]:
                    raise UsageError("The training data is an empty stream. Give it at least one batch.")
                return self._next[1]
            self._probed[place] = batch
        return None

    def load(self, batches: Iterator[range]) -> Iterator[Any]:
        for (place,) in batches:
            batch = self._probed.pop(place, _ENDED)
            self._probed = {later: each for later, each in self._probed.items() if later > place}
            if batch is _ENDED:
                batch = self._read(*(divmod(place, self.size) if self.size else (0, place)))
            yield self._last if batch is _ENDED else batch  # a later pass may be a little shorter

    def _read(self, number: int, place: int) -> Any:
        if self.is_one_pass:  # it cannot go back, so a later batch stands in
            self._reader = iter(self._stream)
        elif number != self._next[0] or place < self._next[1]:
            self._open(number)
        done = self._next[1] if number == self._next[0] else 0
        wanted = max(1, place + 1 - done)
        count = 0
        for self._last in islice(self._reader, wanted):  # noqa: B020
            count += 1
        self._next = number, done + count
        return self._last if count == wanted else _ENDED

    def _open(self, number: int) -> None:
        for part in (self._stream, *(getattr(self._stream, name, None) for name in ("dataset", "sampler"))):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(number)
        with seeded(self.seed + number):  # a shuffle draws its seed with the first batch
            reader = islice(self._stream, self._most)
            self._reader = chain(list(islice(reader, 1)), reader)
        self._next = number, 0


def digest_of(items: Any) -> int:
    """Coarse, so that another CPU's rounding seldom changes it."""
    digest = xxhash.xxh3_64()

    def add(item: Any) -> None:
        if isinstance(item, Mapping):
            add([item[key] for key in sorted(item, key=str)])
        elif isinstance(item, list | tuple):
            for part in item[:_DIGESTED]:
                add(part)
        elif isinstance(item, str):
            digest.update(ascii(item).encode())
        else:
            with suppress(TypeError, ValueError, RuntimeError), np.errstate(all="ignore"):
                digest.update(np.asarray(item, np.float32).flat[:_DIGESTED].astype(np.float16).tobytes())

    add(items)
    return digest.intdigest()


def _plain(items: Any) -> list[Any]:
    return list(items.tolist() if hasattr(items, "tolist") else items)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The global generators are alike on all workers inside this, and each one's own again after it."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(seed)
        yield
