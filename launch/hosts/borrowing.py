"""Runs an ssh session through a master of the user's, and makes up for the settings that a master ignores.

A master may never notice that its host is lost, and it keeps a forwarded port after the session that asked
for it. This is a process of its own so that it cleans up even when the launcher is killed.
"""

import json
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

PING_SECONDS = 5.0
SILENT_SECONDS = 20.0


def watched(ssh: list[str], afterwards: list[str] | None = None) -> list[str]:
    """The command that stands in for `ssh`, whose last word is what it runs on the host."""
    return [sys.executable, "-P", "-m", __name__, json.dumps([ssh, afterwards])]


def _run(ssh: list[str], afterwards: list[str] | None) -> int:
    session = subprocess.Popen(ssh)
    echo = subprocess.Popen(
        [*ssh[:-1], "exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        while _answers(echo):
            with suppress(subprocess.TimeoutExpired):
                return session.wait(PING_SECONDS)
        print("Timeout, the host does not answer through ssh's master.", file=sys.stderr)
        return 255
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        session.kill()
        echo.kill()
        if afterwards:
            with suppress(subprocess.TimeoutExpired):
                subprocess.run(afterwards, stdin=subprocess.DEVNULL, capture_output=True, timeout=10)


def _answers(echo: subprocess.Popen[bytes]) -> bool:
    """An echo that has ended counts as an answer: sshd may allow no second session."""
    assert echo.stdin and echo.stdout
    with suppress(BrokenPipeError):
        os.write(echo.stdin.fileno(), b"\n")
    if not select.select([echo.stdout], [], [], SILENT_SECONDS)[0]:
        return False
    os.read(echo.stdout.fileno(), 1 << 16)
    return True


if __name__ == "__main__":
    sys.exit(_run(*json.loads(sys.argv[1])))
