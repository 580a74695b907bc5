import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from precision_lab.numerics.sites import fold_layers
from precision_lab.questions.fixes import Checked, Fix
from precision_lab.report.numbers import megabytes, scientific
from precision_lab.report.tables import by_row
from precision_lab.runs.findings import Finding
from precision_lab.studies.find_policy.keys import Config
from precision_lab.studies.more_text import on_a_third_text
from precision_lab.wording.fixes import whether_it_meets

_CAUSES = 3
_FEW_RULES = 3  # more, with their lists of layers, would not fit on a terminal


def answer(
    summary: pd.DataFrame,
    ranking: pd.DataFrame,
    rules: pd.DataFrame,
    config: Config,
    kinds: Mapping[str, int],
    *,
    widens_cache: bool,
) -> list[str]:
    """`kinds` has what the fix widens, with the number of layers in which it does, or 0 for what lies in none."""
    _, base, found = summary.itertuples()
    outcome = _outcome(base, found, rules, config)
    if rules.empty:
        return [outcome, *_causes(ranking)]
    cost, listed = _cost(base, found, rules, widens_cache), "\n".join(map(_where, rules.itertuples()))
    if len(rules) <= _FEW_RULES:
        return [Finding(f"{outcome} Keep in {config.promote_to}:", listed), cost, *_causes(ranking)]
    counted = (
        f"{kind} ({count:,} {'layer' if count == 1 else 'layers'})" if count else kind for kind, count in kinds.items()
    )
    in_short = f"Keep in {config.promote_to}: {', '.join(counted)}."
    return [outcome, in_short, cost, Finding("In full, those are:", listed), *_causes(ranking)]


def brief(fix: Fix, summary: pd.DataFrame, budget: float) -> pd.DataFrame:
    def cells(checked: Checked, row: Any) -> dict[str, str]:
        return {
            "MB": megabytes(row.weight_bytes),
            "KL, search": scientific(row.kl_mean_search),
            "KL, unseen": scientific(row.kl_mean),
            "meets the budget": whether_it_meets(checked, budget),
        }

    rows: list[Any] = list(summary.itertuples())
    return by_row({row.regime: cells(fix.rows[row.Index], row) for row in (rows[2], rows[1])}, "regime")


def cautions(summary: pd.DataFrame, tight: pd.DataFrame, stacks: pd.DataFrame, config: Config) -> list[str]:
    *_, found = summary.itertuples()
    sentences = [str(found.reason)] if _is_unverified(found, config) else []
    over: list[Any] = list(stacks[(stacks.code != "") & ~(stacks.kl_mean <= config.kl_budget)].itertuples())
    if over and found.kl_mean <= config.kl_budget:
        listed = " and ".join(f"{row.stack} ({_kl(row.kl_mean)})" for row in over)
        sentences.append(f"As code for {listed}, the fix is over the budget. The report says why.")
    if len(tight):
        sentences.append(
            f"Other text could still overflow {', '.join(fold_layers(tight.scope))}: {tight.scope[0]} stays in "
            f"{tight.format[0]}, with a headroom of {scientific(tight.headroom[0])}. Search on your hardest text too."
        )
    return sentences


def next_steps(stacks: pd.DataFrame, config: Config, regime_file: Path) -> list[str]:
    verifying = on_a_third_text("kl_vs_fp32", config, regimes=[str(regime_file)])
    return [verifying, *(_in_stack(row, config) for row in stacks.itertuples())]


def notes(stacks: pd.DataFrame, config: Config) -> list[str]:
    sentences = [f"The search read {config.text}. It is greedy, so a cheaper fix may exist."]
    if stacks.code.any():
        sentences.append(
            f"Each stack's KL is on {config.verify_text}, measured here in the formats that its code gives."
        )
    return sentences


def _where(rule: Any) -> str:
    """A list of layers is long, and is given once, with the modules."""
    return f"{re.sub(r'{.*}', '…', rule.part)}: {rule.modules}"


def _causes(ranking: pd.DataFrame) -> list[str]:
    def cause(row: Any) -> str:
        about = "an estimated " if row.is_estimate and math.isfinite(row.kl_alone) else ""
        return f"{row.part} ({about}{_kl(row.kl_alone)})"

    causes = ", ".join(map(cause, ranking.head(_CAUSES).itertuples()))
    return [f"The most error comes from {causes}, each with all other operations in FP32."] if causes else []


def _is_unverified(found: Any, config: Config) -> bool:
    return found.kl_mean_search <= config.kl_budget and found.kl_mean <= config.kl_budget and not found.meets_budget


def _outcome(base: Any, found: Any, rules: pd.DataFrame, config: Config) -> str:
    target, unseen = f"the budget of {scientific(config.kl_budget)}", config.verify_text
    if not found.kl_mean_search <= config.kl_budget:
        way_out = "" if config.promote_to == "fp32" else "with promote_to=fp32, or "
        return (
            f"No promotion meets {target}: the best reaches {_kl(found.kl_mean_search)} on the search text. "
            f"Raise kl_budget, or search again {way_out}from a base with FP32 parameters, accumulators and outputs."
        )
    if not found.kl_mean <= config.kl_budget:
        return (
            f"The search text meets {target}, but {unseen} does not ({_kl(found.kl_mean)}). "
            f"Search on more text, or with a lower kl_budget."
        )
    change = f"from {_kl(base.kl_mean)} to {_kl(found.kl_mean)}"
    if not found.meets_budget:
        seen = f"{base.regime} has {_kl(base.kl_mean)}" if rules.empty else f"The fix takes {base.regime} {change}"
        return f"{seen} on {unseen}, but that it meets {target} is unverified."
    if rules.empty:
        return f"{base.regime} needs no fix: it meets {target}, with {_kl(base.kl_mean)} on {unseen}."
    return f"The fix takes {base.regime} {change}, within {target}, on {unseen}, which the search did not see."


def _cost(base: Any, found: Any, rules: pd.DataFrame, widens_cache: bool) -> str:
    added = f"{(found.weight_bytes - base.weight_bytes) / 1e6:,.1f} MB"
    cache = " The KV cache grows too, which is not counted here." if widens_cache else ""
    if base.quantized_weight_share:
        return (
            f"That leaves {found.quantized_weight_share:.1%} of the matmul weights quantised, where {base.regime} has "
            f"{base.quantized_weight_share:.1%}. They take {found.bits_per_weight:.2f} bits a weight in place of "
            f"{base.bits_per_weight:.2f}, which adds {added}.{cache}"
        )
    return (
        f"That puts {rules.flop_share.sum():.1%} of {found.flops_per_token / 1e6:,.1f} MFLOP a token in "
        f"{rules.format[0]}, and adds {added} of weights and "
        f"{found.activation_bytes_per_token / base.activation_bytes_per_token - 1:.0%} to the activations.{cache}"
    )


def _in_stack(row: Any, config: Config) -> str:
    if not row.code:
        return f"{row.stack} cannot take this fix. {row.remarks}"
    size = f" at {row.bits_per_weight:.2f} bits a weight" if config.base.recipes else ""
    verdict = "within the budget" if row.kl_mean <= config.kl_budget else "over the budget"
    if row.kl_mean <= config.kl_budget and not row.meets_budget:
        verdict = "which is unverified against the budget"
    return Finding(f"In {row.stack}, this gives {_kl(row.kl_mean)}{size}, {verdict}. {row.remarks}", row.code)


def _kl(value: Any) -> str:
    return "NaN" if math.isnan(value) else f"KL {scientific(value)}"
