"""A comparison for a reader in a hurry: the verdicts, and one table sorted by KL."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from precision_lab.questions.judge import Judged
from precision_lab.report.numbers import magnitude, scientific
from precision_lab.report.tables import by_row
from precision_lab.runs.findings import Finding
from precision_lab.subjects.long_sums import long_sums_among
from precision_lab.wording.verdicts import in_words, joined, state_of

_TOLD_SINGLY = 2  # rows of one verdict. More share a sentence, and the table has their figures


def answer(summary: pd.DataFrame, judged: Sequence[Judged], layers: pd.DataFrame, budget: float) -> list[str]:
    """On the regimes that `summary` holds. Those that are tight or unverified are left to `cautions`."""
    reference, *rows = summary.itertuples()
    if reference.nonfinite_positions:
        return [f"{about_nans(reference, layers)} With no reference there, the fault is in the checkpoint."]
    by_state: dict[str, list[Any]] = {}
    for row in rows:
        if row.regime != "fp64" and row.verdict not in ("tight", "unverified"):
            by_state.setdefault(state_of(judged[row.Index]), []).append(row)
    sentences: list[str] = []
    for state, alike in by_state.items():
        if alike[0].nonfinite_positions:
            sentences += [about_nans(row, layers) for row in alike]
        elif len(alike) <= _TOLD_SINGLY:
            sentences += [Finding(_against_budget(row, state, budget), row=row.regime) for row in alike]
        else:
            side = "within" if alike[0].kl_mean <= budget else "over"
            names = joined([row.regime for row in alike])
            sentences.append(f"{names} are {state}: {side} the KL budget of {budget:g} nats.")
    return sentences


def cautions(summary: pd.DataFrame, judged: Sequence[Judged], budget: float) -> list[Finding]:
    """Every doubt, and every value that is too near overflow. Rows for which the words are the same share them."""
    reference, *rows = summary.itertuples()
    if reference.nonfinite_positions:
        return []
    by_reason: dict[tuple[str, str], list[Any]] = {}
    for row in rows:
        if row.regime != "fp64" and (reason := _reason(judged[row.Index])):
            by_reason.setdefault((state_of(judged[row.Index]), reason), []).append(row)
    sentences = []
    for (state, reason), (first, *others) in by_reason.items():
        if others or not first.kl_mean <= budget:
            names = joined([row.regime for row in (first, *others)])
            sentences.append(Finding(f"{names} {'are' if others else 'is'} {state}. {reason}"))
        else:
            sentences.append(Finding(f"{_against_budget(first, state, budget)} {reason}", row=first.regime))
    return sentences


def about_long_sums(judged: Sequence[Judged], summary: pd.DataFrame) -> list[str]:
    names = [name for name, row in zip(summary.regime, judged, strict=True) if long_sums_among(row.verdict.reasons)]
    return [f"The long FP8 sums of {joined(names)} are added in FP32. An H100 may keep only 13 bits."] if names else []


def about_nans(row: Any, layers: pd.DataFrame) -> Finding:
    scopes = layers.scope[(layers.regime == row.regime) & (layers.nonfinite_positions > 0)]
    return Finding(
        f"{row.regime} is {row.verdict}: it gives non-finite logits at {row.nonfinite_positions:,} of "
        f"{row.positions:,} positions, starting in {scopes.iloc[0] if len(scopes) else 'the head'}.",
        row=row.regime,
    )


def by_kl(summary: pd.DataFrame) -> pd.DataFrame:
    """The closest row first and NaN last. The reference is left out, unless it is alone or at fault."""
    shows_reference = len(summary) == 1 or summary.nonfinite_positions[0]
    return (summary if shows_reference else summary[1:]).sort_values("kl_mean", kind="stable")


def brief(summary: pd.DataFrame) -> pd.DataFrame:
    def cells(row: Any) -> dict[str, str]:
        interval = f"{scientific(row.kl_mean_low)} to {scientific(row.kl_mean_high)}"
        return {
            "verdict": row.verdict,
            "KL (nats)": scientific(row.kl_mean),
            "95% interval": "-" if math.isnan(row.kl_mean_low) else interval,
            "flips": flips(row),
        }

    return by_row({row.regime: cells(row) for row in by_kl(summary).itertuples()}, "regime")


def flips(row: Any) -> str:
    """The share of positions whose top token is not FP32's."""
    return "-" if row.nonfinite_positions else f"{row.top1_flips / row.positions:.1%}"


def _against_budget(row: Any, state: str, budget: float) -> str:
    side = "within" if row.kl_mean <= budget else "over"
    return f"{row.regime} is {state}: its mean KL is {scientific(row.kl_mean)} nats, {side} the budget of {budget:g}."


def _reason(judged: Judged) -> str:
    sentences = []
    if peak := judged.verdict.peak:
        sentences.append(
            f"But {peak.op} in {peak.scope} reaches {magnitude(peak.size)}, a headroom of only "
            f"{scientific(peak.headroom)}, so other text could overflow it."
        )
    return in_words([*sentences, *judged.verdict.doubts])


def closeness(summary: pd.DataFrame) -> list[str]:
    """Of the two regimes between which a reader may be choosing: FP16 and BF16, or else the closest two."""
    summary = summary.set_index("regime")
    means = summary.kl_mean[summary.kl_mean > 0].drop("fp64", errors="ignore")
    if {"bf16", "fp16"} <= set(means.index):
        means = means[["bf16", "fp16"]]
    if len(means) < 2:
        return []
    near, far = means.sort_values().index[:2]
    if not summary.kl_mean_high[near] < summary.kl_mean_low[far] and means[far] < 2 * means[near]:
        return [f"{near} and {far} are about equally close to fp32: this text does not tell them apart."]
    ratio = float(f"{means[far] / means[near]:.2g}")
    return [f"{near} is about {ratio:,.10g} times closer to fp32 than {far} is, in mean KL."]
