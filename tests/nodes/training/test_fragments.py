"""`fragments=` and `auto=True` as a script meets them, over real sockets."""

import logging
import shutil
import threading

import ml_dtypes
import numpy as np
import pytest
import torch
from sklearn.neural_network import MLPRegressor
from support import ROOT
from support.joining import eventually, in_background, serving, together
from support.scripts import Lookahead, Masters, network, train
from torch import nn

import syncline
from syncline.nodes.adapters import pytorch
from syncline.nodes.training import join as join_module
from syncline.protocol.fragments import Fragments
from syncline.protocol.layout import Layout, TensorSpec
from syncline.protocol.messages import Fragment


@pytest.fixture
def hub():
    with serving() as hub:
        yield hub


def zeros(tensors=6, dtype=np.float32):
    return {f"w{index}": np.zeros((8, 20), dtype) for index in range(tensors)}


STEP = (np.arange(160).reshape(8, 20) % 7 - 3) / 4  # every sum of these is exact, in bfloat16 too


def add_steps(model, run, steps, factor=1, samples=1):
    began = []
    for _ in range(steps):
        for array in model.values():
            array += (factor * STEP).astype(array.dtype)
        began.append(run.step(samples))
    return began


def assert_all(model, expected, tolerance=1e-4):
    for array in model.values():
        np.testing.assert_allclose(array.astype(float), expected, atol=tolerance)


@pytest.mark.parametrize("count", [2, 5, 8])
def test_every_fragment_of_a_gpt_loads_every_shard_alike(count):
    layer = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (768,), (2304,), (3072,)]
    specs = [TensorSpec(f"{n}.{i}", "float32", shape) for n in range(12) for i, shape in enumerate(layer)]
    fragments = Fragments(Layout(specs, 4, tiled=True))
    parts = [fragments.tensors(Fragment(index, count)) for index in range(count)]
    assert sorted(tensor for part in parts for tensor in part) == list(range(len(specs)))
    assert fragments.loads(count).max() < 1.1 * fragments.loads(count).mean()


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("codec", ["raw", "q4", "n2"])
def test_each_step_and_each_sample_counts_once_in_every_tensor(hub, codec, dtype):
    def worker(rank):
        model = zeros(dtype=dtype)
        with hub.join(model, every=7, fragments=3, codec=codec, workers=2) as run:
            began = add_steps(model, run, 16, factor=1 + rank, samples=1 + 2 * rank)
        return model, began, run.samples

    for model, began, samples in together(worker):
        assert [step for step, synced in enumerate(began, 1) if synced] == [2, 4, 7, 9, 11, 14, 16]
        assert samples == 16 * 4
        assert_all(model, 16 * STEP * (1 * 1 + 2 * 3) / 4, 1e-4 if dtype is np.float32 else 0.25)
        assert model["w0"].tobytes() == hub.pull()["w0"].tobytes()


def test_a_fragment_weighs_the_samples_since_it_last_left(hub):
    def worker(rank):
        model = zeros(2)
        with hub.join(model, every=2, fragments=2, codec="raw", workers=2) as run:
            for samples in [(1, 1), (5, 1)][rank]:
                add_steps(model, run, 1, factor=rank, samples=samples)
            eventually(lambda: hub.state().version == 2)
            pulled = hub.pull()
            barrier.wait()
        return pulled

    barrier = threading.Barrier(2)
    pulled, _ = together(worker)
    np.testing.assert_allclose(pulled["w0"], STEP * 5 / 6, atol=1e-6)
    np.testing.assert_allclose(pulled["w1"], 2 * STEP * 6 / 8, atol=1e-6)
    assert pulled.weight == 8


def test_a_fragment_neither_reads_nor_writes_the_other_arrays(hub):
    model = zeros(3)
    with hub.join(model, every=30, fragments=3, codec="raw") as run:
        model["w0"] += 1
        model["w1"][:] = model["w2"][:] = np.nan  # the broker would refuse these
        for _ in range(10):
            run.step()
        eventually(lambda: run._state.base.can_land)
        run.step()
        assert run.version == 1
        assert np.isnan(model["w1"]).all()
        assert [float(array.mean()) for array in hub.pull().values()] == [1, 0, 0]
        model["w1"][:] = model["w2"][:] = 0


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("device", ["a view that must be copied", pytest.param("cuda", marks=needs_gpu)])
def test_only_a_fragments_own_tensors_are_copied_to_and_from_the_device(hub, monkeypatch, device):
    def away(tensor):
        return tensor.cuda() if device == "cuda" else torch._neg_view(tensor)

    model = nn.ParameterList(nn.Parameter(away(torch.zeros(4, 4))) for _ in range(4))
    copied = []
    copy_all = pytorch.copy_all
    with hub.join(model, every=4, fragments=4, codec="raw") as run, monkeypatch.context() as patched:
        patched.setattr(pytorch, "copy_all", lambda *pair: (copied.append([*pair[0]]), copy_all(*pair)))
        for _ in range(4):
            for weight in model:
                weight.data += 1
            run.step()
    assert copied == [[name] for name in "0001112223"]  # to send it, to land it, and back
    assert all(weight.eq(4).all() for weight in model)


def test_training_goes_on_while_the_round_waits_for_another_worker(hub):
    ours, theirs = zeros(), zeros()
    with hub.join(ours, every="1h", fragments=3, workers=2, codec="raw") as run:
        run._pacer.cadence._deadline = 0  # as when the first third of the hour has passed
        assert add_steps(ours, run, 50) == [True] + [False] * 49
        assert run.version == 0

        def other():
            with hub.join(theirs, every=10**6, fragments=3) as late:
                add_steps(theirs, late, 50)

        finished = in_background(other)
    finished.result(60)
    assert run.samples == 100
    assert ours["w0"].tobytes() == theirs["w0"].tobytes()


def test_sync_takes_the_whole_model_at_once(hub):
    def worker(rank):
        model = zeros()
        with hub.join(model, every=6, fragments=3, codec="raw", workers=2) as run:
            add_steps(model, run, 3, factor=1 + rank)
            assert run.sync() == 2
            assert_all(model, 4.5 * STEP)
            assert run.samples == 6
            add_steps(model, run, 6, factor=1 + rank)
        assert_all(model, 13.5 * STEP)

    together(worker)


def test_workers_that_cut_the_model_differently_or_not_at_all_end_alike(hub):
    def worker(rank):
        model = zeros()
        with hub.join(model, every=6, fragments=1 + rank, workers=3) as run:
            add_steps(model, run, 18)
        return model["w3"].tobytes(), run.samples

    assert set(together(worker, 3)) == {(hub.pull()["w3"].tobytes(), 54)}


@pytest.mark.parametrize(("every", "tensors", "syncs"), [(2, 6, 12), (6, 2, 4), (6, 1, 2)])
def test_there_are_no_more_fragments_than_steps_or_tensors(hub, every, tensors, syncs):
    model = zeros(tensors)
    with hub.join(model, every=every, fragments=5) as run:
        assert sum(add_steps(model, run, 12)) == syncs
    assert_all(model, 12 * STEP)


@pytest.mark.parametrize("how", [{"fragments": 0}, {"fragments": 2.5}, {"fragments": 65}, {"auto": "yes"}])
def test_a_bad_setting_is_refused_even_without_a_broker(how):
    with pytest.raises(syncline.UsageError, match=f"{next(iter(how))} is"):
        syncline.join(zeros(), **how)


@pytest.mark.parametrize("how", [{"every": 4, "fragments": 4}, {"auto": True}], ids=["fragments", "auto"])
@pytest.mark.parametrize("make", [Masters, Lookahead])
def test_an_optimizers_copies_follow_and_no_check_cries_wolf(hub, caplog, make, how):
    def worker(rank):
        model = network(0)
        optimizer = make(model)
        with syncline.join(model, optimizer, broker=hub.address, workers=2, **how) as run:
            train(model, optimizer, run, 150, seed=rank)
        return torch.cat([weight.flatten() for weight in model.parameters()])

    assert torch.equal(*together(worker))
    assert [text for text in caplog.messages if "rounds do not wait" not in text] == []


def test_a_copy_that_undoes_fragments_is_reported(hub, caplog):
    def worker(rank):
        model = network(0)
        with hub.join(model, every=8, fragments=2, workers=2) as run:
            train(model, Masters(model), run, 100, seed=rank, half=rank)

    together(worker)
    assert caplog.text.count("Syncs are being undone") == 2


def test_a_scikit_learn_network_syncs_in_fragments(hub):
    def worker(rank):
        x = np.random.default_rng(rank).normal(size=(2000, 3))
        model = MLPRegressor(hidden_layer_sizes=(8,), learning_rate_init=0.02, random_state=rank)
        with hub.join(model, every=4, fragments=2, workers=2) as run:
            for batch in np.split(x, 100):
                model.partial_fit(batch, batch[:, 0] - batch[:, 1])
                run.step(20)
        return model.score(x, x[:, 0] - x[:, 1]), model.coefs_[0].tobytes()

    (score, ours), (_, theirs) = together(worker)
    assert score > 0.95
    assert ours == theirs


# auto


def test_auto_shows_its_choices_and_loses_no_step(hub, caplog):
    caplog.set_level(logging.INFO, "syncline")
    model = zeros()
    steps = 0
    with syncline.join(model, auto=True, rule="mean", broker=hub.address) as run:
        while "auto: a sync every" not in caplog.text:
            steps += len(add_steps(model, run, 1, factor=2**-10))
        state = hub.state()
    assert state.auto.fragments >= 1 and state.auto.interval > 0 and state.auto.limit
    assert state.codec in ("n2", "n3", "q4", "q8")
    assert 0 < state.workers[0].training_share < 1
    assert run.samples == steps
    assert_all(model, steps * STEP * 2**-10, steps * 1e-7)


def test_auto_keeps_what_is_given_even_if_that_is_the_default(hub):
    model = zeros()
    with syncline.join(
        model, auto=True, every=5, overlap=False, fragments=1, codec="q4", rule="mean", broker=hub.address
    ) as run:
        for round_ in range(1, 9):
            add_steps(model, run, 5)
            assert run.version == round_
        state = hub.state()
    assert (state.rule, state.codec, state.auto.fragments, state.auto.overlap) == ("mean", "q4", 1, False)


def test_auto_adds_a_closing_delta_without_isos_momentum(hub):
    model = zeros(1)
    with hub.join(model, auto=True, every=4, overlap=False, rule="iso", codec="raw") as run:
        add_steps(model, run, 14)
        before = model["w0"].copy()
    assert not np.allclose(before, 14 * STEP, atol=0.1)
    np.testing.assert_allclose(model["w0"], before, atol=1e-4)


@pytest.mark.parametrize("how", [{"auto": True}, {"every": 2, "fragments": 2}], ids=["auto", "fragments"])
def test_a_directory_of_format_1_is_resumed_with_its_own_rule_and_codec(tmp_path, how):
    with serving(shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "store")) as hub:
        before = hub.pull("rounds")
        model = {name: array.copy() for name, array in before.items()}
        with syncline.join(model, name="rounds", broker=hub.address, **how) as run:
            while run.version < before.version + 6:
                model["w"] += 0.001
                run.step()
            state = next(state for state in hub.status().states if state.name == "rounds")
        assert (state.rule, state.codec) == ("diloco", "q4")
        assert model["w"].tobytes() == hub.pull("rounds")["w"].tobytes() != before["w"].tobytes()


def test_alone_auto_syncs_with_nobody():
    with syncline.join(model := zeros(), auto=True) as run:
        add_steps(model, run, 20)
    assert (run.version, run.samples) == (1, 20)
    assert_all(model, 20 * STEP)


def test_plain_join_keeps_its_defaults_and_mentions_auto_once(hub, caplog):
    caplog.set_level(logging.INFO, "syncline")
    join_module._mention_auto.cache_clear()
    for name in "ab":
        syncline.join(zeros(), name=name, broker=hub.address).close()
    assert caplog.text.count("auto=True") == 1
    assert {(state.rule, state.codec, state.auto) for state in hub.status().states} == {("mean", "q4", None)}
