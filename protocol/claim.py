"""What a launcher asks the broker to keep for its workers."""

from typing import Annotated

from msgspec import Meta, Struct

_Name = Annotated[str, Meta(max_length=100)]
_Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Workers = Annotated[int, Meta(ge=0, le=2**32)]


class Claim(Struct):
    """Consecutive ranks, and on each machine consecutive local ranks. The leader fills in the first ones."""

    run: _Name
    workers: _Workers
    machines: Annotated[dict[_Name, _Workers], Meta(max_length=10_000)]
    first_rank: _Number | None = None
    first_local_ranks: Annotated[dict[_Name, _Number], Meta(max_length=10_000)] = {}
