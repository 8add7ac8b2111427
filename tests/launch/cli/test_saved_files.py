"""An invite or a key file, however it was saved, reads the same under every command."""

import os
import re

import pytest
from support.cli_processes import broker_process, cli, complaint, succeeded

import syncline
from syncline.launch.cli.flags import Flags, make_plan
from syncline.launch.cli.invite import invite as print_invite
from syncline.runtime.net.keys import Keys, parse_target

ADDRESS = "192.0.2.7:7700"  # never dialled
KEYS = Keys.generate()
INVITE = KEYS.invite(ADDRESS)
READERS = {
    "status": lambda broker, key: parse_target(broker, key).to_text(),
    "run": lambda broker, key: make_plan(Flags(broker=broker, key=key)).invite,
}
SAVED = {
    "utf-16": lambda line: f"{line}\r\n".encode("utf-16"),
    "utf-16 without a mark": lambda line: f"{line}\r\n".encode("utf-16-le"),
    "utf-16 big-endian": lambda line: f"\ufeff{line}".encode("utf-16-be"),
    "utf-32": lambda line: line.encode("utf-32"),
}


@pytest.fixture(params=READERS.values(), ids=READERS)
def read(request):
    return request.param


@pytest.fixture
def file(tmp_path):
    (tmp_path / "saved.txt").touch(0o600)
    return tmp_path / "saved.txt"


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_any_unicode_is_read_as_an_invite_and_as_a_key(read, file, save):
    file.write_bytes(save(INVITE))
    assert read(str(file), None) == INVITE
    assert read("192.0.2.8:1", file) == KEYS.invite("192.0.2.8:1")
    file.write_bytes(save(KEYS.to_text()))
    assert read(ADDRESS, file) == INVITE


@pytest.mark.parametrize(
    "text", [f"\u201c{INVITE}\u201d", f"{INVITE[:5]}\n{INVITE[5:50]}\u200b{INVITE[50:]}"]
)
def test_an_invite_survives_a_word_processor(read, file, text):
    file.write_text(text)
    assert read(str(file), None) == read(text, None) == INVITE


def test_an_invite_may_come_through_a_pipe(read):
    reading, writing = os.pipe()
    os.write(writing, INVITE.encode())
    os.close(writing)
    with os.fdopen(reading):
        assert read(f"/dev/fd/{reading}", None) == INVITE


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("\ufeff \r\n", "is empty"),
        (INVITE[:60], "incomplete"),
        (f"{INVITE}\n{INVITE}\n", "other text"),
        ("syncline: No run is live.", "neither an invite nor an address"),
        (KEYS.to_text(), "key file"),
    ],
    ids=["empty", "blank", "cut", "twice", "an error", "a key"],
)
def test_a_file_that_is_no_invite_is_named(read, file, content, cause):
    file.write_text(content)
    with pytest.raises(syncline.UsageError, match=f"{re.escape(str(file))}.*{cause}"):
        read(str(file), None)


def test_an_empty_key_file_is_named_and_never_replaced(file):
    with pytest.raises(syncline.UsageError, match=r"saved\.txt.*is empty"):
        Keys.load(file, create=True)
    assert file.read_text() == ""


@pytest.mark.parametrize("name", ["invite", "../12:00/invite", "../me@lab/invite"])
def test_a_relative_invite_that_a_change_of_directory_lost_is_named_in_full(tmp_path, monkeypatch, name):
    (tmp_path / "me@lab").mkdir()
    monkeypatch.setenv("SYNCLINE_BROKER", name)
    monkeypatch.chdir(tmp_path / "me@lab")
    with pytest.raises(syncline.UsageError, match=f"{re.escape(os.path.abspath(name))}.*no such file"):
        syncline.connect()


def test_an_invite_can_be_made_from_another_and_for_an_ipv6_address(file, capsys):
    file.write_text(INVITE)
    print_invite(broker=str(file), key=file, advertise="2001:db8::7")
    assert capsys.readouterr().out == KEYS.invite("[2001:db8::7]:7700") + "\n"


def test_an_ipv6_address_without_brackets_is_told_to_have_them():
    with pytest.raises(syncline.UsageError, match=re.escape("[HOST]:PORT")):
        syncline.connect("2001:db8::7:7700")


def test_run_check_and_status_take_what_powershell_saved(tmp_path, file):
    KEYS.save(tmp_path / "key")
    (tmp_path / "hosts").write_bytes("localhost\r\n".encode("utf-16"))
    (tmp_path / "show.py").write_text("import os; print(open(os.environ['SYNCLINE_BROKER']).read())")
    with broker_process("--key", tmp_path / "key") as (_, address):
        file.write_bytes(SAVED["utf-16"](KEYS.invite(address)))
        as_key = ["--broker", address, "--key", file]
        succeeded(cli("status", *as_key))
        assert "ok" in succeeded(cli("check", "--hostfile", "hosts", *as_key, cwd=tmp_path))
        assert KEYS.invite(address) in succeeded(cli("run", "--broker", file, "show.py", cwd=tmp_path))
    file.write_text("")
    commands = [["status"], ["check"], ["run", "show.py"]]
    said = {complaint(cli(name, "--broker", file, *rest, cwd=tmp_path), 2) for name, *rest in commands}
    assert len(said) == 1
