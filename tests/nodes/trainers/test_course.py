from hypothesis import given
from hypothesis import strategies as st

from syncline.nodes.trainers.course import Course, Wish


def meetings(course):
    place = 0
    while place < course.end:
        yield course.step_at(place := course.next_meeting(place))


@given(st.integers(1, 200), st.integers(1, 20), st.integers(1, 4), st.integers(1, 30), st.integers(1, 99))
def test_meetings_fall_where_a_plain_trainer_would_evaluate_or_end_an_epoch(
    size, batch, epochs, every, limit
):
    in_epoch = len(range(0, size, batch))
    last = min(limit, epochs * in_epoch)
    course = Course(Wish(0, epochs=epochs, steps=limit, every=(every,)), batch, size)
    expected = [step for step in range(1, last + 1) if not (step % every and step % in_epoch) or step == last]
    assert list(meetings(course)) == expected


def test_shares_are_of_all_steps_or_of_an_epochs():
    assert list(meetings(Course(Wish(0, epochs=1.5, every=(0.4,)), 10, 95))) == [6, 10, 12, 15]
    assert list(meetings(Course(Wish(0, epochs=2, in_epoch=0.4), 10, 95))) == [4, 8, 10, 14, 18, 20]


def test_a_stream_has_one_epoch_until_its_end_is_known():
    wish = Wish(0, steps=12, every=(5,))
    assert list(meetings(Course(wish, 2, None))) == [5, 10, 12]
    assert list(meetings(Course(wish, 2, 7))) == [4, 5, 8, 10, 12]
