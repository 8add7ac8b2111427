"""A broker's status, laid out for a terminal. Names come from workers, so all text goes through `_text`."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from ..protocol.status import OutsizedStatus, PlanStatus, StateStatus, Status, WorkerStatus
from ..protocol.text import printable
from ..runtime.stopwatch import PHASES
from .terminal import show_bytes, show_duration

CURVE_ROWS = 6
CURVE_COLUMNS = 64
LIVE_WORKERS = 16
KEPT_SHOWN = 10
NAME_COLUMNS = 16  # the least room for names
PIPE_WIDTH = 400  # a pipe has no edge, so nothing should be folded for it


def make_console(stderr: bool = False) -> Console:
    # Under NO_COLOR, rich by itself would still send bold and dim.
    console = Console(stderr=stderr, color_system=None if os.environ.get("NO_COLOR") else "auto")
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    return console


def render(status: Status, console: Console, *, timers: bool = False, live: bool = False) -> RenderableType:
    """`live` adds the loss curves, and lists only the first workers of a crowd."""
    facts = [f"up {show_duration(status.uptime)}", "durable" if status.durable else "in memory only"]
    if status.stopping:
        facts.append("stopping")
    parts: list[RenderableType] = [_title("broker", facts)]
    if len(status.shards) > 1:
        parts.append(_shard_table(status))
    for shard in status.shards:
        if shard.up and shard.unreached_by:
            place = f"shard {shard.index} at {shard.address}"
            parts.append(_text(f"{place} cannot be reached by {_some(shard.unreached_by)}", "bold red"))
    if timers:
        shards = [(f"shard {shard.index}", shard.timers) for shard in status.shards if shard.index]
        parts.append(timer_table([("broker", status.timers), *shards]))
    for state in status.states:
        parts += [Text(), *_state(state, console, timers, live)]
    if status.transfers:
        parts.append(Text())
        for each in status.transfers[: LIVE_WORKERS if live else None]:
            parts.append(_title(each.state, [each.worker, each.in_words()]))
    elif not status.states:
        parts += [Text(), Text("No worker has opened a state yet.")]
    return Group(*parts)


def timer_table(rows: Iterable[tuple[str, Mapping[str, float]]]) -> Table:
    """Seconds and share per phase."""
    table = _table(["seconds, share"], PHASES)
    for name, seconds in rows:
        total = sum(seconds.values()) or math.inf
        spent = (seconds.get(phase, 0.0) for phase in PHASES)
        table.add_row(_text(name), *(f"{each:.1f} {each / total:4.0%}" if each else "-" for each in spent))
    return table


def loss_curve(losses: Sequence[tuple[int, float]], columns: int, blocks: str = " ▁▂▃▄▅▆▇█") -> list[str]:
    """An area chart; a column shows the mean of its versions."""
    points = [(version, loss) for version, loss in losses if abs(loss) < 1e300]  # drops NaN too
    if len(points) < 2:
        return []
    edges = [len(points) * column // columns for column in range(columns + 1)]
    means = [
        fmean(loss for _, loss in points[start : max(stop, start + 1)]) for start, stop in pairwise(edges)
    ]
    low = min(means)
    high = max(means)
    steps = len(blocks) - 1
    heights = [1 + round((mean - low) / (high - low or 1) * (CURVE_ROWS * steps - 1)) for mean in means]
    labels = {CURVE_ROWS - 1: f"{high:.4g}", CURVE_ROWS // 2: "loss", 0: f"{low:.4g}"}
    lines = [
        f"{labels.get(row, ''):>10} " + "".join(blocks[min(max(h - row * steps, 0), steps)] for h in heights)
        for row in reversed(range(CURVE_ROWS))
    ]
    first = f"version {points[0][0]}"
    return [*map(str.rstrip, lines), f"{'':11}{first} {points[-1][0]:>{max(1, columns - len(first) - 1)}}"]


def _state(state: StateStatus, console: Console, timers: bool, live: bool) -> Iterator[RenderableType]:
    facts = [f"version {state.version:,}"]
    if state.loss is not None:
        facts.append(f"loss {state.loss:.4g}")
    if state.weight:
        facts.append(f"{state.weight:,.0f} samples")
    facts += [f"{state.mode}, {state.rule}, {state.codec}", show_bytes(state.bytes)]
    yield _title(state.name, facts)
    if state.logged:
        yield _title("logged", [f"{name} {value:.4g}" for name, value in state.logged.items()])
    if state.kept:
        yield _kept(state)
    if state.keeping_problem:
        yield _text(f"new versions are not kept: {state.keeping_problem}", "bold red")
    if state.auto:
        yield from _plan(state.auto, state.workers)
    yield from map(_outsized, state.outsized)
    if live:
        columns = max(16, min(CURVE_COLUMNS, console.width - 12))
        blocks = " .#" if console.options.ascii_only else " ▁▂▃▄▅▆▇█"
        for line in loss_curve(state.losses, columns, blocks):
            yield Text.assemble((line[:11], "dim"), (line[11:], "cyan"), no_wrap=True)
    awaited = set(state.waiting_for)
    workers = sorted(state.workers, key=lambda worker: (worker.rank, worker.name))
    if live and len(workers) > LIVE_WORKERS:
        workers = sorted(workers, key=lambda worker: worker.name not in awaited)[:LIVE_WORKERS]
    if workers:
        yield _worker_table(workers, awaited)
    if len(workers) < len(state.workers):
        yield Text(f"and {len(state.workers) - len(workers):,} more workers", "dim")
    if timers and workers:
        yield timer_table((worker.name, worker.timers) for worker in workers)
    # Last, because it comes and goes, and the lines above should keep still.
    if state.blocker:
        yield _text(state.blocker, "yellow")


def _kept(state: StateStatus) -> Text:
    """Without separators in a number, so that it can be copied into a command."""
    numbers = list(map(str, state.kept))
    shown = numbers if len(numbers) <= KEPT_SHOWN else [numbers[0], "...", *numbers[2 - KEPT_SHOWN :]]
    return _title("kept", [f"versions {', '.join(shown)}", f"{show_bytes(state.kept_bytes)} on disk"])


def _plan(plan: PlanStatus, workers: list[WorkerStatus]) -> Iterator[Text]:
    how = f"{plan.fragments} fragments" if plan.fragments > 1 else "overlap" if plan.overlap else "no overlap"
    facts = [
        f"every {show_duration(plan.interval)} ({plan.steps:,.0f} steps), {how}",
        f"limited by {plan.limit}",
    ]
    if shares := [worker.training_share for worker in workers if worker.name not in plan.behind]:
        facts.append(f"training {fmean(shares):.0%} of the time")
    yield _title("auto", facts)
    if plan.behind:
        yield _text(f"too slow to wait for: {_some(plan.behind)}", "yellow")


def _outsized(found: OutsizedStatus) -> Text:
    fate = "refused" if found.refused else "merged"
    size = f"{found.times:.3g} times the usual size"
    more = f"; {found.count:,} in all" if found.count > 1 else ""
    return _text(
        f"outsized delta of {found.worker}: {size}, {fate} after version {found.version:,}{more}", "bold red"
    )


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _worker_table(workers: list[WorkerStatus], awaited: set[str]) -> Table:
    table = _table(["worker", "activity"], ["samples/s", "waiting", "sent", "received", "heard"])
    for worker in workers:
        table.add_row(
            _text(worker.name, "yellow" if worker.name in awaited else ""),
            _text(worker.activity),
            f"{worker.samples_per_second:,.{0 if worker.samples_per_second >= 100 else 1}f}",
            f"{worker.waiting_share:.0%}",
            show_bytes(worker.bytes_sent),
            show_bytes(worker.bytes_received),
            f"{show_duration(worker.last_heard)} ago",
        )
    return table


def _shard_table(status: Status) -> Table:
    table = _table(["address", "shard", "link", "host"], ["sent", "received"])
    for shard in status.shards:
        trouble = "DOWN" if not shard.up else "UNREACHED" if shard.unreached_by else None
        link = Text(trouble, "bold red") if trouble else Text("up")
        traffic = show_bytes(shard.bytes_sent), show_bytes(shard.bytes_received)
        table.add_row(_text(shard.address), str(shard.index), link, _text(shard.host), *traffic)
    return table


class _Table(Table):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """A narrow terminal loses the last columns whole, since a figure cut short would mislead."""
        widths = [2 + max(map(len, map(str, [each.header, *each.cells]))) for each in self.columns[1:]]
        while widths and NAME_COLUMNS + sum(widths) > options.max_width:
            del widths[-1], self.columns[-1]
        return super().__rich_console__(console, options)


def _table(words: Sequence[str], numbers: Sequence[str]) -> Table:
    """The first column holds names, and folds a long one."""
    table = _Table(box=None, pad_edge=False, header_style="dim")
    table.add_column(words[0], overflow="fold")
    for heading in [*words[1:], *numbers]:
        table.add_column(heading, justify="right" if heading in numbers else "left", no_wrap=True)
    return table


def _title(name: str, facts: list[str]) -> Text:
    return Text("   ").join([_text(name, "bold"), *map(_text, facts)])


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
