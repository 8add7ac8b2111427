"""What these scripts share: their settings, a record of what they train, and a planned death."""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

SETTINGS = json.loads(sys.argv[1])
SIZE = SETTINGS.get("size", 96)
_batches = 0
_later_batches = 0


def saw(samples, epoch):
    """The worker that is to `die` does so two batches after the first epoch. The other waits there for it."""
    global _batches, _later_batches
    _batches += 1
    _later_batches += epoch >= 1
    with open(f"seen-{os.getpid()}", "a") as file:
        print(*samples, file=file)
    if SETTINGS.get("die") and _later_batches == 2:
        Path("killed").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)
    if _batches == SETTINGS.get("pause_at"):
        Path("paused").touch()
        while Path("paused").exists():
            time.sleep(0.01)
    while SETTINGS.get("wait") and _later_batches and not Path("back").exists():
        time.sleep(0.01)


def joined():
    if Path("killed").exists() and not SETTINGS.get("wait"):
        Path("back").touch()


def digest(arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def report(**result):
    print("\nresult", json.dumps(result))
