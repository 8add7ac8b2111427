"""Quantities as people write them."""

import re

BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}


def parse_size(text):
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg]?)b?", text.lower())
    size = round(float(match[1]) * BYTES[match[2]]) if match else 0
    if size < 4:
        raise ValueError(f"A size looks like 4kB or 25MB, and holds at least one float32, unlike {text!r}.")
    return size - size % 4


def three_digits(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def show_size(size):
    unit, scale = next(pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 0)) if size >= pair[1])
    return f"{three_digits(size / (scale or 1))} {unit}"


def show_ms(seconds):
    return three_digits(seconds * 1000) if seconds else "–"


def show_rate(rate):
    return rate.replace("mbit", " Mbit/s").replace("gbit", " Gbit/s") if rate else "unshaped"
