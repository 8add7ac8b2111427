"""Which of a sampler's indices have counted, by what the scripts say that they trained."""

from collections import Counter

from syncline.nodes.training.sampling.permutation import indices
from syncline.protocol.batches import Shuffle

from .history import require

SHUFFLE = Shuffle(size=59, seed=7)
EPOCHS = 2


def _places(batches):
    return [place for stretch in batches.stretches for place in range(*stretch)] if batches else []


class Epochs:
    def __init__(self, fired):
        self._fired = fired
        self._order = [
            index
            for start in range(0, EPOCHS * SHUFFLE.size, SHUFFLE.size)
            for index in indices(SHUFFLE, (start, start + SHUFFLE.size))
        ]
        self._counted = set()
        self._trained = Counter()
        self._at_risk = set()  # what a worker still had to train when one of its loops ended
        self._has_ended = False  # the last loop of any worker

    def trained(self, batch):
        self._trained.update(batch)
        self._fired["batches dealt again"] += any(self._trained[index] > EPOCHS for index in batch)

    def commit(self, commit, intents):
        places = _places(commit.batches)
        require(self._counted.isdisjoint(places), "a sample counted twice in an epoch")
        self._counted.update(places)
        trained = sorted(index for intent in intents for index in intent.indices or ())
        counted = sorted(self._order[place] for place in places)
        require(counted == trained, "what counted is not what the version's deltas trained")
        self._fired["batches counted"] += bool(places)

    def loop_ended(self, holding, is_last):
        """A loader that fetches ahead ends before its last steps, and nobody may be left to redo them."""
        self._at_risk.update(holding)
        if is_last:
            self._has_ended = True
            is_complete = len(self._counted) == len(self._order)
            require(holding or is_complete, "a loop ended although a sample had not counted")

    def audit(self, ledger):
        logged = [place for record in ledger.states.values() for place in _places(record.position)]
        require(set(logged) == self._counted, "the position is not what the log has counted")
        if self._has_ended:
            missing = {self._order[place] for place in set(range(len(self._order))) - self._counted}
            require(missing <= self._at_risk, "the loops ended although a sample had not counted")
            self._fired["all epochs counted"] += not missing
