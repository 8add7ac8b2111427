"""Whether a GPT that loses a host and gets a new one ends as well as an undisturbed one. Needs root.

    python benchmarks/host_loss.py [--seeds 21 22 23] [--samples 32000]

Four hosts with an sshd each train under `auto=True` until the same count of samples. The leader's host goes
with its disk at a third, and a blank one takes its name at two thirds. The exit status is 1 if the mean
held-out loss is then worse by more than the range of the undisturbed seeds.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from soak_hosts import HOSTS, lose
from ssh_hosts import SshHosts

STEP_SECONDS = 0.05  # padded, so that two cores carry four workers
HANG_SECONDS = 300

TRAINING = f"""
import sys, time
sys.path.insert(0, {str(Path(__file__).parent.resolve())!r})
import char_gpt, syncline, torch

torch.set_num_threads(1)
seed, budget = map(int, sys.argv[1:])
text = char_gpt.Text()
model = char_gpt.build_model(text, seed)
optimizer = char_gpt.build_optimizer(model, 1.5e-3)
with syncline.join(model, optimizer, auto=True) as run:
    print(f"rank {{syncline.rank()}} starts at {{run.samples}} samples")
    for step, batch in enumerate(text.batches(seed, syncline.rank() + 4 * run.version)):
        if run.samples >= budget:
            break
        due = time.monotonic() + {STEP_SECONDS}
        char_gpt.warm_up(optimizer, step)
        loss = char_gpt.train_step(model, optimizer, batch)
        time.sleep(max(0, due - time.monotonic()))
        if run.step(samples=len(batch), loss=loss):
            print(f"at {{run.samples}} samples")
print(f"ends with {{run.samples}} samples and loss {{char_gpt.held_out_loss(model, text):.4f}}")
"""


def await_samples(run, log, samples):
    deadline = time.monotonic() + HANG_SECONDS
    while max(map(int, re.findall(r"at (\d+) samples", log.read_text())), default=0) < samples:
        if run.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"No progress:\n{log.read_text()[-4000:]}")
        time.sleep(0.1)


def train(seed, budget, disturbed):
    with tempfile.TemporaryDirectory() as root, SshHosts(root, HOSTS) as hosts:
        for machine in hosts:
            (machine.home / "train.py").write_text(TRAINING)
        command = ["syncline", "run", "--hosts", ",".join(HOSTS), "--broker-host", "one", "train.py"]
        log = Path(root, "log")
        with log.open("w") as output:
            run = subprocess.Popen(
                hosts["desk"].command([*command, seed, budget]), stdout=output, stderr=output
            )
        if disturbed:
            await_samples(run, log, budget / 3)
            lose(hosts, "one", silently=False)
            await_samples(run, log, budget * 2 / 3)
            hosts["one"].start_sshd()
        code = run.wait(HANG_SECONDS)
        said = re.sub(r".*\] at \d+ samples\n", "", log.read_text())
    endings = re.findall(r"ends with (\d+) samples and loss (\S+)", said)
    starts = [int(samples) for samples in re.findall(r"starts at (\d+) samples", said)]
    if code or endings != endings[:1] * len(HOSTS):
        sys.exit(f"The four workers did not end with one model:\n{said}")
    if disturbed and not ("Replacing broker" in said and budget / 2 < max(starts) < budget):
        sys.exit(f"The host was not replaced, or came too late to train. Raise --samples.\n{said}")
    samples, loss = endings[0]
    print(
        f"seed {seed}: loss {loss} at {samples} samples; the last worker began at {max(starts)}", flush=True
    )
    return float(loss)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    parser.add_argument("--samples", type=int, default=32_000)
    arguments = parser.parse_args()
    disturbed, calm = (
        [train(seed, arguments.samples, is_disturbed) for seed in arguments.seeds]
        for is_disturbed in (True, False)
    )
    for name, losses in ("a host lost and a new one", disturbed), ("undisturbed", calm):
        print(f"{name}: {mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})")
    sys.exit(not mean(disturbed) - mean(calm) <= max(calm) - min(calm))


if __name__ == "__main__":
    main()
