"""No worker waits for itself. Every grace here outlasts the tests' timeouts, so a wait is a failure."""

import asyncio
import gc
import itertools
import sys
import textwrap
import weakref
from contextlib import ExitStack

import numpy as np
import pytest
from support.joining import in_background, serving, together

GRACE = 10_000


@pytest.fixture
def hub():
    with serving() as hub:
        yield hub


def zeros():
    return {"w": np.zeros(4, np.float32)}


def joined(hub, names, **options):
    models = {name: zeros() for name in names}
    options = {"workers": 2, "grace": GRACE} | options
    return models, {name: hub.join(models[name], name=name, **options) for name in names}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("closing", [("gd", "gd"), ("gd", "dg")], ids=["closed alike", "closed across"])
@pytest.mark.parametrize("stepping", [("gd", "dg"), ("gggd", "dddg"), ("g", "d")], ids="-".join)
def test_two_models_in_any_order_of_steps_and_closes_lose_no_step(hub, stepping, closing, overlap):
    def worker(rank):
        models, runs = joined(hub, "gd", rule="sum", overlap=overlap)
        for name in stepping[rank] * 5:
            models[name]["w"] += [1, 0.01, 0, 0]
            runs[name].step()
        for name in closing[rank]:
            runs[name].close()
        return models

    for models, name in itertools.product(together(worker), "gd"):
        steps = 5 * "".join(stepping).count(name)
        np.testing.assert_allclose(models[name]["w"], [steps, steps / 100, 0, 0], rtol=1e-4, atol=1e-5)
        assert hub.pull(name).weight == steps


def test_three_models_that_wait_in_a_circle_go_on(hub):
    def worker(rank):
        models, runs = joined(hub, "abc", rule="sum", workers=3)
        order = ("abc" * 2)[rank : rank + 3]
        for name in order * 3:
            models[name]["w"] += 1
            runs[name].step() if rank else runs[name].sync()
        for name in order:
            runs[name].close()
        return [models[name]["w"][0] for name in "abc"]

    np.testing.assert_allclose(together(worker, 3), 9, rtol=1e-6)


@pytest.mark.parametrize("every", [1, 100], ids=["synced across", "closed across"])
def test_a_deadlock_is_broken_without_a_round_of_one(hub, every):
    """Each worker's delta alone in a round would count in full, and the mean be twice too large."""

    def worker(rank):
        models, runs = joined(hub, "gd", every=every)
        for name in ("gd", "dg")[rank]:
            models[name]["w"] += [50, 1, 2, 3]
            runs[name].step()
        for name in ("gd", "dg")[rank]:
            runs[name].close()
        return [models[name]["w"] for name in "gd"]

    np.testing.assert_allclose(together(worker), np.broadcast_to([50, 1, 2, 3], (2, 2, 4)), rtol=1e-5)


def test_a_worker_that_runs_out_of_data_first_holds_up_neither_model(hub):
    def worker(rank):
        models, runs = joined(hub, "gd", codec="raw")
        with runs["g"], runs["d"]:
            for name in "gd" * (3, 9)[rank]:
                models[name]["w"] += 1
                runs[name].step()
        return [models[name]["w"][0] for name in "gd"]

    assert together(worker) == [[9, 9]] * 2


def test_models_synced_in_one_order_share_every_round(hub):
    def worker(rank):
        _, runs = joined(hub, "gd")
        with runs["g"], runs["d"]:
            return [(runs[name].step(), runs[name].samples) for name in "gd" * 20]

    assert together(worker) == [[(True, 2 * (1 + step // 2)) for step in range(40)]] * 2


def test_a_worker_whose_later_steps_come_too_late_for_the_others_is_told(hub, caplog):
    def worker(rank):
        models, runs = joined(hub, "gd")
        first, second = ("gd", "dg")[rank]
        runs[first].close()
        models[second]["w"] += 1
        runs[second].step()
        runs[second].close()

    together(worker)
    assert "Close runs in the same order" in caplog.text


def test_two_models_under_one_name_are_told_the_cause_and_do_not_wait(hub, caplog):
    with hub.join(zeros(), grace=GRACE) as first, hub.join(zeros()) as second:
        assert "Two different models need two names" in caplog.text
        for run in (first, second) * 2:
            run.step()
    assert hub.pull().weight == 4


def test_several_workers_of_one_process_share_every_round_in_silence(hub, caplog):
    def worker(rank):
        model = zeros()
        with hub.join(model, workers=3, codec="raw") as run:
            for _ in range(5):
                model["w"] += 3 * rank + 1
                run.step()
        return run.version, model["w"][0]

    np.testing.assert_allclose(together(worker, 3), [(5, 20)] * 3, rtol=1e-6)
    assert "names" not in caplog.text


def test_runs_that_one_thread_joined_and_others_step_share_every_round(hub):
    with ExitStack() as stack:
        runs = [stack.enter_context(hub.join(zeros(), workers=2, wait=False)) for _ in range(2)]
        assert together(lambda rank: [runs[rank].sync() for _ in range(3)]) == [[1, 2, 3]] * 2


def test_a_function_that_joined_and_raised_runs_again_without_its_earlier_self(hub):
    def train(fail):
        model = zeros()
        run = hub.join(model, every=2, grace=GRACE, codec="raw")
        for _ in range(3):
            model["w"] += 1
            run.step()
        if fail:
            raise KeyError
        run.close()
        return model["w"][0]

    with pytest.raises(KeyError) as kept_alive:  # as a notebook keeps the last traceback
        train(fail=True)
    assert train(fail=False) == 2 + 3
    assert len(hub.members()) == 1
    del kept_alive


@pytest.mark.parametrize("in_a_cycle", [False, True])
async def test_a_state_that_is_opened_again_does_not_wait_for_the_dropped_one(cluster, in_a_cycle):
    client = await cluster.client()
    for version in (1, 2, 3):
        holder = {"state": await client.open("model", zeros(), grace=GRACE)}
        holder["itself"] = holder if in_a_cycle else None
        assert await asyncio.wait_for(holder["state"].push(zeros()), 60) == version


async def test_an_observer_that_is_dropped_keeps_no_copy(cluster):
    client = await cluster.client()
    await client.publish("model", zeros())
    observer = await client.observe("model")
    copy = weakref.ref(observer._state)
    await observer.pull()
    del observer
    await client.status()
    gc.collect()
    assert copy() is None


def test_a_forked_child_that_joins_is_a_worker_of_its_own(hub):
    code = """
        import os, numpy, syncline
        model = {"w": numpy.zeros(1)}
        run = syncline.join(model, every=1, workers=2, codec="raw")
        if not (child := os.fork()):
            inherited, run = run, syncline.join(model := {"w": numpy.zeros(1)}, every=1)
        for _ in range(3):
            model["w"] += 3 if child else 1
            run.step()
        run.close()
        if not child:
            os._exit(0)
        print(run.version, model["w"][0], os.wait()[1])
    """
    with hub.start("-W", "ignore", "-c", textwrap.dedent(code)) as script:
        assert script.output() == "3 6.0 0\n"


class Interrupter:
    """Raises KeyboardInterrupt at one line, of syncline's or of any library under it."""

    def __init__(self, lines):
        self.left = lines

    def __call__(self, frame, event, argument):
        if event == "line" and frame.f_code.co_filename != __file__ and frame.f_code.co_name != "__del__":
            self.left -= 1
            if self.left == 0:
                raise KeyboardInterrupt
        return self


def interrupted_step(run, line):
    """Returns whether the step was long enough to be interrupted."""
    sys.settrace(interrupter := Interrupter(line))
    try:
        run.step()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return interrupter.left <= 0


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("codec", ["raw", "q4"])
def test_wherever_an_interrupt_lands_training_goes_on_and_no_step_is_lost(hub, codec, overlap):
    def worker():
        model = zeros()
        with hub.join(model, codec=codec, overlap=overlap) as run:
            for line in itertools.count(1):
                model["w"] += 1
                was_interrupted = interrupted_step(run, line)
                model["w"] += 10
                run.sync()
                assert model["w"][0] == pytest.approx(11 * line), f"line {line}"
                if not was_interrupted:
                    return line, run.samples

    lines, samples = in_background(worker).result(120)
    assert lines > 50 and lines - 20 < samples <= lines  # a step that was cut short at once is not counted


def test_an_interrupted_sync_keeps_the_other_workers_step_in_a_model_that_is_copied(hub):
    from sklearn.linear_model import SGDRegressor

    def estimator():
        model = SGDRegressor().partial_fit([[0.0]], [0.0])
        return model, hub.join(model, rule="sum", codec="raw", mode="async", wait=False)

    def worker():
        (model, run), (other, peer) = estimator(), in_background(estimator).result()
        with run, peer:
            for line in itertools.count(1):
                other.coef_ += 100
                in_background(peer.sync).result()
                model.coef_ += 1
                was_interrupted = interrupted_step(run, line)
                run.sync()
                assert model.coef_[0] == 101 * line, f"line {line}"
                if not was_interrupted:
                    return line

    assert in_background(worker).result(120) > 50
