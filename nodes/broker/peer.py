"""The broker's end of one connection."""

from collections.abc import Hashable
from dataclasses import dataclass

from ...protocol.messages import Hello
from ...runtime.net.channel import Channel


@dataclass(eq=False)
class Peer:
    route: Hashable
    hello: Hello
    channel: Channel
    heard: float
    gone: bool = False
