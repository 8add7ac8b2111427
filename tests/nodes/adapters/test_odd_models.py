"""Models that are easy to misread, with the real libraries, and the tensors that stay each worker's own."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.linear_model import SGDRegressor
from support.joining import serving, together
from support.scripts import regression, train
from torch import nn
from torch.ao import quantization

import syncline

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")


@pytest.fixture
def hub():
    with serving() as hub:
        yield hub


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


# exclude=


def with_queue_and_mask(rank):
    model = nn.Sequential(regression(rank))
    model.register_buffer("queue", torch.eye(2)[rank])
    model[0].register_buffer("mask", torch.eye(2)[rank])
    model[0].register_buffer("frozen", torch.tensor([rank, -torch.inf]))
    return model


@pytest.mark.parametrize("how", ["exclude", "ddp"])
def test_a_queue_and_a_mask_stay_each_workers_own(hub, caplog, how):
    def worker(rank):
        model = with_queue_and_mask(rank)
        options = {"exclude": ["queue", "*.mask", "0.fr?zen"]} if how == "exclude" else {}
        if how == "ddp":
            names = ["queue", "0.mask", "0.frozen"]
            nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
        with hub.join(model, workers=2, **options) as run:
            model.queue = torch.eye(3)[rank]
            model[0].frozen[0] += 1
            train(model, torch.optim.SGD(model.parameters(), 0.01), run, 2, seed=rank)
        return model

    first, second = together(worker)
    assert (first.queue.tolist(), second.queue.tolist()) == ([1, 0, 0], [0, 1, 0])
    assert (first[0].mask.tolist(), second[0].mask.tolist()) == ([1, 0], [0, 1])
    assert torch.equal(first[0].weight, second[0].weight)
    assert sorted(hub.pull()) == ["0.bias", "0.weight"] and not caplog.text


def test_include_overrides_ddps_list_and_exclude_overrides_include(hub):
    model = with_queue_and_mask(0)
    model._ddp_params_and_buffers_to_ignore = ["queue"]
    hub.join(model, include=["queue", "0.*"], exclude=["0.mask", "0.frozen"]).close()
    assert sorted(hub.pull()) == ["0.bias", "0.weight", "queue"]


def test_an_excluded_head_may_differ_in_shape_and_takes_its_ties_with_it(hub):
    for outputs in (2, 3):
        model = nn.ModuleDict({"body": regression(outputs), "head": nn.Linear(1, outputs)})
        model["twin"] = model.head
        with hub.join(model, exclude="head") as run:
            run.step()
    assert sorted(hub.pull()) == ["body.bias", "body.weight"]


def test_arrays_and_estimators_can_exclude_too(hub):
    hub.join({"w": np.ones(2), "own": np.ones(1)}, exclude=["own"]).close()
    model = {"w": np.zeros(2), "own": np.zeros(5)}
    hub.join(model, exclude=["own"]).close()
    assert model["w"].all() and not model["own"].any()

    first, second = (SGDRegressor().partial_fit(np.eye(2), [target, 1]) for target in (1, 50))
    intercept = second.intercept_.copy()
    for estimator in (first, second):
        hub.join(estimator, name="estimator", exclude=["intercept_"]).close()
    assert (second.coef_ == first.coef_).all() and second.intercept_ == intercept != first.intercept_


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"exclude": ["mask"]}, r"'mask', which matches none.*'0.mask'"),
        ({"exclude": ["module.queue"]}, r"wrapper's prefix.*'queue'"),
        ({"include": ["teacher*"]}, r"include= has 'teacher\*'"),
        ({"exclude": [torch.ones(1)]}, "takes names"),
        ({"exclude": 3}, "takes names"),
        ({"exclude": ["*"]}, "no trainable"),
        ({"include": ["0.frozen"]}, "cannot be averaged"),
    ],
)
def test_a_pattern_that_cannot_be_meant_is_refused_even_alone(options, cause):
    with pytest.raises(syncline.UsageError, match=cause):
        syncline.join(with_queue_and_mask(0), **options)


# Tensors that change after join


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda model: setattr(model, "seen", torch.ones(5)), r"'seen'.*float32\[2\] to float32\[5\]"),
        (lambda model: model.seen.resize_(5000), r"'seen'.*float32\[2\] to float32\[5000\]"),
        (lambda model: setattr(model, "seen", model.seen.long()), r"'seen'.*to int64\[2\]"),
        (lambda model: model.update({"table": nn.Embedding(9, 2)}), r"'table.weight'.*to float32\[9, 2\]"),
        (lambda model: model.to(torch.bfloat16), "to bfloat16"),
    ],
)
def test_a_tensor_that_changes_its_form_after_join_is_named(hub, change, cause):
    model = nn.ModuleDict({"table": nn.Embedding(4, 2)})
    model.register_buffer("seen", torch.ones(2))
    with pytest.raises(syncline.MismatchError, match=cause) as raised, hub.join(model) as run:
        run.step()
        change(model)
        run.step()
    assert "changed after join()" in str(raised.value) and hub.pull().version == 1


@pytest.mark.parametrize("change", [{"w": np.ones(3)}, {"w": np.ones(2, np.float32)}, {"v": np.ones(2)}])
def test_an_array_that_changes_its_form_after_join_is_named(hub, change):
    model = {"w": np.ones(2)}
    with pytest.raises(syncline.MismatchError, match=r"after join\(\)"), hub.join(model) as run:
        model.update(change)
        run.step()


# Quantization


@pytest.mark.parametrize("backend, calibrated", [("x86", False), ("x86", True), ("qnnpack", False)])
def test_quantization_aware_training_trains(hub, caplog, backend, calibrated):
    def worker(rank):
        model = nn.Sequential(
            quantization.QuantStub(), nn.Linear(8, 4), nn.Linear(4, 1), quantization.DeQuantStub()
        )
        random = torch.Generator().manual_seed(0)  # the first ranges decide how fast it can learn
        for parameter in model.parameters():
            parameter.data.uniform_(-0.5, 0.5, generator=random)
        model.qconfig = quantization.get_default_qat_qconfig(backend)
        quantization.prepare_qat(model.train(), inplace=True)
        if calibrated:
            model(torch.randn(16, 8, generator=random))
        with hub.join(model, every=10, workers=2) as run:
            train(model, torch.optim.SGD(model.parameters(), 0.02), run, 100, seed=rank)
        return model

    first, second = together(worker)
    torch.testing.assert_close(list(first.parameters()), list(second.parameters()), rtol=0, atol=0)
    if calibrated:
        assert_same(first, second)
    # Ranges that had no values at join() stay with each worker, which is said.
    assert ["run one before join()" in text for text in caplog.messages] == [True] * (0 if calibrated else 2)
    assert (first[2].weight @ first[1].weight).mean() > 0.3  # on its way from 0 to 1


@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_a_frozen_torchao_base_joins_and_is_compared(hub, caplog, kind):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_, to_nf4

    def build(seed):
        torch.manual_seed(seed)
        base = nn.Linear(256, 64, bias=False).requires_grad_(False)
        if kind == "int8":
            quantize_(base, Int8WeightOnlyConfig())
        else:
            base.weight = nn.Parameter(to_nf4(base.weight.data), requires_grad=False)
        return nn.Sequential(base, nn.Linear(64, 1))

    model, fresh = build(0), build(0)
    with hub.join(model) as run:
        for _ in range(3):
            model[1].bias.data += 1
            run.step()
    hub.join(fresh).close()
    assert torch.equal(fresh[1].bias, model[1].bias) and sorted(hub.pull()) == ["1.bias", "1.weight"]
    assert not [record for record in caplog.records if record.name == "syncline"]
    with pytest.raises(syncline.MismatchError, match=r"0\.weight"):
        hub.join(build(1))
    model[0].weight.requires_grad_(True)
    with pytest.raises(syncline.UsageError, match=r"trains '0\.weight' as a \w+Tensor"):
        syncline.join(model)


# Complex numbers


def spectral(dtype=torch.complex64):
    model = nn.Module()
    model.w = nn.Parameter(torch.randn(3, 2, dtype=dtype))
    model.scalar = nn.Parameter(torch.randn((), dtype=dtype))
    model.tied = model.w
    model.register_buffer("basis", torch.randn(4, dtype=dtype))
    model.register_buffer("inverse", model.basis.conj())
    model.register_buffer("alone", torch.randn(2, 3, dtype=dtype).mH)
    model.register_buffer("negated", torch.randn(2, dtype=dtype).conj().imag)
    return model


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_tensors_and_conjugates_are_trained_exported_and_loaded(hub, tmp_path, dtype):
    def worker(rank):
        model = spectral(dtype)
        with hub.join(model, workers=2) as run:
            model.w.data += 2j * rank
            model.alone.fill_(2j * rank)
            run.step()
        return model

    model, other = together(worker)
    assert_same(model, other)
    assert (model.alone == 1j).all() and torch.equal(model.inverse, model.basis.conj())

    snapshot, loaded, exported = hub.pull(), spectral(dtype), spectral(dtype)
    assert np.array_equal(snapshot["tied"], model.w.detach().numpy()) and not snapshot["w"].flags.writeable
    snapshot.load_into(loaded)
    assert_same(loaded, model)

    command = ["export", "model", "-o", tmp_path / "out.safetensors", "--broker", hub.address]
    done = subprocess.run([sys.executable, "-m", "syncline.launch", *command], capture_output=True, text=True)
    exported.load_state_dict(load_file(tmp_path / "out.safetensors"))
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=1e-6, atol=0)
    assert ("rounded to complex64" in done.stderr) == (dtype == torch.complex128)


def test_a_state_that_stores_complex_numbers_as_plain_pairs_still_joins_and_loads(hub):
    hub.join({"w": np.float32([[1, 2], [3, 4]])}).close()  # as the first release defined it
    joined, loaded = nn.Module(), nn.Module()
    for model in (joined, loaded):
        model.w = nn.Parameter(torch.zeros(2, dtype=torch.complex64))
    hub.join(joined).close()
    hub.pull().load_into(loaded)
    assert joined.w.tolist() == loaded.w.tolist() == [1 + 2j, 3 + 4j]


def test_a_dict_may_hold_complex_arrays(hub):
    model, loaded = {"w": np.zeros((2, 2), np.complex128).T}, {"w": np.zeros((2, 2), np.complex64)}
    with hub.join(model, codec="raw") as run:
        model["w"][0] += 1j
        run.step()
    hub.pull().load_into(loaded)
    assert loaded["w"].tolist() == [[1j, 1j], [0, 0]]
