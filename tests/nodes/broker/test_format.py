"""Every later syncline must open fixtures/format-1, find the same bits in it, and continue it.

Never write that directory again. This file wrote it, and can write a later format's:
PYTHONPATH=tests python tests/nodes/broker/test_format.py DIR
"""

import asyncio
import hashlib
import json
import shutil
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import ROOT

import syncline
from syncline.nodes.broker.archive import read_states, reshard
from syncline.protocol.layout import Layout, TensorSpec

FIXTURE = ROOT / "tests/fixtures/format-1"


def wave(shape, phase, dtype=np.float32):
    """Uneven values that depend on no random generator or maths library."""
    steps = np.arange(np.prod(shape)).reshape(shape)
    return (((steps * 37 + phase * 11) % 101 - 50) / 7).astype(dtype)


def model(phase):
    return {"w": wave((20, 30), phase), "half": wave(50, phase, bfloat16), "steps": np.array(2**53 + phase)}


@asynccontextmanager
async def serving(directory):
    async with syncline.Broker(directory, liveness=2) as broker, syncline.connect(broker.address) as client:
        yield client


async def advance(client, phase):
    """One version more of each state, by workers that are new, and so carry no remainder."""
    workers = [await client.open("rounds", model(0), rule="diloco", codec="q4") for _ in range(2)]
    deltas = [model(phase + number) | {"steps": np.array(1 + number)} for number in range(2)]
    await asyncio.gather(*(worker.push(deltas[n], weight=1 + n) for n, worker in enumerate(workers)))
    table = await client.open("async", {"table": wave((40, 4), 0, np.float64)}, rule="sum", mode="async")
    with suppress(syncline.RefusedError):  # a refusal is a record too
        await table.push({"table": syncline.Rows([0], np.full((1, 4), np.nan))})
    await table.push({"table": syncline.Rows([phase, 39, phase], wave((3, 4), phase, np.float64))})
    await client.publish("published", model(phase) | {"mask": wave(9, phase) > 0})
    for state in (*workers, table):
        await state.close()


def summary(directory):
    return {
        state: {"version": snapshot.version, "weight": snapshot.weight}
        | {name: describe(array) for name, array in snapshot.items()}
        for state, snapshot in read_states([directory]).items()
    }


def describe(array):
    return f"{array.dtype.name}{list(array.shape)} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "store")  # opening one writes to it


def recorded(moment):
    return json.loads(FIXTURE.with_suffix(".json").read_text())[moment]


def test_format_1_is_read_bit_for_bit(directory):
    assert summary(directory) == recorded("opened")


@pytest.mark.parametrize("dealt_anew", [False, True])
async def test_format_1_is_continued_with_its_momentum_and_remainder(directory, tmp_path, dealt_anew):
    if dealt_anew:
        reshard([directory], [directory := tmp_path / "new"])
    async with serving(directory) as client:
        await advance(client, 5)
    assert summary(directory) == recorded("continued")


def test_chunks_are_dealt_to_shards_as_format_1_deals_them():
    specs = [TensorSpec("a", "bfloat16", (300_000,)), TensorSpec("b", "float64", (200_000,))]
    assert Layout(specs, 3).spans == {
        0: {0: (0, 262_144)},
        1: {0: (262_144, 300_000), 1: (0, 131_072)},
        2: {1: (131_072, 200_000)},
    }


async def write(target, live):
    """Versions 1 and 2 are in the checkpoint, and 3 and 4 in the journal, as after a kill."""
    async with serving(live) as client:
        await advance(client, 1)
        await advance(client, 2)
    async with serving(live) as client:
        await advance(client, 3)
        await advance(client, 4)
        shutil.copytree(live, target, ignore=shutil.ignore_patterns("lock"))
    opened = summary(live)  # from the last checkpoint of the broker that made them, not from a replay
    async with serving(live) as client:
        await advance(client, 5)
    text = json.dumps({"opened": opened, "continued": summary(live)}, indent=2)
    target.with_suffix(".json").write_text(text + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, mock.patch("socket.gethostname", return_value="example"):
        asyncio.run(write(Path(sys.argv[1]), Path(scratch)))
