import pytest

from precision_lab.report.numbers import scientific


@pytest.mark.parametrize(
    ("value", "spelt"), [(999.4, "999"), (999.5, "1.00e3"), (-999.9, "-1.00e3"), (1000, "1.00e3"), (0.0099, "9.90e-3")]
)
def test_a_figure_that_rounds_up_to_a_thousand_is_spelt_as_a_thousand_is(value, spelt):
    assert scientific(value) == spelt
