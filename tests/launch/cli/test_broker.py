import asyncio
import dataclasses
import inspect
import re
import resource
import signal
import socket
from pathlib import Path

import numpy as np
import pytest
from support.cli_processes import broker_process, cli, complaint, started, succeeded

import syncline
from syncline.launch.cli import broker as broker_command


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
async def test_a_signal_ends_the_broker_with_a_checkpoint(tmp_path, number, code):
    with broker_process("--dir", tmp_path / "store") as (process, address):
        async with syncline.connect(address) as client:
            await client.publish("kept", {"w": np.arange(3.0)})
        process.send_signal(number)
        output, log = process.communicate(timeout=30)
    assert (process.returncode, output) == (code, "")
    assert f"Stopping on {number.name}" in log and "Traceback" not in log
    assert list((tmp_path / "store").glob("checkpoint*"))
    async with syncline.Broker(tmp_path / "store") as broker, syncline.connect(broker.address) as client:
        assert (await client.newer({}))["kept"]["w"].tolist() == [0, 1, 2]


async def test_stop_ends_a_leader_and_its_shard_which_share_a_private_key(tmp_path):
    key = tmp_path / "key"
    with (
        broker_process("--key", key, "--shards", 2) as (leader, address),
        broker_process("--leader", address, env={"SYNCLINE_KEY": str(key)}) as (shard, _),
    ):
        assert key.stat().st_mode & 0o777 == 0o600
        async with syncline.connect(address, key=key) as client:
            assert await client.publish("spread", {"w": np.ones(500_000)}) == 1
        assert "key" in complaint(cli("stop", "--broker", address), 1)
        assert succeeded(cli("stop", "--broker", address, "--key", key)) == "stopped\n"
        for process in (leader, shard):
            assert process.communicate(timeout=30)[0] == "stopped by a client\n"
            assert process.returncode == 0


async def test_stop_fails_if_a_shard_was_down():
    with (
        broker_process("--shards", 2) as (leader, address),
        broker_process("--leader", address) as (shard, _),
    ):
        async with syncline.connect(address) as client:
            await client.publish("spread", {"w": np.ones(500_000)})
            shard.kill()
            while all(each.up for each in (await client.status()).shards):
                await asyncio.sleep(0.05)
        result = cli("--log-level=warning", "stop", "--broker", address)
        assert re.search("stopped while shard 1 at .* was down", complaint(result, 1))
        assert leader.wait(30) == 0


async def test_stop_lets_a_worker_flush_its_last_steps(tmp_path):
    joined, loop = asyncio.Event(), asyncio.get_running_loop()

    def train(address):
        model, steps = {"w": np.zeros(1)}, 0
        with pytest.raises(SystemExit), syncline.join(model, every="1h", broker=address, codec="raw") as run:
            loop.call_soon_threadsafe(joined.set)
            while True:
                model["w"] += 1
                steps += 1
                run.step()
        return steps

    with broker_process("--dir", tmp_path / "store") as (process, address):
        worker = asyncio.create_task(asyncio.to_thread(train, address))
        await joined.wait()
        succeeded(cli("stop", env={"SYNCLINE_BROKER": address}))
        assert process.wait(30) == 0
    async with syncline.Broker(tmp_path / "store") as broker, syncline.connect(broker.address) as client:
        assert (await (await client.observe("model")).pull())["w"] == await worker


async def test_limits_are_flags_and_the_open_file_limit_is_raised():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    low_limit = ["sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh"]
    with broker_process("--max-state-bytes", "1KiB", wrapper=low_limit) as (process, address):
        limits = Path(f"/proc/{process.pid}/limits").read_text()
        assert int(re.search(r"open files +(\d+)", limits)[1]) == min(hard, 65_536)
        async with syncline.connect(address) as client:
            with pytest.raises(syncline.LimitError, match=r"1,024.*--max-state-bytes"):
                await client.publish("large", {"w": np.ones(1000)})


def test_every_argument_and_limit_of_a_broker_has_a_flag():
    arguments = set(inspect.signature(syncline.Broker).parameters) - {"limits"}
    limits = {f"max_{field.name}" for field in dataclasses.fields(syncline.Limits)}
    assert arguments | limits <= set(inspect.signature(broker_command.broker).parameters)


def test_sizes_are_read_as_people_write_them():
    sizes = [broker_command.parse_size(text) for text in ("4096", "2k", "1.5 MB", "2GiB", "1mib")]
    assert sizes == [4096, 2000, 1_500_000, 2 << 30, 1 << 20]


def test_a_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        result = cli("broker", "--bind", f"tcp://127.0.0.1:{port}")
    assert result.returncode in (1, 2)
    assert re.search(f"{port}.* in use", complaint(result, result.returncode))


def test_a_shard_that_still_seeks_its_leader_ends_on_sigterm():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        leader = f"tcp://127.0.0.1:{mute.getsockname()[1]}"
        with started("broker", "--bind", "tcp://127.0.0.1:0", "--leader", leader) as shard, mute.accept()[0]:
            shard.terminate()
            assert shard.wait(30) == 0
