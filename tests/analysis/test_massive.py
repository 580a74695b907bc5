import numpy as np
import pytest
from numpy.testing import assert_array_equal

import precision_lab as pl
from precision_lab.analysis.massive import largest_entries
from tests.functions import normal


@pytest.mark.parametrize("width", [7, 40])
@pytest.mark.heavy
def test_the_largest_entries_and_the_median_are_numpys_without_the_padding(width):
    hidden, positions = normal(0, 2, 5, width), np.array([[0, 1, 2, 3, 4], [0, 1, 2, 0, 0]])
    hidden[0, 1, 2], hidden[0, 3, 0], hidden[1, 2, 5], hidden[1, 4, 0] = -3000, 200, 5000, 9000
    found = pl.jit(largest_entries)(hidden, positions)
    for row, real in enumerate([hidden[0], hidden[1, :3]]):
        order = np.argsort(-abs(real), axis=None)[:8]
        assert_array_equal([found.position[row], found.channel[row]], np.unravel_index(order, real.shape))
        assert_array_equal(found.value[row], real.ravel()[order])
        assert found.median_abs[row, 0] == np.median(abs(real))
        assert found.is_massive[row].tolist() == [True] + [False] * 7
