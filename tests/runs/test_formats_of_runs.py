"""What a release stored must open in every later one. Never regenerate these files.

The first release wrote `format_1` and `format_1_more/unclosed_t5`, and the second the rest of `format_1_more`.
"""

import json
import shutil
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from tokenizers import Tokenizer, processors

import precision_lab as pl
from precision_lab.report.quoting import to_pass_on
from precision_lab.runs.results import open_run
from precision_lab.runs.store import FORMAT_VERSION
from precision_lab.studies.experiments import get_experiment
from precision_lab.training.loop import Trainer

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIRST, MORE, FORMAT_2 = FIXTURES / "format_1", FIXTURES / "format_1_more", FIXTURES / "format_2"


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def first_run(tmp_path):
    """The first release's finished run, as if it had stored `fields` too."""

    def open_with(**fields):
        folder = shutil.copytree(FIRST / "finished", tmp_path / "run")
        manifest = json.loads((folder / "manifest.json").read_text())
        (folder / "manifest.json").write_text(json.dumps(manifest | fields))
        return open_run(folder)

    return open_with


def test_a_finished_run_opens_whole(cli, tmp_path):
    before = files_of(FIRST / "finished")
    (run,) = pl.load_results(FIRST / "finished")
    assert {name: len(run.table(name)) for name in run.tables} == {"summary": 3, "positions": 72, "layers": 15}
    assert run.summary.kl_mean.tolist() == [0, 0.0009332627621227793, 0.1145957076977333]
    assert [pl.get_regime(fields) for fields in run.manifest["regimes"]] == list(map(pl.get_regime, run.summary.regime))
    assert run.shown.index.tolist().count("  95% interval") == 3
    assert [cli(verb, run.path)[0] for verb in ("report", "resume")] == [0, 0]
    assert "<svg" in (tmp_path / "report.html").read_text()
    assert files_of(run.path) == before


def test_a_run_of_format_2_opens_whole(cli):
    (run,) = pl.load_results(FORMAT_2 / "finished")
    rows = {name: len(run.table(name)) for name in run.tables}
    assert rows == {"summary": 2, "positions": 48, "layers": 10, "by_position": 2}
    assert (run.kind, cli("report", run.path, "--markdown")[0]) == ("kl_vs_fp32 with view=positions", 0)


def test_the_findings_of_format_2_keep_their_text_and_get_their_kinds():
    run = open_run(FORMAT_2 / "finished")
    assert run.findings == json.loads((run.path / "manifest.json").read_text())["findings"]
    assert [finding.kind for finding in run.findings] == ["caution", "next", "note", "note", "note"]
    assert run.findings[0].row == "bf16" and run.findings[1].code.startswith("python -m precision_lab run")


def test_a_run_of_format_3_opens_whole(cli):
    (run,) = pl.load_results(FIXTURES / "format_3/finished")
    rows = {name: len(run.table(name)) for name in run.tables}
    assert rows == {"summary": 3, "positions": 72, "layers": 12, "tensors": 40, "neighbours": 1}
    assert run.brief.MB.to_dict() == {"ct_fp8_static": "0.0372", "ct_w4a16": "0.0307"}
    kinds = {"answer": 3, "caution": 1, "detail": 7, "next": 2, "note": 4}
    assert Counter(finding.kind for finding in run.findings) == kinds
    assert cli("report", run.path, "--markdown")[0] == 0


@pytest.mark.heavy
def test_every_published_run_makes_a_page(cli, monkeypatch):
    monkeypatch.setattr("precision_lab.report.svg.as_svg", lambda draw, name: "<svg></svg>")
    runs = pl.load_results(Path(__file__).parents[2] / "results/published")
    assert {cli("report", run.path)[0] for run in runs} == {0}


@pytest.mark.heavy
def test_a_run_of_a_folded_study_is_made_again_and_compared(cli, tiny, tmp_path, quick_compilation):
    shutil.copytree(tiny, "llama")
    Path("notes.txt").write_text("The quick brown fox jumps over the lazy dog, twice.")
    old, new = open_run(MORE / "ladder"), pl.run(MORE / "ladder/config.yaml", out="new")
    pd.testing.assert_frame_equal(
        new.summary[["regime", "bits_per_value", "kl_mean"]],
        old.summary[["regime", "bits_per_value", "kl_mean"]],
        rtol=0.05,
    )
    assert list(new.shown) == list(old.shown)
    assert cli("diff", old.path, "new", "fail_on=worse")[0] == 0
    assert cli("report", old.path, new.path)[0] == 0
    page = (tmp_path / "report.html").read_text()
    assert "The format ladder" in page and "How far each regime" not in page and "The studies differ" not in page


def test_a_ladder_does_not_stand_in_for_a_plain_comparison(cli):
    status, printed = cli("diff", FIRST / "finished", MORE / "ladder")
    assert status == 2 and "kl_vs_fp32 with view=bits" in printed


@pytest.mark.parametrize(("study", "view"), [("format_ladder", "bits"), ("KL_by_position", "positions")])
def test_a_file_that_names_a_folded_study_keeps_its_defaults(study, view, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"study: {study}\nmodel: m")
    (job,) = get_experiment(str(tmp_path / "mine.yaml")).jobs({})
    assert (job.study, job.view) == ("kl_vs_fp32", view)
    assert [regime.name for regime in job.config.regimes] == ["fp32", "bf16", "fp16"]


@pytest.mark.parametrize(
    ("folder", "losses"),  # as the run's own release ended it, when never interrupted
    [
        (FIRST / "interrupted", [5.517699]),
        pytest.param(FORMAT_2 / "interrupted", [5.535739], marks=pytest.mark.heavy),
        pytest.param(MORE / "interrupted", [5.535739, 5.535729], marks=pytest.mark.heavy),
    ],
)
def test_an_interrupted_run_resumes_from_its_checkpoint(folder, losses, cli, caplog, monkeypatch, quick_compilation):
    advance, taken = Trainer.advance, []

    def counting(self, regime, seed, state, trial, count):
        taken.append(count)
        return advance(self, regime, seed, state, trial, count)

    monkeypatch.setattr(Trainer, "advance", counting)
    shutil.copytree(folder, "run")
    assert cli("resume", "run")[0] == 0
    assert "damaged" not in caplog.text and sum(taken) == 2
    assert pl.load_results("run").summary.eval_loss.tolist() == pytest.approx(losses, rel=1e-5)
    assert json.loads(Path("run/manifest.json").read_text())["format_version"] == FORMAT_VERSION


def test_a_resumed_run_reads_the_tokens_that_it_began_with_each_time(cli, copy_checkpoint, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    shutil.copytree(copy_checkpoint("t5"), "t5_closing")
    tokenizer = Tokenizer.from_file("t5_closing/tokenizer.json")
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.save("t5_closing/tokenizer.json")
    monkeypatch.setattr(Trainer, "train", interrupt)
    began_with = open_run(shutil.copytree(MORE / "unclosed_t5", Path("run"))).manifest["text"]["sha256"]
    assert [cli("resume", "run")[0] for _ in range(2)] == [130, 130]
    assert open_run(Path("run")).manifest["text"]["sha256"] == began_with

    assert cli("run", "exp=run/config.yaml", "out=anew")[0] == 130
    assert open_run(*Path("anew").iterdir()).manifest["text"]["sha256"] != began_with


@pytest.mark.parametrize("token", ["a", "it's", "'\"", "\\", "'), where", "\n", ", is at", "猫", ""])
def test_a_stored_finding_loses_its_token_and_nothing_else(token, first_run):
    findings = [
        f"The largest is 900 after layers.1, in channel 5 at position 0 ({token!r}), where the median is 1.52.",
        f"The worst token, {token!r}, is at step 35 of rollout 1.",
    ]
    run = first_run(findings=findings, text={"name": "mine.txt", "tokens": 24, "sha256": ""})
    assert run.findings == to_pass_on(run, quote=True).findings == findings
    assert to_pass_on(run, quote=False).findings == [
        "The largest is 900 after layers.1, in channel 5 at position 0, where the median is 1.52.",
        "The worst token is at step 35 of rollout 1.",
    ]


def test_a_training_run_with_unpaired_verdicts_says_so(first_run, cli):
    run = first_run(tables=["summary", "seeds"])
    pd.DataFrame({"regime": ["fp16"], "verdict": "within"}).to_parquet(run.path / "seeds.parquet")
    assert "predates paired verdicts" in cli("report", run.path, "--markdown")[1]


def test_conversations_that_were_cut_name_their_limit(first_run, cli):
    text = {"name": "a.jsonl", "tokens": 700, "sha256": "", "longest_window": 512, "chats": 2, "cut_chats": 1}
    assert "1 of 2 conversations cut at 512 tokens" in cli("report", first_run(text=text).path, "--markdown")[1]


@pytest.mark.parametrize("fields", [{"findings": "no list"}, {"findings": [5]}, {"text": []}, {"display": None}])
def test_a_damaged_manifest_is_not_upgraded(fields, first_run):
    with pytest.raises(pl.InputError, match=r"manifest\.json is missing or damaged"):
        first_run(**fields)


def test_a_later_format_is_refused(first_run):
    with pytest.raises(pl.InputError, match=f"run format {FORMAT_VERSION + 1}, .* Upgrade precision_lab"):
        first_run(format_version=FORMAT_VERSION + 1, status={"of": "another shape"})


def test_a_regime_file_means_what_it_meant():
    rules = [{"role": "scores", "format": "fp32"}, {"scope": "layers.*.mlp", "recipe": "mxfp8", "operands": "weights"}]
    expected = pl.get_regime({"name": "mine", "base": "fp16_scaled", "rules": rules, "subnormals": "flush"})
    assert pl.get_regime(FIRST / "regime.yaml") == expected
