"""The broker's data side: stages deltas, executes the leader's log, and serves patches."""

from collections import deque
from collections.abc import Callable
from functools import partial

from ....protocol.errors import Error, ProtocolError, StorageError
from ....protocol.frames import Frame
from ....protocol.messages import (
    NO_VERSION,
    Commit,
    Create,
    Discard,
    Drop,
    Evict,
    Forget,
    Form,
    Keep,
    Logged,
    Order,
    Refill,
    Retune,
    Rollback,
    ShardNews,
    Staged,
    Stocked,
    Upload,
)
from ....protocol.parts import parts_of
from ....runtime.host import Host, Resources
from ....runtime.limits import Limits, enforce
from ....runtime.storage.disk import Disk, Extent, Shelf
from ..footprint import peak_bytes
from ..ledger import Ledger
from ..peer import Peer
from .collector import Collector
from .outbox import Outbox, ReaderBudget
from .shelving import Shelving
from .staging import Part, Source, Staging, check_upload, replayed_peak
from .state import Reader, ServedState

_HEAD_START_BYTES = 256 << 10

_Key = tuple[int, int, int]  # state, sender, seq
Spilling = Callable[[Frame, Callable[[Extent], None]], None]


class Shard:
    """Owns this process's span of every state, and the deltas that are staged for them.

    It decides nothing: its arrays are a function of the entries that it has executed. A delta that it has
    announced as staged stays until an entry settles it. Until `start`, it works inline and writes nothing:
    that is how a journal is replayed.
    """

    def __init__(
        self, store: str, resources: Resources, ledger: Ledger | None = None, shelf: Shelf | None = None
    ) -> None:
        self.store = store
        self._resources = resources
        self.ledger = ledger or Ledger()
        self.states: dict[int, ServedState] = {}
        self.outboxes: dict[int, Outbox] = {}  # of the data links, by client
        self.collectors: dict[int, Collector] = {}  # of large states that have no version yet
        self.budget = ReaderBudget()
        self.shelving = Shelving(shelf, resources.stopwatch)
        self.merged_elements = 0
        self.after_commit: Callable[[], None] = lambda: None
        # These two time the first checkpoint.
        self.restored_index = self.ledger.index
        self.replayed_bytes = 0
        self.unwritten_bytes = 0
        self.unexecuted: deque[int] = deque()  # the segments of the leader's entries that await a witness
        self._stagings: dict[_Key, Staging] = {}
        self._staged_bytes = 0
        self._resident_bytes = 0
        self._host: Host | None = None
        self._disk: Disk | None = None
        self._limits = Limits()
        for state in self.ledger.states:
            self._add_state(state)

    def start(
        self,
        host: Host,
        disk: Disk | None,
        spill: Spilling,
        limits: Limits,
        report: Callable[[ShardNews], None],
    ) -> None:
        self._host = host
        self._disk = disk
        self._spill = spill
        self._limits = limits
        self._report = report
        for state in self.states.values():
            state.lane.host = host
        self.shelving.start(self.states, report)
        self.forget_uploads_of(None)

    def inherit(self, ledger: Ledger) -> None:
        """For a blank store, which that ledger names. Its spans are hollow."""
        self.ledger = ledger
        for state in ledger.states:
            self._add_state(state)

    @property
    def index(self) -> int | None:
        return self.ledger.stores.index(self.store) if self.store in self.ledger.stores else None

    @property
    def held_bytes(self) -> int:
        """The memory that its states take now."""
        states = sum(
            state.footprint.array_bytes + state.patches.resident_bytes for state in self.states.values()
        )
        return states + self.budget.charged_bytes + self._resident_bytes

    @property
    def peak_bytes(self) -> int:
        return peak_bytes([state.footprint for state in self.states.values()], self._limits, bool(self._disk))

    @property
    def has_stagings(self) -> bool:
        return bool(self._stagings)

    def oldest_segment(self, newest: int) -> int:
        return min([newest, *self.unexecuted, *(staging.segment for staging in self._stagings.values())])

    # Staging

    def replay(self, upload: Upload, extent: Extent) -> None:
        self.replayed_bytes += extent.size
        if staging := self._staging_for(upload, extent.segment, None):
            part = self._add_part(staging, upload, extent.size)
            part.extent = extent
            part.data = None

    def measure_replayed(self) -> None:
        """Those that still wait, for the leader's guard."""
        for (key, _, _), staging in self._stagings.items():
            state = self.states[key]
            staging.peak = replayed_peak(staging, state.span.tensors, state.span.bounds, state.settings.codec)

    def collect(self, peer: Peer, stocked: Stocked) -> None:
        """One that has overtaken the log gets no answer, and comes again."""
        state = self.states.get(stocked.state)
        if state is None or state.record.version != NO_VERSION or not state.takes_part:
            return
        if stocked.state not in self.collectors:
            parts = parts_of(state.span.tensors, state.span.bounds)
            self.collectors[stocked.state] = Collector(state.record.name, parts)
        if not stocked.sender:
            return self.collectors[stocked.state].add_neighbour(peer, stocked)
        key = (stocked.state, stocked.sender, stocked.seq)
        staging = self._stagings.get(key)
        self.collectors[stocked.state].add_creator(peer, stocked, staging.parts if staging else ())
        if staging and (staging.complete or staging.refusal):
            self._announce(key)

    def stage(self, peer: Peer, upload: Upload, frame: Frame) -> None:
        if upload.state not in self.states:
            raise ProtocolError()  # the upload overtook the log: the worker dials again and resends
        key = (upload.state, upload.sender, upload.seq)
        uploader: Peer | None = peer
        if (collector := self.collectors.get(upload.state)) and collector.is_for(upload):
            uploader = None  # what has the creator's digest stays good, whichever connection is lost
            try:
                if not collector.accept(peer, upload):
                    return
            except Error as error:
                return self._report(Staged(*key, True, type(error).__name__, str(error)))
        staging = self._staging_for(upload, self._disk.segment if self._disk else 0, uploader)
        if staging is None:
            known = self._stagings.get(key)
            if known and upload.part == 0 and (known.complete or known.refusal):
                self._announce(key)
            return
        state = self.states[upload.state]
        try:
            enforce(
                self._limits,
                "staged_bytes",
                "The size of uncommitted deltas",
                self._staged_bytes + len(frame),
            )
            check_upload(upload, staging, state.span.tensors, state.span.bounds, state.settings)
            # A part is read back from the end of its record.
            if bytes(frame[len(frame) - len(upload.data) :][:64]) != bytes(upload.data[:64]):
                raise ProtocolError("A delta was malformed: data must be a message's last field.")
        except Error as error:
            self._release(staging)
            staging.parts.clear()
            staging.refusal = (type(error).__name__, str(error))
            return self._announce(key)
        self._keep(self._add_part(staging, upload, len(frame)), frame)
        if staging.complete:
            if staging.expected > 1:
                peer.channel.ping()  # ends the worker's "send" phase
            self._announce(key)

    def _staging_for(self, upload: Upload, segment: int, uploader: Peer | None) -> Staging | None:
        """Where this part belongs, unless it is a repeat."""
        record = self.ledger.states.get(upload.state)
        if record is None or not record.needs(upload.sender, upload.seq):
            return None
        key = (upload.state, upload.sender, upload.seq)
        if key not in self._stagings:
            is_remainder = bool(upload.pieces) and upload.pieces[0].form is Form.REMAINDER
            self._stagings[key] = Staging(upload.parts, upload.replace, segment, uploader, is_remainder)
        staging = self._stagings[key]
        return None if upload.part in staging.parts or staging.refusal else staging

    def _add_part(self, staging: Staging, upload: Upload, size: int) -> Part:
        part = staging.parts[upload.part] = Part(upload, size)
        self._staged_bytes += size
        return part

    def _keep(self, part: Part, frame: Frame) -> None:
        part.resident = self._resident_bytes + part.size <= self._limits.staged_memory_bytes
        self._resident_bytes += part.size * part.resident
        self.unwritten_bytes += part.size * (not part.resident)
        if self._disk:
            self._disk.append(frame, partial(self._written, part), cached=not part.resident)
        elif not part.resident:
            self._spill(frame, partial(self._written, part))

    def _written(self, part: Part, extent: Extent) -> None:
        part.extent = extent
        if not part.resident:
            self.unwritten_bytes -= part.size
            part.data = None

    def _announce(self, key: _Key) -> None:
        staging = self._stagings[key]
        staged = Staged(*key, staging.replace, *(staging.refusal or ()))
        staged.remainder = staging.is_remainder
        staged.peak = staging.peak
        # The leader's own parts precede its commit record in one journal, so one sync covers both.
        if self._disk and self.index != 0:
            self._disk.sync(partial(self._report, staged))
            return
        if self._disk and sum(part.size for part in staging.parts.values()) > _HEAD_START_BYTES:
            self._disk.sync(lambda: None)  # beside the other shards' syncs, and not after them
        self._report(staged)

    def announce_all(self) -> None:
        """Tell a leader that may have restarted what waits here."""
        for key, staging in list(self._stagings.items()):
            if key in self._stagings and (staging.complete or staging.refusal):
                self._announce(key)
        for state in self.states.values():
            self.shelving.announce(state)

    def forget_uploads_of(self, peer: Peer | None) -> None:
        """Drop what a lost connection left half sent. What was announced stays until the log settles it."""
        for key, staging in list(self._stagings.items()):
            if staging.uploader is peer and not staging.complete:
                self._release(self._stagings.pop(key))
        if peer:
            for collector in self.collectors.values():
                collector.forget(peer)

    def _release(self, *stagings: Staging) -> None:
        for staging in stagings:
            for part in staging.parts.values():
                self._staged_bytes -= part.size
                self._resident_bytes -= part.size * part.resident

    # Following the log

    def execute(self, order: Order) -> None:
        readers: dict[int, list[Reader]] = {}
        for serve in order.serves:
            if outbox := self.outboxes.get(serve.client):
                readers.setdefault(serve.state, []).append((outbox, serve.fetch))
        if order.logged:
            self._apply(order.logged, readers)
        for state, own in readers.items():
            if state in self.states and self.states[state].can_serve:
                for outbox, fetch in own:
                    if fetch.kept is None or fetch.kept == self.states[state].record.version:
                        self.states[state].serve(outbox, fetch)
                    else:
                        self.states[state].serve_kept(outbox, fetch, self.shelving.read)
        if (check := order.check) and check.state in self.states and self.states[check.state].can_serve:
            self.shelving.check(self.states[check.state], check.version, check.id)
        if order.inspect in self.states:
            self.states[order.inspect].inspect(self._report)

    def _apply(self, logged: Logged, readers: dict[int, list[Reader]]) -> None:
        entry = logged.entry
        if isinstance(entry, Commit):
            return self._merge(logged, entry, readers.pop(entry.state, []))
        if isinstance(entry, Rollback):
            return self._roll_back(logged, entry)
        if isinstance(entry, Evict):
            for state in self.states.values():
                if state.record.has_span(entry.shard, self.ledger.shards):
                    self.shelving.forget_all(state)
        self.ledger.apply(logged)
        if isinstance(entry, Refill):
            self._refill(entry)
        elif isinstance(entry, Retune):
            old = self.states[entry.state]
            self.budget.allowed_bytes -= old.footprint.cache_bytes
            self._add_state(entry.state)
            self.states[entry.state].take_over(old)
        elif isinstance(entry, Keep):
            self.shelving.keep(self.states[entry.state])
        elif isinstance(entry, Forget):
            self.shelving.forget(self.states[entry.state], entry.versions)
        elif isinstance(entry, Drop):
            if staging := self._stagings.pop((entry.state, entry.receipt.sender, entry.receipt.seq), None):
                self._release(staging)
        elif isinstance(entry, Discard):
            self._forget_discarded()
        elif isinstance(entry, Create):
            self._forget_discarded()
            self._add_state(entry.state)

    def _roll_back(self, logged: Logged, rollback: Rollback) -> None:
        state = self.states[rollback.state]
        for delta in state.record.remainders:
            if staging := self._stagings.pop((rollback.state, delta.sender, delta.seq), None):
                self._release(staging)
        self.ledger.apply(logged)
        if state.takes_part:
            self.shelving.roll_back(state, rollback.to, logged.index)

    def _refill(self, refill: Refill) -> None:
        state = self.states[refill.state]
        values = Commit(refill.state, refill.version, 0.0, replace=True, deltas=[])
        if refill.shard != self.index:
            if state.can_serve:
                state.merge(values, [], [])  # an empty patch, so that its readers need nothing whole
            return
        staging = self._stagings.pop((refill.state, refill.gift, 1), None)
        if not (staging and staging.complete):
            raise self._lacks_a_delta(refill.version)
        self.merged_elements += state.merge(values, list(staging.sources(1.0, False)), [])
        state.lane.then(partial(self._merged, [staging]))

    def _lacks_a_delta(self, version: int) -> StorageError:
        return StorageError(
            f"Shard {self.index} lacks a delta of version {version}, so its history is "
            "incomplete. Start it on the directory that it last used."
        )

    def _forget_discarded(self) -> None:
        """Let go of the states that have left the ledger."""
        for gone in self.states.keys() - self.ledger.states.keys():
            self.collectors.pop(gone, None)
            self.states[gone].drop_cache()
            self.shelving.forget_all(self.states[gone])
            self.budget.allowed_bytes -= self.states.pop(gone).footprint.cache_bytes
            self._release(*(self._stagings.pop(key) for key in list(self._stagings) if key[0] == gone))

    def _add_state(self, state: int) -> None:
        assert self.index is not None, "states are created once every shard has enrolled"
        record = self.ledger.states[state]
        self.states[state] = ServedState(
            state, record, self.ledger.shards, self.index, self._host, self._resources, self.budget
        )
        self.budget.allowed_bytes += self.states[state].footprint.cache_bytes

    def _merge(self, logged: Logged, commit: Commit, readers: list[Reader]) -> None:
        state = self.states[commit.state]
        self.collectors.pop(commit.state, None)
        index = self.index
        sources: list[Source] = []
        used = []
        closing = set(commit.closing)
        for delta in [*commit.deltas, *self.ledger.states[commit.state].remainders]:
            if staging := self._stagings.pop((commit.state, delta.sender, delta.seq), None):
                used.append(staging)
            if index in delta.owners:
                if not (staging and staging.complete):
                    raise self._lacks_a_delta(commit.version)
                sources += staging.sources(delta.share, delta.sender in closing)
        self.ledger.apply(logged)
        if state.takes_part:
            self.merged_elements += state.merge(commit, sources, readers)
        state.lane.then(partial(self._merged, used))
        self.after_commit()

    def _merged(self, used: list[Staging]) -> None:
        self._release(*used)
        if self._disk and self._staged_bytes == self._resident_bytes:
            self._disk.uncache()
