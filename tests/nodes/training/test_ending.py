"""Nothing that a codec held back is left behind, whenever and however workers finish."""

import asyncio
import threading

import ml_dtypes
import numpy as np
import pytest
from support.clusters import Cluster
from support.joining import in_background, serving, together

import syncline
from syncline.nodes.broker.archive import read_states
from syncline.protocol.codecs import CODECS
from syncline.runtime.rules import RULES

LEARNT = np.array([50, 1, 2, 3, -1, 0.25, 0, 1e-3], np.float32)
LOSSY = [name for name in CODECS if name != "raw"]


@pytest.fixture
def hub():
    with serving() as hub:
        yield hub


def trained(hub, name, plans, dtype=np.float32, **options):
    """Each worker's final model. A plan lists what its worker adds at each step."""

    def worker(rank):
        model = {"w": np.zeros(len(plans[0][0]), dtype)}
        with hub.join(model, name=name, workers=len(plans), **options) as run:
            for step in plans[rank]:
                model["w"] += step.astype(dtype)
                run.step()
        return model["w"]

    models = together(worker, len(plans))
    for model in models:
        assert model.tobytes() == hub.pull(name)["w"].tobytes()
    return models[0]


def assert_near(found, expected, tolerance=2e-5):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("every", [1, 100], ids=["at a sync", "between syncs"])
@pytest.mark.parametrize("codec", LOSSY)
def test_what_is_learnt_within_one_interval_is_the_final_model(hub, codec, every, overlap):
    assert_near(trained(hub, "model", [[LEARNT]] * 2, codec=codec, every=every, overlap=overlap), LEARNT)


def test_small_steps_beside_large_ones_add_up(hub):
    assert_near(trained(hub, "model", [[np.array([1, 0.001])] * 20] * 2), [20, 0.02], 1e-5)


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("rule", RULES)
def test_every_rule_ends_a_round_as_it_does_under_raw(hub, rule, workers):
    plans = [[LEARNT * (1 + rank / 10)] for rank in range(workers)]
    assert_near(trained(hub, "q4", plans, rule=rule), trained(hub, "raw", plans, rule=rule, codec="raw"))


@pytest.mark.parametrize("size", [8, 140_000], ids=["small", "two chunks"])
@pytest.mark.parametrize("rule", ["mean", "sum", "median"])
@pytest.mark.parametrize("codec", ["q4", "q2", "topk"])
def test_whoever_finishes_first_the_end_is_that_of_raw(hub, codec, rule, size):
    """The last worker's remainder comes from shared rounds, and leaves in rounds that it has alone."""
    random = np.random.default_rng(0)
    plans = [[np.resize(LEARNT, size), *random.normal(size=(steps, size))] for steps in (2, 7)]
    lossless = trained(hub, "raw", plans, rule=rule, codec="raw", every=2)
    assert_near(trained(hub, "lossy", plans, rule=rule, codec=codec, every=2), lossless, 3e-4)


@pytest.mark.parametrize("overlap", [False, True])
def test_in_async_mode_the_sum_is_exact(hub, overlap):
    plans = [[LEARNT] * 2, [-LEARNT[::-1]] * 5]
    final = trained(hub, "model", plans, mode="async", rule="sum", overlap=overlap)
    assert_near(final, 2 * LEARNT - 5 * LEARNT[::-1], 1e-4)


def test_a_median_outvotes_a_wild_workers_remainder_too(hub):
    wild = np.array([1e9, 1e7, 1e7, 1e7, 1e7, 1e7, 1e7, 1e7])
    assert_near(trained(hub, "model", [[LEARNT], [wild], [LEARNT]], rule="median"), LEARNT)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float64])
def test_every_float_dtype_ends_exactly(hub, dtype):
    assert_near(
        trained(hub, "model", [[LEARNT]] * 2, dtype).astype(float), LEARNT.astype(dtype).astype(float)
    )


def test_workers_that_do_not_wait_still_leave_everything(hub):
    def worker(rank):
        model = {"w": np.zeros(8, np.float32)}
        with hub.join(model, workers=2, wait=False) as run:
            model["w"] += LEARNT * (1 + 2 * rank)
            run.step()

    together(worker)
    assert_near(hub.pull()["w"], 2 * LEARNT)


def test_a_worker_that_leaves_first_without_waiting_keeps_its_remainder_in_its_model(hub):
    models = [{"w": np.zeros(8, np.float32)} for _ in range(2)]
    runs = together(lambda rank: hub.join(models[rank], workers=2, wait=False))
    for model in models:
        model["w"] += LEARNT
    together(lambda rank: runs[rank].step())
    for model, run in zip(models, runs, strict=True):
        run.close()
        assert_near(model["w"], LEARNT)
    assert_near(hub.pull()["w"], LEARNT)


def test_what_only_the_shard_held_back_arrives_too(hub):
    assert_near(trained(hub, "model", [[np.array([100.0, 0])], [np.array([0, 2.0])]]), [50, 1])


def test_a_run_that_lost_nothing_has_no_further_version(hub):
    trained(hub, "model", [[np.ones(8)] * 3] * 2)
    assert hub.pull().version == 3


def test_after_a_stop_the_directory_has_everything(tmp_path):
    steps, training = [0, 0], threading.Barrier(3)

    def worker(rank):
        model = {"w": np.zeros(8, np.float32)}
        with pytest.raises(SystemExit), hub.join(model, every=3, workers=2, rule="sum") as run:
            while True:
                model["w"] += LEARNT / 64
                steps[rank] += 1
                if steps[rank] == 5:
                    training.wait()
                run.step()

    with serving(tmp_path) as hub:
        workers = in_background(together, worker)
        training.wait()
        hub.stop()
        workers.result(60)
    assert_near(read_states([tmp_path])["model"]["w"] / sum(steps), LEARNT / 64)


@pytest.mark.parametrize("codec", ["raw", "q4"])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("steps", [20, 21])
def test_weights_restored_at_the_end_are_kept_wherever_the_last_sync_fell(hub, steps, overlap, codec):
    model = {"w": np.zeros(8, np.float32)}
    with hub.join(model, every=10, codec=codec, overlap=overlap) as run:
        for _ in range(steps):
            model["w"] += LEARNT[::-1] / 7
            run.step()
        model["w"][:] = LEARNT
    assert_near(model["w"], LEARNT, 1e-4)
    assert run.samples == steps


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("call", ["push", "sync"])
async def test_the_async_library_hands_over_when_it_closes(call, shards):
    learnt = np.resize(LEARNT, 400_000)

    async def work(rank):
        async with syncline.connect(cluster.broker.address) as client:
            arrays = {"w": np.zeros_like(learnt)}
            state = await client.open("model", arrays, codec="q4", workers=2)
            for _ in range(3):
                arrays["w"] = arrays["w"] * (call == "sync") + learnt * (1 + 2 * rank)
                await getattr(state, call)(arrays)

    async with Cluster() as cluster:
        await cluster.start(shards)
        watcher = await cluster.client()
        workers = asyncio.gather(work(0), work(1))
        watched = [snapshot async for snapshot in (await watcher.observe("model")).watch()]
        await workers
    assert_near(watched[-1]["w"], 6 * learnt, 1e-4)


@pytest.mark.parametrize("edited", [slice(None), 12_345], ids=["all", "one value"])
async def test_a_close_hands_over_no_change_that_was_made_after_the_last_sync(cluster, caplog, edited):
    learnt = np.resize(LEARNT, 20_000)
    arrays = {name: np.zeros_like(learnt) for name in ("edited", "left", "tied")}
    arrays["tied"] = arrays["left"]
    (state,) = await cluster.workers(1, arrays, codec="q4")
    arrays["edited"] += learnt
    arrays["left"] += learnt
    await state.sync(arrays)
    synced = await state.pull()
    arrays["edited"][edited] += 1000
    await state.close()
    final = await (await (await cluster.client()).observe("model")).pull()
    assert_near(final["edited"], synced["edited"])
    assert "were changed after their last sync" in caplog.text
    assert_near([final["left"], final["tied"]], [learnt] * 2)


async def test_rows_that_another_worker_pushed_cost_no_remainder(cluster):
    arrays = {"table": np.zeros((2, 8), np.float32)}
    syncer, pusher = await cluster.workers(2, arrays, codec="q4", rule="sum")
    arrays["table"] += LEARNT
    await asyncio.gather(
        syncer.sync(arrays), pusher.push({"table": syncline.Rows([1], np.ones((1, 8), "f4"))})
    )
    await pusher.close()
    await syncer.close()
    final = await (await (await cluster.client()).observe("model")).pull()
    assert_near(final["table"], [LEARNT, LEARNT + 1])


async def test_a_lone_remainder_is_outvoted_after_a_publish_too(cluster):
    zeros = {"w": np.zeros(8, np.float32)}
    states = await cluster.workers(3, zeros, codec="q4", rule="median")
    await asyncio.gather(states[0].push({"w": 1e6 * LEARNT}), states[1].push(zeros), states[2].push(zeros))
    client = await cluster.client()
    await client.publish("model", {"w": LEARNT})
    for state in states:
        await state.close()
    assert_near((await (await client.observe("model")).pull())["w"], LEARNT)


async def test_the_ending_costs_one_lossless_copy_each_way(cluster):
    noise = {"w": np.random.default_rng(0).normal(size=200_000).astype(np.float32)}
    client = await cluster.client()
    state = await client.open("model", {"w": 0 * noise["w"]}, codec="q4")
    await state.push(noise)
    await (observer := await client.observe("model")).pull()
    before = np.array([client.bytes_sent, client.bytes_received])
    await state.close()
    await observer.pull()
    assert_near((np.array([client.bytes_sent, client.bytes_received]) - before) / 800_000, 1, 0.002)
