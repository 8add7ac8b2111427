"""The page's figure."""

from collections import defaultdict

from matplotlib.figure import Figure

from .systems import SYSTEMS
from .units import show_size

OURS, THEIRS = "#1f77b4", "#9a9a9a"
COLOURS = {"gloo": THEIRS, "raw": "#e08a1e", "q4": OURS}


def curves(axes, runs, axis, show):
    by_system = defaultdict(list)
    for run in runs:
        by_system[run.case.system].append(run)
    for system, series in by_system.items():
        places, colour = [getattr(run.case, axis) for run in series], COLOURS[system]
        times = [run.seconds * 1000 for run in series]
        axes.loglog(places, times, "o-", color=colour, label=SYSTEMS[system].label)
        axes.loglog(places, [run.case.wire_seconds() * 1000 for run in series], ":", color=colour)
    axes.plot([], [], "k:", label="the wire's limits")
    axes.set_xticks(places, map(show, places))
    axes.set_xticks([], minor=True)
    axes.set(ylabel="ms a round")
    axes.legend(frameon=False)


def scaling(hosts, sizes, predicted, path):
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    by_hosts, by_size, model = figure.subplots(1, 3)
    curves(by_hosts, hosts, "hosts", str)
    by_hosts.set(title="Hosts, a shard on each (100 Mbit/s)", yscale="linear", ylim=(0, None))
    curves(by_size, sizes, "size", show_size)
    by_size.set(title="Size, 4 shards (1 Gbit/s)", ylim=(min(run.seconds for run in sizes) * 500, None))
    by_size.tick_params("x", labelsize=8)
    measured = [run.seconds * 1000 for run, _ in predicted]
    ends = [min(measured), max(measured)]
    model.loglog(ends, ends, color=THEIRS, linewidth=1)
    model.loglog(measured, [seconds * 1000 for _, seconds in predicted], ".", color=OURS)
    model.set(title="Cost model", xlabel="measured ms", ylabel="predicted ms")
    figure.savefig(path, dpi=85)
