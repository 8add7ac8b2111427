"""Watches the wires, the log and the users' calls, and raises as soon as they contradict a promise."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np

from syncline.nodes.broker.recovery import _AwaitedSlices
from syncline.nodes.broker.shard.executor import Shard
from syncline.nodes.broker.uplink import Uplink
from syncline.protocol import messages as m
from syncline.protocol.frames import decode

from .attendance import Attendance
from .debts import Debt
from .epochs import Epochs
from .history import History, near, require
from .lineage import Lineage
from .shares import Shares

_same_weight = partial(math.isclose, abs_tol=1e-9)


@dataclass
class Intent:
    """A delta, or new values, as the user gave them."""

    weight: float = 0.0
    values: np.ndarray | None = None  # None for a sync, which is checked by what it leaves in the arrays
    trained: np.ndarray | None = None  # for a sync: all of its worker's steps so far
    codec: str = ""  # if it is not the state's
    tensors: set | None = None  # whose arrays `join` handed over
    samples: float | None = None  # those of `weight` that no earlier delta counted, if not all
    indices: list | None = None  # of a sampler, that those samples were
    poisoned: bool = False
    version: int | None = None


class Referee:
    def __init__(self, world, may_lose_disks=False):
        self._world = world
        self._may_lose_disks = may_lose_disks
        self._fired = world.clock.fired
        self.log = []
        self.states = {}  # by name
        self._by_key = {}
        self._intents = []  # a push names its own by its `loss`
        self._published = {}  # by content
        self._pushes = {}
        self._uploads = defaultdict(dict)  # (sender, seq) -> (shard, part) -> frame
        self._debts = {}  # by sender
        self._acknowledgeable = set()  # (sender, seq, version)
        self._attendance = Attendance(self._fired)
        self.epochs = Epochs(self._fired)
        self._shares = defaultdict(partial(Shares, self._fired))  # by name
        self._states_of = {}  # by sender: its state's key
        self.stale = Counter()  # by sender
        self.damaged = set()  # senders whose copies were spoiled
        self._members = set()
        self._lineages = defaultdict(Lineage)  # by name
        self._hollow = {}  # (state, shard) -> the version that it had
        self._unshown = {}  # by store and index: what a leader replayed or an heir was sent, and may yet lose
        execute, inherit, take = Shard.execute, Shard.inherit, Uplink._inherit
        world.set(Uplink, "_inherit", lambda uplink, whole: self._take(take, uplink, whole))
        world.set(Shard, "inherit", lambda shard, ledger: self._inherit(inherit, shard, ledger))
        world.set(Shard, "execute", lambda shard, order: self._execute(execute, shard, order))
        restore_due = _AwaitedSlices.restore_due
        world.set(_AwaitedSlices, "restore_due", lambda slices: self._restore_slices(restore_due, slices))

    # What users mean

    def intend(self, intent):
        """Returns the label to send as the delta's loss."""
        self._intents.append(intent)
        return len(self._intents) - 1

    def intend_values(self, arrays):
        values = np.concatenate([arrays[name].ravel() for name in sorted(arrays)], dtype=float)
        return self._published.setdefault(values.tobytes(), Intent(values=values))

    # What travels

    def overhear(self, address, message, frame):
        if isinstance(message, m.Receipt | m.Opened) and (
            broker := self._world.network.listeners.get(address)
        ):
            self._show(broker.core.shard)
        if isinstance(message, m.Upload):
            parts, place = (
                self._uploads[message.sender, message.seq],
                (self._world.indices.get(address), message.part),
            )
            self._fired["resent upload"] += place in parts
            require(parts.setdefault(place, frame) == frame, "a retry sent other bytes")
        elif isinstance(message, m.Push):
            self._fired["resent push"] += (message.sender, message.seq) in self._pushes
            self._pushes[message.sender, message.seq] = message
            self._attendance.hear(message)
            if history := self._by_key.get(self._states_of.get(message.sender)):
                self._shares[history.name].hear(message)
        elif isinstance(message, m.Fetch):
            self._fired["download of some parts"] += message.lacks is not None
        elif isinstance(message, m.Draw) and message.waits:
            self._attendance.hear_of_a_wait_for_batches(message.sender)
        elif isinstance(message, m.SyncPlan):
            self._fired["plan"] += 1
            self._fired["worker left behind"] += message.behind
        elif isinstance(message, m.Receipt) and not message.error:
            known = (message.sender, message.seq, message.version) in self._acknowledgeable
            require(known, "a delta was acknowledged before its commit was durable")
        elif isinstance(message, m.Begin | m.Patch | m.Opened):
            known = message.state in self._by_key and message.version <= self._by_key[message.state].version
            require(known, "a version was shown before its commit was durable")
            if isinstance(message, m.Begin):
                self._fired["whole download" if message.whole else "download of patches"] += 1

    # What the log says

    def _execute(self, execute, shard, order):
        """Every shard passes every entry through here, live or in replay."""
        logged = order.logged
        is_replay = shard._host is None
        if (
            is_replay
            and self._may_lose_disks
            and shard.index == 0
            and logged not in self.log[logged.index - 1 :][:1]
        ):
            self._fired["entry that was never shown"] += 1
            self._unshown.setdefault(shard.store, {})[logged.index] = logged
            return execute(shard, order)
        if not is_replay or shard.index:
            self._show(shard)
        if logged:
            self._log(logged)
        execute(shard, order)
        if logged and isinstance(commit := logged.entry, m.Commit | m.Refill):
            served = shard.states[commit.state]
            if served.can_serve:
                served.lane.then(partial(self._merged, commit.state, commit.version, served.span))

    def _restore_slices(self, restore_due, slices):
        left, shard = len(slices._left), slices._shard
        restore_due(slices)
        if len(slices._left) < left and shard.store not in self._unshown:
            for served in shard.states.values():
                if served.can_serve and served.record.version >= 0:
                    self._merged(served.key, served.record.version, served.span)

    def _inherit(self, inherit, shard, ledger):
        """A leader's heir has made its first entry without executing it."""
        inherit(shard, ledger)
        if shard.index == 0:
            for store in ledger.stores[1:]:
                while len(self.log) < ledger.index - 1 and len(self.log) + 1 in self._unshown.get(store, {}):
                    self._log(self._unshown[store][len(self.log) + 1])
            first = m.Logged(ledger.index, ledger.epoch, m.Evict(0, shard.store, ledger.term))
            self._log(first)

    def _take(self, take, uplink, whole):
        """Nor does a further shard's heir execute what it inherits, or show it."""
        take(uplink, whole)
        self._unshown[uplink._shard.store] = {logged.index: logged for logged in uplink._tail}

    def _show(self, shard):
        """A checkpoint may have taken them in since, so they outlive the process."""
        for logged in self._unshown.pop(shard.store, {}).values():
            self._log(logged)

    def _log(self, logged):
        if logged.index == len(self.log) + 1:
            self.log.append(logged)
            self._follow(logged.entry)
            self._attendance.follow(logged)
        require(self.log[logged.index - 1 :][:1] == [logged], "the log forked: an entry was lost")

    def _merged(self, state, version, span):
        """A replay has yet to read the chunks that it awaits."""
        history = self._by_key[state]
        places, values, remainders = [], [], []
        for index, (start, stop) in span.bounds.items():
            held = np.ones(stop - start, bool)
            for first, last in span.tensors[index].chunks(start, stop) if span.awaited else ():
                held[first - start : last - start] = (index, first) not in span.awaited
            places += list(history.starts[index] + np.arange(start, stop)[held])
            values.append(span.arrays[index]["values"][held])
            remainders.append(span.arrays[index].get("remainder", np.zeros(stop - start))[held])
        if places:
            history.merged(version, np.array(places), np.concatenate(values), np.concatenate(remainders))

    def _follow(self, entry):
        if isinstance(entry, m.Create):
            require(self.version(entry.name) < 0, "a state was created twice")
            self._fired["creator replaced"] += entry.name in self.states
            self.states[entry.name] = self._by_key[entry.state] = History(entry.name, entry.definition)
        elif isinstance(entry, m.Join):
            self._states_of[entry.sender] = entry.state
            self._members.add(entry.sender)
        elif isinstance(entry, m.Leave):
            self._members.discard(entry.sender)
        elif isinstance(entry, m.Evict):
            for key, history in self._by_key.items():
                history.lose(self._span(history, entry.shard))
                if history.version >= 0:
                    self._hollow.setdefault((key, entry.shard), history.version)
        elif isinstance(entry, m.Refill):
            self._refill(self._by_key[entry.state], entry)
        elif isinstance(entry, m.Drop):
            self._fired["delta of another's batches"] += "batches" in entry.receipt.text
            self._fired[f"delta dropped: {entry.receipt.error}"] += 1
            self.stale[entry.receipt.sender] += entry.receipt.error == m.STALE
        elif isinstance(entry, m.Remainder):
            self._remainder(self._by_key[entry.state], entry.delta)
        elif isinstance(entry, m.Commit):
            self._commit(self._by_key[entry.state], entry)

    def _span(self, history, shard):
        where = np.zeros(history.size, bool)
        for index, (start, stop) in (
            history.definition.layout(self._world.shards).spans.get(shard, {}).items()
        ):
            where[history.starts[index] + start : history.starts[index] + stop] = True
        return where

    def _refill(self, history, refill):
        self._fired.update(["refill"] + ["refill with gaps"] * bool(refill.gaps))
        require(refill.version == history.version + 1, "a version number was skipped or repeated")
        ancestors = np.where(
            self._span(history, refill.shard), self._hollow.pop((refill.state, refill.shard)), -1
        )
        tensors = history.definition.layout(1).tensors
        for gap in refill.gaps:
            origin = history.starts[gap.tensor]
            ancestors[origin + gap.start : origin + tensors[gap.tensor].chunk_stop(gap.start)] = gap.since
        given = history.decode(map(decode, self._uploads[refill.gift, 1].values()))
        history.refill(refill.version, ancestors, given.values)
        self._lineages[history.name].refill(refill.version, ancestors, self._members - self.damaged)
        self._shares[history.name].publish(refill.version)

    def _remainder(self, history, counted):
        self._fired["remainder added" if counted.share else "remainder picked"] += 1
        values = history.decode(map(decode, self._uploads[counted.sender, counted.seq].values())).values
        if self._pushes[counted.sender, counted.seq].remainder == "again":
            self._fired["sync sent again"] += 1
            self._lineages[history.name].send_again(counted.sender, values)
        else:
            self.debt(history.name, counted.sender).pay(values)
        history.remainders.append((values, bool(counted.share)))
        self._acknowledgeable.add((counted.sender, counted.seq, history.version))

    def _commit(self, history, commit):
        first = history.version < 0 and commit.replace and commit.version in (0, 1)
        require(first or commit.version == history.version + 1, "a version number was skipped or repeated")
        lineage = self._lineages[history.name]
        if not commit.deltas:
            lineage.commit(commit.version, {})
            self._fired["last version"] += 1
            return history.end(commit.version)
        self._fired["remainder in a round"] += bool(history.remainders)
        deltas, intents = [], []
        pushes = [self._pushes[counted.sender, counted.seq] for counted in commit.deltas]
        for counted, push in zip(commit.deltas, pushes, strict=True):
            frames = self._uploads[counted.sender, counted.seq].values()
            delta = history.decode(map(decode, frames))
            if commit.replace:
                intent = self._published.get(delta.values.tobytes())
                require(intent, "values were committed that nobody gave")
            else:
                intent = self._intents[int(push.loss)]
                self._check_tensors(history, push, intent, delta)
                self._check_delta(history, commit, counted, intent, delta)
            require(intent.version is None, "a delta was committed twice")
            intent.version = commit.version
            self._acknowledgeable.add((counted.sender, counted.seq, commit.version))
            deltas.append(delta)
            intents.append(intent)
        self.epochs.commit(commit, intents)
        syncs = {}
        for counted, push, delta in zip(commit.deltas, pushes, deltas, strict=True):
            if push.fetch:
                influence = np.nan_to_num(history.influence(counted.share, len(deltas)), nan=1 / len(deltas))
                syncs[counted.sender] = delta.values * history.floats * influence
        lineage.commit(commit.version, syncs, commit.replace)
        if commit.replace:
            self._hollow = {key: version for key, version in self._hollow.items() if key[0] != commit.state}
            self._shares[history.name].publish(commit.version)
            return history.replace(commit.version, deltas[0].values)
        self._fired["round of several codecs"] += len({delta.codec for delta in deltas}) > 1
        if history.mode == "rounds":
            shares = self._shares[history.name].of_round(commit, pushes, [each.weight for each in intents])
        else:
            # The divisor depends on who was live just then.
            shares = [counted.share for counted in commit.deltas]
            require(len(shares) == 1 and 0 < shares[0] <= 1, "an async version is not one delta's share")
        samples = sum(intent.weight if intent.samples is None else intent.samples for intent in intents)
        closing = [bool(push.pace) and push.pace.occasion is m.Occasion.CLOSING for push in pushes]
        self._fired["closing delta under iso"] += history.rule == "iso" and any(closing)
        history.merge(commit.version, deltas, shares, samples, closing)
        require(_same_weight(commit.weight, history.weights[commit.version]), "a sample did not count once")

    def _check_tensors(self, history, push, intent, delta):
        if intent.tensors is None:
            return
        names = {spec.name for spec in history.specs}
        sent = np.zeros(history.size, bool)
        for name in intent.tensors:
            sent[history.span(name)] = True
        require((delta.dense == sent).all(), "a delta is not the whole tensors that were handed over")
        if push.fragment:
            self._fired["fragment"] += 1
            self._shares[history.name].require_dealt_alike(push.fragment, intent.tensors, names)
        else:
            require(intent.tensors == names, "a whole sync lacked a tensor")

    def _check_delta(self, history, commit, counted, intent, delta):
        require(not intent.poisoned, "a delta that is not finite was committed")
        debt = self.debt(history.name, counted.sender)
        require(delta.codec == intent.codec, "a delta is not in the codec that was asked for")
        if delta.codec:
            self._fired[f"delta in {delta.codec}"] += 1
        if (meant := intent.values) is None:
            # Whole numbers travel as values, and are checked by what a sync leaves in the arrays.
            meant = np.where(history.floats, (intent.trained - debt.trained) * delta.dense, delta.values)
            debt.trained = np.where(delta.dense, intent.trained, debt.trained)
        carried = history.carries(delta, meant + debt.held * delta.dense)
        require(carried, "a delta is not what was pushed, plus the remainder")
        influence = history.influence(counted.share, len(commit.deltas))
        debt.commit(commit.version, meant, delta.values, delta.dense & history.floats, influence)

    def debt(self, name, sender):
        return self._debts.setdefault(sender, Debt(self.states[name].size))

    def require_paid(self, name, sender):
        self.debt(name, sender).require_paid()
        self._lineages[name].require_paid(sender)

    # What users get

    def version(self, name):
        return self.states[name].version if name in self.states else -1

    def acknowledged(self, intent, version):
        require(intent.version == version, "a call returned a version that does not hold its delta")

    def pulled(self, name, snapshot, at_least, rows=None):
        history = self.states[name]
        require(snapshot.version >= at_least, "a pull went back in time")
        if rows is None:
            history.seen(snapshot.version, slice(None), history.flat(snapshot))
        for tensor, indices in (rows or {}).items():
            places = np.arange(history.size)[history.span(tensor)].reshape(-1, snapshot[tensor].shape[1])
            history.seen(snapshot.version, places[indices], snapshot[tensor])
        require(_same_weight(snapshot.weight, history.weights[snapshot.version]), "the total weight is wrong")

    def synced(self, name, arrays, version, unsent, exact):
        history = self.states[name]
        values, bits = history.flat(arrays), history.bits(version)
        if exact:
            history.seen(version, slice(None), values)
        else:
            summed = history.floats | (history.rule == "sum")
            right = near(values[summed], (bits + unsent)[summed])
            require(right, "a sync did not leave the version plus what is still unsent")
