"""Damage to bytes, and damage to a message's fields that leaves it valid msgpack."""

import math

import msgspec

SMALL = [None, True, False, -1, 0, 1, 2, 3, 7, 12, 0.5, -1.0, 1e30, math.nan, math.inf, "", "x", "\x1b[2J"]
SMALL += [b"", b"\xff" * 8, bytes(8), [], [0], [0, 0], {}, {"": 0}, {0: b""}]
SMALL += ["worker", "observer", "publisher", "data", "shard", "async", "median", "topk", "bool", "bfloat16"]
HUGE = [2**31, 2**32, 2**53, 2**62, 2**63 - 1, 2**63, 2**64 - 1, -(2**63), 1e308, "x" * 5000, [1] * 70]
HUGE += [[0, 2**62], [2**62, 0], [0, 2**62, 2**62]]
# msgpack headers that promise gigabytes, and nesting without end.
_BOMBS = [bytes([kind]) + b"\xff" * 4 for kind in (0xC6, 0xC9, 0xDB, 0xDD, 0xDF)]
_BOMBS += [b"\x91" * 100_000, b"\x81\xa1a" * 30_000, b"\xdd\x00\x01\x00\x00" * 500]


def damaged(random, data):
    data = bytearray(data)
    for _ in range(random.randint(1, 3)):
        at, span = random.randrange(len(data) + 1), random.randint(1, 16)
        match random.randrange(6):
            case 0 if at < len(data):
                data[at] ^= 1 << random.randrange(8)
            case 1:
                data[at : at + span] = random.randbytes(span)
            case 2:
                del data[at : at + span]
            case 3:
                del data[at:]
            case 4:
                data[at:at] = random.choice(_BOMBS)
            case _:
                data[at : at + span] = random.choice([b"\x00", b"\xff"]) * span
    return bytes(data)


def _slots(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from _slots(node[key])


def altered(random, frame, values):
    """Change, drop or repeat a field or two. New contents come from `values`, or from the message itself."""
    message = msgspec.msgpack.decode(frame)
    for _ in range(random.choice([1, 1, 2])):
        slots = [(node, key) for node, key in _slots(message) if key != "type"]
        if not slots:
            break
        (node, key), (other, other_key) = random.choice(slots), random.choice(slots)
        old, kind = node[key], random.randrange(8)
        if kind == 0:
            del node[key]
        elif kind == 1 and isinstance(node, list):
            node.insert(key, _copy(old))
        elif kind == 2:
            node[key] = _copy(other[other_key])
        elif isinstance(old, bytes) and kind < 6:
            node[key] = damaged(random, old)[: len(old)].ljust(len(old), b"\0")
        elif type(old) is int and 0 <= old < 2**63 and kind < 5:
            node[key] = old + random.choice([-1, 1])
        else:
            alike = [value for value in values if type(value) is type(old)]
            node[key] = _copy(random.choice(alike if alike and kind < 7 else values))
    return msgspec.msgpack.encode(message)


def _copy(value):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(value))
