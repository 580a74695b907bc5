"""Runs to make pages of. Their tables are those that the studies wrote for real models, in `results/published`."""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import precision_lab as pl
from precision_lab.numerics.presets import get_regime
from precision_lab.runs.findings import Finding, Kind
from precision_lab.runs.migration import upgraded_keys
from precision_lab.runs.results import open_run
from precision_lab.studies.kl_vs_fp32.findings import display
from tests.stored_runs import new_run


@functools.cache
def published():
    runs = pl.load_results(Path(__file__).parents[2] / "results/published")
    return {run.manifest["experiment" if "view" in run.manifest else "study"]: run for run in runs}


class Samples:
    def __init__(self, out):
        self.out = out

    def store(self, tables, experiment="kl_vs_fp32", config="seq_len: 32", findings=(), **manifest):
        names = tables["summary"].get("regime", pd.Series()).dropna().unique()
        defaults = {
            **upgraded_keys({"study": experiment}),
            "model": {"name": "org/model", "fingerprint": "1"},
            "regimes": [get_regime({"name": name, "base": "bf16"}).to_dict() for name in names],
        }
        text = {"name": "notes.txt", "tokens": 64, "scored_tokens": 64, "sha256": "a" * 64} | manifest.get("text", {})
        folder = new_run(self.out, experiment, config, **defaults | manifest | {"text": text})
        is_comparison = {"perplexity", "verdict"} <= set(tables["summary"])
        shown = display(tables["summary"]) if is_comparison else pd.DataFrame()
        stored = [Finding.of(text, Kind.ANSWER).to_dict(quote=True) for text in findings]
        folder.finish(tables, display={"title": None, **shown.to_dict("split")}, findings=stored)
        return open_run(folder.path)

    @staticmethod
    def of(study):
        run = published()[study]
        return {name: run.table(name).copy() for name in run.tables}

    def kl(self, *regimes):
        """SmolLM2's, with the positions of one window. `fp8_unscaled` is NaN from layer 11 on."""
        regimes = ["fp32", *(regimes or ["bf16", "fp8_unscaled"])]
        tables = {name: table[table.regime.isin(regimes)] for name, table in self.of("format_ladder").items()}
        tables["summary"] = tables["summary"].drop(columns="bits_per_value")
        tables["positions"] = tables["positions"].query("window == 0 and position < 64")
        return {name: table.reset_index(drop=True) for name, table in tables.items()}

    def renamed(self, names, tokens):
        """The same, as if its regimes and its tokens had been spelt so."""
        regimes = self.of("format_ladder")["summary"].regime[1:].tolist()[::-1][: len(names)]
        spelling = dict(zip(regimes, names, strict=True))
        tables = {name: table.replace({"regime": spelling}) for name, table in self.kl(*regimes).items()}
        return tables | {"positions": tables["positions"].assign(token=np.resize(tokens, len(tables["positions"])))}


@pytest.fixture
def samples(tmp_path):
    return Samples(tmp_path / "runs")


@pytest.fixture(scope="session")
def awkward():
    """Text that is code to something: HTML, rich, mathtext, OmegaConf, a spreadsheet, Jinja, a terminal."""
    return ["</script><script>alert(1)</script>", "[/bold]", "$x^$", "${a}", "=1+1", "{{ 7*7 }}", '"><b>', "_猫\x1b[2J"]
