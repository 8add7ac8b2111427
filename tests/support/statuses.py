"""Made-up statuses, for the views."""

from syncline.protocol.status import ShardStatus, StateStatus, Status, WorkerStatus

HOSTILE = '\x1b[2J[bold]"a\\b"\n\x9b\u202e:smile:'


def worker_status(rank, name=None):
    return WorkerStatus(
        name=name or f"rank {rank} on box",
        rank=rank,
        host="box",
        activity="working",
        pushes=7,
        samples=896.0,
        samples_per_second=1234.4,
        waiting_share=0.25,
        bytes_sent=1_500_000,
        bytes_received=999_999,
        last_heard=0.5,
        timers={"compute": 3.0, "wait": 1.0},
    )


def status_of(workers, **fields):
    state = {
        "name": "model",
        "version": 42,
        "weight": 5376.0,
        "loss": 0.3125,
        "losses": [(version, 1 / version) for version in range(1, 43)],
        "mode": "rounds",
        "rule": "diloco",
        "codec": "q4",
        "bytes": 992_000,
        "waiting_for": [],
        "blocker": None,
    }
    shards = [
        ShardStatus(0, "tcp://10.0.0.1:7700", True, {"merge": 2.0}, 10, 20),
        ShardStatus(1, "tcp://10.0.0.2:7700", False, {"merge": 5.0}, 30, 40),
    ]
    return Status(
        125.0, True, False, {"merge": 2.0}, shards, [StateStatus(**state | fields, workers=workers)]
    )
