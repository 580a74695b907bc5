"""Candidates for a reader in a hurry: which is best for its size, and which neighbours really differ."""

from typing import Any

import pandas as pd

from precision_lab.analysis.paired import STRETCHES
from precision_lab.report.numbers import count_of, megabytes, scientific
from precision_lab.report.tables import by_row
from precision_lab.runs.findings import Finding
from precision_lab.studies.kl_vs_fp32.answer import about_nans, by_kl, flips

_DIFFERS = "worse than above"


def ranked(summary: pd.DataFrame, pairs: pd.DataFrame) -> pd.DataFrame:
    """The table to print. `pairs` are the rows' `neighbours`."""
    tests = {pair.regime: "yes" if pair.differs else "not shown" for pair in pairs.itertuples()}

    def cells(row: Any) -> dict[str, str]:
        figures = {"MB": megabytes(row.bytes), "KL (nats)": scientific(row.kl_mean), "flips": flips(row)}
        return figures | {_DIFFERS: tests.get(row.regime, "-")} if tests else figures

    return by_row({row.regime: cells(row) for row in by_kl(summary).itertuples()}, "file")


def about_files(files: pd.DataFrame, pairs: pd.DataFrame, layers: pd.DataFrame, budget: float) -> list[str]:
    """`files` are the candidates' rows of the summary."""
    finite = files[files.nonfinite_positions == 0].sort_values("kl_mean", kind="stable")
    broken = [about_nans(row, layers) for row in files[files.nonfinite_positions > 0].itertuples()]
    if finite.empty:
        return list(broken)
    return [_best(finite, budget), *broken, *_about_rest(finite, budget), *_about_test(pairs)]


def about_pairs(pairs: pd.DataFrame) -> list[Finding]:
    def about(pair: Any) -> Finding:
        opening = f"{pair.regime} lies {scientific(pair.kl_gap)} nats farther from fp32 than {pair.closer}"
        if pair.units < 2:
            return Finding(f"{opening}, on too little text for a test.", row=pair.regime)
        interval = f"95% interval {scientific(pair.kl_gap_low)} to {scientific(pair.kl_gap_high)}"
        meaning = "is more than chance" if pair.differs else "may be chance"
        return Finding(f"{opening} ({interval}), which {meaning}.", row=pair.regime)

    return list(map(about, pairs.itertuples()))


def _best(finite: pd.DataFrame, budget: float) -> Finding:
    """Only a file that the judge has passed is put forward as within the budget."""
    passed = finite[finite.verdict.isin(["safe", "tight"])]
    row: Any = next((passed.sort_values("bytes", kind="stable") if len(passed) else finite).itertuples())
    figures = f"{megabytes(row.bytes)} MB, at a mean KL of {scientific(row.kl_mean)} nats"
    if len(passed):
        state = "the smallest file within" if len(finite) > 1 else f"{row.verdict}, and within"
    elif row.kl_mean <= budget:
        state = "the closest file, but unverified against" if len(finite) > 1 else "unverified against"
    else:
        state = "the closest file, but over" if len(finite) > 1 else "finite, but over"
    return Finding(f"{row.regime} is {state} the budget of {budget:g}: {figures}.", row=row.regime)


def _about_rest(finite: pd.DataFrame, budget: float) -> list[str]:
    over = finite[finite.kl_mean > budget]
    if len(finite) < 2 or over.empty:
        return []
    if len(over) == 1:
        return [f"{over.regime.iloc[0]} is finite, but over the budget."]
    low, high = map(scientific, over.kl_mean.iloc[[0, -1]])
    return [f"{count_of(len(over), 'file')} are finite, but over the budget, at {low} to {high} nats."]


def _about_test(pairs: pd.DataFrame) -> list[str]:
    if pairs.empty:
        return []
    if (units := pairs.units.iloc[0]) < 2:
        return ["The text is too short for a paired test of their order."]
    test = f"A paired test over {units:,} {pairs.paired_by.iloc[0]}"
    doubt = " Other text may rank them otherwise." if pairs.paired_by.iloc[0] == STRETCHES else ""
    if pairs.differs.all():
        return [f"{test} tells each row from the next.{doubt}"]
    first, *others = pairs[~pairs.differs].itertuples()
    more = f", nor {count_of(len(others), 'more pair')}" if others else ""
    return [f"{test} does not tell {first.regime} from {first.closer}{more}.{doubt}"]
