"""Time and steps to one worker's held-out loss, for syncline and its peers on slow links.

    speedup.py tune                     chooses the peers' settings, on seeds 0 and 1
    speedup.py run [ROW ...]            measures rows on three other seeds, into speedup-results.json
    speedup.py report                   fills the table and the plot of docs/performance.md
    speedup.py try auto --rate 0.003    one run on seed 0, with its log and status; nothing is saved

Needs root, sshd, Debian's bible-kjv, torchft, and an idle machine. docs/performance.md has the method.
"""

import argparse
import ast
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import char_gpt
import torch
from msgspec import structs
from time_to_loss import curves, link, page, summary, tuning
from time_to_loss.results import DEFAULT_PATH, Results, WrongResult
from time_to_loss.rows import DDP_TIMED_ROUNDS, ROWS, STEP_SECONDS
from time_to_loss.trial import Trial, check_pace

from syncline.protocol.kernels import WORTH_LOADING
from syncline.runtime import kernel_loader

REPORTED_SEEDS = (11, 12, 13)


class Bench:
    def __init__(self, results):
        self._results = results
        self._text = char_gpt.Text()
        self._parameters = sum(each.numel() for each in char_gpt.build_model(self._text, 0).parameters())
        self.failures = []
        kernel_loader.prepare(WORTH_LOADING, wait=True)  # a machine compiles once, so no trial should

    def measure_link(self):
        measured = link.measure(self._parameters, STEP_SECONDS)
        print("link:", measured, flush=True)
        link.check(measured)
        self._results.save("link", "gloo", measured)

    def time_ddp(self):
        job = replace(ROWS["ddp"], slowed=1).job(self._results, 0, self._parameters)
        entry = self._run_alone(structs.replace(job, steps=DDP_TIMED_ROUNDS * job.options["every"]))
        print("ddp on the link:", summary.describe_pace(entry), flush=True)
        self._results.save("link", "ddp", entry)  # no pace is checked: DDP also talks inside `forward`

    def run(self, rows, seeds):
        """A trial's ending waits on its links, so the next trial starts meanwhile."""
        with ExitStack() as stack:
            ending = {}
            for name, row in rows.items():
                for group in [seeds] if row.side_by_side else [[seed] for seed in seeds]:
                    jobs = [row.job(self._results, seed, self._parameters) for seed in group]
                    trials = {(name, job.seed): stack.enter_context(Trial(job)) for job in jobs}
                    for trial in trials.values():
                        trial.wait_until_trained()
                    for trial in trials.values():
                        trial.evaluate(self._text)
                    ending |= trials
                    for key in [key for key, trial in ending.items() if trial.has_ended()]:
                        self._record(*key, ending.pop(key))
            for key, trial in ending.items():
                self._record(*key, trial)

    def try_out(self, name, row, seed):
        entry = self._run_alone(row.job(self._results, seed, self._parameters), verbose=True)
        goal = tuning.best(self._results, "one")["goals"][tuning.SEEDS.index(seed)]
        for point in zip(entry["steps"], entry["seconds"], entry["losses"], strict=True):
            print("step {:5} {:7.1f} s  loss {:.4f}".format(*point))
        self._judge(name, seed, entry, lambda: goal)

    def _run_alone(self, job, verbose=False):
        with Trial(job, verbose) as trial:
            if verbose and job.method == "syncline":
                trial.show_status()
            trial.evaluate(self._text)
            return trial.finish()

    def _record(self, name, seed, trial):
        entry = trial.finish()
        trial.__exit__()
        self._results.save(name, seed, entry)
        self._judge(name, seed, entry, lambda: summary.goal(self._results, seed))

    def _judge(self, name, seed, entry, find_goal):
        """A run that misses is no reason to lose the rest of the table."""
        print(f"{name}, seed {seed}: {summary.describe_pace(entry)}")
        try:
            print("   ", summary.describe(self._results, name, entry, find_goal()), flush=True)
            check_pace(entry)
        except WrongResult as error:
            print("   ", error, flush=True)
            self.failures.append(f"{name}, seed {seed}: {error}")


def one_of(names):
    """argparse's `choices` refuses an empty list before Python 3.12."""

    def check(name):
        if name not in names:
            raise argparse.ArgumentTypeError(f"choose from {', '.join(names)}")
        return name

    return check


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--results", default=DEFAULT_PATH, metavar="FILE")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("tune").add_argument("peers", nargs="*", type=one_of(tuning.SWEEPS))
    commands.add_parser("report").add_argument(
        "--docs", type=Path, default=Path(__file__).parents[1] / "docs"
    )
    run = commands.add_parser("run")
    run.add_argument("rows", nargs="*", type=one_of(["link", *ROWS]), help=f"link, {', '.join(ROWS)}")
    run.add_argument("--seeds", nargs="+", type=int, default=REPORTED_SEEDS)
    trying = commands.add_parser("try")
    trying.add_argument("row", choices=ROWS)
    trying.add_argument("--seed", type=int, choices=tuning.SEEDS, default=tuning.SEEDS[0])
    trying.add_argument("--rate", type=float, help="AdamW's")
    trying.add_argument("--join", nargs="+", metavar="NAME=VALUE", help="in place of the row's options")
    for command in (run, trying):
        command.add_argument("--steps", type=int, help="how many steps a worker takes, not the row's own")
    return parser.parse_args()


def parse_option(text):
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def with_steps(row, steps):
    return replace(row, expected_steps=steps / curves.MARGIN) if steps else row


def main(args):
    torch.set_num_threads(1)
    results = Results(args.results)
    if args.command == "tune":
        return tuning.tune(results, args.peers or tuning.SWEEPS)
    if args.command == "report":
        return page.write(results, args.docs)
    bench = Bench(results)
    if args.command == "try":
        row = with_steps(ROWS[args.row], args.steps)
        options = dict(map(parse_option, args.join)) if args.join else row.options
        bench.try_out(args.row, replace(row, rate=args.rate or row.rate, options=options), args.seed)
    else:
        names = args.rows or ["link", *ROWS]
        if "link" in names:
            bench.measure_link()
        if "ddp" in names:
            bench.time_ddp()
        bench.run({name: with_steps(ROWS[name], args.steps) for name in ROWS if name in names}, args.seeds)
    if bench.failures:
        raise WrongResult("\n".join(bench.failures))


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except WrongResult as error:
        sys.exit(str(error))
