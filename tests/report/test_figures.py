import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import precision_lab as pl
from precision_lab import figures
from precision_lab.analysis.seeds import compare_seeds
from precision_lab.numerics.presets import presets
from precision_lab.studies.train.figures import loss_differences


def lines(axes, regime):
    return [line for line in axes.lines if line.get_label() == regime]


def crosses(axes):
    return {line.get_color(): line.get_xdata().tolist() for line in axes.lines if line.get_marker() == "x"}


def words(axes):
    return [text.get_text() for text in axes.texts]


def labels(axes):
    return [label.get_text() for label in axes.get_yticklabels()]


def test_a_dot_stands_at_its_kl_and_a_nan_is_spelt_out(samples):
    summary = samples.kl()["summary"]
    (axes,) = figures.kl_by_regime(summary).axes
    (dot,) = [line for line in axes.lines if line.get_marker() == "o"]
    assert labels(axes) == ["bf16", "fp8_unscaled"]
    assert dot.get_xydata().tolist() == [[summary.kl_mean[1], 0]]
    assert dot.get_color() == figures.colour_of("bf16")
    assert f"NaN: non-finite at {summary.nonfinite_positions[2]:,} of 1,493 positions" in words(axes)


def test_the_noise_floor_is_drawn_only_for_the_run_that_measured_it():
    summary = pd.DataFrame({"run": list("aab"), "regime": ["bf16", "fp64", "bf16"], "kl_mean": [1e-3, 2e-11, 1e-2]})
    (axes,) = figures.kl_by_regime(summary).axes
    bands = {labels(axes)[round(bar.get_center()[1])]: bar.get_x() + bar.get_width() for bar in axes.patches}
    assert bands == pytest.approx({"bf16 · a": 2e-11, "fp64 · a": 2e-11}, abs=0)


def test_a_broken_reference_is_not_hidden():
    (axes,) = figures.kl_by_regime(pd.DataFrame({"regime": ["fp32", "bf16"], "kl_mean": np.nan})).axes
    assert (labels(axes), words(axes)) == (["fp32", "bf16"], ["NaN", "NaN"])


def test_another_experiments_rows_are_not_drawn_as_failures(samples, tmp_path):
    samples.store(samples.kl()), samples.store(samples.of("train"), "train")
    assert labels(figures.kl_by_regime(pl.load_results(tmp_path).summary).axes[0]) == ["bf16", "fp8_unscaled"]


def test_runs_get_panels_on_one_scale_named_by_what_sets_them_apart(samples, tmp_path):
    for device, regime in [("cpu", "fp16"), ("TPU v5e", "nvfp4")]:
        samples.store(samples.kl(regime), device={"kind": device})
    first, second = figures.kl_by_position(pl.load_results(tmp_path).table("positions")).axes
    assert {first.get_title("left"), second.get_title("left")} == {"cpu", "TPU v5e"}
    assert first.get_ylim() == second.get_ylim()
    assert first.get_ylim()[0] < 1e-5 and first.get_ylim()[1] > 1


def test_a_distribution_counts_zeros_and_stops_short_of_its_nans():
    (axes,) = figures.kl_distribution(pd.DataFrame({"regime": "fp16", "kl": [0, 1e-4, 1e-2, np.nan]})).axes
    x, y = lines(axes, "fp16")[0].get_data()
    assert (y[0], np.interp(1e-3, x, y), y[-1]) == (0.25, 0.5, 0.75)
    assert words(axes) == ["fp16: NaN at 1 of 4"]


def test_one_nan_is_not_averaged_out_of_its_span():
    kl = np.tile([1e-3, 3e-3], 64)
    kl[10] = np.nan
    (axes,) = figures.kl_by_position(pd.DataFrame({"regime": "fp16", "position": range(128), "kl": kl})).axes
    y = lines(axes, "fp16")[0].get_ydata()
    assert np.isnan(y[5]) and np.delete(y, 5) == pytest.approx([2e-3] * 63)
    assert crosses(axes) == {figures.colour_of("fp16"): [10.5]}


def test_layers_show_where_nan_begins_and_where_the_error_is_zero(samples):
    layers = samples.kl("tf32", "fp8_unscaled")["layers"]
    (axes,) = figures.error_by_layer(layers).axes
    errors = layers.relative_error_mean[layers.regime == "tf32"].tolist()  # an embedding has no product to round
    assert lines(axes, "tf32")[0].get_ydata() == pytest.approx([np.nan, *errors[1:]], nan_ok=True)
    assert crosses(axes) == {figures.colour_of("fp8_unscaled"): list(range(12, 32))}
    assert [0] in [line.get_xdata().tolist() for line in axes.lines if line.get_marker() == "v"]


def test_peaks_stand_against_the_ceilings(samples):
    figure = figures.peaks_by_layer(samples.of("activation_audit")["peaks"].query("regime == 'fp16'"), ["bf16", "e4m3"])
    assert [line.get_ydata()[0] for line in figure.axes[0].lines][-2:] == [448, 65504]
    assert figure.axes[0].get_ylim()[1] >= 847_240  # pythia's scores
    assert figure.legends[0].get_texts()[-1].get_text() == "far above: bf16 3.39e38"


def test_a_loss_scale_moves_the_range_left_by_its_exponent(samples):
    histogram = samples.of("grad_underflow")["histogram"].query("kind == 'weight'")
    shares, ranges = figures.gradient_histogram(histogram, ["fp16"], [1, 1024]).axes
    spans = [(bar.get_x(), bar.get_x() + bar.get_width()) for bar in ranges.patches]
    assert np.round(spans, 2).tolist() == [[-25, -14], [-14, 16], [-35, -24], [-24, 6]]
    values, edges, _ = shares.patches[0].get_data()
    assert values[edges[:-1] < -25].sum() == pytest.approx(0.0841, abs=2e-4)  # what PyTorch loses to zero


def test_training_shows_the_gap_the_scale_the_skips_and_the_nans(samples):
    steps = samples.of("train")["steps"].query("seed == 0").copy()
    steps.loc[(steps.regime == "fp16") & (steps.step > 147), ["loss", "skipped"]] = np.nan, True
    steps.loc[(steps.regime == "fp16_scaled") & (steps.step == 2), "skipped"] = True
    losses, gaps, scales, skips = figures.loss_curves(steps).axes
    by_regime = steps.pivot(index="step", columns="regime", values="loss")
    assert crosses(losses) == {figures.colour_of("fp16"): [148, 149, 150]}
    assert lines(gaps, "bf16_naive")[0].get_ydata() == pytest.approx((by_regime.bf16_naive - by_regime.fp32).tolist())
    assert set(lines(scales, "fp16_scaled")[0].get_ydata()) == {16}
    assert [line.get_xdata().tolist() for line in skips.lines] == [[148, 149, 150], [2]]


def test_differences_show_their_intervals_and_a_failed_regime_shows_none():
    losses = {"fp32": [5.0, 6.0, 7.0], "bf16": [5.082, 6.063, 7.074], "fp16": [5.0, 6.0, np.nan]}
    rows = [(name, seed, "finished", loss) for name, own in losses.items() for seed, loss in enumerate(own)]
    seeds = compare_seeds(pd.DataFrame(rows, columns=["regime", "seed", "status", "eval_loss_fp32"]))
    (axes,) = loss_differences(seeds).axes
    assert (labels(axes), words(axes)) == (["bf16", "fp16"], ["worse, +0.073", "failed"])
    _, whisker, _ = axes.lines
    assert whisker.get_xdata() == pytest.approx([0.0493, 0.0967], abs=5e-5)


def test_a_loss_that_blows_up_is_marked_and_does_not_flatten_the_rest(samples):
    steps = samples.of("train")["steps"].query("seed == 0").copy()
    steps.loc[(steps.regime == "fp16") & (steps.step == 9), "loss"] = 1e6
    losses = figures.loss_curves(steps).axes[0]
    assert losses.get_ylim()[1] == 2 * steps.loss[steps.regime == "fp32"].max()
    assert [line.get_xdata().tolist() for line in losses.lines if line.get_marker() == "^"] == [[9]]


def test_the_ladder_descends_by_bits_and_keeps_a_regime_that_failed(samples):
    bits, kl = figures.format_ladder(samples.of("format_ladder")["summary"]).axes
    assert labels(bits) == ["fp32", "tf32", "fp16", "bf16", "mxfp8", "fp8_block", "fp8", "fp8_unscaled", "nvfp4"]
    assert [bar.get_width() for bar in bits.patches] == pytest.approx([32, 19, 16, 16, 8.25, 8.002, 8, 8, 4.5], 1e-4)
    assert words(kl)[7].startswith("NaN")


def test_parts_come_worst_first_and_nan_is_worst(samples):
    ranking = samples.of("find_policy")["ranking"].sort_values("part")
    assert labels(figures.kl_by_part(ranking).axes[0])[:3] == ["scores", "head", "layers.*.attention.rope"]


def test_accumulation_is_log_log_and_marks_an_overflow(samples):
    summary = samples.of("accumulation")["summary"]
    summary.loc[(summary.accumulator == "fp16 every 1") & (summary.length == 16384), "relative_error"] = np.inf
    (axes,) = figures.accumulation_error(summary).axes
    expected = summary[summary.accumulator == "bf16 every 1"][["length", "relative_error"]].to_numpy()
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    assert lines(axes, "bf16 every 1")[0].get_xydata().tolist() == expected.tolist()
    assert crosses(axes) == {lines(axes, "fp16 every 1")[0].get_color(): [16384]}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0.0, np.nan, np.inf])
def test_a_single_row_with_nothing_that_a_log_axis_can_show_is_still_drawn(value):
    floats = ["kl", "kl_mean", "kl_mean_low", "kl_mean_high", "kl_estimate"]
    floats += ["relative_error", "relative_error_mean", "max_abs", "loss"]
    names = {"regime": ["fp16"], "accumulator": "fp16", "scope": "embed", "skipped": False, "stored_dtype": "F16"}
    counts = dict.fromkeys(["position", "seed", "step", "length", "loss_scale"], 1)
    counts |= dict.fromkeys(["bits_per_value", "bits_per_weight", "bytes"], 1)
    row = pd.DataFrame(names | counts | dict.fromkeys(floats, value))
    others = {"colour_of", "gradient_histogram", "kl_by_part", "routing_by_layer", "shaded_text"}
    others |= {"error_by_probability", "error_by_step", "gap_by_depth", "ratio_tails"}
    for name in set(figures.__all__) - others:
        figure = getattr(figures, name)(row)
        said = " ".join(word for axes in figure.axes for word in words(axes))
        assert ("NaN" in said or "inf" in said) == (value != 0), name


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0.0, np.nan])
def test_an_engine_or_a_router_with_no_error_to_show_is_still_drawn(value):
    floats = ["logprob", "logprob_rmse", "rerouted_share", "margin_median", "rerouted_margin_median"]
    places = {"regime": ["engine", "fp16"], "scope": "layers.0", "rollout": 0, "step": 0, "probability": 0.1}
    rows = pd.DataFrame(places | dict.fromkeys(floats, value))
    for draw in (figures.error_by_probability, figures.error_by_step, figures.ratio_tails, figures.routing_by_layer):
        assert "fp16" in " ".join(text.get_text() for text in draw(rows).legends[0].get_texts()), draw.__name__


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("value", "lines"), [(0.0, 3), (np.nan, 0), (np.inf, 0)])
def test_two_implementations_with_no_gap_to_show_are_still_drawn(value, lines):
    gaps = dict.fromkeys(["gap", "gap_without_rounding", "expected_gap"], value)
    figure = figures.gap_by_depth(pd.DataFrame({"scope": ["embed"], "verdict": "explained", **gaps}))
    assert len(figure.axes[0].lines) == lines


@pytest.mark.filterwarnings("ignore:Glyph")
def test_names_and_tokens_are_not_mathtext_and_none_drops_out_of_the_legend(samples, awkward):
    tables = samples.renamed(awkward, awkward)
    legend = figures.kl_distribution(tables["positions"])
    text = figures.shaded_text(tables["positions"], length=8)
    for figure in (legend, text, figures.kl_by_regime(tables["summary"])):
        figure.savefig(io.BytesIO(), format="png", dpi=20)  # `$x^$` would not parse
    assert len(legend.legends[0].get_texts()) == len(awkward)
    assert {"[/bold]", "_猫\\x1b[2J"} <= set(words(text.axes[0]))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda tables: figures.kl_by_regime(tables["layers"]), "no column 'kl_mean'.*summary"),
        (lambda tables: figures.kl_by_regime(tables), "Expected a DataFrame"),
        (lambda tables: figures.error_by_layer(tables["layers"].head(0)), "no rows"),
        (lambda tables: figures.shaded_text(tables["positions"].drop(columns="token")), "store_tokens=false"),
    ],
)
def test_a_wrong_table_gets_a_short_message(draw, message, samples):
    with pytest.raises(pl.InputError, match=message):
        draw(samples.kl())


@pytest.mark.parametrize("count", [5, 60])
def test_no_two_rows_share_a_colour(count):
    names = [*(f"file{number}.gguf" for number in range(count)), "bf16"]
    (axes,) = figures.kl_by_regime(pd.DataFrame({"regime": names, "kl_mean": 0.1})).axes
    colours = [line.get_color() for line in axes.lines if line.get_marker() == "o"]
    assert len(set(colours)) == len(names) and colours[-1] == figures.colour_of("bf16")


def test_every_preset_has_a_colour_of_its_own():
    assert len(set(map(figures.colour_of, presets()))) == len(presets())


@pytest.mark.heavy
def test_a_new_process_keeps_the_colours_and_reports_without_jax_pyplot_or_a_changed_setting(
    samples, tmp_path, request
):
    run, names = samples.store(samples.of("accumulation"), "accumulation"), list("abcdefgh")
    code = f"""
import sys
from precision_lab.cli import main
import precision_lab.report.page
print("matplotlib" in sys.modules)
import matplotlib
matplotlib.rcParams["text.usetex"] = True
settings = lambda: [matplotlib.rcParams[key] for key in matplotlib.rcParams if key != "backend"]
before = settings()
main(["report", {str(run.path)!r}, {f"out={tmp_path / 'page.html'}"!r}])
from precision_lab.figures import colour_of
print(settings() == before, {{"jax", "matplotlib.pyplot"}} & set(sys.modules), *map(colour_of, {names}))"""
    done = subprocess.run([sys.executable, "-c", code], cwd=request.config.rootpath, capture_output=True, text=True)
    first, *_, last = done.stdout.splitlines()
    assert (first, last) == ("False", " ".join(["True set()", *map(figures.colour_of, names)])), done.stderr
    assert "<svg" in (tmp_path / "page.html").read_text("utf-8")


def test_one_format_or_scale_stands_for_a_list_and_a_regime_for_its_name(samples):
    fp16 = pl.get_format("fp16")
    windows = figures.gradient_histogram(samples.of("grad_underflow")["histogram"], fp16, 1024).axes[-1]
    assert [label.get_text() for label in windows.get_yticklabels()] == ["fp16 × 2¹⁰"]
    assert "fp16" in [text.get_text() for text in figures.peaks_by_layer(samples.kl()["layers"], fp16).axes[0].texts]
    assert figures.colour_of(pl.get_regime("fp16")) == figures.colour_of(fp16) == figures.colour_of("fp16")
