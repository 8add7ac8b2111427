"""A worker of soak.py. Delta n adds 1 to element n of each tensor, so a state shows how often each counted.

It reports on stdout, one JSON list a line, and ends when its stdin closes.
"""

import asyncio
import json
import sys
import threading
from itertools import count

import numpy as np
import xxhash

import syncline

ELEMENTS = 65_536  # in float32, the least that is dealt to a shard of its own
TENSORS = "abc"
STATES = ("rounds", "async")
PAUSE_SECONDS = 0.2


def digest(arrays):
    return xxhash.xxh3_64_hexdigest(b"".join(arrays[name].tobytes() for name in TENSORS))


def tell(*event):
    print(json.dumps(event), flush=True)


async def work(client, mode, first, step, ending):
    state = await client.open(mode)
    arrays = {name: array.copy() for name, array in (await state.pull()).items()}
    for number in count(first, step):
        if ending.is_set():
            return await state.close()
        tell("sent", mode, number)
        if mode == "rounds":
            for array in arrays.values():
                array[number] += 1
            version = await state.sync(arrays)
        else:
            version = await state.push(dict.fromkeys(TENSORS, syncline.Rows([number], [1.0])))
        tell("acknowledged", mode, number, version)
        if mode == "rounds":
            tell("seen", mode, version, digest(arrays))
        await asyncio.sleep(PAUSE_SECONDS)


async def main(first, step):
    ending = threading.Event()
    threading.Thread(target=lambda: (sys.stdin.read(), ending.set()), daemon=True).start()
    async with syncline.connect() as client:
        if first == 0:
            zeros = dict.fromkeys(TENSORS, np.zeros(ELEMENTS, np.float32))
            for mode in STATES:
                await (await client.open(mode, zeros, rule="sum", mode=mode)).close()
        await asyncio.gather(*(work(client, mode, first, step, ending) for mode in STATES))


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
