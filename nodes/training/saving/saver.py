"""Saves a worker's optimizers and `keep=` now and then, on a thread, and brings them back at `join`."""

import logging
import os
import threading
import time
from typing import Any, NamedTuple

import msgspec

from ....protocol.errors import StorageError
from ....runtime.events import COPIES_VARIABLE
from ....runtime.ranks import rank
from ...adapters.base import Adapter
from ...adapters.optimizers import Copies
from ...worker.copier import copies_folder
from ..cadence import Cadence
from ..tally import Tally
from .budget import SavingBudget
from .file import Packed, RankFolder
from .generators import branch_generators, generator_states, set_generators
from .kept import KeptObject, KeptOptimizer, savable_optimizers
from .restoring import Saved, find_saved, load_objects, script_has_loaded_its_own
from .trees import Blob, Packer, UnsavableError

log = logging.getLogger("syncline")

_NO_PLACE = (
    "The optimizer and keep= have no place to be saved, so they start afresh after a restart. "
    f"Set {COPIES_VARIABLE} to a folder on this host, as a durable `syncline run` does."
)


class Footing(NamedTuple):
    """The state, as a worker finds it at `join`."""

    state: int
    nbytes: int
    samples: float
    rollback: int  # the version that the last one made, or 0
    is_lone: bool


class Saver:
    """The state is read on the script's thread, between two steps. One write runs at a time.

    A save that fails is a warning, and leaves the last one as it is.
    """

    def __init__(
        self,
        optimizers: list[object],
        kept: list[KeptObject],
        adapter: Adapter,
        tally: Tally,
        cadence: Cadence,
    ) -> None:
        self._optimizers = optimizers
        self._objects = kept
        self._adapter = adapter
        self._tally = tally
        self._cadence = cadence
        self._process = os.getpid()
        self._writer: threading.Thread | None = None
        self._complaint = ""
        self._drops = 0  # the tally's, at the last save
        self._generators: dict[str, Any] | None = None  # as restored, until the first batch
        self.is_on = False  # from `restore`, if there is something to save and a place, until the last save
        self.saves = 0
        self.phase = 0  # of the interval, if a lone worker goes on from just where it was saved
        self._folder: RankFolder  # while it is on
        self._copies: Copies  # while it is on
        self._budget: SavingBudget  # while it is on

    # Restoring

    def restore(self, start: Footing, copies: Copies, suffix: str = "") -> None:
        """Between the optimizers' `hold` and the load of the newest version."""
        if not (self._optimizers or self._objects):
            return
        if not (folder := copies_folder()):
            log.log(logging.WARNING if self._objects else logging.INFO, _NO_PLACE)
            return
        objects = self._objects = [*savable_optimizers(self._optimizers, self._adapter), *self._objects]
        kinds = [
            (each.name, each.kind, isinstance(each, KeptOptimizer) and each.groups()) for each in objects
        ]
        self._folder = RankFolder(folder / f"rank-{rank()}{suffix}", start.state, ascii(kinds))
        self._folder.clear_leftovers()
        self._copies = copies
        self._budget = SavingBudget(start.nbytes, time.monotonic())
        new = [kept for kept in objects if not kept.note_joining()]
        if new and start.samples:
            self._restore(new, start.samples, start.rollback)
        if not start.is_lone:
            self.phase = 0
            self._generators = None
        for kept in objects:
            kept.note_restored()
        self.is_on = bool(objects)

    def _restore(self, objects: list[KeptObject], samples: float, rollback: int) -> None:
        device = getattr(next(iter(self._adapter.tensors().values())), "device", "cpu")
        if not (found := find_saved(self._folder, objects, device, lambda version: version < rollback)):
            return
        if script_has_loaded_its_own(objects, found):
            log.info("the script has loaded an optimizer's state itself, so the saved state is not used")
            return
        saved = found.saved
        # A copy means something only beside the weights that it was saved with. The load then moves both.
        self._copies.put_back(saved.weights)
        restored = load_objects(objects, found)
        if all(kept in restored for kept in objects if isinstance(kept, KeptOptimizer)):
            self._copies.recall(saved.copies)
        self._copies.hold(self._adapter.weights)
        set_generators(saved.generators)
        if abs(saved.samples - samples) <= 1e-12 * samples:
            self.phase = saved.phase
            self._generators = saved.generators
        else:  # what they would give next may have been trained on already
            branch_generators(samples)

    def before_batch(self) -> None:
        """A `DataLoader` draws a seed when its loop begins, which an undisturbed run does not do again."""
        if generators := self._generators:
            self._generators = None
            if not self._tally.all_steps:
                set_generators(generators)

    # Saving

    def after_sync(self) -> None:
        if not self.is_on or (self._writer and self._writer.is_alive()):
            return
        # After a drop, the file may hold the moments of the gradients that exploded.
        if self._tally.drops != self._drops or self._budget.allows(time.monotonic()):
            self._drops = self._tally.drops
            self._save(steps_follow=True)

    def save_now(self) -> None:
        if self.is_on:
            self._wait()
            self._save(steps_follow=True)

    def begin_last(self) -> None:
        """No step may follow before `close` has returned."""
        is_own = os.getpid() == self._process
        if self.is_on and is_own and self._tally.all_steps and not self._copies.are_moving:
            self._wait()
            self._save(steps_follow=False)
            self.is_on = False

    def save_last(self) -> None:
        self.begin_last()
        self._wait()

    def close(self) -> None:
        self.is_on = False
        self._wait()

    def _wait(self) -> None:
        if self._writer and self._writer.is_alive():
            self._writer.join()

    def _save(self, steps_follow: bool) -> None:
        self.saves += 1
        began = time.monotonic()
        try:
            packed = self._pack(steps_follow)
        except Exception as error:  # state_dict() is the script's own code
            cause = f"its state now holds {error}" if isinstance(error, UnsavableError) else repr(error)
            self._budget.spend(time.monotonic() - began, began)
            return self._complain(f"{cause}. Training goes on.")
        seconds = time.monotonic() - began
        self._writer = threading.Thread(target=self._write, args=[packed, seconds], name="syncline-saver")
        try:
            self._writer.start()
        except RuntimeError:  # a script that is exiting can start no thread
            self._writer.run()

    def _pack(self, steps_follow: bool) -> Packed:
        tally = self._tally
        weights = {name: weight for _, name, weight in self._copies.look()}
        saved = Saved(
            tally.version,
            tally.merged + tally.progress.own,
            self._cadence.phase,
            {kept.name: kept.entry(tally.all_steps) for kept in self._objects},
            generator_states(),
            weights,
            self._copies.places(),
        )
        blobs: list[Blob] = []
        # Closing moves the weights and their copies, but nothing else.
        packer = Packer(blobs, copies=steps_follow or bool(weights))
        return Packed(packer.pack(msgspec.structs.asdict(saved)), blobs)

    def _write(self, packed: Packed, seconds_to_pack: float) -> None:
        began = time.thread_time()
        try:
            self._folder.write(packed)
            self._complaint = ""
        except (OSError, StorageError) as error:
            self._complain(
                f"{getattr(error, 'strerror', None) or error}. Training goes on, and an earlier save stays. "
                f"Make room there, or choose another place with {COPIES_VARIABLE}."
            )
        finally:
            packed.blobs.clear()
            self._budget.spend(seconds_to_pack + time.thread_time() - began, time.monotonic())

    def _complain(self, text: str) -> None:
        if text != self._complaint:
            log.warning("Cannot save this worker's state in %s: %s", self._folder.path, text)
        self._complaint = text
