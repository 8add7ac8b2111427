"""What a worker of `join` needs besides its model, and from which size it turns to temporary files."""

from ...protocol.codecs import Q8, Q16

LARGE_BYTES = 512 << 20  # of a state. Beyond it, only the base and what travels are in memory
HANDOVER_BYTES = 64 << 20  # of remainders in one push, whose frames are kept until its verdict


def is_large(state_bytes: int) -> bool:
    return state_bytes > LARGE_BYTES


def peak_bytes(state_bytes: int) -> int:
    """Under `auto`, whose widest codec is q8."""
    travelling = 2 * Q8().size(state_bytes // 4, "float32")  # a delta and its patch
    in_memory = 0 if is_large(state_bytes) else _aside_bytes(state_bytes)
    return state_bytes + travelling + in_memory + min(state_bytes, HANDOVER_BYTES)


def temporary_bytes(state_bytes: int) -> int:
    return _aside_bytes(state_bytes) if is_large(state_bytes) else 0


def _aside_bytes(state_bytes: int) -> int:
    """The remainder's copies before and after a sync, and what a copy on its way to disk still lacks."""
    return 2 * Q16().size(state_bytes // 4, "float32") + state_bytes
