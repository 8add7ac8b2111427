"""The promises that are about time, shown on the real cores with a hand-set clock."""

import itertools
import shutil

import numpy as np
import pytest
from simulation.world import Worker, World

from syncline.nodes.broker import core as broker_core
from syncline.nodes.broker import uplink
from syncline.nodes.broker.shard.merge import Span
from syncline.nodes.worker.calls import Cancelled
from syncline.nodes.worker.core import Model
from syncline.protocol import layout
from syncline.protocol.errors import LimitError, ProtocolError, StateLostError, StorageError, UnreachableError
from syncline.protocol.frames import decode
from syncline.protocol.messages import Fetch, Leave, Look


@pytest.fixture
def world(tmp_path):
    with World(tmp_path) as world:
        yield world.start_brokers()


@pytest.fixture
def sharded(tmp_path):
    with World(tmp_path, shards=2) as world:
        world.set(layout, "CHUNK_ELEMENTS", 2)
        world.set(layout, "SPAN_BYTES", 4)
        yield world.start_brokers()


def w(value, size=4):
    return {"w": np.full(size, value, np.float32)}


def noise(seed, size=4):
    return {"w": np.random.default_rng(seed).normal(size=size).astype(np.float32)}


class Member(Worker):
    """A worker that has opened the state "model"."""

    def __init__(self, world, name, size=4, timeout=None, **options):
        super().__init__(world, name, timeout=timeout)
        self.state = self.open("model", w(0, size), **options)

    def push(self, value=1):
        return self.start(self.state.push(w(value)))

    def sync(self, arrays, **how):
        return self.start(self.state.sync(arrays, **how))

    def value(self):
        return self.do(self.state.pull())["w"][0]


def members(world, names, **options):
    return [Member(world, name, **options) for name in names]


def status(world):
    return world.brokers[0].core.status().states[0]


def seconds_until(world, pending):
    started = world.clock.now
    world.clock.run(3600, lambda: pending.done)
    return world.clock.now - started


def pushes_until_held(world, member):
    for count in range(50):
        pending = member.push()
        if not world.clock.run(1, lambda: pending.done):  # noqa: B023
            return count, pending
    raise AssertionError("no push was held")


# Rounds


def test_a_stuck_worker_holds_a_round_for_its_grace_and_is_not_awaited_again_until_it_pushes(world):
    a, b = members(world, "ab", grace=40)
    first = a.push()
    world.clock.run(10)
    assert status(world).blocker == "waiting up to 30 s for b"
    assert seconds_until(world, first) == pytest.approx(30, abs=0.1)
    assert first.result == 1
    assert seconds_until(world, a.push()) < 0.1

    late = b.push(4)
    assert not world.clock.run(5, lambda: late.done)
    assert world.wait(a.push(2)) == world.wait(late) == 3
    assert a.value() == 1 + 1 + 3
    assert seconds_until(world, a.push()) == pytest.approx(40, abs=0.1)


@pytest.mark.parametrize("silenced", ["frozen", "cut off", "without power"])
def test_a_silent_worker_holds_a_round_for_the_liveness_timeout(world, silenced):
    a, b = members(world, "ab")
    if silenced == "frozen":
        b.freeze(1000)
    elif silenced == "cut off":
        world.network.partition("b", None, 1000)
    else:
        b.kill(power_cut=True)
    assert 15 <= seconds_until(world, pushed := a.push()) <= 17
    assert pushed.result == 1


def test_a_killed_worker_holds_a_round_for_about_a_second(world):
    a, b = members(world, "ab")
    b.kill()
    assert seconds_until(world, a.push()) < 1.1


def test_an_evicted_worker_comes_back_by_itself_and_is_awaited_again(world):
    a, b = members(world, "ab")
    world.network.partition("b", None, 60)
    world.clock.run(59)
    assert [worker.name for worker in status(world).workers] == ["a"]
    world.clock.run(5)
    waiting = a.push(1)
    assert not world.clock.run(30, lambda: waiting.done)
    assert world.wait(b.push(3)) == world.wait(waiting) == 1
    assert b.value() == 2


def test_a_frozen_broker_evicts_nobody_when_it_wakes(world):
    a, b = members(world, "ab")
    waiting = a.push(1)
    world.clock.run(1)
    world.brokers[0].freeze(60)
    world.clock.run(90)
    assert not waiting.done
    assert world.wait(b.push(3)) == world.wait(waiting) == 1


def test_version_one_fails_after_ten_minutes_naming_the_missing_workers(world, caplog):
    a, b = members(world, "ab", workers=3)
    assert seconds_until(world, refused := a.push(100)) == pytest.approx(600, abs=1.1)
    assert isinstance(refused.error, UnreachableError)
    assert "needs 3 workers for version 1, but only 2 joined in 600 s" in str(refused.error)
    assert "waiting for 1 more of its first 3 workers to join" in caplog.text

    pushes = [member.push(1) for member in (a, b, Member(world, "c"))]
    assert [world.wait(pushed) for pushed in pushes] == [1, 1, 1]
    assert a.value() == 1


def test_the_grace_starts_when_the_last_of_the_first_workers_joins(world):
    early = Member(world, "a", workers=2, grace=20).push()
    world.clock.run(300)
    Member(world, "b")
    assert seconds_until(world, early) == pytest.approx(20, abs=0.1)


def test_states_synced_in_opposite_orders_say_whom_they_wait_for_and_go_on(world, caplog):
    a, b = Worker(world, "a"), Worker(world, "b")

    def program(worker, states):
        for state in states:
            yield state.sync(w(1))

    orders = {a: "xy", b: "yx"}
    opened = {worker: [worker.open(name, w(0)) for name in order] for worker, order in orders.items()}
    ends = [worker.follow(program(worker, states)) for worker, states in opened.items()]
    world.clock.run(25)
    assert not any(end.done for end in ends)
    for state, awaited in ("xb", "ya"):
        assert any(
            line.startswith(f"State '{state}' is waiting up to") and line.endswith(f"s for {awaited}.")
            for line in caplog.messages
        )
    assert world.clock.run(2 * 120, lambda: all(end.done for end in ends))


# Staleness


@pytest.mark.parametrize("staleness", [1, 3])
def test_the_fastest_worker_leads_by_the_staleness_and_no_more(world, staleness):
    fast, slow = members(world, "ab", mode="async", staleness=staleness)
    lead, held = pushes_until_held(world, fast)
    assert lead == staleness
    assert status(world).waiting_for == ["b"]
    world.wait(slow.push())
    world.wait(held, 1)
    assert pushes_until_held(world, fast)[0] == 0


def test_staleness_zero_is_lock_step(world):
    *early, last = members(world, "abc", mode="async", rule="sum", staleness=0)
    for step in (1, 2, 3):
        pushes = [member.push() for member in early]
        assert not world.clock.run(5, lambda: any(pushed.done for pushed in pushes))  # noqa: B023
        versions = [world.wait(pushed) for pushed in (last.push(), *pushes)]
        assert sorted(versions) == [3 * step - 2, 3 * step - 1, 3 * step]
    assert last.value() == 9


def test_without_a_staleness_nobody_waits(world):
    fast, _ = members(world, "ab", mode="async")
    assert [world.wait(fast.push(), 1) for _ in range(30)] == list(range(1, 31))


def test_a_newcomer_starts_level_with_the_slowest(world):
    veteran = Member(world, "a", mode="async", staleness=2)
    for _ in range(10):
        world.wait(veteran.push())
    newcomer = Member(world, "b")
    assert pushes_until_held(world, veteran)[0] == 2
    assert pushes_until_held(world, newcomer)[0] == 3 + 2


def test_a_stuck_worker_holds_the_fastest_for_its_grace_and_comes_back_level(world):
    fast, stuck = members(world, "ab", mode="async", staleness=1, grace=30)
    world.wait(fast.push())
    assert seconds_until(world, fast.push()) == pytest.approx(30, abs=0.1)
    for _ in range(10):
        world.wait(fast.push(), 1)
    assert pushes_until_held(world, stuck)[0] == 1


# Links


def test_nobody_is_evicted_while_one_sync_outlasts_five_liveness_timeouts(world, caplog):
    size = 500_000
    fast, slow = members(world, ["fast", "slow"], size=size, grace=1000)
    world.network.bytes_per_second["slow"] = 20_000  # one frame takes longer than the timeout
    models = w(1, size), w(3, size)
    syncs = slow.sync(models[0]), fast.sync(models[1])
    assert seconds_until(world, syncs[1]) > 5 * world.liveness
    assert seconds_until(world, syncs[0]) > 5 * world.liveness
    assert [synced.result for synced in syncs] == [1, 1]
    assert all((model["w"] == 2).all() for model in models)
    assert "Lost" not in caplog.text
    assert slow.core.links.traffic.sent < 1.1 * 4 * size


@pytest.mark.parametrize("direction", ["up", "down", "up down"])
@pytest.mark.parametrize(("links", "allowed"), [("control", 17), ("data", 19), ("control data", 17)])
def test_work_resumes_by_itself_after_a_connection_is_half_open(world, links, allowed, direction):
    a = Member(world, "a", rule="sum")
    for link, connection in zip(["control", "data"], world.network.connections_of(a), strict=True):
        for way in direction.split() if link in links else []:
            getattr(connection, way).swallows = True
    model = w(1)
    assert world.wait(a.sync(model), allowed) == 1
    assert model["w"][0] == a.value() == 1


@pytest.mark.parametrize("codec", ["raw", "q4"])
def test_a_download_that_outlasts_many_rounds_ends_with_one_whole_version(sharded, codec):
    sharded.set(layout, "CHUNK_ELEMENTS", 512)
    size, held = 5000, {}
    trainer, reader = Member(sharded, "trainer", size=size, codec=codec), Worker(sharded, "reader")
    observed = reader.do(reader.core.observe("model"))
    sharded.network.bytes_per_second["reader"] = 300
    pull = None
    while not (pull and pull.done):
        assert len(held) < 200
        version = trainer.do(trainer.state.push(noise(len(held), size)))
        held[version] = trainer.do(trainer.state.pull())["w"]
        pull = pull or reader.start(observed.pull())
        sharded.clock.run(1)
    assert version - pull.result.version > 30
    assert np.array_equal(pull.result["w"], held[pull.result.version])


# Falling behind, and going wrong


@pytest.mark.parametrize(("behind", "dropped"), [(16, False), (17, True)])
def test_a_worker_that_slept_through_many_versions_drops_its_delta_and_says_so(
    world, caplog, behind, dropped
):
    busy, sleeper = members(world, "ab", rule="sum", grace=1)
    for _ in range(behind):
        world.wait(busy.push(1))
    model = w(100)
    version = world.wait(sleeper.sync(model, drop_if_stale=True))
    assert (version, model["w"][0]) == ((17, 17) if dropped else (17, 116))
    assert busy.value() == model["w"][0]
    assert ("17 versions behind, so it was dropped, and version 17 was loaded" in caplog.text) == dropped


@pytest.mark.parametrize(
    "options, pause, interval",
    [({}, 130, 20), ({"grace": 5}, 30, 30), ({"mode": "async"}, 130, 60)],
    ids=["after a pause", "slower than the grace", "async"],
)
def test_a_slow_worker_loses_one_delta_at_most(world, caplog, options, pause, interval):
    fast, slow = members(world, "ab", rule="sum", **options)

    def train(member, step, pauses):
        model = w(0)
        for seconds in pauses:
            yield seconds
            model["w"] += step
            yield member.state.sync(model, drop_if_stale=True)

    fast.follow(train(fast, 0, itertools.repeat(1)))
    world.wait(slow.follow(train(slow, 1, [pause + 20] + [interval] * 5)), 1000)
    assert caplog.text.count("so it was dropped") == 1
    assert slow.value() == 5


def test_a_copy_that_differs_from_the_brokers_is_logged_and_mended(world, caplog):
    a, model = Member(world, "a", size=256, codec="q8"), noise(0, 256)
    world.wait(a.sync(model))
    a.state.base._replica.arrays[0][7] += 1e-3
    model["w"] += noise(1, 256)["w"]
    assert world.wait(a.sync(model)) == 2
    assert caplog.text.count("differs from the broker's") == 1

    outsider = Worker(world, "outsider")
    truth = outsider.do(outsider.do(outsider.core.observe("model")).pull())["w"]
    assert np.array_equal(a.do(a.state.pull())["w"], truth)
    assert np.allclose(model["w"], truth, atol=0.05)
    world.wait(a.sync(model))
    assert caplog.text.count("differs from the broker's") == 1


def test_a_cancelled_push_is_settled_before_the_next_and_counts_once(world):
    a, b = members(world, "ab", rule="sum")
    abandoned = a.push(1)
    world.clock.run(1)
    a.cancel(abandoned)
    with pytest.raises(Cancelled):
        world.wait(abandoned)
    following = a.push(10)
    assert [world.wait(b.push(100)), world.wait(b.push(1000)), world.wait(following)] == [1, 2, 2]
    assert a.value() == 1111


def test_a_delta_whose_sender_was_away_for_long_is_sent_again_and_counts_once(sharded):
    a = Member(sharded, "a", rule="sum")
    sharded.network.partition("a", "shard1", 200)
    pushed = a.push(1)
    sharded.clock.run(1)
    sharded.network.partition("a", None, 199)
    assert sharded.wait(pushed, 210) == 1
    assert a.state.inflight.seq == 3  # the first values, the delta that expired, and the same again
    assert list(a.do(a.state.pull())["w"]) == [1, 1, 1, 1]


def test_a_worker_that_finishes_waits_for_a_late_starter_and_loads_its_work(world, caplog):
    early, model = Member(world, "early", rule="sum"), w(1)
    world.wait(early.sync(model))
    finished = early.start(early.state.finish(model, peers=2))
    world.clock.run(100)
    assert "waiting for workers that have not started" in caplog.text
    late = Member(world, "late")
    assert seconds_until(world, late.push(10)) < 0.1
    assert not finished.done
    late.do(late.core.close())
    world.wait(finished, 1)
    assert model["w"][0] == 11


def test_a_worker_that_finishes_waits_for_a_busy_one_but_not_for_a_stuck_one(world):
    done, other = members(world, "ab", grace=30)
    finished = done.start(done.state.finish(w(0), peers=2))
    for _ in range(5):
        world.clock.run(20)
        world.wait(other.push())
    assert seconds_until(world, finished) == pytest.approx(30, abs=1.1)


def test_a_state_too_large_for_the_machine_is_refused_before_it_is_logged(world):
    def no_memory(*_):
        raise MemoryError

    world.set(Span, "__init__", no_memory)
    with pytest.raises(LimitError, match="more shards"):
        Member(world, "a")
    assert not world.brokers[0].core.shard.ledger.states


def test_a_stop_waits_two_minutes_at_most_for_a_worker_that_does_not_leave(sharded):
    a, operator = Member(sharded, "a"), Worker(sharded, "operator")
    stopped = operator.start(operator.core.stop())
    sharded.clock.run(100)
    assert a.core.links.stopping
    assert sharded.wait(a.push()) == 1
    assert 20 <= seconds_until(sharded, stopped) < 23  # the next beat, the last words and the checkpoint
    sharded.clock.run(1)
    assert [(broker.alive, broker.error) for broker in sharded.brokers.values()] == [(False, None)] * 2
    with pytest.raises(UnreachableError, match="It was stopped"):
        sharded.wait(a.push(), 7)


def test_a_stop_waits_under_a_minute_for_a_shard_that_is_down_and_says_that_it_was(sharded):
    a, operator = Member(sharded, "a", codec="q4"), Worker(sharded, "operator")
    sharded.wait(a.sync(noise(0)))  # so the ending has something to make exact
    sharded.brokers[1].kill()
    a.push()
    stopped = operator.start(operator.core.stop())
    assert 55 <= seconds_until(sharded, stopped) < 60
    assert isinstance(stopped.error, UnreachableError)
    assert "stopped while shard 1 at" in str(stopped.error)


def test_a_shard_that_comes_back_during_a_stop_takes_the_last_push(sharded):
    a, operator = Member(sharded, "a"), Worker(sharded, "operator")
    sharded.brokers[1].kill()
    push = a.push()
    stopped = operator.start(operator.core.stop())
    sharded.clock.run(40)
    sharded.start_broker(1)
    assert sharded.wait(push) == 1
    sharded.clock.run(30)
    assert not stopped.done
    a.do(a.core.close_state(a.state))
    sharded.wait(stopped)
    assert not any(broker.alive for broker in sharded.brokers.values())


# Outages


@pytest.mark.parametrize(("timeout", "allowed"), [(None, 30), (3, 3)])
def test_a_broker_that_never_answers_is_an_error_after_the_timeout(timeout, allowed):
    with World() as world:
        a = Worker(world, "a", timeout=timeout)
        connecting = a.start(a.core.links.connected())
        assert seconds_until(world, connecting) == pytest.approx(allowed, abs=0.1)
    assert isinstance(connecting.error, UnreachableError)
    assert f"tcp://shard0:7700: nothing is listening there. Gave up after {allowed} s" in str(
        connecting.error
    )


def test_a_broker_that_starts_late_is_waited_for(caplog):
    with World() as world:
        a = Worker(world, "a")
        opening = a.start(a.core.open("model", Model(w(0)), {}, {}))
        world.clock.run(25)
        assert "Waiting up to 20 s for the broker at tcp://shard0:7700" in caplog.text
        world.start_broker()
        base = world.wait(opening, 1).base
        assert (base.version, base.weight) == (0, 0)


@pytest.mark.parametrize(("timeout", "allowed"), [(None, 600), (45, 45)])
def test_a_long_outage_is_an_error_and_the_abandoned_delta_counts_once_afterwards(world, timeout, allowed):
    a = Member(world, "a", timeout=timeout, rule="sum")
    world.brokers[0].kill()
    assert seconds_until(world, pushed := a.push(1)) == pytest.approx(allowed, abs=1.1)
    assert isinstance(pushed.error, UnreachableError)
    assert "start it again on the same directory" in str(pushed.error)
    world.start_broker()
    world.clock.run(1)
    assert world.wait(a.push(10)) == 2
    assert a.value() == 11


def test_a_broker_without_a_directory_that_dies_is_a_prompt_error():
    with World() as world:
        a = Member(world.start_brokers(), "a")
        world.brokers[0].kill()
        assert seconds_until(world, pushed := a.push()) < 6.1
    assert isinstance(pushed.error, UnreachableError)
    assert "It had no directory, so its states are lost" in str(pushed.error)


def test_a_broker_without_a_directory_that_restarts_is_an_error_and_the_state_can_be_made_anew():
    with World() as world:
        a = Member(world.start_brokers(), "a")
        world.wait(a.push())
        world.brokers[0].kill()
        world.start_broker()
        with pytest.raises(StateLostError, match="restarted without its directory"):
            world.wait(a.push(), 2)
        assert a.do(a.open("model", w(0)).push(w(1))) == 1


def test_a_shard_that_is_down_stalls_the_run_is_named_and_loses_nothing(sharded, caplog):
    a = Member(sharded, "a", rule="sum")
    sharded.wait(a.push(1))
    sharded.brokers[1].kill(power_cut=True)
    pushed = a.push(10)
    assert not sharded.clock.run(200, lambda: pushed.done)
    assert status(sharded).blocker == "waiting for shard 1 at tcp://shard1:7700 to come back"
    assert "Lost shard 1 at tcp://shard1:7700" in caplog.text
    assert "for shard 1 at tcp://shard1:7700" in caplog.text
    sharded.start_broker(1)
    assert sharded.wait(pushed, 2) == 2
    assert list(a.do(a.state.pull())["w"]) == [11] * 4


def test_a_state_wholly_on_the_leader_needs_only_one_other_shard(tmp_path):
    with World(tmp_path, shards=3) as world:
        outlive_a_shard(world.start_brokers())


def outlive_a_shard(sharded):
    a = Member(sharded, "a", size=1, timeout=5)
    sharded.brokers[1].kill()
    sharded.clock.run(60)
    assert a.do(a.state.push(w(1, 1)), 1) == 1
    b = Member(sharded, "b", size=1, timeout=5)
    pushed = b.start(b.state.sync(model := w(4, 1)))
    sharded.clock.run(60)  # a wait for a worker is no outage
    sharded.network.connections_of(b)[0].cut()
    a.do(a.state.push(w(1, 1)), 2)
    assert (sharded.wait(pushed), model["w"][0]) == (2, 3)


def test_a_worker_with_an_init_does_not_ask_for_one(world, caplog):
    world.network.bytes_per_second["a"] = 20_000
    a, b = Worker(world, "a"), Worker(world, "b")
    a.start(a.core.open("model", Model(w(0, 100_000)), {}, {}))
    world.clock.run(1)
    b.open("model", w(0, 100_000))
    assert "another worker is sending its first values" in caplog.text and "`init`" not in caplog.text


def test_a_close_during_an_outage_ends_soon_and_says_what_is_lost(world, caplog):
    a = Member(world, "a", codec="q4")
    a.do(a.state.push(noise(0)))
    world.brokers[0].kill()
    assert seconds_until(world, a.start(a.core.close())) < 7
    assert "without what its codec had held back" in caplog.text


def test_a_watcher_takes_the_version_from_the_announcement(world):
    a, watcher = Member(world, "a"), Worker(world, "watcher")
    watching = watcher.start(watcher.do(watcher.core.observe("model")).next_after(0))
    world.clock.run(0.1)
    sent = []
    world.network.tap = lambda pipe, frame: sent.append(type(decode(frame))) or [frame]
    world.set(world.clock.random, "random", lambda: 0.0)  # so that the announcement is not lost
    a.push()
    assert world.wait(watching, 0.5).version == 1
    assert Fetch in sent and Look not in sent


def test_shards_that_leave_because_of_a_stop_are_not_reported_lost(sharded, caplog):
    a = Member(sharded, "a")
    sharded.wait(a.push())
    a.do(a.core.close_state(a.state))
    a.do(a.core.stop())
    assert not any(broker.alive for broker in sharded.brokers.values())
    assert "Lost" not in caplog.text


# Restarts


def diloco_run(directory, shards, kills):
    """Three workers sync six times. `kills` maps a time to the shard that then loses power."""
    with World(directory, shards=shards, seed=len(kills)) as world:
        world.set(layout, "CHUNK_ELEMENTS", 128)
        world.set(layout, "SPAN_BYTES", 4)
        world.clock.paces = dict.fromkeys(world.clock.paces, 0.02)
        team = members(world.start_brokers(), "abc", size=512, rule="diloco", codec="q4", workers=3)
        world.clock.run(1)

        def train(number, member):
            model = w(0, 512)
            for step in range(6):
                model["w"] += noise([number, step], 512)["w"]
                yield member.state.sync(model, weight=number + 1)
            return model["w"].tobytes(), (yield member.state.pull())["w"].tobytes()

        ends = [member.follow(train(number, member)) for number, member in enumerate(team)]
        for pause, victim in kills:
            world.clock.run(pause)
            assert not all(end.done for end in ends)
            world.brokers[victim].kill(power_cut=True)
            world.clock.run(2)
            world.start_broker(victim)
            assert world.clock.run(60, lambda: status(world).workers)
        return [world.wait(end, 200) for end in ends]


@pytest.mark.parametrize("shards", [1, 4])
def test_a_diloco_run_whose_broker_is_killed_ends_bit_identical_to_one_left_alone(tmp_path, shards):
    left_alone = diloco_run(tmp_path / "alone", 1, [])
    for number, pause in enumerate([0.02, 0.08, 0.15, 0.3]):
        kills = [(pause, 0), (pause / 2, number % shards)]
        assert diloco_run(tmp_path / str(number), shards, kills) == left_alone


def copied(world, name):
    """What a backup of a stopped shard's directory would hold. Returns the step that restores it."""
    directory, copy = world.directory / name, world.directory / f"copy of {name}"
    shutil.copytree(directory, copy)

    def restore():
        shutil.rmtree(directory)
        copy.rename(directory)

    return restore


def refusal_of_shard(world):
    shard = world.start_broker(1)
    assert world.clock.run(5, lambda: not shard.alive)
    assert isinstance(shard.error, StorageError)
    assert world.brokers[0].alive
    return str(shard.error)


def test_a_shard_that_lost_its_directory_is_an_error(sharded):
    sharded.wait(Member(sharded, "a").push())
    sharded.brokers[1].kill()
    shutil.rmtree(sharded.directory / "shard1")
    assert "lost for good, add --replace" in refusal_of_shard(sharded)


@pytest.mark.parametrize("leader_restarts", [False, True])
def test_a_shard_restored_from_an_old_copy_is_an_error(sharded, leader_restarts):
    a = Member(sharded, "a")
    restore = copied(sharded, "shard1")
    for _ in range(3):
        sharded.wait(a.push())
    sharded.clock.run(3)
    sharded.brokers[1].kill()
    if leader_restarts:
        sharded.brokers[0].kill()
        sharded.start_broker(0)
    restore()
    assert "history" in refusal_of_shard(sharded)


@pytest.mark.parametrize("new_entries", [0, 20])
def test_a_leader_restored_from_an_old_copy_conflicts_with_its_shard(sharded, new_entries):
    a = Member(sharded, "a")
    restore = copied(sharded, "shard0")
    for _ in range(3):
        sharded.wait(a.push())
    sharded.clock.run(1)
    sharded.kill_brokers()
    restore()
    log = sharded.start_broker(0).core.leader.log
    for number in range(new_entries):  # so that only the epochs tell the two histories apart
        log.append(Leave(next(iter(log.ledger.states)), number))
    sharded.clock.run(1)
    assert "conflicts with the leader's" in refusal_of_shard(sharded)
    with pytest.raises(StateLostError, match="at version 0, but 3 has been seen"):
        sharded.wait(a.push())


def test_a_broker_of_an_older_release_is_an_error():
    with World() as world:
        world.set(broker_core, "REVISION", 0)
        a = Worker(world.start_brokers(), "a")
        with pytest.raises(ProtocolError, match="older syncline"):
            a.open("model", w(0))


def test_a_shard_of_an_older_release_is_an_error():
    with World(shards=2) as world:
        world.set(uplink, "REVISION", 0)
        world.start_brokers().clock.run(1)
        assert "different releases" in str(world.brokers[1].error)


def test_a_shard_of_another_run_is_an_error(sharded):
    sharded.wait(Member(sharded, "a").push())
    sharded.kill_brokers()
    shutil.rmtree(sharded.directory / "shard0")
    sharded.start_broker(0)
    assert "belongs to another leader" in refusal_of_shard(sharded)


def test_a_shard_is_admitted_although_the_leader_lost_its_enrolment(tmp_path):
    with World(tmp_path, shards=2) as world:
        world.start_broker(0)
        world.clock.run(1)
        world.brokers[0]._disk._soon = lambda write: None
        shard = world.start_broker(1)
        assert world.clock.run(1, lambda: shard.core.shard.ledger.index)
        world.brokers[0].kill()
        assert len(world.start_broker(0).core.shard.ledger.stores) == 1
        assert world.wait(Member(world, "a").push()) == 1
