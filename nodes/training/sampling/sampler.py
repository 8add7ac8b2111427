"""The sampler that a script iterates, and what all samplers of a run share."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Integral
from typing import Self

from ....protocol.batches import END, Shuffle, Stretch
from ....protocol.errors import UsageError
from ....runtime.ranks import rank, world_size
from ...adapters.base import Adapter
from ...worker.state import OpenState
from ...worker.thread import ClientThread
from ..crew import Crew
from ..syncer import Syncer
from .hand import Hand
from .lookahead import OneBatchEach
from .permutation import indices
from .supply import Supply

log = logging.getLogger("syncline")

_MOST_IN_A_BATCH = 2**24

_REPLICAS = (
    "run.sampler() gives each worker as many batches as it can train, but DDP replicas must all take the "
    "same steps. Wrap the model before join(), so that they are one worker."
)
_OVERTAKEN = (
    "A later loop has begun on this run's sampler, so this one cannot go on. Whatever is drawn from it "
    "counts as trained: give an evaluation a loader of its own."
)
_FORKED = (
    "A sampler cannot be used in a forked child, such as a DataLoader's worker. Give it to the DataLoader as "
    "batch_sampler, and not to the data set."
)
_DONE_ALREADY = (
    "Other workers or an earlier run have trained the sampler's first %d epoch(s), so this loop is empty. "
    "If the script has no later one to train, ask for more epochs."
)
_EXHAUSTED = (
    "One loop over this sampler covered all its %d epochs, so this one is empty. If the script has its own "
    "loop over the epochs, leave epochs= out."
)


class Sampler:
    """Lists of indices, of which each worker gets as many as it can train. Made by `Run.sampler`."""

    def __init__(self, feed: "Feed", hand: Hand, batch_size: int, epochs: int) -> None:
        self.batch_size = batch_size
        self._feed = feed
        self._hand = hand
        self._epochs = epochs
        self._together = batch_size * feed.crew.size  # the batch of a whole group

    def __len__(self) -> int:
        """The batches of one whole loop, of all workers together."""
        shuffle = self._hand.shuffle
        return shuffle.batches_in((0, self._epochs * shuffle.size), self._together)

    def __iter__(self) -> Iterator[list[int]]:
        return _Loop(self._feed, self._hand, self._together, self._epochs)

    def set_epoch(self, epoch: int) -> None:
        """The next loop ends with this epoch. Only a script whose count does not begin at 0 needs it."""
        size = self._hand.shuffle.size
        if self._epochs == 1:
            self._feed.pass_over(_whole_number("epoch", epoch, 0, END // size - 1, "0") * size)


class _Loop:
    """It begins with its first request, since a `DataLoader` also makes one that it never uses.

    It is no generator: a `DataLoader` asks again after the end, and may then get a dead worker's batches.
    """

    def __init__(self, feed: "Feed", hand: Hand, batch_size: int, epochs: int) -> None:
        self.hand = hand
        self.batch_size = batch_size
        self.epochs = epochs
        self.stop = 0  # the place at which it ends, once it has begun
        self._feed = feed

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[int]:
        if (batch := self._feed.draw(self)) is None:
            raise StopIteration
        own = self._feed.crew.share(range(*batch))
        return indices(self.hand.shuffle, (own.start, own.stop))


class Feed:
    """Owns a run's hand, and knows which loop draws from it. It does nothing until there is a sampler."""

    def __init__(
        self, adapter: Adapter, is_alone: bool, before_batch: Callable[[], None], crew: Crew
    ) -> None:
        self.crew = crew
        self._before_batch = before_batch
        self._adapter = adapter
        self._is_alone = is_alone
        self._began_unshaped = not adapter.has_weights()
        self._hand: Hand | None = None
        self._joined: tuple[ClientThread, OpenState, Syncer] | None = None
        self._supply: Supply | None = None  # once it has both
        self._reserved = 0
        self._guesses = 0
        self._loop: _Loop | None = None
        self._reached = 0  # the furthest stop at which a loop has ended
        self._drawing_thread = self._stepping_thread = threading.get_ident()
        self._process = os.getpid()
        self._has_explained_an_empty_loop = False
        self._closed: UsageError | None = None

    def sampler(self, size: object, batch_size: object, epochs: object, seed: object) -> Sampler:
        size = _whole_number("size", size, 1, END, "len(data)")
        batch_size = _whole_number("batch_size", batch_size, 1, _MOST_IN_A_BATCH, "32")
        epochs = _whole_number("epochs", epochs, 1, END // size, "3")
        shuffle = Shuffle(size, _whole_number("seed", seed, -(2**63), 2**64 - 1, "0") % 2**63)
        if self._hand is None:
            self._reserved = min(END, world_size() * batch_size) if self._began_unshaped else 0
            self._hand = self._begin_dealing(Hand(shuffle))
        elif (first := self._hand.shuffle) != shuffle:
            raise UsageError(
                f"This run already has a sampler of size {first.size} and seed {first.seed}, and keeps one "
                "position. Each epoch is shuffled anew without a new seed. Give validation data an ordinary "
                "loader, and put several training sets into one."
            )
        return Sampler(self, self._hand, batch_size, epochs)

    def _begin_dealing(self, hand: Hand) -> Hand:
        def introduce() -> None:
            self._supply = Supply(*self._joined, hand, self._reserved) if self._joined else None

        if self._is_alone:
            hand.add(((0, END),))
        self.crew.together("sampler", introduce)
        return hand

    def deal_steps(self, shuffle: Shuffle) -> Hand:
        """In place of a sampler, for a loop that trains just one batch in each step. It calls `take`."""
        self._hand = self._begin_dealing(Hand(shuffle, OneBatchEach()))
        return self._hand

    def take(self, batch_size: int, stop: int, waits: bool) -> Stretch | None:
        """If it `waits`, None says that all places before `stop` have counted."""
        assert self._hand and self._supply
        while (batch := self._hand.take(batch_size, stop)) is None:
            if not self._supply.restock(batch_size, stop, may_sync=True, waits=waits):
                self._hand.run_dry()
                if waits:  # what lies beyond was not cut for steps that begin at `stop`
                    self._hand.discard_training()
                return None
        self._supply.top_up(batch_size, stop)
        return batch

    def join(self, thread: ClientThread, state: OpenState, syncer: Syncer) -> None:
        self._joined = thread, state, syncer
        if self._hand:
            if state.base.version > 0:  # which has overwritten the first step
                self._hand.discard_training()
            self._supply = Supply(*self._joined, self._hand, self._reserved)

    def close(self, error: UsageError) -> None:
        self._closed = error
        self._joined = self._supply = None

    def step(self, samples: float) -> bool:
        """Returns whether this step has trained the last batch that its loader had fetched ahead."""
        if self._hand is None:
            return False
        self._stepping_thread = threading.get_ident()
        return self._hand.step(samples, self._drawing_thread == self._stepping_thread)

    def draw(self, loop: _Loop) -> Stretch | None:
        if self._closed:
            raise UsageError(*self._closed.args)
        if os.getpid() != self._process:
            raise UsageError(_FORKED)
        if batch := self.crew.together("next batch", partial(self._draw, loop)):
            self._before_batch()
        return batch

    def _draw(self, loop: _Loop) -> Stretch | None:
        if is_first := not loop.stop:
            self._begin(loop)
        elif loop is not self._loop:
            raise UsageError(_OVERTAKEN)
        self._drawing_thread = threading.get_ident()
        while (batch := loop.hand.take(loop.batch_size, loop.stop)) is None:
            if not self._restock(loop):
                loop.hand.run_dry()
                if is_first:
                    self._explain_emptiness(loop)
                self.pass_over(loop.stop)
                return None
        if self._supply:
            self._supply.top_up(loop.batch_size, loop.stop)
        return batch

    def _begin(self, loop: _Loop) -> None:
        if self._adapter.replicated:
            raise UsageError(_REPLICAS)
        size = loop.hand.shuffle.size
        loop.stop = min(END, self._reached + size) if loop.epochs == 1 else loop.epochs * size
        loop.hand.begin_loop()
        self._loop = loop

    def pass_over(self, place: int) -> None:
        """Loops of one epoch end beyond it from now on."""
        self._reached = max(self._reached, place)

    def _explain_emptiness(self, loop: _Loop) -> None:
        if not self._has_explained_an_empty_loop:
            self._has_explained_an_empty_loop = True
            text = _EXHAUSTED if loop.stop <= self._reached else _DONE_ALREADY
            log.warning(text, loop.stop // loop.hand.shuffle.size)

    def _restock(self, loop: _Loop) -> bool:
        if supply := self._supply:
            return supply.restock(loop.batch_size, loop.stop, self._drawing_thread == self._stepping_thread)
        return not self._is_alone and self._guess(loop)

    def _guess(self, loop: _Loop) -> bool:
        """A model that joins only after its first batch cannot ask for that. It takes its rank's."""
        number = rank() + self._guesses * world_size()
        start, stop = (loop.hand.shuffle.after(0, n, loop.batch_size) for n in (number, number + 1))
        if start >= loop.stop:
            return False
        self._guesses += 1
        loop.hand.add(((start, stop),))
        return True


def _whole_number(name: str, value: object, least: int, most: int, example: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise UsageError(
            f"The sampler's {name} is a whole number from {least} to {most}, such as {example}, "
            f"not {value!r:.40}."
        )
    return int(value)
