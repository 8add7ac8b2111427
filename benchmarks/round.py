"""Times one averaging round: every host holds some float32, and all end with the mean. Needs root.

    python benchmarks/round.py gloo q4 --rate 1gbit
    python benchmarks/round.py gloo raw q4 q2 --rate 100mbit --shards 4 --directories
    python benchmarks/round.py gloo q4 --rate 1gbit --shards 4 --cold
    python benchmarks/round.py gloo raw --size 4kB --rounds 200
    python benchmarks/round.py raw q4 --rate 1gbit --baseline ../release/.venv/bin/python

A codec's name stands for syncline with that codec. Every result is checked.
"""

import argparse
import os
import shlex
import statistics

from averaging.bench import Bench, Case, run_command
from averaging.systems import SYSTEMS
from averaging.units import parse_size, show_ms, show_rate, show_size
from network import MAX_HOSTS, bits_per_second

ROW = "{:<15}{:>10}{:>18}{:>8}{:>10}{:>10}{:>12}{:>12}{:>12}"
HEADINGS = ("", "ms", "range", "× gloo", "limit ms", "on wire", "of payload", "worker RSS", "server RSS")
BASELINE_ROW = "{:<15}{:>10}{:>13}{:>18}  {}"
BASELINE_HEADINGS = ("", "ms", "baseline ms", "of baseline time", "in each turn")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("systems", nargs="*", metavar="SYSTEM", help=f"{', '.join(SYSTEMS)} (default: gloo q4)")
    add("--rate", type=str.lower, help="of each link, such as 100mbit or 1gbit (default: unshaped)")
    add("--round-trip", type=float, default=0, metavar="MS")
    add("--hosts", type=int, default=4)
    add("--shards", type=int, default=1, help="brokers, which share the first hosts with workers")
    add("--directories", action="store_true", help="make the brokers durable, under TMPDIR")
    add("--key", action="store_true", help="encrypt syncline's traffic")
    add("--cubic", action="store_true", help="use CUBIC, whatever this machine's TCP defaults to")
    add("--size", default="25MB")
    add("--cold", action="store_true", help="start each host with no compiled kernels, and show the mean")
    add("--rounds", type=int, help="timed rounds; the median is shown (default: 5, or 30 with --cold)")
    add("--warm-up", type=int, metavar="ROUNDS", help="(default: 2, or none with --cold)")
    add("--cpu", action="store_true", help="show each process's CPU time in a round")
    add("--timers", action="store_true", help="show syncline's time in each phase of a round")
    add("--wrap", default="", metavar="COMMAND", help="as in 'py-spy record -o $PWD/{name}.svg --'")
    add(
        "--baseline",
        type=os.path.abspath,
        metavar="PYTHON",
        help="compare with the checkout of syncline that this interpreter has installed",
    )
    add("--turns", type=int, default=4, help="with --baseline: how often each side takes its rounds")
    options = parser.parse_args()
    if options.cold and (options.warm_up or options.baseline):
        parser.error("--cold times the first rounds of this checkout. Leave out --warm-up and --baseline.")
    if options.rounds is None:
        options.rounds = 30 if options.cold else 5
    if options.warm_up is None:
        options.warm_up = 0 if options.cold else 2
    try:
        options.size = parse_size(options.size)
        if options.rate:
            bits_per_second(options.rate)
    except ValueError as error:
        parser.error(str(error))
    if unknown := set(options.systems) - set(SYSTEMS):
        parser.error(f"No system is called {min(unknown)!r}. Choose from {', '.join(SYSTEMS)}.")
    if not (2 <= options.hosts <= MAX_HOSTS and 1 <= options.shards <= options.hosts):
        parser.error(f"Use 2 to {MAX_HOSTS} hosts, and from one shard to one on each host.")
    if min(options.rounds, options.turns) < 1 or options.warm_up < 0 or options.round_trip < 0:
        parser.error("Use at least one round and one turn, and no negative warm-up or round trip.")
    if options.baseline and {SYSTEMS[name].family for name in options.systems} != {"syncline"}:
        parser.error("With --baseline, name one or more codecs, and no other system.")
    # gloo goes first, so that each later row has its ratio.
    options.systems = sorted(options.systems or ["gloo", "q4"], key=lambda name: name != "gloo")
    return options


def seconds_of(result, options):
    """A median would hide the few slow rounds of a cold start."""
    return statistics.fmean(result.times) if options.cold else result.seconds


def show(result, gloo_seconds, options):
    case = result.case
    seconds = seconds_of(result, options)
    row = ROW.format(
        SYSTEMS[case.system].label,
        show_ms(seconds),
        f"{show_ms(min(result.times))}–{show_ms(max(result.times))}",
        f"{gloo_seconds / seconds:.2f}" if gloo_seconds else "–",
        show_ms(case.wire_seconds()),
        show_size(result.wire_bytes),
        f"{result.wire_bytes / case.wire_bytes():.1%}",
        show_size(result.worker_memory),
        show_size(result.server_memory) if result.server_memory else "–",
    )
    print(row, flush=True)
    if result.spoiled:
        print(f"    rounds left out for a wrong result: {result.spoiled}")
    if options.cpu:
        show_parts("CPU", result.cpu | {"all": sum(result.cpu.values())})
    if options.timers:
        for name, phases in result.timers.items():
            show_parts(name, phases)


def show_parts(title, seconds):
    if seconds:
        print(f"    {title} ms:", ", ".join(f"{name} {show_ms(part)}" for name, part in seconds.items()))


def compare_systems(cases, options):
    print(ROW.format(*HEADINGS), flush=True)
    gloo_seconds = None
    with Bench(shlex.split(options.wrap), cold=options.cold) as bench:
        for case in cases:
            result = bench.measure(case, options.rounds, options.warm_up)
            if case.system == "gloo":
                gloo_seconds = seconds_of(result, options)
            show(result, gloo_seconds, options)


def compare_with_baseline(cases, options):
    print(BASELINE_ROW.format(*BASELINE_HEADINGS), flush=True)
    with Bench(shlex.split(options.wrap)) as ours, Bench(python=options.baseline) as baseline:
        for case in cases:
            turns = {ours: [], baseline: []}
            for turn in range(options.turns):
                for bench in (baseline, ours) if turn % 2 else (ours, baseline):
                    turns[bench].append(bench.measure(case, options.rounds, options.warm_up))
                    bench.clear()  # what one measurement frees would raise malloc's thresholds for the next
            new, old = (
                statistics.median(seconds for result in results for seconds in result.times)
                for results in turns.values()
            )
            ratios = " ".join(f"{a.seconds / b.seconds:.2f}" for a, b in zip(*turns.values(), strict=True))
            label = SYSTEMS[case.system].label
            print(
                BASELINE_ROW.format(label, show_ms(new), show_ms(old), f"{new / old:.3f}", ratios), flush=True
            )


def main():
    options = parse_arguments()
    print(
        f"{options.hosts} hosts, {show_size(options.size)}, {show_rate(options.rate)}, "
        f"{options.round_trip:g} ms round trip, shards: {options.shards}"
        + ", directories" * options.directories
        + ", encrypted" * options.key
        + ", CUBIC" * options.cubic
        + f", cold: the mean of the first {options.rounds} rounds" * options.cold
    )
    setting = (options.rate, options.round_trip, options.hosts, options.size, options.cubic)
    cases = [
        Case(name, *setting, options.shards, options.directories, options.key) for name in options.systems
    ]
    (compare_with_baseline if options.baseline else compare_systems)(cases, options)


if __name__ == "__main__":
    run_command(main)
