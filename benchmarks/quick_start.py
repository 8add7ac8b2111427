"""How soon a full fine-tune of GPT-2 takes its first step, on two hosts at 100 Mbit/s.

    python benchmarks/quick_start.py [--tiny]

Needs root, sshd, transformers and Debian's bible-kjv. Each host loads the model, and trains it for a few
short steps under `syncline run --hosts a,b` and `auto=True`. The time is from when the first worker has
loaded the model until both have completed a step. The exit status is 1 if that is over 15 s, if the held-out
loss does not fall, or if the workers end with different losses.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from ssh_hosts import SshHosts
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import syncline

MODEL = "openai-community/gpt2"
TARGET_SECONDS = 15.0
BITS_PER_SECOND = 100e6
HOSTS = ("a", "b")
HANG_SECONDS = 900
CONTEXT = 32
BATCH = 2
HELD_OUT_WINDOWS = 32
CHARACTERS = 200_000  # Genesis


def held_out_loss(model, windows):
    with torch.no_grad():
        held_out = windows[:HELD_OUT_WINDOWS]
        return model.eval()(held_out, labels=held_out).loss.item()


def link_bytes():
    """That this host has sent."""
    return int(Path("/proc/self/net/dev").read_text().split("eth0:")[1].split()[8])


def train(source, windows_file, steps, rate):
    """On each host."""
    torch.set_num_threads(1)
    windows = torch.load(windows_file)
    own = windows[HELD_OUT_WINDOWS:][syncline.rank() :: syncline.world_size()]
    model = AutoModelForCausalLM.from_pretrained(source).train()
    print(f"loaded at {time.time()} having sent {link_bytes()}")
    optimizer = torch.optim.AdamW(model.parameters(), float(rate), fused=True)
    with syncline.join(model, optimizer, auto=True) as run:
        print(f"joined at {time.time()} having sent {link_bytes()}")
        for step, batch in enumerate(own.split(BATCH)[: int(steps)]):
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.step(samples=len(batch), loss=loss)
            if step == 0:
                print(f"stepped at {time.time()} having sent {link_bytes()}")
    print(f"ends with loss {held_out_loss(model, windows):.4f}")


def prepare(folder, tiny):
    """Saves the model and the text, and returns the model's size and held-out loss."""
    whole_book = ["bible", "-l100000", "gen1:1-rev22:21"]
    text = subprocess.check_output(whole_book, stdin=subprocess.DEVNULL, text=True)[:CHARACTERS]
    torch.manual_seed(0)
    if tiny:
        config = GPT2Config(vocab_size=128, n_embd=256, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0)
        model = AutoModelForCausalLM.from_config(config)
        tokens = list(text.encode("ascii"))
    else:
        model = AutoModelForCausalLM.from_pretrained(MODEL)
        tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    windows = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)
    windows = windows[torch.randperm(len(windows))]
    torch.save(windows, folder / "windows.pt")
    model.save_pretrained(folder / "model")
    return sum(each.nbytes for each in model.parameters()), held_out_loss(model, windows)


def launch(folder, steps, rate):
    """Returns all that the run printed."""
    script = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent.resolve())!r})
import quick_start
quick_start.train(*sys.argv[1:])
"""
    (root := folder / "hosts").mkdir()
    with SshHosts(root, ["desk", *HOSTS]) as hosts:
        for index, machine in enumerate(hosts):
            hosts.network.set_rate(index, BITS_PER_SECOND)
            (machine.home / "train.py").write_text(script)
        arguments = ["train.py", folder / "model", folder / "windows.pt", steps, rate]
        command = hosts["desk"].command(["syncline", "run", "--hosts", ",".join(HOSTS), *arguments])
        lines = []
        command = ["timeout", str(HANG_SECONDS), *command]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
            for line in run.stdout:
                print(line, end="", flush=True)
                lines.append(line)
    if run.returncode:
        sys.exit(f"The run ended with code {run.returncode}.")
    return "".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="a random model of 13 MB, to try the machinery")
    parser.add_argument("--steps", type=int, default=8, help="of each worker")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        size, before = prepare(Path(root), arguments.tiny)
        said = launch(Path(root), arguments.steps, 1e-3 if arguments.tiny else 5e-5)
    times = {}
    sent = {}
    for event in ("loaded", "joined", "stepped"):
        found = re.findall(rf"{event} at (\S+) having sent (\d+)", said)
        times[event] = [float(when) for when, _ in found]
        sent[event] = sum(int(count) for _, count in found)
    losses = re.findall(r"ends with loss (\S+)", said)
    if losses != losses[:1] * len(HOSTS) or len(times["stepped"]) != len(HOSTS):
        sys.exit("The two workers did not end with one model, or one was restarted.")
    began = min(times["loaded"])
    seconds = max(times["stepped"]) - began
    print(
        f"\nthe model has {size / 1e6:.0f} MB, which the link carries in {8 * size / BITS_PER_SECOND:.1f} s"
    )
    print(f"both had loaded it after {max(times['loaded']) - began:.1f} s")
    print(f"both had joined after {max(times['joined']) - began:.1f} s")
    print(f"the hosts had sent {(sent['joined'] - sent['loaded']) / 1e6:.1f} MB by then")
    print(f"both had completed a step after {seconds:.1f} s; the target is {TARGET_SECONDS:.0f} s")
    print(f"the held-out loss went from {before:.4f} to {losses[0]}")
    sys.exit(not (seconds <= TARGET_SECONDS and float(losses[0]) < before))


if __name__ == "__main__":
    main()
