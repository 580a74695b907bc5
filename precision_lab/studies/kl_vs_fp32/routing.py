"""What a mixture of experts adds to a run: the tokens that went to other experts, and what that cost."""

import math
from typing import Any

import pandas as pd

from precision_lab.analysis.intervals import mean_interval, resampling_groups
from precision_lab.report.numbers import percent, scientific
from precision_lab.report.tables import Cells


def with_routing(summary: pd.DataFrame, positions: pd.DataFrame) -> pd.DataFrame:
    """`summary`, with these further columns if `positions` are a mixture's.

    `rerouted_share` is of all positions: those that have other experts than FP32's in at least one layer.
    `kl_arithmetic` is the mean KL that is left when every layer is given FP32's experts, whose weights in the mix
    still come from the regime's own router. `kl_routing` is the rest of `kl_mean`, with a 95% interval. Other
    experts may happen to undo some error, so it can be a little below zero.
    """
    if "kl_arithmetic" not in positions:
        return summary
    return summary.join(pd.DataFrame(_split(rows) for _, rows in positions.groupby("regime", sort=False)))


def cells(row: Any) -> Cells:
    """For the printed table."""
    if not hasattr(row, "kl_routing"):
        return {}
    return {
        "tokens with other experts": percent(row.rerouted_share),
        "KL from routing": scientific(row.kl_routing),
        "KL from arithmetic": scientific(row.kl_arithmetic),
    }


def about_routing(summary: pd.DataFrame, routing: pd.DataFrame | None) -> list[str]:
    """A sentence for each regime with finite logits, and the study to run if routing is most of any one's error."""
    if routing is None:
        return []
    rows = [row for row in summary[1:].itertuples() if not math.isnan(row.kl_routing + row.rerouted_share)]
    sentences = [_about(row, routing[routing.regime == row.regime]) for row in rows]
    if any(row.kl_routing_low > 0 and row.kl_routing > row.kl_arithmetic for row in rows):
        sentences.append("This run has not tried a router in FP32. exp=find_policy tells whether that would be enough.")
    return sentences


def _split(rows: pd.DataFrame) -> dict[str, float]:
    arithmetic = rows.kl_arithmetic.to_numpy()
    routing = rows.kl.to_numpy() - arithmetic
    low, high = mean_interval(routing, resampling_groups(rows.window.to_numpy())[0])
    return {
        "rerouted_share": (rows.rerouted_layers > 0).mean() if rows.finite.all() else math.nan,
        "kl_arithmetic": arithmetic.mean(),
        "kl_routing": routing.mean(),
        "kl_routing_low": low,
        "kl_routing_high": high,
    }


def _about(row: Any, layers: pd.DataFrame) -> str:
    if not layers.rerouted.any():
        return f"{row.regime} chooses fp32's experts for every token, in every layer."
    worst = layers.sort_values("rerouted", kind="stable").iloc[-1]
    left = f"given fp32's experts, its KL is {scientific(row.kl_arithmetic)}"
    if row.kl_routing > 0:
        doubt = "" if row.kl_routing_low > 0 else ", though this text does not tell that from none"
        cost = f"That causes {row.kl_routing / row.kl_mean:.0%} of its KL{doubt}: {left}."
    else:
        cost = f"That adds nothing to its error here: {left}."
    return (
        f"{row.regime} sends {percent(row.rerouted_share)} of the tokens to other experts than fp32 does, in at least "
        f"one layer. {cost} {worst.scope} reroutes most ({percent(worst.rerouted_share)}). The router's median margin "
        f"there is {scientific(worst.rerouted_margin_median)} for those tokens, and {scientific(worst.margin_median)} "
        "for all."
    )
