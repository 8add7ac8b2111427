"""torch.distributed's all-reduce over gloo, in float32 or, as DDP's compression hook does it, in bf16."""

import os

import torch
import torch.distributed as dist

from .member import Worker, obey


class GlooWorker(Worker):
    def join(self, codec, addresses, port, **_):
        dist.init_process_group(
            "gloo", init_method=f"tcp://{addresses[0]}:{port}", rank=self.rank, world_size=self.hosts
        )
        self.tensor = torch.from_numpy(self.values)
        self.halved = torch.zeros_like(self.tensor, dtype=torch.bfloat16) if codec == "bf16" else None

    def average(self):
        if self.halved is None:
            dist.all_reduce(self.tensor.div_(self.hosts))
        else:
            dist.all_reduce(self.halved.copy_(self.tensor).div_(self.hosts))
            self.tensor.copy_(self.halved)

    def leave(self):
        dist.destroy_process_group()
        del self.tensor, self.halved


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    torch.set_num_threads(1)  # as torchrun does for workers that share a machine
    obey(GlooWorker())
