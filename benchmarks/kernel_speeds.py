"""Speed of each kernel on one core, in GB/s of float32, beside a plain copy.

The state is cut into chunks as in a real round, and is too large for the core's own caches.
"""

import argparse
import time
import timeit

import numpy as np

from syncline.protocol import kernels
from syncline.protocol.codecs import CODECS, make_codec
from syncline.runtime import kernel_loader
from syncline.runtime.rules import RULES, make_rule

CHUNK = 131_072
WORKERS = 4


def chunks(array):
    return [array[start : start + CHUNK] for start in range(0, len(array), CHUNK)]


def buffers(codec, like):
    """Unaligned, as inside a frame."""
    return [np.zeros(codec.size(len(chunk), np.float32) + 1, np.uint8)[1:] for chunk in like]


def timed(function, *columns):
    started = time.perf_counter()
    for row in zip(*columns, strict=True):
        function(*row)
    return time.perf_counter() - started


def run_rounds(codec, rule, deltas, repeats):
    """Every kernel of a round in its real order. Returns each one's best seconds, and the last state."""

    def zeros():
        return chunks(np.full(len(deltas[0]), 0, np.float32))

    state, remainder, slots = zeros(), zeros(), [zeros() for _ in range(rule.slots)]
    bases, models = [zeros() for _ in deltas], [zeros() for _ in deltas]
    sent, patch = [buffers(codec, state) for _ in deltas], buffers(codec.patch_codec, state)

    def check(data, like):
        assert codec.peak(data, len(like), np.float32) <= 1e18

    def merge(change, *parts):
        shared = [(data, 1 / WORKERS) for data in parts[:WORKERS]]
        rule.step(codec, shared, WORKERS, parts[WORKERS:], change)

    rounds = []
    for _ in range(repeats):
        for model, delta in zip(models, deltas, strict=True):
            timed(np.add, model, chunks(delta), model)
        workers = list(zip(sent, bases, models, strict=True))
        seconds = {
            "encode": sum(timed(codec.encode, model, data, base) for data, base, model in workers),
            "peak": sum(timed(check, data, state) for data in sent),
            "step": timed(merge, remainder, *sent, *slots),
            "emit": timed(codec.patch_codec.emit, remainder, patch, state),
            "follow": sum(timed(codec.follow, patch, *worker) for worker in workers),
        }
        rounds.append(seconds)
    state = np.concatenate(state)
    assert all(np.array_equal(np.concatenate(base), state) for base in bases), "a worker left the broker"
    if rule.name == "mean":
        wanted = repeats * np.mean(deltas, axis=0)
        held = np.concatenate(remainder) + np.mean([np.concatenate(model) for model in models], axis=0)
        assert np.abs(held - wanted).max() < 1e-3, "the rounds lost part of the deltas"
    return {kernel: min(seconds[kernel] for seconds in rounds) for kernel in rounds[0]}, state


def measure(form, deltas, repeats, codecs):
    gigabytes, states = deltas[0].nbytes / 1e9, []
    copies = [chunks(delta.copy()) for delta in deltas]
    copy = min(
        sum(timed(np.copyto, target, chunks(delta)) for target, delta in zip(copies, deltas, strict=True))
        for _ in range(repeats)
    )
    print(f"\n{form}: a plain copy runs at {WORKERS * gigabytes / copy:.1f} GB/s")
    print(f"{'':14}{'encode':>8}{'peak':>8}{'step':>8}{'emit':>8}{'follow':>8}  ms for the whole round")
    cases = [(codec, "mean") for codec in codecs] + [("q4", rule) for rule in RULES if rule != "mean"]
    for codec, rule in cases:
        seconds, state = run_rounds(make_codec(codec), make_rule(rule), deltas, repeats)
        states.append(hash(state.tobytes()))
        speeds = [(1 if kernel == "emit" else WORKERS) * gigabytes / took for kernel, took in seconds.items()]
        label = codec if rule == "mean" else rule
        print(f"{label:14}{''.join(f'{speed:8.1f}' for speed in speeds)}{1000 * sum(seconds.values()):8.1f}")
    print("raw, 1,000 floats, µs a call:", *small_calls())
    return states


def small_calls():
    raw, (values, base) = make_codec("raw"), np.ones((2, 1000), np.float32)
    (data,) = buffers(raw, [values])
    calls = {
        "encode": lambda: raw.encode(values, data, base),
        "peak": lambda: raw.peak(data, 1000, values.dtype),
        "add": lambda: raw.add(data, values, 0.25),
        "follow": lambda: raw.follow(data, data, base, values),
    }
    return [f"{name} {min(timeit.repeat(call, number=1000)) * 1000:.1f}" for name, call in calls.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=6_250_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--codecs", nargs="+", choices=list(CODECS), default=list(CODECS))
    options = parser.parse_args()
    deltas = np.random.default_rng(0).standard_normal((WORKERS, options.elements), np.float32)
    plain, numpy_form = measure("numpy", deltas, options.repeats, options.codecs), kernels.forms[4]
    kernel_loader.prepare(2**40, (4, 8), wait=True)
    if kernels.forms[4] is numpy_form:
        raise SystemExit("numba did not load. Install syncline[fast].")
    assert measure("numba", deltas, options.repeats, options.codecs) == plain, "the two forms differ"


if __name__ == "__main__":
    main()
