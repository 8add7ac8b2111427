"""The async library against a real broker: opening, rounds, pulling, watching and cancelling."""

import asyncio

import numpy as np
import pytest
from support.clusters import copy_of

import syncline


def vector(*values):
    return {"w": np.array(values, np.float32)}


async def test_a_round_is_the_weighted_mean(cluster):
    a, b = await cluster.workers(2, vector(0))
    assert await asyncio.gather(a.push(vector(1), weight=1), b.push(vector(3), weight=2)) == [1, 1]
    snapshot = await a.pull()
    assert (snapshot.version, snapshot.weight) == (1, 3)
    assert snapshot["w"] == pytest.approx(7 / 3)


async def test_the_first_init_wins_and_none_is_written_to(cluster):
    client, first, second = await cluster.client(), vector(1), vector(2)
    await (await client.open("model", first, rule="sum")).close()
    state = await client.open("model", second)
    await state.push(vector(10))
    assert ((await state.pull())["w"], first["w"], second["w"]) == (11, 1, 2)


async def test_of_many_inits_at_once_exactly_one_is_version_0(cluster):
    clients = [await cluster.client() for _ in range(6)]
    states = await asyncio.gather(*(client.open("model", vector(n)) for n, client in enumerate(clients)))
    seen = {(snapshot.version, float(snapshot["w"][0])) for snapshot in [await s.pull() for s in states]}
    assert len(seen) == 1 and seen.pop()[0] == 0


async def test_open_without_init_waits_for_the_state_and_inherits_its_options(cluster):
    waiting = asyncio.create_task((await cluster.client()).open("model"))
    creator = await (await cluster.client()).open("model", vector(0), rule=syncline.Sum(lr=2), workers=2)
    await asyncio.gather(creator.push(vector(1)), (await waiting).push(vector(2)))
    assert (await creator.pull())["w"] == 6


@pytest.mark.parametrize(
    "init, options, words",
    [
        (vector(0, 0), {}, r"float32\[1\].*float32\[2\]"),
        ({"w": np.zeros(1)}, {}, "float32.*float64"),
        ({"v": np.zeros(1, "f4")}, {}, "has no v"),
        (None, {"codec": "q8"}, "codec=raw.*q8"),
        (None, {"rule": syncline.Mean(lr=0.5)}, r"rule=mean.*mean\(lr=0.5\)"),
        (None, {"workers": 3}, "workers=1.*3"),
        (None, {"grace": -1}, "grace must be"),
        (None, {"colour": 1}, "Unknown option 'colour'"),
        ({"w": np.zeros(1, complex)}, {}, "complex128"),
        (vector(np.nan), {}, "'w' holds NaN"),
        ({}, {}, "at least one"),
    ],
)
async def test_a_wrong_open_names_the_cause_and_holds_up_nobody(cluster, init, options, words):
    (state,) = await cluster.workers(1, vector(0))
    with pytest.raises(syncline.Error, match=words):
        await (await cluster.client()).open("model", init, **options)
    assert await state.push(vector(1)) == 1


@pytest.mark.parametrize(
    "delta, weight, words",
    [
        (vector(1, 2), 1, r"float32\[1\].*float32\[2\]"),
        ({"w": np.ones(1)}, 1, "float64"),
        ({"v": np.ones(1, "f4")}, 1, "'v'"),
        ([1.0], 1, "list"),
        (vector(np.nan), 1, "'w' holds NaN"),
        (vector(-np.inf), 1, "'w' holds NaN"),
        (vector(1e30), 1, "magnitude"),
        (vector(1), -1, "weight"),
        (vector(1), np.nan, "weight"),
        (vector(1), "2", "weight"),
    ],
)
@pytest.mark.parametrize("codec", ["raw", "q4"])
async def test_a_bad_delta_changes_nothing_and_the_next_works(cluster, codec, delta, weight, words):
    (state,) = await cluster.workers(1, vector(0), codec=codec)
    with pytest.raises(syncline.Error, match=words):
        await state.push(delta, weight)
    assert await state.push(vector(1)) == 1
    assert (await state.pull())["w"] == pytest.approx(1)


async def test_a_round_goes_on_without_a_worker_that_erred(cluster):
    good, bad = await cluster.workers(2, vector(0))
    pushing = asyncio.create_task(good.push(vector(4)))
    with pytest.raises(syncline.MismatchError):
        await bad.push(vector(1, 1))
    assert await pushing == 1
    assert (await bad.pull())["w"] == 4


async def test_workers_join_and_leave_in_mid_run(cluster):
    a, b = await cluster.workers(2, vector(0))
    pushing = asyncio.create_task(a.push(vector(1)))
    await cluster.until(lambda state: state.waiting_for)
    await b.close()
    assert await pushing == 1
    late, arrays = await (await cluster.client()).open("model"), vector(1)
    assert await asyncio.gather(a.push(vector(2)), late.sync(arrays)) == [2, 2]
    assert arrays["w"] == 2
    with pytest.raises(syncline.UsageError, match="closed"):
        await b.push(vector(1))


async def test_one_client_can_be_two_workers_of_a_state(cluster):
    client, arrays = await cluster.client(), [{"w": np.zeros(600_000, "f4")} for _ in range(2)]
    states = [await client.open("model", arrays[0], codec="q8", workers=2) for _ in arrays]
    for version in 1, 2, 3:
        arrays[0]["w"] += 2
        assert await asyncio.gather(*map(syncline.State.sync, states, arrays)) == [version] * 2
    np.testing.assert_allclose([own["w"] for own in arrays], 3, rtol=1e-5)


async def test_pull_neither_waits_for_a_round_nor_moves_the_base(cluster):
    client = await cluster.client()
    a, b = [await client.open("model", vector(0), mode="async", rule="sum") for _ in range(2)]
    await b.push(vector(5))
    assert (await a.pull())["w"] == 5
    arrays = vector(1)
    assert await a.sync(arrays) == 2
    assert arrays["w"] == 6


async def test_a_snapshot_never_changes(cluster):
    (state,) = await cluster.workers(1, vector(0), codec="q8")
    before, arrays = await state.pull(), vector(1)
    await state.sync(arrays)
    after = await state.pull()
    await state.sync(vector(9))
    assert (before["w"], after["w"]) == (0, 1)
    with pytest.raises(ValueError):
        after["w"].flags.writeable = True


async def test_an_observer_cannot_write_and_is_not_waited_for(cluster):
    (state,) = await cluster.workers(1, vector(0))
    client = await cluster.client()
    observer = await client.observe("model")
    assert await state.push(vector(1)) == 1
    with pytest.raises(syncline.UsageError, match="observed"):
        await observer.push(vector(1))
    with pytest.raises(syncline.UsageError, match=r"no state 'other'.*'model'"):
        await client.observe("other", wait=False)


async def test_watch_follows_the_newest_and_ends_with_the_last_worker(cluster):
    (state,) = await cluster.workers(1, vector(0), rule="sum")
    watching = (await (await cluster.client()).observe("model")).watch()
    assert (await anext(watching)).version == 0
    for _ in range(3):
        await state.push(vector(1))
    assert (await anext(watching))["w"] == 3
    await state.push(vector(1))
    await state.close()
    assert [snapshot.version async for snapshot in watching] == [4]


@pytest.mark.parametrize("codec", ["raw", "q4"])
async def test_a_cancelled_sync_still_counts_once(cluster, codec):
    a, b = await cluster.workers(2, vector(0), rule="sum", codec=codec)
    ours, theirs = vector(1), vector(10)
    syncing = asyncio.create_task(a.sync(ours))
    await cluster.until(lambda state: state.waiting_for)
    syncing.cancel()
    await asyncio.wait([syncing])
    assert await b.sync(theirs) == 1
    ours["w"] += 100
    assert await asyncio.gather(a.sync(ours), b.sync(theirs)) == [2, 2]
    assert (ours["w"], theirs["w"]) == (pytest.approx(111), pytest.approx(111))


async def test_a_cancelled_open_leaves_no_member(cluster):
    client = await cluster.client()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(client.open("model"), 0.05)
    state = await client.open("model", vector(0))
    assert await state.push(vector(1)) == 1
    assert len(cluster.broker.status().states[0].workers) == 1


async def test_concurrent_pushes_of_one_worker_take_turns(cluster):
    (state,) = await cluster.workers(1, vector(0), rule="sum")
    assert await asyncio.gather(*(state.push(vector(1)) for _ in range(20))) == list(range(1, 21))


async def test_a_closed_client_ends_its_waiting_calls(cluster):
    async with syncline.connect(cluster.broker.address) as client:
        state = await client.open("model", vector(0), workers=2)
        pushing = asyncio.create_task(state.push(vector(1)))
        await cluster.until(lambda state: state.workers[0].activity == "waiting")
    with pytest.raises(syncline.UsageError, match="closed"):
        await pushing
    with pytest.raises(syncline.UsageError, match="not connected"):
        await state.pull()


async def test_a_large_state_opened_without_init_is_fetched_when_sync_needs_it(cluster):
    init = {"w": np.ones(300_000, "f4")}
    (creator,) = await cluster.workers(1, init, mode="async", rule="sum")
    client = await cluster.client()
    early, late = await client.open("model"), await client.open("model")
    assert client.bytes_received < 10_000
    arrays = copy_of(init)
    assert await early.sync(arrays) == 1
    await creator.push(init)
    with pytest.raises(syncline.UsageError, match="load_base"):
        await late.sync(arrays)
    assert await late.load_base(arrays) == 2
    await creator.push(init)
    assert await late.load_base(arrays) == 2
    await late.sync(arrays)
    assert (arrays["w"] == 3).all()


async def test_a_push_that_outlasted_an_outage_counts_once_when_the_broker_is_back(tmp_path):
    broker = syncline.Broker(tmp_path / "states", bind=f"ipc://{tmp_path}/b")
    await broker.__aenter__()
    async with syncline.connect(broker.address, timeout=3) as client:
        state = await client.open("model", vector(0), rule="sum")
        await broker.__aexit__(None)
        with pytest.raises(syncline.UnreachableError, match="do not push it again"):
            await state.push(vector(1))
        async with broker:
            assert await state.push(vector(10)) == 2
            assert (await state.pull())["w"] == 11


async def test_numpy_strings_are_names_too(cluster):
    client, name = await cluster.client(), np.str_("w")
    await (await client.open(name, {name: np.zeros(1)}, mode=np.str_("async"))).push({name: np.ones(1)})
    assert (await (await client.observe("w", wait=0)).pull())["w"] == 1
    assert list(await client.newer({}, name)) == ["w"]


async def test_an_argument_of_the_wrong_type_is_a_usage_error(cluster):
    with pytest.raises(syncline.UsageError, match="Pass its"):
        syncline.connect(cluster.broker)
    with pytest.raises(syncline.UsageError, match="key must be"):
        syncline.Broker(key=3)
    with pytest.raises(syncline.UsageError, match="name and version"):
        await (await cluster.client()).newer({"a": None})
    with pytest.raises(syncline.UsageError, match="async with"):
        await syncline.connect(cluster.broker.address).open("model")
