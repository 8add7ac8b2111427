"""A resumed run waits briefly for its workers, on the real cores with a hand-set clock."""

import numpy as np
import pytest
from simulation.world import Worker, World

from syncline.nodes.broker.leader.roster import RESUME_SECONDS
from syncline.nodes.worker.core import Model

ONES = {"w": np.ones(4, np.float32)}


def worker_of(world, rank, run, size):
    """Returns a function that pushes, and one that closes."""
    worker = Worker(world, f"rank {rank} of {run}", rank=rank, run=run)
    state = worker.do(worker.core.open("model", Model(ONES), {}, {"workers": size}))
    return lambda: worker.start(state.push(ONES)), lambda: worker.do(worker.core.close())


def seconds_until(world, pending):
    started = world.clock.now
    world.wait(pending, 100)
    return world.clock.now - started


@pytest.fixture
def world(tmp_path):
    with World(tmp_path) as world:
        push, close = worker_of(world.start_brokers(), 0, "first", 1)
        world.wait(push(), 1)
        close()
        yield world


@pytest.mark.parametrize("run", ["second", ""], ids=["launched", "started by hand"])
def test_its_first_version_has_every_worker(world, run):
    world.kill_brokers()
    world.start_brokers()
    first = worker_of(world, 0, run, 2)[0]()
    world.clock.run(RESUME_SECONDS - 5, lambda: first.done)
    assert "1 more of the resumed run's workers" in world.brokers[0].core.status().states[0].blocker
    second = worker_of(world, 1, run, 2)[0]()
    assert seconds_until(world, second) < 1 and world.wait(first, 1) == second.result


def test_it_goes_on_without_one_that_does_not_come_and_waits_only_once(world):
    push, _ = worker_of(world, 0, "second", 2)
    assert RESUME_SECONDS - 1 < seconds_until(world, push()) < RESUME_SECONDS + 3
    assert seconds_until(world, push()) < 1


@pytest.mark.parametrize(("run", "size"), [("second", 1), ("first", 2)], ids=["alone", "restarted"])
def test_nobody_waits_who_is_alone_or_only_restarted(world, run, size):
    assert seconds_until(world, worker_of(world, 0, run, size)[0]()) < 1
