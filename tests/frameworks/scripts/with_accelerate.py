import torch
from accelerate import Accelerator
from xxhash import xxh3_64_hexdigest

import syncline

accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
x = torch.randn(2048, 8)
y = x[:, :2].sum(1, keepdim=True)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 1e-2))

with syncline.join(model, optimizer, auto=True) as run:
    for batch in run.sampler(len(x), 16, epochs=2):
        loss = (model(x[batch]) - y[batch]).square().mean()
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        run.step(samples=len(batch), loss=loss)

with torch.no_grad():
    digest = xxh3_64_hexdigest(torch.nn.utils.parameters_to_vector(model.parameters()).numpy())
    share = (model(x) - y).square().mean() / y.square().mean()
print(f"rank {syncline.rank()}: {type(model).__name__} {run.samples:.0f} {digest} {share:.3f}\n", end="")
