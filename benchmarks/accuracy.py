"""What `every`, `rule` and `codec` do to the result of the examples, on real workers and a real broker.

    python benchmarks/accuracy.py cnn                   # q4 against raw
    python benchmarks/accuracy.py lora --workers 2 -- --tokens 20000
    python benchmarks/accuracy.py sweep --teams 4 --results sweep.jsonl --plot docs/plots/choosing.png

Arguments after `--` go to the example. Runs that are already in the results file are not repeated.
"""

import argparse
import asyncio
import contextlib
import importlib
import io
import json
import os
import statistics
import sys
from pathlib import Path

import syncline

CODECS = ["raw", "bf16", "q8", "q4", "topk", "q2"]
INTERVALS = [10, 25, 50, 100, 200, 400]
USUAL_EVERY = {"cnn": "50", "lora": "10"}
LINES = {"mean": [], "diloco": ["--rule", "diloco"], "mean, overlap": ["--overlap"]}


def plan(study):
    """The example's arguments, by the label of each setting."""
    if study != "sweep":
        return {codec: ["--codec", codec] for codec in ("raw", "q4")}
    by_interval = {
        f"{line}, every={every}": [*flags, "--every", str(every)]
        for line, flags in LINES.items()
        for every in INTERVALS
    }
    others = {f"{rule}, every=50": ["--rule", rule] for rule in ("median", "fedadam")}
    return {codec: ["--codec", codec] for codec in CODECS} | by_interval | others


def serve_runs(example):
    """A worker. It stays for many runs, since importing PyTorch takes longer than some of them."""
    sys.path[0] = str(Path(__file__).parents[1] / "examples")  # a benchmark's name could hide a package
    main = importlib.import_module(example).main
    for line in sys.stdin:
        with contextlib.redirect_stdout(io.StringIO()):
            result = main(json.loads(line))
        print(json.dumps(result), flush=True)


async def team(args, jobs, record):
    example = "lora" if args.study == "lora" else "cnn"
    async with syncline.Broker() as broker:
        variables = os.environ | {
            "SYNCLINE_BROKER": broker.address,
            "SYNCLINE_WORLD_SIZE": str(args.workers),
            "OMP_NUM_THREADS": str(max(1, os.cpu_count() // (args.workers * args.teams))),
        }
        workers = [
            await asyncio.create_subprocess_exec(
                *(sys.executable, __file__, "worker", example),
                env=variables | {"SYNCLINE_RANK": str(rank)},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
            )
            for rank in range(args.workers)
        ]
        try:
            for label, seed, flags in jobs:
                argv = ["--no-auto", "--every", USUAL_EVERY[example], *args.example_arguments, *flags]
                argv += ["--seed", str(seed), "--name", f"{label} {seed}"]
                before = traffic(broker)
                for worker in workers:
                    worker.stdin.write(json.dumps(argv).encode() + b"\n")
                results = await asyncio.gather(*map(result_of, workers))
                megabytes = (traffic(broker) - before) / args.workers / 1e6
                record({"label": label, "seed": seed, "result": results[0], "megabytes": megabytes})
        finally:
            for worker in workers:
                with contextlib.suppress(ProcessLookupError):
                    worker.terminate()
                await worker.wait()


async def result_of(worker):
    if not (line := await worker.stdout.readline()):
        raise RuntimeError("A worker failed.")
    return json.loads(line)


def traffic(broker):
    (shard,) = broker.status().shards
    return shard.bytes_sent + shard.bytes_received


async def measure(args):
    saved = args.results.read_text().splitlines() if args.results and args.results.exists() else []
    runs = [json.loads(line) for line in saved if line.strip()]
    done = {(run["label"], run["seed"]) for run in runs}
    settings = plan(args.study).items()
    jobs = [
        (label, s, flags) for s in range(args.seeds) for label, flags in settings if (label, s) not in done
    ]

    def record(run):
        runs.append(run)
        print(f"{run['label']}, seed {run['seed']}: {run['result']:.4f}", file=sys.stderr, flush=True)
        if args.results:
            with args.results.open("a") as file:
                print(json.dumps(run), file=file)

    queue = iter(jobs)
    await asyncio.gather(*(team(args, queue, record) for _ in range(min(args.teams, len(jobs)))))
    return runs


def plot(results, megabytes, path):
    import matplotlib.pyplot as plt

    def spread(labels):
        means = [statistics.mean(results[label]) for label in labels]
        below = [mean - min(results[label]) for mean, label in zip(means, labels, strict=True)]
        above = [max(results[label]) - mean for mean, label in zip(means, labels, strict=True)]
        return {"y": means, "yerr": [below, above], "capsize": 2, "marker": "o", "markersize": 4}

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for line in LINES:
        left.errorbar(INTERVALS, **spread([f"{line}, every={every}" for every in INTERVALS]), label=line)
    left.set(xscale="log", xlabel="steps between syncs", ylabel="test accuracy", title="q4")
    left.set_xticks(INTERVALS, INTERVALS)
    left.legend(frameon=False)
    labels = [f"{codec}\n{megabytes[codec]:.1f}" for codec in CODECS]
    right.errorbar(labels, **spread(CODECS), linestyle="none")
    right.set(xlabel="codec, and MB sent and received by a worker", title="mean, every=50")
    for axes in (left, right):
        axes.minorticks_off()
        axes.grid(axis="y", alpha=0.3)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description="Accuracy by interval, rule and codec.")
    parser.add_argument("study", choices=["cnn", "lora", "sweep"])
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--teams", type=int, default=1, help="runs at a time")
    parser.add_argument("--results", type=Path)
    parser.add_argument("--plot", help="where to draw the sweep")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:split])
    args.example_arguments = sys.argv[split + 1 :]

    runs = asyncio.run(measure(args))
    results = {label: [run["result"] for run in runs if run["label"] == label] for label in plan(args.study)}
    megabytes = {run["label"]: run["megabytes"] for run in runs}
    for label, values in results.items():
        summary = f"{statistics.mean(values):.4f}  ({min(values):.4f} to {max(values):.4f})"
        print(f"{label:26} {summary}  {megabytes[label]:6.1f} MB a worker")
    if args.plot:
        plot(results, megabytes, args.plot)
    raw, q4 = statistics.mean(results["raw"]), statistics.mean(results["q4"])
    if args.study == "lora":
        print(f"q4's held-out loss is {q4 / raw - 1:+.2%} from raw's; the target is within 1%")
        sys.exit(q4 > raw * 1.01)
    print(f"q4's accuracy is {(q4 - raw) * 100:+.2f} points from raw's; the target is within 0.5")
    sys.exit(q4 < raw - 0.005)


if __name__ == "__main__":
    serve_runs(sys.argv[2]) if sys.argv[1:2] == ["worker"] else main()
