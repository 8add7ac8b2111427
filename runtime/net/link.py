"""The dialling end of a connection, which comes back by itself."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Protocol

from ...protocol.errors import AuthenticationError, Error, ProtocolError, error_named
from ...protocol.frames import Frame, decode
from ...protocol.messages import REVISION, Bye, Hello, Message, Ping, Welcome
from ..host import Hangup, Host, Wire
from .channel import Channel, Traffic

_DENIALS = 3  # a broker that dies in mid-handshake looks like one denial

Locate = Callable[[str], str]  # from the address last dialled to the one to dial now


class LinkOwner(Protocol):
    def link_up(self, link: "Link") -> None: ...

    def link_down(self, link: "Link", fatal: Error | None) -> None: ...

    def link_message(self, link: "Link", message: Message) -> None: ...


class LinkState(Enum):
    GREETING = auto()  # a wire is dialled, and carries only Hello and pings until the Welcome
    UP = auto()  # the wire carries the owner's messages
    RESTING = auto()  # no wire; the next dial is planned
    CLOSED = auto()  # no wire, for good: the owner closed it, or dialling again cannot help


class Link:
    """Dials one broker until it is closed, each time with a new wire and a new channel.

    It has both while GREETING or UP, and neither otherwise. Messages reach the owner only between a `link_up`
    and the next `link_down`, in order and with none missing. `welcome` and `hangup` outlive the wire that
    they describe. Before each dial, `locate` may say that the broker has moved.
    """

    def __init__(
        self,
        host: Host,
        owner: LinkOwner,
        address: str,
        hello: Callable[[str], Hello],
        traffic: Traffic,
        locate: Locate | None = None,
    ) -> None:
        self._host = host
        self._owner = owner
        self._hello = hello
        self._traffic = traffic
        self._locate = locate
        self.address = address
        self._state = LinkState.RESTING
        self.welcome: Welcome | None = None
        self.hangup = Hangup.SILENT
        self._wire: Wire | None = None
        self._channel: Channel | None = None
        self._failures = 0  # since it was last up
        self._denials = 0  # in a row
        self._dial()

    @property
    def up(self) -> bool:
        return self._state is LinkState.UP

    @property
    def is_failing(self) -> bool:
        """Down, and not merely on its first dial."""
        return self._failures > 0

    @property
    def delivered(self) -> bool:
        return self._channel is not None and self._channel.delivered

    @property
    def undelivered_bytes(self) -> int:
        return self._channel.undelivered_bytes if self._channel else 0

    @property
    def backlogged(self) -> bool:
        return self._channel is not None and self._channel.backlogged

    def send(self, message: Message) -> None:
        """Dropped while the link is down: the owner sends what still matters when it comes up."""
        if self.up and self._channel:
            self._channel.send(message)

    def send_frame(self, frame: Frame) -> None:
        if self.up and self._channel:
            self._channel.send_frame(frame)

    def beat(self, excused: bool = False) -> None:
        if self._channel and not self._channel.beat(excused):
            self.reset(Hangup.SILENT)

    def move(self, address: str) -> None:
        if address != self.address:
            self.address = address
            self.reset()

    def relocate(self) -> None:
        """For a broker that answers, but may no longer be the one to ask."""
        if self._locate:
            self.move(self._locate(self.address))

    def close(self) -> None:
        self.send(Bye())
        self._hang_up(LinkState.CLOSED)

    def reset(self, hangup: Hangup = Hangup.CLOSED, fatal: Error | None = None) -> None:
        if self._state in (LinkState.RESTING, LinkState.CLOSED):
            return
        self.hangup = hangup
        self._denials = self._denials + 1 if hangup is Hangup.DENIED else 0
        if self._denials >= _DENIALS:
            fatal = AuthenticationError(
                f"The broker at {self.address} refused authentication: the key is wrong or missing, or it "
                "expects none. Use the invite that `syncline invite` prints for this broker."
            )
        self._hang_up(LinkState.RESTING if fatal is None else LinkState.CLOSED)
        if fatal is None:
            self._host.call_at(self._host.now() + min(0.02 * 2 ** min(self._failures, 5), 0.4), self._dial)
            self._failures += 1
        self._owner.link_down(self, fatal)

    def _hang_up(self, state: LinkState) -> None:
        if self._wire:
            self._wire.close()
        self._wire = None
        self._channel = None
        self._state = state

    def _dial(self) -> None:
        if self._state is LinkState.CLOSED:
            return
        if self._locate:
            self.address = self._locate(self.address)
        hello = self._hello(self.address)
        self._wire = self._host.dial(self.address, self._receive, self.reset)
        self._channel = Channel(
            self._wire.send, self._wire.progress, self._traffic, bulk=hello.link == "data"
        )
        self._state = LinkState.GREETING
        self._channel.send(hello)
        self._channel.ping()

    def _receive(self, frame: Frame) -> None:
        assert self._channel, "a closed wire delivers nothing"
        try:
            message = decode(frame)
        except ProtocolError as error:
            return self.reset(fatal=ProtocolError(f"{self.address} is not a syncline broker. {error}"))
        if isinstance(message, Bye):
            self.reset(fatal=error_named(message.error, message.text) if message.error else None)
        elif not self._channel.heard(message, len(frame)):
            self.reset()
        elif isinstance(message, Welcome) and message.revision < REVISION:
            older = f"The broker at {self.address} runs an older syncline. Install the same release on both."
            self.reset(fatal=ProtocolError(older))
        elif isinstance(message, Welcome) and self._state is LinkState.GREETING:
            self._state = LinkState.UP
            self.welcome = message
            self._failures = 0
            self._denials = 0
            self._owner.link_up(self)
        elif self.up and not isinstance(message, Ping):
            self._owner.link_message(self, message)
