from syncline.runtime.lane import INLINE_ELEMENTS, Lane

LARGE = INLINE_ELEMENTS + 1


class Host:
    """Jobs run, and their wake-ups arrive, when the test says so."""

    def __init__(self):
        self.jobs, self.wakes = [], []

    def run(self, job, wake):
        self.jobs.append((job, wake))

    def work(self):
        jobs, self.jobs = self.jobs, []
        self.wakes += [wake for job, wake in reversed(jobs) if job()]


def test_jobs_that_nothing_waits_for_wake_nobody_and_hold_up_nothing():
    lane, done = Lane(host := Host()), []
    for number in range(3):
        lane.add("step", lambda number=number: done.append(number), LARGE)
    host.work()
    assert (done, host.wakes) == ([2, 1, 0], [])
    lane.then(lambda: done.append("after"))
    assert done[3:] == ["after"] and lane.idle


def test_an_earlier_callback_waits_for_its_wake_up_and_never_runs_inside_add():
    lane, done = Lane(host := Host()), []
    lane.add("quiet", lambda: None, LARGE)
    lane.then(lambda: done.append("first"))
    host.work()
    lane.add("loud", lambda: "second", LARGE, done.append)
    assert done == []
    host.wakes.pop()()
    host.work()
    lane.then(lambda: done.append("third"))
    assert done == ["first"]
    host.wakes.pop()()
    assert done == ["first", "second", "third"] and lane.idle
