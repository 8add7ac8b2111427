import re
import runpy

import numpy as np
import pytest
from sklearn.cluster import KMeans
from support import ROOT
from support.cli_processes import cli, succeeded

EXAMPLES = ROOT / "examples"


@pytest.fixture
def launch(tmp_path):
    def launch(workers, script, *arguments):
        command = ["run", "-n", workers, "--restarts", 0, EXAMPLES / script, *arguments]
        return succeeded(cli(*command, cwd=tmp_path))

    return launch


def figures(output, label, workers):
    found = [float(figure) for figure in re.findall(rf"{label} (\d+\.\d+)", output)]
    assert len(found) == workers, output
    return found


def test_kmeans_on_three_workers_is_scikit_learns_on_all_the_points(launch):
    output = launch(3, "kmeans.py")
    points = runpy.run_path(EXAMPLES / "kmeans.py")["make_points"]()
    reference = KMeans(5, init=points[:5], n_init=1, tol=0).fit(points)
    assert f"sizes {np.bincount(reference.labels_).tolist()}" in output
    assert figures(output, "inertia", 1) == pytest.approx([reference.inertia_])


def test_the_embedding_table_learns_and_no_worker_downloads_it(launch):
    output = launch(2, "embedding_table.py", "--steps", 150)
    assert max(figures(output, "loss", 2)) < 0.4
    assert max(figures(output, "received", 2)) < 64 / 10


def test_revesz_regression_finds_the_function(launch):
    assert max(figures(launch(2, "revesz_regression.py"), "error", 2)) < 0.003


def test_consensus_sgd_stops_near_the_truth(launch):
    assert max(figures(launch(2, "consensus_sgd.py"), "from the truth", 2)) < 0.15


def test_the_mlp_ends_the_same_on_both_workers(launch):
    first, second = figures(launch(2, "mlp.py"), "accuracy", 2)
    assert first == second > 0.8
