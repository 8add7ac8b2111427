"""Text and numbers on their way to a terminal."""

import sys

from ..protocol.errors import Error, UsageError


def complain(error: Error) -> int:
    """Print an error, and return its exit code."""
    print(f"syncline: {error}", file=sys.stderr)
    return 2 if isinstance(error, UsageError) else 1


def show_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def show_duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
