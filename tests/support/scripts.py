"""Small training scripts, and optimizers that keep their own copies of the weights."""

import torch
from torch import nn


def regression(seed, features=8, dtype=torch.float32, zero=False):
    model = nn.Linear(features, 1)
    random = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape, generator=random) * (0 if zero else 0.3)
    return model.to(dtype)


def network(seed):
    """With tensors that start alike: zero biases, and the ones of two norms."""
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1))
    random = torch.Generator().manual_seed(seed)
    for layer in model[::2]:
        layer.weight.data = torch.randn(layer.weight.shape, generator=random) * 0.3
        layer.bias.data.zero_()
    return model


def train(model, optimizer, run, steps, seed, half=None, sign=1, before_step=lambda: None):
    """Learn to add up 8 features. With `half`, only that half of them is ever seen."""
    random = torch.Generator().manual_seed(seed)
    first = next(model.parameters())
    for _ in range(steps):
        x = torch.randn(16, 8, generator=random).to(first)
        if half is not None:
            x[:, 4 - 4 * half : 8 - 4 * half] = 0
        loss = (model(x) - sign * x.sum(1, keepdim=True)).square().mean()
        model.zero_grad()
        loss.backward()
        before_step()
        optimizer.step()
        if run:
            run.step(samples=16, loss=loss)


class Masters:
    """Steps float32 masters with an inner optimizer, and copies them into the model."""

    def __init__(self, model, lr=0.05, inner=torch.optim.SGD):
        self.weights = list(model.parameters())
        self.inner = inner([weight.detach().float().clone() for weight in self.weights], lr)

    def copies(self):
        return self.inner.param_groups[0]["params"]

    def step(self):
        for master, weight in zip(self.copies(), self.weights, strict=True):
            master.grad = weight.grad.float()
        self.inner.step()
        for master, weight in zip(self.copies(), self.weights, strict=True):
            weight.data.copy_(master)


class Listed:
    """Masters and zeroed traces in plain lists, with no library at all. Each step makes new tensors."""

    def __init__(self, model, lr=0.05):
        self.lr = lr
        self.weights = list(model.parameters())
        self.traces = [torch.zeros_like(weight, dtype=torch.float32) for weight in self.weights]
        self.own = [weight.detach().float().clone() for weight in self.weights]

    def copies(self):
        return self.own

    def step(self):
        for index, weight in enumerate(self.weights):
            self.traces[index] = 0.3 * self.traces[index] + weight.grad
            self.own[index] = self.own[index] - self.lr * self.traces[index]
            weight.data.copy_(self.own[index])


class Flat:
    """One padded float32 buffer, and views of it."""

    def __init__(self, model, lr=0.05, alignment=16):
        self.lr = lr
        self.weights = list(model.parameters())
        pieces = [weight.detach().float().flatten() for weight in self.weights]
        pieces = [nn.functional.pad(piece, (0, -len(piece) % alignment)) for piece in pieces]
        self.sizes = [len(piece) for piece in pieces]
        self.flat = torch.cat(pieces)
        self.first = self.copies()[0]

    def copies(self):
        pieces = zip(self.flat.split(self.sizes), self.weights, strict=True)
        return [piece[: weight.numel()].view(weight.shape) for piece, weight in pieces]

    def step(self):
        for master, weight in zip(self.copies(), self.weights, strict=True):
            weight.data.copy_(master.sub_(self.lr * weight.grad.float()))


class InState(torch.optim.Optimizer):
    """Masters in `state`, made at once or at the first step."""

    def __init__(self, model, lr=0.05, lazy=False):
        super().__init__(model.parameters(), {"lr": lr})
        if not lazy:
            self.copies()

    def copies(self):
        weights = self.param_groups[0]["params"]
        return [self.state[weight].setdefault("w32", weight.detach().float().clone()) for weight in weights]

    def step(self):
        for master, weight in zip(self.copies(), self.param_groups[0]["params"], strict=True):
            weight.data.copy_(master.sub_(self.defaults["lr"] * weight.grad.float()))


class Lookahead:
    def __init__(self, model, lr=0.05, k=3):
        self.fast = torch.optim.SGD(model.parameters(), lr)
        self.slow = {weight: weight.detach().clone() for weight in model.parameters()}
        self.k = k
        self.steps = 0

    def copies(self):
        return list(self.slow.values())

    def zero_grad(self):
        self.fast.zero_grad()

    def step(self):
        self.fast.step()
        self.steps += 1
        if self.steps % self.k == 0:
            for weight, slow in self.slow.items():
                weight.data.copy_(slow.lerp_(weight.data, 0.5))
