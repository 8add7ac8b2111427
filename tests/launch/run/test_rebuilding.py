"""Runs on one machine that lose a store: what comes from where, and what is said to be lost."""

import re
import shutil

import pytest
from safetensors.numpy import load_file
from support.cli_processes import cli, complaint, succeeded
from support.launching import COUNT, RESTING, counted, eventually, exported, running

# A model under iso, and two states that no worker holds. Only the small one lies on a single shard.
STATES = """
import asyncio, sys
import numpy as np
import syncline

async def others():
    async with syncline.connect() as client:
        if not sys.argv[1:]:
            await client.publish("small", {"x": np.arange(3.0)})
            await client.publish("large", {"x": np.ones(400_000)})
        print("states", sorted(await client.newer({})))
        print("options", [(s.rule, s.codec) for s in (await client.status()).states if s.name == "model"])

model = {"w": np.zeros((300, 200), np.float32), "n": np.array(0)}
options = {} if sys.argv[1:] else {"rule": "iso", "codec": "n3"}
with syncline.join(model, every=1, **options) as run:
    print("joined", run.version, run.samples, model["w"].sum(dtype=float))
    for step in range(3):
        model["w"] += np.random.default_rng(step).normal(size=(300, 200))
        run.step(5)
print("ended", run.version, run.samples, model["w"].sum(dtype=float))
asyncio.run(others())
"""


@pytest.fixture(autouse=True)
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "states.py").write_text(STATES)
    (tmp_path / "count.py").write_text(COUNT)


def test_each_state_comes_from_a_store_or_a_copy_or_is_named_as_lost(tmp_path):
    first = succeeded(cli("run", "--dir", "run", "--shards", 2, "states.py"))
    (checkpoint,) = tmp_path.glob("run/shard-1-*/checkpoint.safetensors")
    checkpoint.write_bytes(b"damaged")
    succeeded(cli("export", "small", "-o", "small"))
    assert load_file("small")["x"].tolist() == [0, 1, 2]
    lost = cli("export", "large", "-o", "large")
    assert (lost.returncode, "State 'large', at version 1, needs a store" in lost.stderr) == (1, True)

    result = cli("run", "--dir", "run", "states.py", "again")
    assert re.search("joined (.*)", succeeded(result))[1] == re.search("ended (.*)", first)[1]
    assert re.search(r"options .*iso.*n3.*", first)[0] in result.stdout
    assert "states ['model', 'small']" in result.stdout
    for said in (
        "is damaged",
        "State 'large'",
        "lacks the rule's momentum and what the codec",
        "'small' whole",
    ):
        assert said in result.stderr

    succeeded(cli("run", "--dir", "run", "--shards", 1, "true"))  # a later move deletes only its own
    assert checkpoint.read_bytes() == b"damaged"


def test_a_rebuilt_history_outranks_a_higher_version_that_turns_up_later(tmp_path):
    succeeded(cli("run", "--dir", "run", "count.py", 2))
    (folder,) = tmp_path.glob("run/copies-*")
    shutil.copytree(folder, "at 2")
    succeeded(cli("run", "--dir", "run", "count.py", 9))
    folder.rename("at 9")
    shutil.copytree("at 2", folder)
    shutil.rmtree(*tmp_path.glob("run/shard-*"))
    assert "starts at 2\n" in succeeded(cli("run", "--dir", "run", "count.py", 4))
    shutil.copytree("at 9", folder, dirs_exist_ok=True)
    assert exported("--dir", folder) == 4


def test_a_signal_leaves_a_copy_which_serves_while_a_live_broker_does_not_answer(tmp_path):
    (tmp_path / "resting.py").write_text(RESTING)
    with running("--dir", "run", "resting.py", "inf") as run:
        run.expect("has version 5")
        run.process.terminate()
        run.finish(143)
    with running("--dir", "run", "sleep", 150) as run:
        eventually((tmp_path / "run/invite").exists)
        (tmp_path / "run/invite").write_text(f"ipc://{tmp_path}/nobody")
        result = cli("export", "model", "-o", "model", "--timeout", 0.2)
        assert ("wrote version 5 " in succeeded(result), counted("model")) == (True, 5)
        assert re.search("(?s)Cannot reach the broker.*Found 'model' in a copy", result.stderr)
        run.process.terminate()
        run.finish(143)


def test_copies_can_be_moved_or_turned_off(tmp_path):
    succeeded(cli("run", "--dir", "off", "-x", "SYNCLINE_COPIES=off", "count.py", 1))
    succeeded(cli("run", "--dir", "moved", "-x", "SYNCLINE_COPIES=big disk", "count.py", 2))
    assert [path.parent.parent.name for path in tmp_path.rglob("*.copy")] == ["big disk"]
    shutil.rmtree(*tmp_path.glob("moved/shard-*"))
    assert exported("--dir", "moved") == 2
    assert "--broker or hosts" in complaint(
        cli("export", "m", "-o", "m", "--hosts", "a", "--broker", "b:1"), 2
    )
