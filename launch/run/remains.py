"""What survives of a run that has lost a store: which source each state comes from, and what that costs."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...nodes.broker.archive import Survivors
from ...nodes.copies import StateCopy, parse_copy
from ...protocol.copy_label import CopyLabel, are_kin
from ...protocol.errors import Error, UsageError
from ...runtime.options import resolve
from ..agent import messages
from ..agent.copies import FOLDER_PREFIX, find_copies
from ..hosts.hostfile import HostEntry
from .directory import Record, RunDirectory
from .visits import Visits

Say = Callable[[str], None]


class FoundCopy(NamedTuple):
    host: HostEntry | None  # None for this machine
    path: Path
    label: CopyLabel

    @property
    def machine(self) -> str:
        return self.host.name if self.host else "this machine"

    @property
    def rank(self) -> tuple[int, int, bool, str]:
        """A rebuilt state is the later history, even while its version is the lower."""
        return self.label.state, self.label.version, self.host is None, self.machine

    @property
    def model_id(self) -> str:
        """The same for kin."""
        return f"{self.label.state:016x}"[:8]

    def describe(self) -> str:
        label = self.label
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(label.written))
        return (
            f"version {label.version} ({label.weight:.12g} samples), which {label.script or 'a worker'} "
            f"left at {when} in {self.path.parent} on {self.machine}"
        )


class CopySearch:
    """The copies on some hosts. Whatever may hide a newer one is said: a silent host, or a damaged file."""

    def __init__(self, visits: Visits, say: Say) -> None:
        self.found: list[FoundCopy] = []
        self._visits = visits
        self._say = say

    def look_here(self, folders: list[Path], everywhere: bool) -> None:
        self._note(None, find_copies(folders, everywhere))

    async def look_on(self, host: HostEntry, folders: Iterable[str] = ()) -> None:
        try:
            remote = await self._visits.remote(host)
            if not remote.directory:
                with suppress(UsageError):  # its home may still list them
                    await remote.enter("", None)
            order = messages.FindCopies(list(map(os.fsencode, folders)))
            self._note(host, await remote.pipe.ask(order, messages.HostCopies))
        except Error as error:
            self._say(f"Cannot look for copies on {host.name}: {error}")

    def _note(self, host: HostEntry | None, copies: messages.HostCopies) -> None:
        self.found += [FoundCopy(host, Path(os.fsdecode(path)), label) for path, label in copies.labels]
        for _, why in copies.unreadable:
            self._say(f"Skipping a copy on {host.name if host else 'this machine'}: {why}")

    async def newest(self, copies: Iterable[FoundCopy]) -> tuple[FoundCopy, StateCopy] | None:
        """The best of these that proves to be whole. It goes to memory, so no half of one is left behind."""
        left = list(copies)
        while left:
            left.remove(found := max(left, key=lambda found: found.rank))
            try:
                return found, parse_copy(await self._read(found), found.path)
            except (Error, OSError) as error:
                if successor := await self._successor(found):
                    left.append(successor)
                else:
                    self._say(f"Skipping a copy on {found.machine}: {error}")
        return None

    async def _read(self, found: FoundCopy) -> bytes | bytearray:
        if found.host is None:
            return found.path.read_bytes()
        data = bytearray()
        async for pieces in self._visits.download(found.host, found.path):
            for piece in pieces:
                data += piece.data
        return data

    async def _successor(self, gone: FoundCopy) -> FoundCopy | None:
        """A worker that still runs may have replaced it."""
        again = CopySearch(self._visits, lambda _: None)
        if gone.host:
            await again.look_on(gone.host, [str(gone.path.parent)])
        else:
            again.look_here([gone.path.parent], everywhere=False)
        same = (each for each in again.found if each.label.state == gone.label.state)
        return next(
            (each for each in same if each.path.parent == gone.path.parent and each.rank > gone.rank), None
        )


def one_model(copies: list[FoundCopy], model_id: str | None, remedy: str) -> list[FoundCopy]:
    """Those of the model that was asked for, or of the only one. Their states have one name."""
    models: list[list[FoundCopy]] = []
    for found in sorted(copies, key=lambda found: found.rank, reverse=True):
        if not models or not are_kin(models[-1][0].label.state, found.label.state):
            models.append([])
        models[-1].append(found)
    chosen = [model for model in models if model_id in (None, model[0].model_id)]
    if len(chosen) == 1 or not models:
        return chosen[0] if chosen else []
    name = copies[0].label.name
    problem = f"{len(models)} models are called {name!r}" if chosen else f"No {name!r} has the id {model_id}"
    newest = sorted((model[0] for model in models), key=lambda found: -found.label.written)
    raise UsageError(f"{problem}. {remedy}", *(f"{found.model_id}: {found.describe()}" for found in newest))


def cost_of(copy: StateCopy, reached: int | None) -> str:
    """What a run that goes on from a copy lacks. `reached` is the version that a store knows of."""
    settings = resolve(copy.definition.options)
    later = "any later version" if reached is None else f"the versions up to {reached}"
    lost = [later] if reached is None or reached > copy.label.version else []
    lost += ["the rule's momentum"] if settings.rule.slots else []
    lost += [] if settings.codec.lossless else ["what the codec held back"]
    return f"A copy lacks {' and '.join(lost)}." if lost else "No store knows of a later version."


class RunRemains:
    """The stores that are left of one run, and its copies. It changes nothing."""

    def __init__(self, record: Record, stores: list[Path], visits: Visits, say: Say) -> None:
        self.survivors = Survivors(stores)
        self._record = record
        self._search = CopySearch(visits, say)
        self._say = say

    async def look(self, run: RunDirectory, more_hosts: Iterable[HostEntry]) -> None:
        places = self._record.copies
        self._search.look_here([run.path_of(place) for place in places if not place.host], everywhere=False)
        known = (place.host for place in places if place.host)
        hosts = {host.name: host for host in (*known, *more_hosts)}
        await asyncio.gather(
            *(
                self._search.look_on(host, [place.path for place in places if place.disk == name])
                for name, host in hosts.items()
            )
        )

    def _own_copies(self) -> list[FoundCopy]:
        """Workers that joined through another launcher have another folder, but the state's id."""
        folder = FOLDER_PREFIX + self._record.id
        found = self._search.found
        ids = {each.label.state for each in found if each.path.parent.name == folder}
        ids |= {key for key, _ in self.survivors.reached.values()} | set(self._record.rebuilt.values())
        return [each for each in found if each.label.state in ids]

    @property
    def names(self) -> list[str]:
        """Of every state that there is a trace of."""
        copied = (found.label.name for found in self._own_copies())
        return sorted({*self.survivors.reached, *self._record.rebuilt, *copied})

    async def copy_of(self, name: str, model_id: str | None, remedy: str) -> StateCopy | None:
        """None if no copy is better than what the survivors hold, which may be nothing. Says which."""
        copies = [found for found in self._own_copies() if found.label.name == name]
        key, reached = self.survivors.reached.get(name, (None, None))
        if key is None:
            copies = one_model(copies, model_id, remedy)
        else:
            copies = [found for found in copies if are_kin(found.label.state, key)]
        if is_held := self.survivors.hold(name):
            copies = [found for found in copies if found.rank[:2] > self.survivors.reached[name]]
        if best := await self._search.newest(copies):
            found, copy = best
            is_known = key == copy.label.state
            cost = cost_of(copy, reached if is_known else None)
            self._say(f"Found {name!r} in a copy of {found.describe()}. {cost}")
            return copy
        if is_held:
            self._say(f"Found {name!r} whole in the stores that are left, at version {reached}.")
        return None

    def loss_of(self, name: str) -> str:
        reached = self.survivors.reached.get(name)
        at = f", at version {reached[1]}," if reached else ""
        return f"State {name!r}{at} needs a store that cannot be used, and no copy of it was found."
