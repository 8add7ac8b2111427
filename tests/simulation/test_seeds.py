"""The cores under seeded faults; and planted bugs, to show that the simulator would notice."""

import logging
import re
from collections import Counter

import pytest
from msgspec import structs

from simulation import rollbacks
from simulation.attendance import ENDLESS_GRACE
from simulation.run import EXPECTED, simulate
from syncline.nodes.broker import uplink
from syncline.nodes.broker.leader import state as led_state
from syncline.nodes.broker.leader.dealer import BatchDealer
from syncline.nodes.broker.leader.log import Log
from syncline.nodes.broker.leader.refilling import _Search
from syncline.nodes.broker.leader.rounds import Asynchronous, Rounds
from syncline.nodes.broker.leader.state import LedState
from syncline.nodes.broker.ledger import StateRecord
from syncline.nodes.broker.shard import collector
from syncline.nodes.broker.shard.executor import Shard
from syncline.nodes.broker.shard.merge import Span
from syncline.nodes.broker.shard.patches import Patches
from syncline.nodes.broker.shard.state import ServedState
from syncline.nodes.broker.succession import Succession
from syncline.nodes.training.sampling.hand import Hand
from syncline.nodes.training.sampling.lookahead import Lookahead
from syncline.nodes.training.tally import Tally
from syncline.nodes.worker import base
from syncline.nodes.worker.download import Download
from syncline.nodes.worker.inflight import InFlight
from syncline.nodes.worker.push import Pushed
from syncline.nodes.worker.remainders import Handover, RemainderCopy, Reweighing
from syncline.nodes.worker.replica import Replica
from syncline.nodes.worker.supplier import Stock
from syncline.nodes.worker.sync import Synced
from syncline.protocol.codecs import Raw
from syncline.protocol.messages import EXPIRED

SEEDS = 300


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "syncline")


@pytest.mark.timeout(600)
def test_the_promises_hold_and_the_healed_cluster_goes_on_and_every_fault_fires():
    fired = sum((simulate(seed)[0] for seed in range(SEEDS)), Counter())
    assert [kind for kind in EXPECTED if not fired[kind]] == []


def test_nothing_leaks_through_a_rollback_and_each_replays_to_the_same_bits():
    fired = sum((rollbacks.simulate(seed)[0] for seed in range(80)), Counter())
    assert [kind for kind in rollbacks.EXPECTED if not fired[kind]] == []


@pytest.mark.parametrize(
    ("owner", "name", "complaint"),
    [
        (LedState, "_voiding", "leaked"),
        (base.Base, "_crosses_a_rollback", "leaked"),
        (Span, "restore", "names"),
    ],
)
def test_a_rollback_that_skips_a_step_is_noticed(monkeypatch, owner, name, complaint):
    monkeypatch.setattr(owner, name, False if isinstance(vars(owner)[name], property) else lambda *_: None)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(100):
            rollbacks.simulate(seed)


def test_a_seed_replays_the_same_run():
    assert [simulate(seed) for seed in range(6)] == [simulate(seed) for seed in range(6)]


def wrapped(plant, owner, name, wrapper):
    original = getattr(owner, name)
    plant(owner, name, lambda *arguments: wrapper(original, *arguments))


def receipts_are_forgotten(plant):
    plant(StateRecord, "settled", lambda record, sender, seq: False)


def commits_are_shown_before_they_are_synced(plant):
    plant(Log, "once_synced", lambda log, callback, sync=False: callback())


def shards_vouch_for_deltas_before_they_are_synced(plant):
    def announce(original, shard, key):
        disk, shard._disk = shard._disk, None
        original(shard, key)
        shard._disk = disk

    wrapped(plant, Shard, "_announce", announce)


def checkpoints_lose_the_momentum(plant, lost="slot0"):
    def copy(original, state, arrays, done):
        def lose(copies):
            for named in copies.values():
                if lost in named:
                    named[lost].fill(0)
            done(copies)

        original(state, arrays, lose)

    wrapped(plant, ServedState, "copy", copy)


def checkpoints_lose_the_count_of_rounds(plant):
    checkpoints_lose_the_momentum(plant, lost="rounds")


def checkpoints_trim_deltas_that_still_wait(plant):
    plant(Shard, "oldest_segment", lambda shard, newest: newest)


def a_replay_keeps_patches_that_lack_a_slice(plant):
    def restore_slice(original, state, *arguments):
        patches, state.patches = state.patches, Patches(0, 0, 0, None)
        original(state, *arguments)
        state.patches = patches

    wrapped(plant, ServedState, "restore_slice", restore_slice)


def nothing_is_resent(plant):
    plant(InFlight, "interrupt", lambda inflight, shard: None)


def a_download_ends_with_its_first_shard(plant):
    plant(
        Download,
        "complete",
        property(lambda self: self.answer and self.answer.version in self._held.values()),
    )
    plant(InFlight, "_retire", lambda inflight, download: None)


def push_forgets_its_remainder(plant):
    plant(Pushed, "commit", lambda *_: None)


def sync_keeps_what_it_sent(plant):
    wrapped(plant, Synced, "encoded", lambda original, synced: (original(synced), synced.sent.clear()))


def rounds_wait_for_nobody(plant):
    plant(Rounds, "deadline", lambda rounds: 0.0 if rounds.held else float("inf"))


def staleness_is_ignored(plant):
    plant(
        Asynchronous, "due", lambda self, now: [{sender: self._release(sender)} for sender in list(self.held)]
    )


def abandoned_deltas_are_kept(plant):
    def refuse(original, state, sender, error, text):
        if error != EXPIRED:
            original(state, sender, error, text)

    wrapped(plant, LedState, "_refuse", refuse)


def workers_leave_with_their_remainders(plant):
    plant(Handover, "pieces", lambda handover: {})


def shards_keep_their_remainders(plant):
    plant(Raw, "emit", lambda raw, change, data, values: None)


def remainders_take_their_workers_newest_share(plant):
    plant(Reweighing, "between", lambda before, now: Reweighing(now))


def slow_workers_are_always_stale(plant):
    plant(led_state, "_STALE_PACE", 0)


def a_round_takes_every_fragment(plant):
    plant(Rounds, "_take_turn", lambda rounds: {sender: rounds.held.pop(sender) for sender in [*rounds.held]})


def rounds_wait_for_a_fragment_that_is_held(plant):
    def due(original, rounds, now):
        versions = original(rounds, now)
        rounds._missing |= rounds.held.keys()
        return versions

    wrapped(plant, Rounds, "due", due)


def a_fragment_weighs_only_its_last_steps(plant):
    plant(Tally, "weight", lambda tally, tensors: tally.samples or 1e-20)


def samples_count_in_every_fragment(plant):
    plant(led_state, "_samples", lambda push: push.weight)


def late_deltas_count_in_full(plant):
    def offer(original, rounds, sender, held):
        held.lag = None
        original(rounds, sender, held)

    wrapped(plant, Rounds, "offer", offer)


def a_fragment_forgets_the_others_remainders(plant):
    plant(RemainderCopy, "update", lambda copy, newer: setattr(copy, "_chunks", newer._chunks))


def damage_is_not_mended(plant):
    plant(Replica, "forget", lambda replica: None)


def a_cut_off_leader_shows_what_only_it_has(plant):
    plant(Log, "_may_show", lambda log, index: True)


def a_shard_on_the_leaders_machine_is_a_witness(plant):
    plant(uplink, "on_one_machine", lambda leader, shard: False)


def a_replaced_leader_that_returns_is_followed(plant):
    def link_up(original, link, wire):
        link._shard.ledger.sealed = 0
        original(link, wire)

    wrapped(plant, uplink.Uplink, "link_up", link_up)
    wrapped(plant, uplink.Uplink, "_hello", lambda original, *rest: structs.replace(original(*rest), term=0))


def a_leaders_heir_takes_the_shortest_log(plant):
    def take(original, succession, longest):
        legacies = [survivor.legacy for survivor in succession._survivors.values()]
        original(succession, min(legacies, key=lambda legacy: legacy.ledger.index))

    wrapped(plant, Succession, "_take", take)


def an_heir_serves_its_blank_span(plant):
    plant(ServedState, "can_serve", property(lambda state: state.takes_part))


def any_copy_will_do(plant):
    wrapped(plant, _Search, "version_of", lambda original, *rest: 10**9 if original(*rest) >= 0 else -1)


def a_donor_leaves_out_the_patch_that_it_has_set_aside(plant):
    def copy_span(original, replica, *rest):
        stash, replica._stash = replica._stash, None
        original(replica, *rest)
        replica._stash = stash

    wrapped(plant, Replica, "copy_span", copy_span)


def a_lost_sync_is_not_sent_again(plant):
    plant(base, "chunks_without", lambda version, gaps: set())


def a_sync_is_sent_again_although_the_copy_held_it(plant):
    wrapped(
        plant, Synced, "decoded", lambda original, synced, _, by: original(synced, synced._kept.keys(), by)
    )


def any_delta_may_count_its_batches(plant):
    def admit(original, dealer, push, now):
        if not original(dealer, push, now):
            dealer._offered[push.sender] = push.batches.stretches
        return True

    wrapped(plant, BatchDealer, "admit", admit)


def what_is_fetched_ahead_counts_as_trained(plant):
    plant(Lookahead, "_count", lambda lookahead, fitting, in_turn: len(lookahead.batches))


def steps_that_a_reload_undid_still_count(plant):
    plant(Hand, "discard_training", lambda hand: None)


def loops_end_while_others_hold_batches(plant):
    def end_loops(dealer):
        for draw, _ in list(dealer._draws.values()):
            dealer._answer(draw, ())

    plant(BatchDealer, "_end_loops", end_loops)


def any_neighbours_values_will_do(plant):
    plant(collector, "digest_at", lambda digests, part: b"")
    plant(collector, "digest", lambda data: b"")


def a_joiner_keeps_the_parts_that_differ(plant):
    plant(Stock, "lacks", lambda stock, right: {})


_LARGE = {"large": True, "users": "client", "shards": 2}
_SAMPLED = {"sampler": True, "users": "fragments", "mixed": False}
_OFTEN_STALE = {"mode": "async", "staleness": None, "ways": {"every": 2, "overlap": True}, "stale rounds": 1}
_SLICES = {"fault": "crash of all shards", "slices": True, "entries": 2, "codec": "q4"}
_LOST_DISKS = {"lost disks": True}
_CUT_OFF_LEADER = _LOST_DISKS | {"victim": "leader", "fate": "is cut off from the shards"}
_FRAGMENTS = {"users": "fragments", "mixed": False, "mode": "rounds", "grace": ENDLESS_GRACE}
_LOSSY_FRAGMENTS = _FRAGMENTS | {"codec": "q4", "rule": "mean"}

# Each bug, the complaint that it must cause, and the kind of run that finds it soonest.
BUGS = {
    receipts_are_forgotten: ("committed twice", {"fault": "cut", "users": "client"}),
    commits_are_shown_before_they_are_synced: ("lost part of the log", {"fault": "leader crash"}),
    shards_vouch_for_deltas_before_they_are_synced: ("lacks a delta", {"fault": "shard crash", "shards": 2}),
    checkpoints_lose_the_momentum: ("not what its deltas add up", {"mode": "rounds", "rule": "diloco"}),
    checkpoints_lose_the_count_of_rounds: ("not what its deltas add up", {"mode": "rounds", "rule": "iso"}),
    checkpoints_trim_deltas_that_still_wait: ("lacks a delta", {"fault": "leader crash"}),
    a_replay_keeps_patches_that_lack_a_slice: ("two contents|what is still unsent", _SLICES),
    nothing_is_resent: ("no progress after healing", {"fault": "cut"}),
    a_download_ends_with_its_first_shard: ("two contents|never committed", {"shards": 2}),
    push_forgets_its_remainder: ("not what was pushed", {"codec": "q4"}),
    sync_keeps_what_it_sent: ("what is still unsent", {"codec": "q4"}),
    rounds_wait_for_nobody: ("without a live worker", {"mode": "rounds", "grace": ENDLESS_GRACE}),
    staleness_is_ignored: ("further ahead", {"mode": "async", "staleness": 0, "grace": ENDLESS_GRACE}),
    abandoned_deltas_are_kept: (
        "still keeps deltas",
        {"fault": "worker crash", "users": "client", "shards": 3},
    ),
    workers_leave_with_their_remainders: ("left with what its codec held back", {"codec": "q4"}),
    shards_keep_their_remainders: ("ended without what its codec held back", {"codec": "q4"}),
    remainders_take_their_workers_newest_share: (
        "still unsent|plus the remainder",
        {"codec": "q4", "rule": "mean"},
    ),
    slow_workers_are_always_stale: (
        "being starved",
        _FRAGMENTS | {"mode": "async", "staleness": None, "ways": {"every": 2}, "stale rounds": 1},
    ),
    a_round_takes_every_fragment: ("two fragments of one way", _FRAGMENTS),
    rounds_wait_for_a_fragment_that_is_held: ("no progress after healing", _FRAGMENTS),
    a_fragment_weighs_only_its_last_steps: ("shares are not", _FRAGMENTS),
    samples_count_in_every_fragment: ("did not count once", _FRAGMENTS),
    late_deltas_count_in_full: ("less what is late", _FRAGMENTS | {"users": "auto"}),
    a_fragment_forgets_the_others_remainders: ("what is still unsent", _LOSSY_FRAGMENTS),
    a_cut_off_leader_shows_what_only_it_has: ("the log forked", _CUT_OFF_LEADER),
    a_shard_on_the_leaders_machine_is_a_witness: ("the log forked", _LOST_DISKS | {"shards": 3}),
    a_replaced_leader_that_returns_is_followed: (
        "the log forked|conflicts with",
        _LOST_DISKS | {"victim": "leader", "fate": "comes back with its disk", "wavers": True, "shards": 3},
    ),
    a_leaders_heir_takes_the_shortest_log: (
        "the log forked",
        _LOST_DISKS | {"victim": "leader", "shards": 4},
    ),
    an_heir_serves_its_blank_span: ("two contents|not what its deltas add up", _LOST_DISKS),
    any_copy_will_do: ("a sync that a survivor had landed", _LOST_DISKS),
    a_donor_leaves_out_the_patch_that_it_has_set_aside: (
        "not the version that it names",
        _LOST_DISKS | _FRAGMENTS,
    ),
    a_lost_sync_is_not_sent_again: ("survivor's sync was lost", _LOST_DISKS),
    a_sync_is_sent_again_although_the_copy_held_it: ("not what a refill lost", _LOST_DISKS),
    any_delta_may_count_its_batches: ("counted twice in an epoch", _SAMPLED | {"fault": "partition"}),
    what_is_fetched_ahead_counts_as_trained: ("not what the version's deltas trained", _SAMPLED),
    steps_that_a_reload_undid_still_count: ("not what the version's deltas", _SAMPLED | _OFTEN_STALE),
    loops_end_while_others_hold_batches: ("a sample had not counted", _SAMPLED),
    any_neighbours_values_will_do: ("that nobody gave", _LARGE),
    a_joiner_keeps_the_parts_that_differ: ("two contents", _LARGE),
    damage_is_not_mended: ("what is still unsent", _LOSSY_FRAGMENTS),
}


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.__name__)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    complaint, focus = BUGS[bug]
    bug(monkeypatch.setattr)
    # A bug may break several promises, and which comes first depends on the seed.
    for seed in range(SEEDS):
        try:
            simulate(seed, focus=focus)
        except Exception as error:
            if re.search(complaint, str(error)):
                return
    pytest.fail(f"No seed complained of {complaint!r}.")
