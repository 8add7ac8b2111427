"""What `auto` chooses, and whom its rounds wait for, on the real cores with a hand-set clock."""

import pytest
from simulation.world import World
from support.paced import MODEL_BYTES, Loop

from syncline.protocol.messages import Commit, Given

STEP = 0.05
# The whole model in float32 takes 60 steps one way.
SLOW = MODEL_BYTES / (60 * STEP)
FAST = 1000 * SLOW


@pytest.fixture
def world(tmp_path, request):
    with World(tmp_path if "restarted" in request.node.name else None) as world:
        yield world.start_brokers()


def set_rate(world, loops, rate):
    world.network.bytes_per_second |= {loop.name: rate for loop in loops}


def team(world, rate, names="abc", **how):
    loops = [Loop(world, name, workers=len(names), **how) for name in names]
    while not all(loop.steps for loop in loops):  # they join on a fast link, and train on the given one
        world.clock.run(STEP)
    set_rate(world, loops, rate)
    world.clock.run(10)
    return loops


def status(world):
    return world.brokers[0].core.status().states[0]


def until(world, condition):
    for _ in range(200):
        if condition():
            return
        world.clock.run(1)
    raise AssertionError("it never happened")


def over(world, seconds, loop):
    """The share of that time which the loop trained, and its syncs."""
    steps = loop.steps
    syncs = loop.syncs
    world.clock.run(seconds)
    return (loop.steps - steps) * loop.step_seconds / seconds, loop.syncs - syncs


def test_a_fast_link_gets_a_fine_codec_and_the_shortest_useful_interval(world):
    team(world, FAST)
    state = status(world)
    assert state.codec == "q8"
    assert state.auto.steps == pytest.approx(10, abs=1)
    assert state.auto.limit == "the workers' own steps"


def test_a_slow_link_gets_few_bits_and_fragments_and_training_never_waits(world):
    loops = team(world, SLOW / 2)
    share, syncs = over(world, 10, loops[0])
    state = status(world)
    assert (state.codec, state.auto.limit, state.auto.overlap) == ("n2", "the links", True)
    assert state.auto.fragments >= 3
    assert share > 0.99
    assert 10 / syncs * state.auto.fragments == pytest.approx(state.auto.interval, rel=0.3)
    assert all(worker.training_share > 0.95 for worker in state.workers)


def test_the_plan_follows_a_link_that_slows_down_and_recovers(world):
    loops = team(world, FAST)
    before = status(world)
    set_rate(world, loops, SLOW / 4)
    world.clock.run(30)
    slow = status(world)
    assert (slow.codec, slow.auto.limit) == ("n2", "the links")
    assert slow.auto.interval > 2 * before.auto.interval
    assert over(world, 5, loops[0])[0] > 0.98
    set_rate(world, loops, FAST)
    world.clock.run(15)
    assert status(world).codec == "q8"
    assert status(world).auto.interval == pytest.approx(before.auto.interval, rel=0.25)


@pytest.mark.parametrize("syncs", [4, 5, 6])
def test_a_plan_that_the_first_syncs_work_has_stretched_lasts_only_until_that_is_over(world, syncs):
    loops = [Loop(world, name, workers=3) for name in "abc"]
    set_rate(world, loops, FAST)
    for loop in loops:
        loop.sync_work = 0.5  # as while the kernels load
    until(world, lambda: loops[0].syncs >= syncs)
    assert status(world).auto.limit == "the work of a sync on the workers"
    for loop in loops:
        loop.sync_work = 0.0
    stretched = status(world).version
    while status(world).auto.limit != "the workers' own steps" and status(world).version < stretched + 9:
        world.clock.run(STEP)
    assert status(world).version <= stretched + 2


@pytest.mark.parametrize("slowness", ["steps", "link"])
def test_a_much_slower_worker_is_named_and_costs_the_others_nothing(world, slowness, caplog):
    loops = team(world, SLOW, "abcd")
    _, syncs = over(world, 10, loops[0])
    cycles = syncs / status(world).auto.fragments
    slow = Loop(world, "slow", step_seconds=10 * STEP if slowness == "steps" else STEP)
    set_rate(world, [slow], SLOW / 10 if slowness == "link" else SLOW)
    until(world, lambda: status(world).auto.behind)
    assert status(world).auto.behind == ["slow"]
    share, syncs = over(world, 10, loops[0])
    assert share > 0.99
    assert syncs / status(world).auto.fragments >= 0.9 * cycles
    until(world, lambda: "rounds do not wait for it" in caplog.text)
    assert caplog.text.count("rounds do not wait for it") == 1


def test_a_somewhat_slower_worker_takes_part_in_every_round(world):
    loops = team(world, SLOW)
    slower = Loop(world, "slower", step_seconds=1.7 * STEP)
    set_rate(world, [slower], SLOW / 1.2)
    world.clock.run(15)
    version = status(world).version
    _, syncs = over(world, 10, slower)
    assert status(world).auto.behind == []
    assert syncs >= status(world).version - version - 1
    assert over(world, 5, loops[0])[0] > 0.98


def test_a_worker_that_stops_to_evaluate_holds_up_nobody_and_its_late_delta_counts_for_less(world):
    evaluating, other, _ = team(world, FAST)
    log = world.brokers[0].core.leader.log
    commits = []
    append = log.append
    world.set(log, "append", lambda entry, *rest: (commits.append(entry), append(entry, *rest)))
    evaluating.pause = 4.0
    assert over(world, 8, other)[0] > 0.97
    own = evaluating.state.inflight.sender
    shares = [d.share for c in commits if isinstance(c, Commit) for d in c.deltas if d.sender == own]
    assert min(shares) < 0.05
    assert shares[-1] == pytest.approx(1 / 3, abs=0.05)


def test_a_worker_that_was_behind_sets_the_pace_once_it_is_alone(world):
    loops = team(world, SLOW, "abcd")
    slow = Loop(world, "slow", step_seconds=10 * STEP)
    until(world, lambda: status(world).auto.behind)
    for loop in loops:
        loop.steps_left = 0
    world.clock.run(30)
    assert status(world).auto.behind == []
    assert over(world, 20, slow)[1] >= 4


def test_what_a_script_gives_is_kept_and_rounds_then_wait_for_all(world):
    given = Given(every_steps=20, fragments=2, codec=True)
    loops = team(world, SLOW * 4, given=given)
    loops[0].step_seconds = 5 * STEP
    world.clock.run(20)
    state = status(world)
    assert (state.codec, state.auto.fragments, state.auto.behind) == ("q4", 2, [])
    assert {loop.syncs - state.version for loop in loops} <= {0, 1}
    assert loops[1].steps // 10 - loops[1].syncs in (0, 1)


@pytest.mark.parametrize(("rate", "overlap"), [(FAST, False), (SLOW / 4, True)])
def test_with_a_given_interval_a_sync_is_waited_for_only_if_it_is_short(world, rate, overlap):
    team(world, rate, given=Given(every_steps=20), step_seconds=0.5)
    world.clock.run(60)
    assert status(world).auto.overlap == overlap


def test_a_state_that_an_earlier_release_could_read_keeps_its_codec(world):
    team(world, SLOW, tiled=False)
    assert status(world).codec == "q4"
    assert status(world).auto.fragments > 1


def test_a_restarted_leader_measures_anew(world):
    loops = team(world, SLOW / 2)
    before = status(world)
    world.brokers[0].kill()
    world.start_broker()
    world.clock.run(15)
    assert status(world).codec == before.codec
    assert status(world).auto.interval == pytest.approx(before.auto.interval, rel=0.4)
    assert over(world, 5, loops[0])[0] > 0.98


def test_a_worker_that_keeps_its_own_interval_beside_others_is_explained(world, caplog):
    team(world, FAST)
    Loop(world, "timed", given=Given(every_steps=40))
    world.clock.run(20)
    assert caplog.text.count("Call join() alike on every worker") == 1
