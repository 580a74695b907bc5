import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax

import precision_lab as pl
from precision_lab.models.pretrained import open_pretrained
from precision_lab.models.staged import read_weights
from precision_lab.studies.experiments import get_experiment

pytestmark = pytest.mark.usefixtures("quick_compilation")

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

    def log_probabilities(folder):
        pretrained = open_pretrained(str(folder))
        weights = {path: x.astype(np.float32) for path, x in read_weights(pretrained).items()}
        return log_softmax(np.float64(pretrained.model(weights, tokens)[0]), axis=-1)

    p, q = log_probabilities(tiny), log_probabilities(halved)
    kl = run.table("positions").query("regime == 'halved'").kl
    np.testing.assert_allclose(kl, (np.exp(p) * (p - q)).sum(-1), rtol=2e-3)


def test_the_original_as_a_candidate_equals_its_regime(run):
    summary, layers = run.summary.set_index("regime"), run.table("layers").set_index("regime")
    assert summary.index.tolist() == ["fp32", "bf16", "halved", "itself"]
    assert summary.kl_mean["itself"] == summary.kl_mean["bf16"] > 0
    assert layers.relative_error_mean["itself"].tolist() == layers.relative_error_mean["bf16"].tolist()
    assert "itself holds the original's weights exactly." in run.findings


def test_each_tensor_has_its_error_and_its_bits(run, tiny, halved):
    original, changed = (load_file(folder / "model.safetensors") for folder in (tiny, halved))
    rows = run.table("tensors").query("regime == 'halved'").set_index("tensor")
    expected = {
        name: np.linalg.norm(np.float64(changed[name]) - np.float64(x)) / np.linalg.norm(np.float64(x))
        for name, x in original.items()
    }
    assert rows.relative_error.to_dict() == pytest.approx(expected, rel=1e-5)
    assert any(f"halved lost most, relative to each tensor's norm, in {HURT} (F16, 10%)" in s for s in run.findings)
    assert run.summary.bits_per_weight[:3].tolist() == [32, 16, 16]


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
    ],
)
def test_another_shape_is_refused_by_name(config, difference, tiny, copy_checkpoint, refusal):
    assert difference in refusal("run", "exp=kl_vs_fp32", f"model={tiny}", f"candidates={copy_checkpoint(**config)}")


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
    assert "name: mine" in refusal("run", "exp=kl_vs_fp32", f"model={tiny}", "candidates=[bf16]")
