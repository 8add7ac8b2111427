"""The run of a group's other processes. It has no connection: each call waits for the head's."""

from collections.abc import Callable
from typing import Any, TypeVar

from ....protocol.errors import error_named
from ....runtime.ranks import rank
from ...adapters.moments import Moments
from ...adapters.optimizers import Copies
from ...adapters.pytorch import TorchAdapter
from ...adapters.torch_groups import Group, reshard
from ...adapters.torch_head import ClearMoments, SendParts, TakeParts, TellBoxes, boxes_of
from ...adapters.torch_shards import local_part
from ..crew import Crew
from ..run import Run, RunSettings
from .talk import Arrival, LeaveRun, Outcome, Restore, broken_error

T = TypeVar("T")

_FromHead = TellBoxes | SendParts | TakeParts | ClearMoments | Restore | LeaveRun | Outcome


class ReplicaRun(Run):
    """It is never JOINED. Its optimizer is its own to save, at the steps at which the head saves."""

    def __init__(self, adapter: TorchAdapter, settings: RunSettings, group: Group) -> None:
        self._group = group
        self._crew = Crew(group.number, group.size, self._together)
        self._is_in_step = True
        self._saves = 0  # the head's
        self._prepare(adapter, settings)
        self._copies = Copies(settings.optimizers, adapter)
        self._moments = Moments(settings.optimizers, adapter)
        self._call("join")
        if self._saver.is_on or not settings.exit_on_stop:
            self._sigterm.listen()

    @property
    def stopping(self) -> bool:
        return self._was_stopped

    def step(self, samples: float = 1, loss: Any = None) -> bool:
        self._require_open()
        counted = self._tally.count(samples, None)
        if self._tally.all_steps <= Copies.FIRST_STEPS:
            self._copies.note_step()
        return bool(self._call("step", counted))

    def sync(self) -> int:
        self._require_open()
        return int(self._call("sync"))

    def log(self, /, **values: Any) -> None:
        """The head's values stand for the group."""

    def close(self, wait: bool | None = None) -> None:
        if self._is_open:
            self._call("close")

    def _together(self, call: str, work: Callable[[], T]) -> T:
        result: T = self._call(call)
        return result

    def _call(self, call: str, samples: float = 0.0) -> Any:
        self._refuse_forked_child()
        if not self._is_in_step:
            raise broken_error()
        self._is_in_step = False
        self._group.tell(Arrival(call, rank(), samples, self._sigterm.heard), 0)
        while not isinstance(message := self._group.hear(_FromHead, 0), Outcome):
            self._serve(message)
        self._is_in_step = True
        self._note(message)
        if message.error:
            raise SystemExit(0) if message.error == "SystemExit" else error_named(message.error, message.text)
        return message.result

    def _note(self, outcome: Outcome) -> None:
        tally = self._tally
        tally.version = outcome.version
        tally.merged = outcome.merged
        tally.progress.value = outcome.progress
        tally.progress.own = outcome.own
        self._was_stopped = outcome.stopping
        if outcome.saves != self._saves:
            self._saves = outcome.saves
            self._saver.save_now()

    def _serve(self, errand: _FromHead) -> None:
        if self._group.is_sharded:
            reshard(self._adapter.model)
        tensors = self._adapter.tensors()
        match errand:
            case TellBoxes():
                self._group.tell(boxes_of(tensors), 0)
            case SendParts(names):
                for name in names:
                    self._group.send(local_part(tensors[name]), 0)
            case TakeParts(names, afresh):
                self._copies.hold(set(names))
                for name in names:
                    self._group.receive(local_part(tensors[name]), 0)
                self._copies.follow(afresh)
                if not self._tally.all_steps:
                    self._copies.note_joined()
            case ClearMoments():
                self._moments.clear(self._copies)
            case Restore(start, is_namesake):
                if not self._group.is_sharded:
                    self._adapter.check()
                self._copies.hold(self._adapter.weights)
                self._saver.restore(start, self._copies, f".{self._group.number}" if is_namesake else "")
            case LeaveRun(heard_sigterm):
                self._sigterm.heard |= heard_sigterm
                self._saver.begin_last()
                self._leave()
