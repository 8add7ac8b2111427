"""A history as a table, as CSV and as JSON. Its names come from workers, and stay text in each."""

import csv
import json
import math
import re
import time
from collections.abc import Iterator
from typing import TextIO

from rich.cells import cell_len

from ..protocol.history import OWN_COLUMNS, HistoryRow, HistoryRows
from ..protocol.text import printable_apart

Cell = int | float | str | None

# Where a spreadsheet would begin a formula. In some locales it also splits at semicolons, even quoted ones.
_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[\s"]*[=+\-@＝＋－＠'])""")


def _cells(history: HistoryRows, row: HistoryRow) -> dict[str, Cell]:
    samples = round(row.samples, 9)
    own = (
        row.version,
        int(samples) if samples.is_integer() else samples,
        row.loss,
        row.time,
        row.event or None,
    )
    cells: dict[str, Cell] = dict(zip(OWN_COLUMNS, own, strict=True))
    return cells | {history.names[place]: value for place, value in sorted(row.values.items())}


def write_json(history: HistoryRows, out: TextIO) -> None:
    """One array, with a line for each row. json escapes every character that a terminal would obey."""
    rows = (
        {name: None if _is_not_finite(cell) else cell for name, cell in _cells(history, row).items()}
        for row in history.rows
    )
    out.write("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


def _is_not_finite(cell: Cell) -> bool:
    return isinstance(cell, float) and not math.isfinite(cell)


def write_csv(history: HistoryRows, out: TextIO) -> None:
    columns = [*OWN_COLUMNS, *history.names]
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(_FORMULA.sub("'", printable_apart(name)) for name in columns)
    writer.writerows(map(_cells(history, row).get, columns) for row in history.rows)


def write_table(history: HistoryRows, out: TextIO) -> None:
    columns = ["version", "time", "samples", "loss", *history.names]
    columns += ["event"] if any(row.event for row in history.rows) else []
    lines = [list(map(printable_apart, columns))]
    lines += [list(_shown(_cells(history, row), columns)) for row in history.rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = (" " * (width - cell_len(text)) + text for text, width in zip(line, widths, strict=True))
        out.write("  ".join(padded).rstrip() + "\n")


def _shown(cells: dict[str, Cell], columns: list[str]) -> Iterator[str]:
    for column in columns:
        match cells.get(column):
            case None:
                yield ""
            case float(seconds) if column == "time":
                yield time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
            case float(number):
                yield f"{number:.6g}"
            case int(count):
                yield f"{count:,}"
            case str(text):
                yield printable_apart(text)
