"""Launchers in the background, and a script whose result shows what was lost."""

import re
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from support.cli_processes import SYNCLINE, cli, succeeded

# Every step adds the same pattern, so a version is right if it is the pattern times its samples.
# It trains until the run has the samples of its first argument, or until a file named enough appears.
COUNT = """
import os, socket, sys, time
import numpy as np
import syncline

goal, size = float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 8
pattern = np.arange(size, dtype=np.float32) % 7 + 1
model = {"w": np.zeros_like(pattern)}
with syncline.join(model, every=1, rule="sum", codec="raw") as run:
    place = f"rank {syncline.rank()} of {syncline.world_size()} on {socket.gethostname()}"
    print(f"{place} is process {os.getpid()} and starts at {run.samples}")
    while run.samples < goal and not os.path.exists("enough"):
        model["w"] += pattern
        run.step()
        print(f"rank {syncline.rank()} has version {run.version}")
        time.sleep(0.03)
assert np.array_equal(model["w"], run.samples * pattern)
print(f"rank {syncline.rank()} ends at {run.samples}")
"""

# COUNT, which rests at version 5. It makes no copy in the background, so only being asked can leave one.
RESTING = "from syncline.nodes.worker.copier import Copier; Copier._look = lambda _: None" + COUNT.replace(
    "time.sleep(0.03)", "time.sleep(150 if run.version == 5 else 0)"
)

# On SIGTERM it leaves its loop, closes its run and saves. An argument makes rank 0 slow about that.
SAVER = """
import signal, sys, time
import numpy as np
import syncline

asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
model, steps = {"w": np.zeros(200_000, np.float32)}, 0
with syncline.join(model, every="1h", rule="sum", codec="raw") as run:
    print("training")
    while not asked:
        model["w"] += 1
        steps += 1
        run.step()
        time.sleep(0.02)
    time.sleep(float(sys.argv[1]) if sys.argv[1:] and syncline.rank() == 0 else 0)
print(f"saved {model['w'].min():.0f} after {steps} steps")
"""

SHARDED = 200_000  # a size for COUNT that gives three shards a share each

# The grandchild ignores SIGTERM, and says so only once it does.
STUBBORN = """
import os, subprocess, time
subprocess.Popen(["sh", "-c", "trap '' TERM INT HUP; echo stubborn $$; exec sleep 150"])
print("worker", os.getpid())
time.sleep(150)
"""

AWKWARD_ARGUMENTS = ["two words", "it's", '"quoted"', "$HOME", "`id`", "a\nb", "*", "", "-n", "--help", "é\\"]


def eventually(condition, seconds=60, context=str):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s\n{context()}"
        time.sleep(0.02)
    return result


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def counted(export):
    """The samples in an export of COUNT's state, which must be whole."""
    w = load_file(export)["w"]
    assert np.array_equal(w, w[0] * (np.arange(len(w)) % 7 + 1))
    return int(w[0])


def assert_saved_every_step(output, workers):
    """Of SAVER."""
    saved = re.findall(r"saved (\d+) after (\d+) steps", output)
    assert [int(value) for value, _ in saved] == [sum(int(steps) for _, steps in saved)] * workers, output
    assert "Traceback" not in output


class Launch:
    def __init__(self, process, path):
        self.process, self._path = process, path

    @property
    def output(self):
        return self._path.read_text()

    def expect(self, pattern, count=1):
        """All matches in stdout and stderr, once there are enough."""

        def matches():
            has_ended = self.process.poll() is not None
            found = re.findall(pattern, self.output)
            assert len(found) >= count or not has_ended, f"ended without {pattern!r}\n{self.output}"
            return found if len(found) >= count else None

        return eventually(matches, context=lambda: f"{pattern!r}\n{self.output}")

    def expect_progress(self, rank):
        """Wait until a worker of COUNT has seen versions that were not on their way already."""
        pattern = f"rank {rank} has version"
        self.expect(pattern, self.output.count(pattern) + 3)

    def finish(self, code=0):
        eventually(lambda: self.process.poll() is not None, 120, lambda: self.output)
        assert self.process.returncode == code, self.output
        return self.output


@contextmanager
def launched(argv, **options):
    with tempfile.NamedTemporaryFile("ab") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        argv = list(map(str, argv))
        with subprocess.Popen(argv, **streams, start_new_session=True, **options) as process:
            try:
                yield Launch(process, Path(log.name))
            finally:
                process.kill()


def running(*arguments):
    return launched([*SYNCLINE, "run", *arguments])


def descendants(pid):
    """{pid: command line}"""
    listing = subprocess.check_output(["ps", "-A", "-ww", "-o", "pid=,ppid=,args="], text=True)
    rows, found = [line.split(None, 2) for line in listing.splitlines()], {pid: ""}
    while new := {int(p): args for p, parent, args in rows if int(parent) in found and int(p) not in found}:
        found |= new
    return found


def brokers_of(run):
    return [
        pid for pid, command in descendants(run.process.pid).items() if "syncline.launch broker" in command
    ]


def exported(*arguments):
    succeeded(cli("export", "model", "-o", "model.safetensors", *arguments))
    return counted("model.safetensors")
