"""What a Windows machine does with no broker, in one process. Linux runs it too, for `bits` alone."""

import contextlib
import hashlib
import io
import json
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import numpy as np

import syncline
from syncline import *  # noqa: F403  # every public name loads
from syncline.launch.cli import main
from syncline.nodes.worker.thread import ClientThread
from syncline.protocol import kernels
from syncline.protocol.codecs import CODECS
from syncline.runtime import kernel_loader, system
from syncline.runtime.net.keys import Keys, parse_target
from syncline.runtime.resources import ProcessResources


def bits():
    """Of every codec's encoding, patch and mirror."""
    digest = hashlib.sha256()
    for dtype in (np.float32, np.float64):
        for codec in (kind() for kind in CODECS.values()):
            values, base, local = (np.random.default_rng(0).random((3, 5000)) - 0.5).astype(dtype)
            sent = np.zeros(codec.size(5000, dtype), np.uint8)
            patch = np.zeros(codec.patch_codec.size(5000, dtype), np.uint8)
            codec.encode(values, sent, base)
            codec.patch_codec.emit(values, patch, base.copy())
            codec.follow(patch, sent, base, local)
            digest.update(b"".join(part.tobytes() for part in (sent, patch, values, base, local)))
    return digest.hexdigest()


def command(line):
    sys.argv = ["syncline", *line.split()]
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            main()
        except SystemExit as ending:
            return ending.code, said.getvalue()


def refusal(work):
    try:
        work()
    except syncline.UsageError as error:
        return str(error)


def invites():
    keys = Keys.generate()
    invite = keys.invite("127.0.0.1:7700")
    found = []
    for encoding in ("ascii", "utf-8-sig", "utf-16"):  # as cmd, Notepad and PowerShell 5 save it
        Path("my invite.txt").write_text(f"{invite} \n", encoding)
        found.append(parse_target(os.path.abspath("my invite.txt")).to_text() == invite)
    keys.save("key")
    with contextlib.redirect_stderr(io.StringIO()) as said:
        return [*found, Keys.load("key") == keys, not said.getvalue()]


def waits():
    """With a broker that never answers, only a timer or Ctrl-C can end a wait."""
    with socket.create_server(("127.0.0.1", 0)) as mute:
        thread = ClientThread(f"127.0.0.1:{mute.getsockname()[1]}", None, 1000)
        thread.start().result()
        early = []
        host = thread._host

        def look(when):
            early.append(host.now() < when)

        for when in (host.now() + 0.002 * number for number in range(20)):
            host.post(host.call_at, when, lambda when=when: look(when))
        while len(early) < 20:
            time.sleep(0.01)
        try:
            host.post(host.call_at, host.now() + 0.2, lambda: signal.raise_signal(signal.SIGINT))
            thread.block(thread.core.links.connected())
        except KeyboardInterrupt:
            thread.close().result()
            return not any(early)


def files():
    with open("lock", "ab") as first, open("lock", "ab") as second:
        locks = [system.try_lock(first.fileno()), system.try_lock(second.fileno())]
    Path("old").write_text("old")
    Path("new").write_text("new")
    reader = open("old")  # noqa: SIM115
    threading.Timer(0.05, reader.close).start()
    system._HELD_SECONDS = 1000
    system.replace_file(Path("new"), Path("old"))
    pages = ProcessResources(None).allocate_pages(1 << 20)
    pages[-1] = 1
    return [*locks, Path("old").read_text()]


def fused():
    """A helper compiles it, and this process reads it from the cache."""
    kernel_loader.prepare(10**7)
    values = np.float32([1, -3, 2])
    kernels.forms[4].largest(values)
    for thread in threading.enumerate():
        if thread.name == "syncline-kernels":
            thread.join()
    largest = kernels.forms[4].largest
    return [float(largest(values)), len(largest.stats.cache_hits)]


if __name__ == "__main__":
    report = {"bits": bits(), "invites": invites(), "waits": waits(), "files": files(), "fused": fused()}
    report["Broker"] = refusal(syncline.Broker)
    report["missing"] = refusal(lambda: syncline.connect("C:\\Users\\me\\invite.txt"))
    report["commands"] = {line: command(line) for line in sys.argv[1:]}
    Path("report.json").write_text(json.dumps(report))
