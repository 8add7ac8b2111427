"""Find out at which addresses a broker that is running can be reached. Only it can finish the handshake."""

import queue
import threading
import time
from contextlib import suppress

import zmq

from ...runtime.net.addresses import tcp_address
from ...runtime.net.dialling import secure
from ...runtime.net.keys import Credentials, parse_target
from ...runtime.net.sockets import Context, make_socket, next_event
from .messages import Knock
from .probe import PROBE_SECONDS, resolve

# A handshake may queue behind a round's traffic.
KNOCK_SECONDS = 15.0
# How much longer the other names get once one has answered.
LATE_ANSWER_SECONDS = 1.0
_OUTCOMES = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED


def knock(order: Knock) -> list[str]:
    names = order.names
    credentials = parse_target(order.invite).credentials
    answers: queue.SimpleQueue[tuple[str, list[str]]] = queue.SimpleQueue()

    def try_name(name: str) -> None:
        numbers = resolve(name)
        answers.put(
            (name, [each for each in numbers if _answers(tcp_address(each, order.port), credentials)])
        )

    for name in set(names):  # daemons, so that a silent name server cannot keep the process from ending
        threading.Thread(target=try_name, args=[name], daemon=True).start()
    found: dict[str, list[str]] = {}
    deadline = time.monotonic() + KNOCK_SECONDS
    with suppress(queue.Empty):
        while found.keys() != set(names):
            name, numbers = answers.get(timeout=max(deadline - time.monotonic(), 0))
            found[name] = numbers
            if numbers:
                deadline = min(deadline, time.monotonic() + LATE_ANSWER_SECONDS)
    return list(dict.fromkeys(number for name in names for number in found.get(name, [])))


def _answers(address: str, credentials: Credentials | None) -> bool:
    context: Context = zmq.Context()
    try:
        socket = make_socket(context, zmq.DEALER, address, 4096)
        socket.reconnect_ivl = -1
        socket.connect_timeout = int(PROBE_SECONDS * 1000)
        secure(socket, credentials)
        events = socket.get_monitor_socket(_OUTCOMES)
        socket.connect(address)
        is_over = events.poll(int(KNOCK_SECONDS * 1000))
        return bool(is_over) and next_event(events)[0] == zmq.EVENT_HANDSHAKE_SUCCEEDED
    finally:
        context.destroy(linger=0)
