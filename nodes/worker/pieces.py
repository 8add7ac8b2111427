"""Finding a state's tensors by name, and cutting them into each shard's pieces."""

from collections.abc import Mapping

from ...protocol.codecs import Codec
from ...protocol.errors import MismatchError
from ...protocol.frames import encoded_size
from ...protocol.layout import Layout, Tensor
from ...protocol.messages import Form, Piece

Pieces = dict[int, list[Piece]]  # by shard


def chunk_pieces(layout: Layout, forms: Mapping[int, Form], codec: Codec, named: str = "") -> Pieces:
    """Every chunk of the tensors in `forms`. `named` is the codec's name, if it is not the state's."""
    return {
        shard: [
            Piece(
                index,
                start,
                stop,
                forms[index],
                encoded_size(layout.tensors[index], forms[index], stop - start, codec),
                codec=named,
            )
            for index, span in spans.items()
            if index in forms
            for start, stop in layout.tensors[index].chunks(*span)
        ]
        for shard, spans in layout.spans.items()
    }


def tensor_named(state: str, layout: Layout, name: str) -> Tensor:
    if name not in layout.by_name:
        known = ", ".join(map(repr, list(layout.by_name)[:8])) + ", …" * (len(layout.by_name) > 8)
        raise MismatchError(f"State {state!r} has no tensor {name!r}. Use one of its own: {known}.")
    return layout.by_name[name]
