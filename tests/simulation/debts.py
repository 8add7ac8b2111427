"""What one sender owes a state: all that it trained less all that it sent, each at its round's weight."""

import numpy as np

from .history import near, require


class Debt:
    """`held` is the remainder as the worker has it. Times `influence`, it is what the state is owed.

    An influence of NaN stands for a rule that picks values and does not weigh them.
    """

    def __init__(self, size):
        self.is_reweighed = True  # false for arrays whose remainder is not tracked
        self.held = np.zeros(size)
        self.trained = np.zeros(size)  # of a syncing worker: all its steps up to its last delta
        self._influence = np.zeros(size)
        self._past = [(-1, 0.0)]  # (version, `held` less `trained`)

    def commit(self, version, meant, sent, where, influence):
        """`meant` was to be added `where`, and `sent` was."""
        before, held = self._influence[where], self.held[where]
        missed = (meant - sent)[where]
        after = np.maximum(influence, before - influence)
        weighs = self.is_reweighed & ~np.isnan(after)
        self.held[where] = np.where(weighs, (before * held + influence * missed) / after, held + missed)
        self._influence[where] = np.where(weighs, after, influence)
        self._past.append((version, self.held - self.trained))

    def unsent(self, version, trained):
        """What the arrays of a worker that has trained this much hold beyond a version."""
        return trained + next(rest for committed, rest in reversed(self._past) if committed <= version)

    def forgive(self, version, trained):
        """A stale delta was dropped, and the newest version loaded."""
        self.held[:] = self._influence[:] = 0
        self.trained = trained
        self._past.append((version, -trained))

    @property
    def _owed(self):
        return self.held * np.nan_to_num(self._influence, nan=1.0)

    def pay(self, remainder):
        require(near(remainder, self._owed), "a remainder is not what the codec held back, at its weight")
        self.held[:] = 0

    def require_paid(self):
        require(near(self._owed, 0), "a worker left with what its codec held back")
