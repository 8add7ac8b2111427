"""Only a worker with the broker's invite gets in, and nobody on the path can read what it sends."""

import asyncio
import logging
import os
import textwrap
from pathlib import Path

import numpy as np
import pytest
import zmq
import zmq.asyncio
from support.cli_processes import cli, complaint
from support.relay import Relay
from zmq.utils.monitor import parse_monitor_message

import syncline
from syncline.protocol.frames import decode, encode
from syncline.protocol.messages import PROTOCOL, Announce, Hello, Welcome
from syncline.runtime.net.addresses import beside
from syncline.runtime.net.keys import Credentials, Keys, Target, parse_target, public_key

SECRET_NAME = "a-name-that-must-stay-private"
SECRET_VALUES = np.frombuffer(b"eight by" * 100, np.int64)


@pytest.fixture
def keys(tmp_path):
    return Keys.load(tmp_path / "key", create=True)


@pytest.fixture
async def broker(tmp_path, keys):
    async with syncline.Broker(key=tmp_path / "key") as running:
        yield running


async def assert_denied(address, key=None):
    # With this timeout, a client that merely kept trying would outlast the test.
    with pytest.raises(
        syncline.AuthenticationError, match=r"key is wrong or missing.*syncline invite"
    ) as caught:
        async with syncline.connect(address, key=key, timeout=3600):
            pass
    return str(caught.value)


def strangers(keys):
    """Keys that are wrong in each way: for another broker, for another worker, and both."""
    other = Keys.generate()
    return Keys(other.broker_secret, keys.worker_secret), Keys(keys.broker_secret, other.worker_secret), other


async def test_a_wrong_or_missing_key_is_refused_and_the_run_goes_on(broker, keys):
    async with syncline.connect(keys.invite(broker.address)) as client:
        await assert_denied(broker.address)
        for stranger in strangers(keys):
            await assert_denied(stranger.invite(broker.address))
        assert await client.publish("model", {"w": np.ones(3)}) == 1


async def test_a_key_for_a_broker_that_has_none_is_refused(keys):
    async with syncline.Broker() as keyless:
        assert "expects none" in await assert_denied(keys.invite(keyless.address))


async def test_a_shard_with_another_key_does_not_join(tmp_path, keys):
    async with syncline.Broker(key=tmp_path / "key", shards=2) as leader:
        with pytest.raises(syncline.AuthenticationError):
            async with syncline.Broker(key=tmp_path / "other", leader=leader.address) as shard:
                await shard.wait_stopped()
        assert [shard.up for shard in leader.status().shards] == [True, False]


async def test_a_shard_admits_no_stranger_either(tmp_path, keys):
    async with (
        syncline.Broker(key=tmp_path / "key", shards=2) as leader,
        syncline.Broker(key=tmp_path / "key", leader=leader.address) as shard,
    ):
        await assert_denied(strangers(keys)[1].invite(shard.address))


async def test_a_running_worker_is_told_when_the_key_has_been_replaced(daemon, tmp_path, keys):
    broker = daemon("--dir", tmp_path / "store", "--key", tmp_path / "key").start()
    async with syncline.connect(keys.invite(broker.address)) as client:
        state = await client.open("model", {"w": np.ones(3)})
        (tmp_path / "key").unlink()
        broker.restart()
        with pytest.raises(syncline.AuthenticationError):
            await state.push({"w": np.ones(3)})


@pytest.fixture
def dial():
    """Bare ZeroMQ sockets, each with a monitor of its handshake."""
    context = zmq.asyncio.Context()
    made = []

    def make(kind, address, credentials):
        socket = context.socket(kind)
        if credentials:
            socket.curve_serverkey = credentials.broker_public.encode()
            socket.curve_secretkey = credentials.secret.encode()
            socket.curve_publickey = public_key(credentials.secret).encode()
        verdicts = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_DISCONNECTED
        made.append((socket, socket.get_monitor_socket(verdicts)))
        socket.connect(address)
        socket.subscribe(b"") if kind == zmq.SUB else socket.send(encode(Hello(PROTOCOL, client=len(made))))
        return made[-1]

    yield make
    for socket, _ in made:
        socket.disable_monitor()
    context.destroy(linger=0)


async def is_admitted(monitor):
    event = parse_monitor_message(await monitor.recv_multipart())["event"]
    return event == zmq.EVENT_HANDSHAKE_SUCCEEDED


async def first_of(kind, socket):
    while not isinstance(message := decode(await socket.recv()), kind):
        pass
    return message


async def test_knowing_the_public_key_opens_neither_socket(broker, keys, dial):
    worker, _ = dial(zmq.DEALER, broker.address, keys.credentials)
    hints = beside(broker.address, (await first_of(Welcome, worker)).announce)
    subscriber, monitor = dial(zmq.SUB, hints, keys.credentials)
    assert await is_admitted(monitor)
    outsiders = [
        dial(kind, address, credentials)
        for kind, address in [(zmq.DEALER, broker.address), (zmq.SUB, hints)]
        for credentials in (Credentials(keys.credentials.broker_public, Keys.generate().worker_secret), None)
    ]
    assert [await is_admitted(monitor) for _, monitor in outsiders] == [False] * 4
    async with syncline.connect(keys.invite(broker.address)) as client:
        while not await subscriber.poll(10):
            await client.publish("model", {"w": np.ones(3)})
    assert await first_of(Announce, subscriber)
    assert [await socket.poll(0) for socket, _ in outsiders] == [0] * 4


@pytest.mark.parametrize("secured", [True, False])
async def test_a_relay_reads_names_and_values_only_where_there_is_no_key(tmp_path, keys, secured):
    key = tmp_path / "key" if secured else None
    async with syncline.Broker(key=key) as broker:
        with Relay(broker.address, record=True) as relay:
            async with syncline.connect(relay.address, key=key) as client:
                await client.publish(SECRET_NAME, {"w": SECRET_VALUES})
                assert ((await client.newer({}))[SECRET_NAME]["w"] == SECRET_VALUES).all()
    heard = b"".join(relay.heard)
    assert len(heard) > 2 * SECRET_VALUES.nbytes
    assert [text in heard for text in (SECRET_NAME.encode(), b"eight by", b"Hello")] == [not secured] * 3


@pytest.mark.parametrize("bind", ["tcp://*:0", "tcp://0.0.0.0:0", "[::]:0", "192.0.2.7:7700"])
def test_binding_beyond_loopback_needs_a_key_or_insecure(bind):
    with pytest.raises(syncline.UsageError, match=r"--key FILE.*--insecure"):
        syncline.Broker(bind=bind)


async def test_a_key_file_and_a_directory_are_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        async with syncline.Broker(tmp_path / "store", key=tmp_path / "new/key"):
            pass
    finally:
        os.umask(before)
    made = [tmp_path / "new", tmp_path / "new/key", tmp_path / "store", *(tmp_path / "store").iterdir()]
    assert {path.name: path.stat().st_mode & 0o077 for path in made} == {path.name: 0 for path in made}
    assert os.listdir(tmp_path / "new") == ["key"]


@pytest.mark.parametrize(("mode", "warns"), [(0o600, False), (0o640, True), (0o644, True)])
def test_a_key_file_that_others_can_read_draws_a_warning(tmp_path, keys, caplog, mode, warns):
    (tmp_path / "key").chmod(mode)
    assert Keys.load(tmp_path / "key") == keys
    assert ("chmod 600" in caplog.text) == warns


def assert_keeps_secret(text, keys):
    token = keys.invite("127.0.0.1:1").removeprefix("syncline://").partition("@")[0]
    for secret in (keys.broker_secret, keys.worker_secret, token[43:]):
        assert not any(secret[at : at + 10] in text for at in range(len(secret) - 9)), text


async def test_keys_reach_no_log_status_argv_or_directory(daemon, tmp_path, keys, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("SYNCLINE_LOG_LEVEL", "debug")
    broker = daemon("--dir", tmp_path / "store", "--key", tmp_path / "key").start()
    invite, stranger = keys.invite(broker.address), strangers(keys)[0]
    texts = [await assert_denied(stranger.invite(broker.address)), repr(keys), repr(parse_target(invite))]
    async with syncline.connect(invite) as client:
        await client.open("model", {"w": np.ones(3)})
        texts += [repr(await client.status()), Path(f"/proc/{broker.process.pid}/cmdline").read_text()]
    broker.kill()
    unreachable = await asyncio.to_thread(
        cli, "status", env={"SYNCLINE_BROKER": invite, "SYNCLINE_TIMEOUT": "0.2"}
    )
    texts += [complaint(unreachable, 1), broker.log, caplog.text]
    texts += [path.read_text("latin-1") for path in (tmp_path / "store").iterdir()]
    assert_keeps_secret("\n".join(texts), keys)


PASTED = {
    "spaces around": lambda line: f"  {line}\t\n",
    "wrapped by mail": lambda line: "\r\n  ".join(textwrap.wrap(line, 40, break_on_hyphens=False)),
    "capitalised": lambda line: "S" + line[1:],
    "quoted": lambda line: f'"{line}"',
    "single quotes": lambda line: f"'{line}'",
    "backticks": lambda line: f"`{line}`",
    "angle brackets": lambda line: f"<{line}>",
    "a trailing slash": lambda line: f"{line}/",
    "a full stop": lambda line: f"{line}.",
    "a byte order mark": lambda line: f"\ufeff{line}",
}


@pytest.mark.parametrize("paste", PASTED.values(), ids=PASTED)
def test_an_invite_works_as_people_paste_it(keys, paste):
    pasted = paste(keys.invite("127.0.0.1:7700"))
    assert parse_target(pasted) == Target("tcp://127.0.0.1:7700", keys.credentials)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])  # PowerShell's > writes the last
def test_invites_and_keys_work_as_people_save_them(tmp_path, keys, encoding):
    expected, file = Target("tcp://127.0.0.1:7700", keys.credentials), tmp_path / "my invite.txt"
    file.write_bytes(f"\r\n{keys.invite('127.0.0.1:7700')}\r\n\r\n".encode(encoding))
    assert parse_target(file) == parse_target(str(file)) == expected
    assert parse_target("127.0.0.1:1", key=file).credentials == keys.credentials  # through a tunnel, say
    file.write_bytes(f"{keys.to_text()}\r\n".encode(encoding))
    assert parse_target("127.0.0.1:7700", key=file) == expected


def test_a_mangled_invite_or_misplaced_key_is_an_error_that_does_not_repeat_it(tmp_path, keys):
    invite = keys.invite("127.0.0.1:7700")
    (tmp_path / "cut").write_text(keys.to_text()[:-9])
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    mangled = [invite[:length] for length in range(1, invite.rindex(":") + 2)]
    mangled += [invite[length:] for length in range(1, invite.index("@"))] + [invite * 2]
    mistakes = [(text, None) for text in (*mangled, keys.to_text(), keys.worker_secret, tmp_path / "key")]
    mistakes += [("127.0.0.1:7700", key) for key in (keys.to_text(), keys.worker_secret, invite[1:])]
    mistakes += [("127.0.0.1:7700", tmp_path / name) for name in ("cut", "binary", "missing", ".")]
    for address, key in mistakes:
        with pytest.raises(syncline.UsageError) as caught:
            syncline.connect(address, key=key)
        assert_keeps_secret(str(caught.value), keys)


def test_a_missing_invite_file_and_an_invite_given_to_a_broker_are_named(tmp_path, keys):
    with pytest.raises(syncline.UsageError, match=r"invite.txt.*no such file"):
        syncline.connect("some/folder/invite.txt")
    (tmp_path / "invite").write_text(keys.invite("127.0.0.1:7700"))
    with pytest.raises(syncline.UsageError, match=r"is an invite.*broker's key file"):
        Keys.load(tmp_path / "invite")


async def test_a_broker_never_makes_a_file_named_after_a_pasted_key(tmp_path, keys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for pasted in (keys.to_text(), keys.invite("127.0.0.1:7700")):
        with pytest.raises(syncline.UsageError, match="path of") as caught:
            async with syncline.Broker(key=pasted):
                pass
        assert_keeps_secret(str(caught.value), keys)
    assert os.listdir(tmp_path) == ["key"]
