import pytest
from support.cli_processes import broker_process, cli, complaint, succeeded

import syncline
from syncline.launch.cli.invite import invite
from syncline.runtime.net.keys import Keys, parse_target


@pytest.fixture
def key(tmp_path):
    Keys.generate().save(tmp_path / "key")
    return tmp_path / "key"


async def test_an_invite_file_is_private_and_all_that_a_worker_needs(tmp_path, key):
    file = tmp_path / "invite"
    file.touch(0o644)
    with broker_process("--key", key) as (_, address):
        result = cli("invite", "--broker", address, "--key", key, "-o", file)
        async with syncline.connect(file) as client:
            assert (await client.status()).states == []
    assert succeeded(result) == ""
    assert file.stat().st_mode & 0o777 == 0o600
    assert "127.0.0.1 is a loopback address" in result.stderr
    assert file.read_text()[11:40] not in result.stderr


@pytest.mark.parametrize(
    ("broker", "advertise", "dialled", "warns"),
    [
        ("192.0.2.7:7700", None, "tcp://192.0.2.7:7700", False),
        ("tcp://*:7700", "192.0.2.7", "tcp://192.0.2.7:7700", False),
        ("127.0.0.1:7700", "192.0.2.7:443", "tcp://192.0.2.7:443", False),
        ("127.0.0.1:7700", "[2001:db8::7]", "tcp://[2001:db8::7]:7700", False),
        ("127.0.1.1:7700", None, "tcp://127.0.1.1:7700", True),
        ("localhost:7700", None, "tcp://localhost:7700", True),
    ],
)
def test_a_loopback_address_is_never_handed_out_silently(
    key, capsys, caplog, broker, advertise, dialled, warns
):
    invite(broker=broker, advertise=advertise, key=key)  # prints; connects to nothing
    target = parse_target(capsys.readouterr().out)
    assert (target.address, target.credentials) == (dialled, Keys.load(key).credentials)
    assert ("this machine only" in caplog.text) == warns


@pytest.mark.parametrize(
    ("broker", "cause"),
    [
        ("tcp://*:7700", "every interface"),
        ("0.0.0.0:7700", "every interface"),
        ("192.0.2.7:0", "Port 0"),
        ("ipc://socket", "another machine"),
    ],
)
def test_an_address_that_no_worker_can_dial_is_refused(key, broker, cause):
    with pytest.raises(syncline.UsageError, match=cause):
        invite(broker=broker, key=key)


def test_an_invite_needs_the_key_file_and_never_overwrites_it(key):
    assert "--key" in complaint(cli("invite", "--broker", "192.0.2.7:7700"), 2)
    before = key.read_text()
    with pytest.raises(syncline.UsageError, match="is the broker's key file"):
        invite(broker="192.0.2.7:7700", key=key, output=key)
    assert key.read_text() == before
