"""A small classifier with Keras 3, on generated images.

KERAS_BACKEND=jax syncline run -n 2 examples/keras_mlp.py    # or torch
"""

import keras
from keras import layers

import syncline
from syncline.learners import Dataset

data = Dataset.generate(train=6000, test=500)
model = keras.Sequential(
    [layers.Flatten(), layers.Dense(64, "relu"), layers.BatchNormalization(), layers.Dense(10)]
)
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
syncline.attach(model)  # added
model.fit(data.train_images / 64 - 2, data.train_labels, batch_size=64, epochs=3, validation_split=0.1)
model.save("mlp.keras")
