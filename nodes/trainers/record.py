"""What attached workers keep in their state's minutes, so that all decide alike, also after a restart."""

import logging
import time
from typing import Any, NamedTuple

import msgspec

from ...protocol.minutes import MOST_MINUTES_BYTES, OPENING, Agendum, Minutes
from ...runtime.ranks import rank
from ..training.backstage import Backstage

log = logging.getLogger("syncline")

# The items of a place, in their order:
_DECIDED = 2
_BEST_CHOSEN = 3
_BEST_PUBLISHED = 4

_GIVING_WAY_SECONDS = 5.0
_OFFER_SECONDS = 60.0  # for a worker that has the best weights to say so
_UPLOAD_SECONDS = 3600.0
_NO_BEST = (
    "This worker lacks the best weights, and no other has offered them, so it has the last ones. They were "
    "on a host that has left, or in the memory of a worker that was restarted."
)


class BestWeights(NamedTuple):
    digest: int
    holder: int  # a rank
    is_earlier: bool  # than the state's last


class Terms(msgspec.Struct):
    """The first worker's hold for all. They are stored: add fields only with a default."""

    step_size: int
    pass_size: int | None
    seed: int
    start: int  # the place at which this state took over from a checkpoint
    origin: float  # its samples then
    sample: int  # a digest of the first items of its data
    decisions: dict[str, Any] = {}  # the state of early stopping and the like, by the last meeting's first
    stopped: bool = False  # at that meeting
    best: BestWeights | None = None  # that all end with


class Clerk:
    """`terms` and `turn` are those of the newest minutes that this worker has seen."""

    def __init__(self, backstage: Backstage, wanted: Terms) -> None:
        self._backstage = backstage
        self._obeyed_beyond = OPENING.place  # to which a rollback sets the minutes back
        self._propose(OPENING, wanted)

    def _propose(self, turn: Agendum, terms: Terms) -> None:
        data = msgspec.msgpack.encode(terms, enc_hook=lambda number: number.item())
        if len(data) > MOST_MINUTES_BYTES:
            log.warning(
                "The callbacks' state takes %d bytes, too many to share. Keep fewer checkpoints.", len(data)
            )
            return self._propose(turn, msgspec.structs.replace(terms, decisions={}))
        self._follow(self._backstage.propose(Minutes(turn, data)))

    def refresh(self) -> None:
        self._follow(self._backstage.propose(Minutes()))

    def _follow(self, minutes: Minutes) -> None:
        self.turn = minutes.turn
        self.terms = msgspec.msgpack.decode(minutes.data, type=Terms)

    def disregard_stop(self) -> None:
        """One that was decided before this worker came. Only later ones hold for it."""
        self._obeyed_beyond = self.turn.place

    @property
    def has_stopped(self) -> bool:
        return self.terms.stopped and self.turn.place > self._obeyed_beyond

    @property
    def has_published(self) -> bool:
        return (
            self.turn.item == _BEST_PUBLISHED and self.terms.best is not None and self.terms.best.is_earlier
        )

    def give_way(self, place: int) -> None:
        """Let another worker decide there first, if one comes soon."""
        self._wait_for(Agendum(place, _DECIDED), _GIVING_WAY_SECONDS)

    def decide(self, place: int, **outcome: Any) -> None:
        self._propose(Agendum(place, _DECIDED), msgspec.structs.replace(self.terms, best=None, **outcome))

    def settle(self, has_best: bool, last: int) -> None:
        """After closing: all workers, and the state, take the weights of the first that has the best ones.

        `last` is the digest of the state's.
        """
        backstage = self._backstage
        own = backstage.digest()
        me = backstage.crew.together("rank", rank)
        place = self.turn.place
        if has_best:
            offer = BestWeights(own, me, own != last)
            self._propose(Agendum(place, _BEST_CHOSEN), msgspec.structs.replace(self.terms, best=offer))
        if not self._wait_for(Agendum(place, _BEST_CHOSEN), _OFFER_SECONDS) or not self.terms.best:
            return log.warning(_NO_BEST)
        digest, holder, _ = self.terms.best
        if digest == own and (holder == me or digest == last) and self.turn.item == _BEST_CHOSEN:
            if digest != last:
                backstage.publish()
            self._propose(Agendum(place, _BEST_PUBLISHED), self.terms)
        elif digest != own:
            log.info("waiting for the best weights, from rank %d", holder)
            if self._wait_for(Agendum(place, _BEST_PUBLISHED), _UPLOAD_SECONDS):
                backstage.load_newest()
            else:
                log.warning(_NO_BEST)

    def _wait_for(self, turn: Agendum, seconds: float) -> bool:
        """It counts its pauses and reads no clock, so a group's processes all ask equally often."""
        pause = 0.05
        while self.turn < turn and seconds > 0:
            time.sleep(pause)
            seconds -= pause
            pause = min(2 * pause, 5.0)
            self.refresh()
        return self.turn >= turn
