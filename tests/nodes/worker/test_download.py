import pytest

from syncline.nodes.worker.download import Download
from syncline.protocol.messages import Begin, Patch


class Discarding(Download):
    def _take(self, shard, patch):
        pass


def patch(last):
    return Patch(state=1, version=2, part=int(last), last=last, pieces=[], data=memoryview(b""))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_shard_that_missed_an_entry_does_not_end_a_download_in_the_middle_of_a_patch(order):
    download = Discarding(range(2), version=1)
    for shard in order:
        download.begin(shard, Begin(request=1, state=1, sender=1, version=2 - shard, weight=0.0))
        if shard == 0:
            assert download.accept(0, patch(last=False))
    assert not download.complete

    download.restart()
    for shard in order:
        download.begin(shard, Begin(request=2, state=1, sender=1, version=2, weight=0.0))
        assert download.accept(shard, patch(last=False)) and download.accept(shard, patch(last=True))
    assert download.complete and download.version == 2
