"""A worker's `init`, for the shards that collect a large state's first values; and what it lacks of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import xxhash

from ...protocol import messages as m
from ...protocol import ranges
from ...protocol.frames import NO_DATA, Allocate, Frame, elements_in, reserve, split
from ...protocol.layout import Array, Layout, TensorSpec
from ...protocol.parts import bytes_in, digest_at, parts_of
from ...runtime.lane import Lane
from ...runtime.net.addresses import has_name, is_local
from ...runtime.net.link import Link
from .calls import Steps
from .delta import Delta
from .links import Links
from .progress import Headway

_MOST_LACKING = 0.75  # of the state. Beyond that the whole is better, since a shard encodes it once for all


class Stock:
    """The caller's arrays, cut into each shard's parts. Its methods read them, so they belong in a lane."""

    def __init__(self, layout: Layout, arrays: Mapping[str, Array]) -> None:
        self.layout = layout
        self.parts = {shard: parts_of(layout.tensors, spans) for shard, spans in layout.spans.items()}
        self._arrays = arrays
        self._digests: dict[int, bytes] = {}

    def digests(self, shard: int) -> bytes:
        if shard not in self._digests:
            self._digests[shard] = b"".join(map(self._digest, self.parts[shard]))
        return self._digests[shard]

    def all_digests(self) -> dict[int, bytes]:
        return {shard: self.digests(shard) for shard in self.parts}

    def lacks(self, right: Mapping[int, bytes]) -> dict[int, list[int]] | None:
        """By shard, the parts that have other digests. None if that is most of the state."""
        lacks = {
            shard: [
                part
                for part in range(len(self.parts[shard]))
                if digest_at(own, part) != digest_at(right.get(shard, b""), part)
            ]
            for shard, own in self.all_digests().items()
        }
        size = sum(bytes_in(self.parts[shard][part]) for shard in lacks for part in lacks[shard])
        return lacks if size <= _MOST_LACKING * self.layout.nbytes else None

    def frame(self, upload: m.Upload, allocate: Allocate) -> Frame:
        frame, data = reserve(upload, allocate)
        for piece, own in split(upload.pieces, data):
            own[:] = self._read(piece)
        return frame

    def _digest(self, part: list[m.Piece]) -> bytes:
        digest = xxhash.xxh3_64()
        for piece in part:
            digest.update(self._read(piece).data)
        return digest.digest()

    def _read(self, piece: m.Piece) -> Array:
        tensor = self.layout.tensors[piece.tensor]
        return ranges.read(self._arrays[tensor.name], piece.start, piece.stop, tensor.master).view(np.uint8)


@dataclass(eq=False)
class _Outlet:
    """What has been said to one shard on one connection."""

    link: Link
    welcome: m.Welcome | None  # each connection of a link has its own
    stocked: m.Stocked
    awaits_answer: bool = False
    held_bytes: int = 0

    @property
    def is_open(self) -> bool:
        return self.link.up and self.link.welcome is self.welcome


@dataclass(eq=False)
class _Task:
    """One state that is supplied: as its creator, which has a `delta`, or as a shard's neighbour."""

    state: int
    stock: Stock
    delta: Delta | None = None
    for_leader: m.PartDigests | None = None
    told: m.Welcome | None = None  # of the connection on which the leader got that
    outlets: dict[int, _Outlet] = field(default_factory=dict)


class Supplier:
    """Tells shards what one `Open` can give them, and sends the parts that they then ask for.

    Frames are made on request, so none is kept. The caller's arrays are in use until `stop` has returned.
    """

    def __init__(self, links: Links, name: str, arrays: Mapping[str, Array]) -> None:
        self._links = links
        self._lane = Lane(links.host)
        self._name = name
        self._arrays = arrays
        self._request = 0
        self._specs: list[TensorSpec] = []
        self._task: _Task | None = None

    def begin(self, request: m.Open) -> None:
        if request.definition:
            self._request = request.request
            self._specs = request.definition.tensors
            self._links.suppliers[request.request] = self

    def help(self, unborn: m.Unborn) -> None:
        """While the `Open` waits for another worker's first values."""
        assert self._links.welcome
        if self._task is None or (self._task.state != unborn.state and not self._task.delta):
            layout = Layout(self._specs, len(self._links.welcome.shards), unborn.tiled)
            self._task = _Task(unborn.state, Stock(layout, self._arrays))
            self.flush()

    def create(self, state: int, layout: Layout, delta: Delta) -> Steps[None]:
        """Supply all parts of a delta that has no frames of its own."""
        self._task = None
        stock = Stock(layout, self._arrays)
        digests = yield from self._links.calls.compute(self._lane, stock.all_digests, layout.elements)
        for_leader = m.PartDigests(delta.push.sender, digests)
        self._links.framed(for_leader)
        self._task = _Task(state, stock, delta, for_leader)
        self.flush()

    def stop(self) -> Steps[None]:
        self._links.suppliers.pop(self._request, None)
        self._task = None
        yield from self._links.calls.drain(self._lane)

    def flush(self) -> None:
        links = self._links
        if (task := self._task) is None or not links.control.up:
            return
        if task.for_leader and task.told is not links.control.welcome:
            task.told = links.control.welcome
            links.control.send(task.for_leader)
        sender, seq = (task.delta.push.sender, task.delta.push.seq) if task.delta else (0, 0)
        for shard in task.stock.parts:
            link = links.data.get(shard)
            known = task.outlets.get(shard)
            if link and link.up and not (known and known.is_open and known.stocked.seq == seq):
                stocked = m.Stocked(
                    self._request, task.state, b"", self._may_be_here(link.address), sender, seq
                )
                outlet = task.outlets[shard] = _Outlet(link, link.welcome, stocked)
                if task.delta or stocked.near:
                    work = partial(task.stock.digests, shard)
                    self._lane.add(task, work, task.stock.layout.elements, partial(self._offer, outlet))

    def beat(self) -> None:
        """A shard ignores a `Stocked` that has overtaken the log."""
        self.flush()
        for outlet in self._task.outlets.values() if self._task else ():
            if outlet.awaits_answer and outlet.is_open and not outlet.link.backlogged:
                outlet.link.send(outlet.stocked)

    def serve(self, shard: int, wanted: m.Wanted) -> None:
        task = self._task
        if task is None or task.state != wanted.state or shard not in task.outlets:
            return
        outlet = task.outlets[shard]
        outlet.awaits_answer = False
        outlet.held_bytes = wanted.held_bytes
        parts = task.stock.parts[shard]
        for part in wanted.parts:
            upload = m.Upload(
                task.state, wanted.sender, wanted.seq, part, len(parts), True, parts[part], NO_DATA
            )
            work = partial(task.stock.frame, upload, self._links.host.allocate)
            self._lane.add(task, work, elements_in(parts[part]), partial(self._send, outlet))

    def headways(self) -> Iterator[Headway]:
        if (task := self._task) and task.delta:
            held = sum(outlet.held_bytes for outlet in task.outlets.values())
            yield Headway(task.delta, self._name, "sending the first values", held, task.stock.layout.nbytes)

    def _may_be_here(self, address: str) -> bool:
        """The shard compares the machines' names too, since a tunnel's end looks local."""
        return has_name(address) or is_local(address) or self._links.host.is_here(address)

    def _offer(self, outlet: _Outlet, digests: bytes) -> None:
        outlet.stocked.digests = digests
        outlet.awaits_answer = True
        if outlet.is_open and self._task:
            outlet.link.send(outlet.stocked)

    def _send(self, outlet: _Outlet, frame: Frame) -> None:
        if outlet.is_open and self._task:
            outlet.link.send_frame(frame)
