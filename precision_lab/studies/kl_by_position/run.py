import dataclasses

import numpy as np
import pandas as pd

from precision_lab.report.numbers import scientific
from precision_lab.studies.base import Context, Outcome
from precision_lab.studies.kl_by_position.keys import Config
from precision_lab.studies.kl_vs_fp32 import run as kl_vs_fp32

_FIRST_SPAN = 64


def run(config: Config, context: Context) -> Outcome:
    outcome = kl_vs_fp32.run(config, context)
    spans = by_span(outcome.tables["positions"])
    others = spans[spans.regime != "fp32"]
    labels = others.first_position.astype(str) + " to " + others.last_position.astype(str)
    shown = others.groupby([labels.rename("mean KL at positions"), "regime"], sort=False).kl_mean.max()
    findings = [
        f"{regime} has a mean KL of {scientific(rows.kl_mean.iloc[0])} up to position {rows.last_position.iloc[0]}, "
        f"and of {scientific(rows.kl_mean.iloc[-1])} from position {rows.first_position.iloc[-1]:,}."
        for regime, rows in others.groupby("regime", sort=False)
        if len(rows) > 1
    ]
    return dataclasses.replace(
        outcome,
        tables={**outcome.tables, "by_position": spans},
        display=shown.unstack(sort=False).map(scientific),
        findings=[*outcome.findings, *findings],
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
