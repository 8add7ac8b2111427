"""Real traffic to start from: one worker that uses every call, recorded in the simulator."""

from contextlib import contextmanager

import numpy as np
from simulation.programs import drawn
from simulation.world import Worker, World

from syncline.nodes.worker.core import Model
from syncline.protocol import frames, layout
from syncline.protocol.rows import Rows
from syncline.runtime.limits import Limits

OPTIONS = [
    {"rule": "sum", "codec": "raw", "mode": "async", "staleness": 1},
    {"rule": "mean", "codec": "q4"},
    {"rule": "fedadam", "codec": "topk"},
    {"rule": "iso", "codec": "n2"},
    {"rule": "trimmed_mean", "codec": "bf16"},
]


@contextmanager
def cluster(directory, shards, seed=0):
    """Its chunks are so small that a tiny state has several frames on each shard."""
    with World(directory, seed=seed, shards=shards, limits=Limits(state_bytes=1 << 16)) as world:
        world.set(layout, "CHUNK_ELEMENTS", 20)
        world.set(layout, "SPAN_BYTES", 40)
        world.set(frames, "_CHUNKS_OF_WORK", 2)
        yield world.start_brokers()


def use_everything(world, name, options):
    worker, numbers = Worker(world, name), np.random.default_rng(0)
    arrays = drawn(numbers) | {"empty": np.zeros((0, 3), np.float32), "variance": np.ones(2, np.float32)}
    model = Model(arrays, ["variance"], {"frozen": "00"}, {"tied": "w"})
    state = worker.do(worker.core.open(name, model, options, {}))
    worker.do(state.push(drawn(numbers), 2, 0.5))
    if options["rule"] in ("sum", "mean"):
        worker.do(state.push({"table": Rows([0, 6], np.ones((2, 3)))}))
    arrays["variance"] += 1
    worker.do(state.sync(arrays, drop_if_stale=True))
    worker.do(state.pull_rows({"table": [1, 5], "count": [0], "empty": []}))
    worker.do(state.replace(arrays))
    worker.network.connections_of(worker)[0].cut()
    worker.do(worker.core.newer({}, name))
    worker.start(state.push(drawn(numbers), "heavy"))
    worker.do(worker.core.status())
    worker.do(state.finish(arrays, 1), 120)
    worker.do(worker.core.close())
    world.clock.run(0.1)


def recorded(options, shards):
    """Every frame, with the pipe that carried it."""
    traffic = []
    with cluster(None, shards) as world:
        world.network.tap = lambda pipe, frame: traffic.append((pipe, frame)) or [frame]
        use_everything(world, "recorded", options)
    return traffic
