"""Each host's processes shard one model with FSDP2, and are one worker. DDP works in the same way.

syncline run --hosts a,b torchrun --standalone --nproc-per-node 2 examples/fsdp2.py
"""

import os

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import syncline

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)
x = torch.randn(2048, 16).to(device)
y = x[:, :1] * x[:, 1:2]
model = fully_shard(nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1)).to(device))
optimizer = torch.optim.Adam(model.parameters(), 0.01)

with syncline.join(model, optimizer, auto=True) as run:  # added
    for batch in run.sampler(len(x), 32, epochs=5):  # changed
        loss = (model(x[batch]) - y[batch]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.step(samples=len(batch), loss=loss)  # added

print(f"loss {(model(x) - y).square().mean().item():.4f}")
torch.distributed.destroy_process_group()
