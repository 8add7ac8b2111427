"""The file of a copy, and the folder that a host's workers share."""

import multiprocessing
import shutil
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import ROOT

import syncline
from syncline.nodes import copies
from syncline.nodes.copies import copies_in, parse_copy, read_label, write_copy
from syncline.protocol.copy_label import CopyLabel
from syncline.protocol.layout import specs_of
from syncline.protocol.messages import Definition
from syncline.runtime.options import frozen, resolve, to_wire

ARRAYS = {
    "empty": np.zeros((3, 0), np.float16),
    "half": np.array([1.5, -2, 3], bfloat16),
    "mask": np.array([True, False, True]),
    "steps": np.array(2**53 + 1),
    "w": np.arange(6, dtype=np.float64).reshape(2, 3) / 7,
}
OPTIONS = frozen(resolve(to_wire({"rule": "diloco", "codec": "q4"})))
DEFINITION = Definition(specs_of(ARRAYS), OPTIONS, aliases={"tied": "w"})
MASTERS = [np.array(ARRAYS[t.name], t.master).reshape(-1) for t in DEFINITION.layout(1).tensors]


def label(version, state=0x123456789ABCDEF):
    return CopyLabel("model", state, version, 2.5 * version, 1e9, "train.py")


def write(folder, version, masters=MASTERS, **how):
    return write_copy(folder, label(version), DEFINITION, masters, **how)


def versions(folder):
    return [parse_copy(path.read_bytes(), path).label.version for path in copies_in(folder)]


def assert_is_the_sample(path):
    copy = parse_copy(path.read_bytes(), path)
    assert (copy.label, read_label(path), copy.definition) == (label(7), label(7), DEFINITION)
    snapshot = copy.snapshot()
    assert (snapshot.version, snapshot.weight) == (7, 17.5)
    assert {name: (a.dtype, a.shape, a.tobytes()) for name, a in snapshot.items()} == {
        name: (a.dtype, a.shape, a.tobytes()) for name, a in (ARRAYS | {"tied": ARRAYS["w"]}).items()
    }


def test_a_copy_is_private_and_read_back_bit_for_bit(tmp_path):
    write(tmp_path / "new", 7)
    (path,) = copies_in(tmp_path / "new")
    assert_is_the_sample(path)
    assert path.stat().st_mode & 0o077 == path.parent.stat().st_mode & 0o077 == 0


def test_format_1_is_read_bit_for_bit():
    """Every later syncline must read this file. Never write it again."""
    assert_is_the_sample(*copies_in(ROOT / "tests/fixtures/copy-format-1"))


def test_any_changed_byte_and_any_cut_is_noticed(tmp_path):
    write(tmp_path, 7)
    data = copies_in(tmp_path)[0].read_bytes()
    changed = [data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :] for at in range(len(data))]
    for spoiled in [*changed, *(data[:at] for at in range(len(data))), data + b"\0"]:
        with pytest.raises(syncline.StorageError, match=r"the file (is damaged|has format \d+.*Upgrade)"):
            parse_copy(spoiled, Path("the file"))


def test_only_a_newer_version_of_the_same_state_replaces_a_copy(tmp_path):
    assert [write(tmp_path, version) for version in (9, 10, 10, 2)] == [True, True, False, False]
    write_copy(tmp_path, label(3, state=5), DEFINITION, MASTERS)
    assert versions(tmp_path) == [3, 10]


def test_a_background_write_is_left_out_if_another_worker_has_just_made_one(tmp_path):
    assert [write(tmp_path, 1, min_age=3600), write(tmp_path, 2, min_age=3600)] == [True, False]
    assert write(tmp_path, 2, min_age=1e-9)


def test_a_write_that_fails_leaves_the_earlier_copy_and_no_litter(tmp_path):
    def failing():
        yield MASTERS[0]
        raise OSError("the disk broke")

    write(tmp_path, 1)
    with pytest.raises(OSError, match="broke"):
        write(tmp_path, 2, failing())
    assert (versions(tmp_path), list(tmp_path.glob("*.unfinished"))) == ([1], [])


def test_a_copy_leaves_room_for_the_journal(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(total=100 << 30, free=copies._RESERVE_BYTES + 10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(syncline.StorageError, match="nearly full"):
        write(tmp_path, 1)


def hang_in_mid_write(folder, hanging):
    def masters():
        yield MASTERS[0]
        hanging.set()
        multiprocessing.Event().wait()

    write(folder, 2, masters())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_host_has_one_writer_and_one_that_is_killed_spoils_nothing(tmp_path):
    write(tmp_path, 1)
    context = multiprocessing.get_context("fork")
    other = context.Process(target=hang_in_mid_write, args=(tmp_path, hanging := context.Event()))
    other.start()
    try:
        assert hanging.wait(60)
        assert not write(tmp_path, 3, min_age=1e-9)
    finally:
        other.kill()
        other.join()
    assert (versions(tmp_path), len(list(tmp_path.glob("*.unfinished")))) == ([1], 1)
    assert write(tmp_path, 3, min_age=1e-9)
    assert (versions(tmp_path), list(tmp_path.glob("*.unfinished"))) == ([3], [])
