"""What a state lost with a shard. The copy that refills a chunk may be some versions old."""

from collections.abc import Iterable

from .messages import Gap


def chunks_without(version: int, gaps: Iterable[Gap]) -> set[tuple[int, int]]:
    """The chunks, by tensor and start, whose present values do not descend from that version's."""
    ancestors: dict[tuple[int, int], int] = {}  # the newest version of each that is still in question
    for gap in sorted(gaps, key=lambda gap: -gap.until):
        chunk = gap.tensor, gap.start
        if version < gap.until <= ancestors.get(chunk, gap.until):
            ancestors[chunk] = gap.since
    return {chunk for chunk, ancestor in ancestors.items() if ancestor < version}
