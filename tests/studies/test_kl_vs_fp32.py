import json
import socket

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

import precision_lab as pl

pytestmark = pytest.mark.usefixtures("quick_compilation")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("results")
    return pl.run(
        "kl_vs_fp32", model=tiny, text="bundled:paragraph", seq_len=48, regimes=["bf16", "fp16", "fp64"], out=out
    )


def test_the_summary_follows_from_the_positions(run):
    summary, by_regime = run.summary.set_index("regime"), run.table("positions").groupby("regime", sort=False)
    assert summary.index.tolist() == ["fp32", "bf16", "fp16", "fp64"]
    assert summary.positions.tolist() == [391] * 4  # the paragraph's bytes
    np.testing.assert_allclose(summary.kl_mean, by_regime.kl.mean())
    np.testing.assert_allclose(summary.perplexity_ratio, summary.perplexity / summary.perplexity["fp32"])
    assert summary.top1_flips.tolist() == by_regime.flip.sum().tolist()
    assert (summary.kl_mean_low <= summary.kl_mean).all() and (summary.kl_mean <= summary.kl_mean_high).all()


def test_three_more_bits_are_about_64_times_closer(run):
    kl = run.summary.set_index("regime").kl_mean
    assert kl["fp32"] == 0 < kl["fp64"] < 1e-9
    assert 32 < kl["bf16"] / kl["fp16"] < 128
    assert run.findings[2].startswith(f"fp16 is about {kl['bf16'] / kl['fp16']:.2g} times closer to fp32 than bf16")


def test_the_stored_run_is_whole_and_names_no_host(run):
    pd.testing.assert_frame_equal(pd.read_csv(run.path / "summary.csv").assign(reason=""), run.summary)
    manifest = json.loads((run.path / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["status"]) == (3, "finished")
    assert manifest["canaries"] and all(canary["passed"] for canary in manifest["canaries"])
    assert [pl.get_regime(fields) for fields in manifest["regimes"]] == list(map(pl.get_regime, run.summary.regime))
    assert f'"{socket.gethostname()}"' not in json.dumps(manifest)
    assert "".join(run.table("positions").query("regime == 'fp32'").token).startswith("The ferry left")


def test_its_config_reruns_it_and_can_keep_the_text_out(run, cli):
    status, printed = cli("run", f"exp={run.path / 'config.yaml'}", "regimes=bf16", "store_tokens=false", "out=again")
    (again,) = pl.load_results("again")
    assert status == 0
    assert printed.index(again.findings[0]) < printed.index("KL (nats)") < printed.index("Next, ")
    assert again.notes[0] not in printed and str(again.path / "report.html") in printed
    pd.testing.assert_frame_equal(again.summary, run.summary[:2])
    assert not [column for column in again.table("positions") if "token" in column or "_id" in column]


def test_overflow_is_a_result_and_is_not_averaged_away(copy_checkpoint, cli, tmp_path):
    folder = copy_checkpoint("llama_linear")
    tensors = {name: np.array(x) for name, x in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][ord("!") - 33] = 1e5  # the tokenizer's first byte
    save_file(tensors, folder / "model.safetensors")
    (tmp_path / "a.jsonl").write_text('{"text": "calm"}\n{"text": "loud!"}')

    status, printed = cli("run", "exp=kl_vs_fp32", f"model={folder}", "text=a.jsonl", "regimes=[fp16]")
    row = pl.load_results().summary.iloc[1]
    assert status == 0
    assert "fp16 is broken: it gives non-finite logits at 5 of 9 positions, starting in embed" in printed
    assert row[["kl_mean", "kl_median", "kl_max", "perplexity", "top1_flip_rate"]].isna().all()
    assert row.kl_mean_finite > 0


@pytest.mark.hub
@pytest.mark.parametrize(
    ("text", "positions", "perplexity", "bf16", "fp16"),
    [
        ("paragraph", 79, 30.998, (1.96e-3, 6.8e-4), (1.78e-5, 1.2e-5)),
        ("long", 497, 26.3217, (1.36e-3, 8.1e-4), (1.69e-5, 1.2e-5)),
    ],
)
def test_smollm2_agrees_with_pytorch(text, positions, perplexity, bf16, fp16, tmp_path):
    """Mean and median KL as measured with PyTorch 2.13 and Transformers 5.27, eager, on a CPU."""
    regimes = ["bf16", "fp16", "fp64", "fp16_naive"]
    summary = pl.run("kl_vs_fp32", model=SMOLLM2, text=f"bundled:{text}", regimes=regimes, out=tmp_path).summary
    summary = summary.set_index("regime")
    assert summary.positions["fp32"] == positions
    assert summary.perplexity["fp32"] == pytest.approx(perplexity, rel=1e-4)
    ratios = summary.loc[["bf16", "fp16"], ["kl_mean", "kl_median"]].to_numpy() / [bf16, fp16]
    assert (abs(np.log(ratios)) < np.log(1.5)).all()
    assert 0 < summary.kl_mean["fp64"] < 1e-9
    assert summary.kl_mean["fp16_naive"] == pytest.approx(7, abs=0.3)
    assert not summary.nonfinite_positions.any()


@pytest.mark.hub
def test_pythia_with_fused_kernels_agrees_with_the_default_attention_of_transformers(tmp_path):
    """Median KL as measured with PyTorch 2.13 and Transformers 5.27, on a CPU."""
    run = pl.run(
        "kl_vs_fp32",
        model="EleutherAI/pythia-160m",
        regimes="bf16_fused,fp16_fused",
        text="bundled:paragraph",
        out=tmp_path,
    )
    assert (abs(np.log(run.summary.kl_median[1:] / [0.560, 0.01054])) < np.log(1.25)).all()
