"""A loop under DDP, under FSDP2, or by itself. Its one argument is its settings, as JSON."""

import hashlib
import json
import os
import signal
import sys
import time

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import syncline

settings = json.loads(sys.argv[1])
wrap = settings.get("wrap")
width = settings.get("width", 7)  # which no group's size divides
if wrap:
    torch.distributed.init_process_group("gloo")

torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(*shape) for shape in [(5, width), (width, width), (width, 1)]))
model[0].requires_grad_(False)
torch.manual_seed(syncline.rank())
torch.nn.init.normal_(model[2].weight, std=0.1 / width)
trained = DistributedDataParallel(model) if wrap == "ddp" else model
if wrap == "fsdp2":
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for module in (model[1], model):
        fully_shard(module, mesh=mesh)
if wrap == "fsdp1":
    trained = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.1 / width)
x = torch.randn(settings.get("size", 101), 5, generator=torch.Generator().manual_seed(0))

synced = []
with syncline.join(model, optimizer, **settings.get("options", {})) as run:
    moments = [float(each["step"]) for each in optimizer.state.values()]
    if wrap == "later":
        trained = DistributedDataParallel(model)
    if steps := settings.get("steps"):
        batches = torch.randint(len(x), (steps, 4)).tolist()
    else:
        batches = run.sampler(len(x), 4, epochs=settings.get("epochs", 3))
    for batch in batches:
        with open(f"seen-{os.getpid()}", "a") as file:
            print(*batch, file=file)
        loss = (trained(x[batch]) - x[batch, :1] - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.002 * syncline.local_rank())  # so that the processes' clocks disagree about a sync
        if len(synced) == settings.get("signal_at") and syncline.local_rank() == 1:
            os.kill(os.getpid(), getattr(signal, settings["signal"]))
        if settings.get("stray") and syncline.local_rank() == 1:
            run.sync()
        synced.append(run.step(len(batch), loss))
        if settings.get("evaluate"):
            with torch.no_grad():
                model(x[:1])

with torch.no_grad():
    loss = (model(x) - x[:, :1] - 1).square().mean().item()
getattr(model, "reshard", lambda: None)()
wholes = [getattr(each, "full_tensor", each.detach)().detach() for each in model.parameters()]
result = {
    "weights": hashlib.sha256(b"".join(each.numpy().tobytes() for each in wholes)).hexdigest(),
    "samples": run.samples,
    "version": run.version,
    "loss": loss,
    "synced": synced,
    "moments": moments,
    "rank": syncline.rank(),
}
print("\nresult", json.dumps(result))
