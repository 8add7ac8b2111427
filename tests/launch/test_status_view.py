import io
import math

import pytest
from rich.console import Console
from support.statuses import HOSTILE, status_of, worker_status

from syncline.launch.status_view import loss_curve, render
from syncline.launch.terminal import show_bytes, show_duration
from syncline.protocol.status import OutsizedStatus, PlanStatus, TransferStatus


def shown(status, width=200, **options):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(render(status, console, **options))
    return console.file.getvalue()


def squeezed(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_the_view_gives_each_state_worker_and_shard_its_figures():
    status = status_of([worker_status(0)], blocker="waiting up to 9 s for rank 0 on box")
    lines = squeezed(shown(status, width=80, timers=True))
    assert {
        "broker up 2 min 5 s durable",
        "tcp://10.0.0.2:7700 1 DOWN 30 B 40 B",
        "shard 1 - - - - 5.0 100% -",
        "model version 42 loss 0.3125 5,376 samples rounds, diloco, q4 992 kB",
        "rank 0 on box working 1,234 25% 1.5 MB 1 MB 0.5 s ago",
        "rank 0 on box 3.0 75% - - 1.0 25% - -",
        "waiting up to 9 s for rank 0 on box",
    } <= set(lines)


def test_the_view_shows_a_long_transfer_also_before_its_state_exists():
    status = status_of([])
    status.states = []
    status.transfers = [TransferStatus("model", "downloading", 100_000_000, 500_000_000, 10_000_000, HOSTILE)]
    text = shown(status)
    assert "downloading, 100 MB of 500 MB at 10 MB/s, about 40.0 s left" in text
    assert "No worker" not in text and text.replace("\n", "").isprintable()


def test_the_view_says_what_auto_chose_what_limits_it_and_how_much_time_is_training():
    workers = [worker_status(0), worker_status(1, HOSTILE)]
    workers[0].training_share = 0.97
    plan = PlanStatus(0.62, 12.4, 4, True, "the links", [HOSTILE])
    text = shown(status_of(workers, auto=plan))
    assert (
        "auto every 0.6 s (12 steps), 4 fragments limited by the links training 97% of the time"
        in squeezed(text)
    )
    assert "too slow to wait for: " in text and text.replace("\n", "").isprintable()


def test_the_view_has_logged_values_and_outsized_deltas_and_their_names_stay_text():
    outsized = [OutsizedStatus("rank 1", 1200, 31_416.0, True, 3), OutsizedStatus(HOSTILE, 7, 12.0, False, 1)]
    text = shown(status_of([], logged={"val_loss": 0.4, HOSTILE: 1.0}, outsized=outsized), width=200)
    assert (
        "outsized delta of rank 1: 3.14e+04 times the usual size, refused after version 1,200; 3 in all"
        in text
    )
    assert ":smile:: 12 times the usual size, merged after version 7\n" in text
    assert "logged   val_loss 0.4   \\x1b[2J[bold]" in text
    assert text.replace("\n", "").isprintable()


def test_a_narrow_terminal_loses_columns_and_keeps_a_worker_on_one_line():
    lines = squeezed(shown(status_of([worker_status(0)]), width=50, timers=True))
    assert {"rank 0 on box working 1,234 25%", "rank 0 on box 3.0 75% - - 1.0 25%"} <= set(lines)


def test_names_cannot_move_the_cursor_forge_a_line_or_act_as_markup():
    text = shown(status_of([worker_status(0, HOSTILE)], name=HOSTILE, blocker=HOSTILE), timers=True)
    assert text.replace("\n", "").isprintable()
    assert text.count(r'\x1b[2J[bold]"a\b"\n\x9b\u202e:smile:') == 4


def test_a_live_view_of_a_crowd_starts_with_those_awaited():
    status = status_of([worker_status(rank) for rank in range(1000)], waiting_for=["rank 900 on box"])
    live = shown(status, live=True)
    assert live.index("rank 900 ") < live.index("rank 0 ") < live.index("and 984 more workers")
    assert "rank 999 " in shown(status)


def test_the_curve_falls_with_the_loss():
    assert loss_curve([(7, 6.0), (8, 5.0), (9, math.nan), (10, 2.0), (11, 1.0)], columns=12, blocks=" #") == [
        "         6 ###",
        "           ######",
        "      loss ######",
        "           ######",
        "           #########",
        "         1 ############",
        "           version 7 11",
    ]


@pytest.mark.parametrize(
    ("losses", "lines"),
    [([], 0), ([1.0], 0), ([0.0, 0.0], 7), ([-1e308, 1e308, math.inf], 0), ([-3, 1e30], 7)],
)
def test_odd_losses_do_not_break_the_curve(losses, lines):
    assert len(loss_curve(list(enumerate(losses)), columns=20)) == lines


def test_figures_round_into_the_next_unit():
    assert [show_bytes(count) for count in (0, 999, 999_500, 2.5e15)] == [
        "0 B",
        "999 B",
        "1 MB",
        "2,500.0 TB",
    ]
    assert [show_duration(seconds) for seconds in (59.9, 59.99, 3599.9)] == [
        "59.9 s",
        "1 min 0 s",
        "1 h 0 min",
    ]


def test_a_shard_that_only_its_leader_reaches_is_not_shown_as_up():
    status = status_of([worker_status(0)])
    for shard in status.shards:
        shard.unreached_by = ["a", "b", "c", HOSTILE, "e", "f"]
    text = shown(status)
    assert {"tcp://10.0.0.1:7700 0 UNREACHED 10 B 20 B", "tcp://10.0.0.2:7700 1 DOWN 30 B 40 B"} <= set(
        squeezed(text)
    )
    (line,) = [line for line in squeezed(text) if "cannot be reached" in line]
    assert line.startswith("shard 0 at tcp://10.0.0.1:7700 cannot be reached by a, b, c, ")
    assert line.endswith(" and 2 more")
    assert "\x1b" not in text
