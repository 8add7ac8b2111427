"""A chunk's staged pieces as a rule takes them: in one codec, and in an order that their content sets."""

from itertools import groupby
from operator import itemgetter

import numpy as np

from ....protocol.codecs import Codec, Raw, Terms
from ....protocol.frames import codec_of, digest
from ....protocol.layout import Array
from .staging import Source

_SORT_PREFIX_BYTES = 64
_RAW = Raw()


def terms_of(sources: list[Source]) -> Terms:
    return ((source.read(), source.share) for source in by_content(sources))


def in_one_codec(sources: list[Source], usual: Codec, like: Array) -> tuple[Codec, Terms]:
    """A rule takes one codec, so a round that mixes several is decoded for it."""
    if len({source.piece.codec for source in sources}) == 1:
        return codec_of(sources[0].piece, usual), terms_of(sources)

    def decoded(source: Source) -> Array:
        values = np.empty_like(like)
        codec_of(source.piece, usual).decode(source.read(), values)
        return values.view(np.uint8)

    return _RAW, ((decoded(source), source.share) for source in by_content(sources))


def by_content(sources: list[Source]) -> list[Source]:
    """Float addition depends on order. This order depends on neither arrival, ids nor shards."""
    if len(sources) == 1:
        return sources
    keyed = [((source.share, source.read(_SORT_PREFIX_BYTES).tobytes()), source) for source in sources]
    keyed.sort(key=itemgetter(0))
    ordered: list[Source] = []
    for _, pairs in groupby(keyed, itemgetter(0)):
        tied = [source for _, source in pairs]
        ordered += tied if len(tied) == 1 else sorted(tied, key=lambda source: digest(source.read()))
    return ordered
