"""The memory and disk that a run's states need on each host, against what it has. See docs/memory.md."""

import math
import os
import re
from collections.abc import Hashable
from dataclasses import dataclass, field

from ...nodes.broker import footprint as shard_footprint
from ...nodes.broker.checkpointer import JOURNAL_BYTES, JOURNAL_BYTES_OF_EACH, SPREAD
from ...nodes.worker import footprint as worker_footprint
from ...protocol.codecs import CODECS, Q8
from ...protocol.errors import LimitError, UsageError
from ...runtime.limits import Limits
from ..agent.messages import DiskRoom, HostRoom, StateSize
from ..terminal import show_bytes

PROCESS_BYTES = 200_000_000  # Python, numba and buffers, in a shard or beside a worker's framework
_RESERVE_BYTES = 2 << 30  # below this, nothing is written that a run can do without
_FACTORS = {"": 1.0, "K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9}


def size_of_parameters(text: str) -> StateSize:
    """Under `auto`, which gives a shard three arrays and a kept version two."""
    match = re.fullmatch(r"(\d[\d_]*\.?\d*(?:E\d{1,2})?) ?([KMBG]?)", text.strip().upper(), re.ASCII)
    count = float(match[1].replace("_", "")) * _FACTORS[match[2]] if match else 0
    if not 1 <= count <= 1e15:
        raise UsageError(f"--parameters is a count such as 124M or 1.5B, not {text!r:.40}.")
    values = 4 * math.ceil(count)
    return StateSize(values, 3 * values, 2 * values, "q4")


@dataclass
class Needs:
    """In bytes."""

    memory: int = 0
    disk: int = 0
    kept: int = 0  # more disk, without which a run goes on
    temporary: int = 0  # likewise, but it then takes memory

    def add(self, other: "Needs", times: int = 1) -> None:
        self.memory += times * other.memory
        self.disk += times * other.disk
        self.kept += times * other.kept
        self.temporary += times * other.temporary


def shard_needs(states: list[StateSize], shards: int, workers: int, keep: int, durable: bool) -> Needs:
    spans = [
        # An unknown codec is the user's own.
        shard_footprint.Footprint.of_sizes(
            state.values // shards, state.arrays // shards, 0, CODECS.get(state.codec, Q8)()
        )
        for state in states
    ]
    memory = PROCESS_BYTES + shard_footprint.peak_bytes(spans, Limits(), durable)
    values = sum(span.span_bytes for span in spans)
    uploads = workers * values  # the workers' remainders at the end, or a round of raw deltas
    if not durable:
        return Needs(memory, temporary=uploads)
    arrays = sum(span.array_bytes for span in spans)
    checkpoints = arrays + min(arrays, shard_footprint.COPIED_BYTES)
    journal = int((1 + SPREAD) * max(JOURNAL_BYTES, JOURNAL_BYTES_OF_EACH * values // 4)) + uploads
    kept = (keep + 1) * sum(state.kept for state in states) // shards if keep else 0
    return Needs(memory, checkpoints + journal, kept)


def worker_needs(states: list[StateSize]) -> Needs:
    """With its model in float32, but without gradients, the optimizer's state or activations."""
    memory = sum(state.values + worker_footprint.peak_bytes(state.values) for state in states)
    temporary = sum(worker_footprint.temporary_bytes(state.values) for state in states)
    return Needs(PROCESS_BYTES + memory, temporary=temporary)


def copies_needs(states: list[StateSize]) -> Needs:
    """Of all the workers on one host."""
    return Needs(disk=2 * sum(state.values for state in states))


@dataclass
class HostLoad:
    """One host's part of a run."""

    name: str
    machine: str  # hosts of one machine share its memory and its disks
    room: HostRoom
    has_run_directory: bool  # which Slurm's nodes share
    needs: Needs = field(default_factory=Needs)

    def disk_key(self, disk: DiskRoom) -> Hashable:
        is_shared = self.has_run_directory and disk.device == self.room.disk.device
        return None if is_shared else (self.machine, disk.device)


@dataclass
class RoomVerdict:
    summary: str
    problems: list[LimitError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def judge(host: HostLoad, everyone: list[HostLoad]) -> RoomVerdict:
    room = host.room
    memory = sum(each.needs.memory for each in everyone if each.machine == host.machine)
    disk, wanted_disk = _on_disk(host.disk_key(room.disk), everyone)
    has = f" of {show_bytes(room.memory.bytes)}" if room.memory else ""
    verdict = RoomVerdict(
        f"needs {show_bytes(memory)}{has} of memory, "
        f"and {show_bytes(wanted_disk)} of {show_bytes(room.disk.free)} of disk"
    )
    if room.memory and memory > room.memory.bytes:
        text = (
            f"its workers and shards need {show_bytes(memory)} of memory, but {room.memory.limit} leaves "
            f"{show_bytes(room.memory.bytes)}. Give it fewer workers, move its shard with --no-shard, "
            "or add hosts for more shards."
        )
        verdict.problems.append(LimitError(text))
    place = f"the disk of {os.fsdecode(room.disk.folder)} has {show_bytes(room.disk.free)} free"
    if host.needs.disk and disk > room.disk.free:
        text = (
            f"checkpoints, journals and copies need {show_bytes(disk)}, but {place}. Free some space, "
            "choose another disk with --dir or the hostfile's directory, or add hosts for more shards."
        )
        verdict.problems.append(LimitError(text))
    elif host.needs.kept and wanted_disk + _RESERVE_BYTES > room.disk.free:
        verdict.notes.append(
            f"{host.name}: with its kept versions the run needs {show_bytes(wanted_disk + _RESERVE_BYTES)}, "
            f"but {place}, so some may not be kept. Free some space, or lower --keep."
        )
    if host.needs.temporary and host.needs.temporary + _RESERVE_BYTES > room.temporary.free:
        verdict.notes.append(
            f"{host.name}: temporary files need {show_bytes(host.needs.temporary + _RESERVE_BYTES)}, but "
            f"{os.fsdecode(room.temporary.folder)} has {show_bytes(room.temporary.free)} free. "
            "Point TMPDIR at a larger disk."
        )
    return verdict


def _on_disk(key: Hashable, everyone: list[HostLoad]) -> tuple[int, int]:
    """What the run must have there, and what it would use."""
    owners = [each.needs for each in everyone if each.disk_key(each.room.disk) == key]
    temporary = sum(each.needs.temporary for each in everyone if each.disk_key(each.room.temporary) == key)
    needed = sum(needs.disk for needs in owners)
    return needed, needed + temporary + sum(needs.kept for needs in owners)
