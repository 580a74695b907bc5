import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from precision_lab.analysis.budgets import PATIENCE
from precision_lab.analysis.seeds import has_finite_loss
from precision_lab.analysis.underflow import lost_by_scope
from precision_lab.numerics.formats import FP16
from precision_lab.numerics.regime import Regime
from precision_lab.report.numbers import percent, power, scientific
from precision_lab.report.tables import Cells, by_column, by_row
from precision_lab.runs.findings import Finding
from precision_lab.runs.verdicts import SEVERITY, verdicts_of
from precision_lab.studies.commands import next_step
from precision_lab.studies.train.keys import TrainingConfig

GAP = "eval_loss_fp32 less fp32's"
NOTABLE = 0.05  # a share of lost gradients or updates that is worth a sentence

_WHERE = {
    "forward": "Values stop being finite in the forward pass, in {}.",
    "backward": "Values stop being finite in the backward pass, and that first shows in {}.",
    "weights": "The weights of {} have overflowed.",
}


def display(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    return by_column({row.regime: _column(row, _only(row.regime, tables)) for row in tables["seeds"].itertuples()})


def brief(seeds: pd.DataFrame) -> pd.DataFrame:
    def cells(row: Any) -> dict[str, str]:
        is_judged = row.regime != "fp32"
        return {
            "verdict": row.verdict if is_judged or not row.seeds else "-",
            "held-out loss": _loss(row.eval_loss_fp32) if row.seeds else "-",
            "less fp32's": signed(row.difference) if is_judged and row.pairs else "-",
            "95% margin": f"±{scientific(row.margin)}" if is_judged and row.pairs > 1 else "-",
        }

    lowest_first = seeds.sort_values("eval_loss_fp32", kind="stable")
    return by_row({row.regime: cells(row) for row in lowest_first.itertuples()}, "regime")


def findings(tables: Mapping[str, pd.DataFrame], replays: Mapping[str, Sequence[str]]) -> list[str]:
    """The regime with the worst verdict comes first. `replays` are what those have shown of each regime."""
    reference, *others = tables["seeds"].itertuples()
    verdicts = verdicts_of(tables)
    sentences = [*_failures(_only("fp32", tables)["summary"]), *replays.get("fp32", ())]
    for row in sorted(others, key=lambda row: -SEVERITY[verdicts[row.regime]]):
        its_tables = _only(row.regime, tables)
        told = _failures(its_tables["summary"])
        if not math.isnan(row.difference):
            told.append(" ".join([_difference(row), *_causes(its_tables)]))
        elif row.verdict == "unknown":
            told.append(f"{row.regime} is unknown: it finished, but fp32 did not.")
        sentences += [Finding(sentence, row=row.regime) for sentence in [*told, *replays.get(row.regime, ())]]
    if reference.seeds:
        start = tables["summary"].eval_loss_start.mean()
        opening = f"fp32 takes the held-out loss from {_loss(start)} to {_loss(reference.eval_loss_fp32)}"
        spread = f"{scientific(reference.spread)} (the standard deviation of {reference.seeds})"
        sentences.append(
            f"{opening}, with a spread between seeds of {spread}." if reference.seeds > 1 else f"{opening}."
        )
    return sentences


def next_steps(
    tables: Mapping[str, pd.DataFrame], config: TrainingConfig, rerun: str, fixes: Mapping[str, Path]
) -> list[str]:
    """`rerun` is the file that holds this run's keys, and `fixes` are those of the regimes that mend others."""
    verdicts = verdicts_of(tables)
    if fixes:
        return [next_step("train from the start with the fix", rerun, regimes=list(map(str, fixes.values())))]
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


def notes(tables: Mapping[str, pd.DataFrame], *, has_own_optimizer: bool) -> list[str]:
    sentences = [
        "Verdicts rest on eval_loss_fp32: the held-out loss of a regime's final weights, computed in FP32. That parts "
        "what was learnt from how it is evaluated. eval_loss is the same in the regime itself."
    ]
    if has_own_optimizer:
        sentences.append("The task's own optimizer was used. Nothing clips its gradients or decays its weights but it.")
    if len(measured := tables["underflow"].step.unique()):
        when = f"at {len(measured):,} steps, from 1 to {measured.max():,}" if len(measured) > 1 else "at step 1 alone"
        sentences.append(f"Zeroed gradients and erased updates were measured {when}; stats_every sets how often.")
    return sentences


def _remedies(regime: Regime) -> tuple[str, ...]:
    """Presets for the same hardware, from the cheapest to the safest."""
    return ("fp16_scaled", "fp16_amp") if FP16 in regime.formats else ("bf16", "bf16_amp")


def _only(regime: Any, tables: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    return {name: table[table.regime == regime] for name, table in tables.items()}


def _column(row: Any, tables: Mapping[str, pd.DataFrame]) -> Cells:
    trials, underflow = tables["summary"], tables["underflow"]
    finished = trials[trials.status == "finished"]
    cells: Cells = {}
    for column in trials.filter(regex="^eval_").columns.drop("eval_loss_start"):
        name = column.removeprefix("eval_")
        label = (name, f"{name.removesuffix('_fp32')} in fp32") if name.endswith("_fp32") else f"held-out {name}"
        cells[label] = _loss(finished[column].mean(skipna=False)) if len(finished) else "-"
    is_judged = row.regime != "fp32"
    return cells | {
        GAP: signed(row.difference) if is_judged and row.pairs else "-",
        (GAP, "95% interval"): _interval(row) if is_judged and row.pairs > 1 else "-",
        (GAP, "verdict"): row.verdict if is_judged else "-",
        "spread between seeds": "-" if math.isnan(row.spread) else scientific(row.spread),
        "seeds finished": f"{len(finished)} of {len(trials)}",
        "skipped steps": f"{trials.skipped_steps.sum():,} of {trials.steps.sum():,}",
        "final loss scale": " to ".join(map(power, trials.final_loss_scale.agg(["min", "max"]).unique())),
        "weight gradients zeroed": percent(_pooled(underflow[underflow.kind == "weight"])),
        "activation gradients zeroed": percent(_pooled(underflow[underflow.kind == "activation"])),
        "updates erased": percent(_pooled(tables["updates"], "erased_fraction", "updates")),
    }


def _difference(row: Any) -> str:
    side = "above" if row.difference > 0 else "below"
    gap = f"{scientific(abs(row.difference))} {side}" if row.difference else "level with"
    if row.verdict == "failed":
        return f"{row.regime} ends {gap} fp32 on the {_seeds(row.pairs)} that both finished."
    tolerance = f"the tolerance of ±{scientific(row.tolerance)}"
    verdict = f"within {tolerance}" if row.verdict == "within" else row.verdict
    opening = f"{row.regime} is {verdict}: its eval_loss_fp32 ends {gap} fp32's"
    if row.pairs == 1:
        return f"{opening} on one seed, which may be chance. Add seeds."
    basis = f"95% interval {_interval(row)}, paired over" if row.margin else "the same on each of"
    sentence = f"{opening} ({basis} {_seeds(row.pairs)})."
    if row.verdict == "unknown":
        return f"{sentence} That allows both no difference and one beyond {tolerance}. Add seeds."
    return sentence


def _interval(row: Any) -> str:
    return f"{signed(row.difference_low)} to {signed(row.difference_high)}"


def _seeds(count: int) -> str:
    return f"{count} seeds" if count > 1 else "one seed"


def _causes(tables: Mapping[str, pd.DataFrame]) -> list[str]:
    trials, underflow, sentences = tables["summary"], tables["underflow"], []
    if skipped := trials.skipped_steps.sum():
        sentences.append(f"It skipped {skipped:,} of {trials.steps.sum():,} steps.")
    losses = [
        ("Its backward pass zeroed {} of {kind} gradients", kind, rows, "to_zero_fraction", "nonzero")
        for kind, rows in underflow.groupby("kind")
    ]
    losses.append(("Rounding erased {} of its weight updates", "", tables["updates"], "erased_fraction", "updates"))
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
                sentence = f"{first.regime} has no finite held-out loss ({_listed('seed', broken)})."
                sentences.append(f"{sentence} {_where(first, '')}".strip())
            continue
        when = f"at {_listed('step', rows.steps)} ({_listed('seed', rows.seed)})"
        if first.status == "collapsed":
            what = (
                f"loss scale collapsed {when}, after {PATIENCE} overflows in a row at {power(first.final_loss_scale)}"
            )
        else:
            what = f"training diverged {when}"
        where = _where(first, "Nothing overflows; try a lower learning_rate.")
        sentences.append(f"{first.regime} failed: {what}. {where}".strip())
    return sentences


def _where(trial: Any, otherwise: str) -> str:
    """What was seen in its last step, unless a replay has found the cause."""
    return "" if pd.notna(trial.cause) else _WHERE.get(trial.overflow_phase, otherwise).format(trial.overflow_scope)


def _pooled(rows: pd.DataFrame, fraction: str = "to_zero_fraction", count: str = "nonzero") -> float:
    """A fraction over all the scopes, seeds and measured steps of `rows`."""
    total = rows[count].sum()
    return (rows[fraction] * rows[count]).sum() / total if total else math.nan


def _listed(noun: str, numbers: pd.Series) -> str:
    listed = ", ".join(map(str, numbers.unique()))
    return f"{noun}s {listed}" if numbers.nunique() > 1 else f"{noun} {listed}"


def _loss(value: float) -> str:
    return f"{value:.4f}" if 0.01 <= abs(value) < 1000 else scientific(value)


def signed(value: float) -> str:
    return f"+{scientific(value)}" if value > 0 else scientific(value)
