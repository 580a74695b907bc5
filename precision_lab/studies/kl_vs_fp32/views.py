"""Two other ways to read a comparison: against each regime's bits, and along the window."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from precision_lab.models.staged import Architecture
from precision_lab.numerics.formats import FP32
from precision_lab.numerics.regime import Regime
from precision_lab.profiling.costs import count_weights
from precision_lab.report.numbers import scientific
from precision_lab.report.tables import RowKey, by_row
from precision_lab.runs.findings import Finding
from precision_lab.studies.base import Outcome
from precision_lab.studies.kl_vs_fp32.answer import flips
from precision_lab.studies.kl_vs_fp32.findings import column

_FIRST_SPAN = 64
_ON_THE_LADDER: list[RowKey] = ["KL mean (nats)", ("KL mean (nats)", "95% interval"), "top-1 flips", "perplexity"]


def against_bits(outcome: Outcome, model: Architecture, regimes: Sequence[Regime]) -> Outcome:
    """Adds `bits_per_value` to the summary, and prints the regimes from the widest to the narrowest."""
    costs = count_weights(model)
    summary = outcome.tables["summary"].copy()
    summary.insert(1, "bits_per_value", [costs.bits_per_value(regime) for regime in regimes])
    rungs = summary.sort_values("bits_per_value", ascending=False, kind="stable")
    brief = by_row({row.regime: _rung(row) for row in rungs.itertuples() if row.Index or len(rungs) == 1}, "regime")
    tables = {**outcome.tables, "summary": summary}
    outcome = dataclasses.replace(outcome, tables=tables, display=_ladder(rungs), brief=brief)
    if summary.nonfinite_positions[0]:
        return outcome
    # The table gives every rung's verdict, so the sentence on each is left to the report.
    return dataclasses.replace(outcome, answer=[_narrowest_safe(summary)], details=[*outcome.answer, *outcome.details])


def along_the_window(outcome: Outcome) -> Outcome:
    """Adds the table `by_position`, and prints it. Candidates keep their own table."""
    spans = by_span(outcome.tables["positions"])
    shown = _by_regime(spans)
    return dataclasses.replace(
        outcome,
        tables={**outcome.tables, "by_position": spans},
        display=shown,
        brief=outcome.brief if "neighbours" in outcome.tables else shown,
        answer=[*outcome.answer, *_about_ends(spans)],
    )


def with_spans(outcome: Outcome) -> Outcome:
    """Adds the table `by_position` for the report, with its rows under the usual ones."""
    spans = by_span(outcome.tables["positions"])
    shown = _by_regime(spans).rename(index="KL at positions {}".format).rename_axis(index=None, columns=None)
    return dataclasses.replace(
        outcome,
        tables={**outcome.tables, "by_position": spans},
        display=pd.concat([outcome.display, shown]).fillna("-"),
        details=[*outcome.details, *_about_ends(spans)],
    )


def by_span(positions: pd.DataFrame) -> pd.DataFrame:
    """KL in spans that double in length, as the spacing of a format's integers does."""
    span = np.frexp(positions.position // _FIRST_SPAN)[1]
    table = positions.groupby(["regime", span.rename("span")], sort=False).agg(
        first_position=("position", "min"),
        last_position=("position", "max"),
        positions=("position", "size"),
        kl_mean=("kl", lambda kl: kl.to_numpy().mean()),
        kl_median=("kl", lambda kl: np.median(kl.to_numpy())),
    )
    return table.reset_index().drop(columns="span")


def _by_regime(spans: pd.DataFrame) -> pd.DataFrame:
    others = spans[spans.regime != "fp32"]
    labels = others.first_position.astype(str) + " to " + others.last_position.astype(str)
    means = others.groupby([labels.rename("mean KL at positions"), "regime"], sort=False).kl_mean.max()
    return means.unstack(sort=False).map(scientific)


def _about_ends(spans: pd.DataFrame) -> list[Finding]:
    return [
        Finding(
            f"{regime} has a mean KL of {scientific(rows.kl_mean.iloc[0])} up to position "
            f"{rows.last_position.iloc[0]}, and of {scientific(rows.kl_mean.iloc[-1])} from position "
            f"{rows.first_position.iloc[-1]:,}.",
            row=str(regime),
        )
        for regime, rows in spans[spans.regime != "fp32"].groupby("regime", sort=False)
        if len(rows) > 1
    ]


def _narrowest_safe(summary: pd.DataFrame) -> Finding:
    safe = summary[(summary.verdict == "safe") & (summary.bits_per_value < FP32.bits)]
    if safe.empty:
        return Finding("No regime here with fewer bits a weight than fp32 is safe.")
    row: Any = next(safe.sort_values(["bits_per_value", "kl_mean"]).itertuples())
    return Finding(
        f"{row.regime} is the narrowest safe regime, with {row.bits_per_value:.4g} bits a weight and a mean KL of "
        f"{scientific(row.kl_mean)} nats.",
        row=row.regime,
    )


def _rung(row: Any) -> dict[str, str]:
    bits, kl = f"{row.bits_per_value:.4g}", scientific(row.kl_mean)
    return {"bits a weight": bits, "verdict": row.verdict, "KL (nats)": kl, "flips": flips(row)}


def _ladder(rungs: pd.DataFrame) -> pd.DataFrame:
    rows = {
        row.regime: [
            row.verdict,
            f"{row.bits_per_value:.4g}",
            *map(column(row).get, _ON_THE_LADDER),
            "emulated" if row.emulated else "natively",
        ]
        for row in rungs.itertuples()
    }
    names = ["verdict", "bits a weight", "KL mean (nats)", "95% interval", "top-1 flips", "perplexity", "ran"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=names)
