"""A Keras script, as its tutorial has it."""

import keras
import numpy as np
import witness
from witness import SETTINGS, SIZE

import syncline

X = np.random.default_rng(0).normal(size=(SIZE, 8))
Y = X.sum(1, keepdims=True)
events = {"rates": [], "epochs": []}


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return SIZE // 4

    def __getitem__(self, index):
        if events.get("began"):
            witness.saw(range(4 * index, 4 * index + 4), len(events["epochs"]))
        return X[4 * index : 4 * index + 4], Y[4 * index : 4 * index + 4]


class Events(keras.callbacks.Callback):
    def on_train_begin(self, logs):
        events["began"] = True
        witness.joined()

    def on_train_batch_begin(self, batch, logs):
        events["rates"].append(float(self.model.optimizer.learning_rate))

    def on_epoch_end(self, epoch, logs):
        events["epochs"].append([epoch, logs["val_loss"]])


keras.utils.set_random_seed(SETTINGS.get("seed", 0))
layers = keras.layers
model = keras.Sequential(
    [layers.Dense(16), layers.BatchNormalization(), layers.Dropout(0.1, seed=0), layers.Dense(1)]
)
model.build((None, 8))
model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 3 * SIZE // 4)), "mse")
callbacks = [Events(), keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True)]
syncline.attach(model, **SETTINGS.get("options", {}))
if SETTINGS.get("in_stages"):
    model.layers[0].trainable = False
    model.compile("adam", "mse")
    model.fit(((X[at : at + 4], Y[at : at + 4]) for at in range(0, 20, 4)), epochs=3, verbose=0)
    model.layers[0].trainable = True
    model.compile("adam", "mse")
    model.fit(X, Y, 32, 2, 0, callbacks, validation_data=(X, Y))
elif SETTINGS.get("arrays"):
    model.fit(X, Y, 5, 3, 0, callbacks, validation_split=0.25, shuffle=False)
else:
    callbacks += [keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)] * SETTINGS.get(
        "early", 0
    )
    held_out = X[:8], SETTINGS.get("sign", 1) * Y[:8]
    model.fit(
        Batches(), epochs=SETTINGS.get("epochs", 3), verbose=2, callbacks=callbacks, validation_data=held_out
    )
witness.report(
    weights=witness.digest(model.get_weights()),
    saved=witness.digest(keras.models.load_model("best.keras").get_weights()),
    **events,
)
