"""The memory and disk that this host has for a run, and the size of the states in a stopped store."""

import os
import shutil
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from ...nodes.broker.footprint import Footprint, kept_bytes
from ...nodes.broker.recovery import read_ledger
from ...runtime.memory import room_for_states
from ...runtime.options import resolve
from ...runtime.storage.store import Store
from .messages import DiskRoom, HostRoom, StateSize


def measure_room(folder: Path, own: list[Path]) -> HostRoom:
    """What the run's `own` folders hold already is room too."""
    disk = _disk_room(folder)
    for path in own:
        with suppress(OSError):
            if path.stat().st_dev == disk.device:
                disk.free += sum(512 * file.stat().st_blocks for file in path.iterdir())
    return HostRoom(room_for_states(held=0), disk, _disk_room(Path(tempfile.gettempdir())))


def _disk_room(folder: Path) -> DiskRoom:
    """It may be yet to be made."""
    there = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    return DiskRoom(os.fsencode(folder), there.stat().st_dev, shutil.disk_usage(there).free)


def state_sizes(directory: Path) -> list[StateSize]:
    with closing(Store(directory, read_only=True)) as store:
        records = read_ledger(store).states.values()
    sizes = []
    for record in records:
        layout = record.definition.layout(1)
        settings = resolve(record.definition.options)
        arrays = Footprint.of(layout, 0, settings).array_bytes
        kept = kept_bytes(layout, settings.rule.name)
        sizes.append(StateSize(layout.nbytes, arrays, kept, settings.codec.name))
    return sizes
