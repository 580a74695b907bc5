"""Predictions from a histogram, against casting every value with ml_dtypes."""

import ml_dtypes
import numpy as np
import optax
import pandas as pd
import pytest

import precision_lab as pl
from precision_lab.analysis.underflow import Spectrum, fractions, thresholds, usable_scales
from precision_lab.gradients.counting import realised_counts, spectra_of

DTYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
FP16 = pl.get_format("fp16")


def cast(values, dtype, scale):
    with np.errstate(over="ignore", invalid="ignore"):
        return np.abs((values * np.float32(scale)).astype(dtype).astype(np.float64))


def spectrum_of(*arrays, wanted=()):
    empty = Spectrum.empty(wanted)
    return sum(spectra_of(list(map(np.float32, arrays)), empty), empty)


@pytest.mark.parametrize("scale", [1, 2**16, 2**-3])
@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.heavy
def test_predicted_counts_are_those_of_a_cast(name, scale):
    # Every sign, exponent and leading 11 bits of FP32, so every tie, each with both of its neighbours.
    bits = (np.arange(2**20, dtype=np.uint32)[:, None] << 12) + np.uint32([0, 1, 2**12 - 1])
    values = bits.view(np.float32)[np.isfinite(bits.view(np.float32))]
    if scale < 1:  # the oracle's own product must not round
        values = values[np.abs(values) > 2**-120]
    found, at = cast(values[values != 0], DTYPES[name], scale), thresholds(pl.get_format(name), scale)
    assert spectrum_of(values[:1000], values[1000:], wanted=[at]).predict(at) == {
        "nonzero": found.size,
        "to_zero": np.sum(found == 0),
        "subnormal": np.sum((found > 0) & (found < float(ml_dtypes.finfo(DTYPES[name]).smallest_normal))),
        "overflow": np.sum(~np.isfinite(found)),
    }


def test_a_scale_need_not_be_a_power_of_two():
    values = np.float32(2 ** np.random.default_rng(0).uniform(-40, 5, 10_000))
    predicted = spectrum_of(values, wanted=[thresholds(FP16, 1000)]).predict(thresholds(FP16, 1000))
    assert predicted["to_zero"] == np.sum(cast(values, np.float16, 1000) == 0)


def test_the_histogram_counts_exponents_and_leaves_out_zeros():
    histogram = spectrum_of([0, -0.0, 2**-149, 0.5, -0.99, 1, 3e38]).histogram()
    assert dict(histogram.to_numpy().tolist()) == {-149: 1, -1: 2, 0: 1, 127: 1}


def test_the_window_holds_the_scales_that_a_search_by_casting_finds():
    rng = np.random.default_rng(0)
    gradients = {"small": np.float32(1e-9 * rng.standard_normal(5000)), "large": np.float32(rng.standard_normal(50))}

    def suits(values, scale):
        found = cast(values, np.float16, scale)
        return np.isfinite(found).all() and np.abs(values[found == 0]).sum() <= 1e-3 * np.abs(values).sum()

    good = [2.0**n for n in range(-30, 60) if all(suits(values, 2.0**n) for values in gradients.values())]
    spectra = {("weight", scope): spectrum_of(values) for scope, values in gradients.items()}
    window = usable_scales(spectra, [FP16], 1e-3).iloc[0]
    assert (window.usable, window.min_loss_scale, window.max_loss_scale) == (True, good[0], good[-1])
    assert (window.min_scope, window.max_scope) == ("small", "large")


def test_there_is_no_window_where_scopes_lie_too_far_apart():
    spectra = {("weight", "small"): spectrum_of([1e-13]), ("activation", "large"): spectrum_of([10])}
    assert usable_scales(spectra, [FP16, pl.get_format("bf16")], 1e-3).usable.tolist() == [False, True]


def test_a_window_ends_at_a_scale_that_fp32_can_hold():
    assert spectrum_of([1e-3]).highest_scale(pl.get_format("bf16")) == 2.0**127


def realised(*pairs):
    rows = realised_counts([(np.float32(exact), np.float16(scaled)) for exact, scaled in pairs], FP16, 4)
    return fractions(pd.DataFrame(rows).assign(kind="weight"), ["kind"]).iloc[0]


def test_realised_metrics_pool_arrays_and_count_no_true_zero():
    exact, scaled = np.array([0, 0, 1e-9, 2**-20, 0.5, -2]), np.array([0, 0.25, 0, 2**-18, 2.5, -8])
    row = realised((exact[:3], scaled[:3]), (exact[3:], scaled[3:]))
    assert (row.nonzero, row.to_zero_fraction, row.subnormal_fraction, row.overflow_fraction) == (4, 0.25, 0.25, 0)
    assert row.relative_error == pytest.approx(np.linalg.norm(scaled / 4 - exact) / np.linalg.norm(exact))
    assert row.cosine == pytest.approx(scaled @ exact / np.linalg.norm(scaled) / np.linalg.norm(exact))


def test_one_nan_is_not_averaged_away():
    row = realised(([1, 1], [4, 4]), ([1, 1], [np.nan, 4]))
    assert row.overflow_fraction == 0.25
    assert np.isnan([row.relative_error, row.cosine]).all()


@pytest.mark.parametrize("loss_scales", [[1, 256], [256], []])
@pytest.mark.heavy
def test_a_tracked_step_that_is_given_no_loss_scale_counts_at_a_scale_of_one(loss_scales):
    tracker, gradients = pl.track_underflow(loss_scales=loss_scales), {"w": np.float32([1e-8, 1, 1, 1])}

    def in_force(*scales, over="all"):
        state = tracker.init(gradients)
        for scale in scales:
            _, state = tracker.update(gradients, state, loss_scale=scale)
        return pl.underflow_table(state, over=over).query("in_force")[["loss_scale", "to_zero_fraction"]]

    assert in_force(None, 1024.0).to_numpy().tolist() == [[1024, 1 / 8]]
    assert in_force(1024.0, None, over="last").to_numpy().tolist() == [[1, 1 / 4]]
    assert not loss_scales or in_force(None, None).empty


def test_trackers_that_share_a_scope_give_the_table_of_one():
    gradients = {"up": {"w": np.float32([1e-8, 0.1, 0.1]), "b": np.float32([0, 0.1])}}
    apart = optax.multi_transform({key: pl.track_underflow() for key in "wb"}, {"up": {"w": "w", "b": "b"}})
    states = [each.update(gradients, each.init(gradients))[1] for each in (apart, pl.track_underflow())]
    pd.testing.assert_frame_equal(*map(pl.underflow_table, states))


def test_a_tracker_with_no_loss_scale_at_all_says_so():
    with pytest.raises(pl.InputError, match="Nothing was counted"):
        pl.underflow_table(pl.track_underflow(loss_scales=[]).init({"w": np.ones(2, np.float32)}))
