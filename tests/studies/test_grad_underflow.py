"""`exp=grad_underflow` against PyTorch's gradients, which `fixtures/record_training.py` counted."""

import functools
import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import precision_lab as pl
from precision_lab.analysis.underflow import Spectrum
from precision_lab.devices.compiler import get_backend
from precision_lab.gradients.backward import Backward, Share, StepGradients
from precision_lab.gradients.staged import StagedBackward
from precision_lab.models.flax.decoder import Decoder
from precision_lab.models.loader import open_checkpoint
from precision_lab.models.next_token import next_token_loss
from precision_lab.models.staged import Stream, read_weights
from precision_lab.training.language_model import random_weights

pytestmark = pytest.mark.usefixtures("quick_compilation")

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures/training.json").read_text())
OUTCOMES = ["to_zero", "subnormal", "overflow"]


@pytest.mark.parametrize("name", RECORDED["gradients"])
@pytest.mark.slow
def test_each_family_gives_the_counts_of_pytorch(name, copy_checkpoint, tmp_path, quick_compilation, monkeypatch):
    if name == "gemma3":  # its GELU saturates, and which gradients are then exactly zero depends on the code for tanh
        monkeypatch.setattr("precision_lab.devices.compiler.strict_options", quick_compilation)
        jax.config.update("jax_disable_most_optimizations", False)
    expected = RECORDED["gradients"][name]
    (text := tmp_path / "text.txt").write_text(RECORDED["text"])
    scales = [row["loss_scale"] for row in expected["counts"]]
    keys = {"text": text, "seq_len": RECORDED["seq_len"], "loss_scales": scales, "formats": "fp16", "out": tmp_path}
    run = pl.run("grad_underflow", model=copy_checkpoint(name), regimes="fp16" if name == "gpt2" else "fp32", **keys)

    assert run.manifest["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    summary = run.summary.set_index(["kind", "loss_scale"])
    for counts in expected["counts"]:
        row = summary.loc[counts["kind"], counts["loss_scale"]]
        found = [row.nonzero, *(row.nonzero * row[f"{outcome}_fraction"] for outcome in OUTCOMES)]
        # Beside the entries that FP32 does not determine, a few lie within its error of a limit.
        assert_allclose(found, [counts[key] for key in ("nonzero", *OUTCOMES)], atol=counts["doubtful"] + 5)
    assert run.table("histogram")["count"].sum() == run.summary.query("loss_scale == 1").nonzero.sum()

    if name == "gpt2":
        assert run.table("scopes").set_index("scope").module["layers.1.mlp.up"].iloc[0].endswith("h.1.mlp.c_fc")
        tiny, sound, huge = summary.loc["weight"].relative_error
        assert 2**-12 < sound < 2**-7 < tiny
        assert np.isnan(huge)
        assert "overflows at scale 2^23" in " ".join(run.findings)


@pytest.mark.heavy
def test_a_stage_at_a_time_gives_the_gradients_of_the_whole_model(copy_checkpoint):
    """T5 has it all: two sides, and weights that stages share. The rule sets one block apart from its like."""
    pretrained = open_checkpoint(str(copy_checkpoint("t5")))
    regime = pl.get_regime({"base": "fp16", "rules": [{"scope": "encoder.layers.1.mlp.up", "format": "bf16"}]})
    tokens, positions = np.random.default_rng(0).integers(260, size=(3, 1, 8), dtype=np.int32), np.arange(8)[None]
    share = Share(0.5, (Stream(tokens[0], positions, other=Stream(tokens[1], positions)), tokens[2]))
    whole = Backward(functools.partial(next_token_loss, pretrained.model), "linear", pl.jit)
    staged = StagedBackward(pretrained.model, get_backend())
    expected, found = (backward(regime, read_weights(pretrained), share, 64.0) for backward in (whole, staged))

    assert_allclose(found.loss, expected.loss, rtol=1e-6)
    assert list(found.activations) == list(expected.activations)
    for place, cotangent in expected.activations.items():
        assert_array_equal(*(np.asarray(x).view(np.uint16) for x in (found.activations[place], cotangent)))
    for path, gradient in expected.weights.items():
        assert_allclose(found.weights[path], gradient, atol=1e-6 * np.abs(gradient).max())
    assert all(staged.scope_of(path) == whole.scope_of(path) for path in expected.weights)


@pytest.mark.heavy
def test_transfers_and_compilations_grow_with_neither_depth_nor_vocabulary(tiny, monkeypatch, caplog):
    shape, tokens, fetched = open_checkpoint(str(tiny)).model.config, np.arange(8, dtype=np.int32)[None], []

    def counted(fetch):
        return lambda x, *args, **keys: fetched.append(isinstance(x, jax.Array)) or fetch(x, *args, **keys)

    def suffered(layers, vocabulary):
        model = Decoder(replace(shape, vocabulary=vocabulary, sliding_windows=(None,) * layers))
        shares = [Share(0.5, (Stream(tokens, tokens), tokens))] * 2
        step = StepGradients(StagedBackward(model, get_backend()), random_weights(model, 0), shares)
        fetched.clear()
        caplog.clear()
        with jax.log_compiles():
            step.spectra(Spectrum.empty([]))
            assert step.realised(pl.get_regime("fp32"), 4.0).kind.value_counts().activation == 2 * (7 * layers + 1)
        return sum(fetched), caplog.text.count("Finished XLA compilation")

    # NumPy reads a CPU's array in place. Every other way to the host goes through `_value`.
    array_type = type(jax.device_put(0))
    monkeypatch.setattr(array_type, "_value", property(counted(array_type._value.fget)))
    for name in ("array", "asarray"):
        monkeypatch.setattr(np, name, counted(getattr(np, name)))
    monkeypatch.delattr(jax.debug, "callback")
    (transfers, compilations), (more_transfers, more_compilations) = suffered(2, 300), suffered(16, 1000)
    assert 0 < more_transfers == transfers
    assert 0 < more_compilations <= compilations


@pytest.mark.many_devices
def test_a_mesh_gives_the_figures_of_one_device(tiny, tmp_path, monkeypatch):
    # Batches of three windows, which two devices do not share evenly.
    keys = {"model": tiny, "regimes": "fp16", "formats": "fp16", "loss_scales": [2**-14, 1], "out": tmp_path}
    keys |= {"seq_len": 16, "max_tokens": 80, "batch_tokens": 48}
    run_backward, parts = StagedBackward.__call__, set()

    def watched(*args):
        found = run_backward(*args)
        parts.update(x.addressable_shards[0].data.size / x.size for x in found.weights.values() if x.ndim == 2)
        return found

    alone = pl.run("grad_underflow", **keys)
    monkeypatch.setattr(StagedBackward, "__call__", watched)
    split = pl.run("grad_underflow", **keys, mesh={"data": 2, "model": 2})
    assert parts == {0.5}
    assert split.manifest["loss"] == pytest.approx(alone.manifest["loss"], rel=1e-6)
    assert split.table("windows").equals(alone.table("windows"))
    assert split.table("scopes").scope.equals(alone.table("scopes").scope)
    for name in ("nonzero", "to_zero_fraction", "subnormal_fraction"):
        assert_allclose(split.summary[name], alone.summary[name], rtol=1e-3)
    # The small scale leaves thousands of zeros to count. But values are then a step or two of FP16, where one
    # rounding that falls the other way changes all below it, so errors are compared at the other scale.
    for name, scale in (("to_zero_fraction", 2**-14), ("subnormal_fraction", 2**-14), ("relative_error", 1)):
        found, expected = (run.table("realised").set_index("loss_scale")[name][scale] for run in (split, alone))
        assert_allclose(found, expected, rtol=0.05)


@pytest.mark.heavy
def test_a_text_without_a_next_token_is_refused(refusal, tiny):
    assert "no loss" in refusal("run", "exp=grad_underflow", f"model={tiny}", "max_tokens=1")


# From PyTorch 2.13: by loss scale, the % of nonzero FP32 gradients that FP16 makes zero, and subnormal.
SMOLLM2 = {
    "weights": {1: (8.41, 62.42), 2**8: (0.364, 13.51), 2**16: (0.0022, 1.73)},
    "activations": {1: (24.71, 72.28), 2**8: (18.07, 11.66), 2**16: (5.48, 15.68)},
    "without the head": {1: (1.68, 94.37), 2**8: (0.053, 7.67), 2**16: (0.0039, 0.142)},
}


@pytest.mark.hub
def test_smollm2_gives_the_fractions_of_pytorch(tmp_path):
    run = pl.run("grad_underflow", regimes="fp32", formats="fp16", out=tmp_path)
    assert run.manifest["loss"] == pytest.approx(3.2704, abs=1e-4)
    scopes = run.table("scopes")
    activations = scopes.query("kind == 'activation'")
    parts = scopes.query("kind == 'weight'"), activations, activations.query("scope != 'head'")
    for part, by_scale in zip(parts, SMOLLM2.values(), strict=True):
        for scale, percents in by_scale.items():
            rows = part[part.loss_scale == scale]
            found = 100 * np.average(rows[["to_zero_fraction", "subnormal_fraction"]], axis=0, weights=rows.nonzero)
            assert_allclose(found, percents, rtol=0.05)
