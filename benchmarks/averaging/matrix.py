"""What report.py measures: one axis at a time round four hosts and 25 MB.

A section has its own gloo rows, so it can be measured again alone. Neighbours that share a system and a
network share processes too.
"""

from dataclasses import replace

from .bench import Case
from .systems import SYSTEMS

SLOW, FAST = "100mbit", "1gbit"
SMALL, BASE, LARGE = 4_000, 25_000_000, 250_000_000
SIZES = (SMALL, 250_000, 2_500_000, BASE, LARGE)
ROUND_TRIP_MS = 50
TURNS = 4
PEERS = [name for name, system in SYSTEMS.items() if system.family != "syncline"]
CODECS = ["raw", "bf16", "q8", "q4", "q2", "topk"]
NORMAL_CODECS = ["n3", "n2"]


def sharded(codec, rate=None, hosts=4, **rest):
    """A shard with a directory on every host."""
    return Case(codec, rate, hosts=hosts, shards=hosts, directories=True, **rest)


def protected(case):
    return replace(case, directories=True, key=True)


def every_codec(rate):
    return [Case("raw", rate), Case("q4", rate)] + [sharded(codec, rate) for codec in CODECS]


def in_turns(*cases):
    """The machine's speed drifts, so cases that the cores limit take further turns."""
    return cases * TURNS


SECTIONS = {
    "slow-shards": [
        *(Case(peer, SLOW) for peer in PEERS if peer != "flower"),
        *(sharded(codec, SLOW) for codec in CODECS),
    ],
    "slow-broker": [Case(system, SLOW) for system in ("gloo", "flower", "raw", "q4")],
    "gigabit": [
        *(Case(peer, FAST) for peer in PEERS),
        *every_codec(FAST),
        protected(Case("q4", FAST)),
        Case("q4", FAST, shards=4),
        protected(Case("q4", FAST, shards=4)),
        *in_turns(Case("gloo", FAST), sharded("q4", FAST), sharded("raw", FAST)),
    ],
    "unshaped": [
        *(Case(peer) for peer in PEERS),
        Case("gloo", size=SMALL),
        Case("raw", size=SMALL),
        sharded("raw", size=SMALL),
        *every_codec(None),
        *in_turns(Case("gloo", size=SMALL), Case("gloo"), Case("raw", size=SMALL), Case("raw"), Case("q4")),
    ],
    "slow-normal": [Case("gloo", SLOW), *(sharded(codec, SLOW) for codec in NORMAL_CODECS)],
    "fast-normal": [
        Case("gloo", FAST),
        *in_turns(*(sharded(codec, FAST) for codec in (*NORMAL_CODECS, "q4"))),
        Case("gloo"),
        *map(sharded, NORMAL_CODECS),
    ],
    "round-trip": [
        *(Case("gloo", rate, ROUND_TRIP_MS) for rate in (SLOW, FAST)),
        sharded("q4", SLOW, round_trip_ms=ROUND_TRIP_MS),
        *(sharded(codec, FAST, round_trip_ms=ROUND_TRIP_MS) for codec in ("raw", "q4")),
    ],
    "hosts": [case for n in (2, 4, 8) for case in (Case("gloo", SLOW, hosts=n), sharded("q4", SLOW, n))],
    "many-hosts": [Case("gloo", SLOW, hosts=16), sharded("q4", SLOW, 16)],
    "sizes": [
        *(Case("gloo", FAST, size=size) for size in SIZES),
        *(sharded(codec, FAST, size=size) for size in SIZES for codec in ("q4", "raw")),
    ],
    "cubic": [
        replace(case, cubic=True)
        for case in (
            Case("gloo", SLOW),
            *(sharded(codec, SLOW) for codec in ("raw", "q4")),
            *in_turns(Case("gloo", FAST), sharded("raw", FAST), sharded("q4", FAST)),
            Case("gloo", FAST, ROUND_TRIP_MS),
            *(sharded(codec, FAST, round_trip_ms=ROUND_TRIP_MS) for codec in ("raw", "q4")),
            *in_turns(Case("gloo"), Case("raw"), Case("q4")),
        )
    ],
}


def rounds_for(case):
    """(timed, warm-up): more where a round is short. Unshaped, it is the same for any codec and shards."""
    work = case.size * case.hosts * {"flower": 8e-9, "hivemind": 5e-9}.get(case.family, 1e-9)
    matchmaking = 0.3 if case.family == "hivemind" else 0
    rough = case.wire_seconds() + work + matchmaking + case.round_trip_ms / 500
    for above, rounds in [(8, (2, 1)), (1.5, (3, 1)), (0.25, (7, 2)), (0.02, (15, 3)), (0.001, (60, 10))]:
        if rough > above:
            return rounds
    return 200, 20


def shrunk(case):
    """The case as --quick runs it."""
    hosts = min(case.hosts, 4)
    return replace(case, size=max(SMALL, case.size // 100), hosts=hosts, shards=min(case.shards, hosts))
