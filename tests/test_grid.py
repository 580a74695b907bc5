"""Every study on every kind of model. The cases, and what is expected of each, are the grid in the manual."""

import functools
import importlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import precision_lab as pl
from precision_lab.studies.experiments import list_experiments

pytestmark = pytest.mark.usefixtures("quick_compilation")

BUILT_IN = {"Llama": "llama", "Mixtral": "mixtral"}
BRIDGED = {"Qwen3.5": "qwen3_5_moe_text", "Mistral 3": "mistral3"}
TEXT = {"text": "bundled:paragraph", "max_tokens": 32}
NARROW_CACHE = {"name": "cache", "base": "fp32", "rules": [{"role": "kv_cache", "format": "e4m3"}]}


def read_grid():
    """For each study and model, its cell."""
    section = (
        (Path(__file__).parents[1] / "docs/models.md")
        .read_text()
        .partition("## Which study takes")[2]
        .partition("\n## ")[0]
    )
    header, _, *rows = (line.strip("|").split("|") for line in re.findall(r"^\|.*", section, re.MULTILINE))
    models = [re.search(r"\((.*)\)", title)[1] for title in header[1:]]
    return {
        (study.strip(" `"), model): cell.strip()
        for study, *cells in rows
        for model, cell in zip(models, cells, strict=True)
    }


GRID = read_grid()


@pytest.fixture(scope="module")
def folder_of(copy_checkpoint, tmp_path_factory):
    @functools.cache
    def write(model):
        if model in BUILT_IN:
            return copy_checkpoint(BUILT_IN[model])
        current = importlib.import_module("tests.models.pytorch.current_models")
        return current.write(BRIDGED[model], tmp_path_factory.mktemp("grid"))

    return write


def prompts_in(folder):
    """One prompt that fills a batch of the text's shape, so that a bridged model is exported only once."""
    (folder / "prompts.jsonl").write_text(json.dumps({"prompt": "x" * 30}))
    return {"text": folder / "prompts.jsonl", "new_tokens": 3}


def rounded(model, folder, is_rounded=lambda name: True):
    """A copy in which some tensors are multiples of 1/64."""
    file = shutil.copytree(model, folder) / "model.safetensors"
    tensors = load_file(file)
    save_file(
        tensors | {name: (np.round(x * 64) / 64).astype(x.dtype) for name, x in tensors.items() if is_rounded(name)},
        file,
    )
    return folder


def unseen_text(folder):
    (folder / "unseen.txt").write_text("Rounding twice is not rounding o")
    return folder / "unseen.txt"


def kl_vs_fp32(run, model, folder):
    done = run(**TEXT, regimes=[NARROW_CACHE], candidates=[rounded(model, folder / "rounded")])
    assert (done.summary.kl_mean[1:] > 1e-6).all() and done.table("tensors").kl_estimate.max() > 1e-7
    assert ("routing" in done.tables) == any(".experts." in name for name in load_file(model / "model.safetensors"))
    return done


def find_mix(run, model, folder):
    """Each file has spoilt another layer, so the best mix is the original."""
    files = [rounded(model, folder / str(n), lambda name, n=n: f"layers.{n}." in name) for n in (0, 1)]
    done = run(**TEXT, verify_text=unseen_text(folder), candidates=files, max_size="1GB")
    assert done.summary.kl_mean[2] < 1e-10 < 1e-6 < done.summary.kl_mean[:2].min()
    return done


def activation_audit(run, model, folder):
    done = run(**TEXT, regimes="fp32")
    assert done.table("operations").scope.str.startswith("layers.1.").any()
    return done


def checkpoint_audit(run, model, folder):
    done = run()
    assert done.summary.elements[0] == sum(x.size for x in load_file(model / "model.safetensors").values())
    return done


def find_policy(run, model, folder):
    done = run(**TEXT, verify_text=unseen_text(folder), base=NARROW_CACHE, kl_budget=1.0)
    assert done.summary.kl_mean[1] > 1e-6 and done.summary.meets_budget.all()
    return done


def engine_mismatch(run, model, folder):
    done = run(**prompts_in(folder), sampler="fp32", samples=1, regimes="fp32")
    assert done.summary.set_index("regime").logprob_rmse["engine"] < 1e-4
    return done


def greedy_divergence(run, model, folder):
    done = run(**prompts_in(folder), regimes="fp32", batch_sizes=1)
    assert done.summary.new_tokens[0] == 3
    return done


def grad_underflow(run, model, folder):
    done = run(**TEXT, regimes="fp32", formats="fp16", loss_scales=[1.0, 2.0**-24])
    lost = done.summary.query("kind == 'weight'").set_index("loss_scale").to_zero_fraction
    assert lost[1.0] < 0.1 < 0.9 < lost[2.0**-24]
    return done


def throughput(run, model, folder):
    done = run(regimes="fp32", batch_size=1, seq_len=32, matmul_size=16, repeats=2, warmup=1, min_seconds=0)
    assert done.summary.step_seconds[0] > 0


def finetune(run, model, folder):
    sizes = {"steps": 2, "batch_size": 1, "seq_len": 16, "eval_tokens": 16, "stats_every": None}
    done = run(text="bundled:paragraph", regimes="fp32", seeds=[0], **sizes)
    assert list(done.path.rglob("model.safetensors"))
    return done


def cases():
    for study, model in GRID:
        yield pytest.param(study, model, marks=pytest.mark.heavy if model in BUILT_IN else pytest.mark.torch)


def test_the_grid_has_every_study_that_takes_a_model():
    studies = {each.study for each in list_experiments() if "model" in each.config_class.model_fields}
    assert set(GRID) == {(study, model) for study in {*studies, "explain"} for model in BUILT_IN | BRIDGED}


@pytest.mark.parametrize(("study", "model"), list(cases()))
def test_a_cell_of_the_grid(study, model, folder_of, tmp_path, cli):
    cell, checkpoint = GRID[study, model], folder_of(model)
    run = functools.partial(pl.run, study, model=checkpoint, out=tmp_path / "runs")
    if study == "explain":
        status, printed = cli("explain", "regime=bf16_amp", f"model={checkpoint}")
        assert status == 0 and re.search(r"layers\.\S*norm +fp32", printed)
    elif cell.startswith("No: "):
        with pytest.raises(pl.InputError, match=cell.removeprefix("No: ")):
            globals()[study](run, checkpoint, tmp_path)
    elif done := globals()[study](run, checkpoint, tmp_path):
        said = " ".join(done.findings)
        assert ("ran the whole prefix again" in said) == (cell == "Yes, with no cache")
        assert ("The vision tower" in said) == (model == "Mistral 3" and cell != "Yes, with its tower")
