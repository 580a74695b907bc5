"""What the API's tables say, in sentences."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from precision_lab.analysis.budgets import KL_BUDGET
from precision_lab.analysis.ranking import worst
from precision_lab.evaluation.audit import Audit
from precision_lab.evaluation.subjects import Measurement
from precision_lab.numerics.presets import abridge
from precision_lab.numerics.regime import Regime
from precision_lab.report.numbers import count_of, magnitude, percent, power, scientific
from precision_lab.report.tables import Cells, by_column
from precision_lab.runs.findings import with_code
from precision_lab.studies.activation_audit.findings import EFFECTS


def verdict_in_words(name: str, verdict: str, measured: Measurement, reasons: Sequence[str], budget: float) -> str:
    within = [f"{measured.statement}, within the budget of {budget:g}."] if measured.error <= budget else []
    return " ".join([f"{name} is {verdict}.", *within, *reasons])


def cause(found: Audit) -> list[str]:
    judgement = found.judgement
    scope, op, kind = judgement["first_scope"], judgement["first_op"], judgement["cause"]
    if kind == "rounding":
        left = scientific(judgement["kl_if_promoted"])
        return [f"Rounding is the cause: FP32 for {scope or op} helps most, and leaves an error of {left}."]
    if kind not in EFFECTS:
        return []
    fault = found.operations.query("scope == @scope and overflow == @kind").iloc[0]
    how = f"reaches {magnitude(fault.peak)} in FP32, past what {fault.format} holds"
    place = " in ".join(filter(None, [op, scope]))
    return [f"First at fault is {place}, which {how if fault.headroom < 1 else 'turns non-finite'}. {EFFECTS[kind]}"]


def after_compare(verdicts: Mapping[Regime, str], options: Mapping[str, Any]) -> list[str]:
    faulty = [regime for regime, verdict in verdicts.items() if verdict in ("degraded", "broken")]
    calls = [f"pl.audit(model, *inputs, regime={_spelt(regime)}{_carried(options)})" for regime in faulty[:1]]
    return [with_code("Next, find the operation at fault:", call) for call in calls]


def after_audit(regime: Regime, options: Mapping[str, Any], *, is_pytorch: bool) -> str:
    lines = [f"fix = pl.find_policy(model, *inputs, base={_spelt(regime)}{_carried(options)})"]
    lines += ["fixed = pl.apply_to_torch(model, fix, *inputs)" if is_pytorch else "fixed = pl.autocast(model, fix)"]
    return with_code("Next, find the cheapest fix and apply it:", "\n".join(lines))


def about_formats(table: pd.DataFrame, regime: Regime) -> list[str]:
    by_format = table.format.value_counts()
    counts = ", ".join(f"{count_of(count, 'operation')} in {name}" for name, count in by_format.items())
    noted = table[table.note != ""].drop_duplicates(["scope", "note"])
    notes = [f"{' in '.join(filter(None, [row.op, row.scope]))}: {row.note}." for row in noted.itertuples()]
    return [f"{regime.name} runs {counts or 'no float operation'}.", *notes[:5]]


def about_tracking(table: pd.DataFrame, over: str, steps: int, nonfinite_steps: int) -> list[str]:
    """For each format, the loss scale that was in force, or else the lowest that was asked for."""
    sentences = []
    for fmt, own in table.groupby("format", sort=False):
        rows = own[own.in_force] if own.in_force.any() else own[own.loss_scale == own.loss_scale.min()]
        zeros, overflows = ((rows.nonzero * rows[f"{fate}_fraction"]).fillna(0) for fate in ("to_zero", "overflow"))
        scale = power(rows.loss_scale.iloc[0])
        opening = (
            f"{fmt} at each step's loss scale, now {scale}," if own.in_force.any() else f"{fmt} at loss scale {scale}"
        )
        sentences += [
            f"{opening} {verb} {percent(lost.sum() / rows.nonzero.sum())} of the nonzero gradients, "
            f"most of them in {worst(rows, lost).scope.iloc[0] or 'the parameters'}."
            for verb, lost in [("sends to zero", zeros), ("overflows at", overflows)]
            if lost.any()
        ] or [f"{opening} loses none of the gradients that arrived nonzero."] * bool(steps)
    left_out = f", and {nonfinite_steps:,} with a non-finite gradient left out" * bool(nonfinite_steps)
    return [*sentences, f"Counted: {'the last of ' * (over.lower() == 'last')}{count_of(steps, 'step')}{left_out}."]


def display(summary: pd.DataFrame) -> pd.DataFrame:
    def column(row: Any) -> Cells:
        return {
            "verdict": row.verdict,
            "worst error": scientific(row.worst_error),
            "relative error": scientific(row.relative_error),
            "non-finite values": f"{row.nonfinite:,}",
        }

    return by_column({row.regime: column(row) for row in summary.itertuples()})


def _carried(options: Mapping[str, Any]) -> str:
    """Without them, the next call would judge by another measure."""
    defaults = {"kl_budget": KL_BUDGET, "logits": None}
    return "".join(f", {key}={options[key]!r}" for key, default in defaults.items() if options[key] != default)


def _spelt(regime: Regime) -> str:
    if regime.name == "as_written":
        return '"as_written"'
    return json.dumps(spec) if isinstance(spec := abridge(regime), str) else repr(spec)
