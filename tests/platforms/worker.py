"""A worker for either system. It leaves once and comes back, and then trains until the run is stopped."""

import asyncio
import hashlib
import logging
import sys
import time

import numpy as np

import syncline

SYSTEM = sys.platform
BROKER = sys.argv[1] if sys.argv[1:] else None


class Momentum:
    def __init__(self):
        self.velocity = np.zeros((64, 64), np.float32)

    def state_dict(self):
        return {"velocity": self.velocity}

    def load_state_dict(self, state):
        self.velocity = state["velocity"]


def train(model, momentum, steps):
    options = {"auto": True, "every": 2, "keep": {"momentum": momentum}, "exit_on_stop": False}
    with syncline.join(model, broker=BROKER, wait=steps is None, **options) as run:
        restored = momentum.velocity.copy()
        for step, batch in enumerate(run.sampler(10**6, 4), 1):
            target = np.random.default_rng(batch).standard_normal((64, 64), np.float32)
            momentum.velocity = 0.5 * momentum.velocity + 0.01 * (target - model["w"])
            model["w"] += momentum.velocity
            if run.step(len(batch), loss=float(np.square(target - model["w"]).mean())):
                run.log(**{SYSTEM: 1})
                print(f"{SYSTEM} has version {run.version} {'for now' if steps else 'again'}", flush=True)
            if step == steps or run.stopping:
                break
            time.sleep(0.1)
    return restored, run.version


async def pull():
    async with syncline.connect(BROKER) as client:
        return await (await client.observe("model")).pull()


logging.basicConfig(level=logging.WARNING)
model = {"w": np.ones((64, 64), np.float32)}
momentum = Momentum()
if BROKER:
    train(model, momentum, 6)
    print("pulled", asyncio.run(pull())["w"].shape, flush=True)
restored, version = train(model, Momentum(), None)
assert np.array_equal(restored, momentum.velocity)
print(f"ends at {version} with {hashlib.sha256(model['w']).hexdigest()}", flush=True)
