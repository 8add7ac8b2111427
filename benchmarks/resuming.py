"""Whether examples/gpt.py, with workers killed and the run stopped, ends as well as an undisturbed run.

    python benchmarks/resuming.py [--seeds 31 32 33] [--iterations 2000]

Of two workers, one is killed at a fifth of the run and the other at two fifths. At three fifths the run is
stopped, and then resumed. The exit status is 1 if a step's rate is off the schedule, or if the mean held-out
loss is worse by more than the range of the undisturbed seeds.
"""

import argparse
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

SCRIPT = Path(__file__).resolve().parents[1] / "examples/gpt.py"
SYNCLINE = [sys.executable, "-m", "syncline.launch"]
PEAK = 2e-3
WARM_UP_SHARE = 0.05
MOST_DRIFT = 0.1  # of the run: how far ahead of or behind the true count of steps a rate may be
TELLING_ITS_ID = f"import os, runpy; print('process', os.getpid()); runpy.run_path({str(SCRIPT)!r})"


def train(folder, seed, iterations, is_disturbed):
    """Returns the rate of every step of all workers, in the order taken, and the final loss."""
    Path(folder, "train.py").write_text(TELLING_ITS_ID)
    options = {"seed": seed, "iterations": iterations, "warm-up": int(WARM_UP_SHARE * iterations)}
    command = [*SYNCLINE, "run", "-n", "2", "--dir", "run", "train.py", "--log-every=1"]
    command += [f"--{name}={value}" for name, value in options.items()]
    fates = {iterations // 5: "0", 2 * iterations // 5: "1", 3 * iterations // 5: "stop"}
    rates, losses, processes = [], [], {}
    for _ in range(1 + is_disturbed):
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as run:
            for line in run.stdout:
                processes.update(re.findall(r"\[(\d)\] process (\d+)", line))
                losses += re.findall(r"final held-out loss (\S+)", line)
                if step := re.search(r"rate (\S+),", line):
                    rates.append(float(step[1]))
                    fate = is_disturbed and fates.get(len(rates))
                    if fate == "stop":
                        stopper = subprocess.Popen([*SYNCLINE, "stop", "--dir", "run"], cwd=folder)
                    elif fate:
                        os.kill(int(processes[fate]), signal.SIGKILL)
        if run.returncode or (is_disturbed and stopper.wait()):
            sys.exit("The run failed.")
    if len(set(losses)) != 1:
        sys.exit(f"The workers did not end with one model: {losses}.")
    return rates, float(losses[0])


def drift(rates, iterations):
    """The most steps by which any rate is early or late, against the count of all steps taken before it."""
    warm_up = int(WARM_UP_SHARE * iterations)

    def distance(taken, rate):
        rising = rate / PEAK * warm_up - 1
        cosine = (rate / PEAK - 0.55) / 0.45
        angle = math.acos(min(1, max(-1, cosine)))
        falling = warm_up + (iterations - warm_up) * angle / math.pi if cosine > -1.001 else 0  # as printed
        return min(abs(rising - taken), abs(falling - taken))

    return max(distance(taken, rate) for taken, rate in enumerate(rates))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[31, 32, 33])
    parser.add_argument("--iterations", type=int, default=2000)
    arguments = parser.parse_args()
    losses = {"disturbed": [], "undisturbed": []}
    for seed in arguments.seeds:
        for name, own in losses.items():
            with tempfile.TemporaryDirectory() as folder:
                rates, loss = train(folder, 100 * seed, arguments.iterations, name == "disturbed")
            off = drift(rates, arguments.iterations)
            print(f"seed {seed}, {name}: loss {loss}, {len(rates)} steps, rates within {off:.0f} steps")
            if off > MOST_DRIFT * arguments.iterations:
                sys.exit("A rate was off the schedule.")
            own.append(loss)
    for name, own in losses.items():
        print(f"{name}: {mean(own):.3f} ({min(own):.3f} to {max(own):.3f})")
    disturbed, calm = losses.values()
    sys.exit(not mean(disturbed) - mean(calm) <= max(calm) - min(calm))


if __name__ == "__main__":
    main()
