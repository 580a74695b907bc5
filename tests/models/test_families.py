"""What every family must do alike, and real checkpoints against figures measured with PyTorch."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import precision_lab as pl
from precision_lab.data.texts import read_documents
from precision_lab.data.windows import Window, make_batches
from precision_lab.devices.compiler import get_backend
from precision_lab.models.flax.decoder import Decoder
from precision_lab.models.flax.families import read_config
from precision_lab.models.flax.families.llama import llama_config
from precision_lab.models.loader import open_checkpoint
from precision_lab.models.staged import forward, opening_stream, read_weights, shapes_of, weights_of
from precision_lab.questions.explanation import explain_model
from precision_lab.streaming.programs import Programs
from precision_lab.streaming.regime_sources import compare_regimes
from precision_lab.streaming.stages import run_stages

pytestmark = pytest.mark.usefixtures("quick_compilation")

FIXTURES = Path(__file__).parents[1] / "fixtures"
FP32 = pl.get_regime("fp32")


@pytest.mark.parametrize("name", ["gpt2", "flan_t5"])
@pytest.mark.heavy
def test_streamed_and_padded_windows_score_as_transformers_does(name):
    pretrained, expected = open_checkpoint(str(FIXTURES / name)), np.load(FIXTURES / name / "expected.npz")
    tokens, source = expected["tokens"].astype(np.int32), expected.get("source")
    longer = Window(1, np.resize(tokens[::-1], 310), source=None if source is None else np.resize(source[::-1], 190))
    windows = [longer, Window(0, tokens, source=source)]
    table = compare_regimes(pretrained, windows, [FP32], Programs(pretrained.model, get_backend())).positions

    places = expected["positions"][:-1]
    nll = -log_softmax(expected["logits"].astype(float), -1)[np.arange(len(places)), tokens[places + 1]]
    assert_allclose(table.nll[table.window == 1].to_numpy()[places], nll, atol=3e-4)


def test_padding_repeats_the_first_row_on_both_sides_of_an_encoder_decoder():
    pretrained, tokens = open_checkpoint(str(FIXTURES / "t5")), np.arange(30, dtype=np.int32)
    (batch,) = make_batches([Window(0, tokens[:9], source=tokens[10:14]), Window(1, tokens[:5], source=tokens[20:])])
    programs = Programs(pretrained.model, get_backend())
    for stage, streams in run_stages(pretrained, programs, [FP32], [batch]):
        (stream,), side = streams[FP32], stage.side_of(batch)
        np.testing.assert_array_equal([stream.tokens, stream.positions], [side.tokens, side.positions])
        hidden = np.asarray(stream.hidden)
        assert not side.is_scored.all()
        assert_allclose(hidden, np.take_along_axis(hidden, side.positions[..., None], axis=1), atol=1e-5)
    resident = pl.autocast(lambda weights: forward(pretrained, weights, opening_stream(batch)), FP32)
    streamed = programs.head(FP32)(stream.hidden, pretrained.tensors["embed.weight"].read())
    assert_allclose(pl.jit(resident)(read_weights(pretrained)), streamed, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "scope", "module", "operations"),
    [
        ("gpt2", "layers.0-1.mlp.activation", "", "integer_pow"),
        ("neox", "layers.0-1.attention.k", "gpt_neox.layers.N.attention.query_key_value", "dot_general add"),
        ("gemma3", "layers.0-2.attention.post_norm", "model.layers.N.post_attention_layernorm", "square"),
        ("t5", "decoder.layers.0-1.mlp.up", "decoder.block.N.layer.2.DenseReluDense.wi", "dot_general"),
        ("flan_t5", "encoder.layers.0-2.mlp.up", "encoder.block.N.layer.1.DenseReluDense.wi_1", "dot_general"),
    ],
)
@pytest.mark.heavy
def test_explain_gives_shared_scopes_and_the_checkpoints_own_modules(name, scope, module, operations):
    table = explain_model(str(FIXTURES / name), pl.get_regime("fp16"))
    assert table.module[scope] == module
    assert operations in table.operations[scope]
    assert "uncovered" not in table.reason.tolist()


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention is not implemented"),
        ("gpt2", {"n_head": 5}, "does not divide among 5 heads"),
        ("gpt2", {"n_inner": 41}, "has shape (40, 24), but its config.json implies (41, 24)"),
        ("neox", {"rotary_pct": 0.25}, "gives it 3 of a head"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention is not implemented"),
        ("gemma3", {"hidden_activation": "mish"}, "hidden_activation 'mish'"),
        ("t5", {"relative_attention_max_distance": 16}, "must be over half"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(name, config, message, copy_checkpoint, refusal):
    folder = copy_checkpoint(name, **config)
    assert message in refusal("run", "exp=kl_vs_fp32", f"model={folder}")


def summary_on_long_text(model, out):
    return pl.run("kl_vs_fp32", model=model, text="bundled:long", out=out).summary.set_index("regime")


def assert_kl_is_near(row, mean, median):
    """Within a factor of 1.5, as implementations order their casts differently."""
    assert_allclose(np.log([row.kl_mean, row.kl_median]), np.log([mean, median]), rtol=0, atol=np.log(1.5))


@pytest.mark.hub
def test_gpt2_agrees_with_pytorch(tmp_path):
    """The figures here and below were measured with PyTorch 2.13 and Transformers 5.27, eager, on a CPU."""
    summary = summary_on_long_text("openai-community/gpt2", tmp_path)
    assert summary.positions["fp32"] == 498
    assert summary.perplexity["fp32"] == pytest.approx(33.9398, rel=1e-4)
    assert_kl_is_near(summary.loc["bf16"], 2.13e-2, 1.7e-2)
    assert_kl_is_near(summary.loc["fp16"], 2.31e-4, 1.7e-4)


@pytest.mark.hub
def test_pythia_agrees_with_pytorch(tmp_path):
    summary = summary_on_long_text("EleutherAI/pythia-160m", tmp_path)
    assert summary.positions["fp32"] == summary.nonfinite_positions["fp16"] == 501
    assert summary.perplexity["fp32"] == pytest.approx(35.0211, rel=1e-4)
    assert_kl_is_near(summary.loc["bf16"], 0.73, 0.71)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "perplexity", "peak", "fp16"),
    [
        ("google-t5/t5-small", 3.98924, 24_260, "at 0 of 11"),
        ("google/flan-t5-small", 37.0456, 131_843, "encoder.layers.2."),
    ],
)
def test_t5_agrees_with_pytorch(model, perplexity, peak, fp16, tmp_path):
    (paragraph,) = read_documents("bundled:paragraph")
    row = {"prompt": f"translate English to German: {paragraph.text}", "text": "Die Fähre verließ den Hafen."}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    run = pl.run("kl_vs_fp32", model=model, text=tmp_path / "a.jsonl", regimes=["fp16"], out=tmp_path)
    assert run.summary.perplexity[0] == pytest.approx(perplexity, rel=1e-4)
    assert run.table("layers").query("regime == 'fp32'").max_abs.max() == pytest.approx(peak, rel=1e-4)
    assert fp16 in " ".join(run.findings)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "perplexity", "translation"),
    [
        ("google-t5/t5-small", 76.1302, [316, 377, 5588, 60, 3, 547, 177, 28290, 21036, 5, 1]),
        ("google/flan-t5-small", 42.6370, [316, 12762, 159, 18, 279, 32, 26394, 3, 547, 67, 28290, 5, 1]),
    ],
)
def test_t5_reads_a_closed_input(model, perplexity, translation, tmp_path):
    """In Transformers the encoder had 44 of the paragraph's 89 tokens and `</s>`, and the rest were labels."""
    keys = {"model": model, "regimes": ["fp32"], "out": tmp_path}
    run = pl.run("kl_vs_fp32", text="bundled:paragraph", **keys)
    assert run.summary.perplexity[0] == pytest.approx(perplexity, rel=1e-4)
    (tmp_path / "a.csv").write_text("prompt\ntranslate English to German: The ferry left the harbour.\n")
    run = pl.run("greedy_divergence", text=tmp_path / "a.csv", new_tokens=16, batch_sizes=1, **keys)
    assert run.table("continuations").token_ids[0].tolist() == translation


def test_attention_with_one_group_of_keys_is_no_linear_layer():
    raw = llama_config(vocabulary=32, width=16, layers=1, heads=2, seq_len=8) | {"num_key_value_heads": 1}
    model = Decoder(read_config(raw, "")[1])
    table = pl.explain(model, shapes_of(weights_of(model)), np.zeros((1, 8), np.int32), regime="fp8")
    assert table.note[table.scope == "layers.0.attention.mix"].tolist() == [""]
