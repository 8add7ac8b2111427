"""Labelled images for the MLP: read from MNIST-format files, or generated."""

import gzip
import math
import os
import re
import zlib
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...protocol.errors import UsageError

# The same files circulate as train-images-idx3-ubyte, train-images.idx3-ubyte and emnist-digits-test-….
IDX_NAME = re.compile(r"((?:[^.].*)?)(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?", re.IGNORECASE)
READ_BYTES = 1 << 24


@dataclass(frozen=True, eq=False)
class Dataset:
    """Grey images, as uint8[count, height, width], and their classes, as int64[count]."""

    train_images: NDArray[np.uint8]
    train_labels: NDArray[np.int64]
    test_images: NDArray[np.uint8]
    test_labels: NDArray[np.int64]

    @classmethod
    def read(cls, directory: str | os.PathLike[str]) -> "Dataset":
        """Read the four IDX files of an MNIST-format data set, gzipped or not."""
        folder = Path(directory).expanduser()
        data = cls(*_read_split(folder, "train"), *_read_split(folder, "t10k"))
        if data.train_images.shape[1:] != data.test_images.shape[1:]:
            raise UsageError(
                f"In {folder}, the training images are {data.train_images.shape[1:]} pixels and the test "
                f"images {data.test_images.shape[1:]}. Use the four files of one data set."
            )
        return data

    @classmethod
    def generate(cls, train: int = 20_000, test: int = 4_000, seed: int = 0) -> "Dataset":
        """Ten classes of 28×28 blotches, each in three styles, shifted and buried in noise."""
        random = np.random.default_rng(seed)
        styles = np.kron(random.integers(-32, 33, (10, 3, 8, 8)), np.ones((4, 4), int)).astype(np.int16)
        crops = np.lib.stride_tricks.sliding_window_view(styles, (28, 28), axis=(2, 3))
        labels, style, down, across = (random.integers(size, size=train + test) for size in crops.shape[:4])
        pixels = crops[labels, style, down, across]
        pixels += random.integers(32, 224, pixels.shape, dtype=np.int16)
        images = pixels.astype(np.uint8)
        return cls(images[:train], labels[:train], images[train:], labels[train:])


def _read_split(folder: Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    image_file = _find(folder, split, "images")
    label_file = _find(folder, split, "labels")
    images = read_idx(image_file, dimensions=3)
    labels = read_idx(label_file, dimensions=1)
    if len(images) != len(labels):
        raise UsageError(
            f"{image_file} has {len(images):,} images, but {label_file.name} has {len(labels):,} labels. "
            "Use the four files of one data set."
        )
    return images, labels.astype(np.int64)


def _find(folder: Path, split: str, kind: str) -> Path:
    found: dict[str, Path] = {}
    try:
        for path in sorted(folder.iterdir()):  # a plain file sorts before its gzipped twin
            name = IDX_NAME.fullmatch(path.name.lower())
            if name and (name[2].replace("test", "t10k"), name[3]) == (split, kind) and path.is_file():
                found.setdefault(name[1], path)
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}. Give a directory of IDX files.") from None
    if not found:
        wanted = f"{split}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
        raise UsageError(f"{folder} has no {wanted} or {wanted}.gz. Give a directory of IDX files.")
    if len(found) > 1:
        names = ", ".join(path.name for path in found.values())
        raise UsageError(f"{folder} holds several data sets ({names}). Give each a directory of its own.")
    return found.popitem()[1]


def read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    """One IDX file of unsigned bytes."""
    try:
        with path.open("rb") as file:
            # Browsers unpack a download and keep its name, so the content decides.
            return _parse(
                gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file, dimensions
            )
    except EOFError:
        problem = "is truncated: its gzip stream ends early"
    except (gzip.BadGzipFile, zlib.error) as error:
        problem = f"is a damaged gzip file: {error}"
    except ValueError as error:
        problem = str(error)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    raise UsageError(f"{path} {problem}. Download it again.")


def _parse(stream: BufferedIOBase, dimensions: int) -> NDArray[np.uint8]:
    magic = bytes([0, 0, 8, dimensions])
    header = stream.read(4 + 4 * dimensions)
    if not magic.startswith(header[:4]):
        raise ValueError(f"is not an IDX file of {dimensions}-d bytes: it starts with {header[:4].hex(' ')}")
    if len(header) < 4 + 4 * dimensions:
        raise ValueError(f"is truncated: it ends in its header, after {len(header)} bytes")
    shape = np.frombuffer(header, ">u4", offset=4).tolist()
    size = math.prod(shape)
    if not size:
        raise ValueError(f"is empty: its header gives the shape {shape}")
    # In pieces, so that a header that lies cannot cause a huge allocation.
    body = bytearray()
    while len(body) < size and (piece := stream.read(min(READ_BYTES, size - len(body)))):
        body += piece
    if len(body) < size:
        raise ValueError(f"is truncated: its header promises {size:,} bytes, and {len(body):,} follow")
    if stream.read(1):
        raise ValueError(f"goes on past the {size:,} bytes that its header promises")
    return np.frombuffer(body, np.uint8).reshape(shape)
