"""What a state's workers have agreed on. Of all proposals for one turn, the leader keeps the first."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from .layout import Count

MOST_MINUTES_BYTES = 1 << 18


class Agendum(NamedTuple):
    """A turn: how far training has come, and which of the things that are decided there."""

    place: Count
    item: Count


OPENING = Agendum(0, 1)


class Minutes(Struct, frozen=True, array_like=True):
    """Only those of the latest turn are kept, so each holds all that still counts. No broker reads `data`."""

    turn: Agendum = Agendum(0, 0)
    data: Annotated[bytes, Meta(max_length=MOST_MINUTES_BYTES)] = b""

    def rolled_back(self) -> "Minutes":
        """Training passes the same places again."""
        return Minutes(min(self.turn, OPENING), self.data)
