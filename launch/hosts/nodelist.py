"""Slurm's way to write many names: node[01-04,07], rack[1-2]-gpu[1-8]."""

import re
from itertools import product
from math import prod

from ...protocol.errors import UsageError

MAX_NAMES = 10_000  # that the ranges of one hostfile or flag stand for
BRACKET = re.compile(r"\[([^][:]*)\]")  # with a colon, it would hold an IPv6 address


def expand(pattern: str, room: int) -> list[str]:
    """The names in Slurm's order. More than `room` are refused before any is made."""
    parts = BRACKET.split(pattern)
    brackets = [[_numbers(text, pattern) for text in inside.split(",")] for inside in parts[1::2]]
    if brackets and prod(sum(len(numbers) for numbers, _ in ranges) for ranges in brackets) > room:
        raise UsageError(f"ranges may stand for {MAX_NAMES:,} hosts in all, and {pattern!r} goes past that.")
    choices = [[text] for text in parts]
    choices[1::2] = [[f"{n:0{width}}" for numbers, width in ranges for n in numbers] for ranges in brackets]
    return list(map("".join, product(*choices)))


def _numbers(text: str, pattern: str) -> tuple[range, int]:
    """With the width to pad them to, which is that of the first."""
    match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", text)
    if not match or not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise UsageError(f"cannot read the range {text!r} in {pattern!r}. Write it like node[01-04,07].")
    return numbers, len(match[1])
