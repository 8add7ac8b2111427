"""Watches a run of cnn.py from outside, and keeps its best version. No round waits for it.

syncline run -n 4 --dir cnn-run --detach examples/cnn.py
python examples/evaluator.py --broker cnn-run/invite -o best.safetensors
"""

import argparse
import asyncio
import os

from cnn import DATA, accuracy, build_model, load_data
from safetensors.torch import save_file

import syncline


async def main():
    parser = argparse.ArgumentParser(description="Keep the best version of a run of cnn.py.")
    parser.add_argument("--broker", help="an address, or an invite's file; default: SYNCLINE_BROKER")
    parser.add_argument("--data", default=DATA, help="a directory of IDX files")
    parser.add_argument("-o", "--output", default="best.safetensors")
    args = parser.parse_args()

    _, validation, _ = load_data(args.data, "cpu")
    model = build_model()
    best, best_version = -1.0, None
    async with syncline.connect(args.broker) as client:
        print("waiting for the run", flush=True)
        state = await client.observe("model")
        async for snapshot in state.watch():  # skips to the newest version if evaluating is slow
            snapshot.load_into(model)
            score = accuracy(model, *validation)
            print(f"version {snapshot.version}: validation accuracy {score:.4f}", flush=True)
            if score > best:
                best, best_version = score, snapshot.version
                save_file(model.state_dict(), f"{args.output}.new", {"version": str(best_version)})
                os.replace(f"{args.output}.new", args.output)  # never a half-written best
    print(f"kept version {best_version}, with {best:.4f}, in {args.output}")


if __name__ == "__main__":
    asyncio.run(main())
