"""Which hosts hold shards, given their links."""

import asyncio
import json
import re
import socket
from contextlib import closing, suppress
from itertools import permutations

import pytest
from support.cli_processes import succeeded
from support.launching import counted, launched
from support.machines import counting_machines, on

from syncline.launch.agent.messages import ProbeAddress, Pull
from syncline.launch.agent.meter import pull
from syncline.launch.agent.probe import LOOPBACK, ProbeServer
from syncline.launch.hosts.hostfile import HostEntry
from syncline.launch.hosts.plan import Plan
from syncline.launch.hosts.remote import Remote
from syncline.launch.run.links import LinkRates
from syncline.launch.run.placement import LinkWatch, next_move, slow_by_now, too_slow


def slow_among(megabits, kept=()):
    return too_slow({host: rate * 1e6 for host, rate in enumerate(megabits)}, len(megabits), kept)


@pytest.mark.parametrize("rate", [2, 100, 10_000])
@pytest.mark.parametrize("others", [2, 4, 49])
def test_a_host_with_a_tenth_of_the_link_gets_no_shard(rate, others):
    assert slow_among([rate / 10] + [rate] * others) == [0]


@pytest.mark.parametrize(
    "megabits",
    [
        [100] * 5,
        [100, 100, 100, 100, 50],
        [0.2, 0.2, 0.2, 0.2, 0.05],  # a few packets
        [40_000, 30_000, 30_000, 20_000, 2000],  # a busy processor
        [1000, 1000, 100, 100, 100],  # the two may share an uplink
    ],
)
def test_a_difference_that_could_mislead_costs_no_shard(megabits):
    assert slow_among(megabits) == []


def test_only_the_slow_lose_their_shards_however_many_or_badly_measured_the_others_are():
    assert slow_among([100, 1, 55, 100, 10, 100, 0, 100]) == [6, 1, 4]


def test_the_larger_shards_of_the_others_count_against_leaving_a_host_out():
    rates = {"a": 100e6, "b": 100e6, "c": 40e6}
    assert too_slow(rates, workers=3) == ["c"]
    assert too_slow(rates, workers=24) == []


def test_a_slow_host_that_must_keep_its_shard_is_not_given_a_larger_one_for_nothing():
    assert slow_among([10, 100, 100, 100, 10], kept=[0]) == []
    assert slow_among([10, 100, 100, 100, 1], kept=[0]) == [4]


def test_in_mid_run_a_link_near_the_bound_stays_on_its_side():
    def is_slow(megabits, before):
        rates = {"a": 1e9, "b": 1e9, "c": 1e9, "d": megabits * 1e6}
        return slow_by_now(rates, 4, kept=["away"], before=before) == ["d"]

    assert [is_slow(rate, before=[]) for rate in (50, 400, 600)] == [True, False, False]
    assert [is_slow(rate, before=["d"]) for rate in (50, 400, 600)] == [True, True, False]


def test_shards_leave_a_slow_host_and_come_back_but_never_all_gather_on_one():
    assert next_move({"a": 1, "b": 2, "c": 1}, takers="abc", slow="a") == ("a", "c")
    assert next_move({"a": 0, "b": 2, "c": 2}, takers="abc", slow="a") is None
    assert next_move({"a": 0, "b": 2, "c": 2}, takers="abc") == ("b", "a")
    assert next_move({"a": 1, "b": 2}, takers="ab", slow="a") is None


def measurements(upload_seconds, any_slow=False):
    """The seconds of an hour at which links are measured, if that never finds anything new."""
    watch, times = LinkWatch(0), []
    for now in range(3600):
        if watch.is_due(now, upload_seconds(now), any_slow):
            watch.measured(now, upload_seconds(now), has_news=False)
            times.append(now)
    return times


def test_links_are_measured_when_uploads_change_and_otherwise_seldom_or_never():
    assert measurements(lambda now: 0.05 * (now % 3)) == []
    assert measurements(lambda now: 1.0 if 100 <= now < 200 else 0.1) == [100, 200]
    assert measurements(lambda now: 1.0 + 0.3 * (now % 3))[:3] == [2, 602, 1202]
    assert measurements(lambda now: 0.0, any_slow=True)[:2] == [600, 1200]
    assert len(measurements(lambda now: 3.0 ** (now % 3))) < 15


def test_a_link_that_keeps_changing_does_not_keep_its_shard_moving():
    watch = LinkWatch(0)
    watch.measured(10, 5.0, has_news=True)
    watch.moved(40, seconds=30)
    assert [watch.is_due(now, 0.1, any_slow=True) for now in (50, 159, 160)] == [False, False, True]


def test_a_failed_measurement_costs_no_shard_and_says_why():
    plan = Plan(hosts=[HostEntry(name) for name in "abc"])
    lost = [Remote(plan, host) for host in plan.hosts]
    links = LinkRates(lost, dict.fromkeys(permutations(lost, 2), ProbeAddress(LOOPBACK, 0, "")), workers=3)
    asyncio.run(links.measure())
    assert links.shardless == []
    assert links.notes == ["The shards are placed without measuring the links: the connection was lost."]


def test_a_probe_sends_more_than_its_token_only_to_who_knows_its_secret():
    with closing(ProbeServer(0, strict=False, loopback=True)) as server:
        probe = server.probe
        with socket.create_connection((LOOPBACK, probe.port), timeout=30) as stranger:
            stranger.sendall(2 * probe.token.encode() + b"\0\1")
            heard = b""
            with suppress(ConnectionResetError):
                while more := stranger.recv(4096):
                    heard += more
        assert heard == probe.token.encode()
        [rate] = pull(Pull([ProbeAddress(LOOPBACK, probe.port, probe.secret)], 0.25, 1)).rates
        assert rate > 1e5


def test_a_slow_uplink_keeps_shards_off_its_host_also_when_the_run_resumes(tmp_path):
    with counting_machines(tmp_path, "desk", "slow", "fast") as hosts:
        desk, slow, _ = hosts
        shaping = ["tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "burst", 3200, "latency", "100ms"]
        for machine in hosts:
            succeeded(on(machine, *shaping, "rate", "1mbit" if machine is slow else "20mbit"))
        listed = ["--hosts", "localhost,slow:0,fast"]

        check = succeeded(on(desk, "syncline", "check", *listed, "--broker-host", "slow"))
        rates = re.search(r"slower direction: slow \((\S+) Mbit/s\), localhost \((\S+) Mbit/s\), fast", check)
        assert float(rates[1]) < 2 < float(rates[2]) < 40
        assert re.search(r"wait for slow .* Add --broker-host (localhost|fast)\.", check)

        run = ["syncline", "run", *listed, "--dir", "run", "count.py"]
        first = on(desk, *run, 2)
        succeeded(first)
        assert "No shard goes on slow (" in first.stderr
        assert "with shards on localhost, fast." in first.stderr

        succeeded(on(slow, "tc", "qdisc", "del", "dev", "eth0", "root"))
        resumed = on(desk, *run, 2)
        assert "starts at 2\n" in succeeded(resumed)
        assert "with shards on localhost, fast." in resumed.stderr
        assert "Moving" not in resumed.stderr


def test_a_laptop_holds_no_shard_and_the_leader_leaves_a_link_that_has_become_slow(tmp_path):
    with counting_machines(tmp_path, "laptop", "one", "two", "three") as hosts:
        laptop = hosts["laptop"]
        for index in range(1, 4):
            hosts.network.set_rate(index, 150e6)
        command = ["syncline", "run", "--hosts", "one,two,three", "count.py", "inf", 200_000]
        with launched(laptop.command(command)) as run:
            run.expect("with shards on one, two, three")
            run.expect_progress(0)
            hosts.network.set_rate(1, 10e6)
            run.expect("Moving broker on one to")
            run.expect_progress(0)
            status = json.loads(succeeded(on(laptop, "syncline", "status", "--json")))
            for machine in hosts:
                (machine.home / "enough").touch()
            output = run.finish()
        assert {shard["host"] for shard in status["shards"]} == {"two", "three"}
        assert (output.count("starts at"), output.count("ends at"), output.count("Moving")) == (3, 3, 1)
        assert not list(laptop.home.glob("**/store.json"))
        succeeded(on(laptop, "syncline", "export", "model", "-o", "model"))
        assert f"ends at {counted(laptop.home / 'model')}\n" in output


def test_a_launching_machine_leads_only_if_it_must_and_a_slow_one_does_not(tmp_path):
    def shards(*flags):
        said = succeeded(on(desk, "syncline", "check", *flags))
        return re.findall(r"(\w+): ok, .* 1 shard", said)

    with counting_machines(tmp_path, "desk", "one", "two") as hosts:
        desk, one, two = hosts
        for index, rate in enumerate([2e6, 50e6, 50e6]):
            hosts.network.set_rate(index, rate)
        assert shards("--hosts", "desk,one,two") == ["one", "two"]
        assert shards("--hosts", "one", "--advertise", "desk") == ["localhost", "one"]
        for machine, other in [(one, two), (two, one)]:
            succeeded(on(machine, "ip", "route", "add", "prohibit", other.address))
        assert shards("--hosts", "one,two") == ["localhost"]
