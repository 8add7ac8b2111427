"""The merge under `iso`, which steps a whole band at once, and counts the band's rounds."""

import numpy as np

from ....protocol.codecs import Codec
from ....protocol.frames import batches, elements_in
from ....protocol.kernels import singular
from ....protocol.layout import Array, Tensor
from ....protocol.messages import Form, Piece
from ....protocol.scratch import scratch
from ....runtime.rules import Iso, add_matrix_step, add_remainders, in_round
from .staging import Source
from .terms import in_one_codec, terms_of

Chunks = list[tuple[Piece, list[Source]]]  # of one band, in order


def band_batches(pieces: list[Piece], tensors: list[Tensor]) -> list[list[Piece]]:
    """About a frame's worth of pieces each, but never a part of a band."""
    bands: dict[tuple[int, int], list[Piece]] = {}
    for piece in pieces:
        bands.setdefault(band_of(piece, tensors), []).append(piece)
    wholes = (
        Piece(*band, band[1] + elements_in(own), Form.VALUE, sum(piece.size for piece in own))
        for band, own in bands.items()
    )
    return [
        [piece for band in batch for piece in bands[band.tensor, band.start]] for batch in batches(wholes)
    ]


def band_of(piece: Piece, tensors: list[Tensor]) -> tuple[int, int]:
    """Its tensor, and where its band starts."""
    return piece.tensor, piece.start - piece.start % tensors[piece.tensor].band_size


def step_band(
    rule: Iso, usual: Codec, tensor: Tensor, chunks: Chunks, rounds: Array, velocity: Array, change: Array
) -> None:
    """The arrays are the band's own. `rounds` has one element, which a band without deltas keeps."""
    before = int(rounds[0])
    origin = chunks[0][0].start - chunks[0][0].start % tensor.band_size
    mean = None
    for piece, sources in chunks:
        own = slice(piece.start - origin, piece.stop - origin)
        if late := [source for source in sources if source.piece.form is Form.REMAINDER]:
            add_remainders(in_round(rule, before), terms_of(late), len(late), [velocity[own]], change[own])
        deltas = [source for source in sources if source.piece.form is Form.DELTA]
        if last := [source for source in deltas if source.closing]:
            codec, terms = in_one_codec(last, usual, change[own])
            codec.add_sum(terms, len(last), change[own], 1.0)
        if deltas := [source for source in deltas if not source.closing]:
            rounds[0] = before + 1
            codec, terms = in_one_codec(deltas, usual, change[own])
            if not tensor.tile:
                in_round(rule, before + 1).step(codec, terms, len(deltas), [velocity[own]], change[own])
                continue
            if mean is None:
                mean = scratch("band", len(change), change.dtype)
                mean.fill(0)
            mean[own] = codec.sum(terms, change[own])
    if tensor.tile and mean is not None:
        matrices = (np.reshape(array, (-1, tensor.row_size)) for array in (mean, velocity, change))
        add_matrix_step(rule, before + 1, tensor.tile[1], *matrices)


def work_bytes(tensor: Tensor) -> int:
    """What a thread needs to step one of a matrix's bands."""
    if not tensor.tile:
        return 0
    rows, columns = tensor.tile
    return (tensor.band_size + rows * columns) * tensor.master.itemsize + singular.work_bytes(rows, columns)
