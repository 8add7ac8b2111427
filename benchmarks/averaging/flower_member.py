"""Flower's FedAvg over a direct gRPC stream, which polls nothing. Runs as `server` or as `worker`.

Flower's server sets the pace, and calls `fit` on its clients. So here a round starts when `fit` may return
its arrays, and ends when the next `fit` is handed the average.
"""

import logging
import os
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from threading import Thread

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

from .member import Worker, obey

# Flower installs signal handlers, so it needs the main thread. It keeps it: one measurement to a process.
for_main_thread = SimpleQueue()


class FlowerServer:
    def open(self, hosts, addresses, port, **_):
        strategy = FedAvg(
            min_fit_clients=hosts,
            min_available_clients=hosts,
            fraction_evaluate=0,
            initial_parameters=ndarrays_to_parameters([np.zeros(1, np.float32)]),
        )
        for_main_thread.put(
            partial(
                start_server,
                server_address=f"{addresses[0]}:{port}",
                config=ServerConfig(num_rounds=10**6),
                strategy=strategy,
            )
        )
        # A client does not retry a refused connection.
        while True:
            with suppress(ConnectionRefusedError), socket.create_connection((addresses[0], port)):
                return
            time.sleep(0.01)

    def timers(self):
        return {}


class Client(NumPyClient):
    def __init__(self):
        self.given, self.to_send = SimpleQueue(), SimpleQueue()

    def fit(self, parameters, config):
        self.given.put(parameters.pop())
        return [self.to_send.get()], 1, {}


class FlowerWorker(Worker):
    def join(self, addresses, port, **_):
        self.client = Client()
        for_main_thread.put(
            partial(start_client, server_address=f"{addresses[0]}:{port}", client=self.client.to_client())
        )
        self.client.given.get()

    def average(self):
        self.client.to_send.put(self.values)
        self.values = self.client.given.get()


def obey_then_exit(member):
    try:
        obey(member)
    except Exception:
        sys.excepthook(*sys.exc_info())
    os._exit(0)


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    member = FlowerServer() if sys.argv[1] == "server" else FlowerWorker()
    Thread(target=obey_then_exit, args=[member], daemon=True).start()
    for_main_thread.get()()
