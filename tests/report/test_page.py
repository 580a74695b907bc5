import csv
import json
import os
import re
import signal
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import precision_lab as pl
from precision_lab.report import canvas
from precision_lab.report import page as page_module
from precision_lab.report.colours import colour_of
from precision_lab.report.differences import differences
from precision_lab.report.tables import headlines
from precision_lab.runs.findings import Finding
from precision_lab.studies.base import Outcome
from precision_lab.studies.experiments import charts_of, get_experiment
from precision_lab.studies.kl_vs_fp32 import run as kl_vs_fp32
from precision_lab.studies.kl_vs_fp32.passage import SHADE_NAMES, worst_passage

pytestmark = pytest.mark.usefixtures("quick_compilation")


class Page(HTMLParser):
    """A page as its tags, and its pieces of text by the tag that they follow."""

    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.pieces = source, [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.tags and data.strip():
            self.pieces.append((self.tags[-1][0], data.strip()))

    def under(self, *tags):
        return [text for tag, text in self.pieces if tag in tags]

    @property
    def text(self):
        return " ".join(text for tag, text in self.pieces if tag != "style")

    @property
    def figures(self):
        return [attrs["aria-label"] for _, attrs in self.tags if attrs.get("role") == "img"]


def render(runs):
    return page_module.render(runs, charts_of, quote=True)


def plain_run(samples, **manifest):
    """One with no figure to draw, and so quick."""
    return samples.store({"summary": pd.DataFrame({"regime": ["fp32", "bf16"], "seconds": 1.5})}, **manifest)


@pytest.fixture
def study(monkeypatch, cli, tmp_path):
    """Runs the command line on a study that hands back `tables`. Returns the status, the output and the folder."""

    def run(tables, *words, findings=("All is well.",), display=None):
        outcome = Outcome(tables, pd.DataFrame() if display is None else display, findings)
        monkeypatch.setattr(kl_vs_fp32, "run", lambda config, context: outcome)
        return *cli("run", "exp=kl_vs_fp32", *(words or ["regimes=fp32"])), next(tmp_path.glob("results/*"))

    return run


@pytest.mark.heavy
def test_a_real_run_stores_its_page_and_store_tokens_keeps_the_text_out(tiny, tmp_path):
    (tmp_path / "secret.txt").write_text("§" + "Z" * 20, "utf-8")
    keys = {"model": tiny, "text": tmp_path / "secret.txt", "regimes": "bf16", "out": tmp_path}
    run = pl.run("kl_vs_fp32", store_tokens=False, **keys)
    page = Page((run.path / "report.html").read_text("utf-8"))
    assert page.under("h2") == ["Figures", "Tables", "Method and caveats", "Regimes", "Provenance"]
    assert len(page.figures) == 5
    assert all(part in page.text for finding in run.findings for part in (finding.sentence, finding.code))
    assert pl.get_regime("bf16").describe() in page.text and run.manifest["text"]["sha256"] in page.text
    assert "Z" not in page.under("span", "td") and "token_id" not in page.text
    assert len(page.source) < 150_000
    links = [value for _, attrs in page.tags for key, value in attrs.items() if key.endswith(("src", "href"))]
    assert all(link.startswith(("#", "data:")) for link in links)
    ids = [attrs["id"] for _, attrs in page.tags if "id" in attrs]
    assert len(ids) == len(set(ids))


def test_users_text_stays_text_in_the_page(samples, awkward):
    *printable, control = awkward
    tables = samples.renamed(awkward, awkward)
    del tables["layers"]
    continuations = pd.DataFrame({"prompt": awkward, "text": awkward, awkward[0]: 1}).assign(
        regime=awkward, document=0, identical=False, finite=True
    )
    names = {"model": {"name": awkward[0]}, "text": {"name": awkward[-2]}, "findings": awkward}
    runs = [
        samples.store(tables, awkward[0], study="kl_vs_fp32", config=f"text: {awkward[0]}", **names),
        samples.store({"summary": tables["summary"], "continuations": continuations}, "greedy_divergence"),
    ]
    page = Page("".join(render([run]) for run in runs))
    assert not {"script", "b"} & {tag for tag, _ in page.tags}
    assert "\x1b" not in page.source and "could not be drawn" not in page.text
    # In figures, passages, continuations, tables, findings and headings.
    for tags in (["text"], ["span"], ["dd", "mark"], ["td"], ["li", "strong"], ["i"]):
        assert set(printable) <= set(page.under(*tags)), tags
    assert control.replace("\x1b", "\\x1b") in page.under("span")


def test_users_text_stays_text_in_the_terminal_the_config_and_the_csv(study, awkward):
    summary = pd.DataFrame({"regime": awkward, "=2+2": 1})
    regimes = json.dumps([{"name": name, "base": "fp32"} for name in awkward], ensure_ascii=False)
    display = pd.DataFrame(dict.fromkeys(awkward[:3], awkward), index=awkward)
    status, printed, folder = study({"summary": summary}, f"regimes={regimes}", findings=awkward, display=display)
    assert status == 0 and "\x1b" not in printed
    assert all(printed.count(name) >= 5 for name in awkward[:-1])  # the table and the findings

    (job,) = get_experiment(str(folder / "config.yaml")).jobs({})
    assert [regime.name for regime in job.config.regimes] == ["fp32", *awkward]
    with (folder / "summary.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["regime", "'=2+2"]
    assert [row[0] for row in rows] == [f"'{name}" if name == "=1+1" else name for name in awkward]


@pytest.mark.parametrize("name", ["train", "grad_underflow", "activation_audit", "find_policy", "accumulation"])
@pytest.mark.heavy
def test_a_study_gets_each_of_its_figures(name, samples):
    page = Page(render([samples.store(samples.of(name), name)]))
    assert page.figures == [chart.title for chart in charts_of(name)] != []
    assert name != "grad_underflow" or "fp16 × 2⁸" in page.under("text")  # the run's own loss scale


def test_the_ladder_takes_the_place_of_kl_by_regime_and_says_what_is_emulated(samples):
    run = samples.store(
        {"summary": samples.of("format_ladder")["summary"]},
        "format_ladder",
        execution={"bf16": "native", "nvfp4": "emulated"},
    )
    page = Page(render([run]))
    assert page.figures == ["The format ladder"]
    assert page.under("em") == ["native", "emulated"] and "Emulated nvfp4" in page.text
    assert page.source.count(colour_of("nvfp4")) >= 4  # its bar, its dot, its column and its definition


def test_the_first_figure_comes_before_the_details_and_a_row_has_one_colour_throughout(samples):
    names = [f"q{number}.gguf" for number in range(9)]
    summary = pd.DataFrame({"regime": names, "kl_mean": 0.5, "positions": 64, "verdict": "broken"})
    summary.loc[0, "kl_mean"] = float("nan")
    source = render([samples.store({"summary": summary}, findings=[Finding(f"On {name}", row=name) for name in names])])
    assert source.index("On q0") < source.index("<svg") < source.index("On q8")
    colours = re.findall(r'background:(#\w+)"></i>On ', source)
    assert len(set(colours)) == len(names) and all(f"stroke: {colour}" in source for colour in colours[1:])
    assert Page(source).under("strong") == ["broken", *["finite but far off"] * 8]


def test_a_run_records_which_regimes_were_emulated(study):
    *_, folder = study({"summary": pd.DataFrame({"x": [1]})}, "regimes=tf32")
    assert json.loads((folder / "manifest.json").read_text())["execution"] == {"fp32": "native", "tf32": "emulated"}
    assert Page((folder / "report.html").read_text("utf-8")).under("em") == ["native", "emulated"]


def test_unknown_tables_are_shown_and_long_ones_abridged(samples):
    long = pd.DataFrame({"format": np.repeat(["e4m3", "e5m2"], 500), "n": range(1000), "x": np.nan, "note": None})
    page = Page(render([samples.store({"summary": pd.DataFrame({"speed": [1234.5678]}), "steps": long})]))
    assert page.figures == []
    assert page.under("td")[:5] == ["1,234.57", "e4m3", "0", "NaN", "–"]
    assert "519" in page.under("td") and "520" not in page.under("td")
    assert "40 of 1,000 rows. All are in steps.parquet" in page.text


def test_the_passage_is_around_the_worst_position_and_shaded_by_decade():
    kl = np.full(100, 1e-6)
    kl[[48, 49, 50, 51]] = [2e-5, 5e-3, np.nan, 7.0]
    rows = pd.DataFrame({"regime": "fp16", "position": range(100), "token": "a", "kl": kl, "flip": False})
    passage = worst_passage(pd.concat([rows.assign(window=0, kl=9.0), rows.assign(window=1)]), length=5)
    assert passage.position.tolist() == [48, 49, 50, 51, 52]
    assert [SHADE_NAMES[shade] for shade in passage.shade] == ["1e-5", "1e-3", "NaN", "0.1 and over", "under 1e-5"]


def test_continuations_are_marked_where_they_part_and_where_they_fail(samples):
    rows = [
        ("fp32", 0, "Same", "a b", True, True), ("fp32", 1, "Ice", "is cold", True, True),
        ("bf16", 0, "Same", "a b", True, True), ("bf16", 1, "Ice", "is clear", False, True),
        ("fp16", 0, "Same", "a b", True, True), ("fp16", 1, "Ice", "is", False, False),
    ]  # fmt: skip
    table = pd.DataFrame(rows, columns=["regime", "document", "prompt", "text", "identical", "finite"])
    page = Page(render([samples.store({"summary": table[["regime"]], "continuations": table}, "greedy_divergence")]))
    assert page.under("mark") == ["lear"]
    assert "prompt Ice fp32 is cold bf16 is c lear fp16 is NaN prompt Same" in page.text


def test_tables_side_by_side_keep_each_cell_with_its_run_and_regime():
    first = {"title": None, "index": ["kl"], "columns": ["bf16", "fp16"], "data": [["1", "2"]]}
    second = {"title": None, "index": ["kl"], "columns": ["fp16", "x" * 200, "bf16"], "data": [["3", "4", "5"]]}
    narrow, wide = headlines({"A": first, "B": second})
    assert narrow.columns == [("bf16", "A"), ("bf16", "B"), ("fp16", "A"), ("fp16", "B")]
    assert (narrow.rows, wide.rows) == ([("kl", ["1", "5", "2", "3"])], [("kl", ["4"])])


def test_a_run_that_was_not_strict_says_so_before_its_findings(samples):
    canary = {"name": "a square is rounded", "format": "bf16", "expected": "1", "got": "2", "passed": False}
    text = Page(render([plain_run(samples, strict=False, canaries=[canary], findings=["Fine."])])).text
    assert text.index("not strict") < text.index("a square is rounded (bf16)") < text.index("Fine.")


def test_a_regime_from_a_later_version_is_shown_as_stored(samples):
    assert "novelty: 3" in Page(render([plain_run(samples, regimes=[{"name": "new", "novelty": 3}])])).text


def test_a_damaged_table_is_named_and_the_rest_is_shown(samples):
    run = samples.store(samples.of("grad_underflow"), "grad_underflow")
    (run.path / "histogram.parquet").write_bytes(b"PAR1")
    text = Page(render([run])).text
    assert "The table histogram is missing or damaged" in text and "to_zero_fraction" in text


@pytest.mark.parametrize("broken", [(canvas, "blank"), (page_module, "fill")])
def test_a_failure_to_draw_loses_no_results(broken, study, samples, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(*broken, lambda *args, **values: 1 / 0)
    status, _, folder = study({"summary": samples.kl()["summary"]})
    text = Page((folder / "report.html").read_text("utf-8")).text
    assert status == 0 and len(pl.load_results(tmp_path).summary) == 3
    assert "All is well." in text and "ZeroDivisionError" in text and "ZeroDivisionError" in caplog.text


def test_ctrl_c_while_the_page_is_drawn_loses_no_results(study, samples, monkeypatch, tmp_path):
    monkeypatch.setattr(page_module, "render", lambda *args, quote: os.kill(os.getpid(), signal.SIGINT) or "page")
    assert study({"summary": samples.kl()["summary"]})[0] == 130
    assert len(pl.load_results(tmp_path).summary) == 3


FP16_AS_BF16 = [pl.get_regime({"name": name, "base": "fp16"}).to_dict() for name in ("fp32", "bf16")]


@pytest.mark.parametrize(
    ("changed", "sentence"),
    [
        ({"model": {"name": "other", "fingerprint": "2"}}, "The models differ: org/model (A); other (B)."),
        ({"model": {"name": "org/model", "fingerprint": "2"}}, "The models differ in their fingerprint"),
        ({"text": {"name": "notes.txt", "tokens": 64, "sha256": "b" * 64}}, "The texts differ as the models read"),
        ({"regimes": FP16_AS_BF16}, "The regime bf16 is defined differently, in its policy: p=f32,c=bf16,o=f32 (A)"),
        ({"regimes": [pl.get_regime("fp16").to_dict()]}, "The regimes differ: bf16, fp32 (A); fp16 (B)."),
        ({"config": "seq_len: 64"}, "The key seq_len differs: 32 (A); 64 (B)."),
        ({"strict": False}, "Strict rounding differs: on (A); off (B)."),
        ({"execution": {"bf16": "emulated"}}, "bf16 is run differently: native (A); emulated (B)."),
    ],
)
def test_what_differs_between_runs_is_named(changed, sentence, samples):
    runs = {"A": plain_run(samples, execution={"bf16": "native"}), "B": plain_run(samples, **changed)}
    assert any(found.startswith(sentence) for found in differences(runs))


def test_another_device_or_another_name_for_the_same_text_is_no_difference(samples):
    other = plain_run(samples, device={"kind": "H100"}, text={"name": "copy.txt", "tokens": 64, "sha256": "a" * 64})
    assert differences({"A": plain_run(samples), "B": other}) == []
