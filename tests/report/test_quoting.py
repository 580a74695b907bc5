"""The page, the Markdown and the JSON hold none of the user's own text, unless they say so."""

import html
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

import precision_lab as pl
from precision_lab.report import page as page_module
from precision_lab.report.quoting import TEXT_COLUMNS, to_pass_on, withholds_text
from precision_lab.runs.findings import Finding
from precision_lab.studies.experiments import charts_of, get_experiment, list_studies
from tests.conftest import FIXTURES
from tests.printing import check_printed_form

pytestmark = pytest.mark.usefixtures("quick_compilation")

CANARY = "^"  # one token, which no page has of its own
STORED = FIXTURES / "stored"
HOW = "report RUN quote=true"
QUICK = {"regimes": "bf16", "seq_len": 16}
TRAINING = QUICK | {"regimes": "fp32", "seeds": 0, "steps": 1, "batch_size": 1, "stats_every": None}
QUOTING = {
    "kl_vs_fp32": QUICK,
    "activation_audit": QUICK | {"regimes": "fp32"},
    "greedy_divergence": {"regimes": "fp32", "new_tokens": 2, "batch_sizes": 1},
    "engine_mismatch": {"regimes": "fp32", "new_tokens": 2, "sampler": "fp32"},
}
SILENT = {
    "find_policy": {"base": "bf16", "seq_len": 16, "max_tokens": 16, "kl_budget": 1},
    "find_mix": {
        "candidates": [str(STORED / "ct_w4a16"), str(STORED / "ct_fp8_static")],
        "max_size": "1MB",
        "seq_len": 16,
        "max_tokens": 16,
    },
    "grad_underflow": QUICK | {"loss_scales": 1},
    "finetune": TRAINING,
    "train": TRAINING | {"layers": 1, "width": 8, "vocabulary": 256},
}


def quotes(output):
    """Even where the canary is escaped. A power such as 2^16 is the report's own."""
    return bool(re.search(rf"(?<!2){re.escape(CANARY)}", html.unescape(output)))


def forms(cli, tmp_path, *words):
    assert cli("report", *words, "out=made.html")[0] == 0
    page = (tmp_path / "made.html").read_text("utf-8")
    return page, cli("report", *words, "--markdown")[1], cli("report", *words, "--json")[1]


@pytest.fixture
def no_drawings(monkeypatch):
    """They take most of a page's time. What they are given is seen in its listings of the same tables."""
    monkeypatch.setattr("precision_lab.report.svg.as_svg", lambda draw, name: "<svg></svg>")


@pytest.fixture(scope="module")
def massive(copy_checkpoint):
    """Every token has a massive activation, which an audit names."""
    folder = copy_checkpoint()
    tensors = {name: np.array(x, np.float32) for name, x in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][:, 0] = 5000
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def original(copy_checkpoint):
    """The model from which the stored files were quantised."""
    return copy_checkpoint("stored/original")


def test_every_study_that_reads_text_is_tried():
    reading = {name for name in list_studies() if "text" in get_experiment(name).config_class.model_fields}
    assert reading == {*QUOTING, *SILENT}


@pytest.mark.heavy
@pytest.mark.usefixtures("no_drawings")
@pytest.mark.parametrize("study", [*QUOTING, *SILENT])
def test_a_study_quotes_only_when_it_is_asked(study, tiny, massive, original, cli, tmp_path):
    (tmp_path / "mine.txt").write_text(CANARY * (8 if study in ("greedy_divergence", "engine_mismatch") else 160))
    folder = {"activation_audit": massive, "find_mix": original}.get(study, tiny)
    model = {} if study == "train" else {"model": str(folder)}
    keys = {"study": study, "text": "mine.txt", **model, **(QUOTING | SILENT)[study]}
    (tmp_path / "keys.yaml").write_text(json.dumps(keys))
    status, printed = cli("run", "exp=keys.yaml", "--json")
    assert status == 0, printed
    (run,) = pl.load_results("results")
    check_printed_form(run)
    page = (run.path / "report.html").read_text("utf-8")
    assert not any(map(quotes, [printed, page, *forms(cli, tmp_path, run.path)]))
    assert (HOW in page) == quotes(forms(cli, tmp_path, run.path, "quote=true")[0]) == (study in QUOTING)

    assert not quotes(" ".join(run.findings))

    shutil.copytree(run.path, "copy")
    assert not quotes(cli("diff", run.path, "copy", "--json")[1] + cli("diff", run.path, "copy", "--markdown")[1])


@pytest.mark.heavy
@pytest.mark.usefixtures("no_drawings")
@pytest.mark.parametrize("study", ["kl_vs_fp32", "activation_audit", "greedy_divergence", "engine_mismatch"])
def test_no_column_that_store_tokens_guards_is_passed_on(study, tiny, cli, tmp_path):
    """A token's number is no canary, so this finds the columns that hold one."""
    (tmp_path / "mine.txt").write_text(CANARY * 8)
    keys = {"model": tiny, "text": "mine.txt", **QUOTING[study]}
    kept, bare = pl.run(study, **keys, quote=True), pl.run(study, **keys, store_tokens=False)
    for name in kept.tables:
        assert list(to_pass_on(kept, quote=False).table(name)) == list(bare.table(name))
    assert HOW not in (kept.path / "report.html").read_text("utf-8") + (bare.path / "report.html").read_text("utf-8")


@pytest.mark.heavy
@pytest.mark.usefixtures("no_drawings")
def test_a_runs_quote_reaches_its_own_page_and_no_later_report(tiny, cli, tmp_path):
    (tmp_path / "mine.txt").write_text(CANARY * 8)
    run = pl.run("kl_vs_fp32", model=tiny, text="mine.txt", quote=True, **QUICK)
    assert quotes((run.path / "report.html").read_text("utf-8"))
    assert not any(map(quotes, forms(cli, tmp_path, run.path)))


@pytest.fixture
def quoting(samples):
    """A run with a finding that can name a token."""

    def store(token=CANARY, **manifest):
        tables = {"summary": pd.DataFrame({"regime": ["bf16"]}), "massive": pd.DataFrame({"token": [CANARY]})}
        return samples.store(
            tables, findings=[Finding("A token is massive.", quoted=f"{token} is massive.")], **manifest
        )

    return store


def test_each_form_of_a_run_quotes_only_on_request_or_a_bundled_text(quoting, cli, tmp_path):
    mine, bundled = quoting().path, quoting(text={"name": "bundled:long"}).path
    assert not any(map(quotes, forms(cli, tmp_path, mine)))
    assert all(map(quotes, [*forms(cli, tmp_path, mine, "quote=true"), *forms(cli, tmp_path, bundled)]))


def test_a_page_of_several_runs_says_whose_text_it_leaves_out(quoting):
    page = page_module.render([quoting("public", text={"name": "bundled:long"}), quoting("secret")], charts_of)
    assert "public" in page and "secret" not in page and "none of the text of B," in page and HOW in page


def test_a_page_that_cannot_be_made_quotes_nothing_either(quoting, monkeypatch):
    monkeypatch.setattr(page_module, "fill", lambda *args, **values: 1 / 0)
    page = page_module.render_or_excuse(quoting(), charts_of)
    assert "A token is massive" in page and not quotes(page)


@pytest.mark.parametrize("study", ["kl_vs_fp32", "activation_audit", "greedy_divergence", "engine_mismatch"])
def test_the_tables_of_a_release_are_stripped(study, samples):
    tables = samples.of(study)
    shown = to_pass_on(samples.store(tables, study), quote=False)
    assert withholds_text(shown)
    for name, table in tables.items():
        assert list(shown.table(name)) == [column for column in table if column not in TEXT_COLUMNS]
