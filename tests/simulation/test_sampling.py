"""What the sampler promises about time, with the real timeouts. The model counts its samples."""

import logging
from functools import partial

import numpy as np
import pytest
from support.loaders import steps_of

from simulation.script import Script, host_scripts
from simulation.world import Worker, World
from syncline import join
from syncline.protocol.frames import decode
from syncline.protocol.messages import Draw

SIZE = 1501
EPOCHS = 2


@pytest.fixture
def world(tmp_path, caplog):
    caplog.set_level(logging.ERROR, "syncline")
    with World(tmp_path).start_brokers() as world:
        host_scripts(world)
        yield world


class Trainee:
    """`seconds` gives the length of each step by its number, or None to leave."""

    def __init__(self, world, seconds, size=SIZE, ahead=0, **ways):
        self.worker = Worker(world, f"worker{world.clock.random.random()}")
        self.model = {name: np.zeros(size, np.float32) for name in "abc"}
        self.steps = 0
        self.drawing_seconds = []
        self.last_step_ended = 0.0
        self._script = Script(world, self.worker, lambda: None)
        self.outcome = self.worker.follow(self._script.play(partial(self._main, seconds, size, ahead, ways)))

    def _main(self, seconds, size, ahead, ways):
        ways = ways if ways.get("auto") else {"every": "1s"} | ways
        run = join(self.model, broker="simulated", rule="sum", codec="raw", **ways)
        try:
            asked = self.worker.now()
            for step in steps_of(run.sampler(size, 2, epochs=EPOCHS), ahead):
                self.drawing_seconds.append(self.worker.now() - asked)
                if (length := seconds(self.steps)) is None:
                    break
                self._script.wait(length)
                for counts in self.model.values():
                    counts[step] += 1
                self.steps += 1
                self.last_step_ended = self.worker.now()
                run.step(len(step))
                asked = self.worker.now()
            run.close()
        finally:
            run._leave()

    @property
    def counts(self):
        return set(np.concatenate(list(self.model.values())).tolist())


def finish(world, *trainees, seconds=100):
    assert world.clock.run(seconds, lambda: all(trainee.outcome.done for trainee in trainees))


@pytest.mark.parametrize("ahead", [0, 4])
@pytest.mark.parametrize("ways", [{}, {"overlap": True}, {"mode": "async"}], ids=str)
def test_unequal_workers_that_come_go_and_die_count_each_sample_once_and_end_together(world, ways, ahead):
    start = partial(Trainee, world, ahead=ahead, **ways)
    staying = [start(lambda _: 0.01), start(lambda _: 0.1)]
    leaving, dying = start(lambda step: 0.02 if step < 60 else None), start(lambda _: 0.03)
    world.clock.run(2.5)
    dying.worker.kill()
    world.clock.run(2)
    world.brokers[0].kill(power_cut=True)
    world.clock.run(0.5)
    world.start_broker()
    staying.append(start(lambda _: 0.04))
    finish(world, leaving, *staying)
    assert [trainee.counts for trainee in [leaving, *staying]] == [{EPOCHS}] * 4
    assert staying[0].steps > 5 * staying[1].steps and staying[2].steps > 0 and dying.steps > 0
    ends = [trainee.last_step_ended for trainee in staying]
    assert max(ends) - min(ends) < 1


@pytest.mark.parametrize("ways", [{"fragments": 3}, {"auto": True}], ids=str)
def test_fragments_and_auto_end_together_too(world, ways):
    trainees = [Trainee(world, lambda _, s=seconds: s, ahead=2, **ways) for seconds in (0.01, 0.03, 0.2)]
    finish(world, *trainees)
    assert sum(trainee.steps for trainee in trainees) == EPOCHS * 751
    assert world.brokers[0].core.leader.states["model"].record.weight == EPOCHS * SIZE
    ends = [trainee.last_step_ended for trainee in trainees]
    assert max(ends) - min(ends) < 1


def test_a_step_neither_waits_for_its_batch_nor_asks_for_it(world):
    draws = []

    def tap(pipe, frame):
        draws.append(isinstance(decode(frame), Draw))
        return [frame]

    world.network.tap = tap
    trainees = [Trainee(world, lambda _: 0.01, every="2s") for _ in range(2)]
    finish(world, *trainees)
    waits = [seconds > 0 for trainee in trainees for seconds in trainee.drawing_seconds]
    assert len(waits) == 1502 and sum(waits) < 15 and sum(draws) < 75


def test_the_batches_of_a_worker_that_hangs_go_to_the_others_and_its_delta_is_dropped(world):
    hanging = Trainee(world, lambda step: 500 if step == 3 else 0.01, size=101, grace=20)
    other = Trainee(world, lambda _: 0.01, size=101, wait=False)
    finish(world, other, seconds=45)
    assert other.counts == {EPOCHS}
    finish(world, hanging, seconds=500)
    assert hanging.counts == {EPOCHS}


def test_workers_whose_steps_outlast_the_grace_do_not_rob_each_other_for_ever(world):
    trainees = [Trainee(world, lambda _: 100, size=5, grace=1) for _ in range(4)]
    finish(world, *trainees, seconds=1500)
    assert world.brokers[0].core.leader.states["model"].record.position.stretches == ((0, 10),)


def test_a_restarted_leader_leaves_each_worker_its_batches(world):
    early, cut_off = (Trainee(world, lambda _: 0.01) for _ in range(2))
    world.clock.run(1.5)
    world.brokers[0].kill()
    world.network.partition(cut_off.worker.name, None, 5)
    world.start_broker()
    finish(world, early, cut_off)
    assert early.steps + cut_off.steps == EPOCHS * 751 and early.counts == {EPOCHS}
