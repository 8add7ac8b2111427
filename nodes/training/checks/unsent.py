"""Whether a tensor that does not travel has changed, so that workers, and the broker, disagree about it."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from ...adapters.base import Adapter

_SAMPLED = 256


class Unsent:
    """Every eighth sync looks at one tensor, in turn. Those whose number is a power of four look at all."""

    def __init__(self, adapter: Adapter, fingerprints: Mapping[str, str | None]) -> None:
        self._adapter = adapter
        self._fingerprints = fingerprints
        tensors = adapter.tensors()
        self._known = {*tensors, *adapter.excluded}
        self._count = len(tensors)
        self._samples = {name: self._sample(tensors[name]) for name in adapter.frozen}
        self._turns = deque(self._samples)
        self._syncs = 0
        self._next_sweep = 1

    def judge(self) -> str | None:
        self._syncs += 1
        if self._syncs == self._next_sweep:
            self._next_sweep *= 4
        elif self._syncs % 8 or not self._is_suspect():
            return None
        return self._report(self._changed(self._samples))

    def judge_in_full(self) -> str | None:
        """A sample can miss a change to a few values, and the hash that `join` took cannot."""
        changed = self._changed(self._samples)
        if not changed and any(self._fingerprints.values()):
            now = self._adapter.fingerprints(check_frozen=True)
            changed = [name for name in self._samples if now.get(name) != self._fingerprints[name]]
        return self._report(changed)

    def _is_suspect(self) -> bool:
        self._turns.rotate()
        turn = [self._turns[0]] if self._turns else []
        return len(self._adapter.tensors()) != self._count or bool(self._changed(turn))

    def _sample(self, tensor: Any) -> bytes:
        return self._adapter.operations.sample(tensor, _SAMPLED).tobytes()

    def _changed(self, names: Iterable[str]) -> list[str]:
        tensors = self._adapter.tensors()
        return [
            name for name in names if name in tensors and self._sample(tensors[name]) != self._samples[name]
        ]

    def _report(self, changed: list[str]) -> str | None:
        tensors = self._adapter.tensors()
        self._count = len(tensors)
        if changed := [name for name in changed if name in tensors]:
            return (
                f"The model's {_listed(changed)} changed, but what is frozen at join() does not travel: "
                "workers will disagree about it, and a restart or an export will lose it. "
                f"{self._adapter.how_to_send(changed[0])} If it is each worker's own, name it in exclude=."
            )
        if added := [name for name in tensors if name not in self._known]:
            return (
                f"The model got {_listed(added)} after join(), so it does not travel. Create it before "
                "join(); or, if it is each worker's own, register it with persistent=False."
            )
        return None


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:4])) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
