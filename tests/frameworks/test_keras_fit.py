"""`attach` on the real Keras, with each of its two backends, in real processes."""

import pytest
from support import ROOT
from support.attached import EXACT, Stage, agreed, history, last_logged
from support.joining import serving
from support.nursery import nursery


@pytest.fixture(scope="module", params=["torch", "jax"])
def imported(request, tmp_path_factory):
    modules = "keras", "syncline.nodes.trainers.keras_fit"
    with nursery(tmp_path_factory.mktemp("logs"), *modules, KERAS_BACKEND=request.param) as started:
        yield started


@pytest.fixture
def stage(imported, tmp_path):
    with imported.tidy():
        yield Stage(imported, "with_keras.py", tmp_path)


def test_two_workers_of_which_one_is_killed_stop_early_and_end_with_the_best_weights(stage):
    """The held-out targets are the wrong way round, so an early epoch is the best."""
    with serving() as hub:
        steady, restarted = stage.with_a_restart(hub, early=1, sign=-1, epochs=30)
        epochs = len(agreed("epochs", steady, restarted))
        assert 3 <= epochs < 30 and hub.pull().weight == 24 * epochs
        assert "val_loss" in history(hub).names
    stage.require_each_sample(96, times=epochs)
    assert steady["weights"] == restarted["weights"] == steady["saved"]


def test_one_worker_matches_plain_keras(stage):
    plain = stage.start(None, cwd=stage.folder / "plain", arrays=True)
    with serving() as hub:
        attached = stage.start(hub, options=EXACT, arrays=True).result()
        assert hub.pull().weight == 3 * 72
    assert attached == plain.result()


def test_the_example_learns_on_two_workers(stage, imported):
    with serving() as hub:
        where = {"cwd": stage.folder, "hub": hub, "workers": 2}
        for worker in [
            imported.start(ROOT / "examples/keras_mlp.py", rank=rank, **where) for rank in range(2)
        ]:
            worker.output()
        assert last_logged(hub, "val_accuracy") > 0.25 and (stage.folder / "mlp.keras").exists()


def test_a_worker_without_a_step_in_an_epoch_still_holds_its_meeting(stage):
    """An epoch is one step."""
    with serving() as hub:
        workers = [
            stage.start(hub, rank, 2, size=4, early=1, sign=-1, epochs=20, options=EXACT) for rank in range(2)
        ]
        first, second = [worker.result() for worker in workers]
    assert 3 <= len(agreed("epochs", first, second)) == len(first["rates"] + second["rates"]) < 20
    assert first["weights"] == second["weights"] == first["saved"]
    assert abs(len(first["epochs"]) - len(second["epochs"])) <= 1, "the first may pass before both have begun"


def test_a_generator_is_trained_once_and_a_second_fit_gets_a_state_of_its_own(stage):
    with serving() as hub:
        worker = stage.start(hub, in_stages=True)
        assert "has run out" in worker.output() and "'model-2'" in worker.said
        assert (hub.pull("model").weight, hub.pull("model-2").weight) == (5, 2 * 96)
