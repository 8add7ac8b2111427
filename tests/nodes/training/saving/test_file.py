"""The file of a saved state holds what a `state_dict` holds, and no damage goes unseen."""

import math
from collections import Counter, deque

import ml_dtypes
import numpy as np
import pytest
import torch

from syncline.nodes.training.saving.budget import SavingBudget
from syncline.nodes.training.saving.file import Packed, RankFolder, read_saved
from syncline.nodes.training.saving.trees import Packer
from syncline.protocol.errors import StorageError

STATE = {
    "plain": [None, True, 2**100, math.inf, math.nan, "é\ud800", b"\0", 1j, (1, (2,)), {3}, frozenset()],
    0: Counter({30: 1}),
    (1, "key"): deque([0.1], maxlen=5),
    "numpy": [
        np.float32(0.1),
        np.arange(6).reshape(2, 3).T,
        np.ones((), ml_dtypes.bfloat16),
        np.empty((0, 2)),
    ],
    "torch": [
        torch.tensor(3.0),
        torch.arange(4).bfloat16()[::2],
        torch.ones(2, dtype=torch.float8_e4m3fn),
        torch.tensor([1j]).conj(),
        torch.empty(0, 3, dtype=torch.bool),
        torch.eye(2).to_sparse(),
        torch.float16,
        torch.device("cpu"),
    ],
    "channels last": torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
}


def written(folder, state, copies=False):
    blobs = []
    own = RankFolder(folder, 1, "")
    own.write(Packed(Packer(blobs, copies).pack(state), blobs))
    return own.files()[0]


def assert_whole(found):
    assert ascii(found) == ascii(STATE)
    assert found["channels last"].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("copies", [False, True])
def test_everything_comes_back_with_its_type(tmp_path, copies):
    path = written(tmp_path, STATE, copies)
    assert_whole(read_saved(path, "cpu"))
    assert path.stat().st_mode & 0o777 == 0o600


def test_any_changed_byte_and_any_cut_is_seen(tmp_path):
    path = written(tmp_path, {"a": np.arange(3), "b": [torch.ones(2), 0.5]})
    whole = path.read_bytes()
    for place, byte in enumerate(whole):
        for spoilt in (whole[:place], whole[:place] + bytes([byte ^ 1]) + whole[place + 1 :]):
            path.write_bytes(spoilt)
            with pytest.raises(StorageError):
                read_saved(path, "cpu")


def test_a_rebuilt_state_finds_the_files_of_the_one_before(tmp_path):
    path = written(tmp_path, {})
    assert RankFolder(tmp_path, 2, "").files() == [path] and RankFolder(tmp_path, 2**40, "").files() == []


@pytest.mark.parametrize(("model_bytes", "cost"), [(10**4, 0.002), (4 * 10**8, 1.5), (4 * 10**8, 20)])
def test_saving_takes_a_hundredth_of_the_time(model_bytes, cost):
    budget = SavingBudget(model_bytes, 0.0)
    saves = [now for now in range(36_000) if budget.allows(now) and not budget.spend(cost, now)]
    assert saves[0] <= 120 and len(saves) * cost <= 360 + cost
    assert max(np.diff(saves)) <= max(60, 100 * cost) + 1
