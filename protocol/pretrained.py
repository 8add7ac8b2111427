"""What `export` needs, besides a state's tensors, to write a folder that `from_pretrained` loads."""

from msgspec import Struct

from .layout import TensorSpec

MOST_PRETRAINED_BYTES = 1 << 20  # half of the smallest frame


class Pretrained(Struct, omit_defaults=True):
    """A worker's word, which the broker stores unread. It names no file: each text has its own field."""

    config: str = ""
    generation_config: str = ""
    adapter_config: str = ""
    tensors: dict[str, str] = {}  # by its name on disk: a tensor's name in the state
    frozen: dict[str, TensorSpec] = {}  # the same, for those that never travelled
    obstacle: str = ""  # why there can be no such folder, as a clause
