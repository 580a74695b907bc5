import collections
from collections.abc import Sequence
from typing import Any

import pandas as pd

from precision_lab.analysis.ranges import FAULTS
from precision_lab.analysis.ranking import nan_as_worst, worst
from precision_lab.data.windows import Window
from precision_lab.numerics.description import without_training
from precision_lab.numerics.formats import FP32
from precision_lab.numerics.presets import get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.questions.audit import Audit
from precision_lab.report.numbers import count_of, magnitude, percent, scientific
from precision_lab.report.tables import Cells, by_column, by_row
from precision_lab.runs.findings import Finding
from precision_lab.runs.verdicts import SEVERITY
from precision_lab.studies.activation_audit.keys import Config
from precision_lab.studies.commands import check_the_weights, find_a_fix, next_step, rules_can_mend
from precision_lab.studies.more_text import ask_on_more_text, unsettled
from precision_lab.wording.causes import about_cause_in_checkpoint
from precision_lab.wording.operations import destroyed_constants, some_scopes
from precision_lab.wording.verdicts import about_fusion, in_words, state_of


def display(summary: pd.DataFrame) -> pd.DataFrame:
    def column(row: Any) -> Cells:
        return {
            "verdict": row.verdict,
            "KL mean (nats)": scientific(row.kl_mean),
            "non-finite positions": f"{row.nonfinite_positions:,}",
            "peak": magnitude(row.peak),
            ("peak", "in"): _or_dash(row.peak_scope),
            ("peak", "headroom"): scientific(row.headroom),
            "first at fault": _or_dash(row.first_scope),
            ("first at fault", "operation"): _or_dash(row.first_op),
            ("first at fault", "cause"): _or_dash(row.cause),
            ("first at fault", "confirmed"): "-" if pd.isna(row.cause) else "yes" if row.cause_confirmed else "no",
        }

    return by_column({row.regime: column(row) for row in summary.itertuples()})


def brief(summary: pd.DataFrame) -> pd.DataFrame:
    def cells(row: Any) -> dict[str, str]:
        figures = {"verdict": row.verdict, "KL (nats)": scientific(row.kl_mean), "headroom": scientific(row.headroom)}
        return figures | {"first at fault": _or_dash(row.first_scope)} if summary.first_scope.notna().any() else figures

    shown = summary[1:] if summary.verdict[0] == "safe" and len(summary) > 1 else summary
    return by_row(
        {row.regime: cells(row) for row in shown.sort_values("kl_mean", kind="stable").itertuples()}, "regime"
    )


def answer(audits: Sequence[Audit], budget: float) -> list[str]:
    """The faults first, the worst of them first. A row with any doubt is left to `cautions`."""
    told = [found for found in _worth_telling(audits) if not _is_in_doubt(found)]
    faults = [found for found in told if found.verdict.is_over_budget]
    faults.sort(key=lambda found: -nan_as_worst(found.measurement.error))
    safe = [found for found in told if not found.verdict.is_over_budget]
    return [*(_about(found, budget) for found in faults), *about_fusion(audits), *(_about(row, budget) for row in safe)]


def cautions(audits: Sequence[Audit], budget: float) -> list[str]:
    return [_about(found, budget) for found in _worth_telling(audits) if _is_in_doubt(found)]


def next_steps(summary: pd.DataFrame, audits: Sequence[Audit], config: Config, windows: Sequence[Window]) -> list[str]:
    if summary.nonfinite_positions[0]:
        return [check_the_weights(config)]
    faults = [found for found in audits[1:] if found.verdict.is_over_budget]
    # An overflow has a smaller fix than rounding has.
    faults.sort(key=lambda found: (SEVERITY[found.verdict.name], found.cause.kind in FAULTS), reverse=True)
    if mendable := [found.regime for found in faults if _has_a_fix(found, config.kl_budget)]:
        return [find_a_fix(mendable[0], config, summary.positions[0])]
    if faults:
        purpose = f"try {faults[0].regime.name} with FP32 for its weights and outputs, which no rule reaches"
        wider = _within_reach(faults[0].regime)
        is_fp32 = wider.formats == {FP32} and not wider.recipes
        return [] if is_fp32 else [next_step(purpose, "activation_audit", config, regimes=[wider])]
    regimes = list(config.regimes[1:])
    if len(in_doubt := unsettled(summary, config.kl_budget)):
        return [ask_on_more_text("activation_audit", config, in_doubt, windows, regimes=regimes)]
    purpose = "see what they do to perplexity and to the top token"
    return [next_step(purpose, "kl_vs_fp32", config, regimes=regimes)] if regimes else []


def notes(audits: Sequence[Audit], massive: pd.DataFrame, lengths: Sequence[int], limit: int) -> list[str]:
    span = f"{min(lengths):,} to {max(lengths):,}" if len(set(lengths)) > 1 else f"{lengths[0]:,}"
    asides = {found.regime.name: in_words(_asides(found)) for found in _worth_telling(audits)}
    return [
        *(Finding(f"{regime}: {sentences}", row=regime) for regime, sentences in asides.items() if sentences),
        *_massive(massive),
        f"Tested on {count_of(len(lengths), 'window')} of {span} tokens, where the model allows "
        f"{limit:,}. Other lengths and other text can reach other peaks.",
    ]


def _worth_telling(audits: Sequence[Audit]) -> Sequence[Audit]:
    """FP32, which is first, only where it is at fault or alone."""
    return audits[1:] if audits[0].verdict.name == "safe" and len(audits) > 1 else audits


def _is_in_doubt(found: Audit) -> bool:
    return found.verdict.name == "tight" or bool(found.verdict.doubts)


def _about(found: Audit, budget: float) -> Finding:
    words = in_words([_opening(found), about_cause_in_checkpoint(found, budget), *found.verdict.doubts])
    return Finding(words, row=found.regime.name)


def _has_a_fix(found: Audit, budget: float) -> bool:
    """Rules reach all of its rounding, or some were tried and met the budget."""
    trial = found.cause.together or found.cause.alone
    return rules_can_mend(found.regime) or bool(trial and trial.left <= budget)


def _within_reach(regime: Regime) -> Regime:
    policy = f"p=f32,c={regime.compute_format},o=f32"
    fields = {"name": f"{regime.name}_wide_weights", "policy": policy, "matmul_precision": "highest"}
    return get_regime(without_training(regime.to_dict()) | fields)


def _opening(found: Audit) -> str:
    figures = found.measurement.figures
    outcome = f"mean KL {scientific(found.measurement.error)}"
    if figures["nonfinite_positions"]:
        outcome = f"non-finite logits at {figures['nonfinite_positions']:,} of {figures['positions']:,} positions"
    return f"{found.regime.name} is {state_of(found)} ({outcome})."


def _asides(found: Audit) -> list[str]:
    operations, asides = found.operations, []
    too_large = operations[operations.matters & (operations.headroom < 1) & (operations.scope != found.cause.scope)]
    if len(too_large):
        asides.append(
            f"Also over the ceiling, up to {magnitude(too_large.peak.max())}: {some_scopes(too_large.scope)}."
        )
    if len(harmless := operations[operations.overflow == "harmless"]):
        top = worst(harmless, harmless.peak).iloc[0]
        asides.append(f"Harmless overflow: {top.op} reaches {magnitude(top.peak)}, in {some_scopes(harmless.scope)}.")
    for column, verb in (("clipped_share", "clips"), ("zeroed_share", "zeroes")):
        for prefix, operand in (("", "activations"), ("weights_", "weights")):
            if (shares := operations[prefix + column]).max() > 0:
                top = worst(operations, shares.fillna(0)).iloc[0]
                asides.append(f"It {verb} up to {percent(shares.max())} of a layer's {operand}, in {top.scope}.")
    scopes = collections.defaultdict(list)
    for row, constant in destroyed_constants(operations):
        scopes[f"The {constant}"].append(row.scope)
    asides += [f"{destroyed} in {some_scopes(its_scopes)}." for destroyed, its_scopes in scopes.items()]
    return asides


def _massive(massive: pd.DataFrame) -> list[str]:
    if massive.empty:
        return []
    top = worst(massive, massive.value.abs()).iloc[0]
    place = (
        f"Massive activations appear after {massive.scope.iloc[0]}. The largest is {magnitude(top.value)} after "
        f"{top.scope}, in channel {top.channel} at position {top.position}"
    )
    median = f"where the median magnitude is {scientific(top.median_abs)}."
    if "token" not in top:
        return [f"{place}, {median}"]
    return [Finding(f"{place}, {median}", quoted=f"{place} ({top.token!r}), {median}")]


def _or_dash(value: Any) -> str:
    return "-" if pd.isna(value) else str(value)
