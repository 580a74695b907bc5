"""What the API's tables say, in sentences."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from precision_lab.analysis.budgets import KL_BUDGET
from precision_lab.analysis.ranges import FAULTS
from precision_lab.analysis.underflow import lost_by_scope
from precision_lab.analysis.verdicts import by_headroom
from precision_lab.numerics.description import without_training
from precision_lab.numerics.presets import AS_WRITTEN, RegimeLike, abridge, get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.questions.judge import Judged
from precision_lab.report.numbers import count_of, magnitude, percent, power, scientific
from precision_lab.report.tables import Cells, by_column
from precision_lab.runs.findings import with_code
from precision_lab.subjects.own_model import Model
from precision_lab.wording.operations import named_scope, place_of
from precision_lab.yaml_files import names_yaml_file

_FP32_NOISE = 2e-6
_FATES = {"to_zero": "to zero", "subnormal": "subnormal", "overflow": "overflow"}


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


def about_fp32_gap(summary: pd.DataFrame) -> list[str]:
    """Where the caller gave a reference."""
    if "fp32_gap" not in summary:
        return []
    gap = summary.fp32_gap.max(skipna=False)
    sentence = f"With both in FP32, the function's relative error from `reference` is {scientific(gap)}."
    if gap <= _FP32_NOISE:
        return [sentence]
    advice = "That is more than FP32's own noise. Next, find out whether it is rounding or a bug, and where:"
    return [with_code(f"{sentence} {advice}", "pl.parity(reference, model, *inputs)")]


@dataclass(frozen=True)
class NextCall:
    """What a suggested call must repeat of the one that was made."""

    model: Model
    specs: Sequence[RegimeLike]  # the regimes, as they were given
    options: Mapping[str, Any]
    has_reference: bool

    def to(self, function: str, key: str, regime: Regime) -> str:
        """Without the options, it would judge by another measure."""
        words = ["step, params, opt_state, *batch" if self.model.step else "model, *inputs"]
        words.append(f"{key}={self._spelt(regime)}")
        defaults = {"kl_budget": KL_BUDGET, "logits": None}
        words += [f"{name}={self.options[name]!r}" for name in defaults if self.options[name] != defaults[name]]
        if self.has_reference:
            words.append("reference=reference")
        return f"pl.{function}({', '.join(words)})"

    def _spelt(self, regime: Regime) -> str:
        """As Python code: its file or its name, if it has one."""
        for spec in self.specs:
            if isinstance(spec, str | os.PathLike) and names_yaml_file(str(spec)) and get_regime(spec) == regime:
                return json.dumps(str(spec), ensure_ascii=False)
        short = AS_WRITTEN if regime.name == AS_WRITTEN else abridge(regime)
        if isinstance(short, str):
            return json.dumps(short)
        return repr(short if self.model.step else without_training(short))


def after_compare(rows: Sequence[Judged], call: NextCall) -> list[str]:
    if not (faulty := next((row.regime for row in rows if row.verdict.is_over_budget), None)):
        return []
    return [with_code("Next, find the operation at fault:", call.to("audit", "regime", faulty))]


def after_audit(regime: Regime, call: NextCall) -> str:
    search = f"fix = {call.to('find_policy', 'base', regime)}"
    if regime.as_written and call.model.bridged:
        return with_code("Next, find the lines to compute in FP32:", search)
    return with_code("Next, find the cheapest fix and apply it:", f"{search}\nfixed = {applying(call.model)}")


def applying(model: Model) -> str:
    if model.step:
        return "pl.jit(pl.autocast(step, fix))"
    return "pl.apply_to_torch(model, fix, *inputs)" if model.bridged else "pl.autocast(model, fix)"


def about_formats(table: pd.DataFrame, regime: Regime) -> list[str]:
    by_format = table.format.value_counts()
    counts = ", ".join(f"{count_of(count, 'operation')} in {name}" for name, count in by_format.items())
    noted = table[table.note != ""].drop_duplicates(["scope", "note"])
    notes = [f"{place_of(row.op, row.scope)}: {row.note}." for row in noted.itertuples()]
    return [f"{regime.name} runs {counts or 'no float operation'}.", *notes[:5]]


def about_tracking(table: pd.DataFrame, over: str, steps: int, nonfinite_steps: int) -> list[str]:
    sentences = []
    if steps:
        for fmt, rows in table.groupby("format", sort=False):
            sentences += _about_tracked_format(str(fmt), rows)
    counted = count_of(steps, "step")
    if over.lower() == "last":
        counted = f"the last of {counted}"
    if nonfinite_steps:
        counted += f", and {nonfinite_steps:,} with a non-finite gradient left out"
    return [*sentences, f"Counted: {counted}."]


def _about_tracked_format(fmt: str, table: pd.DataFrame) -> list[str]:
    """At the loss scale that was in force, or else at the lowest that was asked for."""
    if table.in_force.any():
        rows = table[table.in_force]
        opening = f"{fmt} at each step's loss scale, now {power(rows.loss_scale.iloc[0])},"
    else:
        rows = table[table.loss_scale == table.loss_scale.min()]
        opening = f"{fmt} at loss scale {power(rows.loss_scale.iloc[0])}"
    zeros, overflows = lost_by_scope(rows), lost_by_scope(rows, "overflow_fraction")
    sentences = [
        f"{opening} {verb} {percent(lost.sum() / rows.nonzero.sum())} of the nonzero gradients, "
        f"most of them in {named_scope(str(lost.idxmax())) or 'the parameters'}."
        for verb, lost in [("sends to zero", zeros), ("overflows at", overflows)]
        if lost.any()
    ]
    if not sentences:
        return [f"{opening} loses none of the gradients that arrived nonzero."]
    totals = _totals(table).droplevel(["format", "in_force"])
    if (losses := totals.to_zero + totals.overflow).min() < round((zeros + overflows).sum()):
        share = percent(losses.min() / rows.nonzero.sum())
        sentences.append(f"Of the loss scales counted, {power(losses.idxmin())} loses least: {share}.")
    return sentences


def display(summary: pd.DataFrame) -> pd.DataFrame:
    def column(row: Any) -> Cells:
        return {
            "verdict": row.verdict,
            "worst error": scientific(row.worst_error),
            "relative error": scientific(row.relative_error),
            "error when really run": "-" if pd.isna(row.real_error) else scientific(row.real_error),
            "non-finite values": f"{row.nonfinite:,}",
        }

    return by_column({row.regime: column(row) for row in summary.itertuples()})


def _totals(table: pd.DataFrame) -> pd.DataFrame:
    counts = table.assign(**{fate: (table.nonzero * table[f"{fate}_fraction"]).fillna(0).round() for fate in _FATES})
    return counts.groupby(["format", "loss_scale", "in_force"], sort=False)[["nonzero", *_FATES]].sum()
