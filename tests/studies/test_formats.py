"""`formats`, `accumulation` and `format_ladder`, and recipes in the studies of a checkpoint."""

import numpy as np
import pandas as pd
import pytest

import precision_lab as pl
from precision_lab.data.windows import Window
from precision_lab.devices.compiler import get_backend
from precision_lab.models.loader import open_checkpoint
from precision_lab.runs.findings import Kind
from precision_lab.streaming.plan import Plan
from precision_lab.streaming.programs import Programs
from precision_lab.streaming.regime_sources import compare_regimes
from tests.printing import check_printed_form
from tests.slow_tensor_cores import slow_dot

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_the_published_fp16_roundings(tmp_path):
    run = pl.run("formats", out=tmp_path)
    check_printed_form(run)
    rows = run.table("values").query("format == 'fp16'").set_index("value")
    assert rows.hex[[0.1, 1e-5, 6e-8]].tolist() == ["0x2E66", "0x00A8", "0x0001"]
    assert rows.rounded[[65519, 65520, 2049, 2e-8]].tolist() == [65504, np.inf, 2048, 0]
    assert rows.loc[2049, ["bits", "error", "step"]].tolist() == ["0 11010 0000000000", -1, 2]
    assert run.summary.set_index("format")["max"][["fp16", "e4m3", "e5m2", "e2m1"]].tolist() == [65504, 448, 57344, 6]


def test_the_published_dot_product(tmp_path):
    keys = {"lengths": 4096, "trials": 8, "accumulators": ["fp32", "fp16", "v100"], "accumulate_every": 1}
    check_printed_form(run := pl.run("accumulation", out=tmp_path, **keys))
    summary = run.summary.set_index("accumulator")
    assert summary.first_dot["fp16 every 1"] == -25.203125
    assert summary.first_dot["fp32"] == pytest.approx(-25.41009, abs=1e-4)
    pair = [np.random.default_rng(seed).standard_normal(4096).astype(np.float16) for seed in (0, 1)]
    assert summary.first_dot["v100"] == slow_dot(*pair, hardware="v100", format="fp16")
    assert summary.relative_error["this device"] < 1e-5 < 1e-3 < summary.relative_error["fp16 every 1"]


@pytest.mark.heavy
def test_the_ladder_descends(tiny, tmp_path):
    regimes = ["tf32", "bf16", "mxfp8", "nvfp4"]
    run = pl.run("format_ladder", model=tiny, regimes=regimes, max_tokens=96, out=tmp_path)
    summary = run.summary
    assert summary.bits_per_value.tolist() == [32, 19, 16, 8.25, 4.5]
    assert summary.emulated.tolist() == [False, True, False, True, True]
    assert (summary.kl_mean.to_numpy()[1:] > 4 * summary.kl_mean.to_numpy()[:-1]).all()
    assert summary.regime[summary.verdict == "safe"].tolist() == ["fp32", "tf32", "bf16"]
    (answer,) = run.findings_of(Kind.ANSWER)
    assert answer.startswith("bf16 is the narrowest safe regime, with 16 bits a weight")
    check_printed_form(run)

    run = pl.run("format_ladder", model=tiny, regimes=["nvfp4"], max_tokens=96, out=tmp_path)
    assert run.findings_of(Kind.ANSWER)[0].startswith("No regime here")
    assert any("nvfp4 is finite but far off" in finding for finding in run.findings_of(Kind.DETAIL))


@pytest.mark.heavy
def test_a_windows_result_does_not_depend_on_its_batch(tiny):
    """Its neighbour and its padding differ. FP32's noise may move a value across a rounding now and then."""
    pretrained, rng = open_checkpoint(str(tiny)), np.random.default_rng(0)
    windows = [Window(i, rng.integers(200, size=size, dtype=np.int32)) for i, size in enumerate([20, 31])]
    regimes, programs = list(map(pl.get_regime, ["fp32", "fp8"])), Programs(pretrained.model, get_backend())
    together = compare_regimes(pretrained, windows, regimes, programs).positions.query("window == 0")
    alone = compare_regimes(pretrained, windows[:1], regimes, programs, plan=Plan(head_positions=7)).positions
    pd.testing.assert_series_equal(together.kl, alone.kl, check_index=False, rtol=1e-3, atol=0)


@pytest.mark.heavy
def test_a_recipe_for_the_kv_cache_is_felt_without_decoding_and_in_one_layer_alone(tiny, tmp_path):
    regime = {"name": "kv", "base": "fp32", "rules": [{"scope": "layers.1", "role": "kv_cache", "recipe": "fp8"}]}
    layers = pl.run("kl_vs_fp32", model=tiny, regimes=[regime], max_tokens=32, out=tmp_path).table("layers")
    errors = layers.query("regime == 'kv'").set_index("scope").relative_error_mean
    assert errors["layers.0"] == 0 and errors["layers.1"] > 1e-3


def test_scales_that_would_span_the_heads_slices_are_refused(tiny, refusal):
    regimes = "regimes=[{base: bf16, rules: [{role: linear, recipe: fp8}]}]"
    assert "scope: '*layers'" in refusal("run", "exp=kl_vs_fp32", f"model={tiny}", "max_tokens=8", regimes)


@pytest.mark.hub
def test_smollm2_in_each_recipe_agrees_with_pytorch(tmp_path):
    """PyTorch 2.13 gave these mean KLs, with the recipes patched into a BF16 model's linear layers."""
    expected = {"fp8": 0.0262, "mxfp8": 0.0583, "nvfp4": 0.317}
    summary = pl.run("kl_vs_fp32", text="bundled:long", regimes=list(expected), out=tmp_path).summary
    assert summary.kl_mean[1:].tolist() == pytest.approx(list(expected.values()), rel=0.25)
