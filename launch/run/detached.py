"""A launcher in a session of its own, which goes on when the terminal closes."""

import asyncio
import os
import subprocess
import sys

import msgspec

from ...protocol.errors import Error
from ...protocol.text import printable
from ..hosts.plan import Plan
from ..terminal import complain
from .launcher import Launcher


def detach(plan: Plan) -> int:
    """Returns once the workers have been started, or with the exit code of a run that could not start."""
    argv = [sys.executable, "-P", "-m", "syncline.launch.run.detached"]
    launcher = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    assert launcher.stdin and launcher.stdout
    try:
        with launcher.stdin, launcher.stdout:
            launcher.stdin.write(msgspec.json.encode(plan))  # it may hold secrets
            launcher.stdin.close()
            directory = launcher.stdout.read()
    except BaseException:
        launcher.terminate()
        raise
    if not directory:
        return launcher.wait() or 1
    print(
        f"syncline: Detached as process {launcher.pid}. See `syncline status`, `logs` and `stop`.",
        file=sys.stderr,
    )
    print(printable(os.fsdecode(directory)))
    return 0


def _serve(plan: Plan) -> int:
    result = os.dup(1)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    launcher = Launcher(plan)

    async def let_go() -> None:
        await asyncio.to_thread(launcher.transcript.wait, 5)
        os.dup2(nowhere, 2)
        os.write(result, os.fsencode(launcher.run.path))
        os.close(result)

    launcher.on_start = let_go
    try:
        return launcher.launch()
    except Error as error:
        return complain(error)


if __name__ == "__main__":
    sys.exit(_serve(msgspec.json.decode(sys.stdin.buffer.read(), type=Plan)))
