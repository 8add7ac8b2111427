"""What is lent is read as it was, and what is set aside comes back."""

import tempfile

import numpy as np
import pytest

from syncline.runtime import loan
from syncline.runtime.loan import Loan, in_memory
from syncline.runtime.overflow import Overflow
from syncline.runtime.storage import checkpoint
from syncline.runtime.storage.disk import Checkpoint


@pytest.mark.parametrize("read_first", range(6))
def test_a_change_at_any_point_sets_aside_only_what_is_still_due(monkeypatch, read_first):
    monkeypatch.setattr(loan, "BLOCK_BYTES", 16)
    arrays = {"a": np.arange(5.0), "empty": np.zeros(0), "b": np.arange(4.0)}
    expected = b"".join(array.tobytes() for array in arrays.values())
    aside = []
    lent = Loan(arrays, lambda data: aside.append(None) or in_memory(data))
    blocks = iter(lent)
    read = [next(blocks) for _ in range(read_first)]
    for name, array in arrays.items():
        lent.release(name)
        array += 1
    assert b"".join(map(bytes, [*read, *blocks])) == expected
    assert len(aside) == 5 - read_first and lent.is_over


def test_a_place_in_the_overflow_is_used_again_only_once_it_is_dropped():
    overflow = Overflow()
    kept = {}
    for number in range(200):
        kept[number % 7] = number, overflow(np.full(100, number, np.uint8))
        assert all((recall() == value).all() for value, recall in kept.values())
    assert sum(stripe._size for stripe in overflow._stripes) <= 100 * len(overflow._stripes)


def test_what_the_disk_does_not_take_stays_in_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    recall = Overflow()(data := np.ones(100, np.uint8))
    data += 1
    assert (recall() == 1).all()


def test_a_large_checkpoint_has_the_bytes_of_a_small_one_and_can_be_read_in_place(monkeypatch, tmp_path):
    late = np.zeros(300_001)
    late[100_000] = -0.0
    arrays = {"a": np.arange(300_001.0), "late": late, "zeros": np.zeros(300_001), "b": np.ones(3, np.int8)}
    checkpoint.write_checkpoint(tmp_path / "small", Checkpoint(b"meta", arrays), {})
    monkeypatch.setattr(checkpoint, "_CACHED_BYTES", 0)
    checkpoint.write_checkpoint(tmp_path / "large", Checkpoint(b"meta", arrays), {})
    assert (tmp_path / "large").read_bytes() == (tmp_path / "small").read_bytes()
    found, _ = checkpoint.read_checkpoint(tmp_path / "large", {"a": (place := np.empty(300_001))})
    assert list(found.arrays) == ["a"] and found.arrays["a"] is place and (place == arrays["a"]).all()
