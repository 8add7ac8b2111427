"""Test hosts on one machine: network namespaces on a private switch. Needs root, iproute2 and nftables.

    with Network(hosts=3, rate="100mbit", round_trip_ms=50) as net:
        subprocess.run(net.command(0, ["ping", "-c1", net.address(1)]))

The switch is a bridge in a namespace of its own, so the hosts reach each other and nothing else. Each
link is full duplex, shaped by a token bucket at both ends.
"""

import re
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

# The bucket holds 2 ms of traffic, and at least one 64 KiB batch of segments with their headers: the
# kernel would cut up a batch that does not fit, and the benchmark would then measure that.
BURST_SECONDS = 0.002
MIN_BURST_BYTES = 72_000
QUEUE_MS = 100
# For a link of a few Mbit/s. The bucket lets only one full packet through at once.
PACKET_BURST_BYTES = 2000
PACKET_QUEUE_BYTES = 256 * 1514
PACKET_QUEUE_SECONDS = 4  # behind a queue of 18 s, the launcher's ssh gives up
# TCP payload in an Ethernet frame, which is what the bucket counts.
PAYLOAD_SHARE = 1448 / 1514
MAX_HOSTS = 250

# A namespace has no name, and lives as long as this script. The script waits for a line or for its owner's
# death, then ends whatever was started inside. So even SIGKILL of the owner leaves nothing behind.
KEEPER = """
echo ready
read line
for process in /proc/[0-9]*; do
    pid=${process#/proc/}
    if [ $pid != $$ ] && [ $process/ns/net -ef /proc/$$/ns/net ]; then kill -9 $pid 2>/dev/null; fi
done
"""
NO_IPV6 = "echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6"
FILTER = """
table bridge faults {
    set cut { type ifname; }
    chain forward {
        type filter hook forward priority 0;
        iifname @cut drop
        oifname @cut drop
    }
}
"""


def bits_per_second(rate):
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmg])bit", rate.lower())
    if not match or not float(match[1]):
        raise ValueError(f"A rate looks like 100mbit or 1gbit, not {rate!r}.")
    return int(float(match[1]) * {"k": 1e3, "m": 1e6, "g": 1e9}[match[2]])


class _Namespace:
    def __enter__(self):
        self._keeper = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", NO_IPV6 + KEEPER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self.pid = self._keeper.pid
        if not self._keeper.stdout.readline():
            self.__exit__()
            raise PermissionError("Could not make a network namespace. Run as root.")
        return self

    def __exit__(self, *_):
        with self._keeper, suppress(BrokenPipeError):
            self._keeper.stdin.write(b"\n")

    def command(self, argv):
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", "--", *map(str, argv)]

    def run(self, argv, lines):
        subprocess.run(self.command(argv), input="\n".join(lines) + "\n", text=True, check=True)


class Network:
    def __init__(self, hosts=3, rate=None, round_trip_ms=0, cubic=False):
        if not 1 <= hosts <= MAX_HOSTS:
            raise ValueError(f"A network has 1 to {MAX_HOSTS} hosts, not {hosts}.")
        self.hosts = hosts
        self.bits_per_second = bits_per_second(rate) if rate else None
        self.round_trip_ms = round_trip_ms
        self.cubic = cubic

    def __enter__(self):
        with ExitStack() as stack:
            self._switch = stack.enter_context(_Namespace())
            self._hosts = [stack.enter_context(_Namespace()) for _ in range(self.hosts)]
            if self.round_trip_ms:
                self._lay_delayed_cables(stack)
            else:
                self._lay_cables()
            self._connect()
            for host in range(self.hosts) if self.bits_per_second else ():
                self.set_rate(host, self.bits_per_second)
            if self.cubic:
                self._use_cubic()
            self._partitioned = None
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def address(self, host):
        return f"10.77.0.{host + 1}"

    def command(self, host, argv):
        """The argv that runs `argv` in a host, as the same process. It is killed when the network ends."""
        return self._hosts[host].command(argv)

    def partition(self, host):
        """Silently drops everything to and from a host."""
        self._cut_off((self._partitioned or set()) | {host})

    def heal(self, host):
        self._cut_off((self._partitioned or set()) - {host})

    def set_rate(self, host, bits_per_second):
        """Of one host's link, at any time."""
        burst = max(MIN_BURST_BYTES, int(bits_per_second / 8 * BURST_SECONDS))
        bucket = f"root tbf rate {bits_per_second:.0f}bit burst {burst} latency {QUEUE_MS}ms"
        for namespace, device in [(self._switch, f"port{host}"), (self._hosts[host], "eth0")]:
            namespace.run(["tc", "-batch", "-"], [f"qdisc replace dev {device} {bucket}"])

    def shape_by_packet(self, host, bits_per_second):
        """Sets a host's link to a rate so low that batches of segments would hide it from small messages."""
        queue = min(PACKET_QUEUE_BYTES, PACKET_QUEUE_SECONDS * bits_per_second / 8)
        bucket = f"root tbf rate {bits_per_second:.0f}bit burst {PACKET_BURST_BYTES} limit {queue:.0f}"
        for namespace, device in [(self._switch, f"port{host}"), (self._hosts[host], "eth0")]:
            namespace.run(["ip", "-batch", "-"], [f"link set {device} gso_max_segs 1"])
            namespace.run(["tc", "-batch", "-"], [f"qdisc replace dev {device} {bucket}"])

    def wire_bytes(self, host):
        """Bytes (sent, received) on a host's link. Headers count once for each batch of segments."""
        table = Path(f"/proc/{self._hosts[host].pid}/net/dev").read_text()
        counters = table.split("eth0:")[1].split()
        return int(counters[8]), int(counters[0])

    def _cut_off(self, hosts):
        # The filter is installed on first use, so that benchmarks do not pay for it.
        lines = [FILTER] if self._partitioned is None else ["flush set bridge faults cut"]
        lines += [f'add element bridge faults cut {{ "port{host}" }}' for host in hosts]
        self._switch.run(["nft", "-f", "-"], lines)
        self._partitioned = hosts

    def _lay_cables(self):
        self._switch.run(
            ["ip", "-batch", "-"],
            [
                f"link add port{i} type veth peer name eth0 netns {host.pid}"
                for i, host in enumerate(self._hosts)
            ],
        )

    def _lay_delayed_cables(self, stack):
        # A round trip crosses four cables.
        script = Path(__file__).with_name("delay_line.py")
        argv = [sys.executable, script, self.hosts, self.round_trip_ms / 4000]
        line = subprocess.Popen(self._switch.command(argv), stdout=subprocess.PIPE, start_new_session=True)
        stack.enter_context(line)
        stack.callback(line.kill)
        if not line.stdout.readline():
            raise RuntimeError("Could not start the delay line. It needs /dev/net/tun.")
        self._switch.run(
            ["ip", "-batch", "-"],
            [f"link set port{i} txqueuelen 10000" for i in range(self.hosts)]
            + [
                f"link set host{i} netns {host.pid} name eth0 txqueuelen 10000"
                for i, host in enumerate(self._hosts)
            ],
        )

    def _connect(self):
        self._switch.run(
            ["ip", "-batch", "-"],
            ["link add switch up type bridge mcast_snooping 0"]
            + [f"link set port{i} master switch up" for i in range(self.hosts)],
        )
        macs = [f"02:77:00:00:00:{i:02x}" for i in range(self.hosts)]
        for i, host in enumerate(self._hosts):
            # Fixed neighbours keep a partition silent, and ARP out of the timings.
            host.run(
                ["ip", "-batch", "-"],
                [
                    "link set lo up",
                    f"link set eth0 address {macs[i]} up",
                    f"address add {self.address(i)}/24 dev eth0",
                    *(f"neighbour add {self.address(j)} lladdr {mac} dev eth0" for j, mac in enumerate(macs)),
                ],
            )

    def _use_cubic(self):
        # Reno is the one default that a namespace may always have, so the route names CUBIC.
        for host in self._hosts:
            host.run(["sh"], ["echo reno > /proc/sys/net/ipv4/tcp_congestion_control"])
            host.run(["ip", "-batch", "-"], ["route replace 10.77.0.0/24 dev eth0 congctl cubic"])
