"""`find_mix` on files that their makers' libraries wrote. GGUF files are tested beside llama.cpp."""

import shutil

import numpy as np
import pandas as pd
import pytest

import precision_lab as pl
from precision_lab.data.windows import Window
from precision_lab.devices.compiler import get_backend
from precision_lab.models.loader import open_checkpoint
from precision_lab.models.mixed import mixed, with_weights_of
from precision_lab.models.shipped import as_shipped
from precision_lab.models.staged import counterparts
from precision_lab.runs.findings import Kind
from precision_lab.streaming.programs import Programs
from precision_lab.streaming.regime_sources import Candidate, compare_regimes
from precision_lab.studies.find_mix.findings import Contest, cautions
from tests.conftest import FIXTURES
from tests.printing import check_printed_form, job_in

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.heavy]

STORED = FIXTURES / "stored"
NARROW, WIDE = STORED / "ct_w4a16", STORED / "ct_fp8_static"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mix")
    model = shutil.copytree(STORED / "original", folder / "original")
    shutil.copy(FIXTURES / "tokenizer.json", model)
    return {"model": model, "text": "bundled:paragraph", "max_tokens": 64, "candidates": [NARROW, WIDE], "out": folder}


def stored_bytes(folder):
    return sum(tensor.stored_bytes for tensor in open_checkpoint(str(folder)).tensors.values())


def test_the_mix_lies_between_its_files_and_says_where_each_tensor_comes_from(keys):
    most = (stored_bytes(NARROW) + stored_bytes(WIDE)) // 2
    run = pl.run("find_mix", **keys, max_size=most)
    check_printed_form(run)
    narrow, wide, mix = run.summary.itertuples()
    assert mix.regime == "mix" and [narrow.bytes, wide.bytes] == [stored_bytes(NARROW), stored_bytes(WIDE)]
    assert wide.kl_mean < mix.kl_mean < narrow.kl_mean and narrow.bytes < mix.bytes <= most
    tensors = run.table("tensors")
    assert tensors.bytes.sum() == mix.bytes and tensors.kl_estimate.sum() == pytest.approx(mix.kl_estimate)
    assert 0.5 < narrow.kl_estimate / narrow.kl_mean < 2
    fused = tensors.scope.str.extract(r"(layers\.\d+\.(?:attention(?=\.[qkv]$)|mlp(?=\.(?:gate|up)$)))")[0]
    assert (tensors.groupby(fused).source.nunique() == 1).all() and tensors.groupby(fused).size().max() == 3
    (step,) = run.findings_of(Kind.NEXT)
    assert step.sentence == "Next, take each tensor from this file:" and step.code.endswith(": all the rest")
    page = (run.path / "report.html").read_text()
    assert "<svg" in page and "</i>mix</th>" in page  # with its colour


def test_a_ranking_of_files_suggests_a_mix_that_can_be_made(keys):
    (step, *_) = pl.run("kl_vs_fp32", **keys).findings_of(Kind.NEXT)
    config = job_in(step).config
    assert [each.model for each in config.candidates] == [str(NARROW), str(WIDE)] and config.max_tokens == 64
    assert stored_bytes(NARROW) < config.max_size < stored_bytes(WIDE)


def test_where_a_file_is_the_best_that_fits_it_is_the_answer(keys):
    run = pl.run("find_mix", **keys, max_size=stored_bytes(NARROW))
    assert run.findings[0].startswith("Take ct_w4a16, at ") and not run.findings_of(Kind.NEXT)


def test_a_file_whose_errors_cancel_is_named():
    summary = pd.DataFrame({"regime": ["awq", "gptq", "mix"], "kl_mean": 0.05, "kl_estimate": [2, 0.07, 2]})
    (caution,) = cautions(Contest(summary.iloc[2], None, None, is_one_file=False), summary)
    assert caution.startswith("The errors of awq's tensors cancel")


def test_a_mix_quantises_inputs_and_the_cache_as_its_source_does():
    original, source = open_checkpoint(str(STORED / "original")), open_checkpoint(str(WIDE))
    whole = mixed(source, {weight: source for weight, _ in counterparts(source, source)}, keeps_cache=True)
    fp32, models = pl.get_regime("fp32"), [as_shipped(source), whole, with_weights_of(source, original), source]
    candidates = [Candidate(str(number), model, fp32) for number, model in enumerate(models)]
    windows, programs = [Window(0, np.arange(64, dtype=np.int32))], Programs(original, get_backend())
    positions = compare_regimes(original, windows, [fp32], programs, candidates=candidates).positions
    shipped, of_mix, without_cache, weights_alone = positions.groupby("regime").kl.mean()[:4]
    assert shipped == of_mix > without_cache > weights_alone


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"candidates": [NARROW], "max_size": "1MB"}, "two or more quantised files"),
        ({}, "as in max_size=105MB"),
        ({"max_size": 105}, "That is 105 bytes"),
        ({"max_size": "4500,5MB"}, "one number with no commas"),
        ({"max_size": "4GB 500MB"}, "one number with no commas"),
        ({"max_size": "1kB"}, "The smallest mix of these files takes"),
        ({"candidates": [NARROW, {"model": WIDE, "name": "mix"}]}, "Two rows would be named 'mix'"),
        ({"candidates": [NARROW, {"model": WIDE, "regime": "bf16"}]}, "no regime or kv_cache"),
        ({"max_size": "1MB", "verify_text": "bundled:paragraph"}, "text and verify_text overlap"),
    ],
)
def test_refusals(keys, changes, message):
    with pytest.raises(pl.InputError, match=message):
        pl.run("find_mix", **keys | changes)
