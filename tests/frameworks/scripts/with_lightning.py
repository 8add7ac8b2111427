"""A Lightning script, as its tutorial has it."""

import lightning as L
import torch
import witness
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader
from witness import SETTINGS, SIZE

import syncline

X = torch.randn(SIZE, 8, generator=torch.Generator().manual_seed(0))
DATA = [(index, x, x.sum(0, keepdim=True)) for index, x in enumerate(X)]
events = {"rates": [], "epochs": [], "validations": []}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(DATA)


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Stream() if SETTINGS.get("stream") else DATA, 4, **SETTINGS.get("loader", {}))

    def val_dataloader(self):
        return DataLoader(DATA[:8], 8)


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        layers = (
            torch.nn.Linear(8, 16),
            torch.nn.BatchNorm1d(16),
            torch.nn.Dropout(0.1),
            torch.nn.Linear(16, 1),
        )
        self.net = torch.nn.Sequential(*layers)
        self.automatic_optimization = not SETTINGS.get("manual")

    def on_train_start(self):
        witness.joined()

    def training_step(self, batch):
        indices, x, y = batch
        witness.saw(indices.tolist(), self.current_epoch)
        events["rates"].append(
            [self.global_step, self.current_epoch, self.optimizers().param_groups[0]["lr"]]
        )
        loss = (self.net(x) - y).square().mean()
        self.log("train_loss", loss, on_epoch=True)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch):
        self.log("val_loss", (self.net(batch[1]) - SETTINGS.get("sign", 1) * batch[2]).square().mean())

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            events["validations"].append([self.global_step, self.trainer.callback_metrics["val_loss"].item()])

    def on_train_epoch_end(self):
        events["epochs"].append(self.current_epoch)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        if SETTINGS.get("plateau"):
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
                optimizer, patience=0, factor=0.5, threshold=1
            )
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}
        if SETTINGS.get("stream"):
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.02, self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


torch.manual_seed(SETTINGS.get("seed", 0))
model = Regression()
best = ModelCheckpoint(**SETTINGS.get("checkpoint", {"monitor": "val_loss", "save_last": True}))
callbacks = [best, *[EarlyStopping("val_loss", patience=2)] * SETTINGS.get("early", 0)]
trainer = L.Trainer(**{"max_epochs": 3, "accelerator": "cpu"} | SETTINGS.get("args", {}), callbacks=callbacks)
syncline.attach(trainer, **SETTINGS.get("options", {}))
trainer.fit(model, Data(), ckpt_path=SETTINGS.get("resume", "last"))
witness.report(
    weights=witness.digest(tensor.numpy() for tensor in model.state_dict().values()),
    step=trainer.global_step,
    best=best.best_model_path,
    **events,
)
