import errno
import fcntl
import os
import random
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from support.needs import need, need_root

from syncline.protocol.errors import StorageError
from syncline.runtime.storage.disk import Checkpoint
from syncline.runtime.storage.files import UNFINISHED
from syncline.runtime.storage.journal import Spill
from syncline.runtime.storage.store import Store

CHECKPOINT = "checkpoint.safetensors"


def opened(directory):
    store = Store(directory)
    list(store.records())
    return store


def contents(directory):
    store = Store(directory)
    try:
        checkpoint = store.load()
        return checkpoint and checkpoint.meta, [record for _, record in store.records()]
    finally:
        store.close()


def files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def restore(directory, saved):
    directory.mkdir(exist_ok=True)
    for path in directory.iterdir():
        path.unlink()
    for name, data in saved.items():
        (directory / name).write_bytes(data)


def segment(number):
    return f"journal-{number:010}"


def fill(directory):
    """A trimmed segment, a checkpoint and three kept segments."""
    store = opened(directory)
    store.append(b"trimmed")
    store.rotate()
    store.save(Checkpoint(b"meta", {"w": np.arange(3.0)}), keep_from=2)
    store.append(b"two")
    store.rotate()
    store.append(b"three")
    store.rotate()
    store.append(b"four")
    store.close()
    return b"meta", [b"two", b"three", b"four"]


def assert_refused_untouched(directory, match):
    before = files(directory)
    with pytest.raises(StorageError, match=match):
        contents(directory)
    assert files(directory) == before


@pytest.fixture
def no_fsync(monkeypatch):
    """For tests that reopen a store hundreds of times and supply the crash themselves."""
    monkeypatch.setattr(os, "fdatasync", lambda descriptor: None)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def test_records_come_back_in_order_with_their_segments(tmp_path):
    records = [b"", b"a", random.Random(0).randbytes(3 << 20), b"last"]
    store = opened(tmp_path / "new" / "store")
    for record in records[:3]:
        store.append(memoryview(record))
    store.rotate()
    store.append(records[3])
    store.close()
    again = Store(store.directory)
    found = [(extent.segment, extent.read(0, extent.size), record) for extent, record in again.records()]
    assert found == [(number, record, record) for number, record in zip([1, 1, 1, 2], records, strict=True)]
    assert (again.id, again.segment, again.load()) == (store.id, 2, None)
    assert stat.S_IMODE(store.directory.stat().st_mode) == 0o700


def test_an_extent_outlives_its_segment_and_reads_only_its_record(tmp_path):
    store = opened(tmp_path)
    extent = store.append(b"0123456789")
    store.rotate()
    store.save(Checkpoint(b"", {}), keep_from=2)
    store.close()
    assert segment(1) not in files(tmp_path)
    assert extent.read(2, 3) == b"234"
    with pytest.raises(StorageError, match="outside a record of 10"):
        extent.read(8, 3)


def test_short_writes_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "pwritev", lambda file, parts, at: os.pwrite(file, b"".join(parts)[:5], at))
    expected = fill(tmp_path)
    assert contents(tmp_path) == expected


def test_a_tail_torn_anywhere_is_mended(tmp_path, no_fsync):
    store = opened(tmp_path / "live")
    store.append(b"synced")
    store.sync()
    path, ends = store.directory / segment(1), {}
    sealed = path.stat().st_size
    for record in (b"first", b"second"):
        store.append(record)
        ends[record] = path.stat().st_size
    saved, crashed = files(store.directory), tmp_path / "crashed"
    whole = saved[segment(1)]
    for cut in range(sealed - 24, len(whole)):
        # Cut off, zeroed to the end, and a hole after which later blocks survived.
        for tail in (b"", bytes(len(whole) - cut), bytes([whole[cut] ^ 1]) + whole[cut + 1 :]):
            restore(crashed, {**saved, segment(1): whole[:cut] + tail})
            again = opened(crashed)
            again.append(b"next")
            again.close()
            kept = [record for record, end in ends.items() if end <= cut]
            assert contents(crashed) == (None, [b"synced", *kept, b"next"])


def test_any_damaged_byte_is_refused_or_harmless(tmp_path, no_fsync):
    expected = fill(tmp_path)
    saved = files(tmp_path)
    for name in (CHECKPOINT, segment(2), segment(3), segment(4)):
        for at in range(len(saved[name])):
            data = bytearray(saved[name])
            data[at] ^= 1 << at % 8
            restore(tmp_path, {**saved, name: data})
            if name == segment(4) and at >= len(data) - 24:  # the last seal, which guards nothing after it
                assert contents(tmp_path) == expected
            else:
                assert_refused_untouched(tmp_path, f"{name} is damaged.*Restore")


def test_a_seal_is_found_however_far_it_lies_from_the_damage(tmp_path, no_fsync):
    for size in (*range((1 << 20) - 44, (1 << 20) - 12, 7), 3 << 20):
        store = opened(tmp_path / str(size))
        store.append(bytes(size))
        store.close()
        with (store.directory / segment(1)).open("r+b") as file:
            file.seek(100)
            file.write(b"x")
        assert_refused_untouched(store.directory, "was synced")


def test_a_store_that_was_moved_never_writes_into_the_one_in_its_place(tmp_path):
    moved = opened(tmp_path / "store")
    (tmp_path / "store").rename(tmp_path / "moved")
    opened(tmp_path / "store").close()
    saved = files(tmp_path / "store")
    moved.append(record := random.Random(0).randbytes(1 << 20))
    moved.close()
    assert files(tmp_path / "store") == saved
    assert contents(tmp_path / "moved") == (None, [record])


@pytest.mark.parametrize("name", [CHECKPOINT, segment(2), segment(3)])
def test_an_older_file_cut_short_is_refused(tmp_path, name):
    fill(tmp_path)
    for size in reversed(range((tmp_path / name).stat().st_size)):
        os.truncate(tmp_path / name, size)
        assert_refused_untouched(tmp_path, f"{name} is damaged")


@pytest.mark.parametrize("name", ["store.json", CHECKPOINT, segment(2), segment(3), segment(4)])
def test_a_missing_file_is_refused(tmp_path, name):
    fill(tmp_path)
    (tmp_path / name).unlink()
    assert_refused_untouched(tmp_path, f"{name} is missing.*Restore")


@pytest.mark.parametrize("name", [CHECKPOINT, segment(4)])
def test_a_file_of_another_store_is_refused(tmp_path, name):
    fill(tmp_path / "a")
    fill(tmp_path / "b")
    (tmp_path / "b" / name).replace(tmp_path / "a" / name)
    assert_refused_untouched(tmp_path / "a", f"{name} is damaged.*store")


def test_an_unknown_format_is_refused(tmp_path):
    fill(tmp_path)
    (tmp_path / "store.json").write_text('{"format": 8}')
    assert_refused_untouched(tmp_path, "format 8.*reads formats 1 to 7.*Upgrade")


def test_a_directory_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(StorageError, match=r"not empty.*thesis\.tex"):
        Store(tmp_path)
    with pytest.raises(StorageError, match="not a broker's directory"):
        Store(tmp_path / "absent", read_only=True)
    with pytest.raises(StorageError, match="Not a directory"):
        Store(tmp_path / "thesis.tex")
    assert files(tmp_path) == {"thesis.tex": b"mine"}


def test_a_crash_at_any_step_leaves_a_store_with_all_that_was_synced(tmp_path, monkeypatch, no_fsync):
    live, synced, crashes = tmp_path / "live", [], []

    def crash(descriptor):
        crashes.append((files(live), list(synced)))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fdatasync", crash)
        patch.setattr(os, "fsync", crash)
        store = opened(live)
        for record in (b"a", b"b", b"c"):
            store.append(record)
            store.sync()
            synced.append(record)
            store.rotate()
            store.save(Checkpoint(b"".join(synced), {}), keep_from=store.segment)
    assert any(name.endswith(UNFINISHED) for saved, _ in crashes for name in saved)
    for saved, promised in crashes:
        restore(tmp_path / "crashed", saved)
        opened(tmp_path / "crashed").close()
        meta, records = contents(tmp_path / "crashed")
        history = (meta or b"") + b"".join(records)
        assert history.startswith(b"".join(promised)) and b"abc".startswith(history)
        assert not list((tmp_path / "crashed").glob("*" + UNFINISHED))


def test_a_file_is_synced_before_its_rename_and_the_rename_before_a_trim(tmp_path, monkeypatch):
    store = opened(tmp_path)
    store.rotate()
    seen = []
    for call in ("fdatasync", "fsync"):
        monkeypatch.setattr(os, call, lambda _, call=call: seen.append((call, set(files(tmp_path)))))
    store.save(Checkpoint(b"", {}), keep_from=2)
    steps = [(call, CHECKPOINT in names, segment(1) in names) for call, names in seen[:2]]
    assert steps == [("fdatasync", False, True), ("fsync", True, True)]


def test_a_checkpoint_keeps_every_dtype_and_is_plain_safetensors(tmp_path):
    dtypes = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8", ">f4"]
    arrays = {dtype: np.arange(7).astype(dtype) for dtype in dtypes}
    arrays |= {"meta": np.zeros(0), "__metadata__": np.arange(900_000.0)[::2], 'é"/': np.array([2**53 + 1])}
    store = opened(tmp_path)
    store.save(Checkpoint(b"\xff\x00", arrays), keep_from=1)
    loaded, theirs = store.load(), safetensors.numpy.load_file(tmp_path / CHECKPOINT)
    assert loaded.meta == theirs["meta"].tobytes() == b"\xff\x00"
    assert list(loaded.arrays) == list(arrays)
    for name, array in arrays.items():
        assert loaded.arrays[name].flags.writeable
        for found in (loaded.arrays[name], theirs["array/" + name]):
            np.testing.assert_array_equal(found, array.astype(array.dtype.newbyteorder("=")), strict=True)


def test_metadata_may_exceed_a_safetensors_header_and_saving_copies_nothing(tmp_path, no_fsync):
    checkpoint = Checkpoint(bytes(101_000_000), {"w": np.ones(4 << 20, np.float32)})
    store = opened(tmp_path)
    tracemalloc.start()
    store.save(checkpoint, keep_from=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20
    assert len(store.load().meta) == 101_000_000
    (tmp_path / CHECKPOINT).unlink()


def test_checkpoints_are_saved_beside_appends(tmp_path, no_fsync):
    store = opened(tmp_path)
    saver = threading.Thread(target=lambda: [store.save(Checkpoint(b"m", {}), 1) for _ in range(50)])
    saver.start()
    records = [bytes([number]) for number in range(50)]
    for record in records:
        store.append(record)
        store.rotate()
    saver.join()
    store.close()
    assert contents(tmp_path) == (b"m", records)


def test_one_failed_fsync_ends_all_writing(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    store = opened(tmp_path)
    store.append(b"doubtful")
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="Input/output error"):
        patch.setattr(os, "fdatasync", fail)
        store.sync()
    before = files(tmp_path)
    for write in (
        store.sync,
        store.rotate,
        lambda: store.append(b""),
        lambda: store.save(Checkpoint(b"", {}), 1),
    ):
        with pytest.raises(StorageError, match="Input/output error"):
            write()
    store.close()
    assert files(tmp_path) == before


@pytest.fixture
def direct_io(tmp_path):
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except (OSError, AttributeError):
        need(False, "a temporary directory whose file system has O_DIRECT")
    (tmp_path / "probe").unlink()


@pytest.mark.parametrize("way", ["direct", "cached", "refused at open", "refused in mid-record"])
def test_large_records_give_the_same_file_however_they_are_written(tmp_path, monkeypatch, direct_io, way):
    real_open, real_write, direct_writes = os.open, os.pwritev, []

    def refuse():
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    def open_file(path, flags, *mode):
        return refuse() if flags & os.O_DIRECT and way == "refused at open" else real_open(path, flags, *mode)

    def write(file, parts, at):
        if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT:
            direct_writes.append(at)
            if len(direct_writes) == 2 and way == "refused in mid-record":
                refuse()
        return real_write(file, parts, at)

    monkeypatch.setattr(os, "open", open_file)
    monkeypatch.setattr(os, "pwritev", write)
    store, source = opened(tmp_path), random.Random(0)
    records = [source.randbytes((5 << 20) - 56 - 16)]  # it ends where a page does
    # The next record's header ends before, at and after the end of a page.
    for gap in (17, 16, 15, 1):
        used = 56 + sum(16 + len(record) for record in records)
        records += [source.randbytes(-(used + 16 + gap) % 4096), source.randbytes(300_000)]
    extents = [store.append(record, cached=way == "cached") for record in records]
    assert [extent.read(0, extent.size) for extent in extents] == records
    store.close()
    assert contents(tmp_path) == (None, records)
    assert len(direct_writes) == {"direct": 7, "refused in mid-record": 2}.get(way, 0)


def test_a_failed_direct_write_ends_all_writing(tmp_path, monkeypatch, direct_io):
    def write(file, parts, at, real=os.pwritev):
        if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(file, parts, at)

    store = opened(tmp_path)
    store.append(b"kept")
    monkeypatch.setattr(os, "pwritev", write)
    for attempt in (lambda: store.append(bytes(1 << 20)), store.sync):
        with pytest.raises(StorageError, match="Input/output error"):
            attempt()
    store.close()
    assert contents(tmp_path) == (None, [b"kept"])


@pytest.fixture
def small_disk(tmp_path):
    need_root()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("victim", ["journal", "checkpoint"])
def test_a_full_disk_is_named_and_loses_nothing(small_disk, victim):
    expected = fill(small_disk)
    store = opened(small_disk)
    with pytest.raises(StorageError, match=r"disk is full\. Free some space"):
        if victim == "journal":
            store.append(bytes(5 << 20))
        else:
            store.save(Checkpoint(bytes(2 << 20), {}), keep_from=4)
    store.close()
    assert contents(small_disk) == expected


def test_a_full_temporary_directory_is_named(small_disk, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(small_disk))
    with pytest.raises(StorageError, match=r"TMPDIR.*disk is full"):
        Spill().append(bytes(2 << 20))


def test_spilled_space_returns_with_the_last_extent(small_disk, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(small_disk))
    spill = Spill()
    for number in range(10):
        extents = [spill.append(bytes([number, part]) * 150_000) for part in range(2)]
        assert [extent.read(2, 2) for extent in extents] == [bytes([number, 0]), bytes([number, 1])]
        assert not os.listdir(small_disk)
        del extents


def test_a_second_broker_is_locked_out_until_the_first_closes(tmp_path):
    store = Store(tmp_path)
    for _ in range(2):
        with pytest.raises(StorageError, match="in use by another broker"):
            Store(tmp_path)
    store.close()
    assert Store(tmp_path).id == store.id


FORKING_BROKER = """
import os, sys
from syncline.runtime.storage.store import Store
store = Store(sys.argv[1])
if os.fork() == 0:
    store.close()
    print("forked", flush=True)
sys.stdin.read()
"""


def test_a_forked_child_neither_frees_the_lock_nor_keeps_it_alive(tmp_path):
    command = [sys.executable, "-c", FORKING_BROKER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as broker:
        assert broker.stdout.readline() == b"forked\n"
        with pytest.raises(StorageError, match="in use"):
            Store(tmp_path)
        broker.send_signal(signal.SIGKILL)
        broker.wait()
        assert contents(tmp_path) == (None, [])
