"""A row for each version of a state, with what workers logged there. It is part of the ledger."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Hashable
from itertools import groupby, islice
from operator import attrgetter

from msgspec import Struct, structs

from ...protocol.history import HistoryRow, HistoryRows
from ...protocol.messages import Noted

MOST_ROWS = 5_000
FIRST_ROWS = 100  # these and the newest are never thinned
NEWEST_ROWS = 1_000
_ROWS_AFTER_THINNING = 4_000
_EVENTS_IN_A_STRIDE = 64
_OPEN_VERSIONS = 4  # for each name: the newest at which it was logged, where a worker's value is still known
_MOST_VOICES = 256  # workers in one mean
_EARLIER_VOICES = 0  # no sender has this id

_version = attrgetter("version")


class StateHistory(Struct):
    """A function of the log alone, so every shard and every heir has the same.

    A row's value is the mean of each worker's last, so an entry that comes twice changes nothing.
    """

    rows: list[HistoryRow] = []  # by version
    names: list[str] = []
    edition: int = 0  # rises with each change
    stride: int = 1  # in versions, between thinned rows
    voices: dict[int, dict[int, dict[int, float]]] = {}  # by name, version and sender

    def add(
        self, version: int, samples: float, time: float, loss: float | None = None, event: str = ""
    ) -> None:
        self._thin_if_full()
        self.edition += 1
        self.rows.append(HistoryRow(version, samples, loss, time or None, event, {}, self.edition))

    def note(self, entry: Noted) -> None:
        self._thin_if_full()
        self.edition += 1
        row = self._row_for(entry)
        row.edition = self.edition
        for name, value in entry.values.items():
            if name not in self.names:
                self.names.append(name)
            place = self.names.index(name)
            versions = self.voices.setdefault(place, {})
            earlier = {_EARLIER_VOICES: row.values[place]} if place in row.values else {}
            voices = versions.setdefault(entry.version, earlier)
            if entry.sender in voices or len(voices) < _MOST_VOICES:
                voices[entry.sender] = value
            row.values[place] = _mean(voices.values())
            if len(versions) > _OPEN_VERSIONS:
                del versions[min(versions)]

    def _row_for(self, entry: Noted) -> HistoryRow:
        """The version's own may have been thinned away, or be from before histories were kept."""
        at = bisect_left(self.rows, entry.version, key=_version)
        if at == len(self.rows) or self.rows[at].version != entry.version:
            self.rows.insert(at, HistoryRow(entry.version, entry.samples, None, entry.time, "", {}, 0))
        return self.rows[at]

    def _thin_if_full(self) -> None:
        while len(self.rows) >= MOST_ROWS:
            kept = _thinned(self.rows[FIRST_ROWS:-NEWEST_ROWS], self.stride)
            if FIRST_ROWS + len(kept) + NEWEST_ROWS <= _ROWS_AFTER_THINNING:
                self.rows[FIRST_ROWS:-NEWEST_ROWS] = kept
            else:
                self.stride *= 2

    def until(self, version: int) -> "StateHistory":
        """For a state that goes on from that version, and makes the later ones anew."""
        rows = self.rows[: bisect_right(self.rows, version, key=_version)]
        voices = {
            place: {at: each for at, each in versions.items() if at <= version}
            for place, versions in self.voices.items()
        }
        return structs.replace(self, rows=rows, voices=voices)

    # Reading

    def newest_values(self) -> dict[str, float]:
        return {
            self.names[place]: _mean(versions[max(versions)].values())
            for place, versions in self.voices.items()
            if versions
        }

    def newest_losses(self, count: int) -> list[tuple[int, float]]:
        """With their versions, oldest first."""
        losses = ((row.version, row.loss) for row in reversed(self.rows) if row.loss is not None)
        return list(islice(losses, count))[::-1]

    def read(self, state: str, after: int = -1, edition: int = 0, most: int = MOST_ROWS) -> HistoryRows:
        """The first rows after a version, of those that have changed since an edition."""
        later = self.rows[bisect_right(self.rows, after, key=_version) :]
        changed = islice((row for row in later if row.edition > edition), most)
        rows = [structs.replace(row, values=dict(row.values)) for row in changed]
        return HistoryRows(state, list(self.names), rows, self.edition)


def _thinned(rows: list[HistoryRow], stride: int) -> list[HistoryRow]:
    """In each stride, the first row of each curve. So a value that is logged rarely outlasts the loss."""
    kept = []
    for _, own in groupby(rows, lambda row: row.version // stride):
        seen: set[Hashable] = set()
        for row in own:
            curves: set[Hashable] = {"samples" if row.loss is None else "loss", *row.values}
            if row.event:
                curves.add(("event", row.version * _EVENTS_IN_A_STRIDE // stride))
            if not curves <= seen:
                seen |= curves | {"samples"}
                kept.append(row)
    return kept


def _mean(values: Collection[float]) -> float:
    """Of equal values, exactly that value."""
    return next(iter(values)) if len(set(values)) == 1 else sum(value / len(values) for value in values)
