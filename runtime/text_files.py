"""The small files that people type or pass on: hostfiles, invites and key files."""

import json
import os

from ..protocol.errors import UsageError

MAX_BYTES = 1 << 20
UNREADABLE = "\N{REPLACEMENT CHARACTER}"


def read_text(path: str | os.PathLike[str], called: str) -> str:
    """The text of a file in any form of Unicode. Errors name it as `called`.

    Other bytes become UNREADABLE, which is harmless in a comment and which no parser may accept elsewhere.
    """
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {called}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"Cannot read {called}: it is over {MAX_BYTES:,} bytes. Is it the right file?")
    return data.decode(json.detect_encoding(data), "replace")
