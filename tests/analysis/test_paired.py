import numpy as np
import pandas as pd
import pytest
from scipy import stats

from precision_lab.analysis.paired import neighbours, paired_gap, paired_units


def test_on_windows_of_one_length_it_is_scipys_paired_t_test():
    first, second = np.random.default_rng(0).lognormal(size=(2, 9, 40))
    gap = paired_gap((first - second).ravel(), np.repeat(np.arange(9), 40))
    expected = stats.ttest_rel(first.mean(1), second.mean(1))
    assert gap.p_value == pytest.approx(expected.pvalue)
    assert (gap.low, gap.high) == pytest.approx(tuple(expected.confidence_interval()))


@pytest.mark.parametrize("lengths", [[64] * 5, [64] * 20, [400, 30, 200, 17, 90, 60]])
def test_equal_rows_are_called_different_at_most_about_one_time_in_twenty(lengths):
    """Each window favours one row or the other, which a test over tokens takes for a difference."""
    rng, windows = np.random.default_rng(0), np.repeat(np.arange(len(lengths)), lengths)
    difficulty = rng.lognormal(size=(1000, 1, len(windows)))
    luck = rng.lognormal(sigma=0.3, size=(1000, 2, len(lengths)))[..., windows]
    kl = difficulty * luck * rng.exponential(size=luck.shape)
    differences = kl[:, 0] - kl[:, 1]
    assert 0.005 < np.mean([paired_gap(each, windows).p_value < 0.05 for each in differences]) < 0.075
    assert (stats.ttest_1samp(differences, 0, axis=1).pvalue < 0.05).mean() > 0.1


@pytest.mark.parametrize(
    ("documents", "windows", "positions", "expected"),
    [
        (5, 10, 100, (5, "documents")),
        (2, 10, 100, (10, "windows")),
        (1, 2, 1000, (5, "stretches of the text")),
        (1, 1, 20, (1, "stretches of the text")),
    ],
)
def test_the_units_are_the_largest_that_there_are_enough_of(documents, windows, positions, expected):
    units, name = paired_units(*(np.arange(positions) * count // positions for count in (documents, windows)))
    assert (len(set(units)), name) == expected


def test_a_small_steady_gap_shows_through_a_wide_spread_and_a_nan_is_left_out():
    rng, window = np.random.default_rng(0), np.repeat(np.arange(8), 32)
    kl = rng.lognormal(size=8)[window] * rng.uniform(0.9, 1.1, len(window))
    rows = {"worse": 1.1 * kl, "lost": np.where(window == 3, np.nan, kl), "best": kl, "copy": kl}
    positions = pd.concat(
        pd.DataFrame({"regime": name, "document": 0, "window": window, "kl": x}) for name, x in rows.items()
    )
    found = neighbours(positions)[["regime", "closer", "differs"]]
    assert found.to_numpy().tolist() == [["copy", "best", False], ["worse", "copy", True]]
