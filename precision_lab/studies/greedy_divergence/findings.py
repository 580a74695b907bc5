import itertools
import math
from typing import Any

import pandas as pd

from precision_lab.analysis.ranking import worst
from precision_lab.report.numbers import scientific
from precision_lab.report.tables import Cells, by_column, by_row
from precision_lab.runs.findings import Finding
from precision_lab.studies.commands import TEXT_KEYS, check_the_weights, next_step
from precision_lab.studies.greedy_divergence.keys import Config

_CLOSE = math.log(2)  # a margin in logits, within which the runner-up is at least half as likely as the best token


def display(summary: pd.DataFrame, pairs: pd.DataFrame) -> pd.DataFrame:
    agreement = pd.DataFrame("-", index=summary.regime, columns=summary.regime)
    for first, second, identical, prompts in pairs[["regime", "other", "identical", "prompts"]].to_numpy():
        agreement.loc[first, second] = agreement.loc[second, first] = f"{identical} of {prompts}"
    columns = by_column({row.regime: _column(row) for row in summary.itertuples()})
    return pd.concat([agreement.rename(index="identical to {}".format), columns]).rename_axis(index=None)


def brief(summary: pd.DataFrame) -> pd.DataFrame:
    def cells(row: Any) -> dict[str, str]:
        diverges = row.identical < row.prompts
        return {
            "same text as fp32": f"{row.identical:,} of {row.prompts:,}",
            "first parts at step": f"{row.first_divergence_min:g}" if diverges else "-",
            "non-finite": f"{row.nonfinite_prompts:,}",
        }

    shown = summary if len(summary) == 1 or summary.nonfinite_prompts[0] else summary[1:]
    closest_first = shown.sort_values(["identical", "first_divergence_min"], ascending=False, kind="stable")
    return by_row({row.regime: cells(row) for row in closest_first.itertuples()}, "regime")


def findings(summary: pd.DataFrame, continuations: pd.DataFrame) -> list[str]:
    """What each regime does to the text, and then why."""
    reference, *rows = summary.itertuples()
    if reference.nonfinite_prompts:
        return [f"{_non_finite(reference)} With no reference there, the fault is in the checkpoint."]
    parted = [row for row in rows if row.identical < row.prompts and not row.nonfinite_prompts]
    verdicts = [
        Finding(_verdict(row, continuations[continuations.regime == row.regime]), row=row.regime) for row in rows
    ]
    return [*verdicts, *map(_cause, parted)]


def next_steps(summary: pd.DataFrame, config: Config) -> list[str]:
    """They leave the text behind, since prompts hold nothing to score."""
    if summary.nonfinite_prompts[0]:
        return [check_the_weights(config)]
    is_faulty = (summary.nonfinite_prompts > 0) | (summary.margin_fp32_max > _CLOSE)
    if faulty := list(itertools.compress(config.regimes, is_faulty)):
        return [next_step("find the operation at fault", "activation_audit", config, leaving=TEXT_KEYS, regimes=faulty)]
    purpose = "measure the distributions, which can differ where the text does not"
    return [next_step(purpose, "kl_vs_fp32", config, leaving=TEXT_KEYS, regimes=config.regimes[1:] or "bf16")]


def notes(summary: pd.DataFrame) -> list[str]:
    finite = [row for row in summary[1:].itertuples() if not row.nonfinite_prompts]
    return list(filter(None, map(_with_itself, finite)))


def _column(row: Any) -> Cells:
    diverges = row.identical < row.prompts
    column: Cells = {
        "first divergence, earliest step": f"{row.first_divergence_min:g}" if diverges else "-",
        ("first divergence", "median step"): f"{row.first_divergence_median:g}" if diverges else "-",
        ("first divergence", "widest fp32 margin (logits)"): scientific(row.margin_fp32_max) if diverges else "-",
        "non-finite continuations": f"{row.nonfinite_prompts:,}",
        "new tokens": f"{row.new_tokens:,}",
    }
    for prefix, label in [("prefill", "prefill"), ("batch", "other batch sizes")]:
        kl, ratio, flips = (getattr(row, f"{prefix}_{name}") for name in ("kl_mean", "log_ratio_max", "flips"))
        if not pd.isna(flips):
            column |= {
                f"KL to {label} (nats)": scientific(kl),
                (label, "largest |Δ log p|"): scientific(ratio),
                (label, "top-1 flips"): f"{flips:,}",
            }
    return column


def _non_finite(row: Any) -> str:
    return f"{row.regime} gives non-finite logits for {row.nonfinite_prompts:,} of {row.prompts:,} prompts."


def _verdict(row: Any, continuations: pd.DataFrame) -> str:
    if row.nonfinite_prompts:
        return _non_finite(row)
    if row.identical == row.prompts:
        return f"{row.regime} continues every prompt exactly as fp32 does."
    first = worst(parted := continuations[~continuations.identical], -parted.first_divergence).iloc[0]
    tie = ", where its two best tokens round to a tie" if first.margin == 0 else ""
    return (
        f"{row.regime} changes the text of {row.prompts - row.identical:,} of {row.prompts:,} prompts, first at step "
        f"{first.first_divergence} of document {first.document}{tie}."
    )


def _cause(row: Any) -> str:
    lead = f"{scientific(row.margin_fp32_max)} logits"
    if row.margin_fp32_max <= _CLOSE:
        return f"The cause is close calls: where {row.regime} parts from fp32, fp32's token leads by {lead} at most."
    return f"The cause is more than close calls: {row.regime} passes over a token that leads by {lead} in fp32."


def _with_itself(row: Any) -> str | None:
    """None if its tokens were computed in one way only."""
    distances = [
        f"equals {other} exactly" if kl == 0 else f"lies {scientific(kl)} nats from {other}"
        for other, kl, flips in [
            ("its prefill", row.prefill_kl_mean, row.prefill_flips),
            ("the other batch sizes", row.batch_kl_mean, row.batch_flips),
        ]
        if not pd.isna(flips)
    ]
    return f"On its own tokens, {row.regime}'s decoding {', and '.join(distances)}." if distances else None
