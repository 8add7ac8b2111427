"""A file that names a broker may be written anew. Names are followed in launch/run/test_outages.py."""

import os

from syncline.runtime.net.keys import Keys
from syncline.runtime.net.locator import Locator

FIRST, SECOND, THIRD = (f"tcp://127.0.0.1:{port}" for port in (7701, 7702, 7703))


def test_only_a_whole_invite_with_the_same_keys_moves_a_broker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys, file = Keys.generate(), tmp_path / "invite"
    file.write_text(keys.invite(FIRST))
    locate = Locator("invite").locate
    monkeypatch.chdir(tmp_path.parent)
    for text in ["", keys.invite(SECOND)[:40], Keys.generate().invite(SECOND), SECOND]:
        file.write_text(text)
        assert locate(FIRST) == FIRST
    file.unlink()
    assert locate(FIRST) == FIRST
    file.write_text(keys.invite(SECOND))
    assert locate(FIRST) == SECOND
    assert locate(THIRD) == THIRD  # old news does not undo a later move


def test_a_pipe_is_left_unread():
    reader, writer = os.pipe()
    os.write(writer, FIRST.encode())
    os.close(writer)
    assert Locator(f"/dev/fd/{reader}").locate(FIRST) == FIRST
    with open(reader) as pipe:
        assert pipe.read() == FIRST
