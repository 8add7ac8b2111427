"""The batches that one worker holds, from when they are dealt until their delta has its verdict."""

import threading

from ....protocol.batches import Batches, Shuffle, Stretch, Stretches, common, samples_in, union
from ....protocol.messages import NO_VERSION, Rollback
from .lookahead import Lookahead

_FEWEST_BATCHES = 2  # so that one is left to train while the next are asked for


class Hand:
    """Each batch moves from the stock to the lookahead, to `_trained`, to `_sent`, and out.

    Giving batches back is just forgetting them: the leader frees what the next `Draw` does not name. The
    loader's thread, the script's and the client's all come here, so every method takes the lock.
    """

    def __init__(self, shuffle: Shuffle, lookahead: Lookahead | None = None) -> None:
        self.shuffle = shuffle
        self._lock = threading.Lock()
        self._stock: Stretches = ()
        self._lookahead = lookahead or Lookahead()
        self._carried: Stretches = ()  # ended an earlier loop, and belong to the next step
        self._trained: Stretches = ()
        self._sent: Stretches = ()
        self._low = 0  # with so few samples in stock, it is time to ask for more; 0 once there were none
        self._drawn = 0  # batches, since the last delta left
        self._drawn_before = 0  # in that delta's time
        self._positions: dict[int, Stretches] = {}  # by version, as the leader has told them

    # The loop

    def begin_loop(self) -> None:
        """What an earlier loop had fetched ahead comes first again."""
        with self._lock:
            self._carried = union(self._carried, self._lookahead.handed_out())
            self._stock = union(self._stock, self._lookahead.batches)
            self._lookahead = Lookahead(self._lookahead)

    def take(self, batch_size: int, stop: int) -> Stretch | None:
        with self._lock:
            if not self._stock or self._stock[0][0] >= stop:
                return None
            start, end = self._stock[0]
            cut = min(end, stop, self.shuffle.after(start, 1, batch_size))
            self._lookahead.note((start, cut))
            self._stock = ((cut, end),) * (cut < end) + self._stock[1:]
            self._drawn += 1
            return start, cut

    def shorten(self, stop: int) -> None:
        """Of the batch that was taken last, give back the places from `stop` on."""
        with self._lock:
            start, end = self._lookahead.batches.pop()
            if start < stop:
                self._lookahead.batches.append((start, min(end, stop)))

    def run_dry(self) -> None:
        with self._lock:
            self._lookahead.note(None)

    def step(self, samples: float, in_turn: bool) -> bool:
        """Returns whether it trained the last batch of a loop that has run dry."""
        with self._lock:
            trained = self._lookahead.step(samples, in_turn)
            self._trained = union(self._trained, self._carried, trained)
            self._carried = ()
            return bool(trained) and self._lookahead.is_dry and not self._lookahead.batches

    @property
    def only_lacks_a_sync(self) -> bool:
        with self._lock:
            return bool(self._trained or self._sent) and not (self._lookahead.batches or self._carried)

    # The leader

    @property
    def appetite(self) -> int:
        """In batches: about a round's worth, so that nobody has to wait longer for this worker."""
        return max(_FEWEST_BATCHES, self._drawn, self._drawn_before)

    @property
    def runs_low(self) -> bool:
        return self._low > 0 and samples_in(self._stock) <= self._low

    def has_stock(self, stop: int) -> bool:
        return bool(common(((0, stop),), self._stock))

    def add(self, dealt: Stretches) -> None:
        with self._lock:
            self._stock = union(self._stock, dealt)
            self._low = (samples_in(dealt) + 1) // 2

    def holds(self) -> Batches:
        with self._lock:
            parts = self._stock, self._lookahead.batches, self._carried, self._trained, self._sent
            return Batches(self.shuffle, union(*parts))

    def send(self) -> Batches | None:
        """For the delta that leaves now."""
        with self._lock:
            self._sent = self._trained
            self._trained = ()
            self._drawn_before = self._drawn
            self._drawn = 0
            return Batches(self.shuffle, self._sent) if self._sent else None

    def settle(self, committed: bool) -> None:
        with self._lock:
            if self._sent and not committed:
                self._stock = ()  # it may be another's by now, and older batches come first
            self._sent = ()

    def discard_training(self) -> None:
        """The model was overwritten. What is fetched ahead cannot be called back, and is still trained."""
        with self._lock:
            self._stock = self._trained = ()

    # For the worker's copy of the state

    def note_position(self, version: int, counted: Stretches, base: int) -> None:
        with self._lock:
            self._positions[version] = counted
            oldest = self._newest_told(base)
            self._positions = {told: each for told, each in self._positions.items() if told >= oldest}

    def position_at(self, version: int, rollback: Rollback | None) -> Batches | None:
        """It may lack the last round's batches, but has none that this version lacks."""
        with self._lock:
            told = self._newest_told(version)
            counted = None if rollback and told < rollback.version else self._positions.get(told)
            return Batches(self.shuffle, counted) if counted else None

    def _newest_told(self, version: int) -> int:
        return max((told for told in self._positions if told <= version), default=NO_VERSION)
