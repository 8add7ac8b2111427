import gc
import os

import pytest
from hypothesis import settings
from support.clusters import Cluster

pytest_plugins = ["support.daemons", "support.numerics"]  # for their fixtures

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "JOB_COMPLETION_INDEX")

# Idle threads of BLAS and OpenMP would spin, on cores that other tests need.
os.environ |= {"OPENBLAS_THREAD_TIMEOUT": "4", "OMP_WAIT_POLICY": "PASSIVE"}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every full collection, and every search for optimizers, walks all the frameworks


@pytest.fixture(autouse=True)
def no_ambient_run(monkeypatch):
    """Keep tests away from a broker or a rank that the developer's shell has configured."""
    for name in list(os.environ):
        if name.startswith(("SYNCLINE_", "SLURM_", "OMPI_", "PMI_")) or name in RANK_VARIABLES:
            monkeypatch.delenv(name)


@pytest.fixture
async def cluster():
    async with Cluster() as cluster:
        yield await cluster.start()
