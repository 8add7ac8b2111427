"""Merges keep BLAS to one thread, and leave the process's own limit as they found it."""

import subprocess
import sys

import pytest

START = """
import asyncio, threading, numpy as np, syncline
from threadpoolctl import threadpool_info, threadpool_limits

def threads():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

def on_another_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()

on_another_thread(lambda: threadpool_limits(2, "blas"))  # a live thread would keep the limit to itself
"""

MERGE = """
from syncline.runtime import rules
seen, evened = [], rules.evened

def watched(*arguments):
    seen.append((threading.current_thread().name, threads()))
    return evened(*arguments)

async def main():
    async with syncline.Broker(None) as broker, syncline.connect(broker.address) as client:
        state = await client.open("model", {"w": np.zeros((2, 2))}, rule="iso")
        for _ in range(2):
            await state.push({"w": np.eye(2)})
        await state.pull()
        assert (seen, threads()) == ([("syncline-pool", {1})], {2}), (seen, threads())

rules.evened = watched
asyncio.run(main())
"""

OVERLAP = """
from syncline.runtime.blas import one_blas_thread
first, second = one_blas_thread(), one_blas_thread()
first.__enter__()
on_another_thread(second.__enter__)
assert threads() == {1}
first.__exit__(None, None, None)
on_another_thread(lambda: second.__exit__(None, None, None))
assert threads() == {2}
"""


@pytest.mark.parametrize(
    "script", [MERGE, OVERLAP], ids=["the smallest matrix is merged off the loop", "callers overlap"]
)
def test_blas_has_one_thread_meanwhile_and_its_own_number_afterwards(script):
    subprocess.run([sys.executable, "-c", START + script], check=True)
