"""What a training loop does with a sampler, without PyTorch."""

from collections import deque
from itertools import islice


def prefetched(sampler, ahead):
    """As a DataLoader with workers: it asks once for each batch that it hands out, even after the end."""
    if not ahead:
        yield from sampler
        return
    batches = iter(sampler)
    queue = deque(filter(None, [next(batches, None) for _ in range(ahead)]))
    while queue:
        queue.extend(islice(batches, 1))
        yield queue.popleft()


def steps_of(sampler, ahead=0, accumulated=1):
    """The indices of each step. The last may have fewer batches."""
    batches = prefetched(sampler, ahead)
    while step := [index for batch in islice(batches, accumulated) for index in batch]:
        yield step
