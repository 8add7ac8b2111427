"""`run.progress`: all workers' samples, estimated up to this worker's last step."""

from collections import deque
from statistics import median_low

_ROUNDS = 3  # of which the median counts, so that one pause of this worker's is not taken for slowness
_SLOWEST = 0.25  # of its own samples: the rise of an estimate that ran ahead, until the truth has caught up


class ProgressEstimate:
    """The last version's samples, plus this worker's later ones times what all did for each of its own.

    `value` rises with every sample, is never below the version's, and falls only if those do.
    """

    def __init__(self) -> None:
        self.value = 0.0
        self.own = 0.0  # this worker's samples that the version lacks
        self._merged = 0.0
        self._ratios = deque([1.0], maxlen=_ROUNDS)
        self._ratio = 1.0

    def begin(self, merged: float, workers: int) -> None:
        """Until a round has shown otherwise, the workers are taken to be alike."""
        self._ratio = self._ratios[0] = float(workers)
        self._merged = merged
        self.value = max(self.value, self._estimate())

    def count(self, samples: float) -> None:
        self.own += samples
        self.value = max(self.value + _SLOWEST * samples, self._estimate())

    def land(self, merged: float, unsent: float) -> None:
        """A version was loaded, which has settled all of this worker's samples but the `unsent` ones."""
        if merged < self._merged:  # a rollback
            self.value = 0.0
        elif self.own > unsent:
            self._ratios.append(max(1.0, (merged - self._merged) / (self.own - unsent)))
            self._ratio = median_low(self._ratios)
        self._merged = merged
        self.own = unsent
        self.value = max(self.value, self._estimate())

    def _estimate(self) -> float:
        return self._merged + self.own * self._ratio
