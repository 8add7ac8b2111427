"""Kept versions and rollbacks, on the real cores and directories with a hand-set clock."""

import shutil

import numpy as np
import pytest
from msgspec import structs
from simulation.world import Place, Worker, World

from syncline import DiLoCo, FedAdam
from syncline.nodes.broker.archive import read_history, read_states, reshard
from syncline.nodes.broker.leader.keeping import KeepFlags, least_missed
from syncline.nodes.broker.stopped_versions import read_kept, roll_back_stopped
from syncline.nodes.broker.uplink import Heir
from syncline.nodes.worker.core import Model
from syncline.protocol import layout
from syncline.protocol import messages as m
from syncline.protocol.errors import MismatchError, StateLostError, StorageError, UnreachableError, UsageError
from syncline.runtime.storage import shelf


@pytest.fixture
def world(tmp_path):
    with World(tmp_path, shards=2, keep=(3, 2)) as world:
        world.set(layout, "CHUNK_ELEMENTS", 8)
        world.set(layout, "SPAN_BYTES", 4)
        world.set(layout, "TILED_SPAN_BYTES", 4)
        world.set(layout, "TILE_SIDE", 2)
        yield world.start_brokers()


def noise(seed, scale=1):
    return {"w": scale * np.random.default_rng(seed).normal(size=(6, 4)).astype(np.float32)}


class Member(Worker):
    def __init__(self, world, name="a", fresh=False, run="", **options):
        super().__init__(world, name, run=run)
        self.state = self.do(self.core.open("model", Model(noise(0), fresh=fresh), options, {}))

    def push(self, *seeds):
        """Returns the bits of each version that it made."""
        return {self.do(self.state.push(noise(seed), weight=10)): self.bits() for seed in seeds}

    def bits(self):
        return newest(self._world)["w"].tobytes()

    def close(self):
        self.do(self.core.close())


def operate(world, steps):
    operator = Worker(world, "operator")
    operator.do(operator.core.links.connected())
    return operator.do(steps(operator.core))


def roll_back(world, version):
    return operate(world, lambda core: core.roll_back("model", version))


def export(world, version):
    def steps(core):
        return (yield from (yield from core.observe("model")).pull_kept(version))

    return operate(world, steps)


def newest(world):
    return operate(world, lambda core: core.newer({"model": -1}))["model"]


def status(world):
    world.clock.run(2)
    return world.brokers[0].core.status().states[0]


def folders(world):
    return [world.directory / place.folder for place in world.places.values()]


def files(folder):
    return {int(path.stem.split("-")[-1]): path for path in folder.glob("kept-*")}


def restart(world):
    world.kill_brokers()
    world.start_brokers().clock.run(2)


# Keeping


def test_the_last_of_the_versions_that_k_divides_are_kept_bit_for_bit_and_no_others(world):
    made = Member(world, codec="q4", rule="diloco").push(*range(9))
    assert (status(world).kept, status(world).kept_bytes) == ([4, 6, 8], 3 * 2 * 24 * 4)
    assert [sorted(files(folder)) for folder in folders(world)] == [[4, 6, 8]] * 2
    for version in (4, 6, 8, 9):
        snapshot = export(world, version)
        assert (snapshot.version, snapshot.weight, snapshot["w"].tobytes()) == (
            version,
            10 * version,
            made[version],
        )
    for version in (2, 5, 10):
        for ask in (export, roll_back):
            with pytest.raises(
                UsageError, match=f"Version {version} of state 'model' was not kept. Kept: 4, 6, 8"
            ):
                ask(world, version)
    assert status(world).version == 9


def test_a_resumed_broker_keeps_as_it_was_last_told(world):
    a = Member(world)
    a.push(*range(6))
    world.keep = KeepFlags()
    restart(world)
    a.push(1, 2)
    assert status(world).kept == [4, 6, 8]
    world.keep = KeepFlags(0)
    restart(world)
    assert (status(world).kept, [files(folder) for folder in folders(world)]) == ([], [{}, {}])


def test_by_default_fast_versions_are_kept_once_a_minute_and_thinned_with_age(tmp_path):
    with World(tmp_path, keep=(None, None)) as world:
        a, ever = Member(world.start_brokers()), set()
        for _ in range(600):
            a.do(a.state.push(noise(1)))
            world.clock.run(2)
            ever |= set(world.brokers[0].core.leader.states["model"].record.kept.offered)
        kept = status(world).kept
    assert 20 < len(ever) < 30
    assert len(kept) == 4 and kept[-1] > 565 and kept[0] < 400


def test_default_spacing_always_leaves_a_recent_and_an_old_version():
    kept = []
    for version in range(1, 3000):
        kept.append(version)
        if len(kept) > 4:
            kept.remove(least_missed(kept, None))
        assert kept[-1] == version
        assert version < 50 or (kept[0] < 0.76 * version and kept[-2] > 0.7 * version)
    assert least_missed([10, 20, 30, 31, 40], m.Rollback(1, 31, 10, 0.0, 1)) == 30


def test_a_full_disk_costs_the_new_versions_and_never_an_old_one(world, caplog):
    a = Member(world)
    made = a.push(*range(6))
    room = {folders(world)[1]: 0}
    world.set(shelf, "spare_bytes", lambda directory: room.get(directory, 1 << 40))
    a.push(*range(6))
    assert (status(world).version, status(world).kept) == (12, [2, 4, 6])
    assert "shard1 is nearly full. Free some space" in status(world).keeping_problem
    assert caplog.text.count("is not kept") == 1
    assert [sorted(files(folder)) for folder in folders(world)] == [[2, 4, 6]] * 2
    assert export(world, 2)["w"].tobytes() == made[2]
    room.clear()
    a.push(1, 2)
    assert (status(world).kept, status(world).keeping_problem) == ([4, 6, 14], None)


def test_a_file_that_a_crash_cut_short_is_made_again_by_the_replay(world):
    made = Member(world, codec="q4").push(*range(5))
    world.kill_brokers()
    files(folders(world)[1])[4].unlink()
    assert read_kept(folders(world), "model", 4)["w"].tobytes() == made[4]
    assert 4 not in files(folders(world)[1])  # a reader writes nothing
    restart(world)
    assert export(world, 4)["w"].tobytes() == made[4]


# Rolling back


@pytest.mark.parametrize("rule", ["mean", "diloco", "fedadam", "iso"])
def test_after_a_rollback_the_same_deltas_make_the_same_versions(world, rule):
    a = Member(world, rule=rule)
    first = a.push(*range(7))
    done = roll_back(world, 4)
    assert (done.version, newest(world).weight, a.bits()) == (8, 40, first[4])
    world.kill_brokers()
    row = read_history(folders(world)[1], "model").rows[-1]
    restart(world)
    assert (row.version, row.samples, row.event) == (8, 40, "rollback to version 4")
    assert list(a.push(4, 5, 6).values()) == [first[5], first[6], first[7]]


def test_a_delta_that_waits_for_its_round_is_dropped_and_the_next_round_waits_for_everybody(world):
    a, b = Member(world), Member(world, "b")
    ours, theirs = noise(0), noise(0)
    ours["w"] += 1e9
    held = a.start(a.state.sync(ours))
    world.clock.run(1)
    roll_back(world, 0)
    assert world.wait(held) == 1
    theirs["w"][:] = np.nan
    assert b.do(b.state.sync(theirs)) == 1
    assert ours["w"].tobytes() == theirs["w"].tobytes() == noise(0)["w"].tobytes() == a.bits()
    again = a.start(a.state.sync(ours))
    assert not world.clock.run(30, lambda: again.done)
    assert b.do(b.state.sync(theirs)) == world.wait(again) == 2


def test_a_push_is_dropped_if_it_follows_an_undone_pull_and_takes_no_old_remainder_along(world, caplog):
    a = Member(world, codec="q4")
    a.do(a.state.push(noise(1, 1e9)))
    a.do(a.state.pull())
    roll_back(world, 0)
    assert a.do(a.state.push(noise(2, 1e9))) == 2
    assert "from before the rollback to version 0, so it was dropped" in caplog.text
    a.push(3)
    a.close()
    assert np.allclose(newest(world)["w"], noise(0)["w"] + noise(3)["w"], atol=1e-5)


def test_a_worker_of_an_earlier_release_loses_one_delta(world):
    a = Member(world)
    a.push(1)
    next_push = a.state.inflight.next_push
    a.state.inflight.next_push = lambda *given: structs.replace(next_push(*given), origin=None)
    roll_back(world, 0)
    assert list(a.push(2, 3)) == [2, 3]
    assert np.array_equal(newest(world)["w"], noise(0)["w"] + noise(3)["w"])


def test_a_damaged_file_or_a_shard_that_is_down_refuses_the_rollback_and_changes_nothing(world):
    made = Member(world).push(*range(5))
    path = files(folders(world)[1])[2]
    path.write_bytes(path.read_bytes()[:-9] + b"123456789")
    for ask in (roll_back, export):
        with pytest.raises(StorageError, match=f"{path} is damaged"):
            ask(world, 2)
    world.brokers[1].kill()
    world.clock.run(2)
    with pytest.raises(UnreachableError, match=r"shard 1 at tcp://shard1:7700 is down. Nothing was changed"):
        roll_back(world, 4)
    world.kill_brokers()
    with pytest.raises(StorageError, match=r"Shard 1 cannot read version 2 .* Nothing was changed"):
        roll_back_stopped(folders(world), "model", 2)
    with pytest.raises(StorageError, match="needs every shard's directory"):
        roll_back_stopped(folders(world)[:1], "model", 4)
    restart(world)
    assert (status(world).version, roll_back(world, 4).version, newest(world)["w"].tobytes()) == (
        5,
        6,
        made[4],
    )


def test_a_replaced_shard_takes_the_kept_versions_with_it_and_later_ones_are_kept(world):
    a, arrays = Member(world), noise(0)
    for _ in range(5):
        a.do(a.state.sync(arrays))
    world.brokers[1].kill()
    world.places[1] = Place("heir", heir=Heir(1, 1))
    world.start_broker(1)
    world.clock.run(5)
    with pytest.raises(UsageError, match=r"Kept: 6. Those up to version 5 were lost with shard 1"):
        roll_back(world, 4)
    assert [sorted(files(folder)) for folder in folders(world)] == [[6], [6]]
    assert roll_back(world, 6).version == 7


@pytest.mark.parametrize("rule", ["diloco", "iso"])
def test_kept_versions_are_dealt_anew_with_their_shards_and_a_stopped_run_is_rolled_back(world, rule):
    a = Member(world, rule=rule)
    first = a.push(*range(7))
    a.close()
    world.kill_brokers()
    old = [folder.rename(folder.with_suffix(".old")) for folder in folders(world)]
    world.shards = 3
    reshard(old, new := [world.directory / f"shard{index}" for index in range(3)])
    assert roll_back_stopped(new[::-1], "model", 4).version == 8
    assert read_states(new)["model"]["w"].tobytes() == first[4]
    assert read_kept(new, "model", 6)["w"].tobytes() == first[6]
    restart(world)
    assert list(Member(world).push(4, 5).values()) == [first[5], first[6]]


def test_a_moved_shard_brings_its_kept_versions(world):
    made = Member(world).push(*range(5))
    world.brokers[1].kill()
    shutil.move(folders(world)[1], world.directory / "elsewhere")
    world.places[1] = Place("elsewhere")
    world.start_broker(1)
    world.clock.run(2)
    roll_back(world, 2)
    assert newest(world)["w"].tobytes() == made[2]


# New options, and a fresh start


def test_a_new_rule_and_codec_keep_the_weights_the_samples_and_the_kept_versions(world, caplog):
    a, watcher = Member(world, rule="diloco", codec="q4"), Worker(world, "watcher")
    made = a.push(1, 2, 3)
    watched = watcher.do(watcher.core.observe("model"))
    with pytest.raises(MismatchError, match="has rule=diloco, but this worker asked for fedadam"):
        Member(world, "b", rule="fedadam")
    a.close()
    before = watcher.do(watched.pull())
    b = Member(world, "b", rule="mean", codec="q8")
    assert "now has rule mean in place of diloco and codec q8 in place of q4" in caplog.text
    assert (b.bits(), newest(world).weight) == (before["w"].tobytes(), 30)
    b.push(4)
    assert np.allclose(watcher.do(watched.pull())["w"], before["w"] + noise(4)["w"], atol=0.03)
    restart(world)
    b.push(5)
    assert (status(world).rule, status(world).codec, watcher.do(watched.pull())["w"].tobytes()) == (
        "mean",
        "q8",
        b.bits(),
    )
    roll_back(world, 2)
    assert (b.bits(), status(world).rule) == (made[2], "mean")


def test_a_rule_keeps_its_memory_under_new_settings_and_another_rule_starts_without(world):
    def step_without_a_delta(**options):
        member = Member(world, **options)
        before = newest(world)["w"]
        member.do(member.state.push(noise(1, 0)))
        member.close()
        return np.abs(newest(world)["w"] - before).max()

    (a := Member(world, rule=DiLoCo())).push(1)
    a.close()
    assert step_without_a_delta(rule=DiLoCo(lr=0.1)) > 0
    assert step_without_a_delta(rule=FedAdam()) == 0
    with pytest.raises(MismatchError, match="grace=120"):
        Member(world, rule="mean", grace=1)
    assert status(world).rule == "fedadam"


def test_options_do_not_change_under_a_worker_that_may_come_back_or_within_one_launch(world):
    a = Member(world, rule="mean", run="first")
    a.push(1)
    world.network.partition("a", None, 8)
    restart(world)
    with pytest.raises(MismatchError):
        Member(world, "b", rule="sum")
    a.close()
    with pytest.raises(MismatchError):
        Member(world, "b", rule="sum", run="first")
    b = Member(world, "b", rule="sum", run="second")
    b.freeze(40)
    Member(world, "c", rule="sum").close()
    world.clock.run(20)
    Member(world, "c", rule="median")
    with pytest.raises(StateLostError, match="changed while this worker was away"):
        b.push(1)


def test_iso_needs_one_shard_to_take_over_a_state_that_was_dealt_without_it(world):
    (a := Member(world)).push(1)
    bits = a.bits()
    a.close()
    world.set(layout, "TILED_SPAN_BYTES", 1000)
    with pytest.raises(MismatchError, match="resume the run once with --shards 1"):
        Member(world, rule="iso")
    world.kill_brokers()
    old = [folder.rename(folder.with_suffix(".old")) for folder in folders(world)]
    world.shards = 1
    reshard(old, [world.directory / "shard0"])
    world.start_broker()
    b = Member(world, rule="iso")
    assert b.bits() == bits != b.push(2)[2]


def test_a_fresh_start_discards_a_state_that_has_no_workers_and_its_peers_join_it(world):
    a, watcher = Member(world, rule="diloco"), Worker(world, "watcher")
    a.push(1, 2, 3)
    watched = watcher.do(watcher.core.observe("model"))
    with pytest.raises(UsageError, match="cannot start afresh while it has workers: a"):
        Member(world, "b", fresh=True)
    a.close()
    b, _ = Member(world, "b", fresh=True), Member(world, "c", fresh=True)
    with pytest.raises(StateLostError, match="started afresh"):
        watcher.do(watched.pull())
    restart(world)
    state = status(world)
    assert (state.version, state.weight, state.rule, len(state.workers)) == (0, 0, "mean", 2)
    assert b.bits() == noise(0)["w"].tobytes()
    assert [len(list(folder.glob("kept-*"))) for folder in folders(world)] == [1, 1]


def test_a_restarted_worker_does_not_start_its_own_launch_afresh(world):
    (a := Member(world, fresh=True, run="launch")).push(1)
    a.kill()
    world.clock.run(2)
    Member(world, fresh=True, run="launch")
    assert status(world).version == 1
