"""The CNN example in short form, as real processes, on real data."""

import re
from contextlib import ExitStack, contextmanager

import pytest
from safetensors import safe_open
from support import ROOT
from support.joining import serving
from support.needs import need_fashion_mnist

EXAMPLES = ROOT / "examples"

pytestmark = pytest.mark.timeout(400)


@contextmanager
def two_workers(hub, script, *arguments):
    with ExitStack() as stack:
        yield [
            stack.enter_context(hub.start(EXAMPLES / script, *arguments, rank=rank, workers=2))
            for rank in range(2)
        ]


def number_after(label, text):
    return float(re.search(rf"{label} ([\d.e-]+\d)", text)[1])


@pytest.fixture(autouse=True)
def no_false_alarm(capfd):
    """In the workers, which write to this process's stderr."""
    yield
    assert not re.search("being undone|were replaced|does not travel|same deltas", capfd.readouterr().err)


def test_the_cnn_learns_and_the_evaluator_keeps_its_best_version(tmp_path):
    need_fashion_mnist()
    best = tmp_path / "best.safetensors"
    with serving() as hub, hub.start(EXAMPLES / "evaluator.py", "-o", best) as evaluator:
        evaluator.read_until("waiting")
        with two_workers(hub, "cnn.py", "--samples", 10_240) as workers:
            first, _ = [worker.output() for worker in workers]
        report = evaluator.output()
        final = hub.pull()
    assert number_after("test accuracy", first) > 0.75

    scores = dict(re.findall(r"version (\d+): validation accuracy (\S+)", report))
    assert list(scores)[-1] == str(final.version)
    with safe_open(best, "np") as kept:
        assert scores[kept.metadata()["version"]] == max(scores.values())
        assert 0 < kept.get_tensor("0.1.num_batches_tracked") <= final["0.1.num_batches_tracked"]
