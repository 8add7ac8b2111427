"""Storage as a broker's core sees it. `writer.py` provides it, and so does the simulator."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from ...protocol.frames import Frame


@dataclass
class Checkpoint:
    meta: bytes
    arrays: dict[str, NDArray[Any]]
    sliced: set[int] = field(default_factory=set)  # when it is saved, the slices of all other states go


class Slice(NamedTuple):
    state: int
    number: int
    entry: int  # the index of the last one that its arrays have had


KeptKey = tuple[int, int]  # a state and a version
KeptArrays = dict[int, dict[str, NDArray[Any]]]  # by tensor and name


def flat(arrays: KeptArrays) -> dict[str, NDArray[Any]]:
    return {f"{tensor}/{name}": array for tensor, own in arrays.items() for name, array in own.items()}


def nested(named: dict[str, NDArray[Any]]) -> KeptArrays:
    arrays: KeptArrays = {}
    for place, array in named.items():
        tensor, _, name = place.partition("/")
        arrays.setdefault(int(tensor), {})[name] = array
    return arrays


class Shelf(Protocol):
    """Kept versions. Its calls wait for the disk, so they belong in jobs. They raise only StorageError."""

    def listed(self) -> set[KeptKey]: ...

    def put(self, key: KeptKey, arrays: KeptArrays) -> None:
        """It is durable once this returns. A failure harms nothing else."""

    def get(self, key: KeptKey, into: KeptArrays | None = None) -> KeptArrays:
        """With `into`, all is checked but only those arrays are wanted, and they may be read in place."""

    def remove(self, key: KeptKey) -> None: ...


class Extent(Protocol):
    """Where a record lies. Any thread may read it, even after its segment has been trimmed."""

    @property
    def segment(self) -> int: ...

    @property
    def size(self) -> int: ...

    def read(self, start: int, size: int) -> bytes: ...


class Disk(Protocol):
    """A store that works in the background. Calls take effect, and call back, in order."""

    id: str
    segment: int

    def append(
        self, record: Frame, done: Callable[[Extent], None] | None = None, cached: bool = False
    ) -> None:
        """Ask for `cached` if the record will be read back soon."""

    def sync(self, done: Callable[[], None]) -> None: ...

    def uncache(self) -> None:
        """A hint: nothing that was appended so far will be read soon."""

    def rotate(self) -> None: ...

    def save(self, checkpoint: Checkpoint, keep_from: int, done: Callable[[], None]) -> None:
        """Later calls may overtake it, but it follows all earlier ones to the disk."""

    def save_slice(self, part: Slice, arrays: KeptArrays, done: Callable[[], None]) -> None:
        """Likewise."""
