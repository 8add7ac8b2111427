"""What `attach` needs of a run beyond its public calls. In a group, every process makes each of these."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec
import numpy as np
import xxhash

from ...protocol.batches import END, Shuffle, Stretch
from ...protocol.errors import UsageError
from ...protocol.minutes import Minutes
from ..adapters.base import Arrays
from ..adapters.operations import as_pairs
from ..snapshot import Snapshot
from ..worker.calls import Steps
from ..worker.core import WorkerCore
from ..worker.thread import ClientThread
from .run import Run, RunPhase

T = TypeVar("T")


class Backstage:
    """The run has joined a broker. Those calls that concern the state as a whole outlast its closing."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.crew = run._crew
        self._together = self.crew.together
        self.state: int = self._together("attach", lambda: run._state.inflight.state)
        self._is_aside = False

    @property
    def is_open(self) -> bool:
        return self._run._is_open

    @property
    def waits_for_the_others(self) -> bool:
        return self._run._settings.wait

    def heed_stop(self) -> None:
        """As a step does: unless `exit_on_stop` is off, it closes the run and raises SystemExit."""
        self._together("stop", self._run._stop)

    # Batches

    def deal(self, order: int) -> None:
        """Places count on through all epochs. `order` is a digest of what they stand for."""
        self._hand = self._run._feed.deal_steps(Shuffle(END, order % 2**63))

    def take(self, count: int, stop: int, waits: bool) -> Stretch | None:
        """Only for the head, inside `crew.together`. So is `shorten`."""
        return self._run._feed.take(count, stop, waits)

    def shorten(self, stop: int) -> None:
        self._hand.shorten(stop)

    def before_batch(self) -> None:
        self._run._saver.before_batch()

    # The model

    def show_merged(self) -> None:
        """Push this worker's steps, and make the model the newest version, bit for bit."""
        if self.is_open and not self._is_aside:
            self._together("meeting", lambda: self._run._syncer.set_aside())
            self._is_aside = True

    def train_on(self) -> None:
        if self.is_open and self._is_aside:
            self._is_aside = False
            self._together("training", lambda: self._run._syncer.put_back())

    def digest(self) -> int:
        def of(arrays: Arrays) -> int:
            digest = xxhash.xxh3_64()
            for name in sorted(arrays):
                digest.update(np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data)
            return digest.intdigest()

        return self._with_arrays("digest", of)

    def publish(self) -> None:
        """After closing: make the model the state's next version."""
        name = self._run._settings.name
        self._with_arrays("publish", lambda arrays: self._ask(lambda core: core.overwrite(name, arrays)))

    def load_newest(self) -> None:
        """After closing."""
        adapter = self._run._adapter

        def pull(core: WorkerCore) -> Steps[Snapshot]:
            return (yield from (yield from core.observe(self._run._settings.name)).pull())

        def load(arrays: Arrays) -> None:
            newest = self._ask(pull)
            for name, array in arrays.items():
                np.copyto(array, as_pairs(newest[name]), casting="unsafe")
            adapter.write()
            adapter.note_moved(afresh=True)

        self._with_arrays("load", load)

    def _with_arrays(self, call: str, use: Callable[[Arrays], T]) -> T:
        def work() -> T:
            try:
                return use(self._run._adapter.read())
            finally:
                self._run._adapter.release()

        return self._together(call, work)

    # The other workers

    def propose(self, minutes: Minutes) -> Minutes:
        """Returns those that hold. Empty ones only ask."""
        agreed = self._together("minutes", lambda: self._ask(lambda core: core.propose(self.state, minutes)))
        return agreed if isinstance(agreed, Minutes) else msgspec.convert(agreed, Minutes)

    def _ask(self, question: Callable[[WorkerCore], Steps[T]]) -> T:
        if self._run._phase is RunPhase.JOINED:
            return self._run._thread.block(question(self._run._thread.core))
        return _ask_once(self._run._settings.address, question)


def has_trained(address: str, name: str) -> bool:
    """Whether there is such a state, with more than its first values."""
    with suppress(UsageError):
        return _ask_once(address, lambda core: core.observe(name, wait=False)).base.version > 0
    return False


def _ask_once(address: str | None, question: Callable[[WorkerCore], Steps[T]]) -> T:
    thread = ClientThread(address, None, None)
    try:
        thread.start().result()
        return thread.block(question(thread.core))
    finally:
        thread.close().result()
