"""The rows of a state's history, and the names that scripts may log in them."""

from typing import Annotated

from msgspec import Meta, Struct

MOST_NAMES = 100  # in one state
MOST_NAME_CHARACTERS = 100
OWN_COLUMNS = ("version", "samples", "loss", "time", "event")

Values = Annotated[
    dict[Annotated[str, Meta(min_length=1, max_length=MOST_NAME_CHARACTERS)], float],
    Meta(max_length=MOST_NAMES),
]


class HistoryRow(Struct, array_like=True, gc=False):
    version: int
    samples: float
    loss: float | None
    time: float | None  # Unix time. Versions that an earlier release made have none
    event: str  # in words, if the version is no round
    values: dict[int, float]  # by the place of each name in the history's list
    edition: int  # of the history, when this row last changed


class HistoryRows(Struct):
    """Some or all of one state's history, oldest first."""

    state: str
    names: list[str]  # that were logged, in the order of their first use
    rows: list[HistoryRow]
    edition: int
