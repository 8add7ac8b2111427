"""`run.stopping`, and SIGTERM in real processes."""

import signal
from contextlib import contextmanager

import numpy as np
import pytest
from support.joining import eventually, in_background, serving

# Its optimizer counts steps. After the third it waits for the signal, unless an argument says otherwise.
SCRIPT = """
import multiprocessing, signal, sys, time
import numpy as np
import syncline
from syncline.nodes.training import sigterm

class Counting:
    steps = 0
    def step(self): self.steps += 1
    def state_dict(self): return {"steps": self.steps}
    def load_state_dict(self, state): self.steps = state["steps"]

mode = sys.argv[1]
if mode == "own handler":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
if mode == "stuck":
    sigterm.PATIENCE_SECONDS = 0.01
model, optimizer = {"w": np.zeros(2)}, Counting()
with syncline.join(model, optimizer, every=2, codec="raw", exit_on_stop=mode != "flag") as run:
    child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
    child.start()
    child.join()
    assert child.exitcode == (7 if mode == "own handler" else -signal.SIGTERM)
    while mode != "flag" or not run.stopping:
        model["w"] += 1
        optimizer.step()
        if optimizer.steps == 3:
            print("waiting", flush=True)
            while mode == "stuck" or not run.stopping:
                time.sleep(0.01)
        run.step()
print("after the block", signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
"""


class Counting:
    def __init__(self):
        self.state = {"steps": 0}
        self.state_dict = self.state.copy
        self.load_state_dict = self.state.update

    def step(self):
        pass


@contextmanager
def rejoined(hub):
    with hub.join({"w": np.zeros(2)}, optimizer=(optimizer := Counting()), wait=False) as run:
        yield run, optimizer.state["steps"]


@pytest.mark.parametrize(
    ("mode", "code", "pushed"),
    [("plain", -signal.SIGTERM, 3), ("stuck", -signal.SIGTERM, 2), ("flag", 0, 3), ("own handler", 7, 2)],
)
def test_sigterm_saves_and_pushes_what_it_can(tmp_path, monkeypatch, mode, code, pushed):
    monkeypatch.setenv("SYNCLINE_COPIES", str(tmp_path))
    with serving() as hub:
        with hub.start("-W", "ignore", "-c", SCRIPT, mode) as script:
            script.read_until("waiting")
            script.terminate()
            assert (script.stdout.read(), script.wait()) == (
                "after the block True\n" * (mode == "flag"),
                code,
            )
        with rejoined(hub) as (run, steps):
            assert (run.samples, steps) == (pushed, 3)


def test_without_exit_on_stop_a_stop_is_a_flag_and_later_steps_still_count(tmp_path):
    model = {"w": np.zeros(2)}
    with serving(tmp_path) as hub:
        with hub.join(model, every=10, exit_on_stop=False) as run:
            assert not run.stopping
            stopped = in_background(hub.stop)
            eventually(lambda: run.stopping)
            model["w"] += 1
            assert [run.step(), run.step(), run.sync(), run.step()] == [False, False, 1, False]
        stopped.result(60)
    assert run.stopping and run.samples == 3 and model["w"].tolist() == [1, 1]


def test_a_script_with_nothing_to_save_gets_no_handler(tmp_path, monkeypatch):
    monkeypatch.setenv("SYNCLINE_COPIES", str(tmp_path))
    before = signal.getsignal(signal.SIGTERM)
    with serving() as hub, hub.join({"w": np.zeros(2)}):
        assert signal.getsignal(signal.SIGTERM) is before
