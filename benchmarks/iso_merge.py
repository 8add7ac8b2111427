"""Seconds that one core takes to merge a round of GPT-2's shapes under `iso`, beside `mean`.

Each shard in turn decodes four workers' deltas, applies the rule and encodes its patch. The peer is the
iteration alone, in plain float32, on the same tiles: its bits differ from one BLAS to the next.
"""

import argparse
import time

import numpy as np

from syncline.nodes.broker.shard.merge import Span
from syncline.nodes.broker.shard.staging import Part, Source
from syncline.protocol.layout import Layout, TensorSpec
from syncline.protocol.messages import Commit, Counted, Form, Piece, Upload
from syncline.runtime import kernel_loader
from syncline.runtime.blas import one_blas_thread
from syncline.runtime.options import resolve, to_wire
from syncline.runtime.resources import ProcessResources
from syncline.runtime.stopwatch import Stopwatch

WORKERS = 4
SHARDS = 4
PLAIN = "plain float32 iteration"


def gpt_2(width, layers, vocabulary):
    linear = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    layer = [*linear, *((rows,) for rows, _ in linear), *[(width,)] * 4]
    shapes = [(vocabulary, width), (1024, width), *layer * layers, (width,), (width,)]
    return [TensorSpec(f"t{number}", "float32", shape) for number, shape in enumerate(shapes)]


def evened(s):
    if s.shape[0] > s.shape[1]:
        return evened(s.T).T
    x = s / np.linalg.norm(s)
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (2.0315 * (a @ a.T) - 4.7750 * a) @ x
    return x * (np.linalg.norm(s) / np.linalg.norm(x))


def staged(layout, shard, codec):
    """The workers' deltas as a shard holds them, and each tensor's mean."""
    random = np.random.default_rng(shard)
    noise = random.standard_normal(1 << 20, np.float32)
    sources = []
    means = {}
    for index, (low, high) in layout.spans[shard].items():
        means[index] = np.zeros(high - low, np.float32)
        for start, stop in list(layout.tensors[index].chunks(low, high)) * WORKERS:
            data = np.empty(codec.size(stop - start, np.float32), np.uint8)
            codec.encode(noise[random.integers(len(noise) // 2) :][: stop - start], data)
            codec.add(data, means[index][start - low : stop - low], 1 / WORKERS)
            piece = Piece(index, start, stop, Form.DELTA, len(data))
            part = Part(Upload(0, 0, 0, 0, 1, False, [piece], data.data), len(data))
            sources.append(Source(piece, part, 0, 1 / WORKERS))
    return sources, means


def merged_twice(layout, shard, settings, sources):
    """The seconds of the second round, since the first is a plain mean, and what both added up to."""
    span = Span(0, layout, shard, settings, ProcessResources(Stopwatch(time.monotonic, "wait")))
    deltas = [Counted(worker, 0, 1 / WORKERS, []) for worker in range(WORKERS)]
    for version in (1, 2):
        started = time.perf_counter()
        for job in span.plan_merge(Commit(0, version, 0.0, False, deltas), sources, WORKERS).jobs:
            job.work()
        seconds = time.perf_counter() - started
    return seconds, {index: own["values"] + own.get("remainder", 0) for index, own in span.arrays.items()}


def evened_by_tiles(tensor, mean):
    if not tensor.tile:
        return mean
    matrix = mean.reshape(-1, tensor.row_size)
    result = np.empty_like(matrix)
    rows, columns = tensor.tile
    for row in range(0, len(matrix), rows):
        for column in range(0, tensor.row_size, columns):
            tile = np.s_[row : row + rows, column : column + columns]
            result[tile] = evened(matrix[tile])
    return result.reshape(-1)


def measure(layout, shard, codec):
    settings = {rule: resolve(to_wire({"rule": rule, "codec": codec})) for rule in ("mean", "iso")}
    sources, means = staged(layout, shard, settings["iso"].codec)
    started = time.perf_counter()
    plain = {index: evened_by_tiles(layout.tensors[index], mean) for index, mean in means.items()}
    seconds = {PLAIN: time.perf_counter() - started}
    for rule in settings:
        seconds[rule], found = merged_twice(layout, shard, settings[rule], sources)
        for index, g in means.items():
            # In the second round, β is 1/4. So s is 21/16 of g, and 5/14 of it is evened out.
            wanted = g + (g if rule == "mean" else 21 / 16 * (9 / 14 * g + 5 / 14 * plain[index]))
            if not np.linalg.norm(found[index] - wanted) < 1e-4 * np.linalg.norm(wanted):
                raise SystemExit(f"{rule} gave a wrong result for tensor {index}.")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--vocabulary", type=int, default=50_257)
    parser.add_argument("--codec", default="n2")
    options = parser.parse_args()
    layout = Layout(gpt_2(options.width, options.layers, options.vocabulary), SHARDS, tiled=True)
    kernel_loader.prepare(layout.elements, wait=True)
    with one_blas_thread():
        shards = [measure(layout, shard, options.codec) for shard in layout.spans]
    print(f"{layout.elements:,} parameters, {options.codec}")
    print(f"{'seconds':<24}{'in all':>8}{'busiest shard':>15}{'times plain':>13}")
    for name in ("mean", "iso", PLAIN):
        each = [seconds[name] for seconds in shards]
        ratio = sum(each) / sum(seconds[PLAIN] for seconds in shards)
        print(f"{name:<24}{sum(each):>8.2f}{max(each):>15.2f}{ratio:>13.2f}")


if __name__ == "__main__":
    main()
