"""What is restarted, and how a run ends, on a hand-set clock."""

from syncline.launch.agent.messages import Death
from syncline.launch.run.supervision import (
    Ending,
    HostState,
    Process,
    SupervisedHost,
    Supervision,
    address_for_all,
    retry_seconds,
)

DONE, KILLED = Death(0), Death(-9)


def supervise(workers=2, restarts=2):
    broker = Process("broker", False, restarts)
    ranks = [Process(f"rank {rank}", True, restarts) for rank in range(workers)]
    run = Supervision([broker, *ranks])
    run.listening(broker)
    return run, broker, *ranks


def test_a_run_finishes_with_its_last_worker():
    run, _, a, b = supervise()
    assert not run.died(a, DONE, now=1)
    assert run.ending(now=1) is None
    run.died(b, DONE, now=2)
    assert run.ending(now=2) == Ending(0, "Finished.")


def test_a_killed_process_is_restarted_until_its_budget_is_spent():
    for victim in (1, 2):
        run, process = (parts := supervise())[0], parts[victim]
        assert [run.died(process, KILLED, now) for now in (1, 2, 3)] == [True, True, False]
        assert run.ending(now=3).code == 137
        assert (
            f"{process.label} was killed by SIGKILL. It had used up its restarts (2)" in run.ending(3).reason
        )


def test_a_script_that_fails_again_at_once_is_not_tried_a_third_time():
    run, _, a, _ = supervise(restarts=5)
    assert run.died(a, Death(3, "KeyError: 'x'"), now=1)
    run.started(a, now=1)
    assert not run.died(a, Death(1, "something else"), now=2)
    assert run.ending(now=2).code == 3
    assert "rank 0 exited with code 3 (KeyError: 'x')" in run.ending(now=2).reason


def test_different_errors_hours_apart_only_use_the_budget():
    run, _, a, _ = supervise(restarts=5)
    for hour in (1, 2, 3):
        assert run.died(a, Death(1, f"error {hour}"), now=3600 * hour)
        run.started(a, now=3600 * hour)


def test_the_first_failure_is_the_cause_even_if_another_gives_up_first():
    run, _, a, b = supervise()
    run.died(b, Death(7, "the cause"), now=1)
    run.died(a, Death(1, "an effect"), now=2)
    run.died(a, Death(1, "an effect"), now=3)
    assert run.ending(now=3).code == 7
    assert run.ending(now=3).reason.startswith("The run failed: rank 1 exited with code 7 (the cause). Then")


def test_losing_one_host_does_not_end_the_run():
    for restarts in (0, 2):
        run, _, a, b = supervise(restarts=restarts)
        assert run.lost(a, now=0) == bool(restarts)
        assert run.ending(now=10_000) is None
        run.died(b, DONE, now=10_000)
        assert run.ending(now=10_000) == Ending(0, "Finished without rank 0.")


def test_an_outage_spends_no_restart_and_needs_none():
    for victim in (1, 2):
        run, process = (parts := supervise())[0], parts[victim]
        assert run.died(process, KILLED, now=0)
        for now in range(1, 100):
            run.started(process, now)
            assert run.lost(process, now)
        assert run.died(process, KILLED, now=100)
        assert run.lost(process, now=101)
        assert run.ending(now=101) is None


def kills_borne(lifetimes):
    run, _, a, _ = supervise()
    now = 0
    for kills, seconds in enumerate(lifetimes):
        run.started(a, now)
        now += seconds
        if not run.died(a, KILLED, now):
            return kills
    return len(lifetimes)


def test_ten_healthy_minutes_give_back_one_restart_up_to_the_budget():
    assert kills_borne([600] * 50) == 50
    assert kills_borne([599] * 50) == 2
    assert kills_borne([1, 1, 600, 1, 1]) == 3
    assert kills_borne([1, 1, 86_400, 1, 1, 1]) == 4


def test_healthy_time_adds_up_across_outages_and_time_away_is_none():
    for seconds, is_restarted in [(300, True), (100, False)]:
        run, _, a, _ = supervise(restarts=1)
        run.died(a, Death(1, "one error"), now=0)
        for start in (0, 1000):
            run.started(a, start)
            run.lost(a, start + seconds)
        run.started(a, now=2000)
        assert run.died(a, Death(1, "another"), now=2001) == is_restarted


def test_a_broker_that_never_serves_earns_no_restart():
    run, broker, _, _ = supervise(restarts=1)
    run.died(broker, KILLED, now=0)
    run.started(broker, now=0)
    assert not run.died(broker, KILLED, now=3600)


def test_neither_an_outage_nor_a_refill_hides_a_script_that_keeps_failing():
    for seconds, message in [(1, "another"), (7200, "the same")]:
        run, _, a, _ = supervise(restarts=5)
        run.died(a, Death(1, "the same"), now=0)
        run.started(a, now=0)
        run.lost(a, now=1)
        run.started(a, now=500)
        assert not run.died(a, Death(1, message), now=500 + seconds)


def test_a_host_that_stays_away_is_tried_every_ten_seconds_and_named_every_ten_minutes():
    run, _, a, _ = supervise()
    host = SupervisedHost("spot", [a])
    assert [retry_seconds(tries) for tries in (0, 1, 3, 10**6)] == [0.5, 2, 10, 10]
    for start in (0, 5000):
        run.host_lost(host, start)
        said = [run.reminder(host, start + seconds) for seconds in range(0, 1300, 10)]
        assert list(filter(None, said)) == [
            f"spot has been away for {minutes} minutes. Still trying." for minutes in (10, 20)
        ]
        assert (host.state, run.ending(start + 1300)) == (HostState.AWAY, None)
        run.host_back(host, start + 1300)
        assert (host.state, run.reminder(host, start + 4000)) == (HostState.CONNECTED, None)


def test_a_worker_whose_host_is_lost_before_its_restart_does_not_keep_the_run_from_finishing():
    run, _, a, b = supervise()
    run.died(a, KILLED, now=1)
    run.host_lost(SupervisedHost("spot", [a]), now=1)
    run.died(b, DONE, now=2)
    assert run.ending(now=2) == Ending(0, "Finished without rank 0.")


def test_the_last_worker_gets_its_ten_minutes_however_long_another_has_been_away():
    run, _, a, b = supervise()
    run.lost(a, now=0)
    run.lost(b, now=3600)
    assert run.ending(now=4199) is None
    assert run.ending(now=4200) == Ending(1, "Gave up on rank 1 after 10 minutes.")


def test_a_run_waits_ten_minutes_for_a_shard_or_its_last_worker():
    for victim in (1, 2):
        run, process = (parts := supervise(workers=1))[0], parts[victim]
        run.lost(process, now=0)
        assert run.ending(now=599) is None
        assert run.ending(now=600) == Ending(1, f"Gave up on {process.label} after 10 minutes.")


def test_a_worker_that_dies_for_want_of_a_shard_spends_no_restart():
    run, broker, a, _ = supervise()
    run.lost(broker, now=0)
    assert all(run.died(a, Death(1, "unreachable"), now) for now in range(10))
    assert (a.restarts, run.ending(now=10)) == (0, None)


def test_after_a_stop_nothing_is_restarted_and_lingering_workers_get_a_minute():
    run, broker, a, _ = supervise()
    run.stop_done(broker, now=0)
    assert not run.died(broker, DONE, now=1)
    assert not run.died(a, DONE, now=1)
    assert run.ending(now=59) is None
    assert run.ending(now=60).code == 0


def test_after_a_stop_missing_the_broker_is_no_failure_but_another_error_is():
    for missed_before, missed_after, code in [(False, True, 0), (False, False, 1), (True, False, 1)]:
        run, broker, a = supervise(workers=1)
        if missed_before:
            run.missed_broker(a)
        run.stop_done(broker, now=0)
        if missed_after:
            run.missed_broker(a)
        assert not run.died(a, Death(1, "syncline.protocol.errors.UnreachableError: no broker"), now=30)
        assert run.ending(now=30).code == code


def test_a_broker_that_fails_its_last_checkpoint_fails_the_run():
    run, broker, a = supervise(workers=1)
    run.died(a, DONE, now=1)
    run.dismiss_brokers()
    assert not run.died(broker, Death(1, "the disk is full"), now=2)
    assert run.ending(now=2) == Ending(1, "While stopping, broker exited with code 1 (the disk is full).")


def sharded():
    leader, shard, worker = (
        Process("broker", False, 2),
        Process("shard 1", False, 2),
        Process("rank 0", True, 2),
    )
    run = Supervision([leader, shard, worker])
    run.listening(leader)
    run.listening(shard)
    return run, leader, shard, worker


def test_a_stop_waits_under_a_minute_for_a_shard_that_is_lost_or_hangs_and_then_fails():
    for is_lost in (True, False):
        run, _, shard, _ = sharded()
        if is_lost:
            run.lost(shard, now=0)
        run.stopping(now=100, absent=["shard 1 at there"])
        assert run.ending(now=144) is None
        assert run.ending(now=145).code == 1
        assert "Stopped while shard 1" in run.ending(now=145).reason


def test_a_shard_that_comes_back_during_a_stop_is_restarted_and_the_stop_is_clean():
    run, _, shard, worker = sharded()
    run.stopping(now=0, absent=["shard 1 at there"])
    assert run.died(shard, KILLED, now=1)
    run.started(shard, now=1)
    run.listening(shard)
    run.died(worker, DONE, now=3)
    assert run.ending(now=3) == Ending(0, "Stopped.")


def test_the_leaders_last_word_that_a_shard_was_down_fails_the_run():
    run, leader, _, worker = sharded()
    run.died(worker, DONE, now=0)
    run.stop_done(leader, now=1, absent=["shard 1 at there"])
    assert run.ending(now=1).code == 1


def test_a_leader_that_is_restarted_has_forgotten_the_stop():
    run, leader, _, _ = sharded()
    run.stopping(now=0)
    assert run.died(leader, KILLED, now=1)
    assert run.ending(now=100) is None


def test_while_the_workers_end_only_brokers_are_restarted():
    run, broker, a, _ = supervise()
    run.dismiss_workers()
    assert not run.died(a, KILLED, now=1)
    assert run.died(broker, DONE, now=1)
    assert (run.wants(a), run.wants(broker)) == (False, True)


def test_a_host_that_cannot_start_a_worker_spends_no_restart_and_holds_up_nobody():
    run, _, a, b = supervise()
    for now in range(0, 1000, 10):
        run.blocked(a, now)
    assert (a.restarts, run.ending(now=1000)) == (0, None)
    run.died(b, DONE, now=1000)
    assert run.ending(now=1000) == Ending(0, "Finished without rank 0.")


def test_an_address_is_kept_while_all_reach_it_and_gives_way_only_to_one_that_all_reach():
    assert address_for_all("old", [["new", "old"], ["new", "old"]]) == "old"
    assert address_for_all("old", [["old", "near", "new"], ["new"]]) == "new"
    assert address_for_all("old", [["old"], ["new"]]) is None
    assert address_for_all("old", []) is None
