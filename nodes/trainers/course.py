"""Where a trainer's steps, epochs and meetings lie among the places that the broker deals."""

import math
from dataclasses import dataclass

from ...protocol.batches import END


@dataclass(frozen=True)
class Wish:
    """What one worker's script asks for. Steps are those of all workers together."""

    seed: int
    batches_in_a_step: int = 1
    epochs: float | None = None
    steps: int | None = None
    steps_in_an_epoch: int | None = None  # if an epoch is not one pass over the data
    is_one_pass: bool = False  # the data cannot begin again
    first_step: int = 0  # of a checkpoint
    first_epoch: int = 0
    # Steps between meetings. One below 1 is a share of all steps, and a float `in_epoch` of an epoch's.
    every: tuple[float, ...] = ()
    in_epoch: float | None = None


@dataclass(frozen=True)
class Course:
    """Places count on through the epochs. No step crosses from one into the next."""

    wish: Wish
    step_size: int
    pass_size: int | None  # of the data. A stream's is not known before its end

    @property
    def epoch_size(self) -> int:
        steps = self.wish.steps_in_an_epoch
        return steps * self.step_size if steps else self.pass_size or END

    @property
    def steps_in_an_epoch(self) -> int:
        return -(-self.epoch_size // self.step_size)

    @property
    def last_step(self) -> int:
        by_epochs = END if self.wish.epochs is None else math.ceil(self.wish.epochs * self.steps_in_an_epoch)
        by_data = self.step_at(self.pass_size) if self.wish.is_one_pass and self.pass_size else END
        return min(by_epochs, by_data, END if self.wish.steps is None else self.wish.steps)

    @property
    def first_place(self) -> int:
        is_known = self.epoch_size < END
        return self.place_of(self.wish.first_step + self.wish.first_epoch * self.steps_in_an_epoch * is_known)

    @property
    def end(self) -> int:
        return min(END, self.place_of(self.last_step))

    def step_at(self, place: int) -> int:
        """How many steps it takes to get there."""
        epoch, rest = divmod(place, self.epoch_size)
        return epoch * self.steps_in_an_epoch + -(-rest // self.step_size)

    def place_of(self, step: int) -> int:
        epoch, rest = divmod(step, self.steps_in_an_epoch)
        return epoch * self.epoch_size + rest * self.step_size

    def interval(self, every: float) -> int:
        return math.ceil(every * self.last_step) if every < 1 else int(every)

    @property
    def interval_in_epoch(self) -> int:
        every = self.wish.in_epoch
        if every is None or (every == 1.0 and isinstance(every, float)):
            return self.steps_in_an_epoch
        return max(1, int(every * self.steps_in_an_epoch) if isinstance(every, float) else every)

    def next_meeting(self, place: int) -> int:
        """The first beyond `place`. Each epoch ends with one."""
        epoch, rest = divmod(place, self.epoch_size)
        first = epoch * self.steps_in_an_epoch
        done = rest // self.step_size
        steps = [_next_multiple(first + done, self.interval(every)) for every in self.wish.every if every > 0]
        steps.append(first + min(self.steps_in_an_epoch, _next_multiple(done, self.interval_in_epoch)))
        return min(self.end, self.place_of(min(steps)))


def _next_multiple(number: int, of: int) -> int:
    return (number // of + 1) * of
