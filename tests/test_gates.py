"""What a CI job sees: statuses, JSON, Markdown, and what moved between two runs."""

import json
import math
import re
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt

import precision_lab as pl
from precision_lab.analysis.seeds import compare_seeds
from precision_lab.report.changes import compare_runs
from precision_lab.report.exchange import run_as_markdown
from precision_lab.runs.findings import Finding, Kind, with_code
from precision_lab.runs.results import open_run
from precision_lab.runs.store import MANIFEST, RunFolder
from precision_lab.runs.verdicts import trips, verdicts_of
from precision_lab.studies.commands import next_step
from precision_lab.studies.experiments import get_experiment
from tests.printing import job_in
from tests.stored_runs import new_run

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.heavy]

COARSE = {"name": "coarse", "base": "bf16", "rules": [{"role": "linear", "format": "fp8_e5m2"}]}


@pytest.fixture(scope="module")
def keys(tiny):
    return {"model": tiny, "text": "bundled:paragraph", "seq_len": 48}


@pytest.fixture(scope="module")
def run(keys, tmp_path_factory):
    return pl.run("kl_vs_fp32", **keys, regimes=["fp16", COARSE], fail_on="degraded", out=tmp_path_factory.mktemp("a"))


def stored(folder, study="kl_vs_fp32", findings=(), **tables):
    made = new_run(folder, study)
    findings = [Finding.of(text, Kind.ANSWER).to_dict(quote=False) for text in findings]
    made.finish({name: pd.DataFrame(rows) for name, rows in tables.items()}, findings=findings)
    return open_run(made.path)


def test_the_verdicts_come_first_and_the_gate_can_raise(run):
    assert run.verdicts["fp16"] == "safe" and run.verdicts["coarse"] in ("degraded", "broken")
    assert [finding.row for finding in run.findings[:2]] == list(run.verdicts)
    assert f"{math.log(run.summary.perplexity[0]):.3g}" in run.notes[0] and "by 1.01%" in run.notes[1]
    with pytest.raises(pl.GateTripped, match="coarse is"):
        run.raise_if_tripped()


def test_the_next_command_asks_about_the_same_model_text_and_regime(run, tiny):
    job = job_in(run.answer[-1])
    assert (job.config.model, job.config.text, job.config.seq_len) == (str(tiny), "bundled:paragraph", 48)
    assert job.config.kl_budget == 0.01 and pl.get_regime(COARSE) in job.config.regimes_used()
    assert list(job.regime_files.values()) == [str(run.path / "coarse.regime.yaml")]


def test_a_search_that_is_suggested_is_not_verified_on_its_own_text():
    (before,) = get_experiment("rope_positions").jobs({})
    config = job_in(next_step("fix it", "find_policy", before.config, base="bf16")).config
    assert config.text == "bundled:long" != config.verify_text


@pytest.mark.parametrize("path", ["my runs/a,b.yaml", "it's/🙂.yaml"])
def test_a_command_keeps_a_path_whole(path, tmp_path):
    (file := tmp_path / path).parent.mkdir()
    file.write_text("{name: mine, base: bf16}")
    config = job_in(next_step("verify it", "kl_vs_fp32", model=str(file.parent), regimes=[str(file)])).config
    assert (config.model, config.regimes[1].name) == (str(file.parent), "mine")


@pytest.mark.parametrize(("figure", "share", "status"), [("kl_mean_high", 1.01, 0), ("kl_mean", 0.99, 1)])
def test_the_users_budget_decides_and_json_is_all_that_is_printed(run, cli, figure, share, status):
    budget = share * run.summary[figure][2]
    code, printed = cli("run", f"exp={run.path / 'config.yaml'}", f"kl_budget={budget}", "out=again", "--json")
    found = json.loads(printed)
    assert (code, found["gate_tripped"], found["verdicts"]["coarse"] != "safe") == (status, status, status)
    assert [row["kl_mean"] for row in found["summary"]] == run.summary.kl_mean.tolist()
    assert cli("diff", run.path, "again", "fail_on=changed")[0] == 1 - status  # only the verdict can differ


def test_markdown_holds_the_verdicts_and_the_table(run, cli):
    status, printed = cli("report", run.path, "--markdown")
    page = MarkdownIt("commonmark").enable("table").render(printed)
    assert status == 0 and page.index("fp16 is safe") < page.index("<pre>") < page.index("<table>")
    assert page.count("<tr>") == len(run.shown) + 1


def test_users_text_stays_text_in_markdown(tmp_path):
    texts = ["*a* _b_ `c`", "<img src=x>", "[a](b)", "# a | b", "- a", "1. a", "~~a~~ &amp; \\*", "snake_case_name"]
    run = stored(tmp_path, findings=[*texts, with_code("Type:", "```\n<b>")], summary=[{"regime": "fp32"}])
    tokens = MarkdownIt("commonmark").enable("strikethrough").parse(run_as_markdown(run))
    inline = [[(each.type, each.content) for each in token.children] for token in tokens if token.type == "inline"]
    assert inline[1:-1] == [[("text", text)] for text in texts]
    assert [token.content for token in tokens if token.type == "fence"] == ["```\n<b>\n"]


@pytest.mark.parametrize(
    ("new", "change"),
    [
        ((1.49, 1.09, 2), "same"),  # the margins, 0.3 and 0.4, allow 0.5
        ((1.51, 1.11, 2), "worse"),
        ((0.75, 0.5, 0.8), "better"),
        ((math.nan,) * 3, "worse"),
        ((1.24, math.nan, math.nan), "same"),
        ((1.26, math.nan, math.nan), "worse"),
    ],
)
def test_a_figure_moves_when_it_leaves_the_intervals(new, change, tmp_path):
    columns = "kl_mean", "kl_mean_low", "kl_mean_high"
    runs = [
        stored(tmp_path, summary=[dict(zip(columns, row, strict=True), regime="a")]) for row in [(1, 0.8, 1.3), new]
    ]
    assert compare_runs(*runs, tolerance=0.25).table.change.tolist() == [change]


@pytest.mark.parametrize(
    ("rows", "now"),
    [
        ([{"format": "fp16", "scope": scope, "to_zero_fraction": 0.0} for scope in "ab"], {"to_zero_fraction": 0.5}),
        ([{"format": "fp16", "realised_to_zero_fraction": 0.0}], {"realised_to_zero_fraction": 0.5}),
        ([{"format": "fp16", "overflow": 0, "nonfinite": 0}], {"nonfinite": 1}),
        ([{"regime": "custom", "kl_mean": 0.1}] * 2, {"kl_mean": 0.2}),
        ([{"regime": "fp32", "verdict": "within", "difference": 0.0}], {"verdict": "failed"}),
    ],
)
def test_no_row_escapes_a_comparison(rows, now, tmp_path):
    old, new = stored(tmp_path, summary=rows), stored(tmp_path, summary=[rows[0] | now, *rows[1:]])
    assert compare_runs(old, new, tolerance=0.25).is_worse


def test_a_gate_is_not_passed_by_measuring_less_or_by_failing(run, cli, tmp_path):
    stored(tmp_path / "new", summary=run.summary[:2])
    status, printed = cli("diff", run.path, "new", "fail_on=worse", "--json")
    assert status == 1 and "coarse is in the old run only" in printed
    assert cli("diff", "new", run.path, "fail_on=worse")[0] == 0
    new_run(tmp_path / "new", "kl_vs_fp32")
    assert cli("diff", run.path, "new")[0] == 2


@pytest.mark.parametrize("key", ["text", "verify_text"])
def test_a_gate_is_not_passed_on_another_text(cli, tmp_path, key):
    def on(name, sha256):
        run = stored(tmp_path, summary=[{"regime": "bf16", "kl_mean": 0.1}])
        text = {"name": name, "sha256": sha256, "tokens": 9, "scored_tokens": 9}
        (run.path / MANIFEST).write_text(json.dumps(run.manifest | {key: text}))
        return run.path

    old, renamed, other = on("a.txt", "1"), on("b.txt", "1"), on("b.txt", "2")
    status, printed = cli("diff", old, other, "fail_on=worse")
    assert status == 2 and "two runs on one text" in printed
    assert "texts differ" in cli("diff", old, other)[1]
    assert cli("diff", old, other)[0] == cli("diff", old, renamed, "fail_on=worse")[0] == 0
    assert cli("diff", renamed, other, "fail_on=worse")[0] == 0  # runs that recorded no content


def test_a_gate_knows_a_text_by_its_content(cli, keys, tmp_path):
    def on(name, content, seq_len):
        (tmp_path / name).write_bytes(content.encode())
        given = keys | {"text": tmp_path / name, "seq_len": seq_len, "regimes": "bf16", "out": tmp_path}
        return pl.run("kl_vs_fp32", **given).path

    text = "The first line of a text,\nand the second.\n"
    old, resaved = on("a.txt", text, 8), on("b.txt", "\ufeff" + text.replace("\n", "\r\n"), 16)
    assert cli("diff", old, resaved, "fail_on=worse", "tolerance=100")[0] in (0, 1)  # whatever it finds
    status, printed = cli("diff", old, on("a.txt", text.replace("first", "last"), 8), "fail_on=worse")
    assert (status, "after it had changed" in " ".join(printed.split())) == (2, True)


def test_a_baseline_whose_verdicts_meant_something_else_is_named(tmp_path):
    seeds = [{"regime": "bf16", "verdict": "within", "difference": 0.1}]
    old, new = (stored(tmp_path, "train", summary=seeds, seeds=seeds) for _ in range(2))
    RunFolder(old.path).update(cautions=["Run it anew."])
    assert compare_runs(open_run(old.path), new, tolerance=0.25).cautions[0] == "Of the old run: Run it anew."


def test_runs_that_cannot_be_compared_are_refused(run, cli, tmp_path):
    other = stored(tmp_path, "formats", summary=[{"format": "fp16"}])
    for words, message in [
        ([run.path, other.path], "two runs of one study"),
        ([run.path, run.path.parent], "are both"),
        ([run.path], "Name two runs"),
        ([run.path, "nowhere"], "There is no folder"),
        ([run.path, other.path, "--json", "--markdown"], "Give --json or --markdown"),
    ]:
        status, printed = cli("diff", *words)
        assert status == 2 and message in printed


def test_training_trips_a_gate_only_beyond_the_tolerance():
    gaps = {"fp32": [0, 0, 0], "slight": [1e-3, 1.1e-3, 1.2e-3], "noisy": [0.2, -0.2, 0], "far": [0.08, 0.06, 0.07]}
    gaps["lost"] = [0, 0, math.nan]
    rows = [
        {"regime": name, "seed": seed, "status": "finished", "eval_loss_fp32": 5 + gap}
        for name, own in gaps.items()
        for seed, gap in enumerate(own)
    ]
    verdicts = verdicts_of({"seeds": compare_seeds(pd.DataFrame(rows))})
    gates = "unknown", "worse", "failed", None
    assert [[name for name in verdicts if trips({name: verdicts[name]}, gate)] for gate in gates] == [
        ["noisy", "far", "lost"],
        ["far", "lost"],
        ["lost"],
        [],
    ]


def test_the_manuals_guard_passes_and_fails_when_the_model_regresses():
    (example,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/ci.md").read_text(), re.DOTALL)
    exec(example, names := {})
    names["test_bf16_is_safe"]()
    names["model"] = lambda weights, x: (x @ weights + 300) - 300
    with pytest.raises(AssertionError, match="bf16 is broken"):
        names["test_bf16_is_safe"]()


def test_a_sweep_is_known_by_the_command_that_made_it(cli):
    for lengths, out in ("[8,16]", "new"), ("[4,8]", "old"), ("[4,8]", "new"):
        assert cli("run", "exp=accumulation", "accumulators=bf16", f"sweep.lengths={lengths}", f"out={out}")[0] == 0
    status, printed = cli("diff", "old", "new", "fail_on=changed", "--json")
    assert (status, len(printed.splitlines())) == (0, 2)
