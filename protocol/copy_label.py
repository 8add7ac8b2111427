"""What a worker's copy of a state says of itself, in its file and to a launcher that looks for it."""

from typing import Annotated

from msgspec import Meta, Struct

from .batches import Batches

_Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_KIN = 1 << 16  # ids are 62 random bits, so no two come this close by chance


class CopyLabel(Struct, frozen=True):
    name: str
    state: _Number  # its id, which with the version names one content
    version: _Number
    weight: float
    written: Annotated[float, Meta(ge=0, le=1e11)]  # seconds since 1970, by its host's clock
    script: str
    position: Batches | None = None  # of the sampler, at this version or a little before


def are_kin(state: int, other: int) -> bool:
    """Whether two ids are one model's. A rebuilt state makes other versions, so its id rises by one."""
    return abs(state - other) < _KIN
