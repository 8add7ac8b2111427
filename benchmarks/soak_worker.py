"""A worker of soak.py. Delta n adds 1 to element n of each tensor, so a state shows how often each counted.

Two threads train two more states through `join`: one in fragments, and one under `auto` and `iso`.
It reports on stdout, one JSON list a line, and ends when its stdin closes.
"""

import asyncio
import json
import logging
import os
import sys
import threading
import time
from collections import deque
from itertools import count

import numpy as np
import xxhash

import syncline

ELEMENTS = 65_536  # in float32, the least that is dealt to a shard of its own
TENSORS = "abc"
STATES = ("rounds", "async")
JOINED = ("fragments", "auto")
PAUSE_SECONDS = 0.2
MATRIX = (96, 64)  # three are enough for three shards in a tiled layout


def digest(arrays):
    return xxhash.xxh3_64_hexdigest(b"".join(arrays[name].tobytes() for name in TENSORS))


def tell(*event):
    os.write(1, f"{json.dumps(event)}\n".encode())  # in one piece, since threads share stdout


def amounts(numbers):
    """What the steps of these numbers add to the state "fragments". They differ, so `q4` must round them."""
    return 0.5 + 0.5 * (np.asarray(numbers) * 0.618034 % 1)


def targets():
    """What the state "auto" is trained towards."""
    return dict(zip(TENSORS, np.random.default_rng(0).normal(size=(len(TENSORS), *MATRIX)), strict=True))


class Drops(logging.Handler):
    """Counts the stale deltas that were dropped. The warning does not say of which state."""

    count = 0

    def emit(self, record):
        self.count += "so it was dropped" in record.getMessage()
        print(record.getMessage(), file=sys.stderr)


def train(state, arrays, steps, syncs_to_land, drops, ending, **options):
    """A step is acknowledged once `syncs_to_land` syncs have begun since: each waits for the one before."""
    unacknowledged = deque()  # (step, the syncs before it)
    kept = []  # steps that no drop can have touched
    syncs = 0
    dropped = drops.count

    def note_drops():
        nonlocal dropped
        if dropped != (dropped := drops.count):
            tell("dropped", state, 0)
            unacknowledged.clear()
            kept.clear()

    with syncline.join(arrays, name=state, **options) as run:
        while not ending.is_set():
            tell("sent", state, number := next(steps))
            unacknowledged.append((number, syncs))
            kept.append(number)
            syncs += run.step()
            note_drops()
            while unacknowledged and syncs - unacknowledged[0][1] >= syncs_to_land:
                tell("acknowledged", state, unacknowledged.popleft()[0], run.version)
    note_drops()
    tell("closed", state, run.version, [digest(arrays), kept])


def train_in_fragments(first, step, drops, ending):
    arrays = {name: np.zeros(ELEMENTS, np.float32) for name in TENSORS}

    def steps():
        for number in count(first, step):
            time.sleep(PAUSE_SECONDS)
            for array in arrays.values():
                array[number] += amounts(number)
            yield number

    parts = len(TENSORS)
    options = {"rule": "sum", "codec": "q4", "fragments": parts, "every": parts, "workers": step}
    train("fragments", arrays, steps(), parts + 1, drops, ending, **options)


def train_under_auto(first, step, drops, ending):
    arrays = {name: np.zeros(MATRIX, np.float32) for name in TENSORS}
    goal = targets()
    noise = np.random.default_rng(first + 1)

    def steps():
        for number in count(os.getpid() << 24):
            time.sleep(PAUSE_SECONDS / 10 * (1 + first % step))  # the workers are unequal
            for name, array in arrays.items():
                array += 0.01 * (goal[name] - array + noise.normal(size=MATRIX[1]))
            yield number

    train("auto", arrays, steps(), 2, drops, ending, auto=True, rule="iso", workers=step)


def die(failure):
    threading.__excepthook__(failure)
    os._exit(1)


async def work(client, mode, first, step, pushes, ending):
    state = await client.open(mode)
    await state.load_base(arrays := {name: np.zeros(ELEMENTS, np.float32) for name in TENSORS})
    for number in count(first, step):
        if ending.is_set():
            return await state.close()
        tell("sent", mode, number)
        if mode == "rounds" or not pushes:
            for array in arrays.values():
                array[number] += 1
            version = await state.sync(arrays)
        else:
            version = await state.push(dict.fromkeys(TENSORS, syncline.Rows([number], [1.0])))
        tell("acknowledged", mode, number, version)
        if mode == "rounds":
            tell("seen", mode, version, digest(arrays))
        await asyncio.sleep(PAUSE_SECONDS)


async def main(first, step, pushes):
    ending = threading.Event()
    trainers = []
    threading.Thread(target=lambda: (sys.stdin.read(), ending.set()), daemon=True).start()
    threading.excepthook = die
    logging.getLogger("syncline").addHandler(drops := Drops())
    for trainer in (train_in_fragments, train_under_auto):
        trainers.append(threading.Thread(target=trainer, args=(first, step, drops, ending), daemon=True))
        trainers[-1].start()
    async with syncline.connect() as client:
        if first == 0:
            zeros = dict.fromkeys(TENSORS, np.zeros(ELEMENTS, np.float32))
            for mode in STATES:
                await (await client.open(mode, zeros, rule="sum", mode=mode)).close()
        await asyncio.gather(*(work(client, mode, first, step, pushes, ending) for mode in STATES))
    for trainer in trainers:
        trainer.join()


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
