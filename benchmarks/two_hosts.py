"""Runs a benchmark's workers on two hosts with a shaped link, one thread each. Host 0 has the broker too."""

import os
import subprocess
import sys
from contextlib import ExitStack

from network import Network


def is_worker():
    return "SYNCLINE_RANK" in os.environ


def run_workers(rate):
    """Start this script again on both hosts, ready for `syncline.join` and for gloo, and exit as they do."""
    with Network(hosts=2, rate=rate) as net, ExitStack() as stack:

        def start(host, argv, **settings):
            process = stack.enter_context(subprocess.Popen(net.command(host, argv), **settings))
            stack.callback(process.terminate)
            return process

        address = f"tcp://{net.address(0)}:7700"
        broker = [sys.executable, "-m", "syncline.launch", "broker", "--bind", address, "--insecure"]
        start(0, broker, stdout=subprocess.DEVNULL, env=os.environ | {"SYNCLINE_LOG_LEVEL": "error"})
        variables = os.environ | {
            "SYNCLINE_BROKER": address,
            "SYNCLINE_WORLD_SIZE": "2",
            "MASTER_ADDR": net.address(0),
            "MASTER_PORT": "7701",
            "GLOO_SOCKET_IFNAME": "eth0",
            "TORCH_CPP_LOG_LEVEL": "ERROR",
            "OMP_NUM_THREADS": "1",
        }
        workers = [
            start(rank, [sys.executable, *sys.argv], env=variables | {"SYNCLINE_RANK": str(rank)})
            for rank in range(2)
        ]
        sys.exit(workers[0].wait() or workers[1].wait())
