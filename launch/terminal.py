"""Text and numbers on their way to a terminal."""

import logging
import sys

from ..protocol.errors import Error, UsageError


def printable(text: str, keep_lines: bool = False) -> str:
    """Spell out control characters, so that a name cannot move the cursor or forge a line."""
    return "".join(
        character if character.isprintable() or (keep_lines and character == "\n") else ascii(character)[1:-1]
        for character in text
    )


def complain(error: Error) -> int:
    """Print an error, and return its exit code."""
    print(f"syncline: {printable(str(error), keep_lines=True)}", file=sys.stderr)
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


class LogFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))
