"""What a round should cost, from the bytes on the busiest link, the round trips and the work per byte."""

from network import PAYLOAD_SHARE, bits_per_second


def wire_bytes(hosts, size, compression):
    """All hosts together. Ring, star and shards are alike: each value is reduced on one host of the n."""
    return (hosts - 1) * size * sum(compression)


def wire_seconds(hosts, reducers, size, compression, rate):
    """The least time for everything to reach its reducer, and then for the result to come back."""
    if not rate:
        return 0.0
    into_reducer = (hosts - 1) / reducers
    out_of_worker = 1 if reducers < hosts else (hosts - 1) / hosts
    busiest = max(into_reducer, out_of_worker) * size * sum(compression)
    return busiest * 8 / (bits_per_second(rate) * PAYLOAD_SHARE)
