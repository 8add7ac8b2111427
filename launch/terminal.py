"""Text and numbers on their way to a terminal."""

import sys

from ..protocol.errors import Error, UsageError
from ..protocol.units import show_bytes as show_bytes
from ..protocol.units import show_duration as show_duration


def complain(error: Error) -> int:
    """Print an error, and return its exit code."""
    print(f"syncline: {error}", file=sys.stderr)
    return 2 if isinstance(error, UsageError) else 1
