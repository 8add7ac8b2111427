"""A small classifier with Lightning, on generated images.

syncline run -n 2 examples/lightning_mlp.py
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import syncline
from syncline.learners import Dataset


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def loader(images, labels, shuffle):
    return DataLoader(TensorDataset(torch.tensor(images) / 64 - 2, torch.tensor(labels).long()), 64, shuffle)


data = Dataset.generate(train=6000, test=500)
trainer = L.Trainer(max_epochs=3)
syncline.attach(trainer)  # added
trainer.fit(
    Classifier(),
    loader(data.train_images, data.train_labels, shuffle=True),
    loader(data.test_images, data.test_labels, shuffle=False),
)
