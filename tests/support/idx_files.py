"""Writes data sets in the MNIST format."""

import gzip
import struct

import numpy as np

NAMES = {
    "train_images": "train-images-idx3-ubyte",
    "train_labels": "train-labels-idx1-ubyte",
    "test_images": "t10k-images-idx3-ubyte",
    "test_labels": "t10k-labels-idx1-ubyte",
}


def idx_bytes(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    )


def write_idx(directory, data, rename=str, zipped=False):
    directory.mkdir(exist_ok=True)
    for field, name in NAMES.items():
        content = idx_bytes(getattr(data, field))
        (directory / rename(name)).write_bytes(gzip.compress(content) if zipped else content)
    return directory
