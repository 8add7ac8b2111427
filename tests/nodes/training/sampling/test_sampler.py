"""`run.sampler` alone and on a real broker. The model counts its samples, under the rule `sum`."""

import logging
import os
import tracemalloc
from itertools import islice
from queue import Queue

import numpy as np
import pytest
from support.joining import eventually, in_background, serving, together
from support.loaders import prefetched, steps_of

import syncline
from syncline.nodes.broker.archive import Survivors
from syncline.nodes.copies import copies_in, parse_copy
from syncline.nodes.training.sampling.hand import Hand
from syncline.protocol.batches import Shuffle
from syncline.protocol.messages import Rollback

SIZE = 103
COUNTING = {"rule": "sum", "codec": "raw", "grace": 10_000}  # so that a wait for the grace is a failure


@pytest.fixture
def hub():
    with serving() as hub:
        yield hub


def counter():
    return {name: np.zeros(SIZE, np.float32) for name in "abc"}


def train(run, model, step, samples=len):
    for counts in model.values():
        np.add.at(counts, step, 1)
    run.step(samples(step))


def counts_in(model):
    return set(np.concatenate(list(model.values())).tolist())


def undisturbed(batch_size=4, **how):
    with syncline.join(counter()) as run:
        return list(run.sampler(SIZE, batch_size, **how))


def flat(batches):
    return [index for batch in batches for index in batch]


# Alone


def test_alone_each_epoch_is_a_shuffle_that_ends_with_a_short_batch():
    with syncline.join(counter()) as run:
        sampler = run.sampler(10, 4, epochs=2)
        batches = list(sampler)
    assert [len(batch) for batch in batches] == [4, 4, 2] * 2 and len(sampler) == 6
    assert sorted(flat(batches[:3])) == sorted(flat(batches[3:])) == list(range(10))
    assert batches[:3] != batches[3:] and {type(index) for index in flat(batches)} == {int}
    assert undisturbed(seed=1) == undisturbed(seed=np.int64(1)) != undisturbed(seed=-1)


def test_a_billion_indices_are_not_held(hub):
    with hub.join(counter()) as run:
        tracemalloc.start()
        sampler = run.sampler(10**9, 32, epochs=1000)
        drawn = flat(islice(sampler, 100))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert len(set(drawn)) == 3200 and len(sampler) == 31_250_000_000 and peak < 2 << 20


def test_a_loop_over_epochs_gets_the_next_epoch_each_time_even_from_a_new_sampler():
    with syncline.join(counter()) as run:
        sampler = run.sampler(SIZE, 4)
        assert [*sampler, *sampler, *run.sampler(SIZE, 4)] == undisturbed(epochs=3)


def test_a_second_loop_over_several_epochs_is_empty_and_says_why(caplog):
    with syncline.join(counter()) as run:
        sampler = run.sampler(SIZE, 4, epochs=2)
        assert (len(list(sampler)), list(sampler)) == (len(sampler), [])
    assert "leave epochs= out" in caplog.text


@pytest.mark.parametrize("ahead", [0, 5])
def test_a_loop_that_is_left_early_goes_on_with_the_first_batch_that_no_step_trained(ahead):
    with syncline.join(model := counter()) as run:
        sampler = run.sampler(SIZE, 4)
        next(prefetched(sampler, ahead))  # a look at the shapes
        seen = []
        for most in (3, 1, 100):
            for step in islice(steps_of(sampler, ahead), most):
                train(run, model, step)
                seen.append(step)
    assert seen == undisturbed()


@pytest.mark.parametrize(
    "wrong",
    [
        *({"size": size} for size in (0, -1, 2**63, 10.0, [1, 2], True)),
        *({"batch_size": batch_size} for batch_size in (0, None, "32", 10**10)),
        *({"epochs": epochs} for epochs in (0, 1.5, None, 2**62)),
        *({"seed": seed} for seed in (None, 0.5, "a", 2**70)),
    ],
    ids=str,
)
def test_a_wrong_argument_is_named(wrong):
    with syncline.join(counter()) as run, pytest.raises(syncline.UsageError, match=f"'s {min(wrong)} is"):
        run.sampler(**{"size": 10, "batch_size": 2} | wrong)


def test_other_data_a_loop_inside_a_loop_and_a_closed_run_are_refused():
    with syncline.join(counter()) as run:
        sampler = run.sampler(SIZE, 4)
        with pytest.raises(syncline.UsageError, match="already has a sampler of size 103"):
            run.sampler(20, 4)
        outer, inner = iter(sampler), iter(sampler)
        assert next(outer) == next(inner)
        with pytest.raises(syncline.UsageError, match="a loader of its own"):
            next(outer)
    for call in (lambda: next(inner), lambda: run.sampler(SIZE, 4)):
        with pytest.raises(syncline.UsageError, match="is closed"):
            call()


def test_a_forked_child_is_refused(monkeypatch):
    with syncline.join(counter()) as run, monkeypatch.context() as child:
        batches = iter(run.sampler(SIZE, 4))
        child.setattr(os, "getpid", lambda: -1)
        with pytest.raises(syncline.UsageError, match="as batch_sampler"):
            next(batches)


# With a broker

SAMPLES = {"lengths": len, "tokens": lambda step: 2 * len(step), "steps": lambda step: 1}


@pytest.mark.parametrize("samples", SAMPLES)
@pytest.mark.parametrize(("ahead", "accumulated"), [(0, 1), (0, 3), (1, 2), (4, 1), (8, 3)])
def test_one_worker_that_stops_and_resumes_gets_the_batches_of_an_undisturbed_run(
    hub, ahead, accumulated, samples
):
    seen = []
    for most in (2, 7, 1 if samples == "lengths" else 3, 100, 100):
        with hub.join(model := counter(), every=3, **COUNTING) as run:
            for step in islice(steps_of(run.sampler(SIZE, 4, epochs=2), ahead, accumulated), most):
                train(run, model, step, SAMPLES[samples])
                seen += step
    assert seen == flat(undisturbed(epochs=2)) and counts_in(model) == {2}


def test_a_resumed_loop_over_epochs_skips_those_that_are_done_wherever_its_count_begins(hub, caplog):
    def steps_in(epochs, sets_the_epoch=False):
        with hub.join(model := counter(), every=10, **COUNTING) as run:
            sampler = run.sampler(SIZE, 4)
            for epoch in epochs:
                if sets_the_epoch:
                    sampler.set_epoch(epoch)
                yield len([train(run, model, step) for step in sampler])

    assert list(steps_in(range(2))) == [26, 26] and "is empty" not in caplog.text
    assert list(steps_in(range(3))) == [0, 0, 26] and caplog.text.count("ask for more epochs") == 1
    assert list(steps_in(range(3, 5), sets_the_epoch=True)) == [26, 26]
    assert counts_in(hub.pull()) == {5}


def test_the_position_outlives_the_broker_and_unsynced_steps_are_dealt_again(tmp_path):
    with serving(tmp_path) as hub, pytest.raises(KeyError), hub.join(model := counter(), every=5) as run:
        for step in islice(run.sampler(SIZE, 4), 12):
            train(run, model, step)
        raise KeyError
    with serving(tmp_path) as hub, hub.join(counter()) as run:
        assert list(run.sampler(SIZE, 4)) == undisturbed()[10:]


def test_a_state_that_is_rebuilt_from_a_workers_copy_skips_nothing_and_repeats_little(
    hub, tmp_path, monkeypatch
):
    monkeypatch.setenv("SYNCLINE_COPIES", str(tmp_path / "copies"))
    with hub.join(model := counter(), every=3, **COUNTING) as run:
        for step in islice(run.sampler(SIZE, 4, epochs=9), 30):
            train(run, model, step)
    (path,) = copies_in(tmp_path / "copies")
    Survivors([]).rebuild(tmp_path / "rebuilt", {"model": 1}, {"model": parse_copy(path.read_bytes(), path)})
    with serving(tmp_path / "rebuilt") as heir, heir.join(counter()) as run:
        first = next(iter(run.sampler(SIZE, 4, epochs=9)))
    assert 24 <= undisturbed(epochs=9).index(first) <= 30


def test_a_copy_gets_no_position_that_a_rollback_has_undone():
    hand = Hand(Shuffle(SIZE, 0))
    hand.note_position(5, ((0, 40),), base=5)
    assert hand.position_at(6, Rollback(1, version=4, to=2, weight=8, id=1)).stretches == ((0, 40),)
    assert hand.position_at(6, Rollback(1, version=6, to=2, weight=8, id=1)) is None


def test_a_loader_that_draws_on_a_thread_of_its_own_is_counted_by_its_samples(hub):
    def load(sampler, queue):
        for batch in sampler:
            queue.put(batch)
        queue.put(None)

    with hub.join(model := counter(), every=3, **COUNTING) as run:
        loaded = in_background(load, run.sampler(SIZE, 4), queue := Queue(5))
        for _ in range(7):
            train(run, model, queue.get() + queue.get())
        eventually(queue.full)
    queue.get()
    assert isinstance(loaded.exception(timeout=60), syncline.UsageError)
    with hub.join(model := counter()) as run:
        loaded = in_background(load, run.sampler(SIZE, 4), queue := Queue(5))
        for step in iter(queue.get, None):
            train(run, model, step)
    assert counts_in(model) == {1} and loaded.result(timeout=60) is None


@pytest.mark.parametrize(
    "ways",
    [{"every": 3}, {"every": 3, "overlap": True}, {"every": 6, "fragments": 3}, {"auto": True}],
    ids=str,
)
@pytest.mark.parametrize("own_loop", [False, True], ids=["epochs=", "own loop"])
def test_workers_with_different_loaders_cover_each_epoch_once(hub, ways, own_loop):
    def worker(rank):
        batch_size, ahead, accumulated = [(4, 0, 1), (3, 4, 1), (4, 2, 3)][rank]
        with syncline.join(model := counter(), broker=hub.address, workers=3, **ways, **COUNTING) as run:
            sampler = run.sampler(SIZE, batch_size, epochs=1 if own_loop else 3)
            for _ in range(3 if own_loop else 1):
                for step in steps_of(sampler, ahead, accumulated):
                    train(run, model, step)
                    seen.extend(step)
        return run.samples, counts_in(model)

    seen = []
    results = together(worker, 3)
    assert sorted(seen) == sorted(list(range(SIZE)) * 3)
    assert [samples for samples, _ in results] == [3 * SIZE] * 3
    if "auto" not in ways:  # which gives a late delta less weight
        assert [counts for _, counts in results] == [{3}] * 3


def test_a_worker_with_nothing_left_waits_and_trains_what_a_lost_one_held(hub):
    def survivor():
        with hub.join(model := counter(), every=1000, wait=False, **COUNTING) as run:
            for step in steps_of(run.sampler(SIZE, 4), ahead=2):
                train(run, model, step)
        return counts_in(model)

    with pytest.raises(KeyError), hub.join(model := counter(), every=1000, **COUNTING) as doomed:
        for step in islice(doomed.sampler(SIZE, 4), 5):
            train(doomed, model, step)
        result = in_background(survivor)
        eventually(lambda: "idle" in [worker.activity for worker in hub.members()])
        raise KeyError
    assert result.result(timeout=60) == {1}


def test_the_batches_of_a_refused_delta_are_dealt_again(hub):
    with hub.join(model := counter(), every=2, **COUNTING) as run:
        for number, step in enumerate(run.sampler(SIZE, 4)):
            if number == 4:
                before = {name: counts.copy() for name, counts in model.items()}
                model["a"][0] = np.nan
            try:
                train(run, model, step)
            except syncline.RefusedError:
                for name, counts in before.items():
                    model[name][:] = counts
    assert (number, counts_in(model)) == (27, {1})


@pytest.mark.parametrize("other", [{"size": SIZE + 1}, {"seed": 1}], ids=str)
def test_another_size_or_seed_is_refused_and_nothing_is_lost(hub, other):
    def refused(text):
        with hub.join(counter(), wait=False) as run, pytest.raises(syncline.MismatchError, match=text):
            run.sampler(**{"size": SIZE, "batch_size": 4} | other)

    with hub.join(counter(), **COUNTING) as run:
        run.sampler(5, 1)  # nothing of it counts, so it binds nobody
    with hub.join(model := counter()) as run:
        sampler = run.sampler(SIZE, 4)
        in_background(refused, "has another worker with a sampler of size 103 and seed 0").result(timeout=60)
        train(run, model, next(iter(sampler)))
    refused("was trained with a sampler of size 103 and seed 0")
    with hub.join(counter()) as run:
        assert list(run.sampler(SIZE, 4)) == undisturbed()[1:]


def test_batches_that_no_step_follows_are_named_at_the_end_and_stay_to_be_drawn(hub, caplog):
    with hub.join(model := counter()) as run:
        for step in run.sampler(SIZE, 4):
            if len(step) == 4:
                train(run, model, step)
    assert "3 samples of the sampler of state 'model' did not count" in caplog.text
    with hub.join(model) as run:
        assert list(run.sampler(SIZE, 4)) == undisturbed()[-1:]


@pytest.mark.parametrize("ahead", [0, 3])
def test_two_models_that_share_one_sampler_do_not_wait_for_each_other(hub, ahead):
    def worker(rank):
        models = counter(), counter()
        ways = COUNTING | {"workers": 2, "every": 2}
        with hub.join(models[0], name="g", **ways) as g, hub.join(models[1], name="d", **ways) as d:
            for step in steps_of(g.sampler(SIZE, 4 + rank, epochs=2), ahead):
                train(d, models[1], step)
                train(g, models[0], step)
        return list(map(counts_in, models))

    assert together(worker) == [[{2}, {2}]] * 2


def test_estimators_that_join_after_their_first_batch_cover_the_epoch_once(hub, monkeypatch, caplog):
    from sklearn.linear_model import SGDRegressor

    from syncline.nodes.training.sampling import sampler

    x = np.random.default_rng(0).normal(size=(SIZE, 3))
    monkeypatch.setattr(sampler, "world_size", lambda: 2)
    models = [SGDRegressor() for _ in range(2)]
    runs = [hub.join(model, every=3, workers=2) for model in models]
    loops = [iter(run.sampler(SIZE, 4)) for run in runs]
    seen = []
    for rank in range(2):
        monkeypatch.setattr(sampler, "rank", lambda rank=rank: rank)
        seen.append(next(loops[rank]))

    def worker(rank):
        with runs[rank] as run:
            batch = seen[rank]
            while batch:
                models[rank].partial_fit(x[batch], x[batch, 0])
                run.step(len(batch))
                seen.append(batch := next(loops[rank], []))
        return run.samples

    with caplog.at_level(logging.WARNING, "syncline"):
        assert together(worker) == [SIZE] * 2
    assert sorted(flat(seen)) == list(range(SIZE)) and "dropped" not in caplog.text
