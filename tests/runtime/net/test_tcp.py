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
        self[(names | {tcp._SO_MAX_PACING_RATE: "pace"})[option]] = value


def tuned(*seconds_of_sending, shards=4, round_trip=NEAR, local=False, dialled=True):
    """The options after looks at which these bytes had been sent in one more busy second each."""
    tuner, connection, total = tcp.Tuner(dialled), Connection(), 0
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


@pytest.mark.parametrize("place", [{"shards": 2}, {"local": True}])
def test_other_connections_get_a_window_only_where_pacing_is_costly(bbr, place):
    assert "window" not in tuned(100_000_000, **place)
    assert tuned(400_000_000, **place).get("window") == (200_000 if bbr else None)
    assert "window" not in tuned(400_000_000, dialled=False, **place)


def test_only_bbr_is_replaced_and_only_nearby(bbr):
    assert tuned(shards=1).get("control") == (b"reno" if bbr else None)
    assert tuned(4_000_000).get("control") == (b"reno" if bbr else None)
    assert tuned(4_000_000, shards=1) == ({"control": b"bbr"} if bbr else {})
    assert tuned(400_000_000, round_trip=FAR) == ({"control": b"bbr"} if bbr else {})


def test_competing_connections_are_paced_once_they_prove_slow_unless_bbr_has_paced_them(bbr):
    assert ("pace" in tuned(4_000_000)) != bbr
    assert "pace" not in tuned() | tuned(400_000_000) | tuned(4_000_000, shards=2)
    assert "pace" not in tuned(4_000_000, round_trip=FAR) | tuned(4_000_000, local=True)


def test_the_kernel_takes_the_ceiling_that_turns_pacing_on(monkeypatch):
    monkeypatch.setattr(tcp, "_default_is_bbr", lambda: False)
    with socket.socket() as connection:
        assert connection.getsockopt(socket.SOL_SOCKET, tcp._SO_MAX_PACING_RATE) == -1  # none
        tcp.Tuner(dialled=True).tune(connection, tcp.Counters(4_000_000, NEAR, 10**6), 4, local=False)
        assert connection.getsockopt(socket.SOL_SOCKET, tcp._SO_MAX_PACING_RATE) == 2**31 - 1


def test_the_kernels_counters_are_read_and_a_reused_descriptor_is_left_alone(monkeypatch):
    looks, clock = [], iter(range(100))
    monkeypatch.setattr(tcp, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(tcp.Tuner, "tune", lambda self, _, *seen, local: looks.append((*seen, local)))
    tuner = tcp.Tuner(dialled=True)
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
    tcp.Tuner(dialled=True).heard(SimpleNamespace(get=lambda _: writing), 3)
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
