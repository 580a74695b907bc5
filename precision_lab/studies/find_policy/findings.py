import math
from typing import Any

import pandas as pd

from precision_lab.numerics.sites import fold_layers
from precision_lab.report.numbers import scientific
from precision_lab.report.tables import Cells, by_column


def display(summary: pd.DataFrame) -> pd.DataFrame:
    def column(row: Any) -> Cells:
        stored: Cells = {
            "weights quantised": f"{row.quantized_weight_share:.1%}",
            "bits a weight": f"{row.bits_per_weight:.2f}",
        }
        return {
            "KL mean, search text": scientific(row.kl_mean_search),
            "KL mean, unseen text": scientific(row.kl_mean),
            "meets the budget": "yes" if row.meets_budget else "no",
            "matmul FLOPs in FP32": f"{row.fp32_flop_share:.1%}",
            **(stored if summary.quantized_weight_share.any() else {}),
            "matmul weights, MB": f"{row.weight_bytes / 1e6:,.1f}",
            "activations, kB a token": f"{row.activation_bytes_per_token / 1e3:,.1f}",
        }

    return by_column({row.regime: column(row) for row in summary.itertuples()})


def findings(
    summary: pd.DataFrame, ranking: pd.DataFrame, rules: pd.DataFrame, tight: pd.DataFrame, budget: float, unseen: str
) -> list[str]:
    base, found = summary.iloc[1], summary.iloc[2]
    causes = ", ".join(f"{row.part} ({_kl(row.kl_alone)})" for row in ranking.head(5).itertuples())
    sentences = [f"The most error comes from {causes}, each measured with all other operations in FP32."]
    if len(rules):
        sentences.append(f"The rules are in the run's regime.yaml, which regimes=[…] takes. Keep in {rules.format[0]}:")
        sentences += [f"  {row.part}: {row.modules}" for row in rules.itertuples()]
        sentences.append(_cost(base, found, rules))
        if rules.part.str.contains("kv_cache").any():
            sentences[-1] += " The KV cache grows too, which is not counted here."
    if len(tight):
        sentences.append(
            f"Other text could still overflow {', '.join(fold_layers(tight.scope))}: {tight.scope[0]} stays in "
            f"{tight.format[0]}, with a headroom of {scientific(tight.headroom[0])}. Search on your hardest text too."
        )
    return [*sentences, _outcome(base, found, f"the budget of {scientific(budget)}", budget, unseen, len(rules))]


def _cost(base: Any, found: Any, rules: pd.DataFrame) -> str:
    added = f"{(found.weight_bytes - base.weight_bytes) / 1e6:,.1f} MB"
    if base.quantized_weight_share and rules.format[0] != "fp32":
        return (
            f"That leaves {found.quantized_weight_share:.1%} of the matmul weights quantised, where {base.regime} has "
            f"{base.quantized_weight_share:.1%}. They take {found.bits_per_weight:.2f} bits a weight in place of "
            f"{base.bits_per_weight:.2f}, which adds {added}."
        )
    return (
        f"That puts {rules.flop_share.sum():.1%} of {found.flops_per_token / 1e6:,.1f} MFLOP a token in "
        f"{rules.format[0]}, and adds {added} of weights and "
        f"{found.activation_bytes_per_token / base.activation_bytes_per_token - 1:.0%} to the activations."
    )


def _outcome(base: Any, found: Any, target: str, budget: float, unseen: str, rules: int) -> str:
    if not found.kl_mean_search <= budget:
        return (
            f"No promotion meets {target}: the best reaches {_kl(found.kl_mean_search)} on the search text. "
            "Raise kl_budget, use promote_to=fp32, or take a base with FP32 parameters and outputs."
        )
    if not found.meets_budget:
        return (
            f"The search text meets {target}, but {unseen} does not ({_kl(found.kl_mean)}). "
            "Search on more text, or with a lower kl_budget."
        )
    if not rules:
        return f"{base.regime} needs no fix: it meets {target}, with {_kl(base.kl_mean)} on {unseen}."
    change = f"from {_kl(base.kl_mean)} to {_kl(found.kl_mean)}"
    return f"On {unseen}, which the search did not see, that takes {base.regime} {change}, within {target}."


def _kl(value: Any) -> str:
    return "NaN" if math.isnan(value) else f"KL {scientific(value)}"
