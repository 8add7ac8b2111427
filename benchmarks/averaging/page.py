"""Fills page.md from the results. Every figure comes from the data."""

import statistics
from dataclasses import replace
from pathlib import Path

import network

from . import plots
from .bench import Case
from .cost_model import ROUND_TRIPS, CostModel
from .matrix import BASE, FAST, NORMAL_CODECS, SECTIONS, SLOW, SMALL, protected, sharded
from .systems import REQUIREMENTS, SYSTEMS
from .units import show_ms, show_rate, show_size, three_digits

RATES = (SLOW, FAST, None)
FORECAST_CODECS = ("raw", "q4", "n2")


def table(headings, rows):
    rule = ["---"] + ["--:"] * (len(headings) - 1)
    return "\n".join("| " + " | ".join(row) + " |" for row in [headings, rule, *rows])


def label(case):
    if case.family == "syncline":
        return f"`{case.system}`, " + ("one broker" if case.shards == 1 else f"{case.shards} shards")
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


def link_rows(results, cases, *sections):
    """Where two sections have gloo on one link, the first stands for it."""
    runs = {run.case: run for run in reversed(results.within(*sections))}
    for case in cases:
        shown = [show_time(results, runs.get(replace(case, rate=rate))) for rate in RATES]
        run = runs[case]
        memory = " / ".join(show_size(peak) for peak in (run.worker_memory, run.server_memory) if peak)
        yield [label(case), *shown, show_size(run.wire_bytes), memory]


def show_time(results, run):
    if not run:
        return "–"
    return show_ms(run.seconds) + f" ({results.speed(run):.2f}×)" * (run.case.system != "gloo")


def links_table(results):
    cases = filter(is_standard, dict.fromkeys(SECTIONS["gigabit"]))
    normal = [Case("gloo", FAST), *(sharded(codec, FAST) for codec in NORMAL_CODECS)]
    rows = [
        *link_rows(results, cases, "slow-shards", "slow-broker", "gigabit", "unshaped"),
        *link_rows(results, normal, "slow-normal", "fast-normal"),
    ]
    return table(["", "100 Mbit/s", "1 Gbit/s", "Unshaped", "On the wire", "Peak memory"], rows)


def settings_table(results):
    """The settings that neither the first table nor the plot shows."""
    small = [run for run in results.within("unshaped") if run.case.size == SMALL and run.case.shards == 1]
    rows = {}
    for run in [*small, *results.within("round-trip", "cubic")]:
        name = describe_setting(run.case) + ", one broker" * (not run.case.rate)
        rows.setdefault(name, {})[run.case.system] = show_time(results, run)
    shown = [
        [name, *(row.get(system, "–") for system in ("gloo", "raw", "q4"))] for name, row in rows.items()
    ]
    return table(["Milliseconds, with shards unless stated", "gloo float32", "`raw`", "`q4`"], shown)


def protection_cost(results, case):
    plain, safe = (results.find("gigabit", case).seconds for case in (case, protected(case)))
    return f"{safe / plain - 1:.0%}"


def forecast(model):
    size, hosts = 4 * 10**9, 64
    rows = []
    for rate in SLOW, FAST, "10gbit":
        seconds = [Case("gloo", rate, hosts=hosts, size=size).wire_seconds()]
        seconds += [model.seconds(sharded(codec, rate, hosts, size=size)) for codec in FORECAST_CODECS]
        seconds.append(model.seconds(Case("q4", rate, hosts=hosts, size=size)))
        rows.append([show_rate(rate), *map(three_digits, seconds)])
    shards = [f"`{codec}`, {hosts} shards" for codec in FORECAST_CODECS]
    return table(["Seconds a round", "float32 ring, at its limit", *shards, "`q4`, one broker"], rows)


def write(results, docs):
    ours = [run for run in results.runs if run.case.family == "syncline" and not run.case.key]
    model = CostModel.calibrate([run for run in ours if not run.case.rate and not run.case.cubic])
    predicted = [(run, model.seconds(run.case, run.case.hosts)) for run in ours if run.case.rate]
    errors = sorted(
        ((seconds / run.seconds - 1, run.case) for run, seconds in predicted), key=lambda e: abs(e[0])
    )
    hivemind = [run for run in results.runs if run.case.family == "hivemind"]
    overheads = [run.wire_bytes / run.case.wire_bytes() - 1 for run in results.runs if run.case.size >= BASE]
    hosts, sizes = results.within("hosts", "many-hosts"), results.within("sizes")
    figures = {
        "machine": "; or ".join(sorted(set(results.machines.values()))),
        "peers": " and ".join(pins[0].replace("==", " ") for pins in REQUIREMENTS.values()),
        "sections": ", ".join(f"`{name}`" for name in SECTIONS),
        "links": links_table(results),
        "q4_again": show_ms(results.find("fast-normal", sharded("q4", FAST)).seconds),
        "protected_broker": protection_cost(results, Case("q4", FAST)),
        "protected_shards": protection_cost(results, Case("q4", FAST, shards=4)),
        "settings": settings_table(results),
        "round_trips": ROUND_TRIPS,
        "fixed": f"{show_ms(model.fixed[False])} ms, or {show_ms(model.fixed[True])} ms with shards",
        "work": ", ".join(f"{model.work[c, True] * 1e9:.2f} for `{c}`" for c in FORECAST_CODECS),
        "checked": len(errors),
        "median_error": f"{statistics.median(abs(error) for error, _ in errors):.0%}",
        "worst_error": f"{errors[-1][0]:+.0%} ({label(errors[-1][1])}; {describe_setting(errors[-1][1])})",
        "forecast": forecast(model),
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
    (docs / "rounds.md").write_text(Path(__file__).with_name("page.md").read_text().format(**figures))
    plots.scaling(hosts, sizes, predicted, docs / "plots/round-scaling.png")
