"""Every shape, dtype and memory order, through every codec and any number of shards."""

import asyncio

import ml_dtypes
import numpy as np
import pytest
from support.clusters import Cluster, copy_of

import syncline
from syncline.protocol.codecs import CODECS
from syncline.protocol.layout import DTYPES
from syncline.runtime.rules import RULES

SHAPES = [(), (0,), (3, 0), (1,), (2, 3)]


@pytest.mark.parametrize("codec", CODECS)
async def test_odd_shapes_of_every_dtype_survive(cluster, codec):
    arrays = {f"{name}{shape}": np.zeros(shape, dtype) for name, dtype in DTYPES.items() for shape in SHAPES}
    (state,) = await cluster.workers(1, arrays, codec=codec)
    await state.sync(arrays)  # all zeros
    await state.push({name: np.zeros_like(array) for name, array in arrays.items()})
    for array in arrays.values():
        array[...] = 1
    for _ in range(6):  # topk sends one value of six at a time
        await state.sync(arrays)
    for found in arrays, await state.pull():
        for name, dtype in DTYPES.items():
            for shape in SHAPES:
                array = found[f"{name}{shape}"]
                assert (array.shape, array.dtype) == (shape, dtype)
                np.testing.assert_allclose(array.astype(float), 1, rtol=1e-6)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("codec", ["raw", "q2", "topk"])
async def test_integers_and_masks_are_exact(cluster, codec, rule):
    init = {"count": np.array(0), "mask": np.zeros(3, bool)}
    states = await cluster.workers(2, init, codec=codec, rule=rule)
    own = [{"count": np.array(2**53 + 1), "mask": np.eye(3, dtype=bool)[0]}, copy_of(init)]
    own[1]["count"][...], own[1]["mask"][2] = 2, True
    await asyncio.gather(*map(syncline.State.sync, states, own))
    for found in (*own, await states[0].pull()):
        assert int(found["count"]) == 2**53 + (3 if rule == "sum" else 1)
        assert found["mask"].tolist() == [True, False, True]


@pytest.mark.parametrize("codec", ["raw", "q16"])
@pytest.mark.parametrize(
    "view",
    [np.asfortranarray, lambda a: np.repeat(a, 2, 1)[:, ::2], lambda a: a.astype(">f4")],
    ids=["fortran", "strided", "big-endian"],
)
async def test_any_order_is_read_and_written_in_place(cluster, codec, view):
    values = np.random.default_rng(0).uniform(-1, 1, (300, 31, 17)).astype("f4")
    a, b = await cluster.workers(2, {"w": view(values)}, codec=codec, rule="sum")
    ours = view(values * 2)
    await asyncio.gather(a.sync({"w": ours}), b.push({"w": view(values)}))
    for found in ours, (await b.pull())["w"]:
        np.testing.assert_allclose(found, 3 * values, atol=1e-4)


async def test_small_pushes_to_a_bf16_weight_add_up(cluster):
    (state,) = await cluster.workers(1, {"w": np.ones(1, ml_dtypes.bfloat16)})
    for _ in range(1000):
        await state.push({"w": np.full(1, 1e-4, ml_dtypes.bfloat16)})
    assert float((await state.pull())["w"][0]) == pytest.approx(1.1, abs=0.005)


@pytest.mark.parametrize("codec", ["raw", "q4"])
async def test_a_bf16_model_loses_no_progress_to_casting(cluster, codec):
    ours = {"w": np.ones(1, ml_dtypes.bfloat16)}
    a, b = await cluster.workers(2, ours, codec=codec, rule="sum")
    for _ in range(100):
        await asyncio.gather(a.sync(ours), b.push({"w": np.full(1, 1e-3, "f4")}))
    assert float(ours["w"][0]) == pytest.approx(1.1, abs=0.005)


async def test_an_array_under_two_names_moves_once(cluster):
    tied = np.zeros(2, "f4")
    (state,) = await cluster.workers(1, {"a": tied, "b": tied}, codec="q8", rule=syncline.Sum(lr=2))
    tied += 1
    await state.sync({"a": tied, "b": tied[:]})
    assert tied == pytest.approx(2)


@pytest.mark.parametrize("codec", ["q8", "q2", "topk"])
async def test_what_a_push_dropped_goes_with_later_ones(cluster, codec):
    delta = {"w": np.random.default_rng(0).normal(size=500).astype("f4")}
    (state,) = await cluster.workers(1, {"w": np.zeros(500, "f4")}, codec=codec, rule="sum")
    await state.push(delta)
    first_error = np.abs((await state.pull())["w"] - delta["w"]).max()
    for _ in range(40):
        await state.push({"w": np.zeros(500, "f4")})
    assert np.abs((await state.pull())["w"] - delta["w"]).max() < 1e-5 < first_error


async def train(shards, codec, rule):
    random = np.random.default_rng(0)
    init = {"big": random.normal(size=(700, 1000)).astype("f4"), "small": np.zeros(7), "steps": np.array(0)}
    async with Cluster() as cluster:
        await cluster.start(shards)
        states = await cluster.workers(3, init, codec=codec, rule=rule)
        own = [copy_of(init) for _ in states]
        for _ in range(3):
            for arrays in own:
                arrays["big"] += random.random((700, 1000), "f4")
                arrays["small"] += random.random(7)
                arrays["steps"] += 1
            await asyncio.gather(*map(syncline.State.sync, states, own, [1, 2, 3]))
        newcomer = await (await cluster.client()).observe("model")
        shared = [copy_of(await state.pull()) for state in (newcomer, *states)]
        carried = [broker._service.core._traffic.received for broker in (cluster.broker, *cluster.followers)]
    assert max(carried) < 2 * min(carried)
    return [{name: array.tobytes() for name, array in arrays.items()} for arrays in (*shared, *own)]


@pytest.mark.parametrize(
    "codec, rule", [("raw", "mean"), ("q4", "diloco"), ("topk", "median"), ("n2", "diloco"), ("n3", "mean")]
)
async def test_one_shard_and_four_give_the_same_bits(codec, rule):
    one, four = await train(1, codec, rule), await train(4, codec, rule)
    assert one == four
    assert all(found == one[0] for found in one[: 7 if codec == "raw" else 4])


async def test_rows_that_straddle_shards_are_pushed_and_pulled_whole():
    table = np.zeros((1000, 777))
    indices = np.r_[np.random.default_rng(0).permutation(1000), 5, 5]
    values = np.random.default_rng(1).integers(100, size=(len(indices), 777)).astype(float)
    async with Cluster() as cluster:
        await cluster.start(4)
        a, b = await cluster.workers(2, {"t": table}, rule="sum")
        ours = table + 1
        await asyncio.gather(a.push({"t": syncline.Rows(indices, values)}), b.sync({"t": ours}))
        np.add.at(table, indices, values)
        np.testing.assert_array_equal((await a.pull(rows={"t": indices}))["t"], table[indices] + 1)
    np.testing.assert_array_equal(ours, table + 1)


@pytest.mark.parametrize("view", [np.transpose, np.flipud, lambda x: x.view(np.int32), lambda x: x[1:]])
@pytest.mark.parametrize("call", ["sync", "load_base"])
async def test_two_views_of_one_memory_are_refused_as_join_refuses_them(cluster, call, view):
    x = np.zeros((3, 3), np.float32)
    (state,) = await cluster.workers(1, arrays := {"a": x, "b": view(x)}, codec="q8")
    with pytest.raises(syncline.UsageError, match="different views of the same memory"):
        await getattr(state, call)(arrays)
    assert state.version == 0


@pytest.mark.parametrize("rule", ["mean", "sum"])
@pytest.mark.parametrize("dtype", [np.int32, bool])
async def test_a_constant_exact_tensor_travels_neither_way(cluster, dtype, rule):
    arrays = {"w": np.zeros(4, np.float32), "table": np.ones(250_000, dtype)}
    client = await cluster.client()
    state = await client.open("model", arrays, rule=rule)
    before = client.bytes_sent + client.bytes_received
    await state.sync(arrays)
    assert client.bytes_sent + client.bytes_received - before < 2000
    assert (await state.pull())["table"].all()


async def test_a_worker_that_leaves_an_exact_tensor_alone_still_has_its_say(cluster):
    states = await cluster.workers(2, {"n": np.array([5, 5])})
    arrays = [{"n": np.array([5, 5])}, {"n": np.array([3, 8])}]
    await asyncio.gather(*(state.sync(own) for state, own in zip(states, arrays, strict=True)))
    assert [own["n"].tolist() for own in arrays] == [[5, 8]] * 2
