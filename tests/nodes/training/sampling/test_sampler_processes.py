"""The sampler in real processes, under PyTorch's own DataLoader and DDP."""

import textwrap
from contextlib import ExitStack

from support.daemons import OFTEN
from support.joining import Hub

SIZE = 1003

# The weights count how often each index was trained. A worker pauses at the given step, until told to go on.
WORKER = f"""
    import os, sys, time, torch, syncline
    from torch.utils.data import DataLoader

    loaders, accumulated, pause_at = map(int, sys.argv[1:4])
    model = torch.nn.ParameterList([torch.zeros({SIZE})])
    ways = dict(every=6, overlap=True, workers=2, rule="sum", codec="raw", grace=1000)
    with syncline.join(model, **ways) as run, torch.no_grad():
        sampler = run.sampler({SIZE}, 4, epochs=3)
        loader = DataLoader(range({SIZE}), batch_sampler=sampler, num_workers=loaders)
        samples = 0
        for number, batch in enumerate(loader, 1):
            model[0][batch] += 1
            samples += len(batch)
            time.sleep(0.001 * syncline.rank())
            if number % accumulated == 0:
                run.step(samples)
                samples = 0
            if number == pause_at:
                print("paused", flush=True)
                while not os.path.exists(sys.argv[4]):
                    time.sleep(0.01)
        run.step(samples)
"""


def test_each_sample_counts_once_an_epoch_although_a_worker_and_the_broker_are_killed(daemon, tmp_path):
    broker = daemon("--dir", tmp_path / "state").start(OFTEN)
    hub = Hub(broker.address)
    go_on = tmp_path / "go on"
    with ExitStack() as stack:

        def start(rank, *argv):
            return stack.enter_context(hub.start("-c", textwrap.dedent(WORKER), *argv, go_on, rank=rank))

        prefetching, doomed = start(0, 2, 3, 200), start(1, 0, 1, 41)
        doomed.read_until("paused")
        doomed.kill()
        late = start(2, 1, 1, 1)
        for worker in (prefetching, late):
            worker.read_until("paused")
        broker.restart(OFTEN)
        go_on.touch()
        prefetching.output()
        late.output()
    final = hub.pull()
    assert final.weight == 3 * SIZE
    assert set(final["0"].tolist()) == {3}
