"""hivemind's butterfly all-reduce with 8-bit compression, on a private DHT of the workers alone."""

import time
import warnings

import hivemind
import torch
from hivemind.averaging.control import AveragingStage
from hivemind.compression import Uniform8BitQuantization

from .member import Worker, obey


class HivemindWorker(Worker):
    def introduce(self, address, peers):
        self.dht = hivemind.DHT(
            initial_peers=peers,
            host_maddrs=[f"/ip4/{address}/tcp/0"],
            use_ipfs=False,
            use_relay=False,
            auto_nat=False,
            nat_port_map=False,
            start=True,
        )
        return [str(address) for address in self.dht.get_visible_maddrs()]

    def join(self, port, **_):
        tensor = torch.from_numpy(self.values).share_memory_()
        self.values = tensor.numpy()
        self.averager = hivemind.DecentralizedAverager(
            [tensor],
            self.dht,
            prefix=f"round{port}",
            target_group_size=self.hosts,
            min_group_size=self.hosts,
            min_matchmaking_time=1.0,
            request_timeout=0.5,
            compression=Uniform8BitQuantization(),
            allow_state_sharing=False,
            start=True,
        )

    def prepare(self, number):
        super().prepare(number)
        # hivemind's own optimizer finds its group while training goes on, so that is not timed.
        self.step = self.averager.step(require_trigger=True, wait=False, timeout=120)
        while self.step.stage != AveragingStage.AWAITING_TRIGGER and not self.step.done():
            time.sleep(0.01)

    def average(self):
        self.step.allow_allreduce()
        self.step.result()

    def leave(self):
        self.averager.shutdown()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "torch.quantize_per_tensor")
    torch.set_num_threads(1)
    obey(HivemindWorker())
