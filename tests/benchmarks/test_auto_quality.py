import math

import pytest
from auto_quality import verdict


@pytest.mark.parametrize(
    "auto, expected",
    [
        ([0.7, 0.8, 0.9], "better"),
        ([1.1, 1.2, 1.3], "the same"),
        ([1.0, 1.1, 2.0], "worse"),
        ([1.0, 1.1, math.nan], "worse"),
    ],
)
def test_auto_is_judged_against_the_range_of_the_seeds_under_mean(auto, expected):
    assert verdict(auto, [1.0, 1.1, 1.2]) == expected
