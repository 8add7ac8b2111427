"""Keeps a group's ranks from being given to another, for as long as a connection to the broker lasts."""

import hashlib
import os
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ...protocol.claim import Claim
from .environment import GPU_LISTS

if TYPE_CHECKING:
    from ...nodes.worker.thread import ClientThread

BROKER_SECONDS = 10.0


class ClaimHolder:
    """Its client dials again by itself after a break, and brings the claim in each `Hello`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._client: ClientThread | None = None
        self._closed = False

    def hold(self, invite: str, claim: Claim) -> Claim | None:
        """Waits for the broker only if the ranks are open. None is from a broker too old to grant any."""
        from ...nodes.worker.thread import ClientThread

        with self._lock:
            if self._closed:
                return None
            self._client = client = ClientThread(invite, None, BROKER_SECONDS, claim)
            client.start().result()
        if claim.first_rank is not None:
            return claim
        client.block(client.core.links.connected())
        granted = client.core.links.welcome.claim if client.core.links.welcome else None
        if granted:  # the next Hello asks for the same
            claim.run = granted.run
            claim.first_local_ranks = granted.first_local_ranks
            claim.first_rank = granted.first_rank
        return granted

    def close(self) -> None:
        with self._lock, suppress(TimeoutError):
            self._closed = True
            if self._client:
                self._client.close().result(2)


def machine_id() -> str:
    """The same for agents that see the same GPUs under the same numbers. Two hosts may share a name."""
    boot = b""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    views = [os.environ.get(name) for name in (*GPU_LISTS, "NVIDIA_VISIBLE_DEVICES", "SLURM_JOB_ID")]
    return hashlib.sha256(ascii([socket.gethostname(), boot, views]).encode()).hexdigest()[:16]
