"""A CNN with BatchNorm on Fashion-MNIST.

python examples/cnn.py                  # alone
syncline run -n 4 examples/cnn.py       # four workers
"""

import argparse
import functools

import torch
from torch import nn

import syncline
from syncline.learners import Dataset

DATA = "/usr/share/datasets/fashion-mnist"  # Debian's dataset-fashion-mnist
HELD_OUT = 2000  # the last training images are kept back for evaluator.py
BATCH = 128


def build_model():
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

    head = nn.Sequential(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10))
    return nn.Sequential(block(1, 16), block(16, 32), head)


@functools.cache
def load_data(directory, device):
    """(images, labels) for training, for validation and for testing."""
    data = Dataset.read(directory)

    def tensors(images, labels):
        return torch.tensor(images, device=device)[:, None], torch.tensor(labels, device=device)

    return (
        tensors(data.train_images[:-HELD_OUT], data.train_labels[:-HELD_OUT]),
        tensors(data.train_images[-HELD_OUT:], data.train_labels[-HELD_OUT:]),
        tensors(data.test_images, data.test_labels),
    )


@torch.no_grad()
def accuracy(model, images, labels):
    model.eval()
    guesses = torch.cat([model(batch / 255).argmax(1) for batch in images.split(BATCH)])
    return (guesses == labels).float().mean().item()


def main(argv=None):
    parser = argparse.ArgumentParser(description="Train a CNN on Fashion-MNIST.")
    parser.add_argument("--data", default=DATA, help="a directory of IDX files")
    parser.add_argument("--samples", type=int, default=614_400, help="the budget of all workers together")
    parser.add_argument("--auto", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--every", help="steps, or a time such as 10s")
    parser.add_argument("--rule")
    parser.add_argument("--codec")
    parser.add_argument("--overlap", action="store_true", default=None)
    parser.add_argument("--name", default="model")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    gpus = torch.cuda.device_count()
    device = f"cuda:{syncline.local_rank() % gpus}" if gpus else "cpu"
    (images, labels), _, test = load_data(args.data, device)
    share = slice(syncline.rank(), None, syncline.world_size())
    images, labels = images[share], labels[share]
    torch.manual_seed(args.seed)
    model = build_model().to(device)
    optimizer = torch.optim.Adam(model.parameters())

    given = {key: value for key in ("every", "rule", "codec", "overlap") if (value := getattr(args, key))}
    torch.manual_seed(hash((args.seed, syncline.rank())))
    with syncline.join(model, optimizer, auto=args.auto, name=args.name, **given) as run:
        while run.progress < args.samples:
            optimizer.param_groups[0]["lr"] = 2e-3 * (1 - run.progress / args.samples)
            batch = torch.randint(len(images), (BATCH,), device=device)
            loss = nn.functional.cross_entropy(model(images[batch] / 255), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if run.step(samples=BATCH, loss=loss) and syncline.rank() == 0:
                print(f"version {run.version}: {run.samples} samples, loss {loss.item():.3f}")

    if syncline.rank() == 0:
        result = accuracy(model, *test)
        print(f"test accuracy {result:.4f}")
        return result


if __name__ == "__main__":
    main()
