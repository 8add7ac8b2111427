"""The round benchmark runs, and its checks can fail. Nothing here asserts a speed."""

import subprocess
import sys
from pathlib import Path

import pytest
from averaging.bench import Bench, Case, WrongResult, check_wire_bytes
from averaging.process import BenchmarkError, Process
from network import Network
from support import ROOT
from support.needs import need_program, need_root

ROUND = ROOT / "benchmarks/round.py"


@pytest.fixture
def namespaces():
    need_root()
    need_program("tc", "iproute2")


def test_a_round_is_timed_beside_gloo_on_a_shaped_and_delayed_link(namespaces):
    flags = "--hosts 2 --shards 2 --directories --key --size 1MB --rate 100mbit --round-trip 4 --rounds 1"
    done = subprocess.run(
        [sys.executable, ROUND, "q4", "gloo", *flags.split()], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    gloo, ours = (line[15:].split() for line in done.stdout.splitlines()[2:])
    assert float(ours[2]) == pytest.approx(float(gloo[0]) / float(ours[0]), rel=0.02, abs=0.01)
    # 1 MB each way at 100 Mbit/s takes 84 ms with headers, of which the bucket can spare 6.
    assert gloo[3] == "83.6"
    assert float(gloo[0]) > 70


def test_on_a_cold_bench_each_host_has_a_cache_of_its_own_that_nothing_has_filled(namespaces, monkeypatch):
    def look(bench, case, numbers):
        caches.extend(sorted(path.name for path in Path(bench._caches).iterdir()))
        assert not list(Path(bench._caches).rglob("adam-f4"))

    caches = []
    monkeypatch.setattr(Bench, "_check", look)
    with Bench(cold=True) as bench:
        assert len(bench.measure(Case("q4", hosts=2, size=2_400_000), rounds=3, warm_up=0).times) == 3
    assert caches == ["0", "1"]


def test_a_baseline_runs_under_its_own_interpreter_in_turns_and_gives_a_ratio(namespaces, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/started\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    flags = f"raw --hosts 2 --size 4kB --rounds 3 --turns 2 --baseline {python}"
    done = subprocess.run([sys.executable, ROUND, *flags.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ours, baseline, ratio, *turns = map(float, done.stdout.splitlines()[2][15:].split())
    assert ratio == pytest.approx(ours / baseline, rel=0.03)
    assert len(turns) == 2
    assert (tmp_path / "started").read_text().count("syncline_member") == 2 * 3


@pytest.mark.parametrize(
    ("python", "cause"), [("/bin/false", "has no checkout"), ("/no/python", "Cannot run")]
)
def test_a_baseline_that_is_no_checkout_is_refused(python, cause):
    with pytest.raises(BenchmarkError, match=cause):
        Bench(python=python)


def test_a_cubic_network_uses_cubic_between_hosts_and_does_not_default_to_bbr(namespaces):
    script = (
        "import socket, sys\n"
        "server, client = socket.socket(), socket.socket()\n"
        "client.setblocking(False)\n"
        "client.connect_ex((sys.argv[1], 7700))\n"
        "for end in server, client: print(end.getsockopt(6, socket.TCP_CONGESTION, 5).rstrip(bytes(1)))"
    )
    with Network(2, cubic=True) as net:
        printed = subprocess.check_output(net.command(0, [sys.executable, "-c", script, net.address(1)]))
    assert printed.split() == [b"b'reno'", b"b'cubic'"]


@pytest.mark.parametrize("codec", ["raw", "q2", "n2"])
def test_one_wrong_delta_in_one_round_fails_the_benchmark(namespaces, monkeypatch, codec):
    send = Process.send

    def repeat_a_delta(process, verb, **arguments):
        if (process.name, verb, arguments.get("number")) == ("worker 1", "prepare", 1):
            arguments["number"] = 0
        send(process, verb, **arguments)

    case = Case(codec, hosts=2, size=40_000)
    with Bench() as bench:
        assert len(bench.measure(case, rounds=2, warm_up=1).times) == 2
        monkeypatch.setattr(Process, "send", repeat_a_delta)
        with pytest.raises(WrongResult, match=f"syncline {codec} is off by"):
            bench.measure(case, rounds=2, warm_up=1)


@pytest.mark.parametrize("sent", [37_500_000, 300_000_000])
def test_too_few_or_too_many_bytes_on_the_wire_fail_the_benchmark(sent):
    check_wire_bytes(Case("gloo"), 150_400_000)
    with pytest.raises(BenchmarkError, match="should send 150,000,000"):
        check_wire_bytes(Case("gloo"), sent)
