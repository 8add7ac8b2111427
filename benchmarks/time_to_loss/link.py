"""The link's rate, and a check that gloo finds it as slow as it should be."""

import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from network import PACKET_BURST_BYTES, PAYLOAD_SHARE

from .hosts import shaped_machines, start_directly
from .job import Mailbox
from .methods import start_gloo
from .results import WrongResult

WORKERS = 4
ALL_REDUCE_STEPS = 100
TOLERANCE = 0.05
ACKNOWLEDGEMENT_SHARE = 66 / 1514  # at such rates each packet gets one, and they use the link too
SMALL_BYTES = 8000  # about a fragment's delta


def bits_per_second(parameters, step_seconds):
    """The rate at which a ring all-reduce of float32 takes ALL_REDUCE_STEPS."""
    payload_bits = 2 * (WORKERS - 1) / WORKERS * parameters * 32
    return payload_bits / PAYLOAD_SHARE * (1 + ACKNOWLEDGEMENT_SHARE) / (ALL_REDUCE_STEPS * step_seconds)


def measure(parameters, step_seconds):
    rate = bits_per_second(parameters, step_seconds)
    with tempfile.TemporaryDirectory() as directory, shaped_machines(directory, [rate] * WORKERS) as machines:
        processes = start_directly(machines, ["-m", __name__, directory, parameters], output=None)
        if any([process.wait() for process in processes]):
            raise WrongResult("The link could not be measured.")
        all_reduce, small = Mailbox(Path(directory)).read("seconds", list[float])
    return {
        "bits_per_second": round(rate),
        "all_reduce_steps": round(all_reduce / step_seconds, 1),
        "small_bits_per_second": round(SMALL_BYTES * 8 / small),
    }


def check(link):
    if abs(link["all_reduce_steps"] / ALL_REDUCE_STEPS - 1) > TOLERANCE:
        raise WrongResult(f"An all-reduce took {link['all_reduce_steps']} steps, not {ALL_REDUCE_STEPS}.")
    if link["small_bits_per_second"] > link["bits_per_second"] * SMALL_BYTES / (
        SMALL_BYTES - PACKET_BURST_BYTES
    ):
        raise WrongResult(f"A small message passed the shaper: {link}")


def _probe(mailbox, parameters):
    def least_seconds(transfer, repeats):
        times = []
        for _ in range(repeats):
            time.sleep(0.1)  # the buckets fill
            dist.barrier()
            started = time.monotonic()
            transfer()
            times.append(time.monotonic() - started)
        return min(times)

    def there_and_back():
        if dist.get_rank() < 2:
            for move in (dist.send, dist.recv) if dist.get_rank() == 0 else (dist.recv, dist.send):
                move(torch.zeros(SMALL_BYTES, dtype=torch.uint8), 1 - dist.get_rank())

    start_gloo()
    all_reduce = least_seconds(lambda: dist.all_reduce(torch.ones(parameters)), repeats=2)
    small = least_seconds(there_and_back, repeats=5) / 2
    if dist.get_rank() == 0:
        mailbox.write("seconds", [all_reduce, small])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _probe(Mailbox(Path(sys.argv[1])), int(sys.argv[2]))
