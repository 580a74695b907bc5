"""The next command asks what the run asked, and names regimes by their files."""

import pandas as pd
import pytest

from precision_lab.studies.commands import next_step, with_regime_files
from precision_lab.studies.experiments import get_experiment
from precision_lab.studies.kl_vs_fp32.next_steps import next_steps
from tests.printing import job_in
from tests.stored_runs import new_run

INLINE = {"name": "it's mine", "base": "bf16", "rules": [{"role": "head", "format": "fp32"}]}


def job_of(**keys):
    (job,) = get_experiment("kl_vs_fp32").jobs(keys)
    return job


@pytest.mark.parametrize("kv_cache", [None, "q8_0"])
def test_the_same_question_comes_back_whole_with_no_json_of_a_regime(kv_cache, tmp_path):
    (file := tmp_path / "my $file.yaml").write_text("{base: fp16, subnormals: flush}")
    regimes = ["bf16", str(file), INLINE, INLINE | {"name": "IT'S MINE"}, "p=f32,c=f16,o=f16"]
    candidates = ["a b.gguf", {"model": "c", "regime": INLINE | {"name": "other"}, "name": "d"}]
    keys = {"text": "a;b.csv", "text_field": "body", "strict": False, "out": "else where", "mesh": {"data": 2}}
    job = job_of(regimes=regimes, candidates=candidates, kv_cache=kv_cache, **keys)
    step = next_step("ask", "kl_vs_fp32", job.config, regimes=job.config.regimes[1:], candidates=job.config.candidates)
    folder = new_run(tmp_path)
    (step,) = with_regime_files([step], job.regime_files, folder)
    assert job_in(step).config == job.config
    assert str(file) in step.code and "rules" not in step.code
    assert len(list(folder.path.glob("*.regime.yaml"))) == 4


@pytest.mark.parametrize(
    ("verdicts", "study", "promote_to"),
    [
        ({"bf16": "degraded"}, "find_policy", "fp32"),
        ({"bf16_naive": "degraded"}, "activation_audit", None),  # no rule gives its weights their digits back
        ({"device_default": "degraded"}, "activation_audit", None),
        ({"int4": "broken", "bf16": "safe"}, "find_policy", "bf16"),
        ({"int4": "broken", "bf16": "degraded"}, "find_policy", "fp32"),
    ],
)
def test_a_search_is_suggested_only_where_it_can_succeed(verdicts, study, promote_to):
    summary = pd.DataFrame({"verdict": ["safe", *verdicts.values()], "positions": 20, "nonfinite_positions": 0})
    (step,) = next_steps(summary, [], job_of(regimes=list(verdicts), max_tokens=20).config, [])
    job = job_in(step)
    assert (job.study, getattr(job.config, "promote_to", None)) == (study, promote_to)
    assert job.config.max_tokens == (None if study == "find_policy" else 20)  # too few for a search
