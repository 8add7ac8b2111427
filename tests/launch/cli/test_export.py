import asyncio
import os
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support.cli_processes import broker_process, cli, complaint, started, succeeded

import syncline
from syncline.launch.cli.export import export

ARRAYS = {
    "fortran": np.asfortranarray(np.arange(6, dtype=np.float32).reshape(2, 3)),
    "big-endian": np.arange(3, dtype=">f8"),
    "scalar": np.array(2**53 + 1),
    "empty": np.zeros((3, 0), np.float16),
    "mask": np.array([True, False]),
    "bf16": np.array([1.5, -2], ml_dtypes.bfloat16),
    "many chunks": np.arange(400_000, dtype=np.float32),
}
DTYPES = [torch.float32, torch.float64, torch.int64, torch.float16, torch.bool, torch.bfloat16, torch.float32]


async def test_a_live_broker_and_its_shards_directories_export_the_original_tensors(tmp_path):
    live, stored, first, second = (tmp_path / name for name in ("live", "stored", "first", "second"))
    async with (
        syncline.Broker(first, shards=2) as leader,
        syncline.Broker(second, leader=leader.address),
        syncline.connect(leader.address) as client,
    ):
        await client.publish("odd", ARRAYS)
        result = await asyncio.to_thread(cli, "export", "odd", "-o", live, "--broker", leader.address)
    assert succeeded(result).startswith(f"wrote version 1 of 'odd' to {live}")
    succeeded(cli("export", "odd", "-o", stored, "--dir", second, "--dir", first))
    for file in (live, stored):
        tensors = load_file(file)
        assert tensors.keys() == ARRAYS.keys()
        for (name, array), dtype in zip(ARRAYS.items(), DTYPES, strict=True):
            assert (tensors[name].dtype, tensors[name].shape) == (dtype, array.shape)
            assert tensors[name].tolist() == array.tolist()
        with safe_open(file, "pt") as opened:
            assert opened.metadata().items() >= {"format": "pt", "version": "1"}.items()
    (tmp_path / "ordinary").touch()
    assert live.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9))
    model[2].weight = model[0].weight
    return model


def test_a_fresh_model_loads_the_export_and_gives_the_workers_outputs(tmp_path):
    model, fresh, tokens = tied_model(), tied_model(), torch.arange(9)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with broker_process() as (_, address):
        with syncline.join(model, every=2, broker=address) as run:
            for _ in range(5):
                torch.nn.functional.cross_entropy(model(tokens), tokens.roll(1)).backward()
                optimizer.step()
                run.step()
        export("model", tmp_path / "file", broker=address)
        with pytest.raises(syncline.UsageError, match="modle"):
            export("modle", tmp_path / "other", broker=address)
    fresh.load_state_dict(load_file(tmp_path / "file"))
    assert fresh[2].weight is fresh[0].weight
    assert torch.equal(fresh.eval()(tokens), model.eval()(tokens))


@pytest.fixture
async def store(tmp_path):
    async with syncline.Broker(tmp_path / "store") as broker, syncline.connect(broker.address) as client:
        await client.publish("odd", ARRAYS)
    return tmp_path / "store"


def test_a_write_that_fails_leaves_the_earlier_file_and_no_litter(tmp_path, store):
    file = tmp_path / "file"
    file.write_text("earlier")
    small_files = ["sh", "-c", 'ulimit -f 64 && exec "$@"', "sh"]
    with started("export", "odd", "-o", file, "--dir", store, wrapper=small_files) as process:
        assert process.communicate(timeout=60)[1].startswith(f"syncline: Cannot write {file}")
    assert (process.returncode, file.read_text()) == (1, "earlier")
    assert sorted(os.listdir(tmp_path)) == ["file", "store"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_in_mid_write_leaves_the_earlier_file_and_no_litter(tmp_path, store, number):
    (tmp_path / "file").write_text("earlier")
    program = (
        "import os, signal; from syncline.launch.cli import main\n"
        f"signal.signal({number}, signal.SIG_DFL)\n"
        f"os.fdatasync = lambda fd: os.fstat(fd).st_mode & 0o044 and os.kill(os.getpid(), {number})\n"
        "os.umask(0o022); main()"
    )
    argv = [sys.executable, "-P", "-c", program, "export", "odd", "-o", "file", "--dir", store]
    result = subprocess.run(argv, capture_output=True, text=True, cwd=tmp_path, timeout=60)
    assert sorted(os.listdir(tmp_path)) == ["file", "store"]
    assert complaint(result, -number) == f"syncline: Ended by {number.name}."
    assert (tmp_path / "file").read_text() == "earlier"


def test_a_wrong_name_or_path_is_explained(tmp_path, store):
    assert "Its states: 'odd'" in complaint(cli("export", "even", "-o", tmp_path / "file", "--dir", store), 2)
    os.mkfifo(tmp_path / "pipe")
    for output, directory, cause in [
        ("pipe", store, "not a regular file"),
        ("missing/file", store, "no directory .*missing"),
        ("file", tmp_path / "absent", "no directory .*absent"),
    ]:
        with pytest.raises(syncline.UsageError, match=cause):
            export("odd", tmp_path / output, directories=[directory])


def test_commands_find_the_run_that_was_started_here(tmp_path):
    (tmp_path / "train.py").write_text(
        "import time, numpy, syncline\n"
        "model = {'w': numpy.zeros(2)}\n"
        "with syncline.join(model, every=1, codec='raw') as run:\n"
        "    while True:\n"
        "        model['w'] += 1\n"
        "        run.step()\n"
        "        if run.version == 1: print('training', flush=True)\n"
        "        time.sleep(0.05)\n"
    )
    with started("run", "-n", 1, "train.py", cwd=tmp_path) as launcher:
        assert "training" in launcher.stdout.readline()
        assert "model" in succeeded(cli("status", cwd=tmp_path))
        assert "private to this machine" in complaint(cli("invite", cwd=tmp_path), 2)
        succeeded(cli("export", "model", "-o", "live", cwd=tmp_path))
        succeeded(cli("stop", cwd=tmp_path))
        last = succeeded(cli("export", "model", "-o", "last", cwd=tmp_path))
        assert launcher.wait(30) == 0
    steps = int(load_file(tmp_path / "last")["w"][0])
    assert last.startswith(f"wrote version {steps} ")
    assert 1 <= load_file(tmp_path / "live")["w"][0] < steps
