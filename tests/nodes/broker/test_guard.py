"""The guard against outsized deltas, on the real cores with a hand-set clock."""

import numpy as np
import pytest
from simulation.world import Worker, World

from syncline.nodes.broker.leader import guard, keeping
from syncline.nodes.worker.core import Model
from syncline.nodes.worker.logbook import ask_history
from syncline.protocol import layout
from syncline.protocol.errors import RefusedError
from syncline.protocol.messages import Fragment, Given, Occasion, Pace

SIZE = 64


@pytest.fixture
def world(tmp_path):
    with World(tmp_path, shards=2) as world:
        world.set(layout, "CHUNK_ELEMENTS", SIZE // 2)
        world.set(layout, "SPAN_BYTES", 4)
        yield world.start_brokers()


class Member(Worker):
    """Its deltas alternate in sign, so the weights keep their size."""

    def __init__(self, world, name, weights=0.0, auto=True, **options):
        super().__init__(world, name)
        self.arrays = {name: np.full(SIZE, weights, np.float32) for name in "uw"}
        self.state = self.do(self.core.open("model", Model(self.arrays), options, {}))
        self._auto = auto

    def step(self, size, steps=10, batch=1, loss=None, fragment=None):
        sign = (-1) ** self.state.inflight.seq
        for name in "uw" if fragment is None else ["uw"[fragment]]:
            self.arrays[name] += np.float32(sign * size)
        pace = Pace(Given(every_steps=10), 0, "", Occasion.DUE, 0.1, 1, batch, 0, 1, 0, 0, 0)
        how = {"pace": pace if self._auto else None, "drop_if_stale": True, "overlap": True}
        part = None if fragment is None else Fragment(fragment, 2)
        return self.start(
            self._synced(self.state.sync(self.arrays, steps * batch, loss, fragment=part, **how))
        )

    def _synced(self, sync):
        yield from sync
        yield from self.state.land(self.arrays)

    @property
    def refusals(self):
        return self.state.base.outsized

    @property
    def peak(self):
        return max(abs(array).max() for array in self.arrays.values())


def team(world, count, **options):
    return [Member(world, name, **options) for name in "abcdef"[:count]]


def finish(world, *steps):
    for pending in steps:
        world.wait(pending)


def rounds(world, members, sizes, count=1, **how):
    for _ in range(count):
        finish(world, *(member.step(size, **how) for member, size in zip(members, sizes, strict=True)))


def status(world):
    return world.brokers[0].core.status().states[0]


def named(world):
    return {each.worker: (each.count, each.refused) for each in status(world).outsized}


@pytest.mark.parametrize("codec", ["raw", "bf16", "q4", "n2", "topk"])
def test_an_outsized_delta_is_named_and_refused_and_its_worker_reloads_the_round(world, caplog, codec):
    members = _, b, _ = team(world, 3, codec=codec)
    rounds(world, members, [0.01] * 3, 4)
    began = world.clock.now
    rounds(world, members, [0.01, 30, 0.01])
    assert world.clock.now - began < 0.5
    assert named(world) == {"b": (1, True)}
    assert (status(world).version, status(world).weight) == (5, 140)
    newest = b.do(b.state.pull())
    assert all(np.array_equal(b.arrays[name], newest[name]) for name in "uw")
    assert max(member.peak for member in members) < 0.1
    assert "Refused a delta of 'b' for state 'model': it is" in caplog.text
    assert "as large as its peers' and the recent ones, so it was dropped, and version 5 was" in caplog.text
    rounds(world, members, [0.01] * 3)
    assert (b.refusals, status(world).weight) == (1, 170)


def test_without_auto_it_is_named_ever_more_rarely_and_counts(world, caplog):
    members = team(world, 2, auto=False)
    rounds(world, members, [0.01] * 2, 4)
    rounds(world, members, [0.01, 30], 7)
    assert named(world) == {"b": (7, False)}
    assert status(world).outsized[0].times == pytest.approx(3000, rel=0.01)
    assert members[0].peak == pytest.approx(15, abs=0.1)
    assert caplog.text.count("A delta of 'b'") == caplog.text.count("This worker's delta is") == 3


@pytest.mark.parametrize("mode", ["rounds", "async"])
def test_a_worker_that_is_bad_from_the_start_never_counts_not_even_once_it_is_alone(world, mode):
    a, b = members = team(world, 2, mode=mode)
    finish(world, a.step(0.01), *([b.step(30)] if mode == "rounds" else []))
    rounds(world, members, [0.01, 30], 10)
    a.do(a.core.close_state(a.state))
    rounds(world, [b], [30], 10)
    assert b.refusals >= 20
    assert b.peak < 0.1


def test_two_of_four_are_refused(world):
    members = team(world, 4)
    rounds(world, members, [0.01, 30, 0.01, 30], 6)
    assert named(world) == {"b": (6, True), "d": (6, True)}


def test_a_worker_that_diverges_by_degrees_does_not_carry_the_bounds_along(world):
    members = team(world, 3)
    for number in range(40):
        rounds(world, members, [0.01, 0.01, 0.01 * 1.5**number])
    assert list(named(world)) == ["c"]
    assert members[0].peak < 0.2


def test_a_late_delta_is_judged_by_its_peers_last(world):
    a, b = members = team(world, 2, grace=1)
    rounds(world, members, [0.01] * 2, 4)
    rounds(world, [a], [0.01], 3)
    rounds(world, [b], [0.5])
    assert named(world) == {"b": (1, True)}
    # No version came of that, and the next round has both again.
    first = b.step(0.01)
    world.clock.run(0.5)
    finish(world, first, a.step(0.01))
    assert (status(world).version, status(world).weight) == (8, 130)


def test_a_delta_that_was_staged_before_every_shard_restarted_is_still_judged(world):
    a, b = members = team(world, 2)
    rounds(world, members, [0.01] * 2, 2)
    waiting = b.step(30)
    world.clock.run(1)
    world.kill_brokers()
    world.start_brokers()
    finish(world, a.step(0.01), waiting)
    assert named(world) == {"b": (1, True)}


@pytest.mark.parametrize("count", [1, 3])
def test_when_all_explode_at_once_they_are_refused_too_also_after_a_restart(world, count):
    members = team(world, count)
    rounds(world, members, [0.01] * count, 4, loss=0.003)
    world.kill_brokers()
    world.start_brokers()
    rounds(world, members, [1e4] * count, 10, loss=7e10)
    assert [member.refusals for member in members] == [10] * count
    assert (status(world).version, status(world).loss) == (4, pytest.approx(0.003))
    rounds(world, members, [0.01] * count, loss=0.003)
    assert status(world).weight == 50 * count


@pytest.mark.parametrize("loss", [None, 0.5])
def test_when_all_grow_and_the_loss_does_not_they_count_after_three_refusals(world, caplog, loss):
    members = team(world, 2)
    rounds(world, members, [0.001] * 2, 4, loss=loss)
    rounds(world, members, [10] * 2, 10, loss=loss)
    assert [member.refusals for member in members] == [3, 3]
    assert status(world).version == 11
    assert caplog.text.count("It counts, since such deltas keep coming. Check") == 2


def test_a_run_whose_every_delta_is_refused_fails_in_the_end(world):
    world.set(guard, "_STUCK_SECONDS", 60)
    (a,) = members = team(world, 1)
    rounds(world, members, [0.01], 4, loss=1.0)
    with pytest.raises(RefusedError, match=r"every delta .* Version 4 is unharmed. Lower the learning rate"):
        for _ in range(20):
            rounds(world, members, [1e4], loss=None)
            world.clock.run(5)
    assert a.refusals == 12


def test_a_rollback_is_a_row_and_takes_back_what_had_come_to_count_as_usual(world):
    world.keep = keeping.KeepFlags(2, 6)
    world.kill_brokers()
    world.start_brokers()
    (a,) = members = team(world, 1)
    rounds(world, members, [0.001], 6)
    rounds(world, members, [10], 6)
    version = a.do(a.core.roll_back("model", 6)).version
    row = a.do(ask_history(a.core.links, None)).rows[-1]
    assert (row.version, row.samples, row.event) == (version, 60, "rollback to version 6")
    rounds(world, members, [10], 3)  # the first is from before the rollback
    assert (a.refusals, status(world).version) == (3 + 2, version)


def test_published_values_start_it_anew(world):
    (a,) = members = team(world, 1)
    rounds(world, members, [1e-4], 6)
    a.do(a.state.replace(a.arrays))
    rounds(world, members, [1.0], 2)
    assert not named(world)


# Healthy runs. Weights of 0 are the hardest case, since any change is large beside them.


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("rates", [[0, 0, 0, 1e-4, 1, 3, 5, 7], [1e-8, 1, 3, 5], [2.0**k for k in range(30)]])
def test_a_warm_up_is_healthy(world, count, rates):
    members = team(world, count)
    for rate in rates:
        rounds(world, members, [rate / 100] * count)
    assert not named(world)


def test_a_rate_that_stays_tiny_for_an_epoch_is_healthy_though_workers_end_theirs_apart(world):
    members = team(world, 2, weights=0.05)
    rounds(world, members, [1e-7, 1e-7], 12)
    rounds(world, members, [0.01, 1e-7], 3)
    rounds(world, members, [0.01, 0.01], 3)
    assert not named(world)


def test_a_fast_worker_that_is_further_into_its_own_warm_up_is_healthy(world):
    fast, slow = team(world, 2)
    for number in range(1, 20):
        finish(world, fast.step(50 * 50 * number / 1e4, steps=50), slow.step(number / 1e4, steps=1, batch=64))
    assert not named(world)


def test_a_peer_that_closes_or_joins_with_next_to_nothing_is_healthy(world):
    a, b = members = team(world, 2)
    rounds(world, members, [0.01] * 2, 3)
    finish(world, a.step(0.03), b.step(0.001, steps=1))
    finish(world, a.step(0.04), b.step(0, steps=1e-20))
    for _ in range(12):
        rounds(world, members, [0.04, 1e-6])
    assert not named(world)


def test_a_longer_interval_is_healthy_though_one_worker_takes_it_first(world):
    a, b = members = team(world, 2)
    rounds(world, members, [0.001] * 2, 6, steps=1)
    finish(world, a.step(2, steps=2000), b.step(0.001, steps=1))
    rounds(world, members, [2] * 2, 2, steps=2000)
    assert not named(world)


def test_fragments_of_unlike_sizes_are_healthy_out_of_step_and_when_their_number_changes(world):
    a, b = members = team(world, 2, grace=1)
    sizes = [1e-5, 1.0]
    rounds(world, members, [sizes[0]] * 2, fragment=0)
    rounds(world, [a], [sizes[1]], fragment=1)
    for number in range(12):
        rounds(world, members, [sizes[number % 2]] * 2, fragment=number % 2)
    finish(world, a.step(sizes[1]), b.step(sizes[0], fragment=0))
    rounds(world, members, [sizes[1]] * 2, 2)
    assert not named(world)


def test_a_schedule_that_restarts_is_healthy_though_one_worker_restarts_first(world):
    members = team(world, 2)
    for rate in [1, 0.5, 0.1, *[1e-4] * 12]:
        rounds(world, members, [rate] * 2)
    rounds(world, members, [1.5, 1e-4], 3)
    rounds(world, members, [1, 1.5], 3)
    assert not named(world)
