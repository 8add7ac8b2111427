"""Fills the table of docs/performance.md, and draws its plot."""

import re
from statistics import mean

import numpy as np
from matplotlib.figure import Figure

from . import curves, link, summary
from .results import WrongResult
from .rows import ROWS
from .trial import check_pace

HEADINGS = ("", "Seconds", "Times as fast", "Steps", "Times fewer", "Training", "Start-up, s", "Ending, s")
TABLE = re.compile(r"(?<=<!-- table -->\n).*?(?=<!-- end of table -->)", re.DOTALL)
COLOURS = {
    "auto-8": "#0b3c66",
    "auto": "#1f77b4",
    "defaults": "#8fc1e6",
    "diloco": "#e08a1e",
    "post-local": "#3f9b5a",
    "ddp": "#c0392b",
    "one": "#555555",
}
PLOTTED_LOSS_RANGE = 0.75


def write(results, docs):
    link.check(results["link"]["gloo"])
    filled = table(results)
    print(filled)
    page = docs / "performance.md"
    page.write_text(TABLE.sub(lambda _: filled, page.read_text()))
    plot(results, docs / "plots/speedup.png")


def table(results):
    lines = [HEADINGS, ("---", *["--:"] * (len(HEADINGS) - 1))]
    lines += [(ROWS[name].label, *cells(results, name)) for name in ROWS if results[name]]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def cells(results, name):
    def outcome(name, seed):
        try:
            check_pace(results[name][seed])
            return summary.outcome(results, name, results[name][seed], summary.goal(results, seed))
        except WrongResult as error:
            raise WrongResult(f"{name}, seed {seed}: {error}") from None

    if results[name].keys() != results["one"].keys():
        raise WrongResult(f"The rows {name} and one have different seeds.")
    pairs = [(outcome("one", seed), outcome(name, seed)) for seed in results[name]]
    steps = [
        f"{mean(own.steps for _, own in pairs):,.0f}",
        spread([one.steps / own.steps for one, own in pairs]),
    ]
    if pairs[0][1].seconds is None:
        return ["", "", *steps, "", "", ""]
    timed = [results["link"]["ddp"]] if name == "ddp" else results[name].values()
    return [
        f"{mean(own.seconds for _, own in pairs):.1f}",
        spread([one.seconds / own.seconds for one, own in pairs]),
        *steps,
        f"{mean(mean(entry['training_shares'][: link.WORKERS]) for entry in timed):.1%}",
        f"{mean(entry['start_up_seconds'] for entry in timed):.0f}",
        f"{mean(entry['ending_seconds'] for entry in timed):.0f}",
    ]


def spread(ratios):
    middle, least, most = (f"{each(ratios):.2f}" for each in (mean, min, max))
    return middle if least == most else f"{middle} ({least} to {most})"


def plot(results, path):
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    axes = figure.subplots()
    goal = mean(summary.goal(results, seed) for seed in results["one"])
    longest = max(entry["seconds"][-1] for name in ("one", "post-local") for entry in results[name].values())
    for name, colour in COLOURS.items():
        runs = [
            (summary.seconds_of(results, name, entry), entry["losses"]) for entry in results[name].values()
        ]
        if not runs:
            continue
        times = runs[0][0]
        times = times[(times >= max(t[0] for t, _ in runs)) & (times <= min(t[-1] for t, _ in runs))]
        losses = np.mean([np.interp(times, *run) for run in runs], axis=0)
        is_above = losses[times <= longest].min(initial=np.inf) > goal + PLOTTED_LOSS_RANGE
        label = re.sub(r"[*`]", "", ROWS[name].label) + " (above the plot)" * bool(is_above)
        axes.plot(times, losses, color=colour, label=label, linewidth=2.6 if name == "auto" else 1.5)
    axes.axhline(goal, color="black", linestyle=":", linewidth=1)
    axes.text(longest, goal + 0.008, f"one worker after {curves.GOAL_STEPS:,} steps", ha="right")
    axes.set(xlabel="seconds of training", ylabel="held-out loss, nats a character")
    axes.set(xlim=(0, longest), ylim=(goal - 0.08, goal + PLOTTED_LOSS_RANGE))
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
