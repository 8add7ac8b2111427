"""Fills page.md from the results. Every figure and verdict comes from the data."""

import statistics
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import network

from . import plots
from .bench import Case
from .cost_model import ROUND_TRIPS, CostModel
from .matrix import BASE, FAST, SECTIONS, SLOW, SMALL, TURNS, sharded
from .results import setting
from .systems import REQUIREMENTS, SYSTEMS
from .targets import brokers, targets
from .units import show_ms, show_rate, show_size, three_digits

LINKS = {SLOW: ["slow-shards", "slow-broker"], FAST: ["gigabit"], None: ["unshaped"]}


def table(headings, rows, words=1):
    """The first `words` columns are text, and the rest figures."""
    rule = ["---"] * words + ["--:"] * (len(headings) - words)
    return "\n".join("| " + " | ".join(row) + " |" for row in [headings, rule, *rows])


def label(case):
    if case.family == "syncline":
        return f"`{case.system}`, {brokers(case)}"
    return SYSTEMS[case.system].label


def describe_setting(case):
    """The link, and whatever else differs from the usual case."""
    return (
        show_rate(case.rate)
        + f", {case.round_trip_ms:g} ms round trip" * bool(case.round_trip_ms)
        + f", {case.hosts} hosts" * (case.hosts != 4)
        + f", {show_size(case.size)}" * (case.size != BASE)
        + ", CUBIC" * case.cubic
    )


def is_standard(case):
    """One broker in memory, or shards with directories; unencrypted."""
    return not case.key and case.directories == (case.shards > 1)


def link_runs(results, rate):
    """By case. gloo is in both 100 Mbit/s sections, and the first stands for it."""
    runs = [run for run in results.within(*LINKS[rate]) if run.case.size == BASE and is_standard(run.case)]
    return {run.case: run for run in reversed(runs)}


def links_table(results):
    runs = {rate: link_runs(results, rate) for rate in LINKS}
    rows = []
    for case in filter(is_standard, dict.fromkeys(SECTIONS["gigabit"])):
        row = [label(case)]
        for rate in LINKS:
            there = replace(case, rate=rate)
            run = runs[rate].get(there)
            row += [f"{show_ms(run.seconds)} ({results.speed(run):.2f}×)" if run else "–"]
            row += [show_ms(there.wire_seconds())] if rate else []
        run = runs[FAST][case]
        rows.append([*row, show_size(run.wire_bytes), memory(run)])
    headings = ["", "100 Mbit/s", "limit", "1 Gbit/s", "limit", "Unshaped", "On the wire", "Peak memory"]
    return table(headings, rows)


def memory(run):
    return " / ".join(show_size(peak) for peak in (run.worker_memory, run.server_memory) if peak)


def runs_table(results, runs, heading, show_axis, with_memory=False):
    rows = [
        [
            show_axis(run.case),
            label(run.case),
            show_ms(run.seconds),
            f"{results.speed(run):.2f}",
            show_ms(run.case.wire_seconds()),
            *[memory(run)] * with_memory,
        ]
        for run in sorted(runs, key=lambda run: (run.case.rate or "", *setting(run.case)[1:]))
    ]
    return table([heading, "System", "ms", "× gloo", "Limit, ms", *["Peak memory"] * with_memory], rows, 2)


def losses(results):
    """Each syncline run beside the fastest peer that compresses no more than it does."""
    groups = defaultdict(lambda: defaultdict(dict))
    for run in results.runs:
        case = run.case
        peers = [
            peer
            for peer in results.within(run.section)
            if peer.case.family != "syncline"
            and setting(peer.case) == setting(case)
            and peer.case.wire_bytes() >= 0.95 * case.wire_bytes()
        ]
        best = min(peers, key=lambda peer: peer.seconds, default=None)
        if case.family == "syncline" and is_standard(case) and best and best.seconds < run.seconds:
            ratios = groups[describe_setting(case), brokers(case)][label(best.case)]
            ratios[case.system] = max(ratios.get(case.system, 0), run.seconds / best.seconds)
    rows = [
        [*key, peer, ", ".join(f"`{codec}` {ratio:.2f}×" for codec, ratio in ratios.items())]
        for key, by_peer in groups.items()
        for peer, ratios in by_peer.items()
    ]
    headings = ["Setting", "syncline with", "Faster peer", "syncline's time over the peer's"]
    return table(headings, rows, 4) if rows else "In these runs there is no such case."


def forecast(model):
    size, hosts = 4 * 10**9, 64
    rows = []
    for rate in SLOW, FAST, "10gbit":
        seconds = [Case("gloo", rate, hosts=hosts, size=size).wire_seconds()]
        seconds += [model.seconds(sharded(codec, rate, hosts, size=size)) for codec in ("raw", "q4", "q2")]
        seconds.append(model.seconds(Case("q4", rate, hosts=hosts, size=size)))
        rows.append([show_rate(rate), *map(three_digits, seconds)])
    shards = [f"`{codec}`, {hosts} shards" for codec in ("raw", "q4", "q2")]
    return table(["Seconds a round", "float32 ring, at its limit", *shards, "`q4`, one broker"], rows)


def write(results, docs):
    ours = [run for run in results.runs if run.case.family == "syncline" and not run.case.key]
    model = CostModel.calibrate([run for run in ours if not run.case.rate and not run.case.cubic])
    predicted = [(run, model.seconds(run.case, run.case.hosts)) for run in ours if run.case.rate]
    errors = sorted(
        ((seconds / run.seconds - 1, run.case) for run, seconds in predicted), key=lambda e: abs(e[0])
    )
    goals = list(targets(results))
    hivemind = [run for run in results.runs if run.case.family == "hivemind"]
    overheads = [run.wire_bytes / run.case.wire_bytes() - 1 for run in results.runs if run.case.size >= BASE]
    hosts, sizes = results.within("hosts", "many-hosts"), results.within("sizes")
    small = [run for run in results.within("unshaped") if run.case.size == SMALL]
    far = [run for run in results.within("round-trip") if run.case.round_trip_ms]
    figures = {
        "machine": "; or ".join(sorted(set(results.machines.values()))),
        "peers": " and ".join(pins[0].replace("==", " ") for pins in REQUIREMENTS.values()),
        "sections": ", ".join(f"`{name}`" for name in SECTIONS),
        "met": sum(goal.met for goal in goals),
        "goals": len(goals),
        "targets": table(["", "Target", "Measured", ""], [goal.row() for goal in goals]),
        "links": links_table(results),
        "losses": losses(results),
        "hosts": runs_table(results, hosts, "Hosts", lambda case: str(case.hosts)),
        "sizes": runs_table(results, sizes, "Size", lambda case: show_size(case.size), with_memory=True),
        "small": runs_table(results, small, "Size", lambda case: show_size(case.size)),
        "round_trip": runs_table(results, far, "Link", describe_setting),
        "cubic": runs_table(results, results.within("cubic"), "Link", describe_setting),
        "round_trips": ROUND_TRIPS,
        "fixed": f"{show_ms(model.fixed[False])} ms, or {show_ms(model.fixed[True])} ms with shards",
        "work": ", ".join(f"{model.work[c, True] * 1e9:.2f} for `{c}`" for c in ("raw", "q4", "q2")),
        "checked": len(errors),
        "median_error": f"{statistics.median(abs(error) for error, _ in errors):.0%}",
        "worst_error": f"{errors[-1][0]:+.0%} ({label(errors[-1][1])}; {describe_setting(errors[-1][1])})",
        "forecast": forecast(model),
        "turns": TURNS,
        "least_rounds": min(run.rounds for run in results.runs),
        "most_rounds": max(run.rounds for run in results.runs),
        "spoiled": sum(run.spoiled for run in hivemind),
        "hivemind_rounds": sum(run.spoiled + run.rounds for run in hivemind),
        "overhead": f"{max(overheads):.1%}",
        "burst_ms": f"{network.BURST_SECONDS * 1000:g}",
        "min_burst": show_size(network.MIN_BURST_BYTES),
        "queue_ms": network.QUEUE_MS,
    }
    (docs / "plots").mkdir(parents=True, exist_ok=True)
    (docs / "performance.md").write_text(Path(__file__).with_name("page.md").read_text().format(**figures))
    plots.links({rate: link_runs(results, rate) for rate in LINKS}, label, docs / "plots/round-links.png")
    plots.scaling(hosts, sizes, predicted, docs / "plots/round-scaling.png")
    return goals
