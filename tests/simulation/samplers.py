"""The users of `join` who draw their batches from `run.sampler`."""

from support.loaders import steps_of

from .epochs import EPOCHS, SHUFFLE
from .script import Interrupted
from .trainers import Trainer


class SamplingTrainer(Trainer):
    def __init__(self, run, worker):
        super().__init__(run, worker)
        self._epochs = run.referee.epochs
        self._fetched = []  # indices that no step has trained yet
        self._unsent = []
        self._indices = []  # of the step in hand

    def _train(self, joined, model):
        random = self._random
        seconds = random.choice([0.05, 0.1, 0.3, 0.6])
        loops = random.choice([1, EPOCHS])
        ahead, accumulated = random.choice([0, 0, 1, 3]), random.choice([1, 1, 2])
        steps_left = random.choice([1000, 1000, 1000, 5])
        sampler = joined.sampler(
            SHUFFLE.size, random.choice([3, 3, 4]), epochs=EPOCHS // loops, seed=SHUFFLE.seed
        )
        for loop in range(loops):
            for step in steps_of(
                _Watched(self, iter(sampler), is_last=loop == loops - 1), ahead, accumulated
            ):
                self._indices = step
                self._step(joined, model, seconds * random.uniform(0.8, 1.2), len(step))
                if not (steps_left := steps_left - 1):
                    return

    def _follow(self, state, arrays):
        super()._follow(state, arrays)
        train, send, load = self._model.train, state.base.send, state.base.load

        def training(change):
            self._epochs.trained(self._indices)
            self._unsent += self._indices
            del self._fetched[: len(self._indices)]
            train(change)

        def sending(*arguments):
            self._unsent = []
            return send(*arguments)

        def loading():
            self._unsent = []
            return load()

        self._model.train, state.base.send, state.base.load = training, sending, loading

    def _unsent_indices(self):
        return list(self._unsent)

    def draw(self, batches, is_last):
        while True:
            try:
                batch = next(batches)
            except Interrupted:
                self._is_half_landed = True
            except StopIteration:
                self._epochs.loop_ended(self._fetched + self._unsent, is_last)
                raise
            else:
                self._fetched += batch
                return batch


class _Watched:
    def __init__(self, trainer, batches, is_last):
        self._draw = lambda: trainer.draw(batches, is_last)

    def __iter__(self):
        return self

    def __next__(self):
        return self._draw()
