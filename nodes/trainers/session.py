"""One training of an attached trainer: legs of dealt steps, with a meeting of all workers after each.

A leg is over when all its places have counted. So at a meeting every worker holds the same version, which
it may evaluate and save. What the first of them decides there holds for all.
"""

import logging
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

from ...protocol.errors import MismatchError, UnreachableError, UsageError
from ...protocol.history import OWN_COLUMNS
from ...protocol.minutes import OPENING
from ..training.backstage import Backstage
from ..training.run import Run
from .course import Course, Wish
from .record import Clerk, Terms
from .sources import BatchSource
from .writers import Stamp, Writers

log = logging.getLogger("syncline")

_DRY = object()
_OTHER_DATA = (
    "This state was trained on other data, or in another order, than this worker's. Give every worker the "
    "whole data and the same sampler, also after a restart: syncline splits it. Other data needs another "
    "state: pass name= to attach(), or start the run in a new --dir."
)
_OTHER_SAMPLES = (
    "This worker's training data begins with other values than the first worker's. Workers share an epoch by "
    "position, so if the data itself differs, samples are skipped or repeated, and held-out ones may be "
    "trained on. Give any random split or shuffle of the data a fixed seed, and do not split it by rank."
)
_BEST_STAYS_HERE = (
    "Training was stopped early, and may be resumed. So the state keeps its last weights, and `syncline "
    "export` gives those. Only workers that had the best weights have loaded them."
)


class Decisions(Protocol):
    """The state of whatever in a trainer acts on an evaluation."""

    def decisions(self) -> dict[str, Any]: ...

    def adopt(self, decisions: dict[str, Any]) -> None: ...

    def is_out_of_patience(self) -> bool: ...


class Leg(Enum):
    TRAINING = auto()
    DONE = auto()  # a meeting is due
    ABANDONED = auto()  # this worker stops by itself, and its last meeting is due
    MEETING = auto()
    OVER = auto()  # there is no further leg, and the run is closed


class _Step(NamedTuple):
    places: int
    batches: int


class Session:
    """In a group, every process makes the same calls."""

    def __init__(self, run: Run, source: BatchSource, wish: Wish, writers: Writers) -> None:
        self.run = run
        self.writers = writers
        self._source = source
        self._backstage = Backstage(run)
        self._crew = writers.crew = self._backstage.crew
        try:
            self._backstage.deal(source.digest())
        except MismatchError:
            raise MismatchError(_OTHER_DATA) from None
        wish = replace(wish, is_one_pass=source.is_one_pass)
        self._batch_size = source.batch_size * (1 if source.is_split else self._crew.size)
        own = Course(wish, self._batch_size * wish.batches_in_a_step, source.size)
        self._step_size = own.step_size
        wanted = Terms(own.step_size, source.size, wish.seed, own.first_place, run.samples, source.sample())
        self._clerk = Clerk(self._backstage, wanted)
        self._terms = terms = self._clerk.terms
        if terms.sample != wanted.sample:
            log.warning(_OTHER_SAMPLES)
        source.seed = terms.seed
        source.size = terms.pass_size
        self.course = Course(wish, terms.step_size, terms.pass_size)
        if terms.step_size != own.step_size:
            text = "a step is %d samples, as on the first worker, though this one trains %d at a time"
            log.info(text, terms.step_size, own.step_size)
        self._spare: range | None = None  # dealt, and not yet asked of the source
        self._planned: deque[_Step] = deque()  # asked of it, and not yet taken
        self._loaded: Iterator[Any] = iter(())
        self._taken = 0
        self._has_stepped = False  # in this leg
        self.rollbacks = 0
        self._last_digest = 0
        self._has_warned = False
        self._decider: Decisions  # from `begin`
        self.leg = Leg.TRAINING
        self._from = 0  # the place at which this leg began
        self._stop = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.writers.release()
        self._loaded = iter(())
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self._backstage.train_on()  # so that closing hands over what the codec held back

    def begin(self, decider: Decisions) -> None:
        self._decider = decider
        self._undecided = decider.decisions()
        self._adopt()
        if not decider.is_out_of_patience():  # a callback may have stopped for lack of time
            self._clerk.disregard_stop()
        reached = self._place_at(self.run.samples)
        # A meeting at that very place may have been cut short.
        self._go_on(reached if reached == self._terms.start else reached - 1)
        if self.leg is Leg.OVER:
            text = "This state's training ended at step %d. For more, raise the limit, or the patience."
            log.warning(text, self.step)
        elif self._clerk.has_published:
            log.warning("This state ended with its best weights, so training goes on from those.")

    # Where training is

    def _place_at(self, samples: float) -> int:
        return self._terms.start + round(samples - self._terms.origin)

    @property
    def place(self) -> int:
        """All workers', estimated. It gets to a meeting only when that is due."""
        if self.leg not in (Leg.TRAINING, Leg.ABANDONED):
            return self._stop
        before = self.course.place_of(self.course.step_at(self._stop) - 1)
        return min(self._place_at(self.run.progress), before)

    @property
    def step(self) -> int:
        return self.course.step_at(self.place)

    @property
    def schedule_step(self) -> int:
        """A schedule over epochs was made for this worker's own step size."""
        course = self.course if self.course.wish.steps else replace(self.course, step_size=self._step_size)
        return min(course.step_at(self.place), course.last_step - (self.place < course.end))

    @property
    def epoch(self) -> int:
        """That this leg belongs to, from 0."""
        return max(0, self._stop - 1) // self.course.epoch_size

    @property
    def ends_epoch(self) -> bool:
        return self._stop % self.course.epoch_size == 0

    @property
    def is_last_meeting(self) -> bool:
        return not self._backstage.is_open

    @property
    def stamp(self) -> Stamp:
        return Stamp(self._backstage.state, self.run.version)

    # Steps

    def take(self) -> list[Any]:
        """The batches of the next step. None, once the leg is over."""
        if not self.has_work():
            return []
        self._backstage.train_on()
        if (first := next(self._loaded, _DRY)) is _DRY:
            self._loaded = self._source.load(self._plan())
            first = next(self._loaded)
        self._backstage.before_batch()
        self._taken, batches = self._planned.popleft()
        return [first, *(next(self._loaded) for _ in range(1, batches))]

    def count(self, loss: Any) -> bool:
        """After the optimizer's step. Returns whether it synced. If that was the leg's last, it waits."""
        self._backstage.train_on()
        if not (self._planned or self._spare):  # the last step of a leg must sync the whole model
            self._spare = self._draw(waits=False)
        # The processes of a group add up their samples.
        synced = self.run.step(0 if self._crew.number else self._taken, loss)
        self._has_stepped = True
        if (reached := self._place_at(self.run.samples)) < self._from:
            self._go_back(reached)
        if not self.run.stopping:
            self.has_work()
        if self.run.stopping and (self.leg is Leg.TRAINING or self._stop < self.course.end):
            self._backstage.heed_stop()  # a meeting that was due is held when the run is resumed
            self.leg = Leg.ABANDONED
        return synced

    def _go_back(self, place: int) -> None:
        """After a rollback. The undone meetings are held again, and their checkpoints overwritten."""
        self.rollbacks += 1
        self._from = place
        self._stop = self.course.next_meeting(place)
        self._decider.adopt(self._undecided)

    def has_work(self) -> bool:
        """It waits until there is some, or the leg is over."""
        if self.leg is Leg.TRAINING and not (self._planned or self._spare):
            self._spare = self._draw(waits=True)
            if self._spare is None:
                self.leg = Leg.DONE
        return self.leg is Leg.TRAINING

    def _plan(self) -> Iterator[range]:
        while places := self._spare or self._draw(waits=False):
            self._spare = None
            batches = [places[at : at + self._batch_size] for at in range(0, len(places), self._batch_size)]
            self._planned.append(_Step(len(places), len(batches)))
            yield from batches if self._source.is_split else map(self._crew.share, batches)

    def _draw(self, waits: bool) -> range | None:
        start, stop, size = self._crew.together("next batch", partial(self._deal, waits))
        self._learn(size)
        return range(start, stop) or None

    def _deal(self, waits: bool) -> tuple[int, int, int | None]:
        first = self._terms.start
        while dealt := self._backstage.take(self._step_size, self._stop - first, waits):
            places = range(first + dealt[0], first + dealt[1])
            if self._source.size is None and self._learn(self._source.find_end(places)):
                self._backstage.shorten(self._stop - first)
            if places.start < self._stop:
                return places.start, min(places.stop, self._stop), self._source.size
        return 0, 0, self._source.size

    def _learn(self, size: int | None) -> bool:
        """Returns whether a stream's size is news."""
        if size is None or self.course.pass_size is not None:
            return False
        self._source.size = size
        self.course = replace(self.course, pass_size=size)
        self._stop = self.course.next_meeting(self._from)
        if self.course.end < replace(self.course, wish=replace(self.course.wish, is_one_pass=False)).end:
            log.warning("The training data is a generator that has run out, so training ends with it.")
        return True

    # Meetings

    def abandon(self) -> None:
        """The script stops this worker between two meetings. The others may go on."""
        if self.leg is Leg.TRAINING:
            self.leg = Leg.ABANDONED

    def show_merged(self) -> None:
        """Until the next step, the model is a version and nothing else."""
        self._backstage.show_merged()

    def train_on(self) -> None:
        self._backstage.train_on()

    def meet(self) -> bool:
        """Returns whether a meeting was due."""
        if self.leg not in (Leg.DONE, Leg.ABANDONED):
            return False
        if self.leg is Leg.ABANDONED or self._stop >= self.course.end:
            self._close()
        else:
            self.show_merged()
        if self.leg is Leg.ABANDONED:
            self._stop = self._place_at(self.run.samples)
        self.leg = Leg.MEETING
        return True

    def adjourn(self, wants_to_stop: bool) -> None:
        if self.leg is not Leg.MEETING:
            return
        self.writers.release()
        if self.is_last_meeting and self.run.stopping:
            return self._go_on(self._stop)
        with self._unless_the_broker_has_gone():
            self._clerk.refresh()
            if not self._has_stepped:  # it lacks the training metrics that a callback may go by
                self._clerk.give_way(self._stop)
            if not self._clerk.has_stopped:
                self._clerk.decide(
                    self._stop,
                    decisions=self._decider.decisions(),
                    pass_size=self.course.pass_size,
                    stopped=wants_to_stop and not self.is_last_meeting,
                )
        self._go_on(self._stop)

    @contextmanager
    def _unless_the_broker_has_gone(self) -> Iterator[None]:
        """A stopped broker waits for no worker that has closed its run, which still has a model to save."""
        try:
            yield
        except UnreachableError as error:
            if self._backstage.is_open:
                raise
            log.warning("This worker ends by its own evaluation, without the others': %s", error)

    def _go_on(self, place: int) -> None:
        """From that place, or from a later meeting that the others have had."""
        clerk = self._clerk
        self._from = max(place, clerk.turn.place)
        self._learn(clerk.terms.pass_size)
        self._adopt()
        if self.is_last_meeting or clerk.has_stopped or self._from >= self.course.end:
            self._close()
            self._stop = self._from
            self.leg = Leg.OVER
            return
        if self._from >= (self.epoch + 1) * self.course.epoch_size:
            self._loaded = iter(())  # a loader begins anew with each epoch, as it does alone
        self._backstage.train_on()
        self._stop = self.course.next_meeting(self._from)
        self._has_stepped = False
        self.leg = Leg.TRAINING

    def _adopt(self) -> None:
        if self._clerk.turn > OPENING and (decisions := self._clerk.terms.decisions):
            self._decider.adopt(decisions)

    def _close(self) -> None:
        if self._backstage.is_open:
            self._backstage.train_on()
            self.run.close()
            self._last_digest = self._backstage.digest()

    @property
    def is_finished(self) -> bool:
        """As opposed to stopped, with more to train."""
        has_lost_patience = self._clerk.has_stopped and self._decider.is_out_of_patience()
        return self.leg is Leg.OVER and (self._stop >= self.course.end or has_lost_patience)

    def settle(self, has_best: bool) -> None:
        """The trainer has loaded the best weights, if it has them."""
        self.writers.release()
        if not (self.is_finished and self._backstage.waits_for_the_others):
            return log.warning(_BEST_STAYS_HERE)
        with self._unless_the_broker_has_gone():
            self._clerk.settle(has_best, self._last_digest)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """The numbers among them. A trainer's metrics never end its training."""
        numbers = {}
        for name, value in metrics.items():
            with suppress(TypeError, ValueError, RuntimeError):
                if name not in OWN_COLUMNS and not isinstance(value, str):
                    numbers[name] = float(value)
        try:
            self.run.log(**numbers)
        except UsageError as error:
            if not self._has_warned:
                log.warning("The history lacks some of the trainer's metrics. %s", error)
            self._has_warned = True
