"""One state on one shard: merges in log order, and streams patches to the workers that follow it."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from ....protocol.frames import Frame
from ....protocol.layout import Layout
from ....protocol.messages import NO_VERSION, Begin, Commit, Fetch
from ....runtime.host import Host, Resources
from ....runtime.lane import Lane
from ....runtime.net.channel import Channel
from ....runtime.options import resolve
from ..ledger import StateRecord
from .merge import PatchPlan, Span
from .staging import Source

_MOST_PATCHES = 256

Reader = tuple[Channel, Fetch]
_StreamStart = Callable[[], None]  # sends a stream's Begin, and the frames that exist already


@dataclass
class _Frames:
    """A patch, or the lossless span. Encoded once, whoever asks."""

    version: int
    size: int
    frames: list[Frame] = field(default_factory=list)


class ServedState:
    """Owns a span, the lane that orders all work on it, and the frames that readers are sent.

    Merges and reads enter the lane in the log's order, so a fetch gets the same version from every shard.
    """

    def __init__(
        self,
        state: int,
        record: StateRecord,
        shards: int,
        shard: int,
        host: Host | None,
        resources: Resources,
    ) -> None:
        self._state = state
        self._record = record
        self._stopwatch = resources.stopwatch
        self.settings = resolve(record.definition.options)
        layout = Layout(record.definition.tensors, shards)
        self.takes_part = shard in layout.spans
        self.span = Span(state, layout, shard, self.settings, resources)
        self.lane = Lane(host)
        self._patches: deque[_Frames] = deque()  # the newest versions', together no larger than the span
        self._patch_bytes = 0
        self._whole: _Frames | None = None
        self._steps = 0
        resources.load_kernels(layout.elements, layout.float_sizes)

    def merge(self, commit: Commit, sources: Iterable[Source], readers: list[Reader]) -> int:
        """Queue a version's merge, and return the elements of work that it takes."""
        plan = self.span.plan_merge(commit.version, sources, len(commit.deltas), commit.replace)
        patch = _Frames(commit.version, plan.size)
        self._whole = None
        self._patches.append(patch)
        self._patch_bytes += patch.size
        while len(self._patches) > 1 and (
            self._patch_bytes > self.span.nbytes or len(self._patches) > _MOST_PATCHES
        ):
            self._patch_bytes -= self._patches.popleft().size
        listeners: dict[Channel, _StreamStart] = {}
        others = []
        for channel, fetch in readers:
            # A link carries one stream of a state at a time.
            if channel not in listeners and (missing := self._missing_patches(fetch)):
                listeners[channel] = self._stream_start(channel, fetch, missing[:-1], whole=False)
            else:
                others.append((channel, fetch))
        self._run(plan, patch, listeners, "merge")
        for channel, fetch in others:
            self.serve(channel, fetch)
        return sum(job.elements for job in plan.jobs)

    def serve(self, channel: Channel, fetch: Fetch) -> None:
        version = self._record.version
        if fetch.rows is not None:
            listeners = {channel: self._stream_start(channel, fetch, [], whole=True)}
            self._run(self.span.plan_rows(version, fetch.rows), _Frames(version, 0), listeners, "encode")
        elif (missing := self._missing_patches(fetch)) is not None:
            self.lane.then(self._stream_start(channel, fetch, missing, whole=False))
        elif self._whole:
            self.lane.then(self._stream_start(channel, fetch, [self._whole], whole=True))
        else:
            # A copy, so that a download which outlasts many rounds still ends with one whole version.
            self._whole = _Frames(version, self.span.nbytes)
            listeners = {channel: self._stream_start(channel, fetch, [], whole=True)}
            self._run(self.span.plan_whole(version), self._whole, listeners, "encode")

    def drop_cache(self) -> None:
        self._whole = None

    def _missing_patches(self, fetch: Fetch) -> list[_Frames] | None:
        behind = self._record.version - fetch.have
        if fetch.have == NO_VERSION or fetch.rows is not None or not 0 <= behind <= len(self._patches):
            return None
        return [self._patches[-back] for back in range(behind, 0, -1)]

    def _stream_start(
        self, channel: Channel, fetch: Fetch, ready: list[_Frames], whole: bool
    ) -> _StreamStart:
        begin = Begin(
            fetch.request, self._state, fetch.sender, self._record.version, self._record.weight, whole
        )

        def send() -> None:
            channel.send(begin)
            for patch in ready:
                for frame in patch.frames:
                    channel.send_frame(frame)

        return send

    def _run(
        self, plan: PatchPlan, into: _Frames, listeners: dict[Channel, _StreamStart], phase: str
    ) -> None:
        def done(result: tuple[Frame, float]) -> None:
            frame, seconds = result
            self._stopwatch.charge(phase, seconds)
            into.frames.append(frame)
            for channel, start in listeners.items():
                if len(into.frames) == 1:
                    start()  # only now, so that one packet and one wake-up serve both
                channel.send_frame(frame)

        self._steps += 1
        for job in plan.jobs:
            step = None if job.step is None else (self._steps, job.step)
            self.lane.add(step, partial(self._stopwatch.timed, job.work), job.elements, done)
