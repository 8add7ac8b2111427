import gzip
import struct

import numpy as np
import pytest
from support.idx_files import NAMES, idx_bytes, write_idx
from support.needs import need_fashion_mnist

import syncline
from syncline.learners import Dataset

DATA = Dataset.generate(train=12, test=5)
IMAGES = idx_bytes(DATA.train_images)


def test_fashion_mnist_reads_as_its_authors_describe_it():
    data = Dataset.read(need_fashion_mnist())
    assert (data.train_images.shape, data.test_images.shape) == ((60_000, 28, 28), (10_000, 28, 28))
    assert np.bincount(data.train_labels).tolist() == [6000] * 10
    assert np.bincount(data.test_labels).tolist() == [1000] * 10
    assert data.train_images.mean() / 255 == pytest.approx(0.2860, abs=1e-4)


@pytest.mark.parametrize(
    ("rename", "zipped"),
    [
        (str, False),
        ("{}.gz".format, True),
        ("{}.gz".format, False),
        (str, True),
        (str.upper, False),
        (lambda name: name.replace("-idx", ".idx"), False),
        (lambda name: "emnist-digits-" + name.replace("t10k", "test"), False),
    ],
)
def test_files_read_the_same_however_they_were_saved(tmp_path, rename, zipped):
    write_idx(tmp_path, DATA, rename, zipped)
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"left by macOS")
    data = Dataset.read(tmp_path)
    for field in NAMES:
        np.testing.assert_array_equal(getattr(data, field), getattr(DATA, field), strict=True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "truncated: it ends in its header"),
        (IMAGES[:10], "truncated: it ends in its header"),
        (IMAGES[:-1], "truncated: its header promises 9,408 bytes, and 9,407 follow"),
        (gzip.compress(IMAGES)[:-1], "truncated: its gzip stream ends early"),
        (gzip.compress(IMAGES)[:-8] + bytes(8), "damaged gzip file"),
        (IMAGES + b"\n", "goes on past"),
        (b"<!DOCTYPE html><title>404</title>", "not an IDX file"),
        (struct.pack(">4I", 0x803, *[2**32 - 1] * 3), "truncated: its header promises 79,228"),
        (idx_bytes(DATA.train_images[:0]), "is empty"),
        (idx_bytes(DATA.train_images[:11]), "has 11 images, but train-labels-idx1-ubyte has 12 labels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named_with_its_fault(tmp_path, content, cause):
    (write_idx(tmp_path, DATA) / NAMES["train_images"]).write_bytes(content)
    with pytest.raises(syncline.UsageError, match=f"{NAMES['train_images']} .*{cause}"):
        Dataset.read(tmp_path)


def test_a_directory_must_hold_exactly_one_data_set(tmp_path):
    with pytest.raises(syncline.UsageError, match="Cannot list"):
        Dataset.read(tmp_path / "missing")
    with pytest.raises(syncline.UsageError, match="has no train-images-idx3-ubyte"):
        Dataset.read(tmp_path)
    write_idx(tmp_path, DATA, "a-{}".format)
    write_idx(tmp_path, DATA, "a-{}.gz".format, zipped=True)
    assert len(Dataset.read(tmp_path).train_labels) == 12
    write_idx(tmp_path, DATA, "b-{}".format)
    with pytest.raises(syncline.UsageError, match="several data sets"):
        Dataset.read(tmp_path)


def test_the_generated_data_depends_only_on_its_seed():
    np.testing.assert_array_equal(Dataset.generate(12, 5).train_images, DATA.train_images)
    assert not np.array_equal(Dataset.generate(12, 5, seed=1).train_images, DATA.train_images)
