"""Classifiers of Fashion-MNIST. Needs Debian's dataset-fashion-mnist."""

import functools
import runpy
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import log_loss
from torch import nn
from torch.nn import functional

from syncline.learners import Dataset

from .learner import TorchLearner, constant, cosine, linear

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "cnn.py"))
BATCH = 32
HELD_OUT = 4000


@functools.cache
def data():
    return Dataset.read(EXAMPLE["DATA"])


def batches(seed, rank, workers, by_class=False):
    """Of this worker's share of the images: a random one, or all images of some classes."""
    labels = data().train_labels
    share = np.flatnonzero((labels if by_class else np.arange(len(labels))) % workers == rank)
    random = np.random.default_rng([seed, rank])
    while True:
        chosen = random.choice(share, BATCH)
        yield scaled(data().train_images[chosen]), labels[chosen]


def held_out():
    return scaled(data().test_images[:HELD_OUT]), data().test_labels[:HELD_OUT]


def scaled(images):
    return images[:, None] / np.float32(255)


def classifier(model, optimizer, schedule, stream):
    def loss(images, labels):
        logits = torch.cat([model(part) for part in torch.tensor(images).split(BATCH)])
        return functional.cross_entropy(logits, torch.tensor(labels))

    @torch.no_grad()
    def held_out_loss():
        model.eval()
        return loss(*held_out()).item()

    return TorchLearner(model, optimizer, schedule, lambda: loss(*next(stream)), held_out_loss)


def cnn(seed, rank, workers):
    torch.manual_seed(seed)
    model = EXAMPLE["build_model"]().to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    return classifier(model, optimizer, linear, batches(seed, rank, workers))


def convolution(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Sequential):
    def __init__(self, width):
        super().__init__(convolution(width, width), nn.ReLU(), convolution(width, width))

    def forward(self, x):
        return functional.relu(x + super().forward(x))


def resnet(seed, rank, workers):
    torch.manual_seed(seed)
    model = nn.Sequential(
        *(convolution(1, 8, stride=2), nn.ReLU()),
        *(convolution(8, 16, stride=2), nn.ReLU(), Residual(16)),
        *(convolution(16, 32, stride=2), nn.ReLU(), Residual(32)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-4, fused=True)
    return classifier(model, optimizer, cosine, batches(seed, rank, workers))


def different_classes(seed, rank, workers):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    return classifier(model, optimizer, constant, batches(seed, rank, workers, by_class=True))


class Logistic:
    """scikit-learn's logistic regression, one class against the rest."""

    optimizer = None

    def __init__(self, seed, rank, workers):
        self.model = SGDClassifier("log_loss", learning_rate="constant", eta0=0.003, random_state=seed)
        self._stream = batches(seed, rank, workers)

    def train(self, step, steps):
        images, labels = next(self._stream)
        self.model.partial_fit(images.reshape(len(images), -1), labels, classes=range(10))

    def held_out_loss(self):
        images, labels = held_out()
        return log_loss(labels, self.model.predict_proba(images.reshape(len(images), -1)))
