"""`activation_audit`: on a model with a planted fault, and on real ones."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import precision_lab as pl
from precision_lab.analysis import ranges
from precision_lab.data.texts import read_documents
from precision_lab.data.windows import Window
from precision_lab.devices.compiler import get_backend
from precision_lab.models.loader import open_checkpoint
from precision_lab.streaming.probing import probe_regimes

pytestmark = pytest.mark.usefixtures("quick_compilation")

SHORT = {"text": "bundled:paragraph", "max_tokens": 48}


@pytest.mark.heavy
def test_the_planted_fault_is_named_and_trips_the_gate(faulty, cli):
    status, printed = cli(
        "run", "exp=activation_audit", f"model={faulty}", "max_tokens=48", "regimes=fp16", "fail_on=degraded"
    )
    summary = pl.load_results().summary.set_index("regime")
    assert status == 1
    assert summary.verdict.to_dict() == {"fp32": "safe", "fp16": "broken"}
    assert summary.loc["fp16", ["first_scope", "first_op", "cause"]].tolist() == [
        "layers.1.mlp.up",
        "dot_general",
        "fatal",
    ]
    assert "model.layers.1.mlp.up_proj" in printed and "1 window of 48 tokens" in pl.load_results()[0].notes[-1]


@pytest.mark.parametrize("study", ["activation_audit", "kl_vs_fp32"])
@pytest.mark.heavy
def test_no_regime_is_blamed_for_a_checkpoint_that_is_not_finite_in_fp32(study, copy_checkpoint, tmp_path):
    file = (folder := copy_checkpoint()) / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * np.nan}, file)
    run = pl.run(study, model=folder, **SHORT, regimes="fp16", out=tmp_path)
    assert run.verdicts == {"fp32": "broken", "fp16": "unverified"}
    assert run.summary.reason[1] == "FP32 itself is not finite." and "exp=checkpoint_audit" in run.answer[-1]


@pytest.fixture(scope="module")
def loud_scores(copy_checkpoint):
    """Layer 0's keys share a large bias, which softmax cancels. Only QKᵀ overflows FP16."""
    folder = copy_checkpoint("gpt2")
    tensors = {name: np.array(x, np.float32) for name, x in load_file(folder / "model.safetensors").items()}
    bias = tensors[next(name for name in tensors if name.endswith("h.0.attn.c_attn.bias"))].reshape(3, -1)
    weight = tensors[next(name for name in tensors if name.endswith("h.0.attn.c_attn.weight"))]
    weight.reshape(-1, *bias.shape)[:, :2, 0], bias[:2, 0] = 0, 300
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("study", ["activation_audit", "kl_vs_fp32"])
@pytest.mark.slow
def test_a_fault_of_eager_attention_alone_is_said_to_be_so(study, loud_scores, tmp_path):
    run = pl.run(study, model=loud_scores, **SHORT, regimes="fp16", out=tmp_path)
    assert run.summary.regime.tolist() == ["fp32", "fp16"] and np.isnan(run.summary.kl_mean[1])
    assert "fp16 is broken, but fp16_fused is" in run.answer[1] and "Transformers by default" in run.answer[1]


@pytest.mark.heavy
def test_a_fault_that_fused_kernels_share_is_not_put_down_to_them(faulty, tmp_path):
    run = pl.run("kl_vs_fp32", model=faulty, **SHORT, regimes="fp16", out=tmp_path)
    assert np.isnan(run.summary.kl_mean[1]) and "fp16_fused" not in " ".join(run.findings)


@pytest.mark.slow
def test_shares_leave_padding_out(tiny):
    pretrained, regimes = open_checkpoint(str(tiny)), list(map(pl.get_regime, ["fp32", "nvfp4"]))

    def zeroed(*texts):
        windows = [Window(i, np.array(tokens, np.int32)) for i, tokens in enumerate(texts)]
        table = ranges.operations(*probe_regimes(pretrained, windows, regimes, get_backend()).values())
        return table.query("recipe == 'nvfp4'").set_index("scope").zeroed_share["layers.0.attention.q"]

    # The first projection sees each token by itself, so only the counts of tokens matter.
    assert 0 < zeroed([1, 2] * 12, [2, 1]) == zeroed([1, 2] * 13)


def audit(model, regimes, tmp_path, **keys):
    run = pl.run("activation_audit", model=model, regimes=regimes, out=tmp_path, **keys)
    return run.summary.set_index("regime"), run.table("operations")


def peak(operations, regime, scope, op):
    return operations.query("regime == @regime and scope == @scope and op == @op").peak.max()


@pytest.fixture
def translation(tmp_path):
    (paragraph,) = read_documents("bundled:paragraph")
    german = "Die Fähre legte ab. Am Mittag wusste die ganze Insel, dass sie nichts als Orangen geladen hatte."
    row = {"prompt": f"translate English to German: {paragraph.text}", "text": f"{german} Niemand wollte sie kaufen."}
    (tmp_path / "t5.jsonl").write_text(json.dumps(row))
    return tmp_path / "t5.jsonl"


# The figures below were measured with PyTorch 2.13 and Transformers 5.27, eager, on a CPU.
FAULT = ["verdict", "first_scope", "first_op", "cause"]


@pytest.mark.hub
def test_smollm2_silently_zeroes_in_a_norm(tmp_path):
    summary, operations = audit("HuggingFaceTB/SmolLM2-135M", "fp16_naive", tmp_path)
    assert summary.loc["fp16_naive", FAULT].tolist() == ["broken", "layers.3.attention.norm", "square", "zeroes"]
    assert peak(operations, "fp16_naive", "layers.3.attention.norm", "square") ** 0.5 == pytest.approx(657, abs=1)
    assert summary.peak["fp32"] == pytest.approx(19_279, rel=1e-4)


@pytest.mark.hub
@pytest.mark.long
def test_pythia_overflows_in_its_scores_and_rounds_its_logits(tmp_path):
    summary, operations = audit("EleutherAI/pythia-160m", ["bf16", "fp16"], tmp_path)
    assert summary.loc["fp16", FAULT].tolist() == ["broken", "layers.4.attention.scores", "dot_general", "fatal"]
    assert summary.loc["bf16", FAULT].tolist() == ["broken", "head", "dot_general", "rounding"]
    assert peak(operations, "fp16", "layers.4.attention.scores", "dot_general") == pytest.approx(80_950, rel=1e-4)
    assert summary.peak["fp16"] == pytest.approx(847_253, rel=1e-4)


@pytest.mark.hub
@pytest.mark.long
def test_flan_t5_overflows_in_its_residual_stream_and_t5_is_tight(translation, tmp_path):
    summary, operations = audit("google/flan-t5-small", "fp16", tmp_path, text=translation)
    assert summary.loc["fp16", FAULT].tolist() == ["broken", "encoder.layers.2.mlp.residual", "add", "fatal"]
    assert summary.peak["fp16"] == pytest.approx(131_843, rel=1e-4)
    assert peak(operations, "fp16", "encoder.layers.7.mlp.down", "dot_general") > 65_504
    summary, _ = audit("google-t5/t5-small", "fp16", tmp_path, text=translation)
    assert summary.loc["fp16", ["verdict", "peak"]].tolist() == ["tight", pytest.approx(24_260, rel=1e-4)]


@pytest.mark.hub
def test_gpt2_overflows_harmlessly(tmp_path):
    summary, operations = audit("openai-community/gpt2", "fp16", tmp_path)
    overflows = operations.query("overflow != ''")
    assert summary.verdict["fp16"] == "safe"
    assert set(zip(overflows.op, overflows.overflow, strict=True)) == {("integer_pow", "harmless")}
    assert overflows.peak.max() == pytest.approx(245_853, rel=1e-4)
