"""What the API's tables say, in sentences."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from precision_lab.analysis.budgets import KL_BUDGET
from precision_lab.analysis.ranges import FAULTS
from precision_lab.analysis.underflow import lost_by_scope
from precision_lab.analysis.verdicts import by_headroom
from precision_lab.evaluation.audit import Audit
from precision_lab.evaluation.subjects import Measurement
from precision_lab.numerics.presets import AS_WRITTEN, abridge
from precision_lab.numerics.regime import Regime
from precision_lab.report.numbers import count_of, magnitude, percent, power, scientific
from precision_lab.report.tables import Cells, by_column
from precision_lab.runs.findings import with_code
from precision_lab.runs.verdicts import OVER_BUDGET
from precision_lab.studies.activation_audit.findings import EFFECTS, about_overflow, about_rounding

_FATES = {"to_zero": "to zero", "subnormal": "subnormal", "overflow": "overflow"}


def verdict_in_words(name: str, verdict: str, measured: Measurement, reasons: Sequence[str], budget: float) -> str:
    within = [f"{measured.statement}, within the budget of {budget:g}."] if measured.error <= budget else []
    return " ".join([f"{name} is {verdict}.", *within, *reasons])


def cause(found: Audit) -> list[str]:
    judgement = found.judgement
    scope, op, kind = judgement["first_scope"], judgement["first_op"], judgement["cause"]
    if kind == "rounding":
        return [about_rounding(_named(scope) or op, judgement["kl_if_promoted"])]
    return [about_overflow(found.operations, scope, kind, lambda row: _place(op, scope))] if kind in EFFECTS else []


def about_plain_cast(found: Audit, regime: Regime) -> list[str]:
    """Where `module.half()` overflows and the regime does not, with the way to the regime's own dtypes."""
    rows, fmt = found.operations, regime.compute_format
    wide = rows[(rows.format == "fp32") & rows.matters & (rows.peak > fmt.max)]
    wide = wide[wide.op != "reduce_sum"]  # PyTorch's mean keeps its sum in FP32
    if found.verdict != "unverified" or wide.empty:
        return []
    first = wide.iloc[0]
    return [
        f"Once it is cast, {_place(first.op, first.scope)} reaches {magnitude(first.peak)}, past what {fmt} holds.",
        with_code("Next, keep that in FP32:", f"fixed = pl.apply_to_torch(model, {_spelt(regime)}, *inputs)"),
    ]


def about_ceiling(tight: pd.DataFrame) -> list[str]:
    return [
        f"Other inputs could still overflow {_place(row.op, row.scope)}, whose headroom is {row.headroom:.2g}."
        for row in tight.head(1).itertuples()
    ]


def telling_operations(operations: pd.DataFrame) -> pd.DataFrame:
    """The first few that overflow, or else those that come nearest to it."""
    faults = operations[operations.overflow.isin(FAULTS)]
    rows = faults if len(faults) else by_headroom(operations)
    shown = rows.head(5)[["scope", "op", "format", "peak", "headroom", "overflow"]]
    return shown.assign(peak=shown.peak.map(magnitude), headroom=shown.headroom.map(magnitude))


def shares_by_scale(table: pd.DataFrame) -> pd.DataFrame:
    """What becomes of the nonzero gradients, over all scopes."""
    totals = _totals(table)
    shares = totals[list(_FATES)].div(totals.nonzero, axis=0).map(percent).rename(columns=_FATES)
    return shares.rename(index=power, level="loss_scale").rename_axis(["format", "loss scale", "in force"])


def after_compare(verdicts: Mapping[Regime, str], options: Mapping[str, Any]) -> list[str]:
    faulty = [regime for regime, verdict in verdicts.items() if verdict in OVER_BUDGET]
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
    notes = [f"{_place(row.op, row.scope)}: {row.note}." for row in noted.itertuples()]
    return [f"{regime.name} runs {counts or 'no float operation'}.", *notes[:5]]


def about_tracking(table: pd.DataFrame, over: str, steps: int, nonfinite_steps: int) -> list[str]:
    """For each format, the loss scale that was in force, or else the lowest that was asked for."""
    sentences = []
    for fmt, own in table.groupby("format", sort=False):
        rows = own[own.in_force] if own.in_force.any() else own[own.loss_scale == own.loss_scale.min()]
        zeros, overflows = lost_by_scope(rows), lost_by_scope(rows, "overflow_fraction")
        scale = power(rows.loss_scale.iloc[0])
        opening = (
            f"{fmt} at each step's loss scale, now {scale}," if own.in_force.any() else f"{fmt} at loss scale {scale}"
        )
        sentences += [
            f"{opening} {verb} {percent(lost.sum() / rows.nonzero.sum())} of the nonzero gradients, "
            f"most of them in {_named(str(lost.idxmax())) or 'the parameters'}."
            for verb, lost in [("sends to zero", zeros), ("overflows at", overflows)]
            if lost.any()
        ] or [f"{opening} loses none of the gradients that arrived nonzero."] * bool(steps)
        totals = _totals(own).droplevel(["format", "in_force"])
        if (losses := totals.to_zero + totals.overflow).min() < round((zeros + overflows).sum()):
            share = percent(losses.min() / rows.nonzero.sum())
            sentences.append(f"Of the loss scales counted, {power(losses.idxmin())} loses least: {share}.")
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


def _totals(table: pd.DataFrame) -> pd.DataFrame:
    counts = table.assign(**{fate: (table.nonzero * table[f"{fate}_fraction"]).fillna(0).round() for fate in _FATES})
    return counts.groupby(["format", "loss_scale", "in_force"], sort=False)[["nonzero", *_FATES]].sum()


def _place(op: str, scope: str) -> str:
    return " in ".join(filter(None, [op, _named(scope)]))


def _named(scope: str) -> str:
    """A layer of a list or of a Sequential has only its number."""
    return f"scope {scope}" if scope.isdigit() else scope


def _carried(options: Mapping[str, Any]) -> str:
    """Without them, the next call would judge by another measure."""
    defaults = {"kl_budget": KL_BUDGET, "logits": None}
    return "".join(f", {key}={options[key]!r}" for key, default in defaults.items() if options[key] != default)


def _spelt(regime: Regime) -> str:
    if regime.name == AS_WRITTEN:
        return json.dumps(AS_WRITTEN)
    return json.dumps(spec) if isinstance(spec := abridge(regime), str) else repr(spec)
