"""TCP as the cores meet it: connections that keep order, and that stall, end or fall silent."""

from collections import deque
from functools import partial
from itertools import count

from syncline.runtime.host import Hangup, Progress

_OPEN, _CLOSE = object(), object()
_CONNECT_SECONDS = 3.0


class Network:
    def __init__(self, clock):
        self.clock = clock
        self.listeners = {}  # address -> broker
        self.connections = {}  # used as an ordered set
        self.bytes_per_second = {}  # process name -> the rate of each of its connections
        self.tunnelled = set()  # names whose connections share one queue each way, and so that rate too
        self.tunnels_busy_until = {}  # (name, direction) -> time
        self.tap = lambda pipe, frame: [frame]  # sees each frame sent, and says which travel instead
        self.numbers = count()
        self._apart_until = {}
        self._subscriptions = []

    def dial(self, process, address, on_frame, on_hangup):
        return Connection(self, process, address, on_frame, on_hangup)

    def partition(self, one, other, seconds):
        """Hold all traffic between two names. None stands for everyone."""
        self._apart_until[one, other] = self._apart_until[other, one] = self.clock.now + seconds

    def apart_until(self, one, other):
        if not (apart := self._apart_until):
            return 0.0
        return max(apart.get((one, other), 0.0), apart.get((one, None), 0.0), apart.get((other, None), 0.0))

    def connections_of(self, process):
        return [each for each in self.connections if process in (each.client, each.server)]

    def bury(self, process, silently):
        self.listeners = {place: broker for place, broker in self.listeners.items() if broker is not process}
        for connection in self.connections_of(process):
            pipe = connection.up if process is connection.client else connection.down
            pipe.lose_tail()
            if not silently:
                pipe.put(_CLOSE)

    def subscribe(self, process, on_hint):
        self._subscriptions.append(subscription := _Subscription(process, on_hint))
        return subscription

    def announce(self, broker, frame):
        for subscription in self._subscriptions:
            reachable = self.apart_until(broker.name, subscription.process.name) <= self.clock.now
            if reachable and self.clock.random.random() < 0.8:
                subscription.process.soon("network", partial(subscription.hint, frame))


class _Subscription:
    def __init__(self, process, on_hint):
        self.process, self._on_hint = process, on_hint

    def hint(self, frame):
        if self._on_hint:
            self._on_hint(frame)

    def close(self):
        self._on_hint = None


class Pipe:
    """One direction of a connection."""

    def __init__(self, connection, direction, arrive):
        self.connection, self._arrive = connection, arrive
        self._tunnel = connection.client.name, direction
        self._network, self._clock = connection.network, connection.network.clock
        self._queue = deque()  # (item, its size, when it will have arrived, the rate)
        self._whole_bytes = 0
        self._arrived_bytes = 0
        self._busy_until = 0.0
        self.stalled_until = 0.0
        self.swallows = False

    def send(self, frame):
        for travelling in self._network.tap(self, bytes(frame)):
            self.put(travelling, len(travelling))

    def put(self, item, size=0):
        if not self.swallows:
            self._busy_until = max(self._busy_until, self._clock.now + self._clock.moment("network"))
            name = self.connection.client.name
            tunnels = self._network.tunnels_busy_until if name in self._network.tunnelled else {}
            if rate := self._network.bytes_per_second.get(name, 0):
                self._busy_until = max(self._busy_until, tunnels.get(self._tunnel, 0.0)) + size / rate
                tunnels[self._tunnel] = self._busy_until
            self._queue.append((item, size, self._busy_until, rate))
            self._clock.at(self._busy_until, self._deliver)

    def arrived_bytes(self):
        """With as much of the first frame in the queue as its rate has brought."""
        if self._queue and self._held_until() <= self._clock.now:
            _, size, due, rate = self._queue[0]
            part = min(size, int(size - (due - self._clock.now) * rate)) if rate else 0
            self._arrived_bytes = max(self._arrived_bytes, self._whole_bytes + part)
        return max(self._arrived_bytes, self._whole_bytes)

    def lose_tail(self):
        for _ in range(self._clock.random.randint(0, len(self._queue))):
            self._queue.pop()
            self._clock.fired["lost tail"] += 1

    def _held_until(self):
        return max(self.stalled_until, self._network.apart_until(*self.connection.names))

    def _deliver(self):
        if (held_until := self._held_until()) > self._clock.now:
            self._clock.at(held_until, self._deliver)
        elif self._queue:
            item, size, _, _ = self._queue.popleft()
            self._whole_bytes += size
            self._arrive(item)


class Connection:
    """The dialler's `Wire`, and the broker's route."""

    def __init__(self, network, client, address, on_frame, on_hangup):
        self.network, self.client, self.address = network, client, address
        self.names = client.name, address.removeprefix("tcp://").partition(":")[0]
        self.server, self.number = None, next(network.numbers)
        self._on_frame, self._on_hangup = on_frame, on_hangup
        self._client_closed = self.server_closed = False
        self.up = Pipe(self, "up", self._reach_server)
        self.down = Pipe(self, "down", self._reach_client)
        network.connections[self] = None
        self.up.put(_OPEN)
        client.call_at(network.clock.now + _CONNECT_SECONDS, self._time_out)

    def send(self, frame):
        if not self._client_closed:
            self.up.send(frame)

    def progress(self):
        return self._progress(self.down, self.up)

    def progress_at_server(self):
        return self._progress(self.up, self.down)

    def _progress(self, inward, outward):
        """A tunnel takes all that is sent at once, so only what arrives shows that it moves."""
        tunnelled = self.client.name in self.network.tunnelled
        return Progress(inward.arrived_bytes(), 0 if tunnelled else outward.arrived_bytes())

    def close(self):
        self._client_closed = True
        self.network.connections.pop(self, None)
        self.up.put(_CLOSE)

    def cut(self):
        """Both ends learn of it, after losing some of what was on its way."""
        for pipe in (self.up, self.down):
            pipe.lose_tail()
            pipe.put(_CLOSE)
            pipe.swallows = True

    def _time_out(self):
        if self.server is None:
            self.server_closed = True
            self._hang_up(Hangup.SILENT)

    def _hang_up(self, why):
        if not self._client_closed:
            self._on_hangup(why)

    def _reach_server(self, item):
        if self.server_closed:
            return
        if item is _OPEN:
            self.server = self.network.listeners.get(self.address)
            if self.server is None:
                self.server_closed = True
                self.client.soon("network", partial(self._hang_up, Hangup.REFUSED))
        elif item is _CLOSE:
            self.server_closed = True
        elif self.server.alive:
            self.network.clock.fired["frame of an old connection"] += self._client_closed
            self.server.enter(partial(self.server.core.receive, self, memoryview(item)))
        elif self.address in self.network.listeners:
            self.down.put(_CLOSE)  # the machine is back, and knows nothing of this connection

    def _reach_client(self, item):
        self.client.enter(partial(self._read, item))

    def _read(self, item):
        if item is _CLOSE:
            self._hang_up(Hangup.CLOSED)
        elif not self._client_closed:
            self._on_frame(memoryview(item))
