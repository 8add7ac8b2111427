"""`join` on PyTorch models. With a GPU, tests that take `device` run on it too."""

import copy
import subprocess
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.joining import eventually, serving, together
from torch import nn

import syncline
from syncline.nodes.adapters.detect import adapt

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def hub():
    with serving() as hub:
        yield hub


def holder(buffers=(), **tensors):
    model = nn.Module()
    for name, tensor in tensors.items():
        if name in buffers:
            model.register_buffer(name, tensor)
        else:
            model.register_parameter(name, nn.Parameter(tensor))
    return model


def convnet():
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2))


def tied_model():
    model = nn.ModuleDict({"embedding": nn.Embedding(50, 8), "head": nn.Linear(8, 50, bias=False)})
    model.head.weight = model.embedding.weight
    return model


def train(model, run, steps, seed=0):
    device = next(model.parameters()).device
    random = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        loss = model(torch.randn(8, 2, 4, 4, generator=random).to(device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.step(samples=8, loss=loss)


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0, check_device=False)


def export(hub, path):
    command = ["export", "model", "-o", path, "--broker", hub.address]
    subprocess.run([sys.executable, "-m", "syncline.launch", *command], check=True)
    return load_file(path)


def test_optimizer_scheduler_scaler_and_clipping_train_as_they_would_without_join(hub, device):
    start = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
    x = torch.randn(16, 4, device=device)

    def fit(model, after_step):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
        scaler = torch.amp.GradScaler(device, init_scale=2.0**18)  # high enough to overflow at first
        for _ in range(12):
            with torch.autocast(device, torch.float16):
                loss = (model(x).float() - x[:, :1]).square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            after_step(16, loss)
        assert scaler.get_scale() < 2.0**18
        return model

    expected, model = fit(copy.deepcopy(start), lambda *_: None), copy.deepcopy(start)
    with hub.join(model, every=2, codec="raw") as run:
        fit(model, run.step)
    assert run.version == 6 and not torch.allclose(model[0].weight, start[0].weight, atol=0.01)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("overlap", [False, True])
def test_the_export_in_a_fresh_model_gives_a_closed_workers_outputs(hub, device, tmp_path, overlap):
    models = [convnet().to(device, memory_format=torch.channels_last), convnet()]

    def worker(rank):
        with hub.join(models[rank], every=2, workers=2, overlap=overlap) as run:
            train(models[rank], run, steps=5 + 2 * rank, seed=rank)

    together(worker)
    exported, loaded = convnet().eval(), convnet().to(device)
    exported.load_state_dict(export(hub, tmp_path / "model.safetensors"))
    hub.pull().load_into(loaded)
    for model in (*models, loaded):
        assert_same(model, exported)
    x = torch.randn(5, 2, 4, 4)
    assert torch.equal(exported(x), models[1].eval()(x))
    assert exported[1].num_batches_tracked == 7 and exported[1].running_mean.any()
    assert models[0][0].weight.is_contiguous(memory_format=torch.channels_last)


def test_a_batchnorm_variance_is_averaged_not_extrapolated(hub, device):
    def worker(rank):
        model = nn.BatchNorm1d(3).to(device)
        with hub.join(model, workers=2, rule="diloco", codec="q2") as run:
            model.running_var.fill_(0.1)
            run.step()
            return model.running_var.tolist()

    np.testing.assert_allclose(together(worker), 0.1, rtol=1e-6)


@pytest.mark.parametrize("codec", ["raw", "bf16", "f16", "q16", "q8", "q4", "q2", "topk", "n2", "n3"])
def test_odd_shapes_and_every_dtype_are_kept_and_integers_are_exact(hub, device, codec):
    floats = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64)

    def build(fill):
        tensors = {
            f"{dtype}{shape}".replace(".", ""): torch.full(shape, fill, dtype=dtype)
            for dtype in floats
            for shape in [(), (0,), (3, 0), (1,)]
        }
        counters = {"count": torch.tensor(0), "mask": torch.tensor([False, False])}
        return holder(counters, **tensors, **counters).to(device)

    model, fresh = build(1.0), build(9.0)
    with hub.join(model, codec=codec) as run:
        run.step()
        model.count.fill_(2**53 + 1)
        model.mask[1] = True
        run.step()
    hub.join(fresh).close()
    assert_same(model, fresh)
    assert all((parameter == 1).all() for parameter in fresh.parameters())
    assert (fresh.count.item(), fresh.mask.tolist()) == (2**53 + 1, [False, True])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("codec, overlap", [("raw", False), ("raw", True), ("q4", False), ("q4", True)])
def test_a_half_precision_model_loses_no_progress_to_casting(hub, device, dtype, codec, overlap):
    # Each round moves the weight by a tenth of the smallest step that its dtype can take.
    smallest = torch.finfo(dtype).eps

    def worker(rank):
        model = holder(w=torch.ones(3, dtype=dtype, device=device))
        with hub.join(model, workers=2, codec=codec, overlap=overlap) as run:
            for _ in range(100):
                model.w.data += smallest * rank
                run.step(samples=(9, 1)[rank])
        return model.w

    for weight in together(worker):
        assert weight.dtype == dtype and weight.tolist() == [1 + 10 * smallest] * 3


def test_a_tied_head_is_sent_once_applied_once_and_stays_tied(hub, device, tmp_path):
    def worker(rank):
        model = tied_model().to(device)
        nn.init.zeros_(model.head.weight)
        with hub.join(model, workers=2) as run:
            model.head.weight.data += 14 * rank
            run.step()
            torch.testing.assert_close(model.head.weight.data, torch.full((50, 8), 7.0, device=device))
        return model

    model, _ = together(worker)
    assert model.head.weight is model.embedding.weight
    assert hub.state().bytes == 50 * 8 * 4
    exported, loaded = tied_model(), tied_model()
    exported.load_state_dict(export(hub, tmp_path / "model.safetensors"))
    hub.pull().load_into(loaded)
    assert_same(exported, model)
    assert_same(loaded, model)


def test_traffic_and_memory_follow_the_trainable_parameters(hub, device):
    model = holder(base=torch.ones(20_000_000), used=torch.ones(19_000), unused=torch.ones(1000)).to(device)
    model.base.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tracemalloc.start()
    with hub.join(model, codec="raw") as run:
        (model.used.sum() * model.base[0]).backward()
        optimizer.step()
        run.step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.base.nbytes / 8
    assert hub.status().shards[0].bytes_received < 3 * 20_000 * 4
    final = hub.pull()
    assert sorted(final) == ["unused", "used"]
    assert final["used"][0] == pytest.approx(0.9) and final["unused"][0] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.uint8])
def test_a_frozen_parameter_that_differs_is_refused_unless_the_check_is_off(hub, device, dtype):
    def build(last, device):
        model = holder(w=torch.zeros(2))
        base = torch.tensor([[1.0, 2.0], [3.0, last]]).to(dtype)
        model.base = nn.Parameter(base.t().contiguous().t() if device == "cpu" else base, requires_grad=False)
        return model.to(device)

    hub.join(build(4.0, "cpu")).close()
    hub.join(build(4.0, device)).close()
    with pytest.raises(syncline.MismatchError, match="base"):
        hub.join(build(5.0, device))
    hub.join(build(5.0, device), check_frozen=False).close()


@pytest.mark.parametrize(
    "other, tensor",
    [
        (nn.Linear(2, 4), "weight|bias"),
        (nn.Linear(2, 3).double(), "weight|bias"),
        (nn.Linear(2, 3, bias=False), "bias"),
    ],
)
def test_a_model_that_differs_is_refused_naming_the_tensor_and_left_untouched(hub, other, tensor):
    before = copy.deepcopy(other)
    with hub.join(nn.Linear(2, 3)), pytest.raises(syncline.MismatchError, match=tensor):
        hub.join(other)
    assert_same(other, before)


def test_masks_and_non_persistent_buffers_stay_at_home(hub, device):
    buffers = {
        "causal": torch.full((3, 3), -torch.inf).triu(1),
        "lowest": torch.tensor(torch.finfo(torch.float32).min),
        "positions": torch.arange(3).expand(2, 3),
        "graph": torch.eye(3).to_sparse(),
    }
    model = holder(buffers, w=torch.zeros(2, device=device), **buffers)
    model.register_buffer("cache", torch.ones(2), persistent=False)
    with hub.join(model) as run:
        model.cache = torch.ones(7)
        run.step()
    assert list(hub.pull()) == ["w"]


def test_wrappers_share_a_state_with_the_plain_model_and_a_real_child_keeps_its_name(hub):
    plain, inner = convnet(), convnet()
    compiled = torch.compile(convnet(), backend="eager")
    with hub.join(compiled, every=2) as run:
        train(compiled, run, steps=3)
    inner[4] = torch.compile(inner[4], backend="eager")
    for model in (plain, inner, nn.DataParallel(convnet())):
        hub.join(model).close()
    x = torch.randn(8, 2, 4, 4)
    assert torch.equal(plain(x), compiled(x)) and torch.equal(plain[4].weight, inner[4].weight)

    hub.join(nn.ModuleDict({"module": nn.Linear(1, 1)}), name="other").close()
    assert sorted(hub.pull("other")) == ["module.bias", "module.weight"]


def test_a_joiner_that_takes_no_steps_changes_nothing_and_keeps_its_optimizer(hub, device):
    trained, model = convnet(), convnet().to(device)
    with hub.join(trained) as run:
        train(trained, run, steps=20)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    places = [parameter.data_ptr() for parameter in model.parameters()]
    with hub.join(model) as run:
        assert run.version == 21  # 20 rounds, and what the codec held back
        assert_same(model, trained)
        run.sync()
    assert_same(model, trained)
    assert [parameter.data_ptr() for parameter in optimizer.param_groups[0]["params"]] == places
    assert [parameter.data_ptr() for parameter in model.parameters()] == places


def test_replaced_storage_and_a_move_to_another_device_are_followed(hub, device):
    def worker(rank):
        model = holder(w=torch.zeros(2))
        with hub.join(model, workers=2, codec="raw") as run:
            model.w.data = model.w.data + 2 * rank
            run.step()
            model.w = nn.Parameter(model.w.to(device) + 2 * rank)
            run.step()
            return model.w.tolist()

    assert together(worker) == [[2, 2], [2, 2]]


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda model: model.norm.requires_grad_(True), "norm.weight.*frozen"),
        (lambda model: model.update({"extra": nn.Linear(1, 1)}), "extra.weight"),
        (lambda model: model.pop("head"), "lost 'head.weight'"),
        (lambda model: setattr(model.head, "weight", nn.Parameter(torch.ones(50, 8))), "untied"),
        (lambda model: model.double(), "float64"),
    ],
)
def test_a_model_that_is_rebuilt_after_join_is_an_error_not_a_silent_drift(hub, change, cause):
    model = tied_model()
    model["norm"] = nn.LayerNorm(8).requires_grad_(False)
    with pytest.raises(syncline.UsageError, match=cause), hub.join(model) as run:
        change(model)
        run.step()
    assert hub.pull().version == 0


def test_freezing_after_join_is_allowed_as_a_gan_does_on_every_step(hub):
    model = holder(w=torch.zeros(1))
    with hub.join(model) as run:
        model.requires_grad_(False).w.add_(7)
        run.step()
    assert hub.pull()["w"][0] == pytest.approx(7)


@pytest.mark.parametrize(
    "build, cause",
    [
        (lambda: nn.LazyLinear(2), "lazy"),
        (lambda: nn.Linear(2, 2, device="meta"), "meta"),
        (lambda: nn.Linear(2, 2).requires_grad_(False), "no trainable"),
        (lambda: holder(a=(square := torch.ones(2, 2)), b=square.t()), "same memory"),
        (lambda: nn.Linear(2, 2).state_dict(), "Module itself"),
    ],
)
def test_a_model_that_cannot_be_followed_is_refused_with_the_remedy(build, cause):
    with pytest.raises(syncline.UsageError, match=cause):
        syncline.join(build())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_recurrent_model_with_flattened_weights_and_a_scripted_model_sync(hub, device):
    x = torch.randn(5, 3)
    lstm, scripted = nn.LSTM(3, 4).to(device), torch.jit.trace(nn.LSTM(3, 4), x)
    hub.join(lstm).close()
    hub.join(scripted).close()
    torch.testing.assert_close(lstm(x.to(device))[0].cpu(), scripted(x)[0], atol=1e-3, rtol=0)


def test_load_into_casts_checks_first_and_warns_of_what_it_lacks(hub, device, caplog):
    model = nn.Linear(2, 3).bfloat16()
    hub.join(model).close()
    snapshot = hub.pull()
    wrong = holder(bias=torch.zeros(3), weight=torch.zeros(2, 3)).to(device)
    with pytest.raises(syncline.MismatchError, match=r"'weight' as bfloat16\[3, 2\].*float32\[2, 3\]"):
        snapshot.load_into(wrong)
    assert not wrong.bias.any()

    larger = holder(bias=torch.zeros(3), weight=torch.zeros(3, 2), extra=torch.zeros(1)).to(device)
    snapshot.load_into(larger)
    assert torch.equal(larger.weight.cpu(), model.weight.float()) and "'extra'" in caplog.text


def test_cpu_tensors_are_not_copied():
    model = holder(a=torch.ones(4), b=torch.ones(2, 3).bfloat16().t())
    adapter = adapt(model)
    adapter.check()
    assert [array.ctypes.data for array in adapter.read().values()] == [
        model.a.data_ptr(),
        model.b.data_ptr(),
    ]


def test_a_loss_tensor_is_reported_but_its_graph_is_not_kept(hub):
    model, x = nn.Linear(2, 1), torch.ones(2)
    with hub.join(model, every=9) as run:
        loss, input_alive = model(x).sum(), weakref.ref(x)
        expected = loss.item()
        run.step(loss=loss)
        del loss, x
        assert input_alive() is None
        run.sync()
        assert hub.state().loss == pytest.approx(expected)


@needs_gpu
def test_a_step_that_does_not_sync_never_waits_for_the_gpu(hub):
    model = nn.Linear(2, 1).cuda()
    loss = model(torch.ones(2, device="cuda")).sum()
    with hub.join(model, every=1000) as run:
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert not any(run.step(samples=8, loss=loss) for _ in range(100))
        finally:
            torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_cuda_graphs_see_the_synced_weights_and_may_overwrite_the_losses_of_earlier_steps(hub):
    model, x = nn.Linear(2, 1).cuda(), torch.zeros(4, 2, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss_of = torch.compile(lambda x: (model(x) - 3).square().mean(), mode="reduce-overhead")
    with hub.join(model, every=5, codec="raw", rule=syncline.Mean(lr=0.5)) as run:
        for _ in range(20):
            expected = (model.bias.item() - 3) ** 2
            optimizer.zero_grad()
            loss = loss_of(x)
            loss.backward()
            optimizer.step()
            assert loss.item() == pytest.approx(expected, rel=1e-4)
            run.step(loss=loss)
        assert run.version == 4 and hub.state().loss > 0


@needs_gpu
def test_cuda_tensors_go_through_pinned_memory_that_is_reused_and_little_larger_than_they():
    model = nn.Sequential(*(nn.Linear(768, 768) for _ in range(9))).cuda()
    adapter = adapt(model)
    adapter.check()
    first = [torch.from_numpy(array) for array in adapter.read().values()]
    assert all(tensor.is_pinned() for tensor in first)
    assert [array.ctypes.data for array in adapter.read().values()] == [tensor.data_ptr() for tensor in first]
    blocks = {copy.untyped_storage().data_ptr(): copy.untyped_storage() for copy in adapter._on_host.values()}
    assert sum(block.nbytes() for block in blocks.values()) < 1.25 * sum(tensor.nbytes for tensor in first)


def test_with_overlap_steps_taken_while_a_sync_travels_are_kept(hub, device):
    model = holder(w=torch.zeros(300_000, device=device))
    steps = 0

    def step():
        nonlocal steps
        model.w.data += 1
        steps += 1
        run.step()
        return run.version >= 5

    with hub.join(model, every=3, overlap=True, codec="raw") as run:
        eventually(step)
        assert (model.w == steps).all()
    assert (hub.pull()["w"] == steps).all()
