"""What syncline aims for, beside what was measured."""

import math
from dataclasses import dataclass, replace

from .bench import Case
from .matrix import BASE, CODECS, FAST, LARGE, ROUND_TRIP_MS, SECTIONS, SLOW, SMALL, protected, sharded
from .units import show_rate, show_size

# The least speed, as a multiple of gloo's float32 all-reduce.
SPEEDS = [
    ("slow-shards", sharded("raw", SLOW), 0.95),
    ("slow-shards", sharded("q4", SLOW), 6.5),
    ("slow-shards", sharded("q2", SLOW), 8.5),
    ("gigabit", sharded("raw", FAST), 0.8),
    ("gigabit", sharded("q4", FAST), 4),
    ("slow-broker", Case("q4", SLOW), 1.8),
    ("gigabit", Case("q4", FAST), 1.6),
    ("unshaped", Case("raw"), 0.5),
    ("unshaped", Case("q4"), 1),
    ("unshaped", Case("raw", size=SMALL), 2),
]


@dataclass
class Target:
    what: str
    measured: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self):
        return self.measured >= self.at_least if self.at_most is None else self.measured <= self.at_most

    def row(self):
        goal = f"≥ {self.at_least:g}" if self.at_most is None else f"≤ {self.at_most:g}"
        verdict = "met" if self.met else "**missed**"
        # Rounded against syncline, so that a near miss never reads as the target itself.
        shown = (math.floor if self.at_most is None else math.ceil)(self.measured * 100) / 100
        return [self.what, goal + self.unit, f"{shown:g}{self.unit}", verdict]


def brokers(case):
    return "one broker" if case.shards == 1 else f"{case.shards} shards"


def describe(case):
    return f"`{case.system}`, {show_rate(case.rate)}, {brokers(case)}" + ", CUBIC" * case.cubic


def targets(results):
    def growth(section, before, after, quantity="seconds"):
        old, new = (getattr(results.find(section, case), quantity) for case in (before, after))
        return new / old

    under_cubic = [("cubic", replace(case, cubic=True), goal) for _, case, goal in SPEEDS]
    for section, case, goal in SPEEDS + [speed for speed in under_cubic if speed[1] in SECTIONS["cubic"]]:
        what = f"Speed: {describe(case)}" + (f", {show_size(case.size)}" if case.size != BASE else "")
        yield Target(what, results.speed(results.find(section, case)), "× gloo", at_least=goal)

    for plain in Case("q4", FAST), Case("q4", FAST, shards=4):
        added = 100 * (growth("gigabit", plain, protected(plain)) - 1)
        yield Target(f"Time added by directories and encryption: {describe(plain)}", added, "%", at_most=25)

    doubled = growth("hosts", sharded("q4", SLOW), sharded("q4", SLOW, 8))
    yield Target("Time of 8 hosts and shards over 4: `q4`, 100 Mbit/s", doubled, "×", at_most=1.3)

    for far in results.within("round-trip", "cubic"):
        if far.case.family == "syncline" and far.case.round_trip_ms:
            near = results.find(far.section, replace(far.case, round_trip_ms=0))
            trips = (far.seconds - near.seconds) * 1000 / ROUND_TRIP_MS
            yield Target(
                f"Round trips added at {ROUND_TRIP_MS} ms: {describe(far.case)}", trips, "", at_most=4
            )

    for codec in "raw", "q4":
        pair = sharded(codec, FAST), sharded(codec, FAST, size=LARGE)
        what = f"at {show_size(LARGE)} over {show_size(BASE)}: {describe(pair[0])}"
        yield Target(f"Time {what}", growth("sizes", *pair), "×", at_most=11)
        memory = max(growth("sizes", *pair, quantity) for quantity in ("worker_memory", "server_memory"))
        yield Target(f"Peak memory {what}", memory, "×", at_most=11)

    same = sum(
        results.find("unshaped", Case(codec)).digest == results.find("unshaped", sharded(codec)).digest
        for codec in CODECS
    )
    yield Target("Codecs that give the same bits with 1 shard and with 4", same, "", at_least=len(CODECS))
