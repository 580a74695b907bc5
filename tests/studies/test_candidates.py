import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax

import precision_lab as pl
from precision_lab.models.differences import other_settings
from precision_lab.models.flax.families import read_config
from precision_lab.models.loader import open_checkpoint
from precision_lab.models.staged import Weight, read_weights
from precision_lab.profiling.costs import count_costs, count_weights
from precision_lab.streaming.weight_errors import HeldAgainst
from precision_lab.studies.candidates import open_candidate
from precision_lab.studies.experiments import get_experiment
from precision_lab.studies.inputs import open_inputs
from precision_lab.studies.keys import CandidateKeys, TextSpec
from tests.conftest import FIXTURES
from tests.printing import check_printed_form

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.heavy]

TEXT = "The ferry left at dawn, and the gulls with it."
HURT = "model.layers.1.mlp.down_proj.weight"


def rewrite(folder, change):
    tensors = {name: np.array(x) for name, x in load_file(folder / "model.safetensors").items()}
    save_file({name: change(name, x) for name, x in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def halved(copy_checkpoint):
    """In FP16, with one tensor a tenth too large."""
    folder = rewrite(copy_checkpoint(), lambda name, x: (x * np.float32(1.1 if name == HURT else 1)).astype(np.float16))
    return folder.rename(folder.with_name("halved"))


@pytest.fixture(scope="module")
def run(tiny, halved, tmp_path_factory):
    out = tmp_path_factory.mktemp("results")
    (out / "text.txt").write_text(TEXT)
    candidates = [f"{halved}/", {"model": tiny, "regime": "bf16", "name": "itself"}]
    return pl.run("kl_vs_fp32", model=tiny, text=out / "text.txt", regimes="bf16", candidates=candidates, out=out)


def test_a_candidate_has_the_kl_between_the_two_whole_models(run, tiny, halved):
    tokens = run.table("positions").query("regime == 'fp32'").token_id.to_numpy()[None]

    model = pl.jit(open_checkpoint(str(tiny)).model.__call__)

    def log_probabilities(folder):
        pretrained = open_checkpoint(str(folder))
        weights = {path: x.astype(np.float32) for path, x in read_weights(pretrained).items()}
        return log_softmax(np.float64(model(weights, tokens)[0]), axis=-1)

    p, q = log_probabilities(tiny), log_probabilities(halved)
    kl = run.table("positions").query("regime == 'halved'").kl
    np.testing.assert_allclose(kl, (np.exp(p) * (p - q)).sum(-1), rtol=2e-3)


def test_the_original_as_a_candidate_equals_its_regime(run):
    summary, layers = run.summary.set_index("regime"), run.table("layers").set_index("regime")
    assert summary.index.tolist() == ["fp32", "bf16", "halved", "itself"]
    assert summary.kl_mean["itself"] == summary.kl_mean["bf16"] > 0
    assert layers.relative_error_mean["itself"].tolist() == layers.relative_error_mean["bf16"].tolist()
    assert "itself holds the original's weights exactly." in run.findings


def test_the_printed_table_is_sorted_and_has_the_files_sizes(run, halved):
    check_printed_form(run)
    stored = sum(tensor.nbytes for tensor in load_file(halved / "model.safetensors").values())
    assert run.summary.set_index("regime").bytes["halved"] == stored
    assert run.brief.index.tolist() == ["bf16", "itself", "halved"]
    assert run.brief.MB["halved"] == f"{stored / 1e6:.3g}"
    assert run.brief["worse than above"].tolist()[:2] == ["-", "not shown"]
    assert run.table("neighbours").closer.tolist() == ["bf16", "itself"]


@pytest.mark.parametrize(
    ("keys", "regimes"),
    [
        ({}, ["fp32", "bf16", "fp16"]),
        ({"candidates": "a.gguf,b.gguf"}, ["fp32"]),
        ({"candidates": ["a.gguf"], "regimes": "bf16,fp16"}, ["fp32", "bf16", "fp16"]),
    ],
)
def test_candidates_bring_no_regime_but_fp32(keys, regimes):
    (job,) = get_experiment("kl_vs_fp32").jobs(keys)
    assert [regime.name for regime in job.config.regimes] == regimes


def test_each_tensor_has_its_error_and_its_bits(run, tiny, halved):
    original, changed = (load_file(folder / "model.safetensors") for folder in (tiny, halved))
    rows = run.table("tensors").query("regime == 'halved'").set_index("tensor")
    expected = {
        name: np.linalg.norm(np.float64(changed[name]) - np.float64(x)) / np.linalg.norm(np.float64(x))
        for name, x in original.items()
    }
    assert rows.relative_error.to_dict() == pytest.approx(expected, rel=1e-5)
    assert f"By estimate, the largest shares of halved's KL come from {HURT} (F16, 100%)." in run.findings
    assert rows.kl_estimate[HURT] == pytest.approx(run.summary.kl_mean[2], rel=0.5)
    assert run.summary.bits_per_weight[:3].tolist() == [32, 16, 16]


def test_blame_goes_by_what_a_change_does_and_not_by_its_size(copy_checkpoint, tmp_path):
    up, down = (f"model.layers.0.mlp.{part}_proj.weight" for part in ("up", "down"))

    def original(name, x):
        if name == up:
            x[0] = 0
        return x

    def unread(name, x):
        if name == down:
            x[:, 0] *= 100  # which reads only zeros
        return original(name, x) * x.dtype.type(1.25 if name == HURT else 1)

    def smoothed(name, x):
        return original(name, x) * x.dtype.type({up: 2, down: 0.5}.get(name, 1))

    model, *others = (rewrite(copy_checkpoint(), change) for change in (original, unread, smoothed))
    candidates = [{"model": folder, "name": name} for folder, name in zip(others, ["unread", "smoothed"], strict=True)]
    (tmp_path / "text.txt").write_text(TEXT)
    run = pl.run("kl_vs_fp32", model=model, text=tmp_path / "text.txt", candidates=candidates, out=tmp_path)
    rows = run.table("tensors").query("regime == 'unread'").set_index("tensor")
    assert (rows.relative_error.idxmax(), rows.kl_estimate.idxmax()) == (down, HURT)
    assert any(each.startswith("smoothed lost most") and "their errors cancel" in each for each in run.findings)


def test_a_scalar_weight_has_its_relative_error():
    weight = Weight("gain", ())

    def model(value):
        head = SimpleNamespace(weight=weight)
        return SimpleNamespace(stages=[], head=head, module_name=None, read=lambda *_: np.array(value, np.float32))

    assert HeldAgainst(model(2.5), model(2)).relative_error(weight) == 0.25


def test_a_weight_that_differs_and_was_not_scored_has_no_estimate(tiny, halved):
    inputs = open_inputs(str(tiny), TextSpec("bundled:paragraph"), 8)
    table = open_candidate(CandidateKeys(model=str(halved)), inputs).tensors(inputs.pretrained, scores={})
    assert table.kl_estimate.isna().tolist() == (table.relative_error > 0).tolist() and table.relative_error.any()


def test_weights_are_counted_by_stage_as_in_a_whole_pass(copy_checkpoint):
    inputs = open_inputs(str(copy_checkpoint("t5")), TextSpec("bundled:paragraph"), 8)
    assert count_weights(inputs.pretrained).weights == count_costs(inputs.pretrained, inputs.windows[0]).weights


def test_its_config_names_the_same_candidates_again(run):
    (job,) = get_experiment(str(run.path / "config.yaml")).jobs({})
    assert [(each.label, each.regime.name) for each in job.config.candidates] == [
        ("halved", "fp32"),
        ("itself", "bf16"),
    ]


@pytest.mark.parametrize(
    ("config", "difference"),
    [
        ({"vocab_size": 999}, "it has 999 tokens in its vocabulary, and the original has"),
        ({"num_hidden_layers": 2}, "it has 2 layers, and the original has 3"),
        ({"intermediate_size": 7}, "its layers.0.mlp.down.weight has the shape"),
        ({"model_type": "phi3"}, "it is no 'llama' model"),
    ],
)
def test_another_shape_is_refused_by_name(config, difference, tiny, copy_checkpoint, refusal):
    assert difference in refusal("run", "exp=kl_vs_fp32", f"model={tiny}", f"candidates={copy_checkpoint(**config)}")


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("llama", {"max_position_embeddings": 77, "tie_word_embeddings": False}, []),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 1.0, "rope_theta": 50.0}}, []),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, ["the RoPE scaling is linear, and the o"]),
        ("llama", {"rms_norm_eps": 0.5, "hidden_act": "relu"}, ["the norms' epsilon is 0.5,", "activation is relu,"]),
        ("mistral", {"sliding_window": None}, ["the sliding window is none in layer 0, and the original's is"]),
        ("gemma3", {"query_pre_attn_scalar": 4}, ["the scale of attention scores is 0.5 in layer 0,"]),
        ("qwen3_moe", {"norm_topk_prob": False}, ["norm_topk_prob is false, and the original's is true"]),
    ],
)
def test_settings_differ_where_they_change_the_logits(name, changes, words):
    raw = json.loads((FIXTURES / name / "config.json").read_text())
    raw |= {"rope_theta": 50.0, "rope_parameters": None, "rope_scaling": None} if name == "llama" else {}
    found = other_settings(read_config(raw, name)[1], read_config(raw | changes, name)[1])
    assert len(found) == len(words)
    assert all(map(str.startswith, found, words)), found


def test_quantised_activations_are_recorded_and_said(copy_checkpoint):
    inputs = open_inputs(str(copy_checkpoint("stored/original")), TextSpec("bundled:paragraph"), 8)
    fp8, weights_only = (
        open_candidate(CandidateKeys(model=str(FIXTURES / "stored" / name)), inputs)
        for name in ("ct_fp8_dynamic", "ct_w4a16")
    )
    assert fp8.identity()["also_quantises"] == "FP8 activations"
    assert fp8.remarks() == ["ct_fp8_dynamic ran as its config asks, with FP8 activations."]
    assert not weights_only.remarks()


def test_a_missing_candidate_is_told_of_by_its_own_key(tiny, refusal):
    assert "no folder ./gone. Give candidates=" in refusal(
        "run", "exp=kl_vs_fp32", f"model={tiny}", "candidates=./gone"
    )


def test_other_tokens_are_refused_by_name(tiny, copy_checkpoint, refusal):
    file = copy_checkpoint() / "tokenizer.json"
    fields = json.loads(file.read_text())
    vocabulary = fields["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(fields))
    message = refusal("run", "exp=kl_vs_fp32", f"model={tiny}", f"candidates={file.parent}")
    assert "is 'b', and the original's is 'a'" in message


def test_two_rows_may_not_share_a_name(tiny, tmp_path, refusal):
    shutil.copytree(tiny, tmp_path / "bf16")
    assert "name: mine" in refusal("run", "exp=kl_vs_fp32", f"model={tiny}", "regimes=bf16", "candidates=[bf16]")
