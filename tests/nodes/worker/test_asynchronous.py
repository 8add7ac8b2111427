"""Mode async, rows, published states and robust rules, through a real broker."""

import asyncio

import numpy as np
import pytest
from asynchronous import greatest_lead

import syncline
from syncline import Rows

each_mode = pytest.mark.parametrize("mode", ["rounds", "async"])


@pytest.fixture
async def broker():
    async with syncline.Broker() as broker:
        yield broker


@pytest.fixture
async def client(broker):
    async with syncline.connect(broker.address) as client:
        yield client


async def workers(client, count, init, **options):
    return [await client.open("model", init, workers=count, **options) for _ in range(count)]


async def test_each_delta_is_a_version_and_a_silent_worker_delays_nobody(client):
    busy, _ = await workers(client, 2, {"w": np.zeros(2)}, mode="async", rule=syncline.Sum(lr=0.5))
    assert [await busy.push({"w": np.ones(2)}) for _ in range(20)] == list(range(1, 21))
    assert (await busy.pull())["w"].tolist() == [10, 10]


async def test_the_mean_divides_by_the_live_workers_latest_weights(client):
    light, heavy = await workers(client, 2, {"w": np.zeros(())}, mode="async")
    await light.push({"w": np.array(8.0)}, weight=1)  # of 1 + 1
    await heavy.push({"w": np.array(8.0)}, weight=3)  # of 1 + 3
    await heavy.close()
    await light.push({"w": np.array(8.0)}, weight=1)
    assert (await light.pull())["w"] == 4 + 6 + 8


@pytest.mark.parametrize("staleness", [0, 1, 3])
async def test_fast_workers_use_their_whole_lead_and_no_version_shows_more(client, staleness):
    slow, *fast = await workers(client, 4, {"w": np.zeros(1)}, mode="async", rule="sum", staleness=staleness)

    async def push(state, before=lambda: asyncio.sleep(0)):
        versions = []
        for _ in range(8):
            await before()
            versions.append(await state.push({"w": np.ones(1)}))
        return versions

    async def until_the_others_are_stuck():
        while not all(task.done() for task in racing):
            activities = [worker.activity for worker in (await client.status()).states[0].workers]
            if activities.count("waiting") == len(fast):
                return

    racing = [asyncio.create_task(push(state)) for state in fast]
    versions = await asyncio.gather(push(slow, until_the_others_are_stuck), *racing)
    # In lock-step, the deltas that are released together still take one version each.
    assert greatest_lead(versions) == max(staleness, 1)
    assert (await slow.pull())["w"] == 32


@each_mode
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
async def test_rows_add_up_exactly_under_any_codec_and_come_back_as_asked(client, mode, dtype):
    random = np.random.default_rng(0)
    table = random.integers(1000, size=(50_000, 7)).astype(dtype)
    states = await workers(client, 2, {"table": table}, mode=mode, rule="sum", codec="q2")
    deltas = [
        Rows([49_999, 3, 3, 18_724], random.integers(1000, size=(4, 7)).astype(dtype)) for _ in range(2)
    ]
    await asyncio.gather(*(state.push({"table": rows}) for state, rows in zip(states, deltas, strict=True)))
    for rows in deltas:
        np.add.at(table, rows.indices, rows.values)
    wanted = [18_724, 3, 49_999, 3, 0]
    np.testing.assert_array_equal(
        (await states[0].pull(rows={"table": wanted}))["table"], table[wanted], strict=True
    )
    np.testing.assert_array_equal((await states[1].pull())["table"], table, strict=True)


async def test_a_worker_that_only_touches_rows_never_downloads_the_table(broker, client):
    await client.open("model", {"table": np.ones((500_000, 16), np.float32)}, mode="async", rule="sum")
    async with syncline.connect(broker.address) as other:
        state = await other.open("model")
        await state.push({"table": Rows([7], np.ones((1, 16), np.float32))})
        assert (await state.pull(rows={"table": [7, 8]}))["table"][:, 0].tolist() == [2, 1]
        assert other.bytes_received + other.bytes_sent < 10_000


@each_mode
@pytest.mark.parametrize(
    ("indices", "cause"),
    [
        ([1, -1], "-1 is out of range: 'table' has rows 0 to 4"),
        ([1, 5], "5 is out of range"),
        (np.array([1, 2**64 - 1], np.uint64), "out of range"),
        ([1, 2.0], "integers, not float64"),
        ([True, False], "integers, not bool"),
        ([[1, 2]], "flat list"),
        (["1", "2"], "'table'"),
    ],
)
async def test_a_bad_row_index_is_explained_and_nothing_is_applied(client, mode, indices, cause):
    (state,) = await workers(client, 1, {"bias": np.zeros(2), "table": np.zeros((5, 2))}, mode=mode)
    with pytest.raises(syncline.UsageError, match=cause):
        await state.push({"bias": np.ones(2), "table": Rows(indices, np.ones((2, 2)))})
    with pytest.raises(syncline.UsageError, match=cause):
        await state.pull(rows={"table": indices})
    assert await state.push({"table": Rows([4], np.ones((1, 2)))}) == 1
    assert [array.sum() for array in (await state.pull()).values()] == [0, 2]


async def test_what_cannot_work_together_is_refused_with_the_reason(client):
    init = {"w": np.zeros((2, 2))}
    with pytest.raises(syncline.UsageError, match="'median' works on a whole round"):
        await client.open("model", init, mode="async", rule="median")
    with pytest.raises(syncline.UsageError, match="staleness bounds mode 'async' only"):
        await client.open("model", init, staleness=3)
    state = await client.open("model", init, rule="diloco")
    with pytest.raises(syncline.UsageError, match=r"sum.*mean"):
        await state.push({"w": Rows([0], np.ones((1, 2)))})


async def test_newer_gives_the_exact_latest_of_what_has_not_been_seen(broker, client):
    async with syncline.connect(broker.address) as other:
        assert [await other.publish("team/a", {"w": np.array([w])}) for w in (1e30, 0.1)] == [1, 2]
        await other.publish("team/b", {"w": np.ones(1)})
        await other.publish("rivals/a", {"w": np.ones(1)})
    fresh = await client.newer({"team/a": 1, "team/b": 1}, "team/")
    assert {name: (each.version, each["w"].item()) for name, each in fresh.items()} == {"team/a": (2, 0.1)}
    assert (await client.newer({"team/a": 2})).keys() == {"team/b", "rivals/a"}


@pytest.mark.parametrize(
    ("rule", "codec", "survives"), [("median", "raw", True), ("median", "q4", True), ("mean", "raw", False)]
)
async def test_one_worker_of_five_sending_huge_values_cannot_spoil_a_median(client, rule, codec, survives):
    random = np.random.default_rng(0)
    truth = random.normal(size=8)
    vandal, *honest = await workers(client, 5, {"w": np.zeros(8)}, rule=rule, codec=codec)
    for _ in range(30):
        w, batches = (await vandal.pull())["w"], random.normal(size=(4, 64, 8))
        steps = [0.5 * syncline.learners.least_squares(w, x, x @ truth) for x in batches]
        await asyncio.gather(
            vandal.push({"w": np.full(8, 1e15)}, weight=1000),
            *(state.push({"w": -step}) for state, step in zip(honest, steps, strict=True)),
        )
    assert (np.abs((await vandal.pull())["w"] - truth).max() < 0.01) == survives


async def test_timers_charge_each_side_for_its_own_phases(broker, client):
    model = {"w": np.zeros(300_000, np.float32)}
    state = await client.open("model", model, codec="q4")
    model["w"] += 1
    await state.sync(model)
    assert all(client.timers.seconds[phase] > 0 for phase in ("compute", "encode", "wait", "apply"))
    assert all(broker.timers.seconds[phase] > 0 for phase in ("send", "wait", "merge"))
    assert client.timers.seconds["merge"] == broker.timers.seconds["compute"] == 0
    assert sum(client.timers.shares.values()) == pytest.approx(1)
