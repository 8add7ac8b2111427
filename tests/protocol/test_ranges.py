import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from syncline.protocol import ranges


@given(st.lists(st.integers(1, 5), max_size=4), st.sampled_from(["<f4", ">f4", "f2"]), st.data())
def test_a_range_of_any_view_is_that_range_in_c_order(shape, dtype, data):
    axes = data.draw(st.permutations(range(len(shape))))
    steps = tuple(slice(None, None, data.draw(st.sampled_from([1, 2, -1]))) for _ in shape)
    array = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape).transpose(axes)[(*steps, ...)]
    start, stop = sorted(data.draw(st.lists(st.integers(0, array.size), min_size=2, max_size=2, unique=True)))
    expected = array.flatten()
    assert ranges.read(array, start, stop, np.dtype("f4")).tolist() == expected[start:stop].tolist()
    expected[start:stop] = -1 - np.arange(stop - start)
    ranges.write(array, start, expected[start:stop].astype("f4"))
    assert array.flatten().tolist() == expected.tolist()
