"""Which of the batches that a loop has drawn its steps have trained."""

from collections import deque

from ....protocol.batches import Stretch


class Lookahead:
    """The batches of one loop that are drawn but not trained, oldest first.

    A loader fetches some ahead, and from then on asks for one more whenever it hands one out. So a step has
    trained as many batches as were asked for since the last. That says nothing of the first step, nor of
    those after the loader has stopped asking. There the step's `samples` decide, if they are the length of
    some batches: they may as well be tokens. Otherwise such a step is taken to be as long as the others.
    """

    def __init__(self, earlier: "Lookahead | None" = None) -> None:
        self.batches: deque[Stretch] = deque()
        self.is_dry = False  # the last request got no batch
        self._requests = 0  # since the last step
        self._has_stepped = False
        self._guess = 0  # the batches of the first step, until the second has borne that out
        self._excess = 0  # batches that were taken for trained too early
        self._stride: int = earlier._stride if earlier else 1
        self._samples_are_lengths: bool = earlier._samples_are_lengths if earlier else True

    def note(self, batch: Stretch | None) -> None:
        self._requests += 1
        self.is_dry = batch is None
        if batch:
            self.batches.append(batch)

    def step(self, samples: float, in_turn: bool) -> list[Stretch]:
        """The batches that it trained. Requests are not `in_turn` if another thread makes them."""
        if not self.batches:
            return []
        count = self._count(self._fitting(samples), in_turn) - self._excess
        self._requests = 0
        self._has_stepped = True
        self._excess = max(0, -count)
        return self._take(count)

    def handed_out(self) -> list[Stretch]:
        """Once the loop is left: the batches that the script got after its last step, if it ran out."""
        return self._take(self._requests if self.is_dry else 0)

    def _take(self, count: int) -> list[Stretch]:
        return [self.batches.popleft() for _ in range(min(count, len(self.batches)))]

    def _count(self, fitting: int, in_turn: bool) -> int:
        told = fitting if self._samples_are_lengths else 0
        requests = self._requests
        if not self._has_stepped:
            self._guess = told or self._stride
            return self._guess
        if not in_turn and told:
            return told
        if not requests:  # or the script takes several steps on one batch
            return (told or self._stride) if self.is_dry else 0
        misjudged = requests - self._guess if self._guess and fitting != requests else 0
        self._guess = 0
        if self.is_dry:
            return max(requests, told or self._stride) + (0 if told > 1 else max(0, misjudged))
        self._stride = requests
        self._samples_are_lengths = fitting == requests
        return requests + misjudged

    def _fitting(self, samples: float) -> int:
        """How many of the oldest batches have just so many samples, or 0."""
        for count, (start, stop) in enumerate(self.batches, 1):
            samples -= stop - start
            if samples <= 0:
                return count if samples == 0 else 0
        return 0


class OneBatchEach(Lookahead):
    """For a loop of syncline's own, which needs no guessing."""

    def step(self, samples: float, in_turn: bool) -> list[Stretch]:
        return self._take(1)
