import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from precision_lab.analysis.budgets import PATIENCE
from precision_lab.analysis.seeds import has_finite_loss
from precision_lab.analysis.underflow import lost_by_scope
from precision_lab.numerics.formats import FP16
from precision_lab.numerics.regime import Regime
from precision_lab.report.numbers import percent, power, scientific
from precision_lab.report.tables import Cells, by_column
from precision_lab.runs.verdicts import verdicts_of
from precision_lab.studies.commands import next_step
from precision_lab.studies.train.keys import TrainingConfig

NOTABLE = 0.05  # a share of lost gradients or updates that is worth a sentence

_WHERE = {
    "forward": "The first overflow is in the forward pass, in {}, where no loss scale helps.",
    "backward": "The first overflow is in the backward pass, in {}.",
    "weights": "The weights of {} have overflowed.",
}


def display(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    return by_column({row.regime: _column(row, _only(row.regime, tables)) for row in tables["seeds"].itertuples()})


def findings(tables: Mapping[str, pd.DataFrame]) -> list[str]:
    reference, *others = tables["seeds"].itertuples()
    sentences = _failures(tables["summary"][tables["summary"].regime == "fp32"])
    for row in others:
        own = _only(row.regime, tables)
        sentences += _failures(own["summary"])
        if not math.isnan(row.difference):
            sentences.append(" ".join([_difference(row), *_causes(own)]))
        elif row.verdict == "unknown":
            sentences.append(f"{row.regime} finished, but fp32 did not: cannot tell how they differ.")
    if reference.seeds:
        start = tables["summary"].eval_loss_start.mean()
        opening = f"fp32 takes the held-out loss from {_loss(start)} to {_loss(reference.eval_loss_fp32)}"
        spread = f"{scientific(reference.spread)} (the standard deviation of {reference.seeds})"
        sentences.append(
            f"{opening}, with a spread between seeds of {spread}." if reference.seeds > 1 else f"{opening}."
        )
    return sentences


def next_steps(tables: Mapping[str, pd.DataFrame], config: TrainingConfig, rerun: str) -> list[str]:
    """`rerun` is the file that holds this run's keys."""
    verdicts = verdicts_of(tables)
    if "fp32" in verdicts:
        slower = float(f"{config.learning_rate / 10:.3g}")
        return [next_step("find a learning rate at which fp32 itself trains", rerun, learning_rate=slower)]
    faulty = [regime for regime in config.regimes if verdicts.get(regime.name) in ("worse", "failed")]
    tried = {regime.name for regime in config.regimes}
    remedies = [next((name for name in _remedies(regime) if name not in tried), None) for regime in faulty]
    if untried := list(dict.fromkeys(filter(None, remedies))):
        return [next_step("try regimes that keep more in FP32, or scale the loss", rerun, regimes=untried)]
    if unknown := [regime for regime in config.regimes if verdicts.get(regime.name) == "unknown"]:
        seeds = range(2 * len(config.seeds) + 1)
        return [next_step("add seeds", rerun, regimes=unknown, seeds=list(seeds))]
    return [next_step("see whether it holds for longer", rerun, steps=4 * config.steps)]


def notes(tables: Mapping[str, pd.DataFrame]) -> list[str]:
    if not len(measured := tables["underflow"].step.unique()):
        return []
    when = f"at {len(measured):,} steps, from 1 to {measured.max():,}" if len(measured) > 1 else "at step 1 alone"
    return [f"Zeroed gradients and erased updates were measured {when}; stats_every sets how often."]


def _remedies(regime: Regime) -> tuple[str, ...]:
    """Presets for the same hardware, from the cheapest to the safest."""
    return ("fp16_scaled", "fp16_amp") if FP16 in regime.formats else ("bf16", "bf16_amp")


def _only(regime: Any, tables: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    return {name: table[table.regime == regime] for name, table in tables.items()}


def _column(row: Any, own: Mapping[str, pd.DataFrame]) -> Cells:
    trials, underflow = own["summary"], own["underflow"]
    finished = trials[trials.status == "finished"]
    cells: Cells = {}
    for column in trials.filter(regex="^eval_").columns.drop("eval_loss_start"):
        name = column.removeprefix("eval_")
        label = (name, f"{name.removesuffix('_fp32')} in fp32") if name.endswith("_fp32") else f"held-out {name}"
        cells[label] = _loss(finished[column].mean(skipna=False)) if len(finished) else "-"
    is_judged = row.regime != "fp32"
    return cells | {
        "loss less fp32's": signed(row.difference) if is_judged and row.pairs else "-",
        ("loss less fp32's", "95% interval"): _interval(row) if is_judged and row.pairs > 1 else "-",
        ("loss less fp32's", "verdict"): verdict_of(row) if is_judged else "-",
        "spread between seeds": "-" if math.isnan(row.spread) else scientific(row.spread),
        "seeds finished": f"{len(finished)} of {len(trials)}",
        "skipped steps": f"{trials.skipped_steps.sum():,} of {trials.steps.sum():,}",
        "final loss scale": " to ".join(map(power, trials.final_loss_scale.agg(["min", "max"]).unique())),
        "weight gradients zeroed": percent(_pooled(underflow[underflow.kind == "weight"])),
        "activation gradients zeroed": percent(_pooled(underflow[underflow.kind == "activation"])),
        "updates erased": percent(_pooled(own["updates"], "erased_fraction", "updates")),
    }


def verdict_of(row: Any) -> str:
    """A row of the table `seeds`, in a word or two."""
    if row.verdict in ("worse", "better") and row.negligible:
        return f"negligibly {row.verdict}"
    return {"within": "within tolerance", "unknown": "cannot tell"}.get(row.verdict, row.verdict)


def _difference(row: Any) -> str:
    side = "above" if row.difference > 0 else "below"
    gap = f"{scientific(abs(row.difference))} {side}" if row.difference else "level with"
    ending = f"{row.regime} ends {gap} fp32"
    if row.verdict == "failed":
        return f"{ending} on the {_seeds(row.pairs)} that both finished."
    if row.pairs == 1:
        return f"{ending} on one seed: cannot tell whether that is chance. Add seeds."
    basis = f"95% interval {_interval(row)}, paired over" if row.margin else "the same on each of"
    ending, tolerance = f"{ending} ({basis} {_seeds(row.pairs)})", f"the tolerance of ±{scientific(row.tolerance)}"
    if row.verdict == "unknown":
        return f"{ending}: cannot tell, since that allows both no difference and one beyond {tolerance}. Add seeds."
    if row.verdict == "within":
        return f"{ending}: within {tolerance}."
    return f"{ending}: {row.verdict}{f', but by less than {tolerance}' * row.negligible}."


def _interval(row: Any) -> str:
    return f"{signed(row.difference_low)} to {signed(row.difference_high)}"


def _seeds(count: int) -> str:
    return f"{count} seeds" if count > 1 else "one seed"


def _causes(own: Mapping[str, pd.DataFrame]) -> list[str]:
    trials, underflow, sentences = own["summary"], own["underflow"], []
    if skipped := trials.skipped_steps.sum():
        sentences.append(f"It skipped {skipped:,} of {trials.steps.sum():,} steps.")
    losses = [
        ("Its backward pass zeroed {} of {kind} gradients", kind, rows, "to_zero_fraction", "nonzero")
        for kind, rows in underflow.groupby("kind")
    ]
    losses.append(("Rounding erased {} of its weight updates", "", own["updates"], "erased_fraction", "updates"))
    for template, kind, rows, fraction, count in losses:
        if (share := _pooled(rows, fraction, count)) >= NOTABLE:
            scope = lost_by_scope(rows, fraction, count).idxmax()
            there = percent(_pooled(rows[rows.scope == scope], fraction, count))
            where = f"the largest part in {scope} ({there} there)"
            sentences.append(f"{template.format(percent(share), kind=kind)}, {where}.")
    return sentences


def _failures(trials: pd.DataFrame) -> list[str]:
    """A sentence for each way in which a regime's seeds failed."""
    sentences = []
    for _, rows in trials.fillna({"overflow_scope": "", "overflow_phase": ""}).groupby(["status", "overflow_scope"]):
        first: Any = next(rows.itertuples())
        if first.status == "finished":
            if len(broken := rows.seed[~has_finite_loss(rows)]):
                where = _WHERE.get(first.overflow_phase, "").format(first.overflow_scope)
                sentence = f"{first.regime} has no finite held-out loss ({_listed('seed', broken)})."
                sentences.append(f"{sentence} {where}".strip())
            continue
        when = f"at {_listed('step', rows.steps)} ({_listed('seed', rows.seed)})"
        if first.status == "collapsed":
            what = (
                f"loss scale collapsed {when}, after {PATIENCE} overflows in a row at {power(first.final_loss_scale)}"
            )
        else:
            what = f"training diverged {when}"
        where = _WHERE.get(first.overflow_phase, "Nothing overflows; try a lower learning_rate.")
        sentences.append(f"{first.regime}: {what}. {where.format(first.overflow_scope)}")
    return sentences


def _pooled(rows: pd.DataFrame, fraction: str = "to_zero_fraction", count: str = "nonzero") -> float:
    """A fraction over all the scopes, seeds and measured steps of `rows`."""
    total = rows[count].sum()
    return (rows[fraction] * rows[count]).sum() / total if total else math.nan


def _listed(noun: str, numbers: pd.Series) -> str:
    return f"{noun}{'s' * (numbers.nunique() > 1)} {', '.join(map(str, numbers.unique()))}"


def _loss(value: float) -> str:
    return f"{value:.4f}" if 0.01 <= abs(value) < 1000 else scientific(value)


def signed(value: float) -> str:
    return "+" * (value > 0) + scientific(value)
