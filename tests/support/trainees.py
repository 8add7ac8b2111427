"""What is promised of every framework's models, for a `Trainee` of each."""

import logging
import os
import signal
import sys

import numpy as np
import pytest

import syncline
from syncline.nodes.adapters.arrays import to_numpy
from syncline.nodes.adapters.detect import adapt
from syncline.nodes.worker.client import roll_back

from . import ROOT
from .joining import eventually, serving

SIZE = 64
BATCH = 4
X = np.random.default_rng(0).normal(1, 1, (SIZE, 3)).astype(np.float32)
Y = X.sum(1, keepdims=True)


class Trainee:
    """A small network with batch statistics and Adam. Its integer tensor `seen` counts each sample."""

    model = None
    optimizer = None
    options = ()

    def train(self, x, y, counts):
        """One step, which adds `counts` to `seen`. Returns the loss."""
        raise NotImplementedError

    def step(self, batch, scale=1):
        counts = np.bincount(batch, minlength=SIZE).astype(np.int32)
        return self.train(X[batch], Y[batch] * np.float32(scale), counts)

    def steps(self, numbers, run=None, scale=1):
        for number in numbers:
            loss = self.step(np.arange(number * BATCH, (number + 1) * BATCH) % SIZE, scale)
            if run:
                run.step(BATCH, loss)

    def join(self, hub, **options):
        return hub.join(self.model, **{"optimizer": self.optimizer, **dict(self.options), **options})

    def values(self, names):
        tensors = adapt(self.model).tensors()
        return {name: to_numpy(tensors[name]).copy() for name in names}


def assert_same(values, others):
    np.testing.assert_equal(dict(values), dict(others))


def statistics_in(names):
    return {name for name in names if "mean" in name or "var" in name}


def warnings_in(caplog):
    return [r.message for r in caplog.records if r.name == "syncline" and r.levelno >= logging.WARNING]


def _work(trainee, address, at_step):
    """`at_step` is called with 0 once it has joined."""
    options = {"every": 2, "rule": "sum", "codec": "q8", "workers": 2, **dict(trainee.options)}
    with syncline.join(trainee.model, trainee.optimizer, broker=address, **options) as run:
        at_step(0)
        for number, batch in enumerate(run.sampler(SIZE, BATCH, epochs=2), 1):
            run.step(len(batch), trainee.step(batch))
            at_step(number)


def work_as_a_process(kind):
    def at_step(number):
        print("joined", flush=True)
        if number == 5 and sys.argv[1] == "doomed":
            os.kill(os.getpid(), signal.SIGKILL)

    trainee = kind(seed=1)
    _work(trainee, None, at_step)
    np.savez(sys.argv[1], **{n: to_numpy(t) for n, t in adapt(trainee.model).tensors().items()})


class Promises:
    """The base of a test class, which sets `kind`."""

    kind = Trainee

    @pytest.fixture
    def hub(self, tmp_path, monkeypatch):
        monkeypatch.setenv("SYNCLINE_COPIES", str(tmp_path / "copies"))
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
        with serving(tmp_path / "broker", keep=100, keep_every=1) as hub:
            yield hub

    @pytest.mark.parametrize("given_as", ["optimizer", "keep"])
    def test_a_run_that_is_stopped_and_resumed_has_the_bits_of_the_plain_script(self, hub, caplog, given_as):
        for seed, numbers in enumerate([range(3), range(3, 7)]):
            trainee = self.kind(seed)
            options = {"optimizer": None, "keep": {"it": trainee.optimizer}}
            is_kept = given_as == "keep" and trainee.optimizer is not None
            with trainee.join(hub, every=2, codec="raw", **(options if is_kept else {})) as run:
                trainee.steps(numbers, run)
        plain = self.kind()
        plain.steps(range(7))
        final = hub.pull()
        assert_same(plain.values(final), final)
        assert not warnings_in(caplog)

        loaded = self.kind(2)
        final.load_into(loaded.model)
        assert_same(loaded.values(final), final)

    def test_after_a_rollback_the_optimizer_starts_anew(self, hub, caplog):
        trainee = self.kind()
        with trainee.join(hub, codec="raw") as run:
            run.sync()
            trainee.steps(range(2), run, scale=1e12)
            hub.ask(lambda client: roll_back(client, "model", 1))
            eventually(lambda: run._syncer.must_go_back)
            run.step()
            trainee.steps(range(3), run)
        plain = self.kind()
        plain.steps(range(3))
        final = hub.pull()
        assert_same(plain.values(final), final)
        assert "restart this worker" not in caplog.text

    @pytest.mark.parametrize("ways", [{"overlap": True}, {"fragments": 2}])
    def test_syncs_may_overlap_and_go_in_parts(self, hub, ways, caplog):
        trainee = self.kind()
        with trainee.join(hub, every=2, codec="raw", **ways) as run:
            trainee.steps(range(6), run)
        plain = self.kind()
        plain.steps(range(6))
        final = hub.pull()
        # A landing overwrites statistics, so only the rest goes as without syncline.
        for name, values in plain.values(final.keys() - statistics_in(final)).items():
            np.testing.assert_allclose(final[name], values, atol=1e-4, err_msg=name)
        assert_same(trainee.values(final), final)
        assert not warnings_in(caplog)

    def test_auto_sees_a_neural_network_whose_statistics_are_buffers(self, hub):
        trainee = self.kind()
        with trainee.join(hub, auto=True) as run:
            trainee.steps(range(3), run)
            tensors = run._state.definition.tensors
        assert hub.state().rule.startswith("iso")
        statistics = statistics_in(spec.name for spec in tensors)
        assert len(statistics) == 2
        assert {spec.name for spec in tensors if spec.buffer} == statistics


class PromisesOfProcesses(Promises):
    """The test's file calls `work_as_a_process` when it is run."""

    def test_two_processes_end_alike_and_count_each_sample_once_although_one_is_killed(
        self, hub, tmp_path, request
    ):
        """This process is the other worker, which saves a start."""
        result = tmp_path / "result.npz"
        started = []

        def start(argument):
            started.append(hub.start(request.path, argument, rank=1, workers=2))
            request.addfinalizer(lambda process=started[-1]: process.__exit__(None, None, None))
            started[-1].read_until("joined")

        def at_step(number):
            if number == 0:
                start("doomed")
            if number == 5:  # two rounds are over, so the other needs nothing more to get as far
                assert started[0].wait() == -signal.SIGKILL
                start(result)

        trainee = self.kind()
        _work(trainee, hub.address, at_step)
        started[1].output()
        final = hub.pull()
        (seen,) = (final[name] for name in final if name.endswith("seen"))
        assert set(seen.tolist()) == {2} and final.weight == 2 * SIZE
        assert_same(trainee.values(final), final)
        with np.load(result) as theirs:
            assert_same({name: theirs[name] for name in final}, final)
