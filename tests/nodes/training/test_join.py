"""`join` on dicts of numpy arrays, against a real broker."""

import asyncio
import gc
import itertools
import logging
import subprocess
import sys
import textwrap
import threading
import time

import ml_dtypes
import numpy as np
import pytest
from support.joining import eventually, in_background, serving, together

import syncline


@pytest.fixture
def hub():
    with serving() as hub:
        yield hub


def zeros(size=4):
    return {"w": np.zeros(size, np.float32)}


def test_alone_the_script_trains_counts_and_says_so(caplog):
    model = zeros()
    with syncline.join(model, every=2, rule="diloco") as run:
        synced = []
        for _ in range(5):
            model["w"] += 1
            synced.append(run.step(samples=10, loss=0.5))
        assert (synced, run.version, run.samples) == ([False, True, False, True, False], 2, 40)
    assert (run.version, run.samples, model["w"][0]) == (3, 50, 5)
    assert "alone" in caplog.text


@pytest.mark.parametrize(
    "model, settings, cause",
    [
        (zeros(), {"codec": "q3"}, "q3"),
        (zeros(), {"evry": 3}, "evry"),
        ([1.0], {}, "list"),
        ({}, {}, "empty"),
        ({"w": [1.0]}, {}, "'w' is a list"),
        ({"w": np.frombuffer(bytes(8))}, {}, "'w' is read-only"),
        ({"w": np.array(["a"])}, {}, "'w'"),
        ({1: np.zeros(1)}, {}, "name"),
    ],
)
def test_alone_a_script_meets_the_errors_it_would_meet_in_a_run(model, settings, cause):
    with pytest.raises(syncline.UsageError, match=cause):
        syncline.join(model, **settings)


@pytest.mark.parametrize(
    "arguments", [{"samples": -1}, {"samples": float("nan")}, {"samples": None}, {"loss": np.ones(3)}]
)
def test_a_bad_step_is_refused_at_once_and_not_counted(arguments):
    with syncline.join(zeros(), every=9) as run:
        with pytest.raises(syncline.UsageError, match=next(iter(arguments))):
            run.step(**arguments)
        run.step(samples=np.uint8(200), loss=np.float32(1))
        run.step(samples=np.uint8(200))
    assert run.samples == 400


def test_a_configured_broker_that_is_unreachable_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("SYNCLINE_BROKER", f"ipc://{tmp_path}/s")
    monkeypatch.setenv("SYNCLINE_TIMEOUT", "0.3")
    with pytest.raises(syncline.UnreachableError):
        syncline.join(zeros())


def test_importing_syncline_and_joining_imports_no_framework():
    code = """
        import sys, numpy, syncline
        syncline.join({"w": numpy.zeros(1)}).close()
        print([name for name in ("torch", "sklearn", "transformers", "peft") if name in sys.modules])
    """
    assert subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], text=True) == "[]\n"


@pytest.mark.parametrize("overlap", [False, True])
def test_workers_end_on_the_mean_weighted_by_samples(hub, overlap):
    def worker(rank):
        model = zeros()
        array = model["w"]
        with hub.join(model, every=100, workers=2, codec="raw", overlap=overlap) as run:
            array += (1, 3)[rank]
            assert not run.step(samples=(1, 2)[rank])
        return array, run.version, run.samples

    for array, version, samples in together(worker):
        np.testing.assert_allclose(array, 7 / 3, rtol=1e-6)
        assert (version, samples) == (1, 3)


def test_the_codec_is_q4_unless_the_state_or_the_script_chose(hub, caplog):
    caplog.set_level(logging.INFO, "syncline")
    hub.join(zeros(), name="a").close()
    assert "q4" in caplog.text
    hub.join(zeros(), name="b", codec="q8").close()
    hub.join(zeros(), name="b").close()
    assert {state.name: state.codec[:2] for state in hub.status().states} == {"a": "q4", "b": "q8"}


@pytest.mark.parametrize("overlap", [False, True])
def test_workers_with_unequal_step_counts_all_end_on_the_exact_final_version(hub, overlap):
    def worker(rank):
        random = np.random.default_rng(rank)
        model = {"w": random.normal(size=1000).astype(np.float32)}
        with hub.join(model, every=3, workers=3, overlap=overlap) as run:
            for _ in range((4, 11, 20)[rank]):
                model["w"] += random.normal(size=1000)
                run.step(samples=2)
        return model["w"], run

    results = together(worker, 3)
    final = hub.pull()
    for array, run in results:
        assert np.array_equal(array, final["w"])
        assert (run.version, run.samples) == (final.version, 70)


def test_a_clean_exit_waits_for_a_late_starter(hub):
    early = zeros()
    closed = in_background(hub.join(early, workers=2, codec="raw").close)
    late = zeros()
    with hub.join(late) as run:
        late["w"] += 5
        run.step()
        assert not closed.done()
    closed.result(60)
    assert early["w"][0] == 5


def test_without_wait_a_worker_leaves_while_others_train(hub):
    with hub.join(zeros()):
        hub.join(zeros(), wait=False).close()
        hub.join(zeros()).close(wait=False)
        assert len(hub.members()) == 1


@pytest.mark.parametrize(
    "error, version", [(KeyError(), 0), (KeyboardInterrupt(), 0), (SystemExit(3), 0), (SystemExit(0), 1)]
)
def test_only_a_clean_exit_pushes_the_remaining_steps(hub, error, version):
    model = zeros()
    with pytest.raises(type(error)), hub.join(model, every=9) as run:
        model["w"] += 1
        run.step()
        raise error
    assert hub.pull().version == version
    assert hub.members() == []
    with pytest.raises(syncline.UsageError, match="closed"):
        run.step()


def test_joining_again_resumes_from_the_newest_version(hub):
    first, second = zeros(), zeros()
    with hub.join(first) as run:
        first["w"] += 2
        run.step(samples=7)
    with hub.join(second) as run:
        assert (run.version, run.samples, second["w"][0]) == (1, 7, 2)


@pytest.mark.parametrize("samples, mean", [(0, 2), (5, 3)])
def test_a_sync_with_no_step_counted_weighs_as_much_as_its_like_and_nothing_beside_samples(
    hub, samples, mean
):
    def worker(rank):
        model = zeros()
        with hub.join(model, every="1h", workers=2, codec="raw") as run:
            model["w"] += (1, 3)[rank]
            if rank and samples:
                run.step(samples)
            assert run.sync() == 1
        return model["w"][0], run.samples

    assert together(worker) == [(mean, samples)] * 2


def test_the_broker_hears_the_mean_of_the_finite_losses(hub):
    with hub.join(zeros(), every=3) as run:
        for loss in (1.0, float("inf"), 3.0):
            run.step(loss=loss)
        assert hub.state().loss == 2


def test_a_refused_delta_names_the_tensor_and_its_samples_go_with_the_next(hub):
    model = zeros()
    with hub.join(model) as run:
        model["w"][2] = np.nan
        with pytest.raises(syncline.Error, match="'w'"):
            run.step(samples=5)
        model["w"][:] = 1
        run.step(samples=5)
    assert (run.samples, hub.pull()["w"].tolist()) == (10, [1] * 4)


def test_a_worker_that_slept_drops_its_delta_and_loads_the_newest(hub, caplog):
    sleeper, other = zeros(), zeros()
    with hub.join(sleeper, grace=0.05, codec="raw") as slept:
        with hub.join(other, wait=False) as run:
            for _ in range(20):
                other["w"] += 1
                run.step()
        sleeper["w"] -= 1000
        slept.step()
        assert sleeper["w"][0] == 20
    assert "behind" in caplog.text


def test_a_model_that_differs_is_refused_naming_the_tensor(hub):
    with hub.join(zeros(4)):
        with pytest.raises(syncline.MismatchError, match=r"(?s)w.*\[4\].*\[5\]"):
            hub.join(zeros(5))
        assert len(hub.members()) == 1


def test_arrays_that_the_loop_rebinds_are_followed(hub):
    model = {"w": np.zeros(2), "bias": np.zeros(())}
    with hub.join(model, codec="raw") as run:
        for _ in range(3):
            model["w"], model["bias"] = model["w"] + 1, model["bias"] + 2
            run.step()
    final = hub.pull()
    assert (final["w"].tolist(), final["bias"], model["bias"].shape) == ([3, 3], 6, ())


@pytest.mark.parametrize("codec", ["raw", "q4"])
def test_any_memory_order_is_written_back_into_the_callers_array(hub, codec):
    pattern = np.arange(12.0).reshape(3, 4)

    def worker(rank):
        wide = np.zeros((3, 8), np.float32)
        model = {"fortran": np.zeros((3, 4), order="F"), "even": wide[:, ::2], "odd": wide[::-1, 1::2]}
        model["big-endian"] = np.zeros((3, 4), ">f4")
        arrays = list(model.values())
        with hub.join(model, workers=2, codec=codec) as run:
            for array in arrays:
                array += pattern * 2 * rank
            for _ in range(4):
                run.step()
        return arrays

    for array in itertools.chain(*together(worker)):
        np.testing.assert_allclose(array, pattern, atol=0.02)


def test_an_array_under_two_names_is_applied_once(hub):
    def worker(rank):
        shared = np.zeros(4, np.float32)
        with hub.join({"embedding": shared, "head": shared}, workers=2) as run:
            shared += 14 * rank
            run.step()
            return shared.copy()

    np.testing.assert_allclose(together(worker), 7, rtol=1e-6)
    assert sorted(hub.pull()) == ["embedding", "head"] and hub.state().bytes == 4 * 4


def test_overlapping_views_are_refused_since_a_patch_would_land_twice():
    square = np.zeros((3, 3))
    with pytest.raises(syncline.UsageError, match="'decoder' and 'encoder'"):
        syncline.join({"encoder": square, "decoder": square.T})


def test_a_snapshot_loads_into_a_dict_wholly_or_not_at_all(hub):
    hub.join({"a": np.ones(2, ml_dtypes.bfloat16), "b": np.arange(3)}).close()
    snapshot = hub.pull()
    for wrong in ({"b": np.zeros(4, int)}, {"b": np.zeros(3)}, {}):
        model = {"a": np.zeros(2), **wrong}
        with pytest.raises(syncline.MismatchError, match="'b'"):
            snapshot.load_into(model)
        assert not model["a"].any()
    model["b"] = np.zeros(3, int)
    snapshot.load_into(model)
    assert (model["a"].tolist(), model["b"].tolist()) == ([1, 1], [0, 1, 2])


def test_with_overlap_training_goes_on_while_a_sync_travels_and_no_step_is_lost(hub):
    model, other = zeros(), zeros()
    with hub.join(model, every="1h", workers=2, rule="sum", codec="raw", wait=False) as peer:
        run = hub.join(other, every=10**6, overlap=True)
        for _ in range(10**6 - 1):
            run.step()
        other["w"] += 1
        assert run.step()  # returns although the round cannot close without the peer
        other["w"] += 10
        assert not run.step() and run.version == 0

        model["w"] += 100
        peer.sync()
        eventually(lambda: not run.step() and run.version == 1)
        assert other["w"][0] == 111
    run.close()
    assert hub.pull()["w"][0] == 111


def test_with_overlap_sync_still_returns_with_everything_committed(hub):
    model = zeros()
    with hub.join(model, every=2, overlap=True, codec="raw") as run:
        for _ in range(3):
            model["w"] += 1
            run.step()
        assert (run.sync(), run.samples, hub.pull()["w"][0]) == (2, 3, 3)


def test_by_time_a_slow_worker_adds_its_share_to_every_round(hub):
    start = threading.Barrier(2)

    def worker(rank):
        model, counts = zeros(), [0]
        with hub.join(model, every="100ms", workers=2, codec="raw") as run:
            start.wait()
            while run.version < 3:
                time.sleep(0.04 * rank)
                model["w"] += counts[-1] == 0 and rank  # once a round, and only the slow worker
                counts[-1] += 1
                if run.step():
                    counts.append(0)
        return np.array(counts[:3])

    fast, slow = together(worker)
    assert fast.sum() > 3 * slow.sum()
    final = hub.pull()
    assert final.weight == fast.sum() + slow.sum()
    np.testing.assert_allclose(final["w"], (slow / (fast + slow)).sum(), rtol=1e-5)


@pytest.mark.parametrize("overlap", [False, True])
def test_stop_makes_an_endless_loop_flush_and_exit_with_zero(tmp_path, overlap):
    model, steps = zeros(), 0
    with serving(tmp_path) as hub:
        with pytest.raises(SystemExit) as exit, hub.join(model, every=7, codec="raw", overlap=overlap) as run:
            while True:
                model["w"] += 1
                steps += 1
                run.step()
                if steps == 10:
                    stopped = in_background(hub.stop)
        stopped.result(60)
    assert exit.value.code == 0
    with serving(tmp_path) as hub:
        final = hub.pull()
    assert final.weight == final["w"][0] == steps


async def test_a_notebook_cell_run_twice_inside_an_event_loop_leaves_no_ghost(hub):
    async def members():
        return len(await asyncio.to_thread(hub.members))

    model = zeros()
    first = hub.join(model)
    run = hub.join(model)  # the same model again
    assert await members() == 1
    with pytest.raises(syncline.UsageError, match="closed"):
        first.step()

    run = hub.join(zeros())  # the cell rebuilt the model, and dropped the old run
    gc.collect()
    assert await members() == 1
    assert run.step() and run.version == 1
    run.close()
    assert await members() == 0


def test_a_forked_child_leaves_its_parents_run_alone(hub):
    code = """
        import os, sys, numpy, syncline
        model = {"w": numpy.zeros(1)}
        with syncline.join(model, every=2) as run:
            model["w"] += 1
            run.step()
            if not os.fork():
                try:
                    run.step()
                except syncline.UsageError as error:
                    print(error)
                sys.exit(0)
            print("child", os.wait()[1])
            run.step()
        print("samples", run.samples)
    """
    with hub.start("-W", "ignore", "-c", textwrap.dedent(code)) as script:
        output = script.output()
    assert "forked child" in output and "child 0\nsamples 2\n" in output


def test_a_script_that_never_closes_its_run_still_ends_and_leaves(hub):
    code = "import numpy, syncline; run = syncline.join({'w': numpy.zeros(1)}, every=1); run.step()"
    with hub.start("-c", code) as script:
        script.output()
    assert (hub.state().version, hub.members()) == (1, [])
