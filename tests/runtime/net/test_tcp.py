import os
import socket
import sys
from types import SimpleNamespace

import pytest

import syncline
from syncline.runtime.net import tcp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux's TCP is tuned")

NEAR, FAR = 50, 20_000


class Connection(dict):
    """Records the options that are set."""

    def setsockopt(self, level, option, value):
        names = {socket.SO_SNDBUF: "window", socket.TCP_CONGESTION: "control"}
        self[names[option]] = value


def tuned(*seconds_of_sending, shards=4, round_trip=NEAR, local=False):
    """The options after looks at which these bytes had been sent in one more busy second each."""
    tuner, connection, total = tcp.Tuner(), Connection(), 0
    for second, sent in enumerate((0, *seconds_of_sending)):
        total += sent
        tuner.tune(connection, tcp.Counters(total, round_trip, second * 10**6), shards, local)
    return connection


@pytest.fixture(params=[False, True], ids=["cubic", "bbr"])
def bbr(request, monkeypatch):
    monkeypatch.setattr(tcp, "_default_is_bbr", lambda: request.param)
    return request.param


def test_competing_connections_get_a_window_by_the_root_of_their_best_rate(bbr):
    assert tuned()["window"] == tuned(1000)["window"] == 70_000
    assert tuned(4_000_000)["window"] == 20_000
    assert tuned(4_000_000, 400_000_000)["window"] == tuned(400_000_000, 4_000_000)["window"] == 200_000
    assert tuned(300_000)["window"] == 9_000


@pytest.mark.parametrize("place", [{"shards": 2}, {"local": True}, {"round_trip": FAR}])
def test_other_connections_keep_the_systems_window(bbr, place):
    assert "window" not in tuned(4_000_000, **place) | tuned(400_000_000, **place)


def test_only_bbr_is_replaced_and_only_nearby(bbr):
    assert tuned(shards=1).get("control") == (b"reno" if bbr else None)
    assert tuned(4_000_000).get("control") == (b"reno" if bbr else None)
    assert tuned(4_000_000, shards=1) == ({"control": b"bbr"} if bbr else {})
    assert tuned(400_000_000, round_trip=FAR) == ({"control": b"bbr"} if bbr else {})


def test_the_kernels_counters_are_read_and_a_reused_descriptor_is_left_alone(monkeypatch):
    looks, clock = [], iter(range(100))
    monkeypatch.setattr(tcp, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(tcp.Tuner, "tune", lambda self, _, *seen, local: looks.append((*seen, local)))
    tuner = tcp.Tuner()
    with (
        socket.create_server(("127.0.0.2", 0)) as server,
        socket.create_connection(server.getsockname()) as connection,
        server.accept()[0] as accepted,
    ):
        connection.sendall(bytes(1000))
        accepted.sendall(accepted.recv(1000, socket.MSG_WAITALL))
        connection.recv(1)
        for end in connection, accepted:
            tuner.heard(SimpleNamespace(get=lambda _, end=end: end.fileno()), 3)
    ((counters, shards, local),) = looks
    assert (counters.acknowledged_bytes, shards, local) == (1001, 3, False)  # SYN counts as a byte
    assert 0 < counters.least_round_trip_microseconds < 10**7


def test_a_descriptor_that_has_become_a_pipe_is_not_held_open():
    reading, writing = os.pipe2(os.O_NONBLOCK)
    tcp.Tuner().heard(SimpleNamespace(get=lambda _: writing), 3)
    os.close(writing)
    assert os.read(reading, 1) == b""
    os.close(reading)


async def test_a_broker_accepts_connections_under_reno_in_place_of_bbr(monkeypatch):
    monkeypatch.setattr(tcp, "_default_is_bbr", lambda: True)
    found = []

    def spy(listening):
        tcp.accept_unpaced(listening)
        with socket.fromfd(listening, socket.AF_INET, socket.SOCK_STREAM) as listener:
            control = listener.getsockopt(socket.SOL_TCP, socket.TCP_CONGESTION, 4)
            found.append((f"tcp://127.0.0.1:{listener.getsockname()[1]}", control))

    monkeypatch.setattr("syncline.runtime.net.listener.accept_unpaced", spy)
    async with syncline.Broker() as broker:
        assert found == [(broker.address, b"reno")]


@pytest.mark.parametrize(("value", "on"), [("", True), ("on", True), ("off", False), (" OFF\r", False)])
async def test_the_switch_leaves_both_ends_and_the_listening_socket_to_the_system(monkeypatch, value, on):
    monkeypatch.setenv("SYNCLINE_TCP_TUNING", value)
    monkeypatch.setattr(tcp, "_default_is_bbr", lambda: True)
    borrowed, touched = tcp._borrowed, set()

    def spy(descriptor):
        end = borrowed(descriptor)
        listening = end.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        touched.add((bool(listening), end.getsockname()))
        return end

    monkeypatch.setattr(tcp, "_borrowed", spy)
    async with syncline.Broker() as broker, syncline.connect(broker.address) as client:
        await client.status()
    assert sorted(listening for listening, _ in touched) == ([False, False, True] if on else [])


def test_a_wrong_value_of_the_switch_is_refused_before_anything_starts(monkeypatch):
    monkeypatch.setenv("SYNCLINE_TCP_TUNING", "of")
    for start in syncline.Broker, lambda: syncline.connect("tcp://127.0.0.1:1"):
        with pytest.raises(syncline.UsageError, match="SYNCLINE_TCP_TUNING is on or off, not 'of'"):
            start()
