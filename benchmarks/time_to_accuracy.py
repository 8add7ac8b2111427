"""Time to 0.88 test accuracy on Fashion-MNIST, on two hosts at 100 Mbit/s. Needs root.

    python benchmarks/time_to_accuracy.py

Every method gets the same MLP, first weights, batches, optimizer and schedule, and one thread a host.
Accuracy is checked with the clock stopped, after every 12,800 samples, when all replicas are equal.
"""

import argparse
import sys
import time
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from two_hosts import is_worker, run_workers

import syncline
from syncline.learners import Dataset

GOAL = 0.88
TARGET = 10
BATCH = 128
EVERY = 50
METHODS = {
    "syncline": f"syncline, every={EVERY}",
    "post-local": f"post-local SGD, period={EVERY}",
    "alone": "one worker alone",
    "ddp": "DDP",
    "ddp-bf16": "DDP, bf16 compression",
    "ddp-large": "DDP, batches 5 times as large",
}


def build_model():
    layers = []
    for inputs, outputs in [(784, 256), (256, 128), (128, 100), (100, 10)]:
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def compress(group, bucket):
    # Under its own name, DDP accepts this hook only with NCCL. It works with gloo too.
    return bf16_compress_hook(group, bucket)


def prepare(method, model, stack):
    """The module to call, and what to do after each optimizer step."""
    if method == "syncline":
        run = stack.enter_context(syncline.join(model, every=EVERY, name=f"seed {torch.initial_seed()}"))
        return model, lambda loss: run.step(samples=BATCH, loss=loss)
    if method == "post-local":  # all that PostLocalSGDOptimizer does, without the cost of a DDP wrapper
        averager = PeriodicModelAverager(period=EVERY, warmup_steps=EVERY - 1)
        return model, lambda loss: averager.average_parameters(model.parameters())
    if method.startswith("ddp"):
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        if method == "ddp-bf16":
            model.register_comm_hook(None, compress)
    return model, lambda loss: None


def train(method, train_set, test_set, epochs, seed):
    """(seconds, steps, accuracy) at the first check that reaches the goal, or else at the end."""
    workers = 1 if method == "alone" else 2
    batch = BATCH * 5 if method == "ddp-large" else BATCH
    images, labels = train_set
    torch.manual_seed(seed)
    model = build_model()
    order = torch.cat([torch.randperm(len(images)) for _ in range(epochs)])
    stretches = order[: len(order) // (2 * EVERY * BATCH) * 2 * EVERY * BATCH].view(-1, 2 * EVERY * BATCH)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    seconds, steps, total_steps = 0.0, 0, stretches.numel() // (workers * batch)

    with ExitStack() as stack:
        module, after_step = prepare(method, model, stack)
        for stretch in stretches:
            if workers > 1:
                dist.barrier()
            start = time.perf_counter()
            for indices in stretch.view(-1, workers, batch)[:, syncline.rank()]:
                optimizer.param_groups[0]["lr"] = 2e-3 * (1 - steps / total_steps)
                loss = nn.functional.cross_entropy(module(images[indices]), labels[indices])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                after_step(loss)
                steps += 1
            if workers > 1:
                dist.barrier()
            seconds += time.perf_counter() - start
            with torch.no_grad():
                accuracy = (model(test_set[0]).argmax(1) == test_set[1]).float().mean()
            if workers > 1:
                dist.all_reduce(accuracy, dist.ReduceOp.MIN)
            if accuracy >= GOAL:
                break
    return seconds, steps, accuracy.item()


def worker(args):
    data = Dataset.read(args.data)
    mean, deviation = data.train_images.mean(), data.train_images.std()
    train_set, test_set = [
        ((torch.tensor(images).flatten(1) - mean) / deviation, torch.tensor(labels))
        for images, labels in [(data.train_images, data.train_labels), (data.test_images, data.test_labels)]
    ]
    dist.init_process_group("gloo", rank=syncline.rank(), world_size=2)
    times = {}
    for method in args.methods:
        if syncline.rank() == 0:
            seconds, steps, accuracy = train(method, train_set, test_set, args.epochs, args.seed)
            times[method] = seconds if accuracy >= GOAL else None
            print(
                f"{METHODS[method]:30} {seconds:6.1f} s  {steps:5} steps of {seconds / steps * 1e3:5.1f} ms  "
                f"accuracy {accuracy:.4f}{'' if times[method] else ', short of the goal'}",
                flush=True,
            )
        elif method != "alone":
            train(method, train_set, test_set, args.epochs, args.seed)
    dist.barrier()
    dist.destroy_process_group()
    if {"ddp", "syncline"} <= times.keys():
        if not (times["ddp"] and times["syncline"]):
            sys.exit(f"DDP or syncline did not reach {GOAL}. Try more --epochs.")
        ratio = times["ddp"] / times["syncline"]
        print(f"syncline took {ratio:.1f} times less than DDP; the target is {TARGET}")
        sys.exit(ratio < TARGET)


def main():
    parser = argparse.ArgumentParser(description="Time to 0.88 test accuracy on two hosts.")
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--rate", default="100mbit")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--epochs", type=int, default=8, help="the learning rate falls to 0 over this many")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if is_worker():
        worker(args)
    else:
        run_workers(args.rate)


if __name__ == "__main__":
    main()
