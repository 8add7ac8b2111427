"""Each way of training, as a worker does it.

A method calls `pad` once a step, after the computing and before its own work, which so adds to the step.
`merges()` changes whenever `merged()` does: the parameters of the model that the workers share.
"""

import logging
import os
import socket
from contextlib import nullcontext
from datetime import timedelta

import char_gpt
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

import syncline

from .fragments import deal

LIGHTHOUSE_PORT = 29510


def start_gloo():
    dist.init_process_group(
        "gloo", rank=syncline.rank(), world_size=syncline.world_size(), timeout=timedelta(minutes=2)
    )


class Alone:
    def __init__(self, model, optimizer, pad):
        self._model = model
        self._optimizer = optimizer
        self._pad = pad
        self._steps = 0

    def step(self, batch):
        loss = char_gpt.train_step(self._model, self._optimizer, batch)
        self._pad()
        self._steps += 1
        return loss

    def merges(self):
        return self._steps

    def merged(self):
        return self._model.parameters()

    def close(self):
        pass


class Syncline(Alone):
    def __init__(self, model, optimizer, pad, **options):
        super().__init__(model, optimizer, pad)
        logging.basicConfig(format="%(relativeCreated)6d ms %(message)s")
        logging.getLogger("syncline").setLevel(logging.INFO)
        self._run = syncline.join(model, optimizer, **options)

    def step(self, batch):
        loss = super().step(batch)
        self._run.step(samples=len(batch), loss=loss)

    def merges(self):
        return self._run.version

    def merged(self):
        if self._run is None:
            return super().merged()
        # Reading the broker's version in any public way would put it on the link again.
        state = self._run._state
        arrays = state.base._replica.arrays
        places = {name: tensor.index for name, tensor in state.layout.by_name.items()}
        return [torch.tensor(arrays[places[name]]) for name, _ in self._model.named_parameters()]

    def close(self):
        self._run.close()
        self._run = None


class PostLocal(Alone):
    """All that PostLocalSGDOptimizer does. It has no first phase of DDP, whose every step would cost 100."""

    def __init__(self, model, optimizer, pad, every):
        super().__init__(model, optimizer, pad)
        start_gloo()
        self._averager = PeriodicModelAverager(period=every, warmup_steps=every - 1)

    def step(self, batch):
        super().step(batch)
        self._averager.average_parameters(self._model.parameters())

    def merges(self):
        return self._steps // self._averager.period

    def close(self):
        dist.destroy_process_group()


class Ddp(Alone):
    """Accumulates the gradients of `every` steps."""

    def __init__(self, model, optimizer, pad, every):
        super().__init__(model, optimizer, pad)
        start_gloo()
        self._wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        self._every = every

    def step(self, batch):
        self._steps += 1
        is_last = self._steps % self._every == 0
        with nullcontext() if is_last else self._wrapped.no_sync():
            loss = self._wrapped(batch) / self._every
        if is_last:
            self._pad()  # the all-reduce is inside `backward`
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        else:
            loss.backward()
            self._pad()

    def merges(self):
        return self._steps // self._every

    def close(self):
        dist.destroy_process_group()


class Diloco(Alone):
    """torchft's Streaming DiLoCo. Each fragment travels for all of its turn, while training goes on."""

    def __init__(self, model, optimizer, pad, every, fragments, outer_rate, momentum, keep):
        os.environ["TORCHFT_USE_OTEL"] = "false"
        from torchft.local_sgd import DiLoCo

        super().__init__(model, optimizer, pad)
        self._start_manager()
        self._parts = [nn.ParameterList(part) for part in deal(model, fragments)]
        outer = [torch.optim.SGD(part, outer_rate, momentum, nesterov=momentum > 0) for part in self._parts]
        optimizer.register_step_post_hook(lambda *_: pad())  # DiLoCo works in a later hook
        self._diloco = DiLoCo(
            self._manager,
            self._parts,
            optimizer,
            outer,
            sync_every=every,
            use_bucketization=True,
            fragment_sync_delay=every // fragments - 1,
            fragment_update_alpha=keep,
        ).__enter__()
        self._turn = every // fragments
        self._manager.start_quorum()  # so that joining is over before the clock starts

    def _start_manager(self):
        from torchft import Manager, ProcessGroupGloo
        from torchft.coordination import LighthouseServer

        workers = syncline.world_size()
        if syncline.rank() == 0:
            self._lighthouse = LighthouseServer(bind=f"0.0.0.0:{LIGHTHOUSE_PORT}", min_replicas=workers)
        self._store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
        start_gloo()  # a barrier for the lighthouse's start and end
        self._manager = Manager(
            ProcessGroupGloo(),
            load_state_dict=None,
            state_dict=None,
            min_replica_size=workers,
            use_async_quorum=False,
            rank=0,
            world_size=1,
            store_addr=socket.gethostname(),
            store_port=self._store.port,
            lighthouse_addr=f"http://{os.environ['MASTER_ADDR']}:{LIGHTHOUSE_PORT}",
            replica_id=str(syncline.rank()),
            heartbeat_interval=timedelta(seconds=1),  # ten a second would take a part of so slow a link
            init_sync=False,
        )

    def step(self, batch):
        char_gpt.train_step(self._model, self._optimizer, batch)
        self._steps += 1

    def merges(self):
        return self._manager.current_step()

    def merged(self):
        shared = {}
        for part, fragment in zip(self._parts, self._diloco._fragments, strict=True):
            shared |= {own: fragment.original_parameters[name] for name, own in part.named_parameters()}
        return [shared[own] for own in self._model.parameters()]

    def close(self):
        if self.merges() != self._steps // self._turn:
            raise RuntimeError("torchft dropped a sync.")
        dist.barrier()
        self._manager.shutdown()
        dist.destroy_process_group()


METHODS = {"one": Alone, "syncline": Syncline, "post-local": PostLocal, "ddp": Ddp, "diloco": Diloco}
